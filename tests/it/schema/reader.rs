//! Asks the reader about each key of each table, and holds its answers against the schema's keys.
//!
//! The specs here have no `cluster.name`, so the rules that span tables never run.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use kbuild::cloud;
use kbuild::cluster::{Controller, Invalid, Platform};
use kbuild::provider::Route;
use kbuild::spec::schema::{Document, Key, Need, Shape, When};
use kbuild::spec::{self, Diagnostic, Severity};
use serde_json::{Value, json};

use super::assert_none;

const UNHEARD_OF: &str = "unheard-of";
/// In a path, it stands for the only item of a list.
const ITEM: &str = "[]";

type Steps<'a> = &'a [&'static str];

/// As diagnostics name it.
fn dotted(path: Steps) -> String {
    let quoted = |step: &&str| match step.contains(['.', '/']) {
        true => format!("{step:?}"),
        false => step.to_string(),
    };
    Vec::from_iter(path.iter().filter(|it| **it != ITEM).map(quoted)).join(".")
}

fn below(path: Steps, step: &'static str) -> Vec<&'static str> {
    [path, &[step]].concat()
}

/// Makes what is missing on the way.
fn at<'v>(mut value: &'v mut Value, path: Steps) -> &'v mut Value {
    for &step in path {
        value = if step == ITEM {
            *value = json!([value.get(0)]);
            &mut value[0]
        } else {
            &mut value[step]
        };
    }
    value
}

fn listed(remedy: &str) -> BTreeSet<String> {
    let quoted = remedy.split('`').skip(1).step_by(2);
    (quoted.filter(|it| !it.starts_with('[')).map(String::from)).collect()
}

fn has_type_of(shape: &Shape, value: &Value) -> bool {
    match shape {
        Shape::Text | Shape::Hinted(_) | Shape::Word(_) | Shape::LooseWord(_) => value.is_string(),
        Shape::Flag => value.is_boolean(),
        Shape::Integer(..) => value.is_i64(),
        Shape::Number => value.is_number(),
        Shape::Anything => true,
        Shape::List(_) => value.is_array(),
        Shape::Map(..) | Shape::Table(_) => value.is_object(),
        Shape::Either(all) => all.iter().any(|it| has_type_of(it, value)),
        Shape::Removable(inner) => has_type_of(inner, value),
    }
}

struct Inquiry {
    document: Document,
    /// What the spec says of its controller or cloud.
    when: When,
    /// Whether the reader has known each key, with any controller or cloud or with none.
    known: BTreeMap<String, bool>,
    /// Those whose values were tried with neither.
    tried: BTreeSet<Vec<&'static str>>,
    /// Tables whose values were tried. Where the same keys stand again, only their names are.
    walked: HashSet<(When, Vec<Key>)>,
    faults: BTreeSet<String>,
}

impl Inquiry {
    /// Gives all that differs.
    fn run(document: Document, keys: &[Key], others: &[When]) -> BTreeSet<String> {
        let mut inquiry = Self {
            document,
            when: When::Always,
            known: BTreeMap::new(),
            tried: BTreeSet::new(),
            walked: HashSet::new(),
            faults: BTreeSet::new(),
        };
        for when in [&[When::Always][..], others].concat() {
            inquiry.when = when;
            inquiry.table(&[], keys, false);
        }
        let unknown = inquiry.known.iter().filter(|(_, is_known)| !**is_known);
        let unknown = unknown.map(|(key, _)| format!("{key}: only the schema has it"));
        unknown.chain(inquiry.faults).collect()
    }

    fn fault(&mut self, path: Steps, what: &str) {
        let case = match self.when {
            When::Always => String::new(),
            when => format!(" ({when:?})"),
        };
        self.faults
            .insert(format!("{}{case}: {what}", dotted(path)));
    }

