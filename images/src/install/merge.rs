//! Lays packages' files into one tree, by dpkg's rules for files that two packages ship.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use super::package::{Member, MemberKind, Package};
use crate::content::Content;
use crate::tree::{Kind, Node, Tree};

/// The user and group that packages name for a path. Accounts are known only once the tree is.
type NamedOwners<'a> = HashMap<String, &'a (String, String)>;

pub fn merge(packages: &[Package]) -> Result<(Tree, NamedOwners<'_>)> {
    let diversions: HashMap<&str, (&str, &str)> = (packages.iter())
        .flat_map(|package| {
            (package.scripts.diversions.iter())
                .map(|(from, to)| (from.as_str(), (to.as_str(), package.name.as_str())))
        })
        .collect();
    let mut tree = Tree::default();
    let mut owners: HashMap<String, &Package> = HashMap::new();
    let mut named = NamedOwners::new();
    // base-files brings the links /bin, /lib and /sbin, through which others may ship files.
    let (first, others): (Vec<_>, Vec<_>) = packages.iter().partition(|p| p.name == "base-files");
    for package in first.into_iter().chain(others) {
        for member in &package.members {
            let path = match diversions.get(member.path.as_str()) {
                Some(&(to, diverter)) if diverter != package.name => to,
                _ => &member.path,
            };
            let placed = place(&mut tree, &mut owners, package, path, node(package, member))
                .with_context(|| format!("cannot install the package {}", package.name))?;
            match (placed, &member.owner_names) {
                (Some(real), Some(names)) => named.insert(real, names),
                (Some(real), None) => named.remove(&real),
                (None, _) => None,
            };
        }
    }
    Ok((tree, named))
}

/// Where the node went, unless what was there stays.
fn place<'a>(
    tree: &mut Tree,
    owners: &mut HashMap<String, &'a Package>,
    package: &'a Package,
    path: &str,
    node: Node,
) -> Result<Option<String>> {
    let real = tree.locate(path)?;
    let is_shared_directory = match &node.kind {
        Kind::Directory => tree.follow(&real).is_some_and(Node::is_directory),
        // dpkg never replaces a directory with a link.
        Kind::Symlink(_) => tree.get(&real).is_some_and(Node::is_directory),
        Kind::File(_) => false,
    };
    if is_shared_directory {
        return Ok(None);
    }
    if let Some(owner) = owners.get(&real).filter(|owner| owner.name != package.name) {
        if owner.replaces(&package.name) {
            return Ok(None);
        }
        if !package.replaces(&owner.name) {
            bail!(
                "{real} is also in {}, and neither replaces the other; remove one of them from the spec",
                owner.name
            );
        }
    }
    let real = tree.insert(&real, node)?;
    owners.insert(real.clone(), package);
    Ok(Some(real))
}

fn node(package: &Package, member: &Member) -> Node {
    Node {
        kind: match &member.kind {
            MemberKind::Directory => Kind::Directory,
            MemberKind::File(file) => {
                Kind::File(Content::Packed(package.pack.clone(), file.clone()))
            }
            MemberKind::Symlink(target) => Kind::Symlink(target.clone()),
        },
        mode: member.mode,
        uid: member.owner.0,
        gid: member.owner.1,
        xattrs: member.xattrs.clone(),
    }
}
