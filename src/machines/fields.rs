//! Differences between objects, field by field.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::resource::items;

const LONGEST_VALUE: usize = 160;
/// The keys by which a list's items may be told apart.
const NAMES: [&str; 3] = ["name", "path", "key"];
/// Parts of the names of fields in which other tools keep credentials.
const CREDENTIALS: [&str; 8] = [
    "passw",
    "token",
    "secret",
    "accesskey",
    "apikey",
    "privatekey",
    "serviceaccount",
    "credential",
];
/// Parts of the paths of fields that hold files and scripts.
const FREE_TEXT: [&str; 4] = [".content", "Commands", "CloudConfig", "templateOverride"];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Field {
    /// Such as `spec.files[/etc/motd].content` or `metadata.labels["kbuild/pool"]`.
    pub path: String,
    /// Null stands for no value.
    pub old: Value,
    pub new: Value,
}

/// Go leaves these out, so they come and go as controllers write an object back.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.values().all(is_empty),
        _ => false,
    }
}

fn keys(value: &Value) -> impl Iterator<Item = &str> {
    let entries = value.as_object().into_iter().flatten();
    entries.map(|(key, _)| key.as_str())
}

fn below(path: &str, key: &str) -> String {
    match key
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    {
        true if path.is_empty() => key.to_owned(),
        true => format!("{path}.{key}"),
        false => format!("{path}[{key:?}]"),
    }
}

/// Whether `whole` has all that `part` says. Defaults may have been added.
fn holds(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Object(part)) => part.iter().all(|(key, it)| holds(&whole[key], it)),
        (Value::Array(whole), Value::Array(part)) => {
            whole.len() == part.len() && whole.iter().zip(part).all(|(a, b)| holds(a, b))
        }
        _ => whole == part || (is_empty(whole) && is_empty(part)),
    }
}

/// Every field that differs.
pub fn between(old: &Value, new: &Value) -> Vec<Field> {
    let mut found = Vec::new();
    differ("", old, new, &mut found);
    found
}

fn differ(path: &str, old: &Value, new: &Value, found: &mut Vec<Field>) {
    let is_nested = |value: &Value| items(value).iter().any(Value::is_object);
    let mut add = |old: &Value, new: &Value| {
        let (path, old, new) = (path.to_owned(), old.clone(), new.clone());
        found.push(Field { path, old, new });
    };
    let is_label = path.contains("labels") && (*old == "" || *new == "");
    if old == new || (is_empty(old) && is_empty(new) && !is_label) {
    } else if old.is_object() || new.is_object() {
        let plain = |value| Some(value).filter(|it: &&Value| !it.is_object() && !is_empty(it));
        if plain(old).or(plain(new)).is_some() {
            add(
                plain(old).unwrap_or_default(),
                plain(new).unwrap_or_default(),
            );
        }
        for key in BTreeSet::from_iter(keys(old).chain(keys(new))) {
            differ(&below(path, key), &old[key], &new[key], found);
        }
    } else if is_nested(old) || is_nested(new) {
        for (name, old, new) in pair_up(items(old), items(new)) {
            let (path, mut inner) = (format!("{path}[{name}]"), Vec::new());
            differ(&path, old, new, &mut inner);
            // The path already says it.
            let is_name = |it: &Field| {
                let is_key = NAMES.iter().any(|key| it.path == below(&path, key));
                is_key && (it.old == name || it.new == name)
            };
            let has_more = !inner.iter().all(is_name);
            found.extend(inner.into_iter().filter(|it| !(has_more && is_name(it))));
        }
    } else {
        add(old, new);
    }
}

/// By name where the items have names and keep their order, so that one more shifts no other.
fn pair_up<'a>(old: &'a [Value], new: &'a [Value]) -> Vec<(String, &'a Value, &'a Value)> {
    let by_name = |key: &str| {
        let names = |list: &'a [Value]| {
            let names: Vec<_> = Option::from_iter(list.iter().map(|it| it[key].as_str()))?;
            (BTreeSet::from_iter(&names).len() == names.len()).then_some(names)
        };
        let (before, after) = (names(old)?, names(new)?);
        let stayed = before.iter().filter(|name| after.contains(name));
        if !stayed.eq(after.iter().filter(|name| before.contains(name))) {
            return None;
        }
        let find = |list: &'a [Value], name| list.iter().find(|it| it[key] == name);
        let gone = before.iter().filter(|name| !after.contains(name));
        Some(Vec::from_iter(gone.chain(&after).map(|&name| {
            let (old, new) = (find(old, name), find(new, name));
            (
                name.to_owned(),
                old.unwrap_or_default(),
                new.unwrap_or_default(),
            )
        })))
    };
    let at = |list: &'a [Value], index: usize| list.get(index).unwrap_or_default();
    let by_place = (0..old.len().max(new.len())).map(|n| (n.to_string(), at(old, n), at(new, n)));
    (NAMES.into_iter().find_map(by_name)).unwrap_or_else(|| by_place.collect())
}

