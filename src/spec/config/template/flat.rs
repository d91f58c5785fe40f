//! A template's values in a form that reaches the helper unchanged. Plain JSON would lose `inf`,
//! huge numbers and the order of keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ValueKind};
use serde::{Deserialize, Serialize};

/// A value, with each list and table after its items.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Flat(Vec<Piece>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Piece {
    Undefined,
    Bool(bool),
    Whole(i128),
    FloatBits(u64),
    Text(String),
    List(usize),
    Table(Vec<String>),
}

impl Flat {
    pub fn of(value: &Value) -> Self {
        let mut flat = Self(Vec::new());
        flat.add(value);
        flat
    }

    fn add(&mut self, value: &Value) {
        let items = || value.try_iter().into_iter().flatten();
        let piece = match value.kind() {
            ValueKind::Bool => Piece::Bool(value.is_true()),
            ValueKind::Number if value.is_integer() => {
                Piece::Whole(i128::try_from(value.clone()).unwrap_or_default())
            }
            ValueKind::Number => {
                Piece::FloatBits(f64::try_from(value.clone()).unwrap_or_default().to_bits())
            }
            ValueKind::String => Piece::Text(value.to_string()),
            ValueKind::Seq => {
                items().for_each(|item| self.add(&item));
                Piece::List(items().count())
            }
            ValueKind::Map => {
                items().for_each(|key| self.add(&value.get_item(&key).unwrap_or_default()));
                Piece::Table(items().map(|key| key.to_string()).collect())
            }
            _ => Piece::Undefined,
        };
        self.0.push(piece);
    }

    pub fn into_value(self) -> Value {
        let mut stack: Vec<Value> = Vec::new();
        for piece in self.0 {
            let mut last = |count: usize| stack.split_off(stack.len().saturating_sub(count));
            let value = match piece {
                Piece::Undefined => Value::UNDEFINED,
                Piece::Bool(it) => Value::from(it),
                Piece::Whole(it) => i64::try_from(it).map_or(Value::from(it), Value::from),
                Piece::FloatBits(it) => Value::from(f64::from_bits(it)),
                Piece::Text(it) => Value::from(it),
                Piece::List(count) => Value::from(last(count)),
                Piece::Table(keys) => {
                    let values = last(keys.len());
                    let is_sorted = keys.is_sorted();
                    let entries = keys.into_iter().zip(values);
                    match is_sorted {
                        true => Value::from(BTreeMap::from_iter(entries)),
                        false => Value::from_object(InOrder(entries.collect())),
                    }
                }
            };
            stack.push(value);
        }
        stack.pop().unwrap_or_default()
    }
}

/// A table such as `host`, whose keys are listed as kbuild gave them.
#[derive(Debug)]
struct InOrder(Vec<(String, Value)>);

impl Object for InOrder {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let key = key.as_str()?;
        self.0.iter().find(|it| it.0 == key).map(|it| it.1.clone())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.iter().map(|it| Value::from(it.0.as_str())).collect())
    }
}
