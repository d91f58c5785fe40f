//! What a trial needs of this machine. Each check fails with its remedy.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub use super::qemu::{check_emulator, check_tap, firmware, has_kvm};
use super::{namespace, network, process};
use crate::cluster::Arch;

/// The first whose EROFS reads zstd.
const OLDEST_KERNEL: [u32; 2] = [6, 10];

/// Those that every driver runs.
pub fn check_programs() -> Result<()> {
    process::require(&[
        ("ip", "iproute2"),
        ("mount", "mount"),
        ("nsenter", "util-linux"),
        ("setsid", "util-linux"),
        ("ssh", "openssh-client"),
        ("ssh-keygen", "openssh-client"),
        ("unshare", "util-linux"),
    ])
}

/// Makes a namespace as a trial does, which ends at once.
pub fn check_network() -> Result<()> {
    process::require(&[("unshare", "util-linux")])?;
    process::run(network::in_new_namespace().args(["sh", "-c", ":"]))
        .context("this takes root, or a system that lets users make namespaces")
}

/// It judges the kernel by its version and its lists, where `try up` just attempts the mount.
pub fn check_namespace_nodes(arch: Arch) -> Result<()> {
    namespace::check(arch)?;
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let numbers = release
        .split(['.', '-'])
        .map_while(|it| it.parse::<u32>().ok());
    ensure!(
        numbers.ge(OLDEST_KERNEL),
        "they need Linux 6.10, and this is {release}; use --driver qemu"
    );
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let loaded = read("/proc/filesystems");
    let modules = read(&format!("/lib/modules/{release}/modules.dep"));
    for name in ["erofs", "overlay"] {
        ensure!(
            loaded.split_whitespace().any(|it| it == name)
                || modules.contains(&format!("/{name}.ko")),
            "the kernel has no {name} file system; load its module, or use --driver qemu"
        );
    }
    ensure!(
        Path::new("/dev/loop-control").exists(),
        "there are no loop devices; load the module loop, or use --driver qemu"
    );
    Ok(())
}
