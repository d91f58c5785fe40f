//! Kubernetes and CoreDNS in the lock: from a local copy of conda-forge's packages through a real
//! client, and from a stand-in for the release sites.

use std::fs;

use crate::images::EXAMPLE;
use crate::support::{KBUILD, Project, Ran, file_url, run, shell};

const BOTH: &str = r#"["conda-forge", "release"]"#;

/// Adds a release to the folder `site`, and makes it the newest.
fn publish(project: &Project, version: &str) {
    let script = format!(
        r"mkdir -p site/release/v{version}/bin/linux/amd64 site/v1.12.1 && cd site
        echo v{version} >release/stable-{series}.txt
        for name in kubelet kubectl kube-{{proxy,apiserver,controller-manager,scheduler}}; do
          file=release/v{version}/bin/linux/amd64/$name
          echo $name {version} >$file && sha256sum <$file | head -c 64 >$file.sha256
        done
        cd v1.12.1 && file=coredns_1.12.1_linux_amd64.tgz
        [ -e $file ] || {{ echo coredns >coredns && tar czf $file coredns && sha256sum $file >$file.sha256; }}",
        series = version.rsplit_once('.').unwrap().0
    );
    shell(project, &script).ok();
}

fn with_site(project: &Project, args: &[&str]) -> Ran {
    let site = file_url(&project.path("site"));
    let variables = ["KBUILD_KUBERNETES_MIRROR", "KBUILD_COREDNS_MIRROR"];
    run(project
        .command(KBUILD)
        .envs(variables.map(|name| (name, &site)))
        .args(args))
}

fn with_path(project: &Project, folder: &str, args: &[&str]) -> Ran {
    run(project
        .command(KBUILD)
        .env("PATH", project.path(folder))
        .args(args))
}

/// The source and version of Kubernetes, then of CoreDNS.
fn pins(project: &Project) -> String {
    let lock: toml::Table = project.read("kbuild.lock").parse().unwrap();
    let facts = ["kubernetes", "coredns"]
        .map(|name| ["source", "version"].map(|key| lock["programs"][name][key].as_str().unwrap()));
    facts.concat().join(" ")
}

/// Takes the download whose path holds `part` out of the store.
fn forget(project: &Project, part: &str) {
    let lock = project.read("kbuild.lock");
    let mut lines = lock
        .lines()
        .skip_while(|line| !(line.starts_with("path") && line.contains(part)));
    let size = lines.nth(1).unwrap().strip_prefix("size = ").unwrap();
    shell(
        project,
        &format!("find ../store/objects -size {size}c -delete"),
    )
    .ok();
}

