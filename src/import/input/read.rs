//! Reads fields as the types that importers ask for, and marks them as carried over.

use serde_json::{Map, Value};

use super::yaml::{Body, Usage};
use super::{Node, marks};
use crate::cluster::Invalid;
use crate::credentials;
use crate::provider::{Key, Kind};

impl Node {
    fn mark_read(&self) {
        if let Some(item) = self.item().filter(|it| it.usage.get() == Usage::Unread) {
            item.usage.set(Usage::Read);
        }
    }

    /// The value is not quoted, since it may be a credential in the wrong place.
    fn mismatch<T>(&self, wanted: &str, remedy: &str) -> Option<T> {
        let Invalid { cause, remedy } = match self.unfilled_mark() {
            Some(mark) => marks::refusal(&mark),
            None => Invalid::new(format!("this is not {wanted}"), remedy),
        };
        self.refuse(cause, remedy);
        None
    }

    /// Any scalar as it is written, template marks and all.
    pub fn verbatim(&self) -> Option<String> {
        self.mark_read();
        match self.peek() {
            _ if self.is_empty() => None,
            Some(text) => Some(text.to_owned()),
            None => self.mismatch("text", "give one value, not a list or a map"),
        }
    }

    pub fn text(&self) -> Option<String> {
        let text = self.verbatim()?;
        match self.is_unfilled() {
            true => self.mismatch("text", ""),
            false => Some(text),
        }
    }

    pub fn number(&self) -> Option<i64> {
        integer(&self.text()?).or_else(|| self.mismatch("a whole number", "write digits alone"))
    }

    pub fn flag(&self) -> Option<bool> {
        boolean(&self.text()?).or_else(|| self.mismatch("a boolean", "write true or false"))
    }

