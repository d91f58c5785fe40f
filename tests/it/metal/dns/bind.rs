//! Updates by RFC 2136, against BIND on loopback.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Child;

use super::{NO_CHANGE, RECORDS, SPEC, dns};
use crate::support::{KBUILD, Project, Ran, run};
use crate::trial::eventually;

const UPDATE: u8 = 5;
const HEAD: &str = "$TTL 60\n@ SOA localhost. root.localhost. 1 1h 1h 1w 60\n@ NS localhost.\n";

struct Bind {
    files: Project,
    port: u16,
    process: Child,
}

impl Bind {
    fn start(records: &str) -> Self {
        let files = Project::empty();
        let free = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
        let port = free.unwrap().port();
        files.write("key", new_key(&files, "kbuild"));
        files.write("zone", format!("{HEAD}{records}"));
        let config = format!(
            r#"include "key"; controls {{}};
            options {{
                directory "."; pid-file none; session-keyfile none; recursion no; notify no;
                dnssec-validation no; querylog yes; allow-transfer {{ 127.0.0.2; }};
                listen-on port {port} {{ 127.0.0.1; }}; listen-on-v6 {{ none; }};
            }};
            zone "example.com" {{
                type primary; file "zone";
                update-policy {{ grant kbuild subdomain demo.example.com A AAAA TXT; }};
            }};"#
        );
        files.write("named.conf", config);
        let mut named = files.command("named");
        named.args(["-g", "-n", "1", "-c", "named.conf"]);
        named.stderr(File::create(files.path("log")).unwrap());
        let process = named.spawn().unwrap();
        let mut bind = Self {
            files,
            port,
            process,
        };
        eventually("BIND runs", || {
            let log = bind.files.read("log");
            assert!(bind.process.try_wait().unwrap().is_none(), "{log}");
            log.contains(" running\n")
        });
        bind
    }

    /// A checkout of `spec`, which ends in its `[dns]` table.
    fn project(&self, spec: &str) -> Project {
        let port = self.port;
        let keys = format!("updates = 'rfc2136'\nserver = '127.0.0.1:{port}'\nkey = 'tsig'\n");
        let project = Project::new(&format!("{spec}{keys}"));
        set_key(&project, &self.files.read("key"));
        project
    }

    /// The zone's records of these kinds, sorted. kbuild's own address may not transfer it.
    fn records(&self, kinds: &[&str]) -> String {
        let mut dig = self.files.command("dig");
        dig.args([
            "-r",
            "-b",
            "127.0.0.2",
            "@127.0.0.1",
            "-p",
            &self.port.to_string(),
        ]);
        let all = run(dig.args(["+noall", "+answer", "example.com", "AXFR"])).ok();
        let all = all.text();
        let rows = all.lines().map(|it| Vec::from_iter(it.split_whitespace()));
        let rows = rows.filter(|row| kinds.contains(&row[3]));
        let mut lines = Vec::from_iter(rows.map(|row| row.join("\t") + "\n"));
        lines.sort();
        lines.concat()
    }

    fn addresses(&self) -> String {
        self.records(&["A", "AAAA"])
    }

    fn update(&self, line: &str) {
        let script = format!(
            "server 127.0.0.1 {}\nzone example.com\n{line}\nsend\n",
            self.port
        );
        self.files.write("script", script);
        run(self
            .files
            .command("nsupdate")
            .args(["-v", "-k", "key", "script"]))
        .ok();
    }

    fn logged(&self, text: &str) -> usize {
        self.files.read("log").matches(text).count()
    }
}