#[test]
#[ignore = "needs tests/run"]
fn a_release_moves_only_when_the_spec_or_an_update_asks() {
    let project = EXAMPLE.warm_checkout();
    let lock = |args: &[&str]| with_site(&project, &[&["lock"], args].concat());
    let first = pins(&project);
    assert!(first.starts_with("conda-forge 1.34."), "{first}");
    assert!(!project.read("kbuild.lock").contains("://"));

    publish(&project, "1.34.90");
    project.edit(BOTH, r#"["release", "conda-forge"]"#);
    lock(&["--locked"]).ok();
    lock(&["--update", "kubernetes"]).ok();
    assert!(pins(&project).starts_with("release 1.34.90 conda-forge"));
    publish(&project, "1.34.91");
    lock(&["--update", "coredns"]).ok();
    assert_eq!(pins(&project), "release 1.34.90 release 1.12.1");
    lock(&["--update", "kubernetes", "--locked"])
        .exits(1)
        .says(&["--locked"]);
    lock(&["--update", "kubernetes", "--offline"])
        .ok()
        .says(&["keeping kubernetes 1.34.90"]);
    let text = lock(&["--update", "kubernetes"]).ok().text();
    assert!(
        text.contains("1.34.90 (release) -> 1.34.91 (release)"),
        "{text}"
    );

    // With the site down, the next source's older version must not win.
    let update = project.kbuild(&["lock", "--update", "kubernetes"]);
    update.ok().says(&["keeping kubernetes 1.34.91"]);

    project.edit("\"1.34\"", "\"1.34.90\"");
    lock(&["--locked"]).exits(1).says(&["kubernetes"]);
    lock(&["--offline"]).exits(1).says(&["--offline"]);
    lock(&[]).ok();
    project.edit("\"1.34.90\"", "\"1.34\"");
    lock(&["--locked"]).ok();
    assert_eq!(pins(&project), "release 1.34.90 release 1.12.1");

    let id = |project: &Project| {
        with_site(project, &["images", "--ids-only", "--json"])
            .ok()
            .json()
    };
    forget(&project, "amd64/kubelet");
    let built = id(&project);
    let ids = [EXAMPLE.id(), built["images"][0]["id"].as_str().unwrap()];
    let text = project.kbuild(&["diff", ids[0], ids[1]]).ok().text();
    for part in [
        "→ 1.34.90\n",
        "→ 1.12.1\n",
        "~ /usr/bin/kubelet: content",
        "~ /usr/bin/coredns",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn an_absent_source_gives_way_and_a_damaged_one_stops_the_lock() {
    let project = EXAMPLE.warm_checkout();
    let before = project.read("kbuild.lock");
    project.edit("\"1.34\"", "\"1.33\"");
    let causes = [
        "conda-forge: micromamba cannot find",
        "release: ",
        "stable-1.33.txt",
    ];
    project.kbuild(&["lock"]).exits(1).says(&causes);
    with_path(&project, "nowhere", &["lock"])
        .exits(1)
        .says(&["install micromamba"]);

    publish(&project, "1.33.5");
    project.write("site/release/stable-1.33.txt", "<html>Sign in</html>");
    with_site(&project, &["lock"])
        .exits(1)
        .says(&["names no release of 1.33"]);
    publish(&project, "1.33.5");
    project.write("site/release/v1.33.5/bin/linux/amd64/kubelet", "cut");
    with_site(&project, &["lock"])
        .exits(1)
        .says(&["kubelet is damaged"]);
    assert_eq!(project.read("kbuild.lock"), before);

    publish(&project, "1.33.5");
    with_site(&project, &["lock"])
        .ok()
        .says(&["taking kubernetes from release"]);
    assert!(pins(&project).starts_with("release 1.33.5 conda-forge"));

    project.edit("recipes = [\"kubernetes\"]", "");
    project.write(
        "kbuild.toml",
        project.read("kbuild.toml").split("[pools").next().unwrap(),
    );
    project.kbuild(&["lock"]).ok();
    assert!(!project.read("kbuild.lock").contains("[programs"));
}

#[test]
#[ignore = "needs tests/run"]
fn the_client_is_called_only_for_what_the_store_lacks() {
    let project = EXAMPLE.warm_checkout();
    let fetched = with_path(&project, "nowhere", &["fetch", "--locked", "--json"]);
    assert_eq!(fetched.ok().json()["programs"], 4);
    forget(&project, "kubernetes-client");
    let offline = project.kbuild(&["fetch", "--offline"]);
    offline.exits(1).says(&["kubernetes-client", "--offline"]);
    with_path(&project, "nowhere", &["fetch"])
        .exits(1)
        .says(&["install micromamba"]);

    // Under another name, and with addresses that only the client itself can use.
    let path = std::env::var("PATH").unwrap();
    let client =
        format!("#!/bin/sh\nexport PATH='{path}'\nmicromamba \"$@\" | sed 's,file://,&/absent,'\n");
    project.write("client", client);
    fs::create_dir(project.path("bin")).unwrap();
    shell(&project, "install client bin/mamba").ok();
    with_path(&project, "bin", &["fetch", "--locked", "-v"])
        .ok()
        .says(&["/absent"]);
    project.kbuild(&["fetch", "--offline"]).ok();
}

#[test]
fn only_workers_lag_and_only_as_far_as_kubernetes_allows() {
    let validate = |keys: &str, role: &str| {
        let spec = format!(
            "cluster = {{ name = 'a', kubernetes = '1.34' }}\nimages.old = {{ {keys} }}\n\
             images.new.recipes = ['kubernetes']\n\
             pools.a = {{ role = 'control-plane', image = 'new', hosts.a = '192.0.2.1' }}\n\
             pools.b = {{ role = '{role}', image = 'old', hosts.b = '192.0.2.2' }}\n"
        );
        Project::new(&spec).kbuild(&["validate"])
    };
    let at = |version: &str| format!("recipes = ['kubernetes'], kubernetes = '{version}'");
    for version in ["1.31", "1.34.2"] {
        validate(&at(version), "worker").ok();
    }
    for (keys, role, words) in [
        (
            at("1.35"),
            "worker",
            ["kbuild.toml:2", "newer than the control plane"],
        ),
        (
            at("1.30"),
            "worker",
            ["more than 3 minor", "from 1.31 to 1.34"],
        ),
        (
            at("1.33"),
            "etcd",
            ["kbuild.toml:5", "an image of their own"],
        ),
        (
            "kubernetes = '1.33'".into(),
            "plain",
            ["kbuild.toml:2", "`kubernetes` recipe"],
        ),
    ] {
        validate(&keys, role).exits(2).says(&words);
    }
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn an_image_that_lags_stays_as_it_was_while_the_cluster_moves_on() {
        let project = EXAMPLE.warm_checkout();
        let lock = |args: &[&str]| with_site(&project, &[&["lock"], args].concat());
        let stored = || project.read("kbuild.lock").parse::<toml::Table>().unwrap();
        let before = stored();
        // The example's image lags, and its pools get another.
        let other = "[images.next]\nrecipes = ['kubernetes']\n[images.node]\nkubernetes = '1.34'";
        project.edit("\"1.34\"", "\"1.35\"");
        project.edit("[images.node]", other);
        let spec = project.read("kbuild.toml");
        project.write(
            "kbuild.toml",
            spec.replace("image = \"node\"", "image = 'next'"),
        );
        publish(&project, "1.35.0");
        lock(&["--locked"]).exits(1);
        lock(&[]).ok();
        lock(&["--locked"]).ok();
        let own = || stored()["images"]["node"]["kubernetes"].clone();
        assert_eq!(own(), before["programs"]["kubernetes"]);
        assert!(pins(&project).starts_with("release 1.35.0"));
        assert_eq!(stored()["version"].as_integer(), Some(6));
        let built = with_site(&project, &["images", "node", "--ids-only", "--json"]).ok();
        assert_eq!(built.json()["images"][0]["id"], EXAMPLE.id());

        publish(&project, "1.33.5");
        project.edit("'1.34'", "'1.33'");
        (lock(&["--locked"]).exits(1)).says(&["image node asks for another version"]);
        assert!(lock(&[]).ok().text().contains("-> 1.33.5 (release)"));
        publish(&project, "1.33.6");
        lock(&["--update", "kubernetes"]).ok();
        assert_eq!(own()["version"].as_str(), Some("1.33.6"));
        forget(&project, "v1.33.6/bin/linux/amd64/kubelet");
        project.kbuild(&["fetch", "--offline"]).exits(1);
        with_site(&project, &["fetch"]).ok();
        project.kbuild(&["fetch", "--offline"]).ok();

        project.edit("kubernetes = '1.33'", "");
        lock(&[]).ok();
        assert_eq!(stored()["version"], before["version"]);
    }
}
