//! `plan` and `reapply`, against real ssh servers.

mod claim;
pub mod rollout;
pub mod sshd;

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::support::{AGENT, KBUILD, Project, Ran, run};
use sshd::{ADMIN, GUEST, PORT, Sshd};

const MOTD: &str = "files.\"/etc/motd\" = { text = \"hello\\n\" }\n";
/// Awkward for a shell and for ssh's options.
const AWKWARD: &str = "it's 100%d \"odd\"";

/// A project in an awkwardly named folder, and `N` hosts that accept its key.
fn lab<const N: usize>() -> (Project, [Sshd; N]) {
    let mut project = Project::empty();
    project.dir = project.outside(AWKWARD);
    fs::create_dir(&project.dir).unwrap();
    let key = sshd::keygen(&project.path("id"));
    (project, [(); N].map(|()| Sshd::start(&key)))
}

/// A spec whose pool `web` has the hosts `h0`, `h1`…, and ends with `config`.
fn write_spec(project: &Project, ssh: &str, addresses: &[Ipv4Addr], config: &str) {
    let hosts = addresses.iter().enumerate();
    let hosts: String = hosts
        .map(|(n, a)| format!("hosts.h{n} = \"{a}\"\n"))
        .collect();
    let spec = format!(
        "[cluster]\nname = \"demo\"\n[ssh]\nidentity = \"id\"\nport = {PORT}\n{ssh}\n\
         [pools.web]\nrole = \"plain\"\n{hosts}{config}"
    );
    project.write("kbuild.toml", spec);
}

fn kbuild(project: &Project, args: &[&str]) -> Ran {
    let scratch = project.path("tmp");
    fs::create_dir_all(&scratch).unwrap();
    run(project.command(KBUILD).env("TMPDIR", scratch).args(args))
}

fn each(ran: &Ran, key: &str) -> Vec<Value> {
    let hosts = ran.json()["hosts"].as_array().unwrap().clone();
    hosts.iter().map(|host| host[key].clone()).collect()
}

#[track_caller]
fn actions(project: &Project, command: &str) -> Vec<Value> {
    each(&kbuild(project, &[command, "--json"]).ok(), "action")
}

#[test]
#[ignore = "needs tests/run"]
fn a_host_without_an_agent_is_planned_changed_and_let_go() {
    let (project, [host]) = lab();
    host.sh("echo theirs >/etc/motd; echo 'printf noise; echo more >&2' >/root/.bashrc");
    let config = format!(
        "{MOTD}sysctls = {{ \"vm.max_map_count\" = 262144 }}\n\
         units.\"a.service\" = {{ text = \"[Service]\\nExecStart=/bin/true\\n\" }}\n\
         files.\"/opt/kit/probe\" = {{ source = \"bytes\", mode = \"4750\", owner = \"root:{ADMIN}\" }}\n"
    );
    write_spec(&project, "", &[host.address], &config);
    let bytes = ["\u{feff} Grüße ✓\r\n\n\n".as_bytes(), b"\0\xff\x80"].concat();
    project.write("bytes", &bytes);
    let git = "git init -q && git add kbuild.toml && git -c user.name=a -c user.email=a@example.org commit -qm a && git rev-parse HEAD";
    let commit = run(project.command("sh").args(["-c", git])).ok().text();

    let before = host.written();
    let plan = kbuild(&project, &["plan", "--exit-code"]).exits(3).text();
    let taken = "take over /etc/motd (content): pools.web.files.\"/etc/motd\"";
    assert!(
        plan.contains(taken) && plan.contains("pools.web.sysctls"),
        "{plan}"
    );
    assert_eq!(host.written(), before);

    assert_eq!(actions(&project, "reapply"), ["write"]);
    assert_eq!(host.read("/etc/motd"), "hello\n");
    let sysctls = host.read("/etc/sysctl.d/90-kbuild.conf");
    assert_eq!(sysctls, "vm.max_map_count = 262144\n");
    assert!(
        host.read("/etc/systemd/system/a.service")
            .contains("ExecStart")
    );
    let probe = host.path("/opt/kit/probe");
    let meta = probe.metadata().unwrap();
    assert_eq!((meta.mode() & 0o7777, meta.gid()), (0o4750, 4101));
    assert_eq!(fs::read(probe).unwrap(), bytes);
    let status = host.sh("/var/cache/kbuild/agent-* status --json").json();
    assert_eq!(status["current"]["commit"], commit.trim());

    project.edit(
        "\"hello\\n\" }",
        "\"hello\\n\", mode = \"0644\" } # the default",
    );
    project.write("README", "unrelated");
    let (before, logins) = (host.written(), host.logins());
    kbuild(&project, &["plan", "--exit-code"]).ok();
    assert_eq!(actions(&project, "reapply"), ["none"]);
    assert_eq!((host.written(), host.logins()), (before, logins + 2));

    write_spec(&project, "", &[host.address], "");
    let done = kbuild(&project, &["reapply"]).ok().text();
    assert!(done.contains("restore /etc/motd") && done.contains("remove /opt/kit/probe"));
    assert_eq!(host.read("/etc/motd"), "theirs\n");
    assert!(!host.path("/opt/kit").exists());
}

