//! `kbuild hosts` and `kbuild machines`, for listed hosts.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::reapply::sshd::{self, PORT, Sshd};
use crate::support::{Project, Ran};

fn cli(project: &Project, line: &str) -> Ran {
    project.kbuild(&Vec::from_iter(line.split(' ')))
}

/// Each machine of `hosts --json` with those of `keys` that it has, and `|` before the idle ones.
fn listing(ran: Ran, keys: &[&str]) -> String {
    let all = ran.ok().json();
    let row = |row: &Value| {
        let cells = keys.iter().filter_map(|key| row[key].as_str());
        Vec::from_iter(row["name"].as_str().into_iter().chain(cells)).join(":")
    };
    let rows = |list: &Value| Vec::from_iter(list.as_array().into_iter().flatten().map(row));
    [rows(&all["hosts"]), vec!["|".into()], rows(&all["idle"])]
        .concat()
        .join(" ")
}

fn states(project: &Project) -> String {
    listing(cli(project, "hosts --json"), &["state", "order"])
}

#[test]
#[ignore = "needs tests/run"]
fn the_record_follows_each_verb_on_machines_that_are_off() {
    let project = Project::new(
        "cluster.name = 'demo'\nssh.port = 1\n[images.node]\n\
         [pools.rack]\nrole = 'plain'\nimage = 'node'\ninventory = 'hosts.csv'\n\
         [pools.other]\nrole = 'plain'\nhosts.x = '127.0.0.9'\n",
    );
    let rows = "name,mac,address,spare\na,525400000001,127.0.0.1\n\
                b,525400000002,127.0.0.2,yes\nc,525400000003,127.0.0.3,yes\n";
    project.write("hosts.csv", rows);
    for (line, cause) in [
        ("machines delete a", "add --yes"),
        ("machines delete aa --yes", "not a listed machine"),
        ("machines delete x --wipe --yes", "no `mac`"),
        ("machines detach b --yes", "b is spare"),
        ("machines destroy --yes", "--pool"),
        ("machines destroy --pool rak --yes", "did you mean \"rack\""),
        ("machines power a", "no `bmc`"),
    ] {
        cli(&project, line).exits(2).says(&[cause]);
    }
    cli(&project, "machines destroy --pool rack --dry-run").ok();
    assert!(!project.path("kbuild.machines").exists());

    let detached = cli(&project, "machines detach A --yes --json").ok().json();
    assert_eq!(detached["machines"][1]["name"], "b");
    assert_eq!(detached["next"], json!(["kbuild serve"]));
    for (verb, after) in [
        ("detach a", "x b | a:detached c:spare"),
        ("delete a --wipe", "x b | a:deleted:wipe c:spare"),
        ("restore a", "x a b | c:spare"),
        ("install c --overwrite", "x a b | c:spare:overwrite"),
        ("install c --cancel", "x a b | c:spare"),
        ("delete a --reinstall", "x b | a:deleted:install c:spare"),
        ("install a --cancel", "x b | a:deleted c:spare"),
        (
            "destroy --pool rack --reinstall",
            "x | a:deleted:install b:deleted:install c:spare:install",
        ),
    ] {
        cli(&project, &format!("machines {verb} --yes")).ok();
        assert_eq!(states(&project), after, "{verb}");
    }
    let table = cli(&project, "hosts").ok().text();
    assert!(table.contains("STATE    ORDER") && table.contains("spare    install"));
    // What `serve` writes when the orders are carried out.
    let record = project.read("kbuild.machines");
    assert_eq!(record.matches("order_id").count(), 3);
    assert!(record.contains("ordered_for = \"52:54:00:00:00:03\""));
    let done = record.replace("order = \"install\"", "stage = \"installed\"");
    project.write("kbuild.machines", done);
    assert_eq!(states(&project), "x a b | c:spare");

    // It has served, and its silence does not show that it has stopped.
    for stage in ["installed", "entrusted"] {
        project.write(
            "kbuild.machines",
            format!("version = 1\nmachines.a.stage = '{stage}'"),
        );
        (cli(&project, "machines install a --yes").exits(1)).says(&["cannot tell"]);
    }

    let wiped = "version = 1\nmachines.a = { duty = 'deleted', stage = 'wiped' }";
    project.write("kbuild.machines", wiped);
    cli(&project, "machines delete a --wipe --yes").ok();
    assert_eq!(states(&project), "x | a:deleted b:spare c:spare");
    cli(&project, "machines restore a --yes").ok();
    assert_eq!(states(&project), "x | a:deleted:install b:spare c:spare");
}

