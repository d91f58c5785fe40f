//! The TOML that users are shown: the examples, and the manual's blocks.
//!
//! A block with `cluster.name` and a pool or an image is a whole spec. Any other is part of a spec, an
//! environment's file or a recipe, unless its fence reads `toml unchecked`.

use std::fs;
use std::path::{Path, PathBuf};

use kbuild::spec::schema::Document;
use serde_json::{Value, json};

use super::{ROOT, assert_none, files_under};
use crate::support::Project;

pub fn examples() -> Vec<PathBuf> {
    let all = files_under(&Path::new(ROOT).join("examples"), ".toml");
    assert!(all.len() > 10);
    all
}

pub fn document_of(file: &Value) -> Document {
    let has = |key: &str| file.get(key).is_some();
    if has("environment") {
        Document::Environment
    } else if ["config", "image", "scripts", "needs"].into_iter().any(has) {
        Document::Recipe
    } else {
        Document::Spec
    }
}

pub struct Block {
    /// Its page and line.
    pub place: String,
    pub file: Value,
    text: String,
    /// The page's recipes so far, by the path that it last named before each.
    recipes: Vec<(String, String)>,
    /// The page's CSV.
    inventory: String,
}

impl Block {
    pub fn is_whole_spec(&self) -> bool {
        let cluster = &self.file["cluster"];
        let makes_something = ["pools", "images"]
            .iter()
            .any(|it| self.file.get(it).is_some());
        cluster.get("name").is_some() && cluster.get("environment").is_none() && makes_something
    }
}

/// Each fenced block's language, offset and text.
fn fenced(page: &str) -> Vec<(&str, usize, String)> {
    let (mut all, mut open, mut offset) = (Vec::new(), None, 0);
    for line in page.split_inclusive('\n') {
        match (line.trim().strip_prefix("```"), open.take()) {
            (Some(_), Some(block)) => all.push(block),
            (Some(language), None) => open = Some((language, offset, String::new())),
            (None, Some((language, start, text))) => open = Some((language, start, text + line)),
            (None, None) => {}
        }
        offset += line.len();
    }
    all
}

pub fn blocks() -> Vec<Block> {
    let mut pages = files_under(&Path::new(ROOT).join("docs"), ".md");
    pages.extend(files_under(&Path::new(ROOT).join("examples"), ".md"));
    pages.push(Path::new(ROOT).join("README.md"));
    let mut all = Vec::new();
    for path in pages {
        let page = fs::read_to_string(&path).unwrap();
        let (fenced, mut recipes) = (fenced(&page), Vec::new());
        let inventory = fenced.iter().find(|it| it.0 == "csv");
        for (_, offset, text) in fenced.iter().filter(|it| it.0 == "toml") {
            let (above, name) = (&page[..*offset], path.strip_prefix(ROOT).unwrap());
            let place = format!("{}:{}", name.display(), above.lines().count() + 1);
            let file: Value = toml::from_str(text).unwrap_or_else(|it| panic!("{place}: {it}"));
            if document_of(&file) == Document::Recipe {
                let named = above.rsplit('`').find(|it| it.starts_with("recipes/"));
                recipes.extend(named.map(|it| (it.to_owned(), text.clone())));
            }
            all.push(Block {
                place,
                file,
                text: text.clone(),
                recipes: recipes.clone(),
                inventory: inventory.map(|it| it.2.clone()).unwrap_or_default(),
            });
        }
    }
    assert!(all.len() > 30);
    all
}

/// Writes the files that a spec's text names.
fn furnish(project: &Project, block: &Block, key: &str, value: &Value) {
    match (key, value) {
        ("source" | "manifests", Value::String(path)) => project.write(path, "# A stand-in.\n"),
        ("inventory", Value::String(path)) => project.write(path, &block.inventory),
        (_, Value::Array(items)) => items.iter().for_each(|it| furnish(project, block, key, it)),
        (_, Value::Object(entries)) => {
            (entries.iter()).for_each(|(key, it)| furnish(project, block, key, it));
        }
        _ => {}
    }
}

#[test]
fn the_manuals_whole_specs_are_valid() {
    let whole = Vec::from_iter(blocks().into_iter().filter(Block::is_whole_spec));
    assert!(whole.len() > 5);
    assert_none(whole.iter().filter_map(|block| {
        let project = Project::new(&block.text);
        furnish(&project, block, "", &block.file);
        (block.recipes.iter()).for_each(|(path, text)| project.write(path, text));
        let ran = project.kbuild(&["validate"]);
        (ran.code != Some(0)).then(|| format!("{}: {}", block.place, ran.stderr))
    }));
}

#[test]
fn every_example_is_valid_with_no_warning() {
    let project = Project::empty();
    for path in examples().iter().filter(|it| it.ends_with("kbuild.toml")) {
        let ran = project.kbuild(&["validate", "--json", "-f", path.to_str().unwrap()]);
        assert_eq!(ran.ok().json()["diagnostics"], json!([]), "{path:?}");
    }
}

#[test]
fn every_example_is_listed_and_says_what_it_shows_and_what_to_run() {
    let folder = Path::new(ROOT).join("examples");
    let list = fs::read_to_string(folder.join("README.md")).unwrap();
    for path in examples() {
        let text = fs::read_to_string(&path).unwrap();
        let head = text.split("\n\n").next().unwrap();
        assert!(
            head.starts_with("# ") && head.contains("#   kbuild "),
            "{path:?}"
        );
        let name = path.strip_prefix(&folder).unwrap().iter().next().unwrap();
        assert!(list.contains(&format!("]({}", name.display())), "{name:?}");
    }
}
