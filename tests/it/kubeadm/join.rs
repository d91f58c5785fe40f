//! Namespace nodes that cloud-init and kubeadm make into a cluster, from the rendered objects.

mod full {
    use std::fs;

    use serde_json::{Value, json};

    use super::super::provider::{Objects, items};
    use super::super::{SPEC, config};
    use crate::images::EXAMPLE;
    use crate::support::{Ran, run, test_dir};
    use crate::trial::{Trial, eventually};

    const ENDPOINT: &str = "192.0.2.5:6443";
    const TOKEN: &str = "abcdef.0123456789abcdef";

    const POOLS: &str = r#"
machines.etcd_image.tag = "3.5.16-0"
machines.node_name = "{{ ds.meta_data.local_hostname }}"
machines.ntp_servers = ["192.0.2.1"]
machines.users = [{ name = "operator1" }]
# This machine's kernel need not show its configuration.
machines.ignore_preflight_errors = ["SystemVerification"]
network.nodes = "192.0.2.0/24"
pull.url = "s3://example-fleet/kbuild"
providers.oci = { repository = "registry.test/node", format = "oci" }
images.node.recipes = ["kubeadm"]

[pools.control]
role = "control-plane"
image = "node"
count = 1
docker = {}
machines.pre_commands = ["ctr -n k8s.io images import /var/control-plane.tar"]
apiserver.audit-policy-file = "/etc/audit.yaml"
files."/etc/audit.yaml".text = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: None}]"
files."/etc/greeting".text = "first"

[pools.workers]
role = "worker"
image = "node"
count = 1
docker = {}
labels.tier = "general"
# Where kubeadm is to run, this fails until it has, which must not keep it from running.
checks.kubelet = { command = ["sh", "-c", "test ! -e /run/kubeadm || pidof kubelet"], timeout = "3s" }
files."/etc/greeting".text = "first"
files."/etc/cni/net.d/10-pods.conflist".text = '''
{"cniVersion": "1.0.0", "name": "pods",
 "plugins": [{"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.244.9.0/24"}}]}'''
"#;

    const AS_IN_DOCKER: &str = r#"
