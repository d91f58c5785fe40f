//! Fetches a release and applies it. It stays only if the node can reach the store afterwards.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use kbuild_store::Digest;

use super::source::Source;
use super::{Image, NodeStatus, Release, programs};
use crate::config::{Config, MAX_TARBALL_BYTES};
use crate::kubernetes::{EtcdView, SERVER_FILE, is_etcd_unit};
use crate::{ApplyOptions, Layers, Node, Origin, Outcome, Secrets};

/// For a last request that hangs. After that, the watchdog goes back.
const LAST_REQUEST: Duration = Duration::from_secs(120);

pub enum NotTaken {
    /// The store's fault, so the next poll tries again.
    ForNow(Error),
    /// The release's fault.
    Failed(String),
}

impl From<Error> for NotTaken {
    fn from(error: Error) -> Self {
        Self::ForNow(error)
    }
}

pub fn failed(error: Error) -> NotTaken {
    NotTaken::Failed(format!("{error:#}"))
}

/// A release, with all that it names but its image verified and at hand.
pub struct Goods {
    layers: Layers,
    secrets: Secrets,
    origin: Origin,
    pub image: Option<Image>,
}

impl Goods {
    pub fn layer_ids(&self) -> (Digest, Option<Digest>) {
        self.layers.ids()
    }

    /// Whether they are for a control plane or etcd.
    pub fn are_for_a_server(&self) -> bool {
        let mut paths = (self.layers.host.iter()).flat_map(|host| host.layer().entries.keys());
        paths.any(|path| path.as_str() == SERVER_FILE)
    }

    /// Fails for now if they would restart an etcd member that its cluster cannot do without. The
    /// rollout's own count is as old as the statuses that it is from.
    pub fn spare_quorum(&self, node: &Node, view: Option<&EtcdView>) -> Result<()> {
        let quorum = view.map(|view| view.quorum(&view.seat));
        let Some(Err(why)) = quorum.map(|quorum| quorum.allows_restart()) else {
            return Ok(());
        };
        let units = node.plan(&self.layers, &self.origin)?.units;
        ensure!(
            !units.iter().any(|one| is_etcd_unit(one.unit.as_str())),
            why
        );
        Ok(())
    }
}

pub fn fetch(node: &Node, source: &Source, id: &Digest) -> Result<Goods, NotTaken> {
    let release = Release::parse(&source.object(id, Release::MAX_BYTES)?).map_err(failed)?;
    let layer = |id: Digest| match node.stored_config(&id)? {
        Some(config) => Ok(config),
        None => Config::parse(source.object(&id, MAX_TARBALL_BYTES)?).map_err(failed),
    };
    let layers = Layers {
        pool: layer(release.config)?,
        host: release.host_config.map(layer).transpose()?,
    };
    let mut secrets = Secrets::new();
    for sealed in release.secrets {
        let bytes = source.object(&sealed.object, MAX_TARBALL_BYTES)?;
        let value = source.key.open(&sealed.secret, &bytes).map_err(failed)?;
        secrets.insert(sealed.secret, value);
    }
    programs::install(node.path(), &release.programs, |id, size| {
        source.object(id, size)
    })?;
    Ok(Goods {
        layers,
        secrets,
        origin: release.origin,
        image: release.image,
    })
}

/// Gives the generation that is in force then. `status` is what the node last reported.
pub fn take(
    node: &Node,
    source: &Source,
    goods: Goods,
    retry: bool,
    status: &NodeStatus,
) -> Result<Option<u64>, NotTaken> {
    let patience = Duration::from_secs(source.settings.interval.saturating_mul(3).clamp(3, 90));
    let options = ApplyOptions {
        origin: goods.origin,
        secrets: goods.secrets,
        retry,
        confirm_within: Some(patience + LAST_REQUEST),
        ..ApplyOptions::default()
    };
    let report = node.apply(&goods.layers, &options).map_err(failed)?;
    match (report.outcome, report.generation) {
        (Outcome::WentBack { why }, _) => return Err(NotTaken::Failed(why)),
        (Outcome::Pending { .. }, Some(generation)) => {
            if let Err(error) = reach_store(node, status, patience) {
                let why = format!("the node could no longer reach the store: {error:#}");
                // If this fails, the watchdog has gone back, or will.
                let _ = node.rollback(&options.origin, Some(generation), Some(&why), false);
                return Err(NotTaken::Failed(why));
            }
            node.confirm(generation).map_err(failed)?;
        }
        _ => {}
    }
    Ok(report.generation)
}

/// Reads and writes as the next start of the agent would: from the files, over a new connection.
fn reach_store(node: &Node, status: &NodeStatus, patience: Duration) -> Result<()> {
    let reach = || {
        let mut source = Source::open(node.path())?;
        let pointer = source.pointer()?.context("it has no pointer")?;
        source.verify(&pointer)?;
        source.report(status)
    };
    let started = Instant::now();
    loop {
        match reach() {
            Err(_) if started.elapsed() < patience => std::thread::sleep(patience / 20),
            outcome => return outcome,
        }
    }
}
