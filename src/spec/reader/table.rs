//! A table, which remembers the keys that were asked of it so that it can report the others.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::{At, Field, FromField, Place, Severity};
use crate::cluster::{Invalid, nearest, one_of};

pub struct Table<'d> {
    /// Its name, or for a table that is not there, the nearest that is.
    pub place: Place<'d>,
    entries: Option<&'d DeTable<'d>>,
    known: Vec<&'static str>,
}

impl<'d> Table<'d> {
    pub(super) fn read<T>(
        place: Place<'d>,
        entries: Option<&'d DeTable<'d>>,
        read: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut table = Self {
            place,
            entries,
            known: Vec::new(),
        };
        let value = read(&mut table);
        for field in table.rest() {
            table.refuse_unknown(&field);
        }
        value
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_none_or(DeTable::is_empty)
    }

    /// Whether `key` is there, valid or not.
    pub fn has(&self, key: &str) -> bool {
        self.entries
            .is_some_and(|entries| entries.contains_key(key))
    }

    pub fn was_asked(&self, key: &str) -> bool {
        self.known.contains(&key)
    }

    /// Passes over the keys that have not been asked for, since an error has left them no meaning.
    pub fn skip_rest(&mut self) {
        self.entries = None;
    }

    /// The place of the key with these parts, or of the nearest table above it that is written.
    pub fn nearest(&self, parts: &[String]) -> Place<'d> {
        let found = (parts.split_first())
            .zip(self.entries)
            .and_then(|((first, rest), entries)| {
                Some((self.wrap(entries.get_key_value(first.as_str())?), rest))
            });
        let Some((field, rest)) = found else {
            return self.place.clone();
        };
        let inner = Self {
            place: field.name_place,
            entries: field.value.as_table(),
            known: Vec::new(),
        };
        inner.nearest(rest)
    }

    pub fn field(&mut self, key: &'static str) -> Option<Field<'d>> {
        if !self.known.contains(&key) {
            self.known.push(key);
        }
        Some(self.wrap(self.entries?.get_key_value(key)?))
    }

    pub fn optional<T: FromField<'d>>(&mut self, key: &'static str) -> Option<T> {
        self.field(key)?.read()
    }

    pub fn or<T: FromField<'d>>(&mut self, key: &'static str, default: T) -> T {
        self.optional(key).unwrap_or(default)
    }

    pub fn or_default<T: FromField<'d> + Default>(&mut self, key: &'static str) -> T {
        self.optional(key).unwrap_or_default()
    }

    /// Reads `default` if the key is not there, and places it at the table. `None` was refused.
    pub fn or_parse<T>(&mut self, key: &'static str, default: &str) -> Option<At<'d, T>>
    where
        T: FromField<'d> + FromStr<Err = Invalid>,
    {
        if let Some(field) = self.field(key) {
            return field.read();
        }
        let place = self.place_of_absent(key);
        Some(At {
            value: place.check(default.parse())?,
            place,
        })
    }

    /// `example` is a value as TOML writes it, for the message if the key is missing.
    pub fn required<T: FromField<'d>>(&mut self, key: &'static str, example: &str) -> Option<T> {
        if !self.has(key) {
            let remedy = match self.place.key() {
                "" => format!("add a line such as `{key} = {example}`"),
                table => format!("add a line such as `{key} = {example}` under `[{table}]`"),
            };
            self.refuse_missing(&[key], Invalid::new(format!("`{key}` is missing"), remedy));
        }
        self.optional(key)
    }

    /// Reports that none of `keys` is there, unless one is only misspelt.
    pub fn refuse_missing(&self, keys: &[&str], invalid: Invalid) {
        let keys = keys.iter().map(|key| self.place.key_of(key)).collect();
        self.place.record(Severity::Error, invalid, keys);
    }

    /// Reads a table with fixed keys. One that is not there reads as an empty one.
    pub fn table<T>(&mut self, key: &'static str, read: impl FnOnce(&mut Self) -> T) -> T {
        let Some(field) = self.field(key) else {
            return Self::read(self.place_of_absent(key), None, read);
        };
        let entries = field.as_table();
        Self::read(field.name_place, entries, read)
    }

    /// The entries of a table whose keys the user chooses, in the order of the text.
    pub fn entries(&mut self, key: &'static str) -> Vec<Field<'d>> {
        self.field(key)
            .map(|field| field.entries())
            .unwrap_or_default()
    }

    /// Like [`Self::entries`], with each name and value read.
    pub fn map<K: FromStr<Err = Invalid> + Ord, V>(
        &mut self,
        key: &'static str,
        mut read: impl FnMut(&Field<'d>) -> Option<V>,
    ) -> BTreeMap<K, V> {
        let entries = self.entries(key);
        entries
            .iter()
            .filter_map(|field| field.read_name().zip(read(field)))
            .collect()
    }

    /// Takes the entries that have not been asked for, in the order of the text.
    pub fn rest(&mut self) -> Vec<Field<'d>> {
        let fields = self
            .entries
            .take()
            .into_iter()
            .flatten()
            .map(|entry| self.wrap(entry));
        let mut rest: Vec<_> = fields
            .filter(|field| !self.known.contains(&field.name))
            .collect();
        rest.sort_by_key(|field| field.name_place.offset());
        rest
    }

    fn place_of_absent(&self, key: &str) -> Place<'d> {
        Place {
            key: self.place.key_of(key).into(),
            is_default: true,
            ..self.place.clone()
        }
    }

    fn wrap(
        &self,
        (name, value): (&'d Spanned<DeString<'d>>, &'d Spanned<DeValue<'d>>),
    ) -> Field<'d> {
        let document = self.place.document;
        let key: Rc<str> = self.place.key_of(name.get_ref()).into();
        Field {
            name: name.get_ref(),
            name_place: Place {
                document,
                key: key.clone(),
                span: name.span(),
                is_default: false,
            },
            place: Place {
                document,
                key,
                span: value.span(),
                is_default: false,
            },
            value: value.get_ref(),
        }
    }

    fn refuse_unknown(&self, field: &Field) {
        if self.place.document.is_full() {
            return;
        }
        let remedy = match nearest(field.name, &self.known) {
            Some(meant) => {
                self.place.spoil(self.place.key_of(meant));
                format!("did you mean `{meant}`?")
            }
            None => format!("remove it, or use {}", one_of(&self.known)),
        };
        field.name_place.refuse("unknown key", remedy);
    }
}
