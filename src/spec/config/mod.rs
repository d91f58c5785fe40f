//! Config as the spec writes it: in layers, of which the last wins.
//!
//! A [`Layer`] is a list of changes, read from a recipe's `[config]`, `[environment]`, `[cluster]`,
//! `[roles.ROLE]`, a pool or a host. `entries` reads its files and units, and `keys` the rest. `merge` plays the layers
//! in that order for each pool and host, and has `template` fill in the templates, so that the model
//! holds only finished files.

mod doubts;
mod entries;
mod keys;
mod merge;
mod paths;
mod template;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use minijinja::Value;

pub use entries::{image_files, source_bytes};
pub use keys::{brief, value};
pub use template::{Engine, serve_if_asked};

use super::Files;
use super::reader::{At, Field, Table};
use super::recipes::Library;
use crate::cluster::{
    Account, Assignment, Check, Component, Entry, FlagValue, Invalid, Name, NodePath, Origin, Role,
    Said, Sysctl, UnitChoice, UnitName, User, Word,
};
use template::Template;

/// Every layer but the recipes'.
pub struct Layers {
    environment: Option<Layer>,
    cluster: Layer,
    roles: BTreeMap<Role, Layer>,
    pub pools: BTreeMap<Name, PoolLayers>,
}

pub struct PoolLayers {
    pub pool: Layer,
    pub hosts: BTreeMap<Name, Layer>,
}

pub struct Layer {
    items: Vec<Item>,
    /// The recipes that it names, each after those that it needs.
    recipes: Vec<(String, Origin)>,
    said: Arc<Said>,
    /// About how many bytes of memory it takes in each config that has it.
    weight: usize,
}

struct Item {
    change: Change,
    origin: Origin,
    /// Whether it has made a difference to any pool or host.
    matters: Cell<bool>,
}

/// `None` removes what a lower layer set.
enum Change {
    File(NodePath, Option<Box<Draft>>),
    Unit(UnitName, Option<UnitChoice>),
    Sysctl(Sysctl, Option<String>),
    Module(Word, Option<String>),
    User(Account, Option<User>),
    Check(Word, Option<Check>),
    Flag(Component, Word, Option<FlagValue>),
    Variable(String, Option<Value>),
    /// By recipe and name.
    Parameter(String, String, Value),
}

/// An entry, whose content is empty while it is still a template.
struct Draft {
    entry: Arc<Entry>,
    template: Option<Rc<Template>>,
}

/// Collects a layer's changes.
struct Reader<'a> {
    library: &'a Library<'a>,
    files: &'a dyn Files,
    /// The recipe that is being read, if any.
    recipe: Option<&'a str>,
    items: Vec<Item>,
    assignments: Vec<Assignment>,
    weight: usize,
}

impl Layers {
    /// Reads `[roles]`.
    pub fn read(
        environment: Option<Layer>,
        cluster: Layer,
        spec: &mut Table,
        library: &Library,
    ) -> Self {
        let read = |field: &Field| {
            field.table(|table| Layer::with_recipes(format!("role {}", field.name), table, library))
        };
        Self {
            environment,
            cluster,
            roles: spec.map("roles", read),
            pools: BTreeMap::new(),
        }
    }
}

impl Layer {
    pub fn read(name: String, table: &mut Table, library: &Library) -> Self {
        let mut reader = Reader::new(library, library.files, None);
        reader.config(table);
        reader.parameters(table);
        reader.finish(name)
    }

    pub fn with_recipes(name: String, table: &mut Table, library: &Library) -> Self {
        let given: Vec<At<&str>> = table.or_default("recipes");
        let mut layer = Self::read(name, table, library);
        for name in given {
            if crate::recipe::names().contains(&name.value) && library.is_built_in(name.value) {
                let cause = format!("the recipe {} is for images", name.value);
                name.place.refuse(cause, "move it to an image's `recipes`");
                continue;
            }
            let names = library.with_needs(&name).into_iter().flatten();
            (layer.recipes).extend(names.map(|needed| (needed, name.place.origin())));
        }
        layer
    }

