//! `[pools.NAME.puppet]`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::files::Listed;
use super::reader::{At, Field, Table};
use super::{FILE_NAME, Files, config};
use crate::cluster::{Invalid, Span, holds_private_key};
use crate::puppet::archive::{MOST_BYTES, MOST_FILES};
use crate::puppet::{LONGEST_RUN, Member, Members, Puppet, levels};
use crate::secrets;
use crate::words::some_of;

const MOST_DEPTH: usize = 32;
const USUAL_PARTS: [&str; 5] = ["manifests", "modules", "hieradata", "data", levels::HIERA];

/// `has_agent` is false where nothing of kbuild's runs on the pool's machines.
pub fn read(field: &Field, pool: &str, has_agent: bool, files: &dyn Files) -> Option<Puppet> {
    if !has_agent {
        let cause = "kbuild's agent runs Puppet, and this pool's machines do not pull their config";
        let remedy = "give the pool a kbuild `image` and the spec a `[pull]` table";
        return field.name_place.error(Invalid::new(cause, remedy));
    }
    if field.value.is_str() {
        let remedy = format!("write `puppet.source = {}`", field.as_written());
        return field.mismatch("a table", remedy);
    }
    field.table(|table| keys(table, pool, files))?
}

fn keys(table: &mut Table, pool: &str, files: &dyn Files) -> Option<Puppet> {
    let source: Option<At<PathBuf>> = table.required("source", "\"puppet\"");
    let classes: Vec<At<&str>> = table.or_default("classes");
    let classes = classes.into_iter().filter_map(class).collect();
    let variable = |field: &Field| {
        let value = serde_json::to_value(config::value(field)?).ok()?;
        Some((field.name.to_owned(), value))
    };
    let variables = table.entries("variables");
    let variables = variables.iter().filter_map(variable).collect();
    let facts = BTreeMap::from_iter(table.entries("facts").iter().filter_map(fact));
    let timeout: Option<At<Span>> = table.optional("timeout");
    if let Some(At { place, .. }) = timeout.as_ref().filter(|it| it.value > LONGEST_RUN) {
        place.refuse("a run may take up to \"55m\"", "give a shorter time");
    }
    let drain = table.or_default("drain");

    let At { value, place } = source?;
    let puppet = Puppet {
        files: place.check(folder(&value, pool, files))?,
        source: value,
        classes,
        variables,
        facts,
        timeout: timeout.map_or(Span::minutes(15), |it| it.value),
        drain,
        packed: Default::default(),
    };
    let keys = puppet.files.iter().filter(|(path, it)| is_key(path, it));
    let keys = Vec::from_iter(keys.map(|(path, _)| path.as_str()));
    if !keys.is_empty() {
        let keys = some_of(keys.into_iter(), 3);
        place.warn(
            format!("a private key would lie in clear in the store: {keys}"),
            "move it out of the folder, and give it to the hosts as a secret file",
        );
    }
    let hiera = puppet.files.get(levels::HIERA);
    let hiera = hiera.map(|it| String::from_utf8_lossy(&it.bytes));
    for key in ["classes", "variables"] {
        let is_unread = |text: &str| !text.contains(&format!("_{key}.yaml"));
        if let Some(field) = table.field(key)
            && hiera.as_deref().is_some_and(is_unread)
        {
            let level = levels::pool_level("%{facts.kbuild_pool}", key);
            field.name_place.warn(
                format!("the folder's hiera.yaml has no level for `{key}`"),
                format!("add one that reads {level}"),
            );
        }
    }
    Some(puppet)
}

/// Modules' tests hold keys that are no secret, and their code may speak of keys.
fn is_key(path: &str, member: &Member) -> bool {
    let starts_key = |line: &str| {
        (line.starts_with("-----BEGIN ") || line.starts_with("AGE-")) && holds_private_key(line)
    };
    let text = str::from_utf8(&member.bytes).unwrap_or_default();
    !path.contains("/spec/")
        && holds_private_key(text)
        && text.lines().map(str::trim).any(starts_key)
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_lowercase())
        && text
            .chars()
            .all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'))
}

fn class(At { value, place }: At<&str>) -> Option<String> {
    let mut parts = value.strip_prefix("::").unwrap_or(value).split("::");
    if !parts.all(is_name) {
        let form = "use lower-case letters, digits and `_`, as in \"site::web_server\"";
        return place.error(Invalid::not(value, "a class's name", form));
    }
    Some(value.to_owned())
}

fn fact(field: &Field) -> Option<(String, String)> {
    if !is_name(field.name) {
        let form = "use lower-case letters, digits and `_`, starting with a letter";
        return (field.name_place).error(Invalid::not(field.name, "a fact's name", form));
    }
    let value: &str = field.read()?;
    if value.contains(char::is_control) {
        return (field.place).error(Invalid::not(value, "a fact's value", "keep it to one line"));
    }
    Some((field.name.to_owned(), value.to_owned()))
}

fn folder(source: &Path, pool: &str, files: &dyn Files) -> Result<Members, Invalid> {
    let mut walk = Walk {
        files,
        source,
        members: Members::new(),
        entries: 0,
        bytes: 0,
    };
    walk.folder("")?;
    let members = walk.members;
    let has = |path: &str| members.keys().any(|it| Path::new(it).starts_with(path));
    if !USUAL_PARTS.into_iter().any(has) {
        return Err(Invalid::new(
            format!("{source:?} has no manifests, modules or hiera data"),
            "name the folder that holds `manifests/`, `modules/` or `hiera.yaml`",
        ));
    }
    if let Some(path) = levels::reserved(pool).iter().find(|path| has(path)) {
        return Err(Invalid::new(
            format!("{:?} is a file that kbuild generates", source.join(path)),
            "move what it says to `puppet.variables`, `puppet.classes` or another level",
        ));
    }
    Ok(members)
}

struct Walk<'a> {
    files: &'a dyn Files,
    source: &'a Path,
    members: Members,
    /// Folders count too, since links can multiply them.
    entries: usize,
    bytes: usize,
}

impl Walk<'_> {
    /// `inner` is empty, or ends with a slash.
    fn folder(&mut self, inner: &str) -> Result<(), Invalid> {
        let (files, source) = (self.files, self.source);
        let at = source.join(inner);
        if inner.matches('/').count() > MOST_DEPTH {
            return Err(Invalid::new(
                format!("{at:?} is over {MOST_DEPTH} folders deep"),
                "remove the link that leads in a circle",
            ));
        }
        files.list(&at, &mut |name, listed| {
            if [FILE_NAME, secrets::FOLDER].contains(&name) {
                return Err(Invalid::new(
                    format!("{:?} would be sent to the pool's hosts", at.join(name)),
                    "keep Puppet's files in a folder of their own, or link to them from one",
                ));
            }
            let path = format!("{inner}{name}");
            self.entries += 1;
            if let Listed::File { bytes, .. } = &listed {
                self.bytes += bytes.len();
            }
            if self.entries > MOST_FILES || self.bytes > MOST_BYTES {
                let mib = MOST_BYTES >> 20;
                return Err(Invalid::new(
                    format!("{source:?} holds over {MOST_FILES} files or {mib} MiB"),
                    "take out modules' tests, and ship large files in a package",
                ));
            }
            match listed {
                Listed::Folder => self.folder(&format!("{path}/")),
                Listed::File {
                    bytes,
                    is_executable,
                } => {
                    let member = Member {
                        bytes,
                        is_executable,
                    };
                    self.members.insert(path, member);
                    Ok(())
                }
            }
        })
    }
}
