//! What `systemctl enable`, `disable` and `mask` do to a tree.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{pattern, read_text};
use crate::content::ContentReader;
use crate::tree::{Kind, Node, Tree, split};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Manager {
    System,
    User,
}

impl Manager {
    fn directory(self, prefix: &str) -> String {
        match self {
            Self::System => format!("{prefix}/systemd/system"),
            Self::User => format!("{prefix}/systemd/user"),
        }
    }
}

pub fn exists(tree: &Tree, manager: Manager, unit: &str) -> bool {
    find(tree, manager, unit).is_some()
}

/// Whether presets let a package enable the unit: the first line that matches decides.
pub fn preset(tree: &Tree, reader: &ContentReader, manager: Manager, unit: &str) -> Result<bool> {
    for (path, _) in tree.children(&(manager.directory("/usr/lib") + "-preset")) {
        for line in read_text(tree, reader, path)?.lines() {
            let mut words = line.split_whitespace();
            if let (Some(verb @ ("enable" | "disable" | "ignore")), Some(units)) =
                (words.next(), words.next())
                && pattern::matches(units, unit)
            {
                return Ok(verb == "enable");
            }
        }
    }
    Ok(true)
}

pub fn enable(tree: &mut Tree, reader: &ContentReader, manager: Manager, unit: &str) -> Result<()> {
    let etc = manager.directory("/etc");
    let mut seen = BTreeSet::from([unit.to_owned()]);
    let mut waiting = vec![unit.to_owned()];
    while let Some(mut name) = waiting.pop() {
        let Some(file) = find(tree, manager, &name) else {
            ensure!(
                name != unit,
                "cannot enable {unit}: the image has no such unit"
            );
            continue;
        };
        let text = read_text(tree, reader, &file)?;
        let settings = install_section(&text);
        if let Some((_, instance)) = settings.iter().find(|(key, _)| *key == "DefaultInstance") {
            name = name.replacen("@.", &format!("@{instance}."), 1);
        }
        for (key, value) in settings {
            let link = match key {
                "WantedBy" => format!("{etc}/{value}.wants/{name}"),
                "RequiredBy" => format!("{etc}/{value}.requires/{name}"),
                "UpheldBy" => format!("{etc}/{value}.upholds/{name}"),
                "Alias" => format!("{etc}/{value}"),
                "Also" if seen.insert(value.to_owned()) => {
                    waiting.push(value.to_owned());
                    continue;
                }
                _ => continue,
            };
            if tree.get(&link).is_none() {
                tree.insert(&link, Node::symlink(&file))?;
            }
        }
    }
    Ok(())
}

/// Removes every link under `/etc` that leads to the system unit.
pub fn disable(tree: &mut Tree, unit: &str) {
    let links: Vec<String> = tree
        .below(&Manager::System.directory("/etc"))
        .filter(|(_, node)| matches!(&node.kind, Kind::Symlink(target) if split(target).1 == unit))
        .map(|(path, _)| path.to_owned())
        .collect();
    for link in links {
        tree.remove(&link);
    }
}

pub fn mask(tree: &mut Tree, unit: &str) -> Result<()> {
    disable(tree, unit);
    let path = format!("{}/{unit}", Manager::System.directory("/etc"));
    tree.insert(&path, Node::symlink("/dev/null")).map(drop)
}

/// The unit's file, or else its template's.
fn find(tree: &Tree, manager: Manager, unit: &str) -> Option<String> {
    let template = (unit.split_once('@').zip(unit.rsplit_once('.')))
        .map(|((stem, _), (_, kind))| format!("{stem}@.{kind}"));
    [unit]
        .into_iter()
        .chain(template.as_deref())
        .find_map(|name| {
            ["/etc", "/usr/lib"].into_iter().find_map(|prefix| {
                let path = format!("{}/{name}", manager.directory(prefix));
                tree.content(&path).ok().and(tree.resolve(&path).ok())
            })
        })
}

/// The `[Install]` section, with one pair for each word of each value.
fn install_section(text: &str) -> Vec<(&str, &str)> {
    (text.lines().map(str::trim))
        .skip_while(|line| *line != "[Install]")
        .skip(1)
        .take_while(|line| !line.starts_with('['))
        .filter_map(|line| line.split_once('='))
        .flat_map(|(key, value)| value.split_whitespace().map(|word| (key.trim(), word)))
        .collect()
}