    /// The least with which the reader gets as far as `path`.
    fn start(&self, path: Steps) -> Value {
        let pool = json!({ "role": "worker", "count": { "min": 0, "max": 100_000 } });
        let mut file = match self.document {
            Document::Spec => json!({ "pools": { "a": pool } }),
            Document::Environment => json!({ "environment": { "name": "a" } }),
            Document::Recipe => json!({ "description": "" }),
        };
        match self.when {
            When::Always => {}
            When::Cloud(platform) => file["cloud"]["platform"] = platform.name().into(),
            When::Controller(controller) => {
                file["machines"]["controller"] = controller.name().into();
                let named = path.get(2).and_then(|it| it.parse::<Platform>().ok());
                let platform = named.unwrap_or(Route::of(controller).providers[0].platform);
                file["pools"]["a"][platform.name()] = json!({});
            }
        }
        let (other, value) = match path {
            [.., "files", _, "owner"] => ("text", ""),
            [.., "sha256"] => ("url", "https://example.com/a"),
            ["dns", "server" | "key"] => ("updates", "rfc2136"),
            [.., "choices"] => ("type", "list"),
            _ => return file,
        };
        at(&mut file, &path[..path.len() - 1])[other] = value.into();
        file
    }

    /// Those at or below `path`, once `edit` has changed what is there.
    fn errors(&self, path: Steps, edit: impl FnOnce(&mut Value)) -> Vec<Diagnostic> {
        let mut file = self.start(path);
        edit(at(&mut file, path));
        let text = toml::to_string(&file).unwrap();
        let (spec, name) = match self.document {
            Document::Spec => (&*text, ""),
            Document::Environment => ("cluster.environment = 'own.toml'", "own.toml"),
            Document::Recipe => ("images.a.recipes = ['own']", "recipes/own.toml"),
        };
        let files = |path: &Path| match path == Path::new(name) {
            true => Ok(Arc::<[u8]>::from(text.as_bytes())),
            false => Err(Invalid::new("no such file", "make it")),
        };
        let mut all = spec::parse("kbuild.toml", spec.as_bytes(), &files).diagnostics;
        let key = dotted(path);
        all.retain(|it| {
            let is_within = it.key == key || it.key.starts_with(&format!("{key}."));
            it.severity == Severity::Error && (path.is_empty() || is_within)
        });
        all
    }

    fn errors_for(&self, path: Steps, value: impl Into<Value>) -> Vec<Diagnostic> {
        self.errors(path, |it| *it = value.into())
    }

    /// The remedy, if the value itself is what the reader objects to.
    fn refusal(&self, path: Steps, value: impl Into<Value>) -> Option<String> {
        let is_of_value = |it: &Diagnostic| {
            it.cause.contains(" is not ") || it.cause.ends_with("is out of range")
        };
        let found = self.errors_for(path, value).into_iter().find(is_of_value);
        found.map(|it| it.remedy)
    }

    /// `None` where the reader does not look at the table's keys.
    fn names_in(&mut self, path: Steps, keys: &[Key]) -> Option<BTreeSet<String>> {
        let errors = self.errors_for(&below(path, UNHEARD_OF), 1);
        let lists = |it: &&Diagnostic| it.remedy.contains("use ") || it.remedy.contains("keep to");
        let remedy = &errors.iter().find(lists)?.remedy;
        let mut names = listed(remedy);
        // A long list is cut short, so the rest are asked for one by one, and counted.
        if let Some(start) = remedy.strip_suffix(" more") {
            let left_out: usize = start.rsplit(' ').next().unwrap().parse().unwrap();
            let count = names.len() + left_out;
            let is_known = |key: &&Key| {
                let errors = self.errors_for(&below(path, key.name), 1);
                errors.iter().all(|it| it.cause != "unknown key")
            };
            names.extend(keys.iter().filter(is_known).map(|key| key.name.to_owned()));
            if names.len() != count {
                self.fault(path, "the reader has keys here that the schema lacks");
            }
        }
        Some(names)
    }

