//! `files` and `units`. A unit's file and its drop-ins become files that restart it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use kbuild_store::Digest;

use super::paths::{self, Claim, Target};
use super::template::Template;
use super::{Change, Draft, Reader, doubts, or_removal};
use crate::cluster::{
    Body, Content, Entry, File, Invalid, Mode, NodePath, Origin, SecretName, UnitChoice, UnitName,
    UrlFile, Word, one_of,
};
use crate::recipe::additions;
use crate::secrets;
use crate::spec::Files;
use crate::spec::reader::{At, Field, Table};
use crate::spec::recipes::Library;

const TEXTS: [&str; 2] = ["text", "source"];
const CONTENTS: [&str; 5] = ["text", "source", "secret", "link", "directory"];

impl Reader<'_> {
    pub(super) fn file(&mut self, field: &Field) -> Option<()> {
        let path = path(field, Target::Host);
        let draft = or_removal(field, |field| {
            content_table(field, |table| {
                let draft = self.draft(table, &CONTENTS);
                let (mode, owner) = (table.optional::<At<Mode>>("mode"), table.field("owner"));
                let (restart, reload) = (units(table, "restart"), units(table, "reload"));
                let drain = table.or_default("drain");
                let mut draft = draft?;
                let entry = Arc::make_mut(&mut draft.entry);
                let access = mode.as_ref().map(|mode| &mode.place);
                if let (Content::Link(_), Some(place)) = (
                    &entry.content,
                    access.or(owner.as_ref().map(|owner| &owner.place)),
                ) {
                    place.refuse("a link has no mode or owner", "set them on its target");
                }
                entry.owner = owner.and_then(|owner| owner.read()).unwrap_or_default();
                entry.mode = mode.map_or(entry.mode, |mode| mode.value);
                (entry.restart, entry.reload, entry.drain) = (restart, reload, drain);
                Some(Box::new(draft))
            })
        });
        self.push(Change::File(path?, draft?), field.name_place.origin());
        Some(())
    }

    pub(super) fn unit(&mut self, field: &Field) -> Option<()> {
        let name: UnitName = field.read_name()?;
        let read = |field: &Field| content_table(field, |table| self.unit_table(&name, table));
        if or_removal(field, read)?.is_none() {
            let origin = field.name_place.origin();
            self.push(Change::File(name.path(), None), origin.clone());
            self.push(Change::Unit(name, None), origin);
            // The unit's item says whether there was anything to remove.
            self.items.iter().nth_back(1)?.matters.set(true);
        }
        Some(())
    }

    fn unit_table(&mut self, name: &UnitName, table: &mut Table) -> Option<()> {
        let enable: Option<At<bool>> = table.optional("enable");
        let mask = table.optional::<At<bool>>("mask").filter(|mask| mask.value);
        let drop_ins = table.entries("drop_ins");
        let has_text = TEXTS.iter().any(|key| table.has(key));
        let says_more = ["enable", "mask", "drop_ins"]
            .iter()
            .any(|key| table.has(key));
        let draft = (has_text || !says_more).then(|| self.unit_file(name, table));
        for field in &drop_ins {
            self.drop_in(name, field);
        }
        let choice = match (enable, mask) {
            (enable, Some(mask)) if has_text || enable.is_some() => {
                let remedy = "keep `mask`, or keep `text`, `source` and `enable`";
                let invalid = Invalid::new("a masked unit has no file and cannot start", remedy);
                return mask.place.error(invalid);
            }
            (_, Some(_)) => UnitChoice::Masked,
            (Some(At { value: true, place }), _) => place
                .check(check_startable(name))
                .map(|()| UnitChoice::Enabled)?,
            (Some(_), _) => UnitChoice::NotEnabled,
            (None, _) if has_text => UnitChoice::AsInstalled,
            (None, _) => return Some(()),
        };
        let origin = table.place.origin();
        if let Some(draft) = draft {
            self.push(Change::File(name.path(), Some(draft?)), origin.clone());
        }
        self.push(Change::Unit(name.clone(), Some(choice)), origin);
        Some(())
    }

    fn drop_in(&mut self, unit: &UnitName, field: &Field) -> Option<()> {
        let name: Option<Word> = field.read_name();
        let read = |field: &Field| content_table(field, |table| self.unit_file(unit, table));
        let (draft, name) = or_removal(field, read).zip(name)?;
        let stem = name.strip_suffix(".conf").unwrap_or(&name);
        let path = format!("{}.d/{stem}.conf", unit.path());
        let path = field.name_place.check(path.parse())?;
        self.push(Change::File(path, draft), field.name_place.origin());
        Some(())
    }

    fn unit_file(&self, unit: &UnitName, table: &mut Table) -> Option<Box<Draft>> {
        let (draft, drain) = (self.draft(table, &TEXTS), table.or_default("drain"));
        let mut draft = draft?;
        let entry = Arc::make_mut(&mut draft.entry);
        entry.drain = drain;
        if !unit.is_template() {
            entry.restart.insert(unit.clone());
        }
        Some(Box::new(draft))
    }

    /// Reads the one of `kinds` that is given, and `template`.
    fn draft(&self, table: &mut Table, kinds: &[&'static str]) -> Option<Draft> {
        let is_template = table.field("template");
        let has_mode = table.has("mode");
        if let Some(field) = is_template.as_ref().filter(|field| !field.value.is_bool()) {
            kinds.iter().for_each(|kind| _ = table.field(kind));
            let remedy = "give the template as `text` or `source`, and add `template = true`";
            return field.mismatch("true or false", remedy);
        }
        let given = only_one(table, kinds)?;
        let mut content = content(&given, self.files)?;
        let is_template = is_template.filter(|field| field.read() == Some(true));
        if let (Some(body), "source") = (content.body(), given.name) {
            doubts::check(&given, &body.bytes, kinds == TEXTS, is_template.is_some())?;
        }
        let mut template = None;
        if let Some(field) = is_template {
            let (Content::File(body), true) = (&mut content, TEXTS.contains(&given.name)) else {
                let cause = format!("a `{}` cannot be a template", given.name);
                return field.place.error(Invalid::new(cause, "remove `template`"));
            };
            let source = given.value.as_str().filter(|_| given.name == "source");
            let engine = &self.library.engine;
            let compiled = Template::compile(engine, &body.bytes, source, self.recipe, has_mode);
            template = Some(Rc::new(given.name_place.check(compiled)?));
            *body = Body::default();
        }
        let entry = Arc::new(Entry::new(content, table.place.origin()));
        Some(Draft { entry, template })
    }
}

