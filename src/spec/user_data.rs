//! A pool's `user_data`: parts of the user's own, and whether the whole fits its platform.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::Files;
use super::reader::{Field, Table};
use crate::artifact::{self, AgentSource, Oversize};
use crate::cluster::{
    Cluster, Controller, Format, IgnitionVersion, Invalid, OwnUserData, Pool, UserPart,
    holds_private_key,
};
use crate::document;

const MOST_PARTS: usize = 100;
const MOST_BYTES: usize = 1 << 20;
const CLOUD_CONFIG: &str = "text/cloud-config";

/// How cloud-init knows a part by its start. A longer start comes before one that it starts with.
const MEDIA_TYPES: [(&str, &str); 9] = [
    ("#!", "text/x-shellscript"),
    ("#cloud-config-archive", "text/cloud-config-archive"),
    ("#cloud-config-jsonp", "text/cloud-config-jsonp"),
    ("#cloud-config", CLOUD_CONFIG),
    ("#cloud-boothook", "text/cloud-boothook"),
    ("#include-once", "text/x-include-once-url"),
    ("#include", "text/x-include-url"),
    ("#part-handler", "text/part-handler"),
    ("## template: jinja", "text/jinja2"),
];

pub fn read(table: &mut Table, files: &dyn Files, version: IgnitionVersion) -> OwnUserData {
    let mut parts = |key, format| {
        let items: Vec<Field> = table.or_default(key);
        if let Some(Field { place, .. }) = items.get(MOST_PARTS) {
            place.refuse(format!("there are over {MOST_PARTS} parts"), "join some");
            return Vec::new();
        }
        let mut parts: Vec<UserPart> = Vec::new();
        for (item, number) in items.iter().zip(1..) {
            let (Some((name, bytes)), place) = (content(item, number, files), &item.place) else {
                continue;
            };
            let Some(Some(new)) = place.check(part(name, &bytes, format, version)) else {
                continue;
            };
            if let (Format::Ignition, Err(doubt)) = (format, check_modes(&new.text)) {
                place.warn(format!("{:?} {}", new.path, doubt.cause), doubt.remedy);
            }
            match parts.iter().find(|old| old.text == new.text) {
                Some(old) => {
                    let cause = format!("{:?} says the same as {:?}", new.path, old.path);
                    place.refuse(cause, "list it once");
                }
                None => parts.push(new),
            }
        }
        parts
    };
    let cloud_init = parts("cloud_init", Format::CloudInit);
    let ignition = parts("ignition", Format::Ignition);
    OwnUserData {
        cloud_init,
        ignition,
        limit: table.field("limit").and_then(limit),
    }
}

fn limit(field: Field) -> Option<usize> {
    let bytes = usize::try_from(field.read::<i128>()?).ok();
    bytes.filter(|bytes| *bytes > 0).or_else(|| {
        let form = "give a number of bytes, as in 16384";
        (field.place).error(Invalid::not(field.as_written(), "a limit", form))
    })
}

/// A part's name and bytes, from its file or its `text`.
fn content(item: &Field, number: usize, files: &dyn Files) -> Option<(String, Arc<[u8]>)> {
    if item.value.is_table() {
        let text: &str = item.table(|table| table.required("text", "\"#!/bin/sh\""))??;
        return Some((format!("part {number}"), text.as_bytes().into()));
    }
    let path: PathBuf = item.read()?;
    let bytes = item.place.check(files.read(&path))?;
    Some((path.to_string_lossy().into_owned(), bytes))
}