    /// `is_special` is true below a key that only this controller or cloud has.
    fn table(&mut self, path: Steps, keys: &[Key], is_special: bool) {
        let names = self.names_in(path, keys).unwrap_or_default();
        let when = self.when;
        let applying = keys
            .iter()
            .filter(|it| [When::Always, when].contains(&it.when));
        // A controller's key, which comes later, takes the place of a general one.
        let applying = BTreeMap::from_iter(applying.map(|key| (key.name, key)));
        for name in names
            .iter()
            .filter(|it| !applying.contains_key(it.as_str()))
        {
            self.fault(path, &format!("only the reader has `{name}`"));
        }
        // One that is not read here may be read elsewhere.
        let is_first = !names.is_empty() && self.walked.insert((when, keys.to_vec()));
        let missing = is_first.then(|| self.missed_in(path));
        for (name, key) in applying {
            let (own, is_known) = (below(path, name), names.contains(name));
            let is_special = is_special || key.when != When::Always;
            *self.known.entry(dotted(&own)).or_default() |= is_known;
            if !is_known && is_special {
                self.fault(&own, "only the schema has it");
            }
            let is_a_specs = self.document == Document::Environment
                && !["cluster", "environment"].contains(&own[0]);
            if let Some(missing) = missing.as_ref().filter(|_| is_known && !is_a_specs) {
                self.need(path, key, missing.contains(name));
                self.value(&own, &key.shape, is_special);
            }
        }
    }

    fn missed_in(&self, table: Steps) -> BTreeSet<String> {
        let mut errors = self.errors(table, |it| without(it, ""));
        errors.retain(|it| it.key == dotted(table) && it.cause.ends_with("` is missing"));
        errors.iter().flat_map(|it| listed(&it.cause)).collect()
    }

    fn need(&mut self, table: Steps, key: &Key, is_missed: bool) {
        let path = below(table, key.name);
        match key.need {
            Need::Required => {
                let tells = |it: &Diagnostic| {
                    it.cause == format!("`{}` is missing", key.name)
                        || it.key == dotted(&path) && it.cause.ends_with("is missing")
                };
                if !(self.errors(table, |it| without(it, key.name)).iter()).any(tells) {
                    self.fault(&path, "only the schema requires it");
                }
            }
            Need::Usually(words) if words.starts_with("required") => {}
            _ if is_missed => self.fault(&path, "only the reader requires it"),
            _ => {}
        }
    }

    fn value(&mut self, path: Steps, shape: &Shape, is_special: bool) {
        if shape.alternatives() == [&Shape::Anything] {
            return;
        }
        let is_new = match self.when {
            When::Always => self.tried.insert(path.to_vec()),
            _ => is_special || !self.tried.contains(path),
        };
        if is_new {
            self.types(path, shape);
        }
        for shape in shape.alternatives() {
            match shape {
                Shape::Table(keys) => self.table(path, keys, is_special),
                Shape::List(item) => self.value(&below(path, ITEM), item, is_special),
                Shape::Map(name, entry) => {
                    let name = match *name {
                        "\"/PATH\"" => "/etc/a",
                        name if name.starts_with('"') => "a.service",
                        _ => "a",
                    };
                    let path = below(path, name);
                    if is_new {
                        self.removal(&path, entry);
                    }
                    self.value(&path, entry, is_special);
                }
                // JSON has no octal numbers.
                Shape::Integer(..) if path.ends_with(&["mode"]) => {}
                Shape::Integer(least, most) if is_new => self.range(path, *least, *most),
                Shape::Word(words) if is_new => self.words(path, words, false),
                Shape::LooseWord(words) if is_new => self.words(path, words, true),
                Shape::Text if is_new => {
                    let remedy = self.refusal(path, UNHEARD_OF).unwrap_or_default();
                    if remedy.starts_with("use `") && remedy.ends_with('`') {
                        self.fault(path, "the reader takes only some words");
                    }
                }
                _ => {}
            }
        }
    }

    fn types(&mut self, path: Steps, shape: &Shape) {
        for value in json!(["a", 1, 1.5, true, [], {}]).as_array().unwrap() {
            let errors = self.errors_for(path, value.clone());
            let is_misfit = |it: &Diagnostic| {
                let is_of_type = it.cause.starts_with("expected ") && !it.cause.contains("a mode");
                it.key == dotted(path) && (is_of_type || it.cause == "unknown key")
            };
            match has_type_of(shape, value) {
                true if errors.iter().any(is_misfit) => {
                    self.fault(path, &format!("only the schema takes the type of {value}"));
                }
                false if errors.is_empty() => {
                    self.fault(path, &format!("only the reader takes {value}"));
                }
                _ => {}
            }
        }
    }

