//! Joins a [provider's table](crate::provider), which has names, types and defaults, to notes on what they mean.

use crate::provider::machine_controller::is_credential;
use crate::provider::{self, Kind};
use crate::spec::schema::shape::{key, list, map, section};
use crate::spec::schema::{Key, Need, Shape};

/// Each is `KEY` or `TABLE.KEY`, in which `|` parts names; then a default that the provider's table
/// lacks, in words; then the meaning. The first that fits counts.
pub type Notes = [(&'static str, &'static str, &'static str)];

#[rustfmt::skip]
const REFERENCES: &Notes = &[
    ("secret", "", "Has machine-controller read the value from a Secret. [A credential](machine-controller.md#references) takes only this"),
    ("config_map", "", "Has machine-controller read the value from a ConfigMap"),
    ("secret|config_map.name", "", "The object's name"),
    ("secret|config_map.key", "", "The key in it that holds the value"),
    ("secret|config_map.namespace", "", "The object's namespace"),
];

pub fn noted(keys: &[provider::Key], notes: &Notes) -> Vec<Key> {
    within("", keys, notes)
}

/// For keys that a second table gives defaults for, so that neither has to hold a required one.
pub fn with_defaults_elsewhere(keys: &[provider::Key], notes: &Notes) -> Vec<Key> {
    let relaxed = |key: Key| match key.need {
        Need::Required => key.usually("required"),
        _ => key,
    };
    noted(keys, notes).into_iter().map(relaxed).collect()
}

fn within(table: &str, keys: &[provider::Key], notes: &Notes) -> Vec<Key> {
    let join = |given: &provider::Key| {
        let fits = |pattern: &str| {
            let (tables, names) = pattern.split_once('.').unwrap_or(("", pattern));
            tables.split('|').any(|it| it == table) && names.split('|').any(|it| it == given.name)
        };
        let note = notes.iter().find(|(pattern, ..)| fits(pattern));
        let (_, usually, about) = note.copied().unwrap_or_default();
        let kind = match &given.kind {
            // Text is read there only to say why it is refused.
            Kind::Any([reference, _]) if is_credential(given) => reference,
            kind => kind,
        };
        let key = key(given.name, shape(given.name, kind, notes), about);
        match given.need {
            provider::Need::Default(json) => key.or(json),
            _ if !usually.is_empty() => key.usually(usually),
            provider::Need::Required(_) => key.required(),
            provider::Need::Optional => key,
        }
    };
    keys.iter().map(join).collect()
}

fn shape(name: &str, kind: &Kind, notes: &Notes) -> Shape {
    match *kind {
        Kind::Text | Kind::Lines | Kind::Form(_) => Shape::Text,
        Kind::Choice(words) => Shape::LooseWord(words.to_vec()),
        Kind::Flag => Shape::Flag,
        Kind::Number(least, most) => Shape::Integer(least, most),
        Kind::List(item) => list(shape(name, item, notes)),
        Kind::Map(_, value) => map("NAME", shape(name, value, notes)),
        Kind::Table(keys) if keys.iter().any(|it| it.path == "secretKeyRef") => {
            Shape::Table(section(
                "A reference for machine-controller",
                noted(keys, REFERENCES),
            ))
        }
        Kind::Table(keys) => Shape::Table(within(name, keys, notes)),
        Kind::Any(kinds) => Shape::Either(kinds.iter().map(|it| shape(name, it, notes)).collect()),
    }
}
