//! Images for Cluster API, and how config reaches their machines.

mod config;
mod join;
mod provider;
mod recipe;

use std::path::Path;

use kbuild::cluster::{Cluster, Invalid};

use crate::support::{Project, Ran, run};

const SPEC: &str = r#"
cluster = { name = "demo", kubernetes = "1.34", endpoint = "https://192.0.2.5:6443" }
sources.kubernetes = ["conda-forge", "release"]
kubernetes = { pod_network = false, kube_proxy = false, dns = false }
machines.controller = "capi"
"#;

fn parse(spec: &str) -> Cluster {
    let no_files = |_: &Path| Err(Invalid::new("there is no such file", ""));
    let checked = kbuild::spec::parse("spec", spec.as_bytes(), &no_files);
    (checked.value).unwrap_or_else(|| panic!("{:?}", checked.diagnostics))
}

/// Runs `script` beside `root`, a throw-away overlay of the disk's root.
fn with_root(project: &Project, disk: &Path, script: &str) -> Ran {
    let open = r#"
        start=$(sfdisk --json "$DISK" | jq '.partitiontable.partitions[1].start * 512')
        mkdir -p lower scratch root && mount -t tmpfs tmpfs scratch && mkdir scratch/{upper,work}
        # A trial may have this disk on a loop device, and mount refuses two that overlap.
        cp --sparse=always "$DISK" disk.raw
        mount -t erofs -o "loop,ro,offset=$start" disk.raw lower
        mount -t overlay -o lowerdir=lower,upperdir=scratch/upper,workdir=scratch/work overlay root
        touch root/dev/null && mount --bind /dev/null root/dev/null
    "#;
    let mut command = project.command("unshare");
    command.args(["--mount", "bash", "-euo", "pipefail", "-c"]);
    run(command.arg(format!("{open}{script}")).env("DISK", disk))
}
