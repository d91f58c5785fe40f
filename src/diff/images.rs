//! Two images, by their listings.

use std::collections::BTreeMap;

use kbuild_images::listing::{File, Holds, Listing};

use super::{Change, Difference, FileChange, Transition, differing};

pub fn between(old: &Listing, new: &Listing) -> Difference {
    let files = differing(&old.files, &new.files).map(|(path, old, new)| FileChange {
        path: path.to_owned(),
        change: Change::of(old, new),
        details: old
            .zip(new)
            .map(|(old, new)| details(old, new))
            .unwrap_or_default(),
        diff: None,
    });
    Difference {
        settings: transitions(&old.settings, &new.settings),
        packages: transitions(&old.packages, &new.packages),
        files: files.collect(),
    }
}

fn transitions(old: &BTreeMap<String, String>, new: &BTreeMap<String, String>) -> Vec<Transition> {
    let changed = differing(old, new).map(|(name, from, to)| Transition {
        name: name.to_owned(),
        from: from.cloned(),
        to: to.cloned(),
    });
    changed.collect()
}

fn details(old: &File, new: &File) -> Vec<String> {
    let kind = |holds: &Holds| match holds {
        Holds::Directory => "directory".to_owned(),
        Holds::Content(_) => "file".to_owned(),
        Holds::Link(target) => format!("link to {target}"),
    };
    let mut details = Vec::new();
    match (&old.holds, &new.holds) {
        (from, to) if from == to => {}
        (Holds::Content(_), Holds::Content(_)) => details.push("content".to_owned()),
        (from, to) => details.push(format!("{} → {}", kind(from), kind(to))),
    }
    if old.mode != new.mode {
        details.push(format!("mode {:04o} → {:04o}", old.mode, new.mode));
    }
    if old.owner != new.owner {
        let [from, to] = [old.owner, new.owner].map(|(uid, gid)| format!("{uid}:{gid}"));
        details.push(format!("owner {from} → {to}"));
    }
    if old.xattrs != new.xattrs {
        details.push("extended attributes".to_owned());
    }
    details
}

#[test]
fn versions_links_and_attributes_are_told() {
    let listing = |version: &str, xattrs| Listing {
        packages: [("a".to_owned(), version.to_owned())].into(),
        settings: BTreeMap::new(),
        files: BTreeMap::from([(
            "/a".to_owned(),
            File {
                holds: Holds::Link(version.to_owned()),
                mode: 0o777,
                owner: (0, 0),
                xattrs,
            },
        )]),
    };
    let (old, new) = (
        listing("1", [].into()),
        listing("2", [("user.a".to_owned(), vec![])].into()),
    );
    assert_eq!(
        between(&old, &new).to_string(),
        "~ package a 1 → 2\n~ /a: link to 1 → link to 2, extended attributes\n"
    );
}
