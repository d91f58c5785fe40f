//! Files, units and sysctls, and the rules on where a file may go.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use super::Files;
use super::reader::{At, Field, Place, Table};
use crate::cluster::{
    Body, Config, Content, Entry, File, Invalid, NodePath, Setting, UnitName, one_of,
};

const VIRTUAL: [&str; 4] = ["/proc", "/sys", "/dev", "/run"];
const WRITABLE: [&str; 7] = [
    "/etc",
    "/var",
    "/opt",
    "/usr/local",
    "/home",
    "/root",
    "/srv",
];
const AGENT_STATE: &str = "/var/lib/kbuild";

/// What files are written to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Image,
    /// A host that runs one of kbuild's images, whose root is read-only.
    ImageHost,
    /// A host that runs a system of its own.
    OtherHost,
}

/// Reads the config keys of `table`.
pub fn config(table: &mut Table, target: Target, sources: &dyn Files) -> Config {
    let mut claims = Claims::new(target);
    let mut config = Config::default();
    let entry = |file: File, origin| Entry {
        mode: file.mode,
        owner: file.owner,
        ..Entry::new(Content::File(Body::new(file.content)), origin)
    };
    for (path, (file, origin)) in files(table, &mut claims, sources) {
        config.files.insert(path, entry(file, origin));
    }
    for field in table.entries("units") {
        if let Some((name, entry)) = unit(&field, &mut claims, sources) {
            let (value, origin) = (
                crate::cluster::UnitChoice::AsInstalled,
                entry.origin.clone(),
            );
            config.files.insert(name.path(), entry);
            config.units.insert(name, Setting { value, origin });
        }
    }
    config.sysctls = table.map("sysctls", |field| {
        let (value, origin) = (sysctl_value(field)?, field.name_place.origin());
        Some(Setting { value, origin })
    });
    claims.check();
    config
}

pub fn image_files(table: &mut Table, sources: &dyn Files) -> BTreeMap<NodePath, File> {
    let mut claims = Claims::new(Target::Image);
    let files = files(table, &mut claims, sources);
    claims.check();
    files
        .into_iter()
        .map(|(path, (file, _))| (path, file))
        .collect()
}

fn files<'d>(
    table: &mut Table<'d>,
    claims: &mut Claims<'d>,
    sources: &dyn Files,
) -> BTreeMap<NodePath, (File, crate::cluster::Origin)> {
    let read = |field: &Field<'d>| {
        let path = field.read_name().inspect(|path| claims.add(path, field));
        path.zip(content_table(field, |table| {
            let content = content(table, sources);
            let (mode, owner) = (table.or_default("mode"), table.or_default("owner"));
            Some((
                File {
                    content: content?,
                    mode,
                    owner,
                },
                field.name_place.origin(),
            ))
        }))
    };
    table.entries("files").iter().filter_map(read).collect()
}

fn unit<'d>(
    field: &Field<'d>,
    claims: &mut Claims<'d>,
    sources: &dyn Files,
) -> Option<(UnitName, Entry)> {
    let name: UnitName = field.read_name()?;
    claims.add(&name.path(), field);
    let content = content_table(field, |table| content(table, sources))?;
    let mut entry = Entry::new(Content::File(Body::new(content)), field.name_place.origin());
    entry.restart.insert(name.clone());
    Some((name, entry))
}

fn content_table<'d, T>(
    field: &Field<'d>,
    read: impl FnOnce(&mut Table<'d>) -> Option<T>,
) -> Option<T> {
    if !field.value.is_table() {
        return field.mismatch(
            "a table",
            "write `{ text = \"…\" }` or `{ source = \"PATH\" }`",
        );
    }
    field.table(read)?
}

fn content(table: &mut Table, sources: &dyn Files) -> Option<Arc<[u8]>> {
    match (table.field("text"), table.field("source")) {
        (Some(text), None) => Some(text.read::<&str>()?.as_bytes().into()),
        (None, Some(source)) => source_bytes(source.read()?, sources),
        (Some(_), Some(source)) => source.name_place.error(Invalid::new(
            "both `text` and `source` are given",
            "keep one",
        )),
        (None, None) => {
            let invalid = Invalid::new("it has no content", "add `text` or `source`");
            table.refuse_missing(&["text", "source"], invalid);
            None
        }
    }
}

