//! A key of the spec that stands for a field of another system's object.

use serde_json::Value;

use crate::cluster::{ForeignName, Invalid};

#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub name: &'static str,
    /// The field, with dots between its parts. Empty for a key that code places by hand.
    pub path: &'static str,
    pub kind: Kind,
    pub need: Need,
}

#[derive(Clone, Copy, Debug)]
pub enum Need {
    Optional,
    /// With an example, as TOML writes it.
    Required(&'static str),
    /// As JSON writes it.
    Default(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// One line that is not empty.
    Text,
    /// Any text, also none or several lines.
    Lines,
    /// Text that the function accepts.
    Form(fn(&str) -> Result<(), Invalid>),
    Choice(&'static [&'static str]),
    Flag,
    /// A whole number from the first to the second.
    Number(i64, i64),
    List(&'static Kind),
    /// A table whose keys the user chooses. They are of the first kind, which is one of text.
    Map(&'static Kind, &'static Kind),
    Table(&'static [Key]),
    /// The first of these that has the value's type: text, a number, a table and so on.
    Any(&'static [Kind]),
}

pub const fn key(name: &'static str, path: &'static str, kind: Kind) -> Key {
    Key {
        name,
        path,
        kind,
        need: Need::Optional,
    }
}

impl Key {
    pub const fn required(mut self, example: &'static str) -> Self {
        self.need = Need::Required(example);
        self
    }

    pub const fn or(mut self, json: &'static str) -> Self {
        self.need = Need::Default(json);
        self
    }

    pub fn default(&self) -> Option<Value> {
        match self.need {
            Need::Default(json) => serde_json::from_str(json).ok(),
            _ => None,
        }
    }
}

impl Kind {
    pub const TEXTS: Self = Self::List(&Self::Text);
    /// Such as a cloud's tags, whose values may be empty.
    pub const TEXT_MAP: Self = Self::Map(&Self::Text, &Self::Lines);
    pub const POSITIVE: Self = Self::Number(1, i32::MAX as i64);
    pub const NATURAL: Self = Self::Number(0, i32::MAX as i64);
    pub const LABEL: Self = Self::Form(|text| text.parse::<crate::cluster::Label>().map(drop));
    pub const LABELS: Self = Self::Map(
        &Self::LABEL,
        &Self::Form(|text| text.parse::<crate::cluster::LabelValue>().map(drop)),
    );
    pub const ANNOTATIONS: Self = Self::Map(&Self::LABEL, &Self::Lines);
    pub const OBJECT_NAME: Self = Self::Form(check_object_name);
    pub const COUNT_OR_PERCENT: Self = Self::Any(&[Self::NATURAL, Self::Form(check_percent)]);

    /// The kind that a value of this type is read as. For any but [`Self::Any`], itself.
    pub fn for_value(&self, value: &Value) -> &Self {
        let Self::Any(kinds) = self else {
            return self;
        };
        let mut kinds = kinds.iter().map(|kind| kind.for_value(value));
        let first = kinds.clone().next();
        (kinds.find(|kind| kind.has_type_of(value)).or(first)).unwrap_or(self)
    }

    fn has_type_of(&self, value: &Value) -> bool {
        match self {
            Self::Text | Self::Lines | Self::Form(_) | Self::Choice(_) => value.is_string(),
            Self::Flag => value.is_boolean(),
            Self::Number(..) => value.is_number(),
            Self::List(_) => value.is_array(),
            Self::Map(..) | Self::Table(_) => value.is_object(),
            Self::Any(kinds) => kinds.iter().any(|kind| kind.has_type_of(value)),
        }
    }

    /// The text as it is kept: a choice takes its own letter case.
    pub fn check_text<'t>(&self, text: &'t str) -> Result<&'t str, Invalid> {
        match self {
            Self::Text => text.parse::<ForeignName>().map(|_| text),
            Self::Form(check) => check(text).map(|()| text),
            Self::Choice(known) => (known.iter().copied())
                .find(|word| word.eq_ignore_ascii_case(text))
                .ok_or_else(|| Invalid::unknown(text, "a value that this key takes", known)),
            _ => Ok(text),
        }
    }

    pub fn check_number(&self, number: i128) -> Result<i64, Invalid> {
        let (least, most) = match self {
            Self::Number(least, most) => (*least, *most),
            _ => (i64::MIN, i64::MAX),
        };
        let fitting = i64::try_from(number).ok();
        let refusal = || {
            Invalid::new(
                format!("{number} is out of range"),
                format!("use {least} to {most}"),
            )
        };
        fitting
            .filter(|it| (least..=most).contains(it))
            .ok_or_else(refusal)
    }
}

fn check_object_name(text: &str) -> Result<(), Invalid> {
    crate::cluster::Name::for_node(text)
        .map(drop)
        .ok_or_else(|| {
            let form = "use up to 253 lower-case letters, digits, dots and inner hyphens";
            Invalid::not(text, "the name of a Kubernetes object", form)
        })
}

fn check_percent(text: &str) -> Result<(), Invalid> {
    let digits = text
        .strip_suffix('%')
        .filter(|it| it.bytes().all(|b| b.is_ascii_digit()));
    let percent = digits.and_then(|it| it.parse::<u8>().ok());
    let form = "write a number with no quotes, or a percentage such as \"25%\"";
    (percent.filter(|it| *it <= 100).map(drop))
        .ok_or_else(|| Invalid::not(text, "a percentage", form))
}
