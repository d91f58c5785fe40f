//! Users' own recipes, in `recipes/NAME.toml` beside the spec, or else beside its environment.
//! Each is read when it is first named.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use minijinja::Value;

use super::Files;
use super::config::{self, Layer};
use super::files::name_beside;
use super::reader::{self, At, Defaults, Field, Findings, Place, Table};
use super::settings::without_repeats;
use crate::cluster::{Invalid, Name, Origin, nearest, one_of};
use crate::recipe::{self, Recipe};

const FOLDER: &str = "recipes";
const DEEPEST_NEEDS: usize = 16;

/// All that a spec draws on from outside its own text.
pub struct Library<'a> {
    pub files: &'a dyn Files,
    pub findings: Findings,
    pub engine: config::Engine,
    /// How many have been listed so far.
    pub hosts: Cell<usize>,
    /// Where the spec removes an entry of config that its environment gives as a default.
    pub removed_defaults: RefCell<BTreeSet<usize>>,
    /// As diagnostics name it.
    spec: &'a str,
    environment: Option<&'a Defaults>,
    /// `None` for one whose text could not be parsed.
    recipes: RefCell<BTreeMap<String, Option<Rc<OwnRecipe>>>>,
    /// Those being read, each needed by the one before.
    open: RefCell<Vec<String>>,
}

pub struct OwnRecipe {
    pub name: String,
    pub layer: Layer,
    pub changes_images: bool,
    for_images: Arc<Recipe>,
    /// All that it needs, each after its own needs.
    needs: Vec<String>,
    /// `None` for one whose declaration was refused.
    parameters: BTreeMap<String, Option<Parameter>>,
}

struct Parameter {
    kind: Kind,
    /// Empty where any value will do.
    choices: Vec<Value>,
    is_required: bool,
    origin: Origin,
}

#[derive(Clone, Copy)]
enum Kind {
    String,
    Integer,
    Boolean,
    List,
}

impl<'a> Library<'a> {
    /// What diagnostics call `path`, which is relative to the spec's folder.
    pub fn name_of(&self, path: &Path) -> String {
        name_beside(self.spec, path)
    }

    pub fn new(spec: &'a str, files: &'a dyn Files, environment: Option<&'a Defaults>) -> Self {
        Self {
            files,
            findings: Findings::default(),
            engine: config::Engine::default(),
            hosts: Cell::new(0),
            removed_defaults: RefCell::default(),
            spec,
            environment,
            recipes: RefCell::default(),
            open: RefCell::default(),
        }
    }

    /// Whether the environment says it, or the spec takes back there what the environment said.
    pub fn is_about_defaults(&self, origin: &Origin) -> bool {
        *origin.file != *self.spec || (self.removed_defaults.borrow()).contains(&origin.span.start)
    }

    fn path_of(&self, name: &str) -> PathBuf {
        let own = Path::new(FOLDER).join(format!("{name}.toml"));
        let shared = self.environment.map(|it| it.folder.join(&own));
        (shared.filter(|shared| !self.files.has(&own) && self.files.has(shared))).unwrap_or(own)
    }

    /// One that has been loaded.
    pub fn get(&self, name: &str) -> Option<Rc<OwnRecipe>> {
        self.recipes.borrow().get(name).cloned().flatten()
    }

    /// The image parts of those of `names` that are the user's.
    pub fn for_images(&self, names: &[String]) -> BTreeMap<String, Arc<Recipe>> {
        let own = |name: &String| Some((name.clone(), self.get(name)?.for_images.clone()));
        names.iter().filter_map(own).collect()
    }

    /// Whether `name` means a built-in recipe here: most give way to the user's own.
    pub fn is_built_in(&self, name: &str) -> bool {
        let is_replaced = || recipe::gives_way(name) && self.files.has(&self.path_of(name));
        recipe::is_built_in(name) && !is_replaced()
    }

