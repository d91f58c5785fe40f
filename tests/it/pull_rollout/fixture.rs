//! A pool that pulls, and machines that are each a folder with a real agent.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild_agent::pull::{Layout, Pointer};
use kbuild_cache::bucket::Bucket;
use serde_json::Value;

use crate::node_services::server::Process;
use crate::servers::Access;
use crate::support::{AGENT, KBUILD, Project, Ran, eventually, run};

pub struct Pool {
    pub project: Project,
    pub bucket: Arc<dyn Bucket>,
    pub layout: Layout,
    store: Access,
    agents: BTreeMap<String, Process>,
}

impl Pool {
    /// Its `/etc/motd` says "one". Nothing is in the store yet.
    pub fn new(store: &Access) -> Self {
        let spec = format!(
            "cluster.name = 'demo'\npull = {{ url = '{}', interval = '1s' }}\n\n\
             [pools.web]\nrole = 'plain'\ncount = {{ min = 1, max = 9 }}\nmax_unavailable = 2\n\
             files.'/etc/motd' = {{ text = 'one' }}\n",
            store.url
        );
        Self {
            project: Project::new(&spec),
            bucket: store.bucket(),
            layout: Layout::new("demo", "web"),
            store: store.clone(),
            agents: BTreeMap::new(),
        }
    }

    /// With the first config stable, and these nodes on it.
    pub fn running(store: &Access, nodes: &[&str]) -> Self {
        let mut pool = Self::new(store);
        pool.kbuild(&["reapply"]).ok();
        pool.boot(nodes);
        pool
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.project.command(KBUILD);
        command.envs(&self.store.environment).args(args);
        command
    }

    pub fn kbuild(&self, args: &[&str]) -> Ran {
        run(&mut self.command(args))
    }

    /// Gives each machine its user data, and waits until it says that it has a config.
    pub fn boot(&mut self, nodes: &[&str]) {
        let user_data = self
            .kbuild(&["show", "--reveal", "ignition/web"])
            .ok()
            .json();
        for node in nodes {
            for file in user_data["storage"]["files"].as_array().unwrap() {
                let source = file["contents"]["source"].as_str().unwrap();
                let bytes = BASE64_STANDARD.decode(source.split_once(',').unwrap().1);
                let path = format!("../{node}{}", file["path"].as_str().unwrap());
                self.project.write(&path, bytes.unwrap());
            }
            self.start(node);
        }
        for node in nodes {
            eventually("a first config", || {
                self.status(node)["release"].is_string()
            });
        }
    }

    pub fn start(&mut self, node: &str) {
        let mut agent = self.project.command(AGENT);
        agent.envs(&self.store.environment);
        agent
            .args(["pull", "--name", node, "--root"])
            .arg(self.project.outside(node));
        self.agents.insert(node.into(), Process::start(&mut agent));
    }

    pub fn stop(&mut self, node: &str) {
        self.agents.remove(node);
    }

    pub fn motd(&self, node: &str) -> String {
        fs::read_to_string(self.project.outside(node).join("etc/motd")).unwrap_or_default()
    }

    pub fn motds(&self) -> Vec<String> {
        self.agents.keys().map(|node| self.motd(node)).collect()
    }

    pub fn status(&self, node: &str) -> Value {
        self.first_line(&self.layout.status(node))
    }

    pub fn pointer(&self) -> Pointer {
        serde_json::from_value(self.first_line(&self.layout.pointer())).unwrap()
    }

    pub fn names_in(&self, folder: &str) -> Vec<String> {
        let listed = self.bucket.list(folder).unwrap().into_iter();
        listed
            .map(|one| one.key[folder.len() + 1..].to_owned())
            .collect()
    }

    pub fn read(&self, key: &str) -> Vec<u8> {
        let object = self.bucket.get(key, 1 << 20).unwrap();
        object.map(|object| object.bytes).unwrap_or_default()
    }

    fn first_line(&self, key: &str) -> Value {
        let bytes = self.read(key);
        serde_json::from_slice(bytes.split(|byte| *byte == b'\n').next().unwrap())
            .unwrap_or_default()
    }

    pub fn git(&self, script: &str) {
        let script =
            format!("g() {{ git -c user.name=a -c user.email=a@example.org \"$@\"; }}; {script}");
        run(self.project.command("sh").args(["-ec", &script])).ok();
    }
}

/// From `reapply`'s progress: how many nodes were under way, each time that one began.
pub fn widths(progress: &str) -> Vec<usize> {
    let (mut under_way, mut widths) = (0, Vec::new());
    for line in progress.lines() {
        if line.ends_with(": applying") {
            under_way += 1;
            widths.push(under_way);
        } else if [": done", ": gone", ": failed"]
            .iter()
            .any(|end| line.ends_with(end))
        {
            under_way -= 1;
        }
    }
    widths
}