impl Draft {
    pub(super) fn describe(&self) -> String {
        let Entry { mode, owner, .. } = &*self.entry;
        let what = match (&self.entry.content, &self.template) {
            (_, Some(template)) => return format!("template {}", template.digest.short()),
            (Content::Link(target), _) => return format!("link to {target}"),
            (Content::Directory, _) => "directory".to_owned(),
            (Content::File(body), _) => match body.secrets.first() {
                Some((_, name)) => format!("secret {}", name.for_user().unwrap_or_default()),
                None => format!("file {}", Digest::of(&body.bytes).short()),
            },
        };
        format!("{what}, {mode} {owner}")
    }
}

pub(super) fn describe_unit(choice: UnitChoice) -> &'static str {
    match choice {
        UnitChoice::AsInstalled => "enabled if it has [Install]",
        UnitChoice::Enabled => "enabled",
        UnitChoice::NotEnabled => "not enabled",
        UnitChoice::Masked => "masked",
    }
}

/// Those whose content is at hand, and those that are fetched.
pub fn image_files(
    table: &mut Table,
    library: &Library,
) -> (BTreeMap<NodePath, File>, BTreeMap<NodePath, UrlFile>) {
    let (mut files, mut url_files) = (BTreeMap::new(), BTreeMap::new());
    let mut read = |field: &Field| {
        let path = path(field, Target::Image);
        content_table(field, |table| {
            let given = only_one(table, &["text", "source", "url"]);
            let url = table.field("url");
            let download = additions::download(url.as_ref(), table);
            let (mode, owner) = (table.or_default("mode"), table.or_default("owner"));
            let given = given?;
            if given.name == "url" {
                let download = download?;
                url_files.insert(
                    path.clone()?,
                    UrlFile {
                        download,
                        mode,
                        owner,
                    },
                );
            } else {
                let content = content(&given, library.files)?.body()?.bytes.clone();
                if given.name == "source" {
                    doubts::check(&given, &content, false, false)?;
                }
                files.insert(
                    path.clone()?,
                    File {
                        content,
                        mode,
                        owner,
                    },
                );
            }
            Some(())
        })?;
        Some((path?, field.name_place.origin()))
    };
    let taken: Vec<(_, Origin)> = table
        .entries("files")
        .iter()
        .filter_map(&mut read)
        .collect();
    let claims = taken.iter().map(|(path, origin)| Claim {
        path,
        origin,
        is_directory: false,
    });
    paths::check_distinct(claims.clone(), &library.findings);
    paths::check_nesting(claims, &library.findings);
    (files, url_files)
}