    /// The recipe's name, after those of all that it needs.
    pub fn with_needs(&self, name: &At<&str>) -> Option<Vec<String>> {
        let mut names = Vec::new();
        if !self.is_built_in(name.value) {
            names.clone_from(&self.load(name.value, &name.place)?.needs);
        }
        names.push(name.value.to_owned());
        Some(names)
    }

    /// The user's recipe of that name, which is asked for at `place`.
    pub fn load(&self, name: &str, place: &Place) -> Option<Rc<OwnRecipe>> {
        if let Some(known) = self.recipes.borrow().get(name) {
            return known.clone();
        }
        let path = self.path_of(name);
        let bytes = place.check(self.bytes_of(name, &path))?;
        let file = name_beside(self.spec, &path);
        let folder = path.parent().unwrap_or(&path);
        self.open.borrow_mut().push(name.to_owned());
        // A recipe with mistakes is still merged, so that all of them show at once.
        let mut recipe = None;
        let checked = reader::read(&file, &bytes, |top| {
            recipe = Some(Rc::new(self.read(name, folder, top)));
            Some(())
        });
        self.open.borrow_mut().pop();
        self.findings.add_document(file, bytes, checked.diagnostics);
        self.recipes
            .borrow_mut()
            .insert(name.to_owned(), recipe.clone());
        recipe
    }

    fn bytes_of(&self, name: &str, path: &Path) -> Result<Arc<[u8]>, Invalid> {
        let open = self.open.borrow();
        if open.iter().any(|other| other == name) {
            let cause = format!(
                "the recipe {name} needs itself: {} → {name}",
                open.join(" → ")
            );
            let remedy = match recipe::gives_way(name) {
                true => "to build on the built-in recipe, give yours another name",
                false => "take one of these out of `needs`",
            };
            return Err(Invalid::new(cause, remedy));
        }
        if open.len() >= DEEPEST_NEEDS {
            let cause = format!("recipes need each other more than {DEEPEST_NEEDS} deep");
            return Err(Invalid::new(
                cause,
                "name some of them in `recipes` instead",
            ));
        }
        if self.is_built_in(name) {
            let cause = format!("the recipe {name} is built in, and has no parameters");
            return Err(Invalid::new(cause, "remove them"));
        }
        if recipe::gives_way(name) {
            return self.files.read(path);
        }
        let bytes = name.parse::<Name>().and_then(|_| self.files.read(path));
        bytes.map_err(|invalid| match nearest(name, &recipe::names()) {
            Some(_) => Invalid::unknown(name, "a recipe", &recipe::names()),
            None => {
                let own = format!(
                    "write {FOLDER}/NAME.toml beside the spec ({})",
                    invalid.cause
                );
                Invalid::not(
                    name,
                    "a recipe",
                    format!("use {}, or {own}", one_of(&recipe::names())),
                )
            }
        })
    }

    fn read(&self, name: &str, folder: &Path, top: &mut Table) -> OwnRecipe {
        if top.is_empty() {
            top.place
                .refuse("the recipe is empty", "add `[config]` or `[image]`");
        }
        let files = |path: &Path| self.files.read(&folder.join(path));
        let for_images = Arc::new(recipe::read::for_images(top, &files));
        let needs = top.field("needs").filter(|needs| {
            (needs.value.as_array()).is_some_and(|all| all.iter().all(|one| one.get_ref().is_str()))
        });
        let needs: Vec<At<&str>> = needs.and_then(|needs| needs.read()).unwrap_or_default();
        let needs = needs.iter().filter_map(|name| self.with_needs(name));
        let needs = without_repeats(needs.flatten().collect());
        let (mut parameters, mut defaults) = (BTreeMap::new(), Vec::new());
        for field in top.entries("parameters") {
            let (parameter, default) = Parameter::declare(&field).unzip();
            parameters.insert(field.name.to_owned(), parameter);
            let origin = field.name_place.origin();
            defaults.extend(
                default
                    .flatten()
                    .map(|value| (field.name.to_owned(), value, origin)),
            );
        }
        OwnRecipe {
            name: name.to_owned(),
            changes_images: top.has("image"),
            layer: top.table("config", |table| {
                Layer::of_recipe(name, table, defaults, (self, &files))
            }),
            for_images,
            needs,
            parameters,
        }
    }
}

