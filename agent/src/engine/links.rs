//! Enabling and masking units, as links that are owned and undone like any other entry.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::state::{Ledger, StateDirectory};
use crate::config::{Entry, Kind, Layer, NodePath, UnitName, UnitState};

pub const UNIT_DIRECTORY: &str = "/etc/systemd/system";
const SEARCHED: [&str; 4] = [
    UNIT_DIRECTORY,
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

/// Adds the links to `layer`, and says which unit each is for.
pub fn add(
    layer: &mut Layer,
    directory: &StateDirectory,
    ledger: &Ledger,
) -> Result<BTreeMap<NodePath, UnitName>> {
    let mut added = BTreeMap::new();
    for (unit, state) in layer.units.clone() {
        let links = match state {
            UnitState::Present => continue,
            UnitState::Masked => vec![(unit.to_string(), "/dev/null".into())],
            UnitState::Enabled => enabling(&unit, &|path| text(path, layer, directory, ledger)),
        };
        for (name, target) in links {
            let path: NodePath = format!("{UNIT_DIRECTORY}/{name}").parse()?;
            if state == UnitState::Masked || !layer.entries.contains_key(&path) {
                let link = Entry::from(Kind::Symlink { target });
                layer.entries.insert(path.clone(), link);
                added.insert(path, unit.clone());
            }
        }
    }
    Ok(added)
}

/// What will be at `path` once the layer is applied.
fn text(path: &str, layer: &Layer, directory: &StateDirectory, ledger: &Ledger) -> Option<String> {
    let owned = || (ledger.owned.values()).find(|owned| owned.name.as_str() == path);
    let root = directory.root;
    let bytes = match layer.entries.get(path).map(|entry| &entry.kind) {
        Some(Kind::File { content, .. }) => content.to_vec(),
        Some(Kind::Symlink { target }) => {
            let target = std::path::Path::new(path).with_file_name(target);
            let target = target.to_str()?;
            match layer.entries.get(target).and_then(Entry::content) {
                Some((content, _)) => content.to_vec(),
                None => root.read_through_links(target).ok()??,
            }
        }
        Some(Kind::Directory(_)) => return None,
        None => match owned() {
            Some(leaving) => {
                let original = leaving.original.as_ref()?.digest()?;
                root.read(&directory.object(&original)).ok()??
            }
            None => root.read_through_links(path).ok()??,
        },
    };
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Each link's name below [`UNIT_DIRECTORY`], and its target. A unit that a generator makes has
/// no file, and needs none.
fn enabling(unit: &UnitName, read: &dyn Fn(&str) -> Option<String>) -> Vec<(String, String)> {
    let mut links = Vec::new();
    let mut seen = BTreeSet::from([unit.clone()]);
    let mut waiting = vec![unit.clone()];
    while let Some(name) = waiting.pop() {
        let files = [Some(name.clone()), name.template()].into_iter().flatten();
        let mut paths = files.flat_map(|file| SEARCHED.map(|place| format!("{place}/{file}")));
        let Some((text, file)) = paths.find_map(|path| Some((read(&path)?, path))) else {
            continue;
        };
        let mut settings = install_settings(&text);
        if settings.is_empty() && name == *unit {
            settings.extend("multi-user.target".parse().map(|all| ("WantedBy", all)));
        }
        for (key, other) in settings {
            let link = match key {
                "WantedBy" => format!("{other}.wants/{name}"),
                "RequiredBy" => format!("{other}.requires/{name}"),
                "UpheldBy" => format!("{other}.upholds/{name}"),
                "Alias" if other != name => other.to_string(),
                "Also" if seen.insert(other.clone()) => {
                    waiting.push(other);
                    continue;
                }
                _ => continue,
            };
            links.push((link, file.clone()));
        }
    }
    links
}

fn install_settings(text: &str) -> Vec<(&str, UnitName)> {
    let mut settings = Vec::new();
    let mut section = "";
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if line.starts_with('[') {
            section = line;
        } else if let ("[Install]", Some((key, value))) = (section, line.split_once('='))
            && !line.starts_with(['#', ';'])
        {
            let units = value.split_whitespace().filter_map(|u| u.parse().ok());
            settings.extend(units.map(|unit| (key.trim(), unit)));
        }
    }
    settings
}