/// Nothing for one that says nothing.
fn part(
    path: String,
    bytes: &[u8],
    format: Format,
    version: IgnitionVersion,
) -> Result<Option<UserPart>, Invalid> {
    let read = || {
        if bytes.len() > MOST_BYTES {
            return Err(Invalid::new("is over 1 MiB", "put it in the pool's config"));
        }
        let text = str::from_utf8(bytes).ok().filter(|it| !it.contains('\0'));
        let text = text.ok_or_else(|| Invalid::new("is not UTF-8 text", "save it as that"))?;
        let text = text.trim_start_matches('\u{feff}').trim_start();
        if holds_private_key(text) {
            let remedy = "give that to the pool's config with `kbuild secret set`";
            return Err(Invalid::new("holds a private key", remedy));
        }
        match format {
            _ if text.is_empty() => Ok(None),
            // With CR alone for line ends, all of a cloud-config would pass for a comment.
            Format::CloudInit if !text.contains('\n') => cloud_init(text.replace('\r', "\n")),
            Format::CloudInit => cloud_init(text.replace("\r\n", "\n")),
            Format::Ignition => ignition(text, version).map(Some),
        }
    };
    let found = read().map_err(|it| Invalid::new(format!("{path:?} {}", it.cause), it.remedy))?;
    Ok(found.map(|(media_type, text)| UserPart {
        path,
        media_type,
        text,
    }))
}

fn cloud_init(text: String) -> Result<Option<(&'static str, String)>, Invalid> {
    /// The lists that kbuild's own join. cloud-init would drop those for anything but a list.
    #[derive(Deserialize)]
    struct Lists {
        #[serde(default = "no_items")]
        users: Option<Vec<IgnoredAny>>,
        #[serde(default = "no_items")]
        write_files: Option<Vec<Written>>,
    }
    #[derive(Deserialize)]
    struct Written {
        path: String,
    }
    fn no_items<T>() -> Option<Vec<T>> {
        Some(Vec::new())
    }

    // Linters put YAML's marker first, where cloud-init would pass over the whole part.
    let text = match text.strip_prefix("---").map(str::trim_start) {
        Some(rest) if rest.starts_with("#cloud-config") => rest.to_owned(),
        _ => text,
    };
    let lower = text.to_ascii_lowercase();
    let Some(&(_, media_type)) = MEDIA_TYPES.iter().find(|it| lower.starts_with(it.0)) else {
        let usual = "start it with a line such as `#cloud-config` or `#!/bin/sh`";
        let remedy = document::remedy(text.lines().next().unwrap_or_default(), "").unwrap_or(usual);
        return Err(Invalid::new("is of no kind that cloud-init knows", remedy));
    };
    if media_type != CLOUD_CONFIG {
        return Ok(Some((media_type, text)));
    }
    let is_blank = |line: &str| ["", "---", "..."].contains(&line) || line.starts_with('#');
    if text.lines().map(str::trim).all(is_blank) {
        return Ok(None);
    }
    let remedy = "write one YAML mapping, in which `users` and `write_files` are lists";
    let options = serde_saphyr::options! { ignore_binary_tag_for_string: true };
    let lists: Lists = serde_saphyr::from_str_with_options(&text, options).map_err(|error| {
        // The lines after the first quote the file.
        let error = error.to_string();
        let error = error.lines().next().unwrap_or_default();
        let error = error.trim_start_matches("error: ");
        let remedy = document::remedy(&text, error).unwrap_or(remedy);
        Invalid::new(format!("is no usable cloud-config: {error}"), remedy)
    })?;
    let (Some(_), Some(written)) = (lists.users, lists.write_files) else {
        let cause = "has `users` or `write_files` with no value";
        return Err(Invalid::new(cause, "remove that key, or give it a list"));
    };
    check_paths(written.iter().map(|file| file.path.as_str()))?;
    Ok(Some((media_type, text)))
}

fn ignition(text: &str, newest: IgnitionVersion) -> Result<(&'static str, String), Invalid> {
    let unusable = |why: String| {
        let usual = "give a version 3 config in JSON, as `butane` prints it";
        let remedy = document::remedy(text, &why).unwrap_or(usual);
        Invalid::new(format!("is no usable Ignition config: {why}"), remedy)
    };
    let document: Value = serde_json::from_str(text).map_err(|it| unusable(it.to_string()))?;
    let (_, unknown) =
        ignition_config::Config::parse_str(text).map_err(|it| unusable(it.to_string()))?;
    if let Some(first) = unknown.first() {
        return Err(unusable(first.to_string()));
    }
    let version = document["ignition"]["version"].as_str().unwrap_or_default();
    let series = version.strip_suffix(".0").unwrap_or(version);
    let known = series.parse::<IgnitionVersion>().ok();
    if known.is_none_or(|version| version > newest) {
        return Err(Invalid::new(
            format!("has version {version}, and the machines' Ignition may know only {newest}.0"),
            "lower it, or raise `version` under `[ignition]`",
        ));
    }
    let lists = ["files", "links"].map(|kind| document["storage"][kind].as_array());
    let entries = lists.into_iter().flatten().flatten();
    check_paths(entries.filter_map(|entry| entry["path"].as_str()))?;
    Ok(("application/json", document.to_string()))
}

