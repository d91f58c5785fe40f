use std::sync::Arc;

use kbuild_store::{Silent, Store};
use tar::EntryType;

use super::*;
use crate::tree::Kind;

/// An archive whose entries are `path/`, `path -> target` or `path = text`, with unchecked names.
fn tar_of(entries: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for entry in entries {
        let mut header = tar::Header::new_gnu();
        let (path, text) = entry.split_once(" = ").unwrap_or((entry, ""));
        let (path, target) = path.split_once(" -> ").unwrap_or((path, ""));
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        if path.ends_with('/') {
            header.set_entry_type(EntryType::Directory);
        } else if !target.is_empty() {
            header.set_entry_type(EntryType::Symlink);
            header.set_link_name(target).unwrap();
        }
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(text.len() as u64);
        header.set_cksum();
        archive.append(&header, text.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn deb(name: &str, control: &[&str], data: &[&str]) -> Vec<u8> {
    let mut fields = format!("./control = Package: {name}\n");
    let (extra, scripts): (Vec<&str>, Vec<&str>) =
        control.iter().partition(|c| !c.starts_with("./"));
    fields += &extra.join("\n");
    let mut bytes = b"!<arch>\n".to_vec();
    for (member, body) in [
        ("debian-binary", b"2.0\n".to_vec()),
        ("control.tar", tar_of(&[&[&*fields], &scripts[..]].concat())),
        ("data.tar", tar_of(data)),
    ] {
        bytes.extend(format!("{member:48}{:<10}`\n", body.len()).bytes());
        bytes.extend(body);
    }
    bytes
}

struct Bench {
    graph: Graph,
    _dir: tempfile::TempDir,
}

impl Bench {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let graph = Graph::new(Store::open(dir.path()).unwrap(), Arc::new(Silent));
        Self { graph, _dir: dir }
    }

    fn unpack(&self, debs: &[Vec<u8>], drop: &[String]) -> Result<Vec<Package>> {
        let debs = debs
            .iter()
            .map(|deb| ("test", self.graph.store().put(deb).unwrap()));
        unpack_all(&self.graph, &debs.collect::<Vec<_>>(), drop)
    }

    fn install(&self, debs: &[Vec<u8>], setup: &Setup) -> Result<Installed> {
        install(&self.graph, &self.unpack(debs, &setup.drop)?, &[], setup)
    }

    fn tree(&self, debs: &[Vec<u8>]) -> Tree {
        self.install(debs, &Setup::default()).unwrap().tree
    }

    fn refusal(&self, debs: &[Vec<u8>]) -> String {
        format!("{:#}", self.install(debs, &Setup::default()).err().unwrap())
    }

    fn text(&self, tree: &Tree, path: &str) -> String {
        read_text(tree, &ContentReader::new(self.graph.store()), path).unwrap()
    }
}

#[test]
fn files_shipped_through_bin_land_in_usr() {
    let bench = Bench::new();
    let tree = bench.tree(&[
        deb("a-gadget", &[], &["./bin/", "./bin/gadget = g"]),
        deb("base-files", &[], &["./bin -> usr/bin", "./usr/bin/sh = s"]),
    ]);
    assert!(matches!(tree.get("/bin").unwrap().kind, Kind::Symlink(_)));
    assert_eq!(bench.text(&tree, "/usr/bin/gadget"), "g");
    assert_eq!(bench.text(&tree, "/bin/sh"), "s");
}

#[test]
fn a_path_that_leaves_the_tree_is_refused() {
    let refusal = Bench::new().refusal(&[deb("bad", &[], &["./usr/../../etc/passwd = x"])]);
    assert!(
        refusal.contains("\"./usr/../../etc/passwd\" leaves the tree"),
        "{refusal}"
    );
}

#[test]
fn a_package_cut_anywhere_in_its_files_is_refused() {
    let bench = Bench::new();
    let whole = deb("cut", &[], &[&format!("./file = {}", "x".repeat(5000))]);
    for length in [0, 7, 70, 700, whole.len() - 2000] {
        assert!(
            bench.unpack(&[whole[..length].to_vec()], &[]).is_err(),
            "{length}"
        );
    }
}

#[test]
fn two_owners_of_a_file_need_replaces_or_a_diversion() {
    let bench = Bench::new();
    let plain = |name| deb(name, &[], &[&format!("./tool = {name}")]);
    let refusal = bench.refusal(&[plain("a"), plain("b")]);
    assert!(
        refusal.contains("package b: /tool is also in a"),
        "{refusal}"
    );

    for (winner, loser) in [("a", "b"), ("b", "a")] {
        let file = format!("./tool = {winner}");
        let replacing = deb(
            winner,
            &[&format!("Replaces: x,\n {loser} (<< 2)")],
            &[&file],
        );
        assert_eq!(
            bench.text(&bench.tree(&[replacing, plain(loser)]), "/tool"),
            winner
        );

        let diverting = deb(
            winner,
            &["./preinst = dpkg-divert --add --rename /tool"],
            &[&file],
        );
        let tree = bench.tree(&[diverting, plain(loser)]);
        assert_eq!(bench.text(&tree, "/tool"), winner);
        assert_eq!(bench.text(&tree, "/tool.distrib"), loser);
    }
}

#[test]
fn the_highest_alternative_wins() {
    let bench = Bench::new();
    let offering = |name: &str, priority| {
        let script =
            format!("./postinst = update-alternatives --install /ed ed /{name} {priority}");
        deb(name, &[&script], &[&format!("./{name} = {name}")])
    };
    let tree = bench.tree(&[offering("a", 10), offering("b", 30), offering("c", 20)]);
    assert_eq!(bench.text(&tree, "/ed"), "b");
}

#[test]
fn a_script_is_uncovered_until_it_has_a_stand_in() {
    let bench = Bench::new();
    let debs = [deb(
        "daemon-1",
        &["./postinst = adduser d"],
        &["./var/lib/d/", "./man/page = x"],
    )];
    let mut setup = Setup::default();
    assert_eq!(
        bench.install(&debs, &setup).unwrap().uncovered,
        ["daemon-1"]
    );

    let entry = Entry {
        owner: Some(("d".into(), "d".into())),
        ..Entry::new(Source::Existing, 0o700)
    };
    let stand_in = Edits {
        accounts: vec!["u d - Daemon /var/lib/d".into()],
        entries: [("/var/lib/d".into(), entry)].into(),
        ..Edits::default()
    };
    setup.stand_ins.insert("daemon-*".into(), stand_in);
    setup.drop.push("/man/*".into());
    let Installed { tree, uncovered } = bench.install(&debs, &setup).unwrap();
    assert!(uncovered.is_empty() && tree.get("/man/page").is_none());
    let Node { uid, gid, mode, .. } = tree.get("/var/lib/d").unwrap();
    assert_eq!(*mode, 0o700);
    let passwd = format!("d:x:{uid}:{gid}:Daemon:/var/lib/d:/usr/sbin/nologin\n");
    assert_eq!(bench.text(&tree, "/etc/passwd"), passwd);
}

#[test]
fn new_accounts_never_renumber_pinned_ones() {
    let bench = Bench::new();
    let mut setup = Setup::default();
    // So many that their hashes collide, each batch sorting before the last.
    for count in [100, 200, 300] {
        let lines: String = (0..count).rev().map(|n| format!("u user{n} -\n")).collect();
        let debs = [deb(
            "many",
            &[],
            &[&format!("./usr/lib/sysusers.d/many.conf = {lines}")],
        )];
        let packages = bench.unpack(&debs, &[]).unwrap();
        let ids = pin_accounts(&bench.graph, &["many"], &packages, &setup).unwrap();
        assert!(
            setup
                .account_ids
                .users
                .iter()
                .all(|(name, id)| ids.users[name] == *id)
        );
        let distinct: std::collections::BTreeSet<_> = ids.users.values().collect();
        assert_eq!((distinct.len(), &ids.users), (count, &ids.groups));
        setup.account_ids = ids;
    }
}

#[test]
fn pam_profiles_stack_by_priority() {
    let bench = Bench::new();
    let profile = |name, priority| {
        format!(
            "./usr/share/pam-configs/{name} = Default: yes\nPriority: {priority}\nAuth-Type: Primary\n\
             Auth:\n\t[success=end] {name}.so later\nAuth-Initial:\n\t[success=end] {name}.so\n"
        )
    };
    let template = "./usr/share/pam/common-auth = $auth_primary\nauth requisite pam_deny.so\n$auth_additional\n";
    let tree = bench.tree(&[deb(
        "pam",
        &[],
        &[template, &profile("a", 1), &profile("b", 2)],
    )]);
    assert_eq!(
        bench.text(&tree, "/etc/pam.d/common-auth"),
        "auth\t[success=2] b.so\nauth\t[success=1] a.so later\nauth requisite pam_deny.so\n"
    );
}

#[test]
fn progress_counts_only_the_packages_that_need_unpacking() {
    #[derive(Default)]
    struct Labels(std::sync::Mutex<Vec<(String, u64)>>);
    impl kbuild_store::Progress for Labels {
        fn task(
            &self,
            label: &str,
            total: u64,
            _: kbuild_store::Unit,
        ) -> Box<dyn kbuild_store::Task> {
            self.0.lock().unwrap().push((label.into(), total));
            Box::new(Silent)
        }
        fn warn(&self, _: &str) {}
        fn detail(&self, _: &str) {}
    }
    let (mut bench, labels) = (Bench::new(), Arc::new(Labels::default()));
    let debs = ["a", "b", "c"].map(|name| deb(name, &[], &[]));
    bench.unpack(&debs[..2], &[]).unwrap();
    let store = Store::open(bench.graph.store().root()).unwrap();
    bench.graph = Graph::new(store, labels.clone());
    for _ in 0..2 {
        assert_eq!(bench.unpack(&debs, &[]).unwrap().len(), 3);
    }
    let expected = [("Unpacking 1 package".to_owned(), debs[2].len() as u64)];
    assert_eq!(*labels.0.lock().unwrap(), expected);
}
