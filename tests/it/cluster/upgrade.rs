//! From one minor version of Kubernetes to the next, under load.

use std::process::Stdio;

use super::*;
use crate::support::{KBUILD, file_url, run};

const POOLS: &str = r#"
[pools]
etcd = { role = "etcd", image = "node", hosts.e-1 = "192.0.2.5" }
control = { role = "control-plane", image = "node", hosts = { cp-1 = "192.0.2.10", cp-2 = "192.0.2.11" } }
workers = { role = "worker", image = "node", hosts.w-1 = "192.0.2.21" }
"#;

/// Prints how many replicas are ready, or `failed` after two tries.
const CLIENT: &str = "
    ask() { kubectl --request-timeout=20s get deployment web -o 'jsonpath={.status.readyReplicas}'; }
    while [ -e watching ]; do echo \"$(ask || ask || echo failed)\"; sleep 1; done >seen";

fn versions(trial: &Trial) -> String {
    let nodes = trial
        .kubectl("get nodes -o jsonpath={..kubeletVersion}")
        .ok();
    let nodes = nodes.text();
    Vec::from_iter(nodes.split(' ').map(|version| &version[1..5])).join(" ")
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn two_control_planes_go_from_1_33_to_1_34_and_keep_serving() {
        let endpoint = "endpoint = 'https://api.demo.example:6443'";
        let trial = crate::trial::with_example_image(endpoint, POOLS);
        let project = &trial.project;
        project.edit("'1.34'", "'1.33'");
        let channel = file_url(&test_dir().join("conda-1.33/conda-forge"));
        let mut images = project.command(KBUILD);
        images.env(
            "MAMBA_MIRRORED_CHANNELS",
            format!("{{conda-forge: [{channel:?}]}}"),
        );
        run(images.arg("images")).ok();
        trial.up(&[]).ok();
        assert_eq!(versions(&trial), "1.33 1.33 1.33");

        let create = "create deployment web --replicas=2 --image=localhost/kbuild/pause:1";
        trial.kubectl(create).ok();
        trial
            .kubectl("create pdb web --selector=app=web --min-available=1")
            .ok();
        eventually("the pods", || {
            trial.kubectl("rollout status deployment/web --timeout=50s")
        });
        project.write("watching", "");
        let mut client = trial.command(&["sh", "-c", CLIENT]);
        let mut client = client.stderr(Stdio::null()).spawn().unwrap();

        project.edit("'1.33'", "'1.34'");
        (trial.cli("plan --pool workers").exits(1)).says(&["newer than the control plane"]);
        let plan = trial.cli("plan --pool control").ok().text();
        assert!(
            plan.contains("reboot, with a drain") && plan.contains("Kubernetes 1.33."),
            "{plan}"
        );
        let said = trial.cli("reapply --pool control").ok().stderr;
        eprintln!("{said}");
        assert_eq!(versions(&trial), "1.34 1.34 1.33");
        trial.cli("reapply --pool workers").ok();
        assert_eq!(versions(&trial), "1.34 1.34 1.34");
        // One snapshot, which is named before any host is touched, and stays on its host.
        let list = "etcdutl snapshot status /var/lib/etcd-snapshots/* >&2 && \
                    ls /var/lib/etcd-snapshots/*";
        let file = trial.ssh("e-1", list).ok().text();
        assert!(file.contains("/before-upgrade-") && file.lines().count() == 1);
        let named = said.find(&format!("{} on e-1", file.trim())).unwrap();
        assert!(named < said.find("cordoning").unwrap());
        assert_eq!(ready_nodes(&trial), ["cp-1", "cp-2", "w-1"]);

        fs::remove_file(project.path("watching")).unwrap();
        client.wait().unwrap();
        let seen = project.read("seen");
        eprintln!("the client made {} calls", seen.lines().count());
        assert!(seen.lines().count() > 10, "{seen}");
        assert!(
            seen.lines().all(|ready| ["1", "2"].contains(&ready)),
            "{seen}"
        );

        // The last change is the workers', which must go back before the control plane.
        (trial.cli("rollback --pool control --force").exits(1)).says(&["kubelet of w-1"]);
        trial.cli("rollback").ok();
        assert_eq!(versions(&trial), "1.34 1.34 1.33");
        (trial.cli("rollback").exits(1)).says(&["does not support", "--force"]);
        assert_eq!(versions(&trial), "1.34 1.34 1.33");
    }
}