pub fn source_bytes(path: At<PathBuf>, sources: &dyn Files) -> Option<Arc<[u8]>> {
    path.place.check(sources.read(&path.value))
}

fn path(field: &Field, target: Target) -> Option<NodePath> {
    let path = field.read_name()?;
    field
        .name_place
        .check(paths::check_location(&path, target))?;
    Some(path)
}

fn content_table<'d, T>(
    field: &Field<'d>,
    read: impl FnOnce(&mut Table<'d>) -> Option<T>,
) -> Option<T> {
    if !field.value.is_table() {
        let remedy = "write `{ text = \"…\" }` or `{ source = \"PATH\" }`";
        return field.mismatch("a table", remedy);
    }
    field.table(read)?
}

/// The only one of `keys` that is given.
pub(super) fn only_one<'d>(table: &mut Table<'d>, keys: &[&'static str]) -> Option<Field<'d>> {
    match &Vec::from_iter(keys.iter().filter_map(|key| table.field(key)))[..] {
        [only] => Some(only.clone()),
        [first, second, ..] => {
            let cause = format!("both `{}` and `{}` are given", first.name, second.name);
            second.name_place.error(Invalid::new(cause, "keep one"))
        }
        [] => {
            let invalid = Invalid::new("it has no content", format!("add {}", one_of(keys)));
            table.refuse_missing(keys, invalid);
            None
        }
    }
}

fn content(given: &Field, files: &dyn Files) -> Option<Content> {
    Some(match given.name {
        "text" => Content::File(Body::new(given.read::<&str>()?.as_bytes())),
        "source" => Content::File(Body::new(source_bytes(given.read()?, files)?)),
        "secret" => {
            let name: SecretName = given.read()?;
            Content::File(Body::secret(secrets::Name::of_user(&name)))
        }
        "link" => {
            let target = given.path_text()?.to_owned();
            if target.len() > 4095 {
                let invalid = Invalid::not(&target, "a link's target", "keep it to 4095 bytes");
                return given.place.error(invalid);
            }
            Content::Link(target)
        }
        _ if given.read()? => Content::Directory,
        _ => {
            let invalid = Invalid::new("it has no content", "write `directory = true`");
            return given.place.error(invalid);
        }
    })
}

/// One unit's name, or a list of them.
fn units(table: &mut Table, key: &'static str) -> BTreeSet<UnitName> {
    let names: Option<Vec<At<UnitName>>> = table.field(key).and_then(|field| {
        if field.value.is_str() {
            return field.read().map(|only| vec![only]);
        }
        field.read()
    });
    let check = |At { value, place }| place.check(check_startable(&value)).map(|()| value);
    names.into_iter().flatten().filter_map(check).collect()
}

fn check_startable(name: &UnitName) -> Result<(), Invalid> {
    if !name.is_template() {
        return Ok(());
    }
    let remedy = format!(
        "name an instance, such as {:?}",
        name.replace("@.", "@NAME.")
    );
    Err(Invalid::new(
        format!("{name} is a template, which cannot run"),
        remedy,
    ))
}
