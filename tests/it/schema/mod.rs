//! `kbuild schema`, the reference of keys, and the specs that the project shows to its users.

mod defaults;
mod reader;
mod shown;
mod validator;

use std::fs;
use std::path::{Path, PathBuf};

use kbuild::spec::schema::{self, Document, Key, Shape};

use crate::support::Project;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn name_of(document: Document) -> &'static str {
    match document {
        Document::Spec => "spec",
        Document::Environment => "environment",
        Document::Recipe => "recipe",
    }
}

/// Every file at any depth whose name ends so.
fn files_under(folder: &Path, end: &str) -> Vec<PathBuf> {
    let mut all = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        match entry.unwrap().path() {
            path if path.is_dir() => all.extend(files_under(&path, end)),
            path if path.to_str().unwrap().ends_with(end) => all.push(path),
            _ => {}
        }
    }
    all.sort();
    all
}

/// Visits each key at any depth, after the keys that lead to it.
fn visit<'k>(shape: &'k Shape, above: &[&'k Key], each: &mut dyn FnMut(&[&'k Key])) {
    for shape in shape.alternatives() {
        match shape {
            Shape::List(inner) | Shape::Map(_, inner) => visit(inner, above, each),
            Shape::Table(keys) => {
                for key in keys {
                    let path = [above, &[key]].concat();
                    each(&path);
                    visit(&key.shape, &path, each);
                }
            }
            _ => {}
        }
    }
}

#[track_caller]
fn assert_none(faults: impl IntoIterator<Item = String>) {
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[track_caller]
fn assert_current(name: &str, text: &str) {
    let path = Path::new(ROOT).join(name);
    if std::env::var_os("KBUILD_BLESS").is_some() {
        fs::write(&path, text).unwrap();
    }
    assert!(
        fs::read_to_string(path).is_ok_and(|it| it == text),
        "{name} is stale; run this test with KBUILD_BLESS=1"
    );
}

#[test]
fn the_checked_in_schemas_are_what_the_command_prints() {
    let project = Project::empty();
    for name in Document::ALL.map(name_of) {
        let printed = project.kbuild(&["schema", name]).ok().text();
        assert_current(&format!("schemas/{name}.json"), &printed);
    }
    let usual = project.kbuild(&["schema"]).ok().json();
    assert_eq!(usual["title"], "kbuild.toml");
    project.kbuild(&["schema", "lock"]).exits(2);
}

#[test]
fn the_reference_is_current() {
    assert_current("docs/keys.md", &schema::reference());
}

#[test]
fn every_key_has_one_line_that_says_what_it_is() {
    let mut faults = Vec::new();
    for document in Document::ALL {
        visit(&Shape::Table(document.keys()), &[], &mut |path| {
            let about = path.last().unwrap().about;
            if about.is_empty() || about.contains(['\n', '|']) || about.ends_with('.') {
                let names = Vec::from_iter(path.iter().map(|key| key.name));
                faults.push(format!("{}: {about:?}", names.join(".")));
            }
        });
    }
    assert_none(faults);
}