#[test]
fn the_last_server_and_the_endpoints_host_are_refused_with_no_host_asked() {
    let project = Project::new(include_str!("../../../src/spec/tests/demo.toml"));
    for verb in ["delete cp-1", "detach cp-1", "destroy --pool control"] {
        let ran = cli(&project, &format!("machines {verb} --force"));
        ran.exits(1).says(&["last API server"]);
    }
    project.edit("cp-1 = ", "cp-2 = '192.0.2.11', cp-1 = ");
    (cli(&project, "machines delete cp-1").exits(1)).says(&["`cluster.endpoint`"]);
    assert!(!project.path("kbuild.machines").exists());
}

mod full {
    use super::*;
    use crate::trial::{Trial, eventually, with_example_image};

    #[test]
    #[ignore = "needs tests/run --full"]
    fn hosts_asks_only_those_that_are_pinned_and_a_spare_gets_its_config() {
        let project = Project::empty();
        let key = sshd::keygen(&project.path("id"));
        let (one, two) = (Sshd::start(&key), Sshd::start(&key));
        let spec = format!(
            "cluster.name = 'demo'\nssh = {{ identity = 'id', port = {PORT} }}\n\
             [pools.p]\nrole = 'plain'\nfiles.'/etc/word'.text = 'old'\nhosts.one = '{}'\n\
             hosts.two = {{ address = '{}', spare = true }}\n",
            one.address, two.address
        );
        project.write("kbuild.toml", spec);
        assert_eq!(states(&project), "one | two:spare");
        assert!(!project.path("kbuild.known_hosts").exists());
        cli(&project, "ssh two -- true").ok();
        let pins = project.read("kbuild.known_hosts");
        assert_eq!(states(&project), "one | two:spare");
        assert_eq!(project.read("kbuild.known_hosts"), pins);

        project.write(
            "kbuild.machines",
            "version = 1\nmachines.one.order = 'install'",
        );
        (cli(&project, "reapply --yes").exits(1)).says(&["one is yet to be installed"]);
        project.write("kbuild.machines", "version = 1");
        cli(&project, "reapply --yes").ok();
        assert_eq!(states(&project), "one:ready | two:spare");
        project.edit("'old'", "'new'");
        assert_eq!(states(&project), "one:out-of-date | two:spare");
        let offline = listing(cli(&project, "hosts --json --offline"), &["state"]);
        assert_eq!(offline, "one | two:spare");

        cli(&project, "machines detach one --yes").ok();
        assert_eq!(states(&project), "two:ready | one:detached");
        assert_eq!(cli(&project, "ssh one -- cat /etc/word").ok().text(), "old");
        drop(two);
        assert_eq!(states(&project), "two:unreachable | one:detached");
        project.edit("identity = 'id'", "identity = 'none'");
        cli(&project, "hosts").ok().says(&["no host was asked"]);
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn hosts_gives_up_on_one_that_never_speaks() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = silent.local_addr().unwrap().port();
        let project = Project::new(&format!(
            "cluster.name = 'demo'\nssh.port = {port}\n\
             pools.p = {{ role = 'plain', hosts.one = '127.0.0.1' }}\n"
        ));
        let key = sshd::keygen(&project.path("id"));
        project.write("kbuild.known_hosts", format!("one.demo {key}"));
        assert_eq!(states(&project), "one:unreachable |");
    }

    const POOLS: &str = "[pools.control]\nrole = 'control-plane'\nimage = 'node'\n\
        hosts = { cp-1 = '192.0.2.11', cp-2 = '192.0.2.12', cp-3 = '192.0.2.13' }\n\
        [pools.workers]\nrole = 'worker'\nimage = 'node'\ndrain_timeout = '15s'\n\
        hosts.w-1 = { address = '192.0.2.21' }\nhosts.w-2 = { address = '192.0.2.22' }\n";

    fn inside(trial: &Trial, line: &str) -> Ran {
        eprintln!("{line}");
        trial.run(&Vec::from_iter(line.split(' ')))
    }

