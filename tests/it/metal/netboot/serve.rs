//! A running `serve`, with curl, busybox's DHCP client and hand-made packets for machines.

use std::fs;
use std::net::UdpSocket;
use std::time::Duration;

use kbuild_agent::install::{Opener, Ticket};
use rustix::process::Signal;

use super::packets::{DISCOVER, REQUEST, option, packet};
use super::rack::{ALL_TO_STDERR, Net, hear};
use crate::background::Background;
use crate::images::EXAMPLE;
use crate::support::{KBUILD, Project, Ran, run, test_dir};

const HOSTS: &str = r#"hosts.w-1 = { address = "192.0.2.21", mac = "52:54:00:00:00:21" }
hosts.w-2 = { address = "192.0.2.22", mac = "52:54:00:00:00:22" }"#;
const FILE: &str = "http://192.0.2.1:8080/kbuild.efi";

struct Rack {
    project: Project,
    server: Net,
}

impl Rack {
    fn new(project: Project) -> Self {
        project.edit(
            r#"hosts = { w-1 = "192.0.2.21", w-2 = "192.0.2.22" }"#,
            HOSTS,
        );
        let server = Net::new();
        for (name, address) in [("rack", "192.0.2.1/24"), ("office", "198.51.100.1/24")] {
            let script = format!(
                "ip link add {name} address 02:00:00:00:00:01 up type bridge; ip address add {address} dev {name}"
            );
            server.shell(&script).ok();
        }
        Self { project, server }
    }

    fn machine(&self, bridge: &str, mac: u8, address: &str) -> Net {
        let net = Net::new();
        self.server
            .shell(&net.cable(&format!("{bridge}{mac}"), bridge, mac))
            .ok();
        net.take(address);
        net
    }

    fn serve(&self, args: &[&str]) -> Background {
        let mut command = self.project.command("sh");
        command
            .args(ALL_TO_STDERR)
            .args([KBUILD, "serve", "--interface=rack", "--no-join"])
            .args(args);
        let serve = self.server.within(|| Background::start(&mut command));
        hear(&serve, "Listening on rack");
        serve
    }

    fn curl(&self, from: &Net, args: &[&str]) -> Ran {
        from.within(|| {
            run(self
                .project
                .command("curl")
                .args(["-sS", "--fail-with-body"])
                .args(args))
        })
    }