impl OwnRecipe {
    /// The value that a spec gives to a parameter, if it suits.
    pub fn parameter(&self, given: &Field) -> Option<Value> {
        let Some(parameter) = self.parameters.get(given.name) else {
            let known = Vec::from_iter(self.parameters.keys().map(String::as_str));
            let what = format!("a parameter of {}", self.name);
            return given
                .name_place
                .error(Invalid::unknown(given.name, &what, &known));
        };
        parameter.as_ref()?.accept(given)
    }

    /// The parameters that have no default.
    pub fn required(&self) -> impl Iterator<Item = (&String, &Origin)> {
        self.parameters.iter().filter_map(|(name, parameter)| {
            let parameter = parameter.as_ref().filter(|one| one.is_required)?;
            Some((name, &parameter.origin))
        })
    }
}

impl Parameter {
    /// With its default.
    fn declare(field: &Field) -> Option<(Self, Option<Value>)> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if !field.name.chars().all(is_allowed) || !field.name.starts_with(char::is_alphabetic) {
            let form = "start with a letter, and use letters, digits and `_`";
            return (field.name_place).error(Invalid::not(field.name, "a parameter's name", form));
        }
        field.table(|table| {
            let kind: Option<At<&str>> = table.required("type", "\"string\"");
            table.optional::<&str>("description");
            let (default, choices) = (table.field("default"), table.field("choices"));
            let kind = kind.and_then(|At { value, place }| place.check(Kind::named(value)))?;
            let choices: Vec<Field> = choices.and_then(|list| list.read()).unwrap_or_default();
            let read_choice = |choice| match kind {
                Kind::List => config::value(choice),
                _ => kind.read(choice),
            };
            let parameter = Self {
                kind,
                choices: choices.iter().filter_map(read_choice).collect(),
                is_required: default.is_none(),
                origin: field.name_place.origin(),
            };
            let default = default.and_then(|default| parameter.accept(&default));
            Some((parameter, default))
        })?
    }

    /// Each item of a list has to be among the choices.
    fn accept(&self, given: &Field) -> Option<Value> {
        let value = self.kind.read(given)?;
        let items = match self.kind {
            Kind::List => value.try_iter().ok()?.collect(),
            _ => vec![value.clone()],
        };
        let is_odd = |item: &&Value| !self.choices.is_empty() && !self.choices.contains(item);
        let Some(odd) = items.iter().find(is_odd) else {
            return Some(value);
        };
        let choices = Vec::from_iter(self.choices.iter().map(config::brief));
        given.place.error(Invalid::new(
            format!("{} is not among the choices", config::brief(odd)),
            format!(
                "use {}",
                one_of(&Vec::from_iter(choices.iter().map(String::as_str)))
            ),
        ))
    }
}

impl Kind {
    fn named(name: &str) -> Result<Self, Invalid> {
        const KINDS: [(&str, Kind); 4] = [
            ("string", Kind::String),
            ("integer", Kind::Integer),
            ("boolean", Kind::Boolean),
            ("list", Kind::List),
        ];
        let found = KINDS.iter().find(|(known, _)| *known == name);
        let unknown = || Invalid::unknown(name, "a parameter's type", &KINDS.map(|(name, _)| name));
        found.map(|(_, kind)| *kind).ok_or_else(unknown)
    }

    fn read(self, field: &Field) -> Option<Value> {
        match self {
            Self::String => field.read::<&str>().map(drop),
            Self::Integer => field.read::<i128>().map(drop),
            Self::Boolean => field.read::<bool>().map(drop),
            Self::List => field.read::<Vec<Field>>().map(drop),
        }?;
        config::value(field)
    }
}
