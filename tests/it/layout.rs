//! The source keeps to the layout that docs/architecture.md describes.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Lowest first. A module may name its own layer and those below. The longest match places it.
const LAYERS: [(&str, &str); 6] = [
    ("helpers", "committed document tool words"),
    (
        "the model",
        "cloud cluster credentials issuer metal::record provider puppet recipe secrets \
         secure_boot spec",
    ),
    (
        "artifacts",
        "artifact diff dns etcd export image import kubernetes lock node pki publish \
         pull::key_way pull::keys pull::policy pull::settings puppet::service render",
    ),
    ("the plan", "groups machines plan"),
    (
        "effects",
        "cache converge dns::rfc2136 dns::route53 git groups::logins groups::scaler import::live \
         machines::client machines::controllers machines::server machines::survey \
         machines::writer metal netboot pull remote trial",
    ),
    ("the command line", "bin cli lib main"),
];

/// Where a spec is checked, or completed, by what will be made of it.
const LOOKING_AHEAD: [(&str, &str); 7] = [
    ("cloud::aws::check::access", "kubernetes"),
    ("cloud::aws::roles", "pull::policy"),
    ("spec", "image::tinkerbell"),
    ("spec::config::merge", "kubernetes"),
    ("spec::dns", "dns::wanted"),
    ("spec::floating_address", "kubernetes"),
    ("spec::user_data", "artifact"),
];

const PURE: &str = "artifact cloud cluster credentials diff image import issuer kubernetes node \
                    plan provider puppet recipe render spec words";

/// A source file, less its comments and its own tests.
struct Module {
    name: String,
    code: String,
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn sources(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten();
    let paths = entries.map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| match path.is_dir() {
        true => sources(&path),
        false => vec![path],
    });
    Vec::from_iter(all.filter(|path| path.extension().is_some_and(|it| it == "rs")))
}

/// Each file of a crate that is not only for tests, by its module's name.
fn product(dir: &Path) -> Vec<(String, String)> {
    let src = dir.join("src");
    let all = sources(&src).into_iter().map(|path| {
        let name = path.strip_prefix(&src).unwrap().with_extension("");
        let name = name.to_str().unwrap().trim_end_matches("/mod");
        (name.replace('/', "::"), fs::read_to_string(&path).unwrap())
    });
    Vec::from_iter(all.filter(|(name, _)| name.split("::").all(|part| part != "tests")))
}

fn modules() -> Vec<Module> {
    let all = product(root()).into_iter().map(|(name, text)| {
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let lines = code.lines().map(str::trim);
        let code = Vec::from_iter(lines.filter(|line| !line.starts_with("//"))).join("\n");
        Module { name, code }
    });
    all.collect()
}

fn crates() -> Vec<PathBuf> {
    let manifest = manifest(root());
    let members = manifest["workspace"]["default-members"].as_array().unwrap();
    Vec::from_iter(members.iter().map(|it| root().join(it.as_str().unwrap())))
}

fn manifest(dir: &Path) -> toml::Table {
    toml::from_str(&fs::read_to_string(dir.join("Cargo.toml")).unwrap()).unwrap()
}

