//! The solver against apt, on Debian's real indexes.

use std::collections::BTreeSet;
use std::process::Command;

use kbuild_images::Arch;
use kbuild_images::debian::{Candidate, Relation, Standing, parse_index, solve};

use crate::support::{run, test_dir};

/// apt counts itself as essential, though Debian does not.
const ESSENTIAL: &str = "?and(?essential,?not(?exact-name(apt)))";

/// `NAME=VERSION` of what apt would install on an empty system, unless it refuses.
pub fn choice(requested: &[&str]) -> Option<BTreeSet<String>> {
    let mut apt = Command::new("apt-get");
    apt.env("APT_CONFIG", test_dir().join("mirror/apt/apt.conf"));
    let ran = run(apt
        .args(["install", "--simulate", ESSENTIAL])
        .args(requested));
    let text = ran.text();
    let installs = text.lines().filter_map(|line| line.strip_prefix("Inst "));
    let pin = |line: &str| {
        line.replacen(" (", "=", 1)
            .split(' ')
            .next()
            .unwrap()
            .to_owned()
    };
    (ran.code == Some(0)).then(|| installs.map(pin).collect())
}

/// Compares each of `names`, and `samples` packages drawn from the whole archive.
fn compare(names: &[&str], samples: usize) {
    let suites = [
        "debian/dists/trixie",
        "debian/dists/trixie-updates",
        "debian-security/dists/trixie-security",
    ];
    let texts = suites.map(|suite| {
        let path = format!("mirror/{suite}/main/binary-amd64/Packages.xz");
        run(Command::new("xzcat").arg(test_dir().join(path)))
            .ok()
            .text()
    });
    let packages: Vec<_> = texts
        .iter()
        .flat_map(|text| parse_index(text, Arch::Amd64))
        .collect();
    let standing = Standing::Normal;
    let candidates: Vec<_> = packages
        .iter()
        .map(|package| Candidate { package, standing })
        .collect();
    let mut random = fastrand::Rng::with_seed(13);
    let drawn = (0..samples).map(|_| packages[random.usize(..packages.len())].name);
    let mut differences = String::new();
    for name in names.iter().copied().chain(drawn) {
        let Some(theirs) = choice(&[name]) else {
            assert!(!names.contains(&name), "apt refuses {name}");
            continue;
        };
        let ids = solve(&candidates, Arch::Amd64, &[Relation::parse(name).unwrap()]).unwrap();
        let pin = |id: usize| format!("{}={}", packages[id].name, packages[id].version);
        let ours: BTreeSet<_> = ids.into_iter().map(pin).collect();
        if ours != theirs {
            let (extra, lacking) = (&ours - &theirs, &theirs - &ours);
            differences += &format!("{name}: extra {extra:?}, lacking {lacking:?}\n");
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

mod full {
    #[test]
    #[ignore = "needs tests/run"]
    fn single_packages_resolve_as_in_apt() {
        let names = "nfs-common open-iscsi multipath-tools chrony haproxy keepalived podman \
                     ceph-common puppet-agent postfix logrotate mdadm lvm2 linux-image-amd64";
        super::compare(&names.split_whitespace().collect::<Vec<_>>(), 25);
    }
}
