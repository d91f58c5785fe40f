//! The manual holds together: its links lead somewhere, and every page can be found.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

const INDEX: &str = "docs/README.md";
/// Whatever may tell a user or a maintainer to read a page.
const SOURCES: [&str; 10] = [
    "agent/src",
    "cache/src",
    "examples",
    "formats/src",
    "images/src",
    "publish/src",
    "recipes",
    "scripts",
    "src",
    "store/src",
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The text files at or below `path`, by their paths from the repository's root.
fn texts(path: &Path) -> BTreeMap<PathBuf, String> {
    let whole = root().join(path);
    if !whole.is_dir() {
        let text = String::from_utf8(fs::read(whole).unwrap()).ok();
        return BTreeMap::from_iter(text.map(|text| (path.to_owned(), text)));
    }
    let entries = fs::read_dir(whole).unwrap();
    entries
        .flat_map(|entry| texts(&path.join(entry.unwrap().file_name())))
        .collect()
}

fn pages() -> BTreeMap<PathBuf, String> {
    let mut pages = texts(Path::new("docs"));
    pages.retain(|path, _| path.extension().is_some_and(|it| it == "md"));
    pages.extend(texts(Path::new("README.md")));
    pages
}

/// The lines outside fenced code, with their numbers.
fn prose(page: &str) -> impl Iterator<Item = (usize, &str)> {
    let mut in_code = false;
    (1..).zip(page.lines()).filter(move |(_, line)| {
        let is_fence = line.trim_start().starts_with("```");
        in_code ^= is_fence;
        !in_code && !is_fence
    })
}

/// The targets of the links that stay in the repository, with their lines' numbers.
fn links(page: &str) -> Vec<(usize, String)> {
    let mut found = Vec::new();
    for (number, line) in prose(page) {
        let without_code = String::from_iter(line.split('`').step_by(2));
        let targets = without_code.split("](").skip(1);
        let targets = targets.filter_map(|rest| Some(rest.split_once(')')?.0));
        let local = targets.filter(|target| !target.contains("://"));
        found.extend(local.map(|target| (number, target.to_owned())));
    }
    found
}

/// The anchors that GitHub and GitLab give a page's headings.
fn anchors(page: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for (_, line) in prose(page).filter(|(_, line)| line.starts_with('#')) {
        let mut parts = line.trim_start_matches('#').trim().split("](");
        let mut title = parts.next().unwrap().to_owned();
        title.extend(parts.filter_map(|rest| Some(rest.split_once(')')?.1)));
        let mut slug = title.to_lowercase().replace(' ', "-");
        slug.retain(|c| c.is_alphanumeric() || "-_".contains(c));
        let numbered = (1..).map(|count| format!("{slug}-{count}"));
        let mut names = std::iter::once(slug.clone()).chain(numbered);
        found.insert(names.find(|name| !found.contains(name)).unwrap());
    }
    found
}

/// The file and the anchor that `target` means on the page `from`.
fn resolve<'a>(from: &Path, target: &'a str) -> (PathBuf, &'a str) {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let mut path = from.to_owned();
    if !file.is_empty() {
        path.pop();
    }
    for part in Path::new(file).components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if path.pop() => {}
            _ => path.push(part),
        }
    }
    (path, anchor)
}

fn leads_somewhere(pages: &BTreeMap<PathBuf, String>, from: &Path, target: &str) -> bool {
    let (path, anchor) = resolve(from, target);
    match pages.get(&path) {
        Some(page) => anchor.is_empty() || anchors(page).contains(anchor),
        None => anchor.is_empty() && path.is_relative() && root().join(path).exists(),
    }
}

/// Each `docs/PAGE.md` in a line of source, with its anchor. Other projects' URLs do not count.
fn named_pages(line: &str) -> impl Iterator<Item = &str> {
    let words = line.split(|c: char| !c.is_ascii_alphanumeric() && !"/-_.#".contains(c));
    words
        .map(|word| word.trim_start_matches("../").trim_end_matches('.'))
        .filter(|word| word.starts_with("docs/") && word.contains(".md"))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (pages, mut broken) = (pages(), Vec::new());
    for (path, page) in &pages {
        for (number, target) in links(page) {
            if !leads_somewhere(&pages, path, &target) {
                broken.push(format!("{}:{number}: {target}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[test]
fn every_page_that_the_source_names_exists() {
    let (pages, mut named, mut missing) = (pages(), 0, Vec::new());
    for (path, text) in SOURCES.iter().flat_map(|dir| texts(Path::new(dir))) {
        for (number, line) in (1..).zip(text.lines()) {
            for target in named_pages(line) {
                named += 1;
                if !leads_somewhere(&pages, Path::new("README.md"), target) {
                    missing.push(format!("{}:{number}: {target}", path.display()));
                }
            }
        }
    }
    assert!(named > 0, "no source names a page");
    assert!(missing.is_empty(), "no such page:\n{}", missing.join("\n"));
}

#[test]
fn the_index_lists_every_page() {
    let (mut pages, index) = (pages(), Path::new(INDEX));
    for (_, target) in links(&pages.remove(index).unwrap()) {
        pages.remove(&resolve(index, &target).0);
    }
    let unlisted = Vec::from_iter(pages.into_keys());
    assert!(unlisted.is_empty(), "add these to {INDEX}: {unlisted:?}");
}

#[test]
fn the_checker_tells_good_links_from_bad() {
    let page = "# `[a.b]`, and --c\n## Same\n## [Same](https://example.com/x)\n\
                ```sh\n# code [x](in-fence.md)\n```\n\
                `[x](in-span.md)` [`[x]`](a.md#ab-and---c) [x](#same-1) [x](../Cargo.toml)\n\
                [x](#code) [x](#same-2) [x](absent.md) [x](../Cargo.toml#x) [x](/etc)\n";
    let path = Path::new("docs/a.md");
    let pages = BTreeMap::from([(path.to_owned(), page.to_owned())]);
    let judge = |(line, target): (_, String)| (line, leads_somewhere(&pages, path, &target));
    assert_eq!(
        Vec::from_iter(links(page).into_iter().map(judge)),
        [[(7, true); 3].as_slice(), &[(8, false); 5]].concat()
    );
    let line =
        "see docs/a.md#b, \"../../docs/c/d.md\" or https://example.com/docs/e.md; docs/f.md.";
    assert_eq!(
        Vec::from_iter(named_pages(line)),
        ["docs/a.md#b", "docs/c/d.md", "docs/f.md"]
    );
}