/// What applying `wanted` would change in `live`, as far as can be told without the server.
///
/// `owned` is kbuild's set of managed fields. If `was_applied`, exactly `wanted` has been applied
/// before. Whoever changed a field since took it from that set, so a field that is still in it and
/// differs was rewritten by a webhook, and would be again.
pub fn pending(wanted: &Value, live: &Value, owned: &Value, was_applied: bool) -> Vec<Field> {
    let mut comparison = Comparison {
        was_applied,
        found: Vec::new(),
    };
    comparison.any("", wanted, live, owned);
    comparison.found
}

struct Comparison {
    was_applied: bool,
    found: Vec<Field>,
}

impl Comparison {
    fn any(&mut self, path: &str, wanted: &Value, live: &Value, owned: &Value) {
        let names = BTreeSet::from_iter(keys(owned).filter_map(|key| key.strip_prefix("f:")));
        let is_merged = keys(owned).any(|key| key.starts_with("k:") || key.starts_with("v:"));
        let is_map = |value: &Value| value.is_object() || value.is_null();
        if (wanted.is_object() || !names.is_empty()) && is_map(wanted) && is_map(live) {
            for key in BTreeSet::from_iter(keys(wanted).chain(names)) {
                let owned = &owned[&format!("f:{key}")];
                self.any(&below(path, key), &wanted[key], &live[key], owned);
            }
        } else if is_merged {
            self.merged_list(path, wanted, live, owned);
        } else if !self.is_settled(wanted, live, !owned.is_null()) {
            differ(path, live, wanted, &mut self.found);
        }
    }

    fn is_settled(&self, wanted: &Value, live: &Value, is_owned: bool) -> bool {
        match is_owned {
            true => self.was_applied,
            false => wanted.is_array() && holds(live, wanted),
        }
    }

    /// A list to which others may add items of their own.
    fn merged_list(&mut self, path: &str, wanted: &Value, live: &Value, owned: &Value) {
        let marks = keys(owned).filter_map(|key| serde_json::from_str(key.get(2..)?).ok());
        let marks: Vec<Value> = marks.collect();
        let is_ours = |item: &&Value| marks.iter().any(|mark| holds(item, mark));
        let is_there = |item| items(live).iter().any(|it| holds(it, item));
        if !(self.was_applied && items(wanted).iter().all(is_there)) {
            let ours = items(live).iter().filter(is_ours).cloned().collect();
            differ(path, &ours, wanted, &mut self.found);
        }
    }
}

impl Field {
    pub fn is_under(&self, path: &str) -> bool {
        let rest = self.path.strip_prefix(path);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    }

    /// The last part of its path that says what it is.
    pub fn name(&self) -> &str {
        let path = self.path.trim_end_matches(".value");
        // A key or an item's name may have dots of its own.
        let last = path.rfind('[').filter(|_| path.ends_with(']'));
        let dot = path[..last.unwrap_or(path.len())].rfind('.');
        &path[dot.map_or(0, |at| at + 1)..]
    }

    /// Hides what may be a credential. `is_foreign` says that another tool wrote the old value.
    pub fn conceal(&mut self, kind: &str, is_foreign: bool) {
        let name = self.name().to_lowercase().replace(['-', '_'], "");
        let is_secret = (kind == "Secret" && !self.is_under("metadata"))
            || self.path.contains("last-applied-configuration")
            || CREDENTIALS.iter().any(|word| name.contains(word));
        let is_free = self.is_under("data") || FREE_TEXT.iter().any(|it| self.path.contains(it));
        for (value, is_foreign) in [(&mut self.old, is_foreign), (&mut self.new, false)] {
            let text = value.to_string();
            let has_login = text.split("://").skip(1).any(|rest| {
                let authority = rest.split(['/', ' ']).next();
                authority.is_some_and(|it| it.contains('@'))
            });
            let is_unknown = is_foreign && (is_free || text.contains("\\n"));
            if (value.is_string() || value.is_array()) && (is_secret || has_login || is_unknown) {
                *value = "(hidden)".into();
            }
        }
    }

    /// The lines that come and go, where the values are texts of several.
    pub fn changed_lines(&self) -> Vec<String> {
        if !self.is_long_text() {
            return Vec::new();
        }
        let [old, new] = [&self.old, &self.new].map(super::resource::text);
        let diff = similar::TextDiff::from_lines(old, new);
        let changes = diff.iter_all_changes();
        let changes = changes.filter(|it| it.tag() != similar::ChangeTag::Equal);
        Vec::from_iter(changes.map(|it| format!("{}{}", it.tag(), it.value().trim_end())))
    }

    fn is_long_text(&self) -> bool {
        let is_long = |value: &Value| value.as_str().is_some_and(|it| it.contains('\n'));
        is_long(&self.old) || is_long(&self.new)
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |value: &Value| {
            let text = match value {
                Value::Null => "(unset)".to_owned(),
                Value::String(text) if text.contains('\n') => "(a text)".to_owned(),
                Value::String(text) if !text.is_empty() => text.clone(),
                other => other.to_string(),
            };
            let cut = text.floor_char_boundary(LONGEST_VALUE);
            format!(
                "{}{}",
                &text[..cut],
                if cut < text.len() { "…" } else { "" }
            )
        };
        match (shown(&self.old), shown(&self.new)) {
            (old, new) if old == new => write!(f, "{} changes", self.path),
            (old, new) => write!(f, "{} {old} → {new}", self.path),
        }
    }
}