    /// A recipe's `[config]`, after the `defaults` of its parameters.
    pub fn of_recipe(
        recipe: &str,
        table: &mut Table,
        defaults: Vec<(String, Value, Origin)>,
        (library, files): (&Library, &dyn Files),
    ) -> Self {
        let mut reader = Reader::new(library, files, Some(recipe));
        for (name, value, origin) in defaults {
            reader.push(Change::Parameter(recipe.to_owned(), name, value), origin);
        }
        reader.config(table);
        reader.finish(format!("recipe {recipe}"))
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }
}

impl<'a> Reader<'a> {
    fn new(library: &'a Library, files: &'a dyn Files, recipe: Option<&'a str>) -> Self {
        Self {
            library,
            files,
            recipe,
            items: Vec::new(),
            assignments: Vec::new(),
            weight: 0,
        }
    }

    fn config(&mut self, table: &mut Table) {
        table
            .entries("files")
            .iter()
            .for_each(|one| _ = self.file(one));
        table
            .entries("units")
            .iter()
            .for_each(|one| _ = self.unit(one));
        self.keys(table);
    }

    fn push(&mut self, change: Change, origin: Origin) {
        let (setting, value) = change.describe();
        let takes_along = match &change {
            Change::Unit(name, None) => Some(format!("files.\"{}.d/", name.path())),
            _ => None,
        };
        self.weight += match &change {
            // Configs share its entry.
            Change::File(path, _) => 100 + path.len(),
            _ => 300 + origin.key.len() + setting.len() + value.as_ref().map_or(0, String::len),
        };
        self.assignments.push(Assignment {
            setting,
            value,
            takes_along,
            origin: origin.clone(),
        });
        self.items.push(Item {
            change,
            origin,
            matters: Cell::new(false),
        });
    }

    fn finish(mut self, layer: String) -> Layer {
        let claims = self.items.iter().filter_map(|item| match &item.change {
            Change::File(path, Some(draft)) => Some(merge::claim((path, &draft.entry))),
            _ => None,
        });
        paths::check_distinct(claims, &self.library.findings);
        self.assignments.sort_by(|a, b| a.setting.cmp(&b.setting));
        Layer {
            items: self.items,
            recipes: Vec::new(),
            weight: self.weight,
            said: Arc::new(Said {
                layer,
                assignments: self.assignments,
            }),
        }
    }
}

impl Change {
    /// The setting's name, and its value in brief.
    fn describe(&self) -> (String, Option<String>) {
        let or_loaded = |options: &String| format!("loaded {options}").trim_end().to_owned();
        match self {
            Self::File(path, draft) => (
                format!("files.\"{path}\""),
                draft.as_deref().map(Draft::describe),
            ),
            Self::Unit(name, choice) => (
                format!("units.\"{name}\""),
                choice.map(|choice| entries::describe_unit(choice).to_owned()),
            ),
            Self::Sysctl(name, value) => (format!("sysctls.\"{name}\""), value.clone()),
            Self::Module(name, options) => {
                (format!("modules.{name}"), options.as_ref().map(or_loaded))
            }
            Self::User(name, user) => (
                format!("users.{name}"),
                user.as_ref().map(keys::describe_user),
            ),
            Self::Check(name, check) => (
                format!("checks.{name}"),
                check.as_ref().map(keys::describe_check),
            ),
            Self::Flag(component, name, value) => (
                format!("{component}.{name}"),
                value.as_ref().map(ToString::to_string),
            ),
            Self::Variable(name, value) => (format!("vars.{name}"), value.as_ref().map(brief)),
            Self::Parameter(recipe, name, value) => {
                (format!("parameters.{recipe}.{name}"), Some(brief(value)))
            }
        }
    }
}

/// Gives `Some(None)` for `{ remove = true }`, and else what `read` makes of the field.
fn or_removal<'d, T>(
    field: &Field<'d>,
    read: impl FnOnce(&Field<'d>) -> Option<T>,
) -> Option<Option<T>> {
    if field.value.get("remove").is_none() {
        return read(field).map(Some);
    }
    field.table(|table| {
        let remove: Option<At<bool>> = table.optional("remove");
        if let Some(other) = table.rest().first() {
            let cause = format!("`{}` is given with `remove`", other.name);
            return other
                .name_place
                .error(Invalid::new(cause, "keep one of the two"));
        }
        let At { value, place } = remove?;
        let invalid = || Invalid::new("`remove = false` does nothing", "take the entry out");
        place.check(value.then_some(None).ok_or_else(invalid))
    })?
}