pub fn source_bytes(path: At<PathBuf>, sources: &dyn Files) -> Option<Arc<[u8]>> {
    path.place.check(sources.read(&path.value))
}

fn sysctl_value(field: &Field) -> Option<String> {
    if field.value.is_integer() {
        return field.read::<i128>().map(|number| number.to_string());
    }
    if field.value.is_bool() {
        return field.mismatch("a number or text", "write 1 or 0");
    }
    let text: &str = field.read()?;
    if text.contains(|c: char| c.is_control() && c != '\t') {
        return field.place.error(Invalid::not(
            text,
            "a sysctl's value",
            "keep it to one line",
        ));
    }
    Some(text.trim().to_owned())
}

/// The paths that one set of files and units takes.
struct Claims<'d> {
    target: Target,
    paths: Vec<(NodePath, Place<'d>)>,
}

impl<'d> Claims<'d> {
    fn new(target: Target) -> Self {
        Self {
            target,
            paths: Vec::new(),
        }
    }

    fn add(&mut self, path: &NodePath, field: &Field<'d>) {
        if field
            .name_place
            .check(check_location(path, self.target))
            .is_some()
        {
            self.paths.push((path.clone(), field.name_place.clone()));
        }
    }

    fn check(mut self) {
        self.paths.sort_by_key(|(_, place)| place.offset());
        let mut owners = HashMap::new();
        for (path, place) in &self.paths {
            let first = *owners.entry(path.as_str()).or_insert(place);
            if first.offset() != place.offset() {
                place.refuse(
                    format!("{path} is also written by {first}"),
                    "keep one of the two",
                );
            }
        }
        for (path, place) in &self.paths {
            if let Some((parent, owner)) = path.parents().find_map(|dir| owners.get_key_value(dir))
            {
                let cause =
                    format!("{path} needs {parent} to be a folder, but {owner} makes it a file");
                place.refuse(cause, "move or remove one of the two");
            }
        }
    }
}

fn check_location(path: &NodePath, target: Target) -> Result<(), Invalid> {
    let refuse = |why: &str, remedy: &str| Err(Invalid::new(format!("{path} {why}"), remedy));
    let holds = |inner: &&str| {
        inner
            .strip_prefix(path.as_str())
            .is_some_and(|rest| rest.starts_with('/'))
    };
    if let Some(dir) = VIRTUAL.iter().find(|dir| path.is_within(dir)) {
        let remedy = "choose a path on a disk; for kernel settings use `sysctls` or `kernel_args`";
        return refuse(
            &format!("is under {dir}, which is made anew at each boot"),
            remedy,
        );
    }
    let mut standard = WRITABLE.iter().chain(&[AGENT_STATE, Config::SYSCTL_PATH]);
    if WRITABLE.contains(&path.as_str()) || standard.any(holds) {
        return refuse("is a folder on every node", "name a file inside it");
    }
    if target == Target::Image {
        if path.as_str() == "/etc/machine-id" || path.starts_with("/etc/ssh/ssh_host_") {
            return refuse(
                "would be the same on every machine",
                "leave it out: each node makes its own",
            );
        }
    } else if path.is_within(AGENT_STATE) {
        return refuse(
            "is in kbuild's own state on the node",
            "choose another path",
        );
    } else if path.is_within(Config::SYSCTL_PATH) {
        return refuse(
            "is where kbuild writes `sysctls`",
            "use `sysctls`, or another file name",
        );
    } else if target == Target::ImageHost && !WRITABLE.iter().any(|dir| path.is_within(dir)) {
        let remedy = format!(
            "move it to the image's `files`, or under {}",
            one_of(&WRITABLE)
        );
        return refuse("is on the image's read-only root", &remedy);
    }
    Ok(())
}
