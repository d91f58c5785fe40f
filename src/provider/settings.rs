//! The values of one table of keys, once they are checked.

use serde::Serialize;
use serde_json::{Map, Value};

use super::{Key, Kind};

/// Each value is of its key's kind, defaults are filled in, and no required key is missing.
/// Asking for a key that the table lacks is a slip in kbuild, which debug builds stop at.
#[derive(Clone, Default, Serialize)]
#[serde(transparent)]
pub struct Settings {
    #[serde(skip)]
    keys: &'static [Key],
    values: Map<String, Value>,
}

impl Settings {
    pub fn new(keys: &'static [Key], mut values: Map<String, Value>) -> Self {
        for key in keys {
            if let Some(default) = key.default() {
                values.entry(key.name).or_insert(default);
            }
        }
        Self { keys, values }
    }

    fn key(&self, name: &str) -> Option<&'static Key> {
        let key = self.keys.iter().find(|key| key.name == name);
        debug_assert!(key.is_some() || self.keys.is_empty(), "no key {name}");
        key
    }

    pub fn knows(&self, name: &str) -> bool {
        self.keys.iter().any(|key| key.name == name)
    }

    /// As the spec has it, under the spec's names.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(self.key(name)?.name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub fn number(&self, name: &str) -> Option<i64> {
        self.get(name)?.as_i64()
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name) == Some(&Value::Bool(true))
    }

    pub fn texts(&self, name: &str) -> Vec<&str> {
        let items = self.get(name).and_then(Value::as_array).into_iter();
        items.flatten().filter_map(Value::as_str).collect()
    }

    /// The entries of a [`Kind::Map`] of text.
    pub fn pairs(&self, name: &str) -> Vec<(&str, &str)> {
        let entries = self.get(name).and_then(Value::as_object).into_iter();
        let pairs = entries
            .flatten()
            .map(|(name, value)| Some((&**name, value.as_str()?)));
        pairs.flatten().collect()
    }

    pub fn table(&self, name: &str) -> Option<Self> {
        Self::nested(&self.key(name)?.kind, self.get(name)?)
    }

    /// The items of a list of tables.
    pub fn tables(&self, name: &str) -> Vec<Self> {
        match (self.key(name).map(|key| key.kind), self.get(name)) {
            (Some(Kind::List(kind)), Some(Value::Array(items))) => items
                .iter()
                .filter_map(|item| Self::nested(kind, item))
                .collect(),
            _ => Vec::new(),
        }
    }

    fn nested(kind: &Kind, value: &Value) -> Option<Self> {
        match (kind.for_value(value), value) {
            (Kind::Table(keys), Value::Object(values)) => Some(Self::new(keys, values.clone())),
            _ => None,
        }
    }

    /// One key's value as the other system writes it.
    pub fn field(&self, name: &str) -> Option<Value> {
        Some(Self::foreign(&self.key(name)?.kind, self.get(name)?))
    }

    /// An object with each value at its key's path.
    pub fn fields(&self) -> Value {
        let mut object = Value::Object(Map::new());
        for key in self.keys.iter().filter(|key| !key.path.is_empty()) {
            if let Some(value) = self.field(key.name) {
                *key.path
                    .split('.')
                    .fold(&mut object, |at, part| &mut at[part]) = value;
            }
        }
        object
    }

    fn foreign(kind: &Kind, value: &Value) -> Value {
        match (kind.for_value(value), value) {
            (Kind::List(kind), Value::Array(items)) => {
                items.iter().map(|item| Self::foreign(kind, item)).collect()
            }
            (Kind::Map(_, kind), Value::Object(entries)) => (entries.iter())
                .map(|(name, item)| (name, Self::foreign(kind, item)))
                .collect(),
            _ => Self::nested(kind, value).map_or_else(|| value.clone(), |table| table.fields()),
        }
    }
}

impl From<Settings> for Value {
    fn from(settings: Settings) -> Self {
        settings.values.into()
    }
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        self.values == other.values
    }
}

impl Eq for Settings {}

impl std::fmt::Debug for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.values.fmt(f)
    }
}
