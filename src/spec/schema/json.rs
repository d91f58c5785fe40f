//! Keys as a JSON Schema, in the forms that editors make the most of.
//!
//! Editors complete from `properties`, and look into no `if`. So `properties` has all that any spec
//! may hold, and a condition at the top narrows that where the spec alone says what applies.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};

use super::{Document, Key, Need, Shape, When};
use crate::cloud;
use crate::cluster::Controller;
use crate::spec::{ENVIRONMENT_FILE_NAME, FILE_NAME};

const ENVIRONMENT: &str = "environment";
const REMOVE: &str = "remove";
/// The definition of that key.
const REMOVAL: &str = "removal";

/// How a table relates to the same table in another file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Layering {
    Whole,
    /// A spec may complete it.
    Under,
    /// An environment may complete it, and any key may take back what that gives.
    Over,
}

pub fn schema(document: Document) -> Value {
    let keys = document.keys();
    let (title, layering) = match document {
        Document::Spec => (FILE_NAME, Layering::Over),
        Document::Environment => (ENVIRONMENT_FILE_NAME, Layering::Under),
        Document::Recipe => ("A recipe of kbuild's", Layering::Whole),
    };
    let mut writer = Writer::default();
    writer.count(&keys);
    let mut schema = writer.table(&keys, layering);
    if let Some(own) = keys.iter().find(|key| key.name == ENVIRONMENT) {
        schema["properties"][ENVIRONMENT] = writer.property(&[own], Layering::Whole);
        schema["required"] = json!([ENVIRONMENT]);
    }
    if document == Document::Spec {
        schema["if"] = not(holding(
            "cluster",
            open(json!({ "required": [ENVIRONMENT] })),
        ));
        schema["then"] = open(json!({ "allOf": rules_for_a_whole_spec(&keys) }));
    }
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = title.into();
    schema["definitions"] = writer.definitions.into();
    let about = "Takes back what the environment, or a lower layer of config, gives here.";
    schema["definitions"][REMOVAL] =
        json!({ "type": "boolean", "const": true, "description": about });
    schema
}

/// Writes a key that stands in several tables once, as a definition.
#[derive(Default)]
struct Writer<'k> {
    uses: HashMap<&'k Key, usize>,
    names: HashMap<(&'k Key, Layering), String>,
    definitions: Map<String, Value>,
}

impl<'k> Writer<'k> {
    fn count(&mut self, keys: &'k [Key]) {
        for key in keys {
            let uses = self.uses.entry(key).or_default();
            *uses += 1;
            if *uses == 1 {
                self.count_within(&key.shape);
            }
        }
    }

    fn count_within(&mut self, shape: &'k Shape) {
        for shape in shape.alternatives() {
            match shape {
                Shape::Table(keys) => self.count(keys),
                Shape::List(inner) | Shape::Map(_, inner) => self.count_within(inner),
                _ => {}
            }
        }
    }

    fn table(&mut self, keys: &'k [Key], layering: Layering) -> Value {
        let properties = by_name(keys).into_iter();
        let properties = properties.map(|(name, keys)| (name, self.property(&keys, layering)));
        let properties: Value = properties.collect();
        let mut schema =
            json!({ "type": "object", "properties": properties, "additionalProperties": false });
        if let Some(names) = required(keys).filter(|_| layering == Layering::Whole) {
            schema["required"] = names;
        }
        schema
    }