    fn ticket(&self, program: &[u8]) -> Ticket {
        self.project.write("program", program);
        let words = ["-aom1", r#"{"version":1,"cluster":.*"#, "program"];
        Ticket::parse(&run(self.project.command("grep").args(words)).ok().stdout).unwrap()
    }

    fn post(&self, from: &Net, url: &str, body: &[u8]) -> Ran {
        self.project.write("body", body);
        self.curl(from, &["--data-binary", "@body", url])
    }
}

fn socket(net: &Net, port: u16) -> UdpSocket {
    let socket = net.within(|| UdpSocket::bind(("0.0.0.0", port))).unwrap();
    socket.set_broadcast(true).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    socket
}

fn ask(socket: &UdpSocket, packet: &[u8], to: &str) -> Vec<u8> {
    socket.send_to(packet, to).unwrap();
    let mut reply = vec![0; 1500];
    let length = socket.recv(&mut reply).unwrap();
    reply[..length].to_vec()
}

#[track_caller]
fn assert_heard_nothing(socket: &UdpSocket) {
    socket.set_nonblocking(true).unwrap();
    assert!(socket.recv(&mut [0; 1500]).is_err());
}

/// One story, since each start of `serve` reads the whole image.
#[test]
#[ignore = "needs tests/run"]
fn only_listed_machines_are_answered_and_secrets_go_out_once() {
    const ALL: &str = "255.255.255.255:67";
    let rack = Rack::new(EXAMPLE.warm_checkout());
    let project = &rack.project;
    let one = rack.machine("rack", 0x21, "192.0.2.121");
    let two = rack.machine("rack", 0x22, "192.0.2.122");
    let stranger = rack.machine("rack", 0x99, "192.0.2.199");
    let elsewhere = rack.machine("office", 0x21, "198.51.100.21");
    let serve = rack.serve(&[]);
    hear(&serve, "w-1, w-2 will have no default route");

    // Packets are answered in order, so the first answer shows that those before it got none.
    let (client, far) = (socket(&one, 68), socket(&elsewhere, 68));
    let discovery = packet(DISCOVER, 0x21, "PXEClient", 7, &[]);
    far.send_to(&discovery, ALL).unwrap();
    for (mac, arch) in [(0x99, 7), (0x22, 0), (0x22, 11)] {
        client
            .send_to(&packet(DISCOVER, mac, "PXEClient", arch, &[]), ALL)
            .unwrap();
    }
    let offer = ask(&client, &discovery, ALL);
    assert_eq!((offer[33], &offer[16..20]), (0x21, &[0; 4][..]));
    assert_eq!(option(&offer, 60), Some(&b"PXEClient"[..]));
    let reply = ask(
        &socket(&one, 4011),
        &packet(REQUEST, 0x21, "PXEClient", 7, &[]),
        "192.0.2.1:4011",
    );
    assert_eq!(option(&reply, 67), Some(&b"kbuild.efi\0"[..]));
    let offer = ask(&client, &packet(DISCOVER, 0x21, "HTTPClient", 16, &[]), ALL);
    assert!(offer[108..].starts_with(FILE.as_bytes()));
    drop(client);
    hear(&serve, "52:54:00:00:00:99 gets no answer");
    hear(&serve, "w-2: gets no answer: it boots in legacy BIOS mode");
    hear(&serve, "w-2: gets no answer: it is an arm64 machine");

    let (reader, read) = (socket(&stranger, 0), b"\0\x01kbuild.efi\0octet\0");
    reader.send_to(read, "192.0.2.1:69").unwrap();
    far.send_to(read, "198.51.100.1:69").unwrap();
    let unanswered = rack.curl(&stranger, &[FILE]);
    assert!(
        matches!(unanswered.code, Some(52 | 55 | 56)),
        "{}",
        unanswered.stderr
    );
    rack.curl(&elsewhere, &[FILE]).exits(7);
    let program = rack.curl(&one, &[FILE]).ok().stdout;
    let by_tftp = rack.curl(
        &one,
        &["--tftp-blksize", "9000", "tftp://192.0.2.1/kbuild.efi"],
    );
    assert!(program.starts_with(b"MZ") && by_tftp.ok().stdout == program);
    [&reader, &far].into_iter().for_each(assert_heard_nothing);
    let slow = socket(&two, 0);
    let block = ask(&slow, read, "192.0.2.1:69");
    assert_eq!(ask(&slow, b"", "192.0.2.1:69"), block, "it is sent again");

    let given = rack.ticket(&program);
    let server = given.server.unwrap();
    assert_eq!(
        (&*given.machines[0].host, &*server.address.to_string()),
        ("w-1", "192.0.2.121/24")
    );
    assert_eq!(given.image.id.to_string(), EXAMPLE.id());
    let (secrets, opener) = (format!("{}/secrets", server.url), Opener::new().unwrap());
    let key = opener.request();
    rack.post(&two, &secrets, &key).says(&["403"]);
    rack.post(&one, &secrets, b"no key").says(&["400"]);
    rack.post(
        &one,
        &format!("{}/report", server.url),
        br#"{"kind":"installed","disk":"x"}"#,
    )
    .says(&["400"]);
    assert!(!project.path("kbuild.machines").exists());
    let seed = opener
        .open(&rack.post(&one, &secrets, &key).ok().stdout)
        .unwrap();
    let pin = project.read("kbuild.known_hosts");
    let public = pin.trim().strip_prefix("w-1.demo ").unwrap();
    assert!(seed.files.iter().any(|it| it.text.contains(public)));
    rack.post(&one, &secrets, &key).says(&["403"]);
    serve.signal(Signal::INT);
    let said = serve.said();
    serve.ends(0, "0 machines done; under way: w-1");
    assert!(!said.contains(server.url.rsplit('/').next().unwrap()) && !said.contains("PRIVATE"));

    let serve = rack.serve(&["--dhcp", "--until-done", "--json"]);
    rack.post(&one, &secrets, &key).says(&["403"]);
    rack.curl(&one, &[FILE]).exits(52);
    hear(&serve, "gets no answer: it has had its secrets");
    assert_eq!(project.read("kbuild.known_hosts"), pin);

    // An order, and a machine that is listed meanwhile.
    let record = project
        .read("kbuild.machines")
        .replace(r#"stage = "entrusted""#, r#"order = "install""#);
    project.write("record", record);
    fs::rename(project.path("record"), project.path("kbuild.machines")).unwrap();
    project.edit("[ssh]", "[shh]");
    hear(&serve, "the spec stays as it was last read");
    rack.curl(&one, &[FILE]).exits(52);
    hear(&serve, "its order waits");
    project.edit("00:00:22", "00:00:99");
    project.edit("[shh]", "[ssh]");
    hear(&serve, r#""event":"reloaded""#);
    let lease = format!(
        "{} udhcpc -fnq -i eth0 -s /bin/true -V PXEClient:Arch:00007",
        test_dir().join("busybox").display()
    );
    stranger
        .shell(&lease)
        .ok()
        .says(&["lease of 192.0.2.22 obtained from 192.0.2.1"]);
    let boot = |net| {
        rack.ticket(&rack.curl(net, &[FILE]).ok().stdout)
            .server
            .unwrap()
            .url
    };
    let (ordered, order) = (project.read("kbuild.machines"), r#"order = "install""#);
    let order_for = |hardware: &str| {
        let keys = format!(
            "{order}\nordered_for = '{hardware}'\norder_id = '{}'",
            given.image.id
        );
        project.write("record", ordered.replace(order, &keys));
        fs::rename(project.path("record"), project.path("kbuild.machines")).unwrap();
    };
    order_for("52:54:00:00:00:21 /dev/sdz");
    rack.curl(&one, &[FILE]).exits(52);
    hear(&serve, "given for another `mac` or `disk`");
    order_for("52:54:00:00:00:21");
    let ordered = rack.ticket(&rack.curl(&one, &[FILE]).ok().stdout);
    assert_eq!(ordered.machines[0].order_id, Some(given.image.id));
    let url = boot(&one);
    rack.post(&one, &format!("{url}/secrets"), &key).ok();
    for _ in 0..2 {
        rack.post(
            &one,
            &format!("{url}/report"),
            br#"{"kind":"installed","disk":"/dev/sda"}"#,
        )
        .ok();
    }
    let (record, new_pin) = (
        project.read("kbuild.machines"),
        project.read("kbuild.known_hosts"),
    );
    assert!(record.contains(r#"stage = "installed""#) && !record.contains("order ="));
    assert!(new_pin != pin && new_pin.lines().count() == 1);
    rack.curl(&one, &[FILE]).exits(52);

    let refusal = br#"{"kind":"refused","why":"two disks","candidates":["sda","sdb"]}"#;
    rack.post(&stranger, &format!("{}/report", boot(&stranger)), refusal)
        .ok();
    hear(
        &serve,
        r#""event":"refused","host":"w-2","text":"nothing was written: two disks\n  sda\n  sdb""#,
    );
    serve.ends(1, "1 machine done; failed: w-2");
}

#[test]
#[ignore = "needs tests/run"]
fn what_keeps_it_from_listening_is_named() {
    let rack = Rack::new(Project::new(include_str!(
        "../../../../examples/demo/kbuild.toml"
    )));
    let kbuild = |before: &[&str], args: &[&str]| {
        let mut command = rack.project.command("setpriv");
        rack.server
            .within(|| run(command.args(before).args([KBUILD, "serve"]).args(args)))
    };
    kbuild(&[], &[]).exits(2).says(&["--interface"]);
    kbuild(&[], &["--interface=rak"])
        .exits(2)
        .says(&["rak", "rack"]);
    kbuild(&[], &["--interface=rack", "--host=cp-1"])
        .exits(2)
        .says(&["a host with a `mac`"]);
    kbuild(&[], &["--interface=lo"])
        .exits(1)
        .says(&["no broadcasts"]);
    let unprivileged = ["--bounding-set=-all", "--inh-caps=-all"];
    kbuild(&unprivileged, &["--interface=rack"])
        .exits(1)
        .says(&["UDP port 67 of rack", "as root"]);
    let _taken = socket(&rack.server, 69);
    kbuild(&[], &["--interface=rack"])
        .exits(1)
        .says(&["UDP port 69 of rack: another program has it"]);
}
