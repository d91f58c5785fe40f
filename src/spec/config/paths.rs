//! The rules on where a file may go.

use std::collections::{BTreeMap, HashMap};

use crate::cluster::{Config, Invalid, NodePath, Origin, one_of};
use crate::spec::reader::Findings;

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

const LISTS: [(&str, &str); 3] = [
    (Config::SYSCTL_PATH, "sysctls"),
    (Config::MODULES_PATH, "modules"),
    (Config::MODULE_OPTIONS_PATH, "modules"),
];

/// What files are written to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Image,
    Host,
}

/// A path that something in the spec takes.
pub struct Claim<'a> {
    pub path: &'a NodePath,
    pub origin: &'a Origin,
    pub is_directory: bool,
}

/// Within one table, in the order of the text, no path is given twice.
pub fn check_distinct<'a>(claims: impl Iterator<Item = Claim<'a>>, findings: &Findings) {
    let mut claims = Vec::from_iter(claims);
    claims.sort_by_key(|claim| claim.origin.span.start);
    let mut owners = HashMap::new();
    for Claim { path, origin, .. } in claims {
        if let Some(first) = owners.insert(path, origin) {
            let cause = format!("{path} is also written by {}", first.seen_from(origin));
            findings.refuse(origin, Invalid::new(cause, "keep one of the two"));
        }
    }
}

/// Nothing lies inside what is not a directory.
pub fn check_nesting<'a>(claims: impl Iterator<Item = Claim<'a>> + Clone, findings: &Findings) {
    let leaves = claims.clone().filter(|claim| !claim.is_directory);
    let leaves: HashMap<_, _> = leaves.map(|one| (one.path.as_str(), one.origin)).collect();
    for Claim { path, origin, .. } in claims {
        if let Some((parent, owner)) = path.parents().find_map(|dir| leaves.get_key_value(dir)) {
            let owner = owner.seen_from(origin);
            let cause =
                format!("{path} needs {parent} to be a folder, but {owner} makes it a file");
            findings.refuse(origin, Invalid::new(cause, "move or remove one of the two"));
        }
    }
}

/// `taken` has the paths that Kubernetes needs, and says of each whether it is a directory.
pub fn check_against(claim: &Claim, taken: &BTreeMap<String, bool>) -> Result<(), Invalid> {
    let path = claim.path;
    let is_file = |path: &&str| taken.get(*path) == Some(&false);
    let inside = format!("{path}/");
    let first_inside = taken.range(inside.clone()..).next().map(|(path, _)| path);
    let cause = if let Some(parent) = path.parents().find(is_file) {
        format!("{path} needs {parent} to be a folder, but Kubernetes has a file there")
    } else if claim.is_directory && is_file(&path.as_str()) {
        format!("Kubernetes needs {path} to be a file")
    } else if !claim.is_directory
        && (taken.get(path.as_str()) == Some(&true)
            || first_inside.is_some_and(|inner| inner.starts_with(&inside)))
    {
        format!("Kubernetes needs {path} to be a folder")
    } else {
        return Ok(());
    };
    Err(Invalid::new(cause, "choose another path"))
}

/// For a host that runs one of kbuild's images.
pub fn check_writable(path: &NodePath) -> Result<(), Invalid> {
    if WRITABLE.iter().any(|dir| path.is_within(dir)) {
        return Ok(());
    }
    Err(Invalid::new(
        format!("{path} is on the image's read-only root"),
        format!(
            "move it to the image's `files`, or under {}",
            one_of(&WRITABLE)
        ),
    ))
}

pub fn check_location(path: &NodePath, target: Target) -> Result<(), Invalid> {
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
    let lists = LISTS.iter().map(|(list, _)| list);
    let mut standard = WRITABLE.iter().chain(&[AGENT_STATE]).chain(lists);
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
    } else if let Some((_, key)) = LISTS.iter().find(|(list, _)| path.is_within(list)) {
        return refuse(
            &format!("is where kbuild writes `{key}`"),
            &format!("use `{key}`, or another file name"),
        );
    }
    Ok(())
}
