//! A node as a container, the way that Cluster API's Docker provider runs one: privileged, with
//! systemd as its first process. One layer is the image's root. A second fits that to a container.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use anyhow::Result;
use kbuild_formats::oci::{self, Entry, Kind, Layer};
use kbuild_images::Arch;
use kbuild_images::erofs::read::{self, Holds};
use kbuild_images::image::Image;
use kbuild_images::tree::split;
use kbuild_store::Store;
use serde::Serialize;
use serde_json::{Value, json};

const REPOSITORY: &str = "localhost/kbuild";
const ENTRYPOINT: &str = "/usr/local/bin/entrypoint";
const KUBELET_CGROUP: &str = "/usr/local/bin/kubelet-cgroup";
const UNITS: &str = "/etc/systemd/system";

/// What the provider runs inside a node.
const NEEDED: [&str; 4] = ["containerd", "crictl", "kubeadm", "kubelet"];

/// The container engine sets up the network; the kernel, clock, devices and terminals are the host's.
const MASKED: [&str; 13] = [
    "chrony.service",
    "fstrim.timer",
    "getty.target",
    "systemd-binfmt.service",
    "systemd-networkd-wait-online.service",
    "systemd-networkd.service",
    "systemd-networkd.socket",
    "systemd-pstore.service",
    "systemd-repart.service",
    "systemd-resolved.service",
    "systemd-timesyncd.service",
    "systemd-udev-trigger.service",
    "systemd-udevd.service",
];

const NETWORK_SYSCTLS_ONLY: &str = "\
# All other settings would change the host.
[Service]
ExecStart=
ExecStart=/usr/lib/systemd/systemd-sysctl --prefix=/net
";

const NO_MODULES: &str = "\
# Modules are the host's. A config may restart this unit, so it is not masked.
[Service]
ExecStart=
ExecStart=true
";

#[derive(Serialize)]
enum Addition {
    Directory,
    File(&'static str, u16),
    Link(&'static str),
}

/// All that the container image has beside the root.
pub fn inputs() -> Value {
    json!([REPOSITORY, NEEDED, additions(), config()])
}

/// Gives the programs that the provider needs and the image lacks.
pub fn write(store: &Store, image: &Image, arch: Arch, file: &File) -> Result<BTreeSet<String>> {
    let root = image.root.open(store)?;
    let (mut lacks, mut directories) = (BTreeSet::from(NEEDED.map(String::from)), BTreeSet::new());
    read::walk(&root, |entry| {
        let (directory, name) = split(&entry.path);
        if matches!(entry.holds, Holds::Directory) {
            directories.insert(entry.path);
        } else if directory.ends_with("bin") {
            lacks.remove(name);
        }
        Ok(())
    })?;
    let lower = |layer: &mut Layer| read::walk(&root, |entry| copy(entry, layer));
    let upper = |layer: &mut Layer| {
        let mut new = additions().into_iter();
        new.try_for_each(|(path, addition)| match addition {
            Addition::Directory if directories.contains(&path) => Ok(()),
            _ => add(&path, &addition, layer),
        })
    };
    let container = oci::Image {
        repository: REPOSITORY,
        tag: &image.id.to_string(),
        arch: arch.name(),
        config: config(),
        layers: &[&lower, &upper],
    };
    oci::write(&container, file)?;
    Ok(lacks)
}

fn config() -> Value {
    json!({
        "Entrypoint": [ENTRYPOINT, "/sbin/init"],
        "Env": [
            "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "container=docker",
        ],
        // systemd takes SIGTERM as a call to start itself again.
        "StopSignal": "SIGRTMIN+3",
        // containerd's overlays cannot lie on the container's own.
        "Volumes": { "/var": {} },
    })
}

/// With every directory that leads to them.
fn additions() -> BTreeMap<String, Addition> {
    let masks = MASKED.map(|unit| (format!("{UNITS}/{unit}"), Addition::Link("/dev/null")));
    let mut all = BTreeMap::from(masks);
    all.extend([
        (
            ENTRYPOINT.to_owned(),
            Addition::File(include_str!("entrypoint"), 0o755),
        ),
        // The provider carries out the user data itself.
        (
            "/etc/cloud/cloud-init.disabled".to_owned(),
            Addition::File("", 0o644),
        ),
        (
            format!("{UNITS}/systemd-sysctl.service.d/container.conf"),
            Addition::File(NETWORK_SYSCTLS_ONLY, 0o644),
        ),
        (
            format!("{UNITS}/systemd-modules-load.service.d/container.conf"),
            Addition::File(NO_MODULES, 0o644),
        ),
        (
            KUBELET_CGROUP.to_owned(),
            Addition::File(include_str!("kubelet-cgroup"), 0o755),
        ),
        (
            format!("{UNITS}/kubelet.service.d/container.conf"),
            Addition::File(include_str!("kubelet.conf"), 0o644),
        ),
        // It waits for containerd before that.
        (
            format!("{UNITS}/multi-user.target.wants/containerd.service"),
            Addition::Link("/usr/lib/systemd/system/containerd.service"),
        ),
        ("/kind".to_owned(), Addition::Directory),
    ]);
    for path in Vec::from_iter(all.keys().cloned()) {
        let parents = path.match_indices('/').skip(1);
        all.extend(parents.map(|(end, _)| (path[..end].to_owned(), Addition::Directory)));
    }
    all
}

fn copy(mut entry: read::Entry, layer: &mut Layer) -> Result<()> {
    layer.add(Entry {
        path: &entry.path,
        kind: match &mut entry.holds {
            Holds::Directory => Kind::Directory,
            Holds::File(data) => Kind::File(data.size, data),
            Holds::Link(target) => Kind::Symlink(target),
        },
        mode: entry.mode,
        owner: entry.owner,
        xattrs: &entry.xattrs,
    })
}

fn add(path: &str, addition: &Addition, layer: &mut Layer) -> Result<()> {
    let mut bytes;
    let (kind, mode) = match *addition {
        Addition::Directory => (Kind::Directory, 0o755),
        Addition::Link(target) => (Kind::Symlink(target), 0o777),
        Addition::File(text, mode) => {
            bytes = text.as_bytes();
            (Kind::File(text.len() as u64, &mut bytes), mode)
        }
    };
    layer.add(Entry {
        path,
        kind,
        mode,
        owner: (0, 0),
        xattrs: &BTreeMap::new(),
    })
}