    fn members(trial: &Trial) -> String {
        let list = "etcdctl --endpoints https://127.0.0.1:2379 \
            --cacert /etc/kubernetes/pki/etcd-ca.crt \
            --cert /var/lib/kubernetes/pki/etcd-healthcheck-client.crt \
            --key /etc/kubernetes/pki/etcd-healthcheck-client.key \
            member list | cut -d, -f3 | sort | xargs";
        trial.ssh("cp-1", list).ok().text().trim().into()
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn machines_leave_a_running_cluster_and_return_but_never_break_its_quorum() {
        let trial = with_example_image("endpoint = 'https://192.0.2.100:6443'", POOLS);
        let run = |line: &str| inside(&trial, line);
        let verb = |line: &str| run(&format!("kbuild machines {line} --yes"));
        let hosts = || listing(run("kbuild hosts --json"), &["state", "node", "order"]);
        let await_hosts = |part: &str| eventually(part, || hosts().contains(part));
        trial.up(&["--no-apply"]).ok();
        (trial.project).edit("'192.0.2.22'", "'192.0.2.22', spare = true");
        run("kbuild reapply --yes").ok();
        await_hosts("cp-3:ready:ready w-1:ready:ready | w-2:spare:absent");

        let pod = "kubectl run held --image=localhost/kbuild/pause:1 --overrides={\"spec\":{\"nodeName\":\"w-1\"}}";
        eventually("a pod", || run(pod).code == Some(0));
        run("kubectl wait --for=condition=Ready pod/held --timeout=200s").ok();
        run("kubectl create pdb held --selector=run=held --min-available=1").ok();
        (verb("delete w-1").exits(1)).says(&["default/held", "--no-drain"]);
        let cordon = run("kubectl get node w-1 -o jsonpath={.spec.unschedulable}");
        assert_eq!(cordon.ok().text(), "");

        verb("detach w-1").ok();
        await_hosts("w-2:ready:ready | w-1:detached:ready");
        run("kubectl wait --for=condition=Ready pod/held").ok();
        run("kbuild plan --exit-code").ok();
        run("kubectl delete pdb held").ok();
        verb("delete w-1").ok();
        (run("kubectl get pod held").exits(1)).says(&["NotFound"]);
        trial.reboot("w-1");
        let is_kept_off = "systemctl show kubelet -p ConditionResult -p ConditionTimestamp \
            | xargs | grep 'Result=no.*Timestamp=.'";
        trial.wait_for("w-1", is_kept_off);
        assert!(hosts().ends_with("| w-1:deleted:absent"));

        trial.kbuild(&["stop", "cp-3"]).ok();
        for line in ["delete cp-2 --force", "detach cp-2 --force"] {
            (verb(line).exits(1)).says(&["nothing was changed", "quorum"]);
        }
        assert_eq!(members(&trial), "cp-1 cp-2 cp-3");
        (verb("delete cp-3").ok()).says(&["could not be stopped", "kbuild reapply"]);
        assert_eq!(members(&trial), "cp-1 cp-2");
        trial.kbuild(&["start", "cp-3"]).ok();
        trial.wait_for("cp-3", "journalctl -u kubelet | grep 'machine was deleted'");
        assert!(hosts().contains("cp-3:deleted:absent"));
        verb("delete cp-3").ok();
        trial
            .ssh("cp-3", "! pidof kubelet kube-apiserver etcd")
            .ok();

        verb("detach cp-2").ok();
        assert_eq!(members(&trial), "cp-1");
        (verb("destroy --pool control --force").exits(1)).says(&["last API server"]);
        verb("restore cp-3").ok();
        assert_eq!(members(&trial), "cp-1 cp-3");
        run("kbuild reapply --yes").ok();
        run("kbuild plan --exit-code").ok();
        await_hosts("cp-1:ready:ready cp-3:ready:ready");

        for last in ["21", "22"] {
            let address = format!("'192.0.2.{last}'");
            (trial.project).edit(
                &address,
                &format!("{address}, mac = '52:54:00:00:00:{last}'"),
            );
        }
        (verb("install w-2 --force").exits(1)).says(&["in service"]);
        (verb("destroy --pool workers --wipe").ok()).says(&["boot w-2 from the network"]);
        assert!(hosts().ends_with("w-1:deleted:absent:wipe w-2:deleted:absent:wipe"));
        trial.ssh("w-2", "! pidof kubelet").ok();
        run("kbuild plan --exit-code").ok();
    }
}