#[test]
#[ignore = "needs tests/run"]
fn an_edit_that_keeps_size_and_time_reaches_only_its_pool() {
    let (project, [web, db]) = lab();
    let config = format!(
        "files.\"/etc/app\" = {{ source = \"app\" }}\n\
         [pools.zdb]\nrole = \"plain\"\nhosts.db = \"{}\"\n{MOTD}",
        db.address
    );
    write_spec(&project, "", &[web.address], &config);
    project.write("app", "one");
    assert_eq!(actions(&project, "reapply"), ["write", "write"]);
    assert_eq!(project.read("kbuild.known_hosts").lines().count(), 2);

    let time = project.path("app").metadata().unwrap().modified().unwrap();
    project.write("app", "two");
    let source = fs::File::open(project.path("app")).unwrap();
    source.set_modified(time).unwrap();
    let plan = kbuild(&project, &["plan", "--json"]).ok();
    assert_eq!(each(&plan, "action"), ["write", "none"]);
    let cause = "change /etc/app (content): pools.web.files.\"/etc/app\"";
    assert_eq!(each(&plan, "causes")[0][0], cause);
}

#[test]
#[ignore = "needs tests/run"]
fn other_users_go_through_sudo_and_the_agent_finds_somewhere_to_run() {
    let (project, [host]) = lab();
    write_spec(
        &project,
        &format!("user = \"{GUEST}\""),
        &[host.address],
        MOTD,
    );
    let refused = kbuild(&project, &["reapply"]).exits(1);
    refused.says(&["NOPASSWD", "a password is required"]);

    // An agent of another protocol, and nowhere to run a program but /var/tmp.
    host.sh("cp /bin/false /usr/bin/kbuild-agent
        for place in /var/cache /run /tmp; do mount -o remount,bind,noexec $place; done");
    project.edit(GUEST, ADMIN);
    assert_eq!(actions(&project, "reapply"), ["write"]);
    assert_eq!(host.path("/etc/motd").metadata().unwrap().uid(), 0);
    assert!(!host.written().contains("var/tmp/kbuild"));

    project.edit("[ssh]", "[sources]\nagent = \"id.pub\"\n[ssh]");
    let refused = kbuild(&project, &["plan"]).exits(1);
    refused.says(&["[sources] agent", "id.pub is not a program"]);
    fs::copy(AGENT, host.path("/usr/bin/kbuild-agent")).unwrap();
    assert_eq!(actions(&project, "plan"), ["none"]);
}

#[test]
#[ignore = "needs tests/run"]
fn changed_keys_are_refused_on_host_and_bastion_until_forgotten() {
    let (project, [host, bastion, inner]) = lab();
    let hops = [&bastion, &inner].map(|hop| format!("{GUEST}@{}:{PORT}", hop.address));
    let ssh = format!("bastion = \"{}\"", hops.join(","));
    write_spec(&project, &ssh, &[host.address], MOTD);
    assert_eq!(actions(&project, "reapply"), ["write"]);
    // To compare, to claim, to apply, to confirm, and to check its health.
    assert_eq!((bastion.logins(), inner.logins()), (5, 5));

    for (changed, alias) in [(&host, "h0.demo"), (&bastion, ".bastion.demo")] {
        changed.change_host_key();
        let (pins, logins) = (project.read("kbuild.known_hosts"), changed.logins());
        let refused = kbuild(&project, &["reapply"]).exits(1);
        let refused = refused.says(&[&format!("{alias} has changed")]);
        assert_eq!(project.read("kbuild.known_hosts"), pins);
        assert_eq!(changed.logins(), logins);
        let (_, forget) = refused.stderr.split_once("key with: ").unwrap();
        run(project.command("sh").args(["-c", forget])).ok();
        assert_eq!(actions(&project, "plan"), ["none"]);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn hosts_that_fail_are_left_as_they_were_while_other_new_ones_finish() {
    let (project, [foreign, full, good]) = lab();
    foreign.sh(r#"mkdir /etc/kbuild; echo '{"cluster":"other"}' >/etc/kbuild/identity.json"#);
    full.sh("echo theirs >/etc/motd; mount -t tmpfs -o size=4k none /srv; echo x >/srv/x");
    let addresses = [
        sshd::unused_address(),
        foreign.address,
        full.address,
        good.address,
    ];
    let config = format!("{MOTD}files.\"/srv/a\" = {{ text = \"a\" }}\n");
    write_spec(&project, "", &addresses, &config);

    kbuild(&project, &["plan", "--exit-code"]).exits(1);
    let done = kbuild(&project, &["reapply", "--json"]).exits(1);
    let done = done.says(&["Connection refused", "cluster \"other\"", "No space left"]);
    assert_eq!(each(&done, "action")[0], "unreachable");
    let failed: Vec<_> = each(&done, "error").iter().map(Value::is_string).collect();
    assert_eq!(failed, [true, true, true, false]);
    assert_eq!(good.read("/srv/a"), "a");
    assert_eq!(full.read("/etc/motd"), "theirs\n");
    assert!(!foreign.path("/var/lib/kbuild").exists());

    full.sh("rm /srv/x; mount -o remount,bind,ro /srv");
    let again = kbuild(&project, &["reapply", "--retry"]).exits(1);
    again.says(&["/srv/a: Read-only file system", "stay as they were"]);
    assert!(!full.written().contains(".kbuild-"));
}

#[test]
#[ignore = "needs tests/run"]
fn on_a_terminal_reapply_asks_first() {
    let (project, [host]) = lab();
    write_spec(&project, "", &[host.address], MOTD);
    for (answer, code) in [("n", 1), ("y", 0)] {
        let script = format!("echo {answer} | script -qec '\"$KBUILD\" reapply' /dev/null");
        let mut command = project.command("sh");
        let ran = run(command.env("KBUILD", KBUILD).args(["-c", &script])).exits(code);
        assert!(ran.text().contains("Apply these changes?"));
        assert_eq!(host.path("/var/lib/kbuild").exists(), code == 0);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn an_agent_that_arrives_damaged_is_neither_run_nor_kept() {
    let (project, [host]) = lab();
    write_spec(&project, "", &[host.address], MOTD);
    host.sh(
        r#"printf '#!/bin/sh\n/usr/bin/head "$@"; echo\n' >/usr/local/bin/head
        chmod +x /usr/local/bin/head"#,
    );
    let refused = kbuild(&project, &["reapply"]).exits(1);
    refused.says(&["cannot bring the agent", "arrived damaged"]);
    assert_eq!(host.sh("ls -A /var/cache/kbuild").text(), "");
}