    /// A size such as `8Gi`, in whole `unit`s of bytes, rounded up.
    pub fn quantity(&self, unit: u64) -> Option<i64> {
        let text = self.text()?;
        let (digits, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let power =
            |suffixes: [&str; 6]| (0..).zip(suffixes).find(|it| it.1 == suffix).map(|it| it.0);
        let binary = power(["", "Ki", "Mi", "Gi", "Ti", "Pi"]).map(|power| 1024_f64.powi(power));
        let decimal = power(["", "k", "M", "G", "T", "P"]).map(|power| 1000_f64.powi(power));
        match digits.parse::<f64>().ok().zip(binary.or(decimal)) {
            Some((number, factor)) => Some((number * factor / unit as f64).ceil() as i64),
            None => self.mismatch("a size", "write it as `8Gi` or `512Mi`"),
        }
    }

    /// Its items, or an error if it is something other than a list.
    pub fn list(&self) -> Vec<Self> {
        if !self.is_list() && !self.is_empty() {
            self.mismatch::<()>("a list", "start each item with `- `");
        }
        self.items()
    }

    /// Its entries, but for credentials, or an error if it is something other than a map.
    pub fn map(&self) -> Vec<(String, Self)> {
        self.expect_map();
        let mut entries = self.entries();
        entries.retain(|(key, node)| {
            if let Some(Invalid { cause, remedy }) =
                marks::find(key, false).map(|it| marks::refusal(&it))
            {
                node.refuse(cause, remedy);
            } else if node
                .peek()
                .is_some_and(|text| credentials::is_credential(key, text))
            {
                node.credential("keep it in a Secret");
            }
            !node.is_settled()
        });
        entries
    }

    fn expect_map(&self) {
        if !self.is_map() && !self.is_empty() {
            self.mismatch::<()>("a map", "write `KEY: VALUE` lines below it");
        }
    }

    pub fn texts(&self) -> Vec<String> {
        self.list().iter().filter_map(Self::text).collect()
    }

    pub fn pairs(&self) -> Vec<(String, String)> {
        let entries = self.map().into_iter();
        entries
            .map(|(key, node)| (key, node.text().unwrap_or_default()))
            .collect()
    }

    /// With the types that YAML 1.1 gives.
    pub fn json(&self) -> Value {
        self.mark_read();
        match self.body() {
            Body::Null => Value::Null,
            Body::Scalar { text, is_plain } => {
                let fraction = || text.parse::<serde_json::Number>().ok().map(Value::Number);
                let typed = (boolean(text).map(Value::from)).or(integer(text).map(Value::from));
                let typed = typed.or_else(fraction).filter(|_| *is_plain);
                typed.unwrap_or_else(|| self.text().unwrap_or_default().into())
            }
            Body::List(_) => self.items().iter().map(Self::json).collect(),
            Body::Map(_) => self
                .map()
                .into_iter()
                .map(|(key, node)| (key, node.json()))
                .collect(),
        }
    }

    /// Skips it if it is absent or this scalar, and says whether it did.
    pub fn default_is(&self, default: &str) -> bool {
        let is_default = self.peek().map_or(!self.exists(), |text| {
            text == default
                || boolean(default).is_some_and(|it| boolean(text) == Some(it))
                || integer(default).is_some_and(|it| integer(text) == Some(it))
        });
        if is_default {
            self.skip();
        }
        is_default
    }

    /// As the spec writes a value of this kind. What is settled is left out.
    pub fn value(&self, kind: &Kind) -> Option<Value> {
        if !self.exists() || self.is_settled() {
            return None;
        }
        match kind {
            Kind::Text | Kind::Lines | Kind::Form(_) => self.text().map(Value::from),
            Kind::Choice(_) => {
                let text = self.text()?;
                Some(kind.check_text(&text).unwrap_or(&text).into())
            }
            Kind::Flag => self.flag().map(Value::from),
            // Go writes 0 for a number that is not set.
            Kind::Number(least, _) => self
                .number()
                .filter(|it| *it != 0 || *least <= 0)
                .map(Value::from),
            Kind::List(kind) => Some(self.list().iter().filter_map(|it| it.value(kind)).collect()),
            Kind::Map(_, kind) => {
                let is_text = matches!(kind, Kind::Lines | Kind::Form(_));
                let entries = self.map().into_iter().filter_map(|(key, node)| {
                    let blank = (is_text && node.is_empty()).then(|| Value::from(""));
                    Some((key, node.value(kind).or(blank)?))
                });
                Some(entries.collect())
            }
            Kind::Table(keys) => {
                self.expect_map();
                let values = self
                    .fields(keys)
                    .map(|(key, value, _)| (key.to_owned(), value));
                let values: Map<_, _> = values
                    .filter(|(_, value)| *value != Value::Array(Vec::new()))
                    .collect();
                (!values.is_empty()).then_some(values.into())
            }
            Kind::Any(_) => self.value(kind.for_value(&self.sample())),
        }
    }

    /// Each key that has a value at its path, with the field that gave it.
    pub fn fields<'k>(&self, keys: &'k [Key]) -> impl Iterator<Item = (&'k str, Value, Self)> {
        keys.iter()
            .filter(|key| !key.path.is_empty())
            .filter_map(|key| {
                let node = self.at(key.path);
                Some((key.name, node.value(&key.kind)?, node))
            })
    }

    /// Some value of the type that it is written in.
    fn sample(&self) -> Value {
        match self.body() {
            Body::List(_) => Value::Array(Vec::new()),
            Body::Map(_) => Value::Object(Map::new()),
            Body::Scalar {
                text,
                is_plain: true,
            } if boolean(text).is_some() => true.into(),
            Body::Scalar {
                text,
                is_plain: true,
            } if integer(text).is_some() => 0.into(),
            _ => "".into(),
        }
    }
}

fn boolean(text: &str) -> Option<bool> {
    match &*text.get(..text.len().min(6))?.to_lowercase() {
        "true" | "yes" | "on" | "y" => Some(true),
        "false" | "no" | "off" | "n" => Some(false),
        _ => None,
    }
}

/// As Kubernetes reads one: `0644` is octal, and `3.0` is whole.
fn integer(text: &str) -> Option<i64> {
    let text = text.replace('_', "");
    let whole = text.strip_suffix(".0").unwrap_or(&text);
    let bases = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)];
    let based = (bases.iter())
        .find_map(|(start, base)| i64::from_str_radix(whole.strip_prefix(start)?, *base).ok());
    based.or_else(|| whole.parse().ok())
}
