//! Reads a table against a [provider's keys](crate::provider).

use serde_json::{Map, Value};
use toml::de::DeValue;

use super::reader::{Field, Table};
use crate::cluster::Invalid;
use crate::provider::{Key, Kind, Need, Settings};

/// Those of `keys` that are written. One that was refused stands as null, and so is not missed.
pub fn given(table: &mut Table, keys: &'static [Key]) -> Map<String, Value> {
    let read = |key: &Key| {
        let value = value(&table.field(key.name)?, &key.kind);
        Some((key.name.to_owned(), value.unwrap_or_default()))
    };
    keys.iter().filter_map(read).collect()
}

pub fn whole(table: &mut Table, keys: &'static [Key]) -> Settings {
    over(table, keys, &Map::new(), "")
}

/// What is written, over the `defaults` of the table `shared`.
pub fn over(
    table: &mut Table,
    keys: &'static [Key],
    defaults: &Map<String, Value>,
    shared: &str,
) -> Settings {
    let mut values = defaults.clone();
    values.extend(given(table, keys));
    for key in keys.iter().filter(|key| !values.contains_key(key.name)) {
        require(table, key, &[table.place.key(), shared]);
    }
    Settings::new(keys, values)
}

/// Reports at `table` that `key` is in none of the tables `homes`, if it is required.
pub fn require(table: &Table, key: &Key, homes: &[&str]) {
    if let (Need::Required(example), [home, ..]) = (key.need, homes) {
        let name = key.name;
        let invalid = Invalid::new(
            format!("`{name}` is missing"),
            format!("add a line such as `{name} = {example}` under `[{home}]`"),
        );
        let keys = homes.iter().map(|home| format!("{home}.{name}"));
        table.place.refuse_for_want_of_any(keys.collect(), invalid);
    }
}

fn value(field: &Field, kind: &Kind) -> Option<Value> {
    let of_its_type = match field.value {
        DeValue::String(_) => Value::from(""),
        DeValue::Integer(_) | DeValue::Float(_) => 0.into(),
        DeValue::Boolean(_) => false.into(),
        DeValue::Datetime(_) => Value::Null,
        DeValue::Array(_) => Value::Array(Vec::new()),
        DeValue::Table(_) => Value::Object(Map::new()),
    };
    Some(match kind.for_value(&of_its_type) {
        Kind::Flag => field.read::<bool>()?.into(),
        kind @ Kind::Number(..) => field.place.check(kind.check_number(field.read()?))?.into(),
        Kind::List(kind) => {
            let items = field.read::<Vec<Field>>()?;
            items.iter().filter_map(|item| value(item, kind)).collect()
        }
        Kind::Map(names, kind) => {
            let entry = |entry: &Field| {
                let name = entry.name_place.check(names.check_text(entry.name));
                name.map(str::to_owned).zip(value(entry, kind))
            };
            field.entries().iter().filter_map(entry).collect()
        }
        Kind::Table(keys) => field.table(|table| whole(table, keys))?.into(),
        kind => field.place.check(kind.check_text(field.read()?))?.into(),
    })
}
