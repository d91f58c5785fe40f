//! A spec in the making, which remembers the field behind each value.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use serde_json::{Map, Value};

use super::write::Layout;
use crate::credentials;
use crate::import::{Node, Severity};
use crate::provider::Key;

/// One table of the spec. It comes to be when something is set in it.
#[derive(Clone, Default)]
pub struct Draft {
    state: Rc<RefCell<State>>,
    path: Vec<String>,
}

#[derive(Default)]
pub struct State {
    pub root: Map<String, Value>,
    pub layout: Layout,
    /// By the dotted key that diagnostics give.
    origins: BTreeMap<String, Origin>,
    pushed: HashSet<(Vec<String>, Value)>,
}

struct Origin {
    node: Node,
    /// The path of a value that the spec can do without.
    offered: Option<Vec<String>>,
}

impl State {
    fn table(&mut self, path: &[String]) -> Option<&mut Map<String, Value>> {
        path.iter().try_fold(&mut self.root, |table, key| {
            table
                .entry(key)
                .or_insert_with(|| Map::new().into())
                .as_object_mut()
        })
    }

    fn remove(&mut self, path: &[String]) -> Option<Value> {
        let (key, above) = path.split_last()?;
        let table = (above.iter()).try_fold(&mut self.root, |table, key| {
            table.get_mut(key)?.as_object_mut()
        });
        table?.remove(key)
    }

    /// That of `key`, or of the nearest table above it.
    fn nearest(&self, key: &str) -> Option<&Origin> {
        let above = key.rmatch_indices(['.', '[']).map(|(end, _)| &key[..end]);
        [key]
            .into_iter()
            .chain(above)
            .find_map(|key| self.origins.get(key))
    }

    pub fn origin(&self, key: &str) -> Option<&Node> {
        let below = || {
            self.origins
                .range(key.to_owned()..)
                .next()
                .filter(|it| it.0.starts_with(key))
        };
        Some(&self.nearest(key).or_else(|| Some(below()?.1))?.node)
    }

    /// Takes out the value at or around `key` if it was only offered, and gives its field.
    pub fn withdraw(&mut self, key: &str) -> Option<Node> {
        let origin = self.nearest(key)?;
        let (node, path) = (origin.node.clone(), origin.offered.clone()?);
        self.remove(&path).map(|_| node)
    }
}

impl Draft {
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    #[must_use]
    pub fn root(&self) -> Self {
        Self {
            state: self.state.clone(),
            path: Vec::new(),
        }
    }

    #[must_use]
    pub fn table(&self, key: &str) -> Self {
        let mut table = self.clone();
        table.path.push(key.to_owned());
        table
    }

    /// `path` has dots between its keys.
    #[must_use]
    pub fn at(&self, path: &str) -> Self {
        path.split('.')
            .fold(self.clone(), |table, key| table.table(key))
    }

    pub fn name(&self) -> &str {
        self.path.last().map_or("", String::as_str)
    }

