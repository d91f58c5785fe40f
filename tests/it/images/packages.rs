//! Packages and signatures from a user's own repository.

use std::fs;
use std::process::Command;

use kbuild_images::debian::{Keyring, Release, Timestamp};
use kbuild_store::download::Sha256;

use super::{EXAMPLE, first_image, split_disk};
use crate::repository::{Key, Repository};
use crate::support::{Project, run, shell};

/// The example, with the package `own` from `repository` too.
fn with_own_package(repository: &Repository) -> Project {
    let project = EXAMPLE.warm_checkout();
    repository.declare_in(&project);
    project.edit(
        "packages = [",
        "repositories = [\"own\"]\npackages = [\"own\", ",
    );
    project
}

/// Adds `own`, of the files `tool`, `link` (to `target`) and `file`, which tar names as `rename` says.
fn add_renamed(repository: &Repository, target: &str, rename: &str, postinst: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let script = r#"
        printf 'Package: own\nVersion: 1\nArchitecture: all\nDescription: test\n' >control
        printf '#!/bin/sh\n%s\n' "$3" >postinst
        echo content | tee file >tool
        ln -s "$1" link
        tar -cf control.tar ./control ./postinst
        tar -cPf data.tar --owner=root:1000 --group=adm:1000 --transform "$2" tool link file
        echo 2.0 >debian-binary
        exec >"$0"
        echo '!<arch>'
        for member in debian-binary control.tar data.tar; do
          printf '%-16s%-12s%-6s%-6s%-8s%-10s`\n' $member 0 0 0 100644 "$(wc -c <$member)"
          cat $member
        done"#;
    let mut shell = Command::new("sh");
    shell.current_dir(&scratch).args(["-euc", script]);
    let deb = repository.deb("own", "1");
    run(shell.arg(deb).args([target, rename, postinst])).ok();
    repository.publish();
}

#[test]
#[ignore = "needs tests/run"]
fn a_path_that_leaves_the_tree_is_refused_and_the_next_build_works() {
    let repository = Repository::new();
    add_renamed(&repository, "tool", "s,^file,./usr/../../stray,", "");
    let project = with_own_package(&repository);
    let refused = project.kbuild(&["images", "--ids-only"]).exits(1);
    refused.says(&["package own", "\"./usr/../../stray\" leaves the tree"]);

    project.write("kbuild.toml", super::SPEC);
    let built = first_image(project.kbuild(&["images", "--ids-only", "--json"]));
    assert_eq!(built["id"], EXAMPLE.id());
}

#[test]
#[ignore = "needs tests/run"]
fn links_stay_in_the_image_owners_go_by_name_and_an_uncovered_script_is_named_but_not_run() {
    let (repository, outside) = (Repository::new(), tempfile::tempdir().unwrap());
    let place = outside.path().display();
    let (target, postinst) = (format!("../../..{place}"), format!("touch {place}/ran"));
    add_renamed(&repository, &target, "s,^file,link/file,", &postinst);
    let project = with_own_package(&repository);
    let warning = "no recipe covers the install scripts of own.";
    let image = first_image(project.kbuild(&["images", "--json"]).says(&[warning]));
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);

    split_disk(&project, image["path"].as_str().unwrap().as_ref());
    let inode = shell(&project, &format!("dump.erofs --path={place}/file root"));
    let inode = inode.ok().text();
    let words = Vec::from_iter(inode.split_whitespace()).join(" ");
    assert!(words.contains("Uid: 0 Gid: 4 "), "{inode}");

    project.kbuild(&["images"]).ok().says(&[warning]);
}

#[test]
#[ignore = "needs tests/run"]
fn an_index_is_taken_by_its_hash_while_a_mirror_is_being_updated() {
    let repository = Repository::new();
    repository.add("own", "1", &[]);
    repository.publish();
    let release = format!("Acquire-By-Hash: yes\n{}", repository.release());
    let signed = repository.key.sign(&release, &[]);
    fs::write(repository.path(Repository::IN_RELEASE), signed).unwrap();
    let index = repository.path(Repository::INDEX);
    let bytes = fs::read(&index).unwrap();
    let by_hash = index.with_file_name(format!("by-hash/SHA256/{}", Sha256::of(&bytes)));
    fs::write(&index, "the next index").unwrap();
    let project = with_own_package(&repository);
    project.kbuild(&["lock"]).exits(1).says(&["is damaged"]);

    fs::create_dir_all(by_hash.parent().unwrap()).unwrap();
    fs::write(by_hash, bytes).unwrap();
    project.kbuild(&["lock"]).ok();
    assert!(project.read("kbuild.lock").contains("pool/own_1_all.deb"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_key_under_2048_bits_neither_signs_nor_vouches_for_a_subkey() {
    let text = format!("SHA256:\n {} 0 Packages\n", Sha256::of(b""));
    let with_subkey = |primary, subkey| {
        let key = Key::with(primary, "cert", "never");
        let add = [
            Key::BORN,
            "--quick-add-key",
            &key.fingerprint,
            subkey,
            "sign",
        ];
        key.gpg(&add);
        key
    };
    for key in [
        Key::with("rsa1024", "sign", "never"),
        Key::with("dsa1024", "sign", "never"),
        with_subkey("rsa1024", "ed25519"),
        with_subkey("ed25519", "rsa1024"),
    ] {
        let signed = key.sign(&text, &["--digest-algo=SHA256"]);
        let keyring = Keyring::parse(&key.public()).unwrap();
        let refusal = Release::verify(&signed, &keyring, None, Timestamp(2_000_000_000));
        let refusal = format!("{:#}", refusal.unwrap_err());
        assert!(refusal.contains("only 1024 bits"), "{refusal}");
    }
}
