//! Valid specs, and what they mean.

use super::*;
use crate::cluster::{Arch, Label};
use crate::spec::Severity;

#[test]
fn the_demo_reads_as_written() {
    let cluster = valid(DEMO);
    let kubernetes = cluster.kubernetes.as_ref().unwrap();
    assert_eq!(kubernetes.version.to_string(), "1.34");
    assert_eq!(kubernetes.services.nth(1).unwrap().to_string(), "10.96.0.1");
    assert_eq!(kubernetes.domain.as_str(), "cluster.local");
    let hosts: Vec<_> = cluster
        .hosts()
        .map(|(_, host)| format!("{} {}", host.name, host.address))
        .collect();
    assert_eq!(
        hosts,
        ["cp-1 192.0.2.10", "w-1 192.0.2.21", "w-2 192.0.2.22"]
    );
    let config = &cluster.pools["workers"].config;
    assert_eq!(config.sysctls["vm.max_map_count"].value, "262144");
    let motd = &config.files["/etc/motd"];
    assert_eq!((bytes(motd), motd.mode.bits()), (&b"hello\n"[..], 0o644));
    assert_eq!(
        (motd.origin.key.as_str(), motd.origin.line),
        ("pools.workers.files.\"/etc/motd\"", 39)
    );
}

#[test]
fn comments_order_and_defaults_leave_no_trace() {
    let terse = r#"
        # The same cluster.
        [pools.workers]
        files."/etc//motd" = { text = "hello\n", owner = "root:root" }
        sysctls."vm.max_map_count" = "262144"
        taints = ["dedicated=batch:NoSchedule", "dedicated=batch:NoSchedule"]
        labels.tier = "general"
        hosts = { w-2 = { address = "192.0.2.22" }, w-1 = "192.0.2.21" }
        image = "node"
        role = "worker"
        [images.node]
        files."/etc/issue" = { text = "Built by kbuild\n", mode = "644" }
        packages = ["nfs-common"]
        recipes = ["kubernetes"]
        slot_size = "2048MiB"
        [pools.control]
        hosts.cp-1 = "192.0.2.10"
        role = "control-plane"
        image = "node"
        [network]
        nodes = "192.0.2.0/24"
        [ignition]
        version = "3.3"
        [sources]
        kubernetes = ["conda-forge", "release"]
        [cluster]
        kubernetes = "v1.34"
        name = "demo"
        domain = "cluster.local"
    "#;
    let json = |cluster| serde_json::to_string(&cluster).unwrap();
    assert_eq!(valid(terse), valid(DEMO));
    assert_eq!(json(valid(terse)), json(valid(DEMO)));
}

#[test]
fn a_bom_and_crlf_read_like_a_clean_file() {
    let clean = with(
        "units.\"a.service\".text = '''\n[Unit]\nA=b\n'''\nfiles.\"/etc/a\".text = \"a\\r\\nb\"",
    );
    let cluster = valid(&format!("\u{feff}{}", clean.replace('\n', "\r\n")));
    assert_eq!(cluster, valid(&clean));
    let config = &cluster.pools["workers"].config;
    assert_eq!(
        bytes(&config.files["/etc/systemd/system/a.service"]),
        b"[Unit]\nA=b\n"
    );
    assert_eq!(bytes(&config.files["/etc/a"]), b"a\r\nb");
}

#[test]
fn only_the_name_is_required() {
    assert_eq!(valid("cluster.name = 'a'").kubernetes, None);
    let plain = valid(
        r#"cluster.name = "a"
        network.nodes = "10.0.0.0/8"
        ssh.port = 2200
        [pools.p]
        role = "plain"
        files."/usr/bin/tool".source = "tool"
        hosts = { a = "DB.example.com", b = "127.0.0.1", c = { address = "127.0.0.1", port = 22 }, d = "::1" }"#,
    );
    let hosts: Vec<_> = plain
        .hosts()
        .map(|(_, host)| format!("{} {}", host.address, host.port.unwrap()))
        .collect();
    assert_eq!(
        hosts,
        [
            "db.example.com 2200",
            "127.0.0.1 2200",
            "127.0.0.1 22",
            "::1 2200"
        ]
    );
    assert_eq!(
        bytes(&plain.pools["p"].config.files["/usr/bin/tool"]),
        b"tool"
    );
}

#[test]
fn modes_are_octal_and_keep_their_special_bits() {
    for (written, bits) in [
        ("'644'", 0o644),
        ("'0644'", 0o644),
        ("0o644", 0o644),
        ("0o0", 0),
        ("'4750'", 0o4750),
    ] {
        let cluster = valid(&edited("\"0644\"", written));
        assert_eq!(
            cluster.pools["workers"].config.files["/etc/motd"]
                .mode
                .bits(),
            bits
        );
    }
}

#[test]
fn a_path_may_start_like_another() {
    let cluster = valid(&with(
        "files.'/opt/kit'.text = ''\nfiles.'/opt/kit2/run.conf'.text = ''",
    ));
    assert_eq!(cluster.pools["workers"].config.files.len(), 3);
}

