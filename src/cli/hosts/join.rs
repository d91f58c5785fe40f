//! What the listed hosts and the API say, if they can be asked in passing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbuild_images::image::Image as Disk;
use serde::Serialize;
use time::OffsetDateTime;

use crate::cli::plan::{Reach, secrets};
use crate::cli::project::Project;
use crate::cli::{Context, output};
use crate::cluster::{BmcUrl, DiskChoice, Mac, Name, Pool};
use crate::metal::record::{Order, Record, Stage};
use crate::metal::verbs::Listed;
use crate::plan::status::Readiness;
use crate::plan::{Answer, Nodes, Selection, Survey};
use crate::words::{printable, some_of};

/// What is not known is left out.
#[derive(Default, Serialize)]
pub struct Standing {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Readiness>,
    #[serde(skip_serializing_if = "Option::is_none")]
    up_to_date: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stage: Option<Stage>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    mac: Vec<Mac>,
    #[serde(skip_serializing_if = "Option::is_none")]
    disk: Option<DiskChoice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bmc: Option<BmcUrl>,
}

pub struct Join {
    survey: Survey,
    record: Record,
    /// Those of the images that the store has, as the spec and the lock want them now.
    root_hashes: BTreeMap<Name, String>,
}

impl Join {
    /// Trouble with the cluster is only a warning.
    pub fn find(context: &Context, project: &Project, selection: &Selection) -> Result<Self> {
        let mut join = Self {
            survey: Survey::default(),
            record: Record::read(&project.places.record_dir)?,
            root_hashes: BTreeMap::new(),
        };
        let has_hosts = project.cluster.hosts().next().is_some();
        if context.globals.offline || !has_hosts || !project.places.known_hosts.exists() {
            return Ok(join);
        }
        let ask =
            || (Reach::default().fleet(context, project)?).glance(&secrets(project)?, selection);
        match ask() {
            Ok(survey) => join.survey = survey,
            Err(error) => output::warning(&printable(&format!("no host was asked: {error:#}"))),
        }
        if let Nodes::Unknown(why) = &join.survey.nodes {
            output::warning(&printable(&format!("the Nodes are left out: {why}")));
        }
        let hosts = project.cluster.hosts();
        let running = hosts.filter(|(_, host)| join.survey.slots.contains_key(&host.name));
        let mut unbuilt = Vec::new();
        for image in BTreeSet::from_iter(running.filter_map(|(pool, _)| pool.image.as_ref())) {
            match root_hash(context, project, image) {
                Some(hash) => _ = join.root_hashes.insert(image.clone(), hash),
                None => unbuilt.push(image.as_str()),
            }
        }
        if !unbuilt.is_empty() {
            output::note(&format!(
                "Images that are not built here are not compared: {}. `kbuild plan` builds them.",
                some_of(unbuilt.into_iter(), 8)
            ));
        }
        Ok(join)
    }

    /// For a machine that is not listed.
    pub fn of_node(&self, pool: &Pool, name: &str) -> Standing {
        let is_known = pool.has_nodes() && matches!(self.survey.nodes, Nodes::Listed(_));
        let node = is_known.then(|| match self.survey.node(name) {
            None => Readiness::Absent,
            Some(node) if !node.has_fresh_lease(OffsetDateTime::now_utc()) => Readiness::Silent,
            Some(node) if node.is_ready => Readiness::Ready,
            Some(_) => Readiness::NotReady,
        });
        Standing {
            node,
            ..Standing::default()
        }
    }

    pub fn of(&self, machine: Listed) -> Standing {
        let (pool, name) = (machine.pool, machine.name());
        let (entry, node) = (self.record.of(name), self.of_node(pool, name).node);
        let (state, up_to_date) = match self.survey.hosts.get(name) {
            None => (machine.idle.map(|it| it.name()), None),
            Some(Answer::Failed(_) | Answer::Unreachable(_)) => (Some("unreachable"), None),
            Some(Answer::Reached(reached)) => {
                let status = &reached.status;
                let wanted = pool.image.as_ref().and_then(|it| self.root_hashes.get(it));
                let images = wanted.zip(status.root_hash.as_ref());
                let is_current = images.is_none_or(|(wanted, running)| wanted == running)
                    && reached.report.as_ref().is_ok_and(|it| it.is_idle());
                let is_compared =
                    wanted.is_some() || pool.image.is_none() || status.root_hash.is_none();
                let is_unwell = status.health.iter().any(|it| it.problem.is_some())
                    || node.is_some_and(|it| it != Readiness::Ready);
                let state = match () {
                    () if status.current.is_none() && !is_current => "new",
                    () if is_unwell => "not-ready",
                    () if !is_current => "out-of-date",
                    () if !is_compared || pool.has_nodes() && node.is_none() => "unknown",
                    () => "ready",
                };
                (
                    Some(state),
                    (is_compared || !is_current).then_some(is_current),
                )
            }
        };
        Standing {
            state,
            node,
            up_to_date,
            order: entry.order,
            stage: entry.stage,
            mac: machine.host.metal.macs.clone(),
            disk: machine.host.metal.disk.clone(),
            bmc: machine.host.metal.bmc.clone(),
        }
    }
}

/// Builds and downloads nothing.
fn root_hash(context: &Context, project: &Project, image: &Name) -> Option<String> {
    let lock = crate::lock::read(&project.dir).ok()??;
    let request = crate::image::request(project.cluster.images.get(image)?, &lock).ok()?;
    let disk = context.graph().ok()?.peek::<Disk>(request.key().ok()?);
    Some(disk.ok()??.value.root_hash)
}
