//! A [`World`] is a spec with its secrets. Surveys are made up from the world that hosts hold.

mod against;
mod file;
mod hosts;
mod images;
mod kubernetes;
mod nodes;
mod pulled;
mod status;

use std::path::Path;
use std::sync::Arc;

use kbuild_agent::{Change, ChangeKind, Generation, Origin, Report, Status};
use kbuild_store::Silent;
use time::OffsetDateTime;

use super::against::{Version, compare, report};
use super::nodes::node_of;
use super::*;
use crate::cluster::Cluster;
use crate::secrets::{Access, Editor, NewSecret, Secret, Secrets};
use crate::{pki, spec};

const SPEC: &str = r#"
[cluster]
name = "demo"
kubernetes = "1.34"
endpoint = "https://192.0.2.10:6443"

[images.node]
base = "debian:trixie"
recipes = ["kubernetes"]
packages = ["nfs-common"]

[pools.control]
role = "control-plane"
image = "node"
hosts = { cp-1 = "192.0.2.10" }

[pools.workers]
role = "worker"
image = "node"
hosts = { w-1 = "192.0.2.21", w-2 = "192.0.2.22" }
labels = { tier = "general" }
taints = ["dedicated=batch:NoSchedule"]
sysctls = { "vm.max_map_count" = 262144 }
files."/etc/motd" = { text = "hello\n" }
"#;

const PLAIN: &str = r#"
[cluster]
name = "demo"

[pools.web]
role = "plain"
hosts = { a = "192.0.2.1", b = "192.0.2.2" }
files."/etc/motd" = { text = "hello\n" }
"#;

struct World {
    text: String,
    cluster: Cluster,
    secrets: Secrets,
    dir: Arc<tempfile::TempDir>,
}

impl World {
    fn new(text: &str) -> Self {
        Self::within(Arc::new(tempfile::tempdir().unwrap()), text.into())
    }

    fn within(dir: Arc<tempfile::TempDir>, text: String) -> Self {
        let files = |_: &Path| unreachable!("no source");
        let checked = spec::parse("kbuild.toml", text.as_bytes(), &files);
        let cluster = (checked.value).unwrap_or_else(|| panic!("{:#?}", checked.diagnostics));
        Self {
            secrets: Secrets::read(&dir.path().join("secrets"), &cluster.name).unwrap(),
            text,
            cluster,
            dir,
        }
    }

    fn edited(&self, old: &str, new: &str) -> Self {
        assert!(self.text.contains(old), "no {old}");
        Self::within(self.dir.clone(), self.text.replacen(old, new, 1))
    }

    /// With `line` added to the last pool.
    fn with(&self, line: &str) -> Self {
        Self::within(self.dir.clone(), format!("{}{line}\n", self.text))
    }

    fn changing_secrets(&self, change: impl FnOnce(Access)) -> Self {
        change(Access {
            dir: &self.dir.path().join("secrets"),
            cluster: &self.cluster.name,
            recipients: &[],
            key_file: Some(&self.dir.path().join("key")),
        });
        self.with("")
    }

    fn issued(&self) -> Self {
        let (wanted, now) = (pki::wanted(&self.cluster), OffsetDateTime::now_utc());
        self.changing_secrets(|access| {
            pki::issue(&wanted.unwrap(), access, now, &Silent).unwrap();
        })
    }

    fn with_secret(&self, name: &str, value: &str) -> Self {
        self.changing_secrets(|access| {
            let mut editor = Editor::open(access, &Silent).unwrap();
            let secret = NewSecret {
                name: format!("user/{name}").parse().unwrap(),
                public: String::new(),
                value: Secret::new(value),
            };
            editor.put(secret).unwrap();
            editor.finish().unwrap();
        })
    }

    fn goals(&self) -> Vec<Goal<'_>> {
        Goal::all(
            &self.cluster,
            &self.secrets,
            &Selection::default(),
            OffsetDateTime::now_utc(),
        )
        .unwrap()
    }

    fn version(&self) -> Version<'_> {
        Version {
            cluster: &self.cluster,
            secrets: &self.secrets,
            lock: None,
        }
    }

    fn against(&self, old: &Self) -> Plan {
        compare(
            Some(old.version()),
            self.version(),
            &Selection::default(),
            OffsetDateTime::now_utc(),
        )
        .unwrap()
    }

    /// What healthy hosts that hold `old` say of this world; with `None`, new ones.
    fn survey(&self, old: Option<&Self>) -> Survey {
        let held = old.map(Self::goals).unwrap_or_default();
        let answer = |goal: &Goal| {
            let held = held.iter().find(|held| held.host.name == goal.host.name);
            let current = held.map(|held| Generation {
                number: 1,
                config: held.config(),
                host_config: held.host_config(),
                applied_at: 0,
                origin: Origin::default(),
            });
            let status = Status {
                current,
                ..Status::default()
            };
            let report = Ok(Report {
                recorded_inputs: held.map(|held| held.inputs()).unwrap_or_default(),
                ..report(held.map(|held| &held.stack), goal).unwrap()
            });
            let reached = Box::new(Reached { status, report });
            (goal.host.name.clone(), Answer::Reached(reached))
        };
        let node = |goal: &Goal| {
            let node = NodeState {
                is_ready: true,
                heartbeat: Some(OffsetDateTime::UNIX_EPOCH),
                ..node_of(goal.pool)
            };
            (goal.host.name.to_string(), node)
        };
        let nodes = held.iter().filter(|goal| goal.pool.role.is_node());
        Survey {
            hosts: self.goals().iter().map(answer).collect(),
            nodes: old.map_or(Nodes::NoApi, |_| Nodes::Listed(nodes.map(node).collect())),
            ..Survey::default()
        }
    }

    fn plan(&self, survey: &Survey) -> Plan {
        Plan::new(&self.cluster, &self.goals(), survey)
    }

    fn plan_over(&self, old: &Self) -> Plan {
        self.plan(&self.survey(Some(old)))
    }
}

fn reached<'a>(survey: &'a mut Survey, host: &str) -> (&'a mut Status, &'a mut Report) {
    match survey.hosts.get_mut(&host.parse::<Name>().unwrap()) {
        Some(Answer::Reached(one)) => (&mut one.status, one.report.as_mut().unwrap()),
        other => panic!("{other:?}"),
    }
}

fn node<'a>(survey: &'a mut Survey, name: &str) -> &'a mut NodeState {
    match &mut survey.nodes {
        Nodes::Listed(nodes) => nodes.get_mut(name).unwrap(),
        other => panic!("{other:?}"),
    }
}

fn drift(path: &str, old_text: &str) -> Change {
    Change {
        path: path.into(),
        kind: ChangeKind::Change,
        details: vec!["content".into()],
        is_drift: true,
        old_text: Some(old_text.into()),
        unit: None,
    }
}

fn actions(plan: &Plan) -> Vec<&str> {
    plan.hosts.iter().map(|host| host.action.name()).collect()
}

fn text(plan: &Plan) -> String {
    plan.describe("to change", false)
}

#[track_caller]
fn assert_holds(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
