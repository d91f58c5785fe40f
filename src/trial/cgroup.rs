//! A namespace node's cgroups: one in each of this machine's hierarchies, new at each boot.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kbuild_store::Digest;

use super::{load, process, save};

const TOP: &str = "/sys/fs/cgroup";
const RECORD: &str = "cgroups.json";

/// Any device may be made, as containers' images hold some, but only harmless ones opened.
const DEVICES: [&str; 11] = [
    "b *:* m",
    "c *:* m",
    "c 1:3 rwm",
    "c 1:5 rwm",
    "c 1:7 rwm",
    "c 1:8 rwm",
    "c 1:9 rwm",
    "c 5:0 rwm",
    "c 5:2 rwm",
    "c 10:200 rwm",
    "c 136:* rwm",
];

/// Makes the cgroups of the node kept in `dir`.
pub fn create(dir: &Path) -> Result<Vec<PathBuf>> {
    let id = Digest::of(dir.as_os_str().as_encoded_bytes()).short();
    let groups = Vec::from_iter(parents()?.iter().map(|up| up.join(format!("kbuild-{id}"))));
    save(&dir.join(RECORD), &groups)?;
    for group in &groups {
        fs_err::create_dir(group)?;
        if group.join("cpuset.mem_exclusive").exists() {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs_err::write(group.join(file), fs_err::read(group.with_file_name(file))?)?;
            }
        }
        if group.join("devices.deny").exists() {
            fs_err::write(group.join("devices.deny"), "a")?;
            for rule in DEVICES {
                fs_err::write(group.join("devices.allow"), rule)?;
            }
        }
    }
    Ok(groups)
}

/// Version 1 lets a node stay below its caller's cgroups, and so within their limits. Version 2
/// hands no controller down from a cgroup that holds a process, so there it goes at the top.
fn parents() -> Result<Vec<PathBuf>> {
    let top = Path::new(TOP);
    if top.join("cgroup.controllers").exists() {
        for controller in ["+cpu", "+cpuset", "+memory", "+pids"] {
            // Only a kubelet needs these, and it names any that it lacks.
            let _ = fs::write(top.join("cgroup.subtree_control"), controller);
        }
        return Ok(vec![top.to_owned()]);
    }
    let own = fs_err::read_to_string("/proc/self/cgroup")?;
    let parents = own.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let mount = top.join(match controllers {
            "" => "unified",
            _ => controllers.trim_start_matches("name="),
        });
        // A container may have only its own part of a hierarchy mounted.
        [mount.join(path), mount].into_iter().find(|up| up.is_dir())
    });
    Ok(parents.collect())
}

/// Removes them, which succeeds once the node's last process is gone.
pub fn remove(dir: &Path) -> Result<()> {
    let mut groups: Vec<PathBuf> = load(&dir.join(RECORD))?.unwrap_or_default();
    groups.sort_by_key(|group| !group.join("freezer.state").exists());
    for group in groups {
        let what = format!("the processes in {} to end", group.display());
        process::wait_for(&what, || match remove_below(&group) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(!group.exists()),
            removed => (removed.map(|()| true))
                .with_context(|| format!("cannot remove {}", group.display())),
        })?;
    }
    Ok(())
}

fn remove_below(group: &Path) -> std::io::Result<()> {
    // A frozen process does not die, and it keeps all of its namespace waiting.
    let freezer = group.join("freezer.state");
    if freezer.exists() {
        fs::write(freezer, "THAWED")?;
    }
    let mut removed = Ok(());
    for entry in fs::read_dir(group)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            removed = removed.and(remove_below(&entry.path()));
        }
    }
    removed.and_then(|()| fs::remove_dir(group))
}
