//! What a key is, and what it may hold.

use crate::cluster::{Controller, Platform};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub name: &'static str,
    pub shape: Shape,
    /// One line of Markdown, whose links start at `docs/`.
    pub about: &'static str,
    pub need: Need,
    pub when: When,
    /// Its heading in the reference. With none, it is listed under the key that holds it.
    pub section: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Need {
    Optional,
    /// Wherever its table is written.
    Required,
    /// As JSON writes it.
    Default(&'static str),
    /// In words, where what its absence means depends on something else.
    Usually(&'static str),
}

/// What the spec has to say for a key to be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum When {
    Always,
    Controller(Controller),
    Cloud(Platform),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Text,
    /// Any text, of which editors offer these.
    Hinted(Vec<&'static str>),
    Word(Vec<&'static str>),
    /// One of these, in any letter case.
    LooseWord(Vec<&'static str>),
    Flag,
    /// From the first to the second.
    Integer(i64, i64),
    Number,
    Anything,
    List(Box<Shape>),
    /// A table whose keys the user chooses, with what stands for them in the reference.
    Map(&'static str, Box<Shape>),
    /// A name may stand in it once for each [`When`].
    Table(Vec<Key>),
    Either(Vec<Shape>),
    /// An entry of config: this, or `{ remove = true }`.
    Removable(Box<Shape>),
}

impl Shape {
    /// Itself, or what it is a choice between.
    pub fn alternatives(&self) -> Vec<&Self> {
        match self {
            Self::Either(all) => all.iter().flat_map(Self::alternatives).collect(),
            Self::Removable(inner) => inner.alternatives(),
            _ => vec![self],
        }
    }
}

pub(super) fn key(name: &'static str, shape: Shape, about: &'static str) -> Key {
    Key {
        name,
        shape,
        about,
        need: Need::Optional,
        when: When::Always,
        section: None,
    }
}

impl Key {
    pub(super) fn required(mut self) -> Self {
        self.need = Need::Required;
        self
    }

    pub(super) fn or(mut self, json: &'static str) -> Self {
        self.need = Need::Default(json);
        self
    }

    pub(super) fn usually(mut self, words: &'static str) -> Self {
        self.need = Need::Usually(words);
        self
    }
}

pub(super) fn list(item: Shape) -> Shape {
    Shape::List(Box::new(item))
}

pub(super) fn texts() -> Shape {
    list(Shape::Text)
}

pub(super) fn map(name: &'static str, value: Shape) -> Shape {
    Shape::Map(name, Box::new(value))
}

pub(super) fn word(words: &[&'static str]) -> Shape {
    Shape::Word(words.to_vec())
}

pub(super) fn either<const N: usize>(shapes: [Shape; N]) -> Shape {
    Shape::Either(shapes.into())
}

pub(super) fn table(keys: impl Into<Vec<Key>>) -> Shape {
    Shape::Table(keys.into())
}

pub(super) fn section(title: &str, keys: impl IntoIterator<Item = Key>) -> Vec<Key> {
    let titled = |key| Key {
        section: Some(title.to_owned()),
        ..key
    };
    keys.into_iter().map(titled).collect()
}

pub(super) fn only(when: When, keys: impl IntoIterator<Item = Key>) -> Vec<Key> {
    keys.into_iter().map(|key| Key { when, ..key }).collect()
}