fn is_within(path: &str, module: &str) -> bool {
    (path.strip_prefix(module)).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

fn layer(path: &str) -> usize {
    let all = (LAYERS.iter().enumerate())
        .flat_map(|(index, (_, modules))| modules.split(' ').map(move |module| (module, index)));
    let found = all.filter(|(module, _)| is_within(path, module)).max();
    found.unwrap_or_else(|| panic!("give {path} a layer")).1
}

/// Takes a path from the start of `text`, and gives one for each name in its braces.
fn take_paths(text: &mut &str) -> Vec<String> {
    let is_other = |c: char| !c.is_alphanumeric() && c != '_' && c != ':';
    let (head, rest) = text.split_at(text.find(is_other).unwrap_or(text.len()));
    *text = rest;
    if !(head.ends_with("::") && text.starts_with('{')) {
        return vec![head.to_owned()];
    }
    let mut paths = Vec::new();
    while !text.starts_with('}') {
        *text = text[1..].trim_start();
        let tails = take_paths(text).into_iter().filter(|it| !it.is_empty());
        paths.extend(tails.map(|tail| format!("{head}{tail}")));
        *text = &text[text.find([',', '}']).unwrap()..];
    }
    *text = &text[1..];
    paths
}

impl Module {
    /// What it names through `crate` and `super`, from the crate's root.
    fn paths(&self) -> BTreeSet<String> {
        let starts = ["crate::", "super::"].map(|word| self.code.match_indices(word));
        let starts = starts.into_iter().flatten().map(|(at, _)| at);
        let starts = starts.filter(|at| !self.code[..*at].ends_with("::"));
        let written = starts.flat_map(|at| take_paths(&mut &self.code[at..]));
        let resolve = |path: String| {
            let mut parts = Vec::from_iter(self.name.split("::"));
            for part in path.split("::") {
                match part {
                    "crate" => parts.clear(),
                    "super" => parts.truncate(parts.len() - 1),
                    _ => parts.push(part),
                }
            }
            parts.join("::")
        };
        written.map(resolve).collect()
    }
}

#[test]
fn no_module_names_a_later_layer() {
    let (mut wrong, mut unused) = (Vec::new(), BTreeSet::from(LOOKING_AHEAD));
    for module in modules() {
        let own = layer(&module.name);
        for path in module.paths().iter().filter(|path| layer(path) > own) {
            let allows = |(from, to): &(&str, &str)| *from == module.name && is_within(path, to);
            if let Some(exception) = LOOKING_AHEAD.into_iter().find(allows) {
                unused.remove(&exception);
            } else {
                let (name, from, to) = (&module.name, LAYERS[own].0, LAYERS[layer(path)].0);
                wrong.push(format!("{name} ({from}) names {path} ({to})"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(unused.is_empty(), "no longer needed: {unused:?}");
}

/// Where the modules that `is_held` picks have one of `words`.
fn mentions(words: &str, is_held: impl Fn(&str) -> bool) -> Vec<String> {
    let mut found = Vec::new();
    for Module { name, code } in modules().iter().filter(|it| is_held(&it.name)) {
        let used = words.split(' ').filter(|word| code.contains(word));
        found.extend(used.map(|word| format!("{name}: {word}")));
    }
    found
}

#[test]
fn the_pure_stages_touch_no_file_clock_environment_or_network() {
    let effects =
        "fs_err std::fs std::env std::process ::now() now_utc .elapsed() ::blocking Tcp Udp";
    // By these a spec reads the files that it names, and bounds its templates.
    let edges = ["spec::files", "spec::config::template::helper"];
    let is_pure =
        |name: &str| !edges.contains(&name) && PURE.split(' ').any(|it| is_within(name, it));
    assert_eq!(mentions(effects, is_pure), [""; 0]);
}

#[test]
fn only_the_command_line_prints() {
    // A trial's store runs in the background, and what it prints is its log.
    let is_quiet = |name: &str| !is_within(name, "cli") && name != "trial::store";
    let printing = "print! println! dbg! io::stdout io::stderr";
    assert_eq!(mentions(printing, is_quiet), [""; 0]);
}

#[test]
fn every_module_opens_with_what_it_is_for() {
    let all = crates().into_iter().flat_map(|dir| product(&dir));
    let bare = all.filter(|(_, text)| !text.starts_with("//!"));
    assert_eq!(Vec::from_iter(bare.map(|(name, _)| name)), [""; 0]);
}

#[test]
fn every_dependency_is_used() {
    let mut unused = Vec::new();
    for dir in crates() {
        let manifest = manifest(&dir);
        for (table, folders) in [("dependencies", "src"), ("dev-dependencies", "src tests")] {
            let files = folders.split(' ').flat_map(|it| sources(&dir.join(it)));
            let text = String::from_iter(files.map(|it| fs::read_to_string(it).unwrap()));
            let listed = manifest.get(table).and_then(toml::Value::as_table);
            for name in listed.into_iter().flat_map(|it| it.keys()) {
                // md-5's library is md5.
                let is_used = |joint| text.contains(&format!("{}::", name.replace('-', joint)));
                if !is_used("_") && !is_used("") {
                    unused.push(format!("{}: {name}", dir.display()));
                }
            }
        }
    }
    assert_eq!(unused, [""; 0]);
}