    /// `keys` have one name.
    fn property(&mut self, keys: &[&'k Key], layering: Layering) -> Value {
        let key = match keys {
            [key] if self.uses.get(key) > Some(&1) => *key,
            _ => return self.described(keys, layering),
        };
        if !self.names.contains_key(&(key, layering)) {
            let schema = self.described(keys, layering);
            let (mut name, mut number) = (key.name.to_owned(), 1);
            while self.definitions.get(&name).is_some_and(|it| *it != schema) {
                number += 1;
                name = format!("{}-{number}", key.name);
            }
            self.definitions.insert(name.clone(), schema);
            self.names.insert((key, layering), name);
        }
        json!({ "$ref": format!("#/definitions/{}", self.names[&(key, layering)]) })
    }

    fn described(&mut self, keys: &[&'k Key], layering: Layering) -> Value {
        let shapes = Vec::from_iter(keys.iter().map(|key| &key.shape));
        let mut schema = match self.value(&shapes, layering) {
            Value::Bool(_) => open(json!({})),
            schema => schema,
        };
        let lines = keys.iter().map(|key| description(key, keys.len() > 1));
        schema["description"] = Vec::from_iter(lines).join("\n\n").into();
        if let [key] = keys
            && let Need::Default(json) = key.need
        {
            schema["default"] = serde_json::from_str(json).unwrap_or_default();
        }
        schema
    }

    /// What a key, a list or a map holds: any of `shapes`.
    fn value(&mut self, shapes: &[&'k Shape], layering: Layering) -> Value {
        // Tombi takes `{}` for a table with no keys.
        if (shapes.iter()).any(|it| it.alternatives() == [&Shape::Anything]) {
            return true.into();
        }
        let is_entry = shapes.iter().any(|it| matches!(it, Shape::Removable(_)));
        let within = if is_entry { Layering::Whole } else { layering };
        let mut all = Vec::new();
        for shape in shapes.iter().flat_map(|it| it.alternatives()) {
            for schema in self.alternatives(shape, within) {
                if !all.contains(&schema) {
                    all.push(schema);
                }
            }
        }
        if is_entry || layering == Layering::Over {
            allow_removal(&mut all);
        }
        any_of(all)
    }

    fn alternatives(&mut self, shape: &'k Shape, layering: Layering) -> Vec<Value> {
        let one_of = |words| json!({ "type": "string", "enum": words });
        vec![match shape {
            Shape::Text => json!({ "type": "string" }),
            Shape::Word(words) => one_of(words),
            Shape::Hinted(words) => return vec![one_of(words), json!({ "type": "string" })],
            Shape::LooseWord(words) => {
                let loosely = json!({ "type": "string", "pattern": in_any_case(words) });
                return vec![one_of(words), loosely];
            }
            Shape::Flag => json!({ "type": "boolean" }),
            Shape::Integer(i64::MIN, i64::MAX) => json!({ "type": "integer" }),
            Shape::Integer(least, i64::MAX) => json!({ "type": "integer", "minimum": least }),
            Shape::Integer(least, most) => {
                json!({ "type": "integer", "minimum": least, "maximum": most })
            }
            Shape::Number => json!({ "type": "number" }),
            Shape::Anything => json!({}),
            Shape::List(item) => {
                json!({ "type": "array", "items": self.value(&[&**item], Layering::Whole) })
            }
            Shape::Map(_, entry) => {
                let entry = self.value(&[&**entry], layering);
                json!({ "type": "object", "additionalProperties": entry })
            }
            Shape::Table(keys) => self.table(keys, layering),
            Shape::Either(_) | Shape::Removable(_) => self.value(&[shape], layering),
        }]
    }
}

fn by_name(keys: &[Key]) -> BTreeMap<&'static str, Vec<&Key>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for key in keys {
        all.entry(key.name).or_default().push(key);
    }
    all
}

fn required(keys: &[Key]) -> Option<Value> {
    let keys = keys.iter().filter(|key| key.need == Need::Required);
    let names = Vec::from_iter(keys.map(|key| key.name));
    (!names.is_empty()).then(|| names.into())
}

fn allow_removal(all: &mut Vec<Value>) {
    let removal = json!({ "$ref": format!("#/definitions/{REMOVAL}") });
    for table in all.iter_mut().filter(|it| it["type"] == "object") {
        table["properties"][REMOVE] = match table["additionalProperties"] == false {
            true => removal.clone(),
            // In a map, an entry may have that name.
            false => true.into(),
        };
    }
    if all.iter().all(|it| it["type"] != "object") {
        // By a pattern, or Taplo would offer `KEY.remove` beside each key.
        all.push(json!({
            "type": "object",
            "patternProperties": { format!("^{REMOVE}$"): removal },
            "additionalProperties": false,
            "minProperties": 1,
        }));
    }
}

/// One schema of several types where that says the same, since a mistake within is then shown at
/// its own key. With `anyOf` it is shown at the whole value.
fn any_of(mut all: Vec<Value>) -> Value {
    if all.len() == 1 {
        return all.remove(0);
    }
    let types = Vec::from_iter(all.iter().map(|it| it["type"].clone()));
    let has_repeat = (1..types.len()).any(|at| types[..at].contains(&types[at]));
    if has_repeat || all.iter().any(|it| it.get("enum").is_some()) {
        return json!({ "anyOf": all });
    }
    let keywords = all.iter().filter_map(Value::as_object).flatten();
    let mut schema: Value = keywords.map(|(name, it)| (name, it.clone())).collect();
    schema["type"] = types.into();
    schema
}

fn in_any_case(words: &[&str]) -> String {
    let class = |c: char| match c {
        '-' | '_' | '0'..='9' => c.to_string(),
        'a'..='z' | 'A'..='Z' => format!("[{}{}]", c.to_ascii_uppercase(), c.to_ascii_lowercase()),
        _ => format!("[{c}]"),
    };
    let words = words
        .iter()
        .map(|it| String::from_iter(it.chars().map(class)));
    format!("^({})$", Vec::from_iter(words).join("|"))
}

fn description(key: &Key, is_one_of_several: bool) -> String {
    let case = match key.when {
        When::Controller(it) if is_one_of_several => format!("With `controller = \"{it}\"`: "),
        When::Cloud(_) if is_one_of_several => "With `[cloud]`: ".to_owned(),
        _ => String::new(),
    };
    let need = match key.need {
        Need::Optional => String::new(),
        Need::Required => " Required.".to_owned(),
        Need::Default(json) => format!(" Default: `{json}`."),
        Need::Usually(words) => match words.strip_prefix("required") {
            Some(rest) => format!(" Required{rest}."),
            None => format!(" Default: {words}."),
        },
    };
    without_links(&format!("{case}{}.{need}", key.about))
}

/// An editor could not follow them.
fn without_links(mut markdown: &str) -> String {
    let mut text = String::new();
    while let Some((before, after)) = markdown.split_once("](") {
        let (before, label) = before.rsplit_once('[').unwrap_or(("", before));
        text.extend([before, label]);
        markdown = after.split_once(')').map_or("", |(_, rest)| rest);
    }
    text + markdown
}

fn not(schema: Value) -> Value {
    open(json!({ "not": schema }))
}

/// That the table `name` is there, and fits `schema`.
fn holding(name: &str, schema: Value) -> Value {
    open(json!({ "required": [name], "properties": { name: schema } }))
}

/// With no environment, required keys have to be in the spec, and it alone names the controller
/// and the cloud.
fn rules_for_a_whole_spec(keys: &[Key]) -> Vec<Value> {
    let mut rules = Vec::from_iter(rule(keys, &|keys| Some(("required", required(keys)?))));
    let controllers = [Controller::Capi, Controller::MachineController];
    let controllers = controllers.map(|it| (When::Controller(it), it.name()));
    let clouds = cloud::keys::ALL.map(|it| (When::Cloud(it.platform), it.platform.name()));
    for (table, key, cases) in [
        ("machines", "controller", &controllers[..]),
        ("cloud", "platform", &clouds[..]),
    ] {
        let mut narrow = |condition: Value, chosen: When| {
            let is_kept =
                |key: &&Key| key.when == chosen || cases.iter().all(|it| it.0 != key.when);
            let known = |keys: &[Key]| {
                let mut names = Vec::from_iter(keys.iter().filter(is_kept).map(|key| key.name));
                names.sort_unstable();
                names.dedup();
                let is_narrower = names.len() < by_name(keys).len();
                is_narrower.then(|| match names.is_empty() {
                    true => ("maxProperties", json!(0)),
                    false => ("propertyNames", json!({ "enum": names })),
                })
            };
            rules.extend(rule(keys, &known).map(|it| open(json!({ "if": condition, "then": it }))));
        };
        narrow(not(open(json!({ "required": [table] }))), When::Always);
        for (when, word) in cases {
            narrow(
                holding(table, holding(key, json!({ "const": word }))),
                *when,
            );
        }
    }
    rules
}

type Keyword<'a> = dyn Fn(&[Key]) -> Option<(&'static str, Value)> + 'a;

/// A schema that says nothing but what `keyword` gives for this table and those in it.
fn rule(keys: &[Key], keyword: &Keyword) -> Option<Value> {
    let within = |(name, keys): (&str, Vec<&Key>)| match keys[..] {
        [key] if key.when == When::Always => {
            Some((name.to_owned(), rule_within(&key.shape, keyword)?))
        }
        _ => None,
    };
    let properties = Map::from_iter(by_name(keys).into_iter().filter_map(within));
    let properties = (!properties.is_empty()).then(|| ("properties", properties.into()));
    let keywords = Vec::from_iter(keyword(keys).into_iter().chain(properties));
    (!keywords.is_empty()).then(|| open(keywords.into_iter().collect()))
}

/// Tombi takes a table to have no other keys, unless it is told.
fn open(mut table: Value) -> Value {
    table["additionalProperties"] = true.into();
    table
}

fn rule_within(shape: &Shape, keyword: &Keyword) -> Option<Value> {
    shape.alternatives().into_iter().find_map(|it| match it {
        Shape::Table(keys) => rule(keys, keyword),
        Shape::Map(_, entry) => {
            Some(json!({ "additionalProperties": rule_within(entry, keyword)? }))
        }
        _ => None,
    })
}
