//! A layer's sysctls, modules, users, checks, flags, variables and parameters.

use std::collections::BTreeMap;
use std::str::FromStr;

use minijinja::Value;
use toml::de::DeValue;

use super::entries::only_one;
use super::{Change, Reader, or_removal};
use crate::cluster::{Account, Check, Component, FlagValue, Invalid, Probe, Span, User, Word};
use crate::spec::reader::{At, Field, Table};

impl Reader<'_> {
    pub(super) fn keys(&mut self, table: &mut Table) {
        self.each(table.entries("sysctls"), sysctl, Change::Sysctl);
        match table.field("modules") {
            Some(list) if !list.value.is_table() => {
                for At { value, place } in list.read::<Vec<At<Word>>>().unwrap_or_default() {
                    self.push(Change::Module(value, Some(String::new())), place.origin());
                }
            }
            Some(modules) => self.each(modules.entries(), module_options, Change::Module),
            None => {}
        }
        self.each(table.entries("users"), user, Change::User);
        self.each(table.entries("checks"), check, Change::Check);
        for component in Component::ALL {
            let change = |FlagName(name), value| Change::Flag(component, name, value);
            self.each(table.entries(component.name()), flag, change);
        }
        let change = |name: Word, value| Change::Variable(name.to_string(), value);
        self.each(table.entries("vars"), value, change);
    }

    fn each<K: FromStr<Err = Invalid>, V>(
        &mut self,
        fields: Vec<Field>,
        read: fn(&Field) -> Option<V>,
        change: impl Fn(K, Option<V>) -> Change,
    ) {
        for field in fields {
            if let Some((name, value)) = field.read_name().zip(or_removal(&field, read)) {
                self.push(change(name, value), field.name_place.origin());
            }
        }
    }

    pub(super) fn parameters(&mut self, table: &mut Table) {
        for given in table.entries("parameters") {
            let Some(recipe) = self.library.load(given.name, &given.name_place) else {
                continue;
            };
            for field in given.entries() {
                if let Some(value) = recipe.parameter(&field) {
                    let change = Change::Parameter(given.name.into(), field.name.into(), value);
                    self.push(change, field.name_place.origin());
                }
            }
        }
    }
}

struct FlagName(Word);

impl FromStr for FlagName {
    type Err = Invalid;

    /// One spelling for each flag, or a layer would not replace another's.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut meant = String::new();
        let mut follows_word = false;
        for letter in text.trim_start_matches('-').chars() {
            if letter.is_uppercase() && follows_word {
                meant.push('-');
            }
            follows_word = letter.is_lowercase();
            meant.push(if letter == '_' {
                '-'
            } else {
                letter.to_ascii_lowercase()
            });
        }
        let name = meant.parse()?;
        if meant != text {
            return Err(Invalid::not(
                text,
                "a flag's name",
                format!("write `{meant}`"),
            ));
        }
        Ok(Self(name))
    }
}

fn one_line(field: &Field, what: &str) -> Option<String> {
    let text: &str = field.read()?;
    if text.contains(|c: char| c.is_control() && c != '\t') {
        return (field.place).error(Invalid::not(text, what, "keep it to one line"));
    }
    Some(text.to_owned())
}

fn sysctl(field: &Field) -> Option<String> {
    match field.value {
        DeValue::Integer(_) => field.read::<i128>().map(|number| number.to_string()),
        DeValue::Boolean(_) => field.mismatch("a number or text", "write 1 or 0"),
        _ => Some(one_line(field, "a sysctl's value")?.trim().to_owned()),
    }
}

fn module_options(field: &Field) -> Option<String> {
    field.table(|table| {
        let Some(field) = table.field("options") else {
            return Some(String::new());
        };
        let what = "a module's options";
        let options = one_line(&field, what)?;
        // modprobe would join the next line to this one.
        if options.contains('\\') {
            return (field.place).error(Invalid::not(&options, what, "take out the backslash"));
        }
        Some(options.trim().to_owned())
    })?
}

