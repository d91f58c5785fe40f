//! `kbuild-agent install`, on disks that are files.

pub mod machine;

use std::fs;
use std::os::unix::fs::FileExt;

use kbuild::cluster::DiskChoice;
use kbuild::metal::seed::HostKey;
use kbuild_agent::install::{Opener, Order, Report, Seed};
use rustix::process::Signal;

use crate::background::Background;
use crate::support::{Project, shell};
use crate::trial::eventually;
use machine::*;

const GLOBAL: &str = "8be4df61-93ca-11d2-aa0d-00e098032b8c";

fn variable(name: &str) -> String {
    format!("sys/firmware/efi/efivars/{name}-{GLOBAL}")
}

fn can_boot(disk: &std::path::Path) -> bool {
    read(disk, MIB + 510, 2) == [0x55, 0xaa]
}

#[test]
#[ignore = "needs tests/run"]
fn an_empty_disk_is_installed_once_and_then_reinstalled_or_wiped_only_on_an_order() {
    let (machine, server) = (Machine::new(None), Server::new(1));
    let disk = machine.add_disk("vda", DISK_SIZE, &[]);
    machine.add_disk("sda", DISK_SIZE, &[("removable", "1")]);
    let root = &machine.0;
    root.write(
        &variable("Boot0000"),
        b"\x07\0\0\0\x01\0\0\0\0\0P\0X\0E\0\0\0",
    );
    root.write(&variable("BootOrder"), [7, 0, 0, 0, 0, 0]);
    let installed = machine.install(&server.ticket(None, None)).ok();
    assert!(!installed.stderr.contains(SECRET) && !installed.stderr.contains(TOKEN));

    let (on_disk, chunks) = (machine.disks(), &server.contents.chunks);
    let between_tables = &chunks[1..chunks.len() - 1];
    assert!(on_disk[0].is_empty() && between_tables.iter().all(|it| on_disk[1].contains(it)));
    let verified = shell(root, "sfdisk --verify dev/vda").ok();
    assert!(verified.text().contains("No errors") && verified.stderr.is_empty());
    let key = machine.in_var("vda", "stat -c %a lib/key; cat lib/key");
    assert_eq!(key, format!("600\n{SECRET}"));
    let value = |name: &str| fs::read(root.path(&variable(name))).map(|it| it[4..].to_vec());
    assert_eq!(value("BootOrder").unwrap(), [1, 0, 0, 0]);
    assert_eq!(value("BootNext").unwrap(), [1, 0]);
    let esp_guid = read(&disk, 1024 + 16, 16);
    assert!((value("Boot0001").unwrap().windows(16)).any(|it| it == esp_guid));
    {
        let seen = server.seen.lock().unwrap();
        let disk = "/dev/vda".to_owned();
        assert_eq!(seen.reports.last(), Some(&Report::Installed { disk }));
        assert!(!String::from_utf8_lossy(&seen.sealed[0]).contains(SECRET));
    }

    let newer = Server::new(2);
    machine.ends(&newer.ticket(None, None), "kept");
    let mut another = newer.ticket(None, Some(Order::Install));
    another.machines[0].host = "w-2".into();
    machine.refuses(&another, &["the system of w-1 in cluster demo"]);
    another.machines[0].order = Some(Order::Wipe);
    machine.refuses(&another, &["nothing else is wiped"]);
    let mut namesake = newer.ticket(None, None);
    namesake.machines[0].macs = vec!["52:54:00:00:00:99".into()];
    root.write("sys/class/net/eth1/address", "52:54:00:00:00:99");
    machine.refuses(&namesake, &[&format!("(MAC {MAC}); to destroy")]);
    let elsewhere = newer.ticket(Some("/dev/sda"), Some(Order::Overwrite));
    machine.refuses(&elsewhere, &["/dev/vda holds the system of w-1"]);
    assert_eq!(machine.disks(), on_disk);
    assert!(newer.seen.lock().unwrap().sealed.is_empty());

    let again = newer.ticket(None, Some(Order::Install));
    machine.ends(&again, "installed");
    assert_eq!(read(&disk, ROOT_AT, 1), [2]);
    machine.ends(&again, "kept");
    assert_eq!(value("BootOrder").unwrap(), [1, 0, 0, 0]);

    for _ in 0..2 {
        machine.ends(&newer.ticket(None, Some(Order::Wipe)), "wiped");
        assert!(machine.disks().iter().all(Vec::is_empty));
    }
    assert!(value("Boot0001").is_err() && value("BootOrder").unwrap() == [0, 0]);

    // A stale checkout serves an order again, before and after the machine is back in service.
    let mut wipe = newer.ticket(None, Some(Order::Wipe));
    wipe.machines[0].order_id = Some(server.contents.id);
    machine.ends(&again, "installed");
    machine.ends(&wipe, "wiped");
    machine.ends(&wipe, "wiped");
    machine.ends(&again, "installed");
    machine.ends(&wipe, "kept");
    assert_eq!(read(&disk, ROOT_AT, 1), [2]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_used_disk_is_taken_only_on_an_order_and_keeps_nothing_of_its_earlier_life() {
    let (machine, server) = (Machine::new(None), Server::new(1));
    let disk = machine.add_disk("vda", DISK_SIZE, &[]);
    let stain = |at| open(&disk).write_all_at(b"stale", at).unwrap();
    let refuses = || {
        let words = ["/dev/vda holds data", "machines install w-1 --overwrite"];
        machine.refuses(&server.ticket(None, Some(Order::Install)), &words);
    };
    stain(DISK_SIZE - 8192);
    refuses();

    // A mark that has outlived its install counts for nothing.
    let overwrite = server.ticket(None, Some(Order::Overwrite));
    server.set(Fault::BreakOff);
    machine.install(&overwrite).exits(1);
    shell(
        &machine.0,
        "printf 'label: gpt\n,100M\n' | sfdisk -q dev/vda",
    )
    .ok();
    assert!(read(&disk, 512 << 10, 6) == b"kbuild");
    refuses();

    let places = [
        64 << 10,
        100 * MIB,
        ROOT_AT + MIB,
        ROOT_AT + 5 * MIB,
        IMAGE_SIZE - 512,
        DISK_SIZE - 64 * 1024,
    ];
    places.into_iter().for_each(stain);
    server.set(Fault::None);
    machine.ends(&overwrite, "installed");
    for at in places {
        assert_eq!(read(&disk, at, 5), [0; 5], "{at}");
    }
    let signatures = shell(&machine.0, "wipefs --noheadings --output TYPE dev/vda");
    assert_eq!(signatures.ok().text(), "gpt\ngpt\nPMBR\n");
}

#[test]
#[ignore = "needs tests/run"]
fn an_install_that_is_cut_short_cannot_boot_and_starts_again_with_no_order() {
    let (machine, server) = (Machine::new(None), Server::new(1));
    let disk = machine.add_disk("vda", DISK_SIZE, &[]);
    let ticket = server.ticket(None, None);

    server.set(Fault::Stall);
    let mut agent = Background::start(&mut machine.agent(&ticket));
    eventually("a part is written", || {
        server.seen.lock().unwrap().has_stalled && machine.disks()[0].len() > 1
    });
    agent.signal(Signal::KILL);
    assert!(agent.code().is_none() && !can_boot(&disk));

    for (fault, words) in [
        (Fault::Damage, "arrived damaged"),
        (Fault::BreakOff, "breaks off"),
        (Fault::NoSecrets, "given out"),
    ] {
        server.set(fault);
        let failed = machine.install(&ticket).exits(1).says(&[words]);
        assert!(!can_boot(&disk) && !failed.stderr.contains(TOKEN));
        let seen = server.seen.lock().unwrap();
        assert!(seen.sealed.is_empty());
        assert!(seen.reports.last().unwrap().to_string().contains(words));
    }
    server.set(Fault::None);
    machine.ends(&ticket, "installed");
    assert!(can_boot(&disk));
}

#[test]
#[ignore = "needs tests/run"]
fn a_choice_names_one_disk_or_stops_with_the_candidates() {
    let (machine, server) = (Machine::new(None), Server::new(1));
    machine.refuses(&server.ticket(None, None), &["finds no disk"]);
    let sata = |serial| {
        let model = ("device/model", "Fast SSD 870    ");
        vec![model, ("device/vpd_pg80", serial)]
    };
    let mut first = sata("\0P\0\x08  S6P1");
    first.push(("device/wwid", "naa.5002538F4130AAAA"));
    let nvme = [
        ("device/serial", "N77  "),
        ("wwid", "eui.0025385b"),
        ("nsid", "1"),
    ];
    // Too small, so that the refusal tells which one was chosen.
    for (name, more) in [
        ("sda", &first[..]),
        ("sdb", &sata("\0P\0\x08S6P2")),
        ("nvme0n1", &nvme),
        ("nvme0c0n1", &[("hidden", "1"), nvme[0]]),
        ("vda", &[("serial", "root-1")]),
        ("sdc", &[("removable", "1"), ("device/model", "Stick")]),
    ] {
        machine.add_disk(name, MIB, more);
    }
    for (choice, name) in [
        ("/dev/sdb", "sdb"),
        ("sdc", "sdc"),
        ("Serial=s6p1", "sda"),
        ("serial=N77", "nvme0n1"),
        ("wwn=0x5002538f4130aaaa", "sda"),
        ("model=Stick", "sdc"),
        ("/dev/disk/by-id/wwn-0x5002538f4130aaaa", "sda"),
        ("/dev/disk/by-id/scsi-35002538f4130aaaa", "sda"),
        ("/dev/disk/by-id/ata-Fast_SSD_870_EVO_S6P2", "sdb"),
        ("/dev/disk/by-id/nvme-eui.0025385b", "nvme0n1"),
        ("/dev/disk/by-id/nvme-Some_Model_N77_1", "nvme0n1"),
        ("/dev/disk/by-id/virtio-root-1", "vda"),
    ] {
        assert!(choice.parse::<DiskChoice>().is_ok(), "{choice}");
        let chosen = format!("/dev/{name} has 1 MiB, and the image needs 800");
        machine.refuses(&server.ticket(Some(choice), None), &[&chosen]);
    }
    for (choice, why) in [
        (None, "there are 4 fixed disks"),
        (Some("model=Fast SSD 870"), "2 disks are"),
        (Some("serial=S6P"), "no disk is"),
    ] {
        let ticket = server.ticket(choice, Some(Order::Overwrite));
        machine.refuses(&ticket, &[why, "serial=S6P2: is empty"]);
        let last = server.seen.lock().unwrap().reports.pop();
        assert!(matches!(last, Some(Report::Refused { candidates, .. }) if candidates.len() == 5));
    }
    machine.add_disk("sdd", DISK_SIZE, &[("queue/logical_block_size", "4096")]);
    machine.refuses(&server.ticket(Some("sdd"), None), &["sectors of 4096"]);
    for wrong in [
        "",
        "first",
        "/dev/sda1",
        "/dev/nvme0n1p2",
        "/dev/disk/by-id/ata-X-part1",
        "/dev/disk/by-path/pci-0",
        "size=1T",
        "serial=",
    ] {
        assert!(wrong.parse::<DiskChoice>().is_err(), "{wrong}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn an_order_reaches_no_disk_that_it_may_not_have_meant() {
    let (machine, server) = (Machine::new(None), Server::new(1));
    let used = |name, serial| {
        let disk = machine.add_disk(name, DISK_SIZE, &[("serial", serial)]);
        open(&disk).write_all_at(b"data", 4096).unwrap();
    };
    let overwrite = |disk| server.ticket(disk, Some(Order::Overwrite));
    used("vda", "A");
    let mut agent = machine.agent(&overwrite(None));
    let mut agent = Background::start(agent.args(["--wait", "3600"]));
    eventually("it waits", || agent.said().contains("slow disks"));
    agent.signal(Signal::KILL);
    assert!(agent.code().is_none() && machine.disks()[0].len() == 1);

    used("vdb", "B");
    machine.refuses(&overwrite(Some("vda")), &["from boot to boot"]);
    machine.add_disk("vdc", DISK_SIZE, &[]);
    let wipe = server.ticket(Some("vdc"), Some(Order::Wipe));
    machine.refuses(&wipe, &["no disk is known"]);

    // An installer that stays plugged in, while the disk goes on to another use.
    let mut once = overwrite(Some("serial=A"));
    once.machines[0].order_id = Some(server.contents.id);
    machine.ends(&once, "installed");
    used("vda", "A");
    machine.refuses(&once, &["carried out before", "holds data"]);
}

#[test]
fn secrets_open_only_for_the_machine_that_asked_and_only_whole() {
    let [asker, other, third] = [(); 3].map(|()| Opener::new().unwrap());
    let seed = Seed::default();
    let sealed = seed.seal(&asker.request()).unwrap();
    assert!(other.open(&sealed).is_err() && asker.open(&sealed).unwrap() == seed);
    let mut damaged = seed.seal(&third.request()).unwrap();
    damaged[33] ^= 1;
    assert!(third.open(&damaged).is_err());
    assert!(seed.seal(b"short").is_err() && seed.seal(&[0; 32]).is_err());
}

#[test]
#[ignore = "needs tests/run"]
fn openssh_reads_a_seeds_host_key() {
    let spec = format!(
        "cluster.name = 'demo'\nnetwork.nodes = '192.0.2.0/24'\n[images.node]\n[pools.p]\n\
         role = 'plain'\nimage = 'node'\nhosts.one = {{ address = '192.0.2.21', mac = '{MAC}' }}"
    );
    let project = Project::new(&spec);
    let folder = kbuild::spec::Folder::new(&project.dir).unwrap();
    let cluster = kbuild::spec::parse("spec", spec.as_bytes(), &folder);
    let (cluster, key) = (cluster.value.unwrap(), HostKey::generate().unwrap());
    let (pool, host) = cluster.hosts().next().unwrap();
    let seed = kbuild::metal::seed::of(&cluster, pool, host, Some(&key)).unwrap();
    let file = |end| seed.files.iter().find(|it| it.path.ends_with(end)).unwrap();
    let private = file("ssh_host_ed25519_key");
    project.write("key", &private.text);
    let script = format!("chmod {:o} key; ssh-keygen -y -f key", private.mode);
    assert_eq!(shell(&project, &script).ok().text().trim(), key.public);
    let artifact = project.kbuild(&["show", "cloud-init/p/one"]).ok();
    assert_eq!(file("user-data").text, artifact.text());
}