#[test]
fn taints_may_share_a_key() {
    let taints = ["gpu:NoSchedule", "team=ml:NoSchedule", "team=ml:NoExecute"];
    let cluster = valid(&edited(
        "[\"dedicated=batch:NoSchedule\"]",
        &format!("{taints:?}"),
    ));
    let read: Vec<_> = cluster.pools["workers"]
        .taints
        .iter()
        .map(ToString::to_string)
        .collect();
    assert_eq!(read, taints);
}

#[test]
fn labels_know_whether_a_kubelet_may_set_them() {
    for (key, may) in [
        ("node-role.kubernetes.io/batch", false),
        ("app.kubernetes.io/part", false),
        ("k8s.io/a", false),
        ("node.kubernetes.io/tier", true),
        ("a.kubelet.kubernetes.io/b", true),
        ("topology.kubernetes.io/zone", true),
        ("notkubernetes.io/a", true),
        ("tier", true),
    ] {
        let cluster = valid(&edited("tier = \"general\"", &format!("'{key}' = ''")));
        let labels: Vec<_> = cluster.pools["workers"]
            .labels
            .keys()
            .map(Label::kubelet_may_set)
            .collect();
        assert_eq!(labels, [may], "{key}");
    }
}

#[test]
fn uncommon_ssh_keys_are_kept() {
    let keys = [
        ssh_key("ssh-rsa", &[b"e", b"n"]) + " a comment with spaces",
        ssh_key(
            "sk-ecdsa-sha2-nistp256@openssh.com",
            &[b"nistp256", b"q", b"ssh:"],
        ),
    ];
    let cluster = valid(&edited(
        "authorized_keys = []",
        &format!("authorized_keys = {keys:?}"),
    ));
    assert!(
        cluster
            .ssh
            .authorized_keys
            .iter()
            .map(ToString::to_string)
            .eq(keys)
    );
}

#[test]
fn images_take_all_repositories_unless_they_choose() {
    let cluster = valid(
        r#"cluster.name = "a"
        sources.agent = { arm64 = "agent" }
        repositories.flat = { url = "file:///srv/apt/", suite = "./", key = "flat.gpg" }
        repositories.own = { url = "https://apt.example.com", suite = "trixie", key = "own.asc" }
        images.all = { packages = ["zsh", "curl=8.14.1-2"], kernel_args = ['a="b c"'] }
        images.one = { repositories = ["own"], arch = "arm64", disk_size = "20GiB" }"#,
    );
    let (all, one) = (&cluster.images["all"], &cluster.images["one"]);
    assert_eq!((all.repositories.len(), one.repositories.len()), (2, 1));
    assert_eq!(all.packages[0].version.as_deref(), Some("8.14.1-2"));
    assert_eq!(one.disk_size.unwrap().bytes(), 20 << 30);
    assert!(cluster.sources.agent.keys().eq(&[Arch::Arm64]));
    let (flat, own) = (&cluster.repositories["flat"], &cluster.repositories["own"]);
    assert_eq!(
        (flat.url.as_str(), flat.components.len()),
        ("file:///srv/apt", 0)
    );
    assert_eq!(
        (&*own.key, own.components[0].as_str()),
        (&b"own.asc"[..], "main")
    );
}

#[test]
fn an_ipv6_endpoint_has_brackets() {
    let cluster = valid(
        r#"cluster = { name = "a", kubernetes = "1.30" }
        network = { pods = "fd00:1::/56", services = "fd00:2::/112" }
        pools.c = { role = "control-plane", hosts.c = "2001:db8::1" }"#,
    );
    let endpoint = cluster.kubernetes.unwrap().endpoint.unwrap();
    assert_eq!(endpoint.to_string(), "https://[2001:db8::1]:6443");
    assert_eq!(endpoint.to_string().parse(), Ok(endpoint));
}

#[test]
fn doubtful_counts_only_warn() {
    for (spec, cause) in [
        (
            edited("cp-1 =", "cp-2 = '192.0.2.11', cp-1 ="),
            "2 etcd members",
        ),
        (with("[pools.etcd]\nrole = 'etcd'"), "without any etcd host"),
        (
            with("[pools.p]\nrole = 'plain'\nlabels.a = 'b'"),
            "run no kubelet",
        ),
    ] {
        let Checked {
            value: Some(_),
            diagnostics,
        } = check(&spec)
        else {
            panic!("{spec}")
        };
        let [found] = &diagnostics[..] else {
            panic!("{diagnostics:#?}")
        };
        assert!(
            found.severity == Severity::Warning && found.cause.contains(cause),
            "{found:#?}"
        );
    }
}

#[test]
fn five_thousand_hosts_need_a_wider_pod_range() {
    let hosts: Vec<_> = (0..5000)
        .map(|n| format!("w-{n} = '172.16.{}.{}'", n / 250, n % 250 + 1))
        .collect();
    let outside = edited(
        "w-1 = \"192.0.2.21\", w-2 = \"192.0.2.22\"",
        &hosts.join(", "),
    );
    assert_eq!(check(&outside).diagnostics.len(), 5001);
    let spec = outside.replace("nodes =", "# nodes =");
    assert!(only_error(&spec).remedy.contains("/11"));
    assert_eq!(
        valid(&spec.replace("10.244.0.0/16", "10.128.0.0/11"))
            .hosts()
            .count(),
        5001
    );
}
