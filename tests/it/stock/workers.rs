//! The config of a worker on a stock image.

use std::fs;

use kbuild_store::download::Sha256;

use crate::support::{Project, run};

const SPEC: &str = "
cluster = { name = 'demo', kubernetes = '1.34.1' }
sources = { agent = '/usr/bin/true', kubernetes = ['release'] }
network.nodes = '192.0.2.0/24'
pull.url = 's3://fleet'
pools.control = { role = 'control-plane', hosts.cp-1 = '192.0.2.10' }
pools.workers = { role = 'worker', count = 1, bootstrap.mirrors = ['https://files.test'] }
";

/// Puts stand-ins where the release sites have the programs.
pub fn publish(project: &Project, version: &str) {
    let names = "kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl";
    let paths = (names.split(' ')).map(|name| format!("release/v{version}/bin/linux/amd64/{name}"));
    for path in paths.chain(["v1.12.1/coredns_1.12.1_linux_amd64.tgz".to_owned()]) {
        let hash = Sha256::of(path.as_bytes()).to_string();
        project.write(&format!("../no-releases/{path}"), &path);
        project.write(&format!("../no-releases/{path}.sha256"), hash);
    }
    let etcd = "etcd-v3.5.26-linux-amd64.tar.gz";
    project.write(&format!("../no-releases/v3.5.26/{etcd}"), etcd);
    let sums = format!("{}  {etcd}\n", Sha256::of(etcd.as_bytes()));
    project.write("../no-releases/v3.5.26/SHA256SUMS", sums);
}

#[test]
fn a_workers_config_links_to_the_locked_programs_and_writes_nothing_below_usr() {
    let project = Project::new(SPEC);
    let config = |version: &str| {
        publish(&project, version);
        let shown = project.kbuild(&["show", "config/workers"]).ok();
        let download = format!("release/v{version}/bin/linux/amd64/kubelet");
        let hash = Sha256::of(download.as_bytes());
        let target = format!("/opt/kbuild/programs/kubelet-{hash:.16}");
        assert!(shown.text().contains(&target));
        shown
    };
    let user_data = || {
        (project
            .kbuild(&["show", "--reveal", "ignition/workers"])
            .ok())
        .stdout
    };
    let (first, before) = (config("1.34.1"), user_data());
    for unwanted in [
        "files/usr/",
        "/usr/bin/kube",
        "/usr/bin/kbuild",
        "/usr/bin/coredns",
    ] {
        assert!(!first.text().contains(unwanted), "{unwanted}");
    }
    project.write("old.tar", first.stdout);

    project.edit("1.34.1", "1.34.2");
    (project
        .kbuild(&["diff", "old.tar", "config/workers"])
        .exits(1))
    .says(&["kbuild lock"]);
    project.write("new.tar", config("1.34.2").stdout);
    assert_eq!(user_data(), before);

    fs::create_dir(project.path("root")).unwrap();
    let apply = |args: &[&str]| {
        let mut agent = project.command(crate::support::AGENT);
        run(agent.args(["apply", "--json", "--root", "root"]).args(args)).ok()
    };
    apply(&["old.tar"]);
    let report = apply(&["--dry-run", "new.tar"]).json();
    assert_eq!(report["needs_drain"], true);
    assert_eq!(report["changes"].as_array().unwrap().len(), 2, "{report}");
}
