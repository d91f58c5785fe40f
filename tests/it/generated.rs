//! Seeded values for the key tables of the controllers, and valid specs made of them.

use std::collections::BTreeSet;
use std::path::Path;

use kbuild::cluster::{Cluster, Invalid};
use kbuild::provider::{Key, Kind, Need};
use kbuild::render::objects::{Inputs, Object};
use kbuild::spec::{self, Checked, Severity};
use serde_json::{Map, Value, json};

pub const SSH_KEY: &str =
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl me@laptop";

/// Each kind of text takes those of these that it accepts. Most would trip a careless writer of
/// YAML or TOML. A new [`Kind::Form`] may need one more.
#[rustfmt::skip]
const TEXTS: &[&str] = &[
    "alpha", "beta-2", "a.b", "example.com/name", "no", "null", "010", "1.30", "1e3", "0x1f", "12:30",
    "two words", "a: b", "#hash", "- dash", "'single'", "\"double\"", "back\\slash", "é ☃ 🔑", "---",
    "two\nlines\n", "", "25%", "100%", "5s", "2m30s", "4Gi", "/a/path", "192.0.2.7", "2001:db8::7",
    "192.0.2.21/24", "198.51.100.0/24", "https://example.com:8443/path", "arn:aws:iam::111122223333:role/ops",
    "5f0c6a1e-3b7d-4c2a-9e41-0d8b7a6c5e3f", "vmx-19", SSH_KEY,
];

pub struct Generator {
    pub random: fastrand::Rng,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { random }
    }

    /// Every required key, and about half of the others.
    pub fn table(&mut self, keys: &[Key]) -> Value {
        let mut table = Map::new();
        for key in keys {
            if matches!(key.need, Need::Required(_)) || self.random.bool() {
                let value = self.value(&key.kind);
                let value = value.unwrap_or_else(|| panic!("no sample text fits `{}`", key.name));
                table.insert(key.name.to_owned(), value);
            }
        }
        Value::Object(table)
    }

    /// In the spec's form, and never an empty list or table. `None` if the kind takes none of the texts.
    pub fn value(&mut self, kind: &Kind) -> Option<Value> {
        let length = self.random.usize(1..=3);
        match *kind {
            Kind::Flag => Some(json!(self.random.bool())),
            Kind::Number(least, most) => {
                let small = self.random.i64(least..=most.min(least.saturating_add(64)));
                Some(json!(self.random.choice([least, small, small, most])))
            }
            Kind::Choice(words) => self.random.choice(words).map(|word| json!(word)),
            Kind::List(item) => (0..length).map(|_| self.value(item)).collect(),
            Kind::Map(name, item) => {
                let entry = |_| Some((self.value(name)?.as_str()?.to_owned(), self.value(item)?));
                (0..length).map(entry).collect()
            }
            Kind::Table(keys) => (0..32)
                .map(|_| self.table(keys))
                .find(|it| *it != json!({})),
            Kind::Any(kinds) => {
                // The first is the one that people write most.
                let first = self
                    .random
                    .usize(..kinds.len() * 2)
                    .saturating_sub(kinds.len());
                let mut turns = kinds.iter().cycle().skip(first).take(kinds.len());
                turns.find_map(|kind| self.value(kind))
            }
            _ => {
                let fitting = TEXTS.iter().filter(|text| kind.check_text(text).is_ok());
                self.random
                    .choice(Vec::from_iter(fitting))
                    .map(|text| json!(text))
            }
        }
    }
}

pub fn parse(text: &str) -> Checked<Cluster> {
    let no_files = |_: &Path| Err(Invalid::new("there is no such file", "name none"));
    spec::parse(spec::FILE_NAME, text.as_bytes(), &no_files)
}

pub fn toml(spec: &Value) -> String {
    toml::to_string(spec).unwrap()
}

/// Drops each key of a pool's or `[machines]`'s tables that a rule objects to, until the spec is valid.
/// `None` if a rule wants a key that is not there.
pub fn mend(spec: &mut Value) -> Option<Cluster> {
    loop {
        let checked = parse(&toml(spec));
        if checked.value.is_some() {
            return checked.value;
        }
        let errors = checked
            .diagnostics
            .iter()
            .filter(|it| it.severity == Severity::Error);
        let dropped = errors.filter_map(|error| {
            let depth = if error.key.starts_with("pools") { 4 } else { 3 };
            let parts = Vec::from_iter(error.key.split(['.', '[']).take(depth));
            let (name, tables) = parts.split_last().filter(|_| parts.len() >= depth - 1)?;
            let table = spec.pointer_mut(&format!("/{}", tables.join("/")))?;
            let is_whole_table = parts.len() < depth && table[name].is_object();
            table
                .as_object_mut()
                .filter(|_| !is_whole_table)?
                .remove(*name)
        });
        if dropped.count() == 0 {
            return None;
        }
    }
}

pub fn objects(cluster: &Cluster) -> Vec<Object> {
    Inputs::of_spec(cluster).unwrap().objects().unwrap()
}

/// Shows that a run of generated specs left no key untried.
pub struct Untried(BTreeSet<&'static str>);

impl Untried {
    pub fn of(keys: &[Key]) -> Self {
        Self(keys.iter().map(|key| key.name).collect())
    }

    pub fn tried(&mut self, table: &Value) {
        self.0.retain(|name| table.get(name).is_none());
    }

    pub fn names(&self) -> Vec<&'static str> {
        self.0.iter().copied().collect()
    }
}