    pub fn get(&self, key: &str) -> Option<Value> {
        let state = self.state.borrow();
        let table =
            (self.path.iter()).try_fold(&state.root, |table, key| table.get(key)?.as_object());
        table?.get(key).cloned()
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn remove(&self, key: &str) {
        self.state().remove(&self.table(key).path);
    }

    /// Null and empty lists and tables set nothing, and no credential gets in.
    pub fn set(&self, key: &str, value: impl Into<Value>, from: &Node) {
        self.put(key, value.into(), from, false);
    }

    /// If the spec cannot take it, it is left out with a note.
    pub fn offer(&self, key: &str, value: impl Into<Value>, from: &Node) {
        self.put(key, value.into(), from, true);
    }

    fn put(&self, key: &str, value: Value, from: &Node, is_offered: bool) {
        let is_empty = |value: &Value| {
            value.as_array().is_some_and(Vec::is_empty)
                || value.as_object().is_some_and(Map::is_empty)
        };
        let Some(value) = screened(value, from).filter(|value| !is_empty(value)) else {
            return;
        };
        let (mut state, path) = (self.state(), self.table(key).path);
        if let Some(table) = state.table(&self.path) {
            table.insert(key.to_owned(), value);
        }
        let (key, offered) = (dotted(&path), is_offered.then_some(path));
        state.origins.insert(
            key,
            Origin {
                node: from.clone(),
                offered,
            },
        );
    }

    /// Adds to a list what is not in it yet.
    pub fn push(&self, key: &str, value: impl Into<Value>, from: &Node) {
        let Some(value) = screened(value.into(), from) else {
            return;
        };
        self.table(key).trace(from);
        let mut state = self.state();
        let is_new = state.pushed.insert((self.table(key).path, value.clone()));
        let list =
            (state.table(&self.path)).map(|it| it.entry(key).or_insert(Value::Array(Vec::new())));
        if let Some(Value::Array(items)) = list
            && (is_new || !items.contains(&value))
        {
            items.push(value);
        }
    }

    pub fn text(&self, key: &str, node: &Node) {
        self.set(key, node.text(), node);
    }

    pub fn flag(&self, key: &str, node: &Node) {
        self.set(key, node.flag(), node);
    }

    pub fn texts(&self, key: &str, node: &Node) {
        self.set(key, node.texts(), node);
    }

    /// Sets each key whose path leads to a value below `node`.
    pub fn lift(&self, node: &Node, keys: &[Key]) {
        for key in keys.iter().filter(|key| !key.path.is_empty()) {
            self.take(key.name, &node.at(key.path), keys);
        }
    }

    /// Sets one of `keys` from `node`, whatever its path is.
    pub fn take(&self, name: &str, node: &Node, keys: &[Key]) {
        let key = keys.iter().find(|key| key.name == name);
        debug_assert!(key.is_some(), "no key {name}");
        self.table(name).trace(node);
        self.set(name, key.and_then(|key| node.value(&key.kind)), node);
    }

    /// The table is written even if it is empty.
    pub fn keep(&self, from: &Node) {
        self.state().table(&self.path);
        self.trace(from);
    }

    /// Errors about this key will point at `from`, unless a value comes from elsewhere.
    pub fn trace(&self, from: &Node) {
        let origin = Origin {
            node: from.clone(),
            offered: None,
        };
        self.state()
            .origins
            .entry(dotted(&self.path))
            .or_insert(origin);
    }

    pub fn comment(&self, text: &str) {
        self.state()
            .layout
            .comments
            .insert(self.path.clone(), text.to_owned());
    }
}

/// As a diagnostic gives it.
fn dotted(path: &[String]) -> String {
    let quoted = |key: &String| match super::write::is_bare(key) {
        true => key.clone(),
        false => format!("{key:?}"),
    };
    path.iter().map(quoted).collect::<Vec<_>>().join(".")
}

/// Without nulls and credentials. A table that has lost one, such as a file, is of no use without it.
fn screened(value: Value, from: &Node) -> Option<Value> {
    match value {
        Value::Null => None,
        Value::String(text) if credentials::is_in(&text) => {
            let bare = credentials::without_logins(&text);
            let is_url = !text.contains(char::is_whitespace) && !credentials::is_in(&bare);
            let cause = match is_url {
                true => "the login in this URL is a credential, which is never copied",
                false => "this holds a credential, so it is not copied",
            };
            let remedy =
                "store it with `kbuild secret set`, and give it in a file that names the secret";
            from.note(Severity::Loss, cause, remedy);
            is_url.then_some(bare.into())
        }
        Value::Array(items) => Some(
            items
                .into_iter()
                .filter_map(|it| screened(it, from))
                .collect(),
        ),
        Value::Object(entries) => (entries.into_iter().filter(|(_, it)| !it.is_null()))
            .map(|(key, item)| Some((key, screened(item, from)?)))
            .collect(),
        other => Some(other),
    }
}
