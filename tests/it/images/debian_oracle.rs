//! The scriptless tree against one that apt and dpkg installed, with every script run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use kbuild::spec::Folder;
use kbuild_images::install::pattern::matches;

use super::{COMMON_PACKAGES, EXAMPLE, first_image, split_disk};
use crate::support::{Project, shell, test_dir};

/// Patterns of paths, each paragraph with its reason as a comment.
const DIFFERENCES: &str = include_str!("differences.txt");
const OF_COMMON_PACKAGES: &str = include_str!("differences-common.txt");

/// Each path's kind, mode, owner, link target and hash. Owners go by name: their numbers differ.
fn listing(project: &Project, root: &str) -> BTreeMap<String, String> {
    let names = |file: &str| -> BTreeMap<String, String> {
        let text = project.read(&format!("{root}/etc/{file}"));
        let fields = text.lines().map(|line| line.split(':').collect::<Vec<_>>());
        fields
            .map(|fields| (fields[2].into(), fields[0].into()))
            .collect()
    };
    let (users, groups) = (names("passwd"), names("group"));
    let lines = |script: &str| {
        shell(project, &format!("cd {root} && {script}"))
            .ok()
            .text()
    };
    let mut listing = BTreeMap::new();
    for line in lines(r"find . -printf '/%P\t%y %m %l\t%U\t%G\n'").lines() {
        let [path, facts, uid, gid] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}");
        };
        listing.insert(
            path.to_owned(),
            format!("{facts} {}:{}", users[uid], groups[gid]),
        );
    }
    for line in lines("find . -type f -exec sha1sum --zero {} +").split_terminator('\0') {
        let (hash, path) = line.split_once("  .").unwrap();
        *listing.get_mut(path).unwrap() += hash;
    }
    listing
}

/// Compares `disk`, the project's image `node`, with what mmdebstrap makes of the same packages.
/// Each of `own` patterns has to be needed, beside those that `may` be.
fn compare(project: &Project, disk: &Path, own: &str, may: &str) {
    split_disk(project, disk);
    shell(project, "fsck.erofs --extract=ours --preserve root").ok();

    let (spec, folder) = (project.read("kbuild.toml"), Folder::new(&project.dir));
    let cluster = kbuild::spec::parse("spec", spec.as_bytes(), &folder.unwrap());
    let needs = kbuild::image::needs(&cluster.value.unwrap()).unwrap();
    let asked = needs.images["node"].packages.join(",");
    let sources = test_dir().join("mirror/apt/sources.list");
    let bootstrap = format!(
        "INITRD=No mmdebstrap --quiet --variant=essential --include={asked} \
         --aptopt='Acquire::By-Hash false' --dpkgopt=force-unsafe-io trixie theirs {}",
        sources.display()
    );
    shell(project, &bootstrap).ok();

    let both = |script: &str| {
        let [ours, theirs] =
            ["ours", "theirs"].map(|root| shell(project, &format!("cd {root} && {script}")));
        assert_eq!(ours.ok().text(), theirs.ok().text(), "{script}");
    };
    both("dpkg-query --admindir=var/lib/dpkg --show");
    both(
        "cut -d: -f1,5- etc/passwd | sed 's,/:/usr,:/usr,' | sort; cut -d: -f1,4 etc/group | sort",
    );
    both("cut -d: -f1 etc/shadow etc/gshadow | sort; sort etc/ssl/certs/ca-certificates.crt");
    both(
        "for f in etc/pam.d/common-* etc/ca-certificates.conf; do sed -n '/^[^#]/s/ *$//p' $f | sort; done",
    );

    both(
        "cd etc; grep -shv -e '^ *#' -e '^ *$' crypttab default/mdadm mdadm/mdadm.conf \
         apparmor.d/tunables/{home.d/ubuntu,xdg-user-dirs.d/site.local} || true",
    );

    let (ours, theirs) = (listing(project, "ours"), listing(project, "theirs"));
    let mut unused = BTreeSet::from_iter(patterns(own));
    let mut unexplained = String::new();
    let patterns = [patterns(may), patterns(own)].concat();
    for path in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
        let (here, there) = (ours.get(path), theirs.get(path));
        if here != there {
            match patterns.iter().find(|pattern| matches(pattern, path)) {
                Some(pattern) => drop(unused.remove(pattern)),
                None => unexplained += &format!("{path}: ours {here:?}, theirs {there:?}\n"),
            }
        }
    }
    assert!(unexplained.is_empty(), "{unexplained}");
    assert!(unused.is_empty(), "no longer different: {unused:?}");
}

fn patterns(list: &str) -> Vec<&str> {
    let lines = list.lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace).collect()
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn the_tree_matches_mmdebstraps_but_for_the_listed_differences() {
        compare(&EXAMPLE.checkout(), EXAMPLE.disk(), DIFFERENCES, "");
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn twenty_common_packages_need_no_script_and_match_mmdebstraps() {
        let spec = format!("cluster.name = 'a'\nimages.node.packages = {COMMON_PACKAGES}");
        let project = Project::new(&spec);
        let built = project.kbuild(&["images", "--json"]).ok();
        assert!(!built.stderr.contains("warning"), "{}", built.stderr);
        let image = first_image(built);
        let disk = Path::new(image["path"].as_str().unwrap());
        compare(&project, disk, OF_COMMON_PACKAGES, DIFFERENCES);
    }
}
