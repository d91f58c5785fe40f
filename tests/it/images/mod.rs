//! `kbuild images`, on real Debian packages.

mod bad_input;
mod check;
mod containers;
mod debian_oracle;
mod documents;
mod export;
mod formats;
mod packages;
mod platforms;
mod programs;
mod reproducible;
mod sandbox;
pub mod secure_boot;
mod url_files;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::Value;

use crate::support::{Project, Ran, run, shell};

const SPEC: &str = include_str!("../../../examples/demo/kbuild.toml");

/// Twenty packages that people add to nodes.
pub const COMMON_PACKAGES: &str = r#"[
  "apparmor", "auditd", "chrony", "cifs-utils", "cryptsetup", "haproxy", "ipvsadm", "keepalived",
  "logrotate", "lvm2", "mdadm", "multipath-tools", "nfs-common", "nftables", "nvme-cli", "open-iscsi",
  "prometheus-node-exporter", "rsyslog", "wireguard-tools", "xfsprogs",
]"#;

/// The example, built once for all tests. A static is never dropped, so each run first removes
/// what the last one left.
pub struct Example {
    dir: PathBuf,
    pub result: Value,
    pub warnings: String,
}

pub static EXAMPLE: LazyLock<Example> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("example");
    let _ = fs::remove_dir_all(&dir);
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("kbuild.toml"), SPEC).unwrap();
    let mut command = Project::empty().command(crate::support::KBUILD);
    command
        .current_dir(&dir)
        .env("KBUILD_STORE", dir.join("store"));
    let ran = run(command.args(["images", "--json"])).ok();
    Example {
        dir,
        result: ran.json(),
        warnings: ran.stderr,
    }
});

impl Example {
    pub fn id(&self) -> &str {
        self.result["images"][0]["id"].as_str().unwrap()
    }

    pub fn disk(&self) -> &Path {
        Path::new(self.result["images"][0]["path"].as_str().unwrap())
    }

    /// The example's spec, lock and vendored agent, with an empty store.
    pub fn checkout(&self) -> Project {
        let project = Project::new(SPEC);
        let kept = ["kbuild.lock", "kbuild.vendor"].map(|name| self.dir.join(name));
        run(project.command("cp").arg("-r").args(kept).arg(".")).ok();
        project
    }

    /// The same with the example's store, as hard links: replace an entry, never write into it.
    pub fn warm_checkout(&self) -> Project {
        let project = self.checkout();
        let (from, to) = (self.dir.join("store"), project.outside("store"));
        if run(project.command("cp").arg("-al").args([&from, &to])).code != Some(0) {
            fs::remove_dir_all(&to).unwrap();
            run(project.command("cp").arg("-a").args([&from, &to])).ok();
        }
        project
    }
}

/// What `scripts/release` made for the full suite.
pub fn arm64_agent() -> PathBuf {
    crate::support::test_dir().join("arm64/kbuild-agent-arm64")
}

fn first_image(ran: Ran) -> Value {
    ran.ok().json()["images"][0].clone()
}

/// Copies a disk's partitions to the files `esp`, `root` and `verity`.
fn split_disk(project: &Project, disk: &Path) -> Value {
    let table = run(project.command("sfdisk").arg("--json").arg(disk))
        .ok()
        .json();
    let partitions = table["partitiontable"]["partitions"].clone();
    for (name, partition) in ["esp", "root", "verity"]
        .iter()
        .zip(partitions.as_array().unwrap())
    {
        let mib = |key: &str| partition[key].as_u64().unwrap() / 2048;
        let (disk, skip, count) = (disk.display(), mib("start"), mib("size"));
        shell(
            project,
            &format!("dd if={disk} of={name} bs=1M skip={skip} count={count} conv=sparse"),
        )
        .ok();
    }
    partitions
}

#[test]
#[ignore = "needs tests/run"]
fn the_example_gives_each_pool_its_image_id() {
    let (id, image) = (EXAMPLE.id(), &EXAMPLE.result["images"][0]);
    assert!(id.len() == 64 && id.bytes().all(|digit| digit.is_ascii_hexdigit()));
    assert_eq!(
        EXAMPLE.result["pools"],
        serde_json::json!({"control": id, "workers": id})
    );
    assert_eq!(
        (&image["name"], &image["cached"]),
        (&"node".into(), &false.into())
    );
    assert_eq!(image["size"], EXAMPLE.disk().metadata().unwrap().len());
    assert!(
        !EXAMPLE.warnings.contains("warning"),
        "{}",
        EXAMPLE.warnings
    );

    let project = EXAMPLE.warm_checkout();
    let again = first_image(project.kbuild(&["images", "--json", "--offline", "--locked"]));
    assert_eq!((&again["id"], &again["cached"]), (&id.into(), &true.into()));
    let text = project.kbuild(&["images"]).ok().text();
    assert!(
        text.lines()
            .any(|line| line.contains("workers") && line.contains(id)),
        "{text}"
    );
    project
        .kbuild(&["images", "nodes"])
        .exits(2)
        .says(&["nodes", "node"]);
}

#[test]
#[ignore = "needs tests/run"]
fn the_contracts_spec_builds_every_artifact_and_a_pools_file_changes_one() {
    let project = EXAMPLE.warm_checkout();
    let ids = || {
        let built = project.kbuild(&["build", "--json"]).ok().json();
        let artifacts = built["artifacts"].as_array().unwrap().iter();
        let pairs = artifacts.map(|a| (a["name"].as_str().unwrap().to_owned(), a["id"].clone()));
        pairs.collect::<std::collections::BTreeMap<_, _>>()
    };
    let before = ids();
    assert_eq!(before["image/node"], EXAMPLE.id());
    for name in [
        "config/control",
        "cloud-init/workers",
        "ignition/workers",
        "cert/ca",
    ] {
        assert!(before.contains_key(name), "{name}");
    }
    project.edit("hello", "goodbye");
    let after = ids();
    let changed: Vec<_> = after
        .keys()
        .filter(|name| before[*name] != after[*name])
        .collect();
    assert_eq!(changed, ["config/workers"]);
}

#[test]
#[ignore = "needs tests/run"]
fn ids_alone_need_no_disk_file_and_an_old_disk_is_left_alone() {
    let project = EXAMPLE.warm_checkout();
    let old = first_image(project.kbuild(&["images", "--json"]));
    project.edit("Built by", "Made by");
    let new = first_image(project.kbuild(&["images", "--json", "--ids-only"]));
    assert_ne!(new["id"], old["id"]);
    assert!(new["path"].is_null());
    let disks = shell(&project, "realpath ../store/files/*.raw").ok().text();
    assert_eq!(disks.trim(), old["path"]);

    project.kbuild(&["images"]).ok();
    let old_disk = old["path"].as_str().unwrap();
    run(project.command("cmp").arg(old_disk).arg(EXAMPLE.disk())).ok();
}