machines.ignore_preflight_errors = ["SystemVerification"]
kubelet.cgroup-root = "/kubelet"
files."/usr/local/bin/kubelet-cgroup" = { source = "script", mode = "0755" }
units."kubelet.service".drop_ins.container.source = "drop-in"
"#;

    fn render(trial: &Trial) -> Objects {
        let call = ["kbuild", "render", "capi", "--reveal", "--json"];
        Objects(trial.run(&call).ok().json())
    }

    /// One of kubeadm's documents: the object's part, and what the provider adds to it.
    fn document(kind: &str, rendered: &Value, added: Value) -> Value {
        let mut all = json!({ "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": kind });
        for part in [rendered, &added] {
            (all.as_object_mut().unwrap()).extend(part.as_object().cloned().unwrap_or_default());
        }
        all
    }

    /// `kbuild ssh` knows only the machines that pull.
    fn ssh(trial: &Trial, name: &str, script: &str) -> Ran {
        let status = trial.status();
        let host = items(&status["hosts"])
            .find(|it| it["name"] == name)
            .unwrap();
        let key = format!("{}/id", status["dir"].as_str().unwrap());
        let options = "ssh -F none -l root -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
        let rest = ["-i", &key, host["address"].as_str().unwrap(), script];
        trial.run(&Vec::from_iter(options.split(' ').chain(rest)))
    }

    fn boot(trial: &Trial, pool: &str, name: &str, user_data: &str) {
        fs::write(trial.project.outside("user-data"), user_data).unwrap();
        let add = ["add", pool, "--user-data", "../user-data"];
        trial.kbuild(&add).ok().says(&[name]);
        eventually("cloud-init has ended", || {
            ssh(trial, name, "test -e /run/cloud-init/result.json").code == Some(0)
        });
        let has_run = "test -e /run/bootstrap-success && grep -F '\"errors\": []' /run/cloud-init/result.json \
                       || ! tail -50 /var/log/cloud-init-output.log /run/cloud-init/result.json";
        ssh(trial, name, has_run).ok();
    }

    fn init(trial: &Trial, objects: &Objects) {
        let (version, spec) = ["version", "kubeadmConfigSpec"]
            .map(|it| &objects.control_plane()[it])
            .into();
        let script = include_str!("control-plane-images");
        let mut images = trial.project.command("bash");
        images
            .args(["-c", script, "images"])
            .arg(test_dir())
            .arg(version.as_str().unwrap());
        run(images.arg(trial.dir().join("hosts/control-1/var/control-plane.tar"))).ok();
        let cluster = json!({ "kubernetesVersion": version, "controlPlaneEndpoint": ENDPOINT });
        let tokens = json!({ "bootstrapTokens": [{ "token": TOKEN }] });
        let config = [
            document(
                "ClusterConfiguration",
                &spec["clusterConfiguration"],
                cluster,
            ),
            document("InitConfiguration", &spec["initConfiguration"], tokens),
        ];
        let command = "kubeadm init --config /run/kubeadm/kubeadm.yaml";
        boot(
            trial,
            "control",
            "control-1",
            &objects.user_data(spec, command, &config),
        );
    }

    fn join(trial: &Trial, objects: &Objects, name: &str) {
        let hash = "openssl x509 -pubkey -noout </etc/kubernetes/pki/ca.crt | \
                    openssl pkey -pubin -outform der | sha256sum";
        let hash = format!("sha256:{:.64}", trial.ssh("control-1", hash).ok().text());
        let found = json!({ "discovery": { "bootstrapToken": {
            "apiServerEndpoint": ENDPOINT, "token": TOKEN, "caCertHashes": [hash],
        }}});
        let spec = objects.worker();
        let config = [document(
            "JoinConfiguration",
            &spec["joinConfiguration"],
            found,
        )];
        let command = "kubeadm join --config /run/kubeadm/kubeadm.yaml";
        boot(
            trial,
            "workers",
            name,
            &objects.user_data(spec, command, &config),
        );
    }

    fn kubectl(arguments: &str) -> String {
        format!("kubectl --kubeconfig /etc/kubernetes/admin.conf {arguments}")
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_node_joins_with_kubeadm_and_takes_new_config_in_place() {
        let project = EXAMPLE.warm_checkout();
        project.write("kbuild.toml", format!("{SPEC}{POOLS}"));
        let record = ["images", "--record", "oci=registry.test/node:1"];
        project.kbuild(&record).ok();
        let trial = Trial::new(project);
        trial.up(&[]).ok().says(&["run no kubeadm"]);
        for name in ["control-1", "workers-1"] {
            trial.assert_booted(name);
            trial.kbuild(&["remove", name]).ok();
        }

        let objects = render(&trial);
        init(&trial, &objects);
        join(&trial, &objects, "workers-1");
        let holds = |arguments: &str| trial.wait_for("control-1", &kubectl(arguments));
        holds("wait --for=condition=Ready node -l tier=general");
        holds(&format!("run pod --image {}", kbuild::image::PAUSE_IMAGE));
        holds("wait --for=condition=Ready pod/pod");
        holds(r"get pod/pod -o wide | grep '10\.244\.9\..*workers-1'");
        let rest = "sudo -lU operator1 && grep -r 192.0.2.1 /etc/systemd/timesyncd.conf.d";
        trial.ssh("workers-1", rest).ok();

        let state = "cat /proc/sys/kernel/random/boot_id; pidof kubelet; cat /etc/greeting";
        let states = || ["control-1", "workers-1"].map(|it| trial.ssh(it, state).ok().text());
        let before = states();
        assert!(before.iter().all(|it| it.ends_with("first")));
        trial.project.edit("first", "second");
        trial.project.edit("first", "second");
        trial.run(&["kbuild", "reapply", "--yes"]).ok();
        assert_eq!(states(), before.map(|it| it.replace("first", "second")));
        assert_eq!(render(&trial).0, objects.0);

        trial.reboot("workers-1");
        trial.assert_booted("workers-1");
        eventually("the pod is back", || {
            trial
                .ssh("workers-1", "pidof kubelet && pgrep -c catatonit")
                .code
                == Some(0)
        });

        // A pool that does not pull has its config in the user data. Its kubelet is set up as in
        // one of the Docker provider's containers.
        let stock = config::on_a_stock_image(&format!("{AS_IN_DOCKER}{}", config::SET_UP));
        stock.write("script", include_str!("../../../src/export/kubelet-cgroup"));
        stock.write("drop-in", include_str!("../../../src/export/kubelet.conf"));
        join(&trial, &config::render(&stock), "workers-2");
        holds("get node workers-2");
        ssh(
            &trial,
            "workers-2",
            "grep /kubelet.slice /proc/$(pidof kubelet)/cgroup",
        )
        .ok();
        let told = ssh(&trial, "workers-2", config::INSPECT).ok().text();
        assert_eq!(told, config::IS_SET_UP);
        let running = "ls /srv/data; cat /proc/sys/net/ipv4/tcp_keepalive_time";
        assert_eq!(
            ssh(&trial, "workers-2", running).ok().text(),
            "greeted\n321\n"
        );
    }
}