fn user(field: &Field) -> Option<User> {
    if field.name.parse::<u32>().is_ok() {
        let invalid = Invalid::not(field.name, "a user's name", "give a name, and set `uid`");
        return field.name_place.error(invalid);
    }
    let uid = |field: Field| {
        let uid = u32::try_from(field.read::<i128>()?).ok();
        let invalid = || Invalid::not(field.as_written(), "a user ID", "use 0 to 4294967294");
        (field.place).check(uid.filter(|uid| *uid != u32::MAX).ok_or_else(invalid))
    };
    let path = |At { value, place }: At<&str>| {
        if value.contains(':') {
            return place.error(Invalid::not(value, "a user's path", "take out the colon"));
        }
        place.check(value.parse())
    };
    field.table(|table| User {
        uid: table.field("uid").and_then(uid),
        groups: table
            .or_default::<Vec<Account>>("groups")
            .into_iter()
            .collect(),
        home: table.optional("home").and_then(path),
        shell: table.optional("shell").and_then(path),
        system: table.or_default("system"),
    })
}

pub(super) fn describe_user(user: &User) -> String {
    let kind = if user.system { "system user" } else { "user" };
    let groups = Vec::from_iter(user.groups.iter().map(Account::as_str)).join(" ");
    let parts = [
        Some(kind.to_owned()),
        user.uid.map(|uid| format!("uid {uid}")),
        (!groups.is_empty()).then(|| format!("groups {groups}")),
        user.home.as_ref().map(|home| format!("home {home}")),
        user.shell.as_ref().map(|shell| format!("shell {shell}")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn check(field: &Field) -> Option<Check> {
    field.table(|table| {
        let timeout = table.or("timeout", Span::seconds(60));
        let given = only_one(table, &["http", "command"])?;
        let probe = match given.name {
            "http" => Probe::Http(given.read::<&str>()?.to_owned()),
            _ => Probe::Command(Vec::from_iter(
                given.read::<Vec<&str>>()?.into_iter().map(String::from),
            )),
        };
        let check = Check { probe, timeout };
        let remedy = "a check is made on the node itself, and may take up to \"1h\"";
        let usable = check.for_agent().validate();
        (table.place).check(usable.map_err(|error| Invalid::new(error.to_string(), remedy)))?;
        Some(check)
    })?
}

pub(super) fn describe_check(Check { probe, timeout }: &Check) -> String {
    match probe {
        Probe::Http(url) => format!("{url} within {timeout}"),
        Probe::Command(words) => format!("{words:?} within {timeout}"),
    }
}

fn flag(field: &Field) -> Option<FlagValue> {
    let one = |field: &Field| match field.value {
        DeValue::Integer(_) => field.read::<i128>().map(|number| number.to_string()),
        DeValue::Float(_) | DeValue::Boolean(_) => Some(field.as_written().replace('_', "")),
        DeValue::Table(_) => {
            let remedy = "write pairs as a list, as in [\"Name=true\", \"Other=false\"]";
            field.mismatch("text, a number, true, false or a list", remedy)
        }
        _ => one_line(field, "a flag's value"),
    };
    if !field.value.is_array() {
        return one(field).map(FlagValue::One);
    }
    let items: Vec<Field> = field.read()?;
    Some(FlagValue::List(items.iter().filter_map(one).collect()))
}

/// Any TOML value, as a template sees it.
pub fn value(field: &Field) -> Option<Value> {
    Some(match field.value {
        DeValue::String(text) => Value::from(&**text),
        DeValue::Integer(_) => {
            let number = field.read::<i128>()?;
            i64::try_from(number).map_or(number.into(), Value::from)
        }
        DeValue::Float(number) => Value::from(number.as_str().parse().unwrap_or(f64::NAN)),
        DeValue::Boolean(value) => Value::from(*value),
        DeValue::Datetime(_) => Value::from(field.as_written()),
        DeValue::Array(_) => field
            .read::<Vec<Field>>()?
            .iter()
            .filter_map(value)
            .collect(),
        DeValue::Table(_) => {
            let entry = |field: &Field| Some((field.name.to_owned(), value(field)?));
            Value::from(BTreeMap::from_iter(
                field.entries().iter().filter_map(entry),
            ))
        }
    })
}

/// A value on one short line. Two that differ only past the cut still look different.
pub fn brief(value: &Value) -> String {
    const LONGEST: usize = 120;
    let text = serde_json::to_string(value).unwrap_or_default();
    if text.len() <= LONGEST {
        return text;
    }
    let digest = kbuild_store::Digest::of(text.as_bytes()).short();
    format!("{}… ({digest})", &text[..text.floor_char_boundary(LONGEST)])
}
