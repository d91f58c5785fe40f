//! Taking a snapshot: into a file here, or left on a host before an upgrade.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, bail};
use kbuild_store::Unit;
use kbuild_store::atomic::Staged;

use crate::cluster::Name;
use crate::converge::Fleet;
use crate::etcd::{SCRIPT, snapshot};
use crate::plan::Shift;
use crate::remote::Script;
use crate::remote::route::Route;

const KEPT_IN: &str = "/var/lib/etcd-snapshots";
const MOST_KEPT: &str = "5";
const STRIDE: u64 = 4 << 20;

/// A machine that runs a member.
pub struct Source<'a> {
    pub name: Name,
    pub route: Route<'a>,
}

pub struct Taken {
    pub host: Name,
    pub revision: u64,
    pub size: u64,
}

impl Fleet<'_> {
    /// `path` appears whole and checked, or not at all, and only its owner can ever read it.
    pub fn snapshot(&self, path: &Path, sources: Vec<Source>) -> Result<Taken> {
        let cannot = || format!("cannot write {}", path.display());
        let staged = Staged::new(path, 0o600).with_context(cannot)?;
        let taken = self.with_a_member(sources, |host| self.download(host, staged.file()))?;
        staged.replace().with_context(cannot)?;
        Ok(taken)
    }

    /// Gives a line that says where it is. It stays on the host, since a CI job's disk does not last.
    pub fn snapshot_before_upgrade(&self, shift: Shift) -> Result<Option<String>> {
        // Kept apart, or a few runs of one upgrade would push out the only one of the old version.
        let name = match shift {
            Shift::UpgradeBegins => "before-upgrade",
            Shift::UpgradeGoesOn => "during-upgrade",
            Shift::None | Shift::Down => return Ok(None),
        };
        if self.gateway.etcd_hosts.is_empty() {
            (self.progress)
                .warn("etcd is on seats, so take a snapshot with `kbuild etcd snapshot`");
            return Ok(None);
        }
        let kept = self.with_a_member(self.listed_sources(), |source| {
            let file = self
                .ask(source, "keep-snapshot", &[KEPT_IN, MOST_KEPT, name])?
                .answer()?;
            Ok(format!(
                "A snapshot of etcd is in {file} on {}.",
                source.name
            ))
        });
        kept.map(Some)
            .context("no host was changed, as an upgrade needs a snapshot first")
    }

    pub fn listed_sources(&self) -> Vec<Source<'_>> {
        let hosts = self.gateway.etcd_hosts.iter();
        Vec::from_iter(hosts.map(|host| Source {
            name: host.name.clone(),
            route: Route::to(self.cluster, host),
        }))
    }

    /// No verb here looks into the data folder.
    fn ask(&self, source: &Source, verb: &str, args: &[&str]) -> Result<Script> {
        let args = [&[verb, ""][..], args].concat();
        (self.gateway.remote).start_script(&source.route, SCRIPT, &args)
    }

    /// Tries those with a quorum, and then the others that answer.
    fn with_a_member<T>(&self, all: Vec<Source>, take: impl Fn(&Source) -> Result<T>) -> Result<T> {
        let (mut failures, mut cut_off) = (String::new(), Vec::new());
        let mut settle = |source: &Source, result: Result<T>| {
            let note = |error| failures += &format!("\n  {}: {error:#}", source.name);
            result.map_err(note).ok()
        };
        for source in &all {
            let asked = self.ask(source, "quorum", &[]);
            match asked.and_then(|mut script| script.answer()) {
                Ok(answer) if answer != "true" => cut_off.push(source),
                asked => {
                    if let Some(taken) = settle(source, asked.and_then(|_| take(source))) {
                        return Ok(taken);
                    }
                }
            }
        }
        let taken = cut_off.into_iter().find_map(|it| settle(it, take(it)));
        taken.with_context(|| format!("no member gave a snapshot of etcd{failures}"))
    }

    fn download(&self, host: &Source, mut file: &File) -> Result<Taken> {
        let mut script = self.ask(host, "snapshot", &[])?;
        let answer = script.answer()?;
        let [has_quorum, revision, size] = Vec::from_iter(answer.split_whitespace())[..] else {
            bail!("cannot understand its answer {answer:?}");
        };
        let (revision, size): (u64, u64) = (revision.parse()?, size.parse()?);
        file.set_len(0)?;
        file.rewind()?;
        let task = self.progress.task("Taking a snapshot", size, Unit::Bytes);
        for done in (0..size).step_by(STRIDE as usize) {
            let stride = STRIDE.min(size - done);
            script.receive(stride, &mut file)?;
            task.advance(stride);
        }
        snapshot::check(file, None)?;
        if has_quorum != "true" {
            self.progress.warn(&format!(
                "{} has no quorum, so its snapshot may lack the last writes; --from picks another \
                 member, and the highest revision is the newest",
                host.name
            ));
        }
        Ok(Taken {
            host: host.name.clone(),
            revision,
            size,
        })
    }
}
