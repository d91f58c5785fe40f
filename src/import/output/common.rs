//! The parts of a spec that every importer fills in the same way.

use serde_json::{Value, json};

use super::Draft;
use crate::cluster::{Invalid, Name, SshKey, Taint};
use crate::credentials;
use crate::import::{Node, Severity};

/// Releases before this one get no more fixes.
const OLDEST_SUPPORTED_MINOR: u32 = 32;

impl Draft {
    /// `[pools.NAME]`, under the nearest name that is valid and free.
    pub fn pool(&self, name: &str, role: &str, from: &Node) -> Self {
        let stem = Name::like(name, 63).map_or_else(|| role.to_owned(), |it| it.to_string());
        let numbered =
            (2..).map(|n| format!("{}-{n}", stem[..stem.len().min(56)].trim_end_matches('-')));
        let mut candidates = [stem.clone()].into_iter().chain(numbered);
        let free = candidates.find(|it| !self.state().layout.pools.contains_key(it));
        let free = free.unwrap_or_default();
        if free != name {
            from.remark(
                format!("the pool is named {free} in the spec"),
                "rename it if you like",
            );
        }
        let place = self.state().layout.pools.len();
        self.state().layout.pools.insert(free.clone(), place);
        let pool = self.root().table("pools").table(&free);
        pool.keep(from);
        pool.set("role", role, from);
        pool
    }

    /// Sets the cluster's version, and gives it with any suffix but no `v`.
    pub fn kubernetes(&self, node: &Node) -> Option<String> {
        let cluster = self.root().table("cluster");
        cluster.table("kubernetes").trace(node);
        let text = node.text()?;
        let full = text.trim().trim_start_matches('v');
        let release = full.split(['-', '+']).next()?;
        cluster.set("kubernetes", release, node);
        let minor = release
            .split('.')
            .nth(1)
            .and_then(|it| it.parse::<u32>().ok());
        if let Some(minor) = minor.filter(|it| *it < OLDEST_SUPPORTED_MINOR) {
            node.remark(
                format!("Kubernetes 1.{minor} is old, and gets no more fixes"),
                "plan an upgrade, one minor version at a time",
            );
        }
        Some(full.to_owned())
    }

    pub fn ssh_keys(&self, list: &Node) {
        list.list().iter().for_each(|item| self.ssh_key(item));
    }

    pub fn ssh_key(&self, item: &Node) {
        match item.text().map(|text| text.trim().to_owned()) {
            Some(key) if key.parse::<SshKey>().is_ok() => {
                self.root().table("ssh").push("authorized_keys", key, item);
            }
            Some(_) => item.note(
                Severity::Loss,
                "not carried over, as it is no ssh public key",
                "add the line of a `.pub` file to `ssh.authorized_keys`",
            ),
            None => {}
        }
    }

    /// `min` and `max` are an autoscaler's bounds.
    pub fn count(&self, start: i64, min: Option<i64>, max: Option<i64>, from: &Node) {
        let min = min.unwrap_or(start.min(max.unwrap_or(start)));
        let max = max.unwrap_or(start.max(min));
        let within = start.min(max).max(min);
        if within != start {
            let cause = format!("{start} machines are outside the autoscaler's bounds");
            from.remark(cause, format!("the pool starts with {within}"));
        }
        let count = match (min == max, within == min) {
            (true, _) => json!(min),
            (false, true) => json!({ "min": min, "max": max }),
            (false, false) => json!({ "min": min, "max": max, "start": within }),
        };
        self.set("count", count, from);
    }

    pub fn labels(&self, map: &Node) {
        for (key, node) in map.map() {
            self.label(&key, node.text().unwrap_or_default(), &node);
        }
    }

    pub fn label(&self, key: &str, value: impl Into<Value>, from: &Node) {
        self.table("labels").offer(key, value, from);
    }

    pub fn taints(&self, list: &Node) {
        for item in list.list().iter().filter(|item| !item.is_empty()) {
            item.get("timeAdded").skip();
            let part = |key| item.get(key).text().unwrap_or_default();
            match format!("{}={}:{}", part("key"), part("value"), part("effect")).parse::<Taint>() {
                Ok(taint) => self.push("taints", taint.to_string(), item),
                Err(Invalid { cause, remedy }) => item.refuse(cause, remedy),
            }
        }
    }

    /// From a map, or from a list of `name` and `value`.
    pub fn flags(&self, component: &str, flags: &Node) {
        let named = |item: &Node| Some((item.get("name").text()?, item.get("value")));
        let flags = match flags.is_list() {
            true => flags.items().iter().filter_map(named).collect(),
            false => flags.map(),
        };
        for (name, node) in flags {
            self.component_flag(component, &name, node.text().unwrap_or_default(), &node);
        }
    }

    /// Adds to a flag that takes a list.
    pub fn extend_flag(&self, component: &str, name: &str, mut items: Vec<String>, from: &Node) {
        if let Some(Value::String(given)) = self.table(component).get(name) {
            items.splice(..0, given.split(',').map(str::to_owned));
        }
        self.component_flag(component, name, items, from);
    }

    pub fn component_flag(
        &self,
        component: &str,
        name: &str,
        value: impl Into<Value>,
        from: &Node,
    ) {
        let value = match value.into() {
            Value::String(text) if credentials::is_credential(name, &text) => {
                return from.credential("give the flag a file that holds a secret");
            }
            // A flag's number or boolean is the same without quotes.
            Value::String(text) => (text.parse::<Value>().ok())
                .filter(|it| {
                    (it.is_i64() || it.is_boolean()) && text.trim() == text && text != "-0"
                })
                .unwrap_or(text.into()),
            other => other,
        };
        self.table(component)
            .offer(name.trim_start_matches('-'), value, from);
    }
}