/// Before 3.6, Ignition drops setuid, setgid and the sticky bit. A decimal 644 has the last.
fn check_modes(ignition: &str) -> Result<(), Invalid> {
    let document: Value = serde_json::from_str(ignition).unwrap_or_default();
    let version = document["ignition"]["version"].as_str().unwrap_or_default();
    let version = version.strip_suffix(".0").unwrap_or(version).parse().ok();
    if version >= Some(IgnitionVersion::V3_6) {
        return Ok(());
    }
    let storage = &document["storage"];
    let lists = ["files", "directories"].map(|kind| storage[kind].as_array());
    for entry in lists.into_iter().flatten().flatten() {
        if let Some(mode) = entry["mode"].as_u64().filter(|mode| *mode > 0o777) {
            return Err(Invalid::new(
                format!(
                    "gives {} the mode {mode}, in octal {mode:o}, which Ignition cuts before version 3.6",
                    entry["path"]
                ),
                "write 420 for 0644 and 493 for 0755, and set special bits in the pool's `files`",
            ));
        }
    }
    Ok(())
}

fn check_paths<'a>(mut paths: impl Iterator<Item = &'a str>) -> Result<(), Invalid> {
    let is_taken = |path: &&str| {
        let path = Path::new("/").join(path);
        let ours = ["/etc/kbuild", "/etc/sudoers.d/kbuild", "/opt/kbuild"];
        ours.iter().any(|ours| path.starts_with(ours))
    };
    paths.find(is_taken).map_or(Ok(()), |path| {
        let cause = format!("writes {path:?}, which is kbuild's");
        Err(Invalid::new(cause, "choose another path"))
    })
}

/// Whether its machines boot with `cloud-init/POOL` or `ignition/POOL`.
fn takes_ours(pool: &Pool) -> bool {
    (pool.managed.as_ref())
        .is_none_or(|it| it.controller == Controller::MachineController && pool.image.is_some())
}

fn check_group(spec: &Table, cluster: &Cluster, pool: &Pool) {
    let Some(cloud) = (cluster.cloud.as_ref()).filter(|it| it.groups.contains_key(&pool.name))
    else {
        return;
    };
    let at = |key: &str| spec.nearest(&["pools", pool.name.as_str(), key].map(String::from));
    match AgentSource::of(cluster, pool) {
        Err(it) if cloud.is_whole() => at("bootstrap").refuse(it.cause, it.remedy),
        // There the machines are the user's to start, and may never get this user data.
        Err(it) => at("bootstrap").warn(it.cause, it.remedy),
        Ok(_) => {}
    }
    if artifact::launch_format(pool) == Format::Ignition && !pool.user_data.cloud_init.is_empty() {
        let cause = "this pool's machines boot with Ignition, and never see `cloud_init`";
        at("user_data").warn(cause, "put those parts in the pool's config");
    }
}

pub fn check(spec: &Table, cluster: &Cluster) {
    for pool in cluster.pools.values() {
        let place = || spec.nearest(&["pools", pool.name.as_str(), "user_data"].map(String::from));
        if !takes_ours(pool) {
            if !pool.user_data.is_empty() {
                let cause = "this pool's controller writes its user data";
                place().refuse(cause, "put this in the pool's config");
            }
            continue;
        }
        check_group(spec, cluster, pool);
        // What cannot be made at all is told when it is built.
        if let Ok(Some(Oversize {
            invalid: Invalid { cause, remedy },
            is_refused,
        })) = artifact::foresee_size(cluster, pool)
        {
            match is_refused {
                true => place().refuse(cause, remedy),
                false => place().warn(cause, remedy),
            }
        }
    }
}
