//! Installs packages into a [`Tree`] without running their maintainer scripts, but for those that
//! the setup sends to the sandbox.
//!
//! What the scripts would do comes from three places: what they state plainly (see [`scripts`]),
//! stand-ins that recipes hold as data, and a few files generated from the finished tree.

mod accounts;
mod alternatives;
mod ca_bundle;
mod container;
mod edits;
mod merge;
mod package;
mod pam;
pub mod pattern;
mod programs;
mod sandboxed;
mod scripts;
mod units;
mod words;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kbuild_store::{Blob, Graph};
use serde::Serialize;

pub use accounts::AccountIds;
pub use container::Container;
pub use edits::{Download, Edits, Entry, Source};
pub use package::{Package, unpack, unpack_all};
pub use programs::{Programs, read_program, unpack_programs};

use crate::content::ContentReader;
use crate::tree::{Node, Tree};
use accounts::Accounts;
use sandboxed::Sandboxed;

/// What turns a set of packages into a system.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Setup {
    /// Patterns of paths that are left out when unpacking.
    pub drop: Vec<String>,
    /// In place of the scripts of the packages whose names match. Empty edits say that the script
    /// does nothing that an image needs.
    pub stand_ins: BTreeMap<String, Edits>,
    /// Packages whose own scripts run in the sandbox, in place of all that stands in for them.
    pub run_scripts: Vec<String>,
    /// Applied after the packages' scripts, in order.
    pub edits: Vec<Edits>,
    /// Run last, in the sandbox.
    pub commands: Vec<String>,
    pub account_ids: AccountIds,
}

pub struct Installed {
    pub tree: Tree,
    /// Packages with a script that does more than is known.
    pub uncovered: Vec<String>,
}

impl Setup {
    fn stand_ins_for<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Edits> {
        (self.stand_ins.iter())
            .filter(move |(pattern, _)| pattern::matches(pattern, name))
            .map(|(_, edits)| edits)
    }

    fn declared_accounts<'a>(&'a self, names: &'a [&'a str]) -> impl Iterator<Item = &'a str> {
        (names.iter().flat_map(|name| self.stand_ins_for(name)))
            .chain(&self.edits)
            .flat_map(|edits| edits.accounts.iter().map(String::as_str))
    }
}

/// Numbers the accounts of an image that has the packages `names`, keeping the numbers that
/// `setup` has. `packages` are those among them that may declare accounts.
pub fn pin_accounts(
    graph: &Graph,
    names: &[&str],
    packages: &[Package],
    setup: &Setup,
) -> Result<AccountIds> {
    let (tree, _) = merge::merge(packages)?;
    let reader = ContentReader::new(graph.store());
    let declared = setup.declared_accounts(names);
    Ok(Accounts::gather(&tree, &reader, declared, &setup.account_ids)?.into_ids())
}

/// The sandbox needs the `debs` that `packages` came from, by name.
pub fn install(
    graph: &Graph,
    packages: &[Package],
    debs: &[(&str, Blob)],
    setup: &Setup,
) -> Result<Installed> {
    let reader = ContentReader::new(graph.store());
    let (mut tree, named) = merge::merge(packages)?;
    let names: Vec<&str> = packages
        .iter()
        .map(|package| package.name.as_str())
        .collect();
    let declared = setup.declared_accounts(&names);
    let mut accounts = Accounts::gather(&tree, &reader, declared, &setup.account_ids)?;
    for (path, (user, group)) in named {
        if let Some(node) = tree.get_mut(&path) {
            node.uid = accounts.uid(user).unwrap_or(node.uid);
            node.gid = accounts.gid(group).unwrap_or(node.gid);
        }
    }
    accounts.write(&mut tree)?;

    let alternatives = packages
        .iter()
        .flat_map(|package| &package.scripts.alternatives);
    alternatives::choose(&mut tree, alternatives)?;
    pam::configure(&mut tree, &reader)?;
    list_shells(&mut tree, &reader)?;
    record_packages(&mut tree, packages)?;

    let mut uncovered = Vec::new();
    let is_scriptless = |package: &&Package| !setup.run_scripts.contains(&package.name);
    for package in packages.iter().filter(is_scriptless) {
        let mut stand_ins = setup.stand_ins_for(&package.name).peekable();
        if !package.scripts.is_understood && stand_ins.peek().is_none() {
            uncovered.push(package.name.clone());
        }
        (package.scripts.apply(&mut tree, &reader))
            .and_then(|()| stand_ins.try_for_each(|edits| edits.apply(&mut tree, graph, &accounts)))
            .with_context(|| format!("cannot set up the package {}", package.name))?;
    }
    let sandboxed = Sandboxed {
        graph,
        packages,
        debs,
    };
    if !setup.run_scripts.is_empty() {
        sandboxed.run_scripts(&mut tree, &setup.run_scripts)?;
        accounts.adopt(&mut tree, &reader)?;
    }
    for edits in &setup.edits {
        edits.apply(&mut tree, graph, &accounts)?;
    }
    ca_bundle::build(&mut tree, &reader)?;
    if !setup.commands.is_empty() {
        sandboxed.run_commands(&mut tree, &setup.commands)?;
    }
    Ok(Installed { tree, uncovered })
}

fn read_text(tree: &Tree, reader: &ContentReader, path: &str) -> Result<String> {
    reader.text(path, tree.content(path)?)
}

/// `/etc/shells`, which names each shell both as its package does and by its real directory.
fn list_shells(tree: &mut Tree, reader: &ContentReader) -> Result<()> {
    const TEMPLATE: &str = "/usr/share/debianutils/shells";
    if tree.get(TEMPLATE).is_none() {
        return Ok(());
    }
    let fragments = tree
        .children("/usr/share/debianutils/shells.d")
        .map(|(path, _)| path);
    let (mut lines, mut seen) = (Vec::new(), BTreeSet::new());
    for path in [TEMPLATE].into_iter().chain(fragments) {
        for line in read_text(tree, reader, path)?.lines() {
            let real = line
                .starts_with('/')
                .then(|| tree.locate(line))
                .transpose()?;
            for name in [line.to_owned()].into_iter().chain(real) {
                if seen.insert(name.clone()) {
                    lines.push(name);
                }
            }
        }
    }
    tree.insert("/etc/shells", Node::file(lines.join("\n") + "\n", 0o644))?;
    Ok(())
}

/// dpkg's status file, from which `dpkg -l` and vulnerability scanners learn what is installed.
fn record_packages(tree: &mut Tree, packages: &[Package]) -> Result<()> {
    let mut status = String::new();
    for package in packages.iter().filter(|p| !p.control.is_empty()) {
        status += &format!("Package: {}\nStatus: install ok installed\n", package.name);
        for line in package.control.trim_end().lines() {
            if !line.to_ascii_lowercase().starts_with("package:") {
                status.extend([line, "\n"]);
            }
        }
        status.push('\n');
    }
    tree.insert("/var/lib/dpkg/status", Node::file(status, 0o644))?;
    Ok(())
}

#[cfg(test)]
mod tests;