    fn removal(&mut self, path: Steps, entry: &Shape) {
        let is_taken = self.errors_for(path, json!({ "remove": true })).is_empty();
        if *entry != Shape::Anything && is_taken != matches!(entry, Shape::Removable(_)) {
            self.fault(path, "only one of the two takes `remove`");
        }
    }

    fn range(&mut self, path: Steps, least: i64, most: i64) {
        for (inside, outside) in [(least, least.checked_sub(1)), (most, most.checked_add(1))] {
            let takes = |number: i64| self.refusal(path, number).is_none();
            if !takes(inside) || outside.is_some_and(takes) {
                self.fault(
                    path,
                    &format!("the reader's range does not end at {inside}"),
                );
            }
        }
    }

    fn words(&mut self, path: Steps, words: &[&str], in_any_case: bool) {
        let Some(remedy) = self.refusal(path, UNHEARD_OF) else {
            return self.fault(path, "the reader takes any word");
        };
        for word in listed(&remedy) {
            if !words.contains(&word.as_str()) && self.errors_for(path, word.as_str()).is_empty() {
                self.fault(path, &format!("only the reader takes {word:?}"));
            }
        }
        for &word in words {
            if self.refusal(path, word).is_some() {
                self.fault(path, &format!("only the schema takes {word:?}"));
            }
            let upper = word.to_uppercase();
            if upper != word && self.refusal(path, upper.as_str()).is_none() != in_any_case {
                self.fault(path, &format!("only one of the two takes {upper:?}"));
            }
        }
    }
}

/// Makes it a table that lacks the key `name`.
fn without(table: &mut Value, name: &str) {
    let mut entries = table.as_object().cloned().unwrap_or_default();
    entries.remove(name);
    *table = entries.into();
}

#[test]
fn a_spec_is_read_as_the_schema_says() {
    let controllers = Controller::NAMES.iter();
    let controllers = controllers.map(|it| When::Controller(it.parse().unwrap()));
    let clouds = cloud::keys::ALL.map(|it| When::Cloud(it.platform));
    let others = Vec::from_iter(controllers.chain(clouds));
    let keys = Document::Spec.keys();
    assert_none(Inquiry::run(Document::Spec, &keys, &others));
}

#[test]
fn environments_and_recipes_are_read_as_their_schemas_say() {
    for document in [Document::Environment, Document::Recipe] {
        assert_none(Inquiry::run(document, &document.keys(), &[]));
    }
}

#[test]
fn each_kind_of_difference_is_noticed() {
    let mut keys = Document::Recipe.keys();
    keys.retain(|key| ["description", "needs", "parameters"].contains(&key.name));
    let [description, needs, parameters] = &mut keys[..] else {
        panic!("{keys:?}");
    };
    (description.shape, description.need) = (Shape::Flag, Need::Required);
    needs.name = "wants";
    let kind = Key {
        name: "type",
        shape: Shape::LooseWord(vec!["string", "integer", "boolean", "float"]),
        need: Need::Optional,
        ..needs.clone()
    };
    parameters.shape = Shape::Map("NAME", Box::new(Shape::Table(vec![kind])));
    let faults = Inquiry::run(Document::Recipe, &keys, &[]);
    for fault in [
        ": only the reader has `needs`",
        "wants: only the schema has it",
        "description: only the schema requires it",
        "description: only the schema takes the type of true",
        "description: only the reader takes \"a\"",
        "parameters.a: only the reader has `choices`",
        "parameters.a.type: only the reader requires it",
        "parameters.a.type: only the reader takes \"list\"",
        "parameters.a.type: only the schema takes \"float\"",
        "parameters.a.type: only one of the two takes \"STRING\"",
    ] {
        assert!(faults.contains(fault), "no {fault:?} in {faults:#?}");
    }
}