impl Drop for Bind {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn new_key(project: &Project, name: &str) -> String {
    run(project.command("tsig-keygen").arg(name)).ok().text()
}

fn set_key(project: &Project, key: &str) {
    project.write("key", key);
    (project.kbuild(&["secret", "set", "tsig", "--from-file", "key"])).ok();
}

#[test]
#[ignore = "needs tests/run"]
fn records_follow_the_spec_and_foreign_ones_stay() {
    let bind = Bind::start("www A 192.0.2.80\nw-1.demo TXT rack-4\n");
    let www = "www.example.com.\t60\tIN\tA\t192.0.2.80\n";
    let project = bind.project(SPEC);
    project.kbuild(&["dns", "plan", "--exit-code"]).exits(3);
    assert_eq!(bind.addresses(), www);
    assert!(dns(&project, "apply").contains("add cp-1.demo.example.com 192.0.2.10\n"));
    assert_eq!(bind.addresses(), format!("{RECORDS}{www}"));
    assert!(bind.logged("updating zone") > 0);

    // Another checkout knows from the zone alone what is kbuild's.
    let has_updated = Cell::new(false);
    let again = apply_through(&bind, |opcode| {
        has_updated.set(has_updated.get() || opcode == UPDATE);
        0
    });
    assert_eq!(again.ok().text(), NO_CHANGE);
    assert!(!has_updated.get());

    bind.update("update add w-1.demo.example.com 300 A 192.0.2.99");
    bind.update("update delete api.demo.example.com A");
    project.edit(", w-1 = \"192.0.2.21\"", "");
    project.edit("2001:db8::6", "192.0.2.6");
    project.edit("[dns]", "[dns]\nttl = 30");
    dns(&project, "apply");
    let foreign = format!("w-1.demo.example.com.\t300\tIN\tA\t192.0.2.99\n{www}");
    assert_eq!(bind.addresses(), super::records(&project) + &foreign);

    project
        .kbuild(&["dns", "destroy"])
        .exits(2)
        .says(&["--yes"]);
    dns(&project, "destroy");
    assert_eq!(bind.addresses(), foreign);
    let note = "w-1.demo.example.com.\t60\tIN\tTXT\t\"rack-4\"\n";
    assert_eq!(bind.records(&["TXT"]), note);
}

#[test]
#[ignore = "needs tests/run"]
fn a_name_that_is_taken_stops_every_change() {
    let bind = Bind::start("cp-1.demo A 192.0.2.10\nsix.demo CNAME example.net.\n");
    let project = bind.project(SPEC);
    let names = "cp-1.demo.example.com, six.demo.example.com";
    (project.kbuild(&["dns", "apply"]).exits(1)).says(&[names, "delete those"]);
    assert_eq!(bind.logged("updating zone"), 0);
}

#[test]
#[ignore = "needs tests/run"]
fn many_hosts_come_and_go_under_a_wildcard() {
    let bind = Bind::start("*.demo A 192.0.2.80\n*.demo TXT any\n");
    let before = bind.records(&["A", "TXT"]);
    let hosts = (1..=150).map(|n| format!("hosts.h{n} = '198.51.100.{n}'\n"));
    let pool = format!(
        "[pools.many]\nrole = 'plain'\n{}[dns]",
        String::from_iter(hosts)
    );
    let many = bind.project(&SPEC.replace("[dns]", &pool));
    dns(&many, "apply");
    assert_eq!(bind.addresses().lines().count(), 156);
    assert_eq!(dns(&many, "apply"), NO_CHANGE);
    dns(&bind.project(SPEC), "apply");
    let wildcard = "*.demo.example.com.\t60\tIN\tA\t192.0.2.80\n";
    assert_eq!(bind.addresses(), format!("{wildcard}{RECORDS}"));
    dns(&many, "destroy");
    assert_eq!(bind.records(&["A", "TXT"]), before);
}

#[test]
#[ignore = "needs tests/run"]
fn plan_shows_and_reapply_carries_out_but_not_offline_or_in_a_trial() {
    let bind = Bind::start("");
    let spec =
        "cluster.name = 'demo'\n[dns]\nzone = 'example.com'\napi_addresses = ['192.0.2.9']\n";
    let project = bind.project(spec);
    let trial = project.outside("trial");
    fs::create_dir(&trial).unwrap();
    fs::write(trial.join("id"), "").unwrap();
    for (args, code) in [
        (&["plan"][..], 0),
        (&["reapply"], 0),
        (&["dns", "apply"], 2),
    ] {
        run(project.command(KBUILD).args(args).arg("--offline")).exits(code);
        run(project
            .command(KBUILD)
            .args(args)
            .env("KBUILD_TRIAL", &trial))
        .exits(code);
    }
    assert_eq!(bind.logged("query:"), 0);

    let plan = project.kbuild(&["plan", "--exit-code", "--out", "saved"]);
    assert!(
        plan.exits(3)
            .text()
            .contains("dns:\n  add api.demo.example.com 192.0.2.9")
    );
    assert!(bind.logged("query:") > 0 && bind.addresses().is_empty());
    project.kbuild(&["reapply", "saved"]).ok();
    assert_eq!(bind.addresses(), super::records(&project));
    project.kbuild(&["plan", "--exit-code"]).ok();

    bind.update("update add api.demo.example.com 300 A 192.0.2.99");
    (project.kbuild(&["reapply"]).exits(1)).says(&["did not make", "No host was changed"]);
    (project.kbuild(&["reapply", "--force"]).ok()).says(&["DNS records are left out"]);
    assert_eq!(bind.addresses().lines().count(), 2);
}

#[test]
#[ignore = "needs tests/run"]
fn the_apis_name_waits_for_the_hosts_before_it_moves_to_a_floating_address() {
    let bind = Bind::start("");
    // No ssh server listens for this host, so no rollout ends well.
    let project = bind.project(
        "images.node.recipes = ['kubernetes']
        [pools.control]
        role = 'control-plane'
        image = 'node'
        hosts.cp-1 = { address = '127.0.0.1', port = 9 }
        [cluster]
        name = 'demo'
        kubernetes = '1.34'
        endpoint = 'https://api.demo.example.com:6443'
        [dns]
        zone = 'example.com'\n",
    );
    dns(&project, "apply");
    let before = bind.addresses();
    project.edit("[dns]", "floating_address = '192.0.2.100'\n[dns]");
    for more in [&["--host", "cp-1"][..], &[]] {
        run(project
            .command(KBUILD)
            .args(["reapply", "--force"])
            .args(more))
        .exits(1);
        assert_eq!(bind.addresses(), before);
    }
    assert!(dns(&project, "plan").contains("→ 192.0.2.100"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_wrong_key_or_zone_is_explained() {
    let bind = Bind::start("");
    let project = bind.project(SPEC);
    let fails = |cause| project.kbuild(&["dns", "apply"]).exits(1).says(&[cause]);
    for (key, cause) in [
        (new_key(&project, "kbuild"), "another secret"),
        (new_key(&project, "other"), "knows no hmac-sha256 key other"),
        ("c2VjcmV0".into(), "tsig-keygen"),
    ] {
        set_key(&project, &key);
        assert!(!fails(cause).stderr.contains("c2VjcmV0"));
    }
    let saved = format!("\u{feff}# ours\n{}", bind.files.read("key")).replace('\n', "\r\n");
    set_key(&project, &saved);
    project.edit("[dns]", "[dns]\ndomain = 'example.com'");
    fails("refused the update");
    project.edit("domain = 'example.com'", "");
    project.edit("example.com", "example.org");
    fails("does not answer for");
}

fn message(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut bytes = vec![0; 2];
    stream.read_exact(&mut bytes).ok()?;
    bytes.resize(2 + usize::from(u16::from_be_bytes([bytes[0], bytes[1]])), 0);
    stream.read_exact(&mut bytes[2..]).ok().map(|()| bytes)
}

/// Runs `dns apply` through a relay. `meddle` gets each request's opcode before BIND sees that, and
/// says which bits to flip among the flags of its answer.
fn apply_through(bind: &Bind, meddle: impl Fn(u8) -> u8) -> Ran {
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let (project, address) = (bind.project(SPEC), relay.local_addr().unwrap());
    project.edit(&format!("127.0.0.1:{}", bind.port), &address.to_string());
    std::thread::scope(|scope| {
        let ran = scope.spawn(|| {
            let ran = project.kbuild(&["dns", "apply"]);
            TcpStream::connect(address).unwrap();
            ran
        });
        for client in relay.incoming() {
            let (mut client, mut is_used) = (client.unwrap(), false);
            let mut server = TcpStream::connect(("127.0.0.1", bind.port)).unwrap();
            while let Some(request) = message(&mut client) {
                let flipped = meddle(request[4] >> 3);
                server.write_all(&request).unwrap();
                let mut answer = message(&mut server).unwrap();
                answer[5] ^= flipped;
                client.write_all(&answer).unwrap();
                is_used = true;
            }
            if !is_used {
                break;
            }
        }
        ran.join().unwrap()
    })
}

#[test]
#[ignore = "needs tests/run"]
fn a_changed_answer_or_a_race_changes_nothing() {
    let bind = Bind::start("");
    (apply_through(&bind, |_| 3).exits(1)).says(&["signature is wrong"]);
    let raced = apply_through(&bind, |opcode| {
        if opcode == UPDATE {
            bind.update("update add w-1.demo.example.com 60 A 192.0.2.99");
        }
        0
    });
    raced.exits(1).says(&["changed since it was read"]);
    let only = "w-1.demo.example.com.\t60\tIN\tA\t192.0.2.99\n";
    assert_eq!(bind.records(&["A", "AAAA", "TXT"]), only);
}
