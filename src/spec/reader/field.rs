//! One value of a document, and the types that it can be read as.

use std::path::PathBuf;
use std::str::FromStr;

use toml::de::{DeTable, DeValue};

use super::{Place, Table};
use crate::cluster::Invalid;

/// In one list, or one table whose keys the user chooses.
const MOST_ITEMS: usize = 65_536;

#[derive(Clone)]
pub struct Field<'d> {
    /// The last part of its key.
    pub name: &'d str,
    pub name_place: Place<'d>,
    pub place: Place<'d>,
    pub value: &'d DeValue<'d>,
}

impl<'d> Field<'d> {
    pub fn read<T: FromField<'d>>(&self) -> Option<T> {
        T::from_field(self)
    }

    /// Reads its name, in a table whose keys the user chooses.
    pub fn read_name<T: FromStr<Err = Invalid>>(&self) -> Option<T> {
        self.name_place.check(self.name.parse())
    }

    /// Reads it as a table with fixed keys.
    pub fn table<T>(&self, read: impl FnOnce(&mut Table<'d>) -> T) -> Option<T> {
        let entries = self.as_table()?;
        Some(Table::read(self.name_place.clone(), Some(entries), read))
    }

    /// Its entries in the order of the text, as a table whose keys the user chooses.
    pub fn entries(&self) -> Vec<Self> {
        let fits = self.check_count(self.value.as_table().map_or(0, DeTable::len));
        (fits.and_then(|()| self.table(Table::rest))).unwrap_or_default()
    }

    fn check_count(&self, count: usize) -> Option<()> {
        if count <= MOST_ITEMS {
            return Some(());
        }
        let cause = format!("this has more than {MOST_ITEMS} entries");
        self.name_place.error(Invalid::new(cause, "give fewer"))
    }

    /// The value as it was typed.
    pub fn as_written(&self) -> &'d str {
        self.place.as_written()
    }

    /// A path, exactly as it is written.
    pub fn path_text(&self) -> Option<&'d str> {
        let text: &str = self.read()?;
        if text.is_empty() || text.contains(char::is_control) {
            let remedy = "give a file's path, on one line";
            return self.place.error(Invalid::not(text, "a path", remedy));
        }
        Some(text)
    }

    /// Reports that the value should have been `wanted`.
    pub fn mismatch<T>(&self, wanted: &str, remedy: impl Into<String>) -> Option<T> {
        let found = match self.value {
            DeValue::String(_) => "text",
            DeValue::Integer(_) | DeValue::Float(_) => "a number",
            DeValue::Boolean(_) => "true or false",
            DeValue::Datetime(_) => "a date or time",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        self.place.error(Invalid::new(
            format!("expected {wanted}, but found {found}"),
            remedy,
        ))
    }

    pub(super) fn as_table(&self) -> Option<&'d DeTable<'d>> {
        if let DeValue::Table(entries) = self.value {
            return Some(entries);
        }
        let key = self.place.key();
        self.place.spoil(key.to_owned());
        let remedy = format!("write `{{ KEY = VALUE }}`, or put the keys under `[{key}]`");
        self.mismatch("a table", remedy)
    }
}

pub trait FromField<'d>: Sized {
    /// Reports why, if it gives `None`.
    fn from_field(field: &Field<'d>) -> Option<Self>;
}

/// Lets types be read from text through their `FromStr<Err = Invalid>`.
macro_rules! from_text {
    ($($type:ty),+ $(,)?) => {$(
        impl<'d> $crate::spec::reader::FromField<'d> for $type {
            fn from_field(field: &$crate::spec::reader::Field<'d>) -> Option<Self> {
                field.place.check(field.read::<&str>()?.parse())
            }
        }
    )+};
}
pub(crate) use from_text;

/// A value with its place, for checks that span several keys.
#[derive(Clone)]
pub struct At<'d, T> {
    pub value: T,
    pub place: Place<'d>,
}

impl<'d, T: FromField<'d>> FromField<'d> for At<'d, T> {
    fn from_field(field: &Field<'d>) -> Option<Self> {
        Some(Self {
            value: field.read()?,
            place: field.place.clone(),
        })
    }
}

impl<'d> FromField<'d> for Field<'d> {
    fn from_field(field: &Self) -> Option<Self> {
        Some(field.clone())
    }
}

impl<'d> FromField<'d> for &'d str {
    fn from_field(field: &Field<'d>) -> Option<Self> {
        let remedy = match field.value {
            DeValue::String(text) => return Some(text),
            DeValue::Array(_) => "give one value, in quotes".to_owned(),
            DeValue::Table(_) => {
                "give one value; if the key holds a dot, put it in quotes".to_owned()
            }
            _ => format!("put it in quotes: \"{}\"", field.as_written()),
        };
        field.mismatch("text", remedy)
    }
}

/// A path on this machine. A relative one is given from the spec's folder, whichever file has it.
impl FromField<'_> for PathBuf {
    fn from_field(field: &Field) -> Option<Self> {
        let text = field.path_text()?;
        Some(match text.starts_with("~/") {
            true => text.into(),
            false => field.place.folder().join(text),
        })
    }
}

impl FromField<'_> for bool {
    fn from_field(field: &Field) -> Option<Self> {
        let remedy = "write `true` or `false`, with no quotes";
        (field.value.as_bool()).or_else(|| field.mismatch("true or false", remedy))
    }
}

impl FromField<'_> for i128 {
    fn from_field(field: &Field) -> Option<Self> {
        let Some(integer) = field.value.as_integer() else {
            return field.mismatch("a whole number", "write digits, with no quotes");
        };
        let number = Self::from_str_radix(integer.as_str(), integer.radix());
        field.place.check(
            number.map_err(|_| Invalid::new("this number is too large", "give a smaller one")),
        )
    }
}

/// Leaves out the items that it refuses.
impl<'d, T: FromField<'d>> FromField<'d> for Vec<T> {
    fn from_field(field: &Field<'d>) -> Option<Self> {
        let Some(items) = field.value.as_array() else {
            return field.mismatch("a list", "put the items in brackets: [\"one\", \"two\"]");
        };
        field.check_count(items.len())?;
        let fields = items.iter().map(|item| Field {
            place: Place {
                span: item.span(),
                ..field.place.clone()
            },
            value: item.get_ref(),
            ..field.clone()
        });
        Some(fields.filter_map(|item| item.read()).collect())
    }
}
