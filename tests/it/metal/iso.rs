//! `kbuild installer`

use std::fs;

use kbuild_agent::install::{SIGN, Ticket};
use kbuild_images::Arch;
use kbuild_images::disk::iso;
use kbuild_store::{Pieces, Store};
use serde_json::json;

use super::install::machine::{MAC, MIB, Machine, read};
use crate::images::EXAMPLE;
use crate::images::secure_boot::{KEY_VARIABLE, with_key};
use crate::support::{AGENT, KBUILD, Project, shell};
use crate::trial::{Trial, eventually};

const WORKERS: &str = r#"hosts = { w-1 = "192.0.2.21", w-2 = "192.0.2.22" }"#;
const PLAIN: &str = "cluster.name = 'demo'\nnetwork.nodes = '192.0.2.0/24'\n[images.node]\n\
                     [pools.p]\nrole = 'plain'\nimage = 'node'\n\
                     hosts.one = { address = '192.0.2.21', mac = '52:54:00:00:00:21' }\n";

fn example(workers: &str) -> Project {
    let project = EXAMPLE.warm_checkout();
    project.edit(WORKERS, &format!("metal.gateway = '192.0.2.1'\n{workers}"));
    project
}

#[test]
fn a_wrong_call_is_refused_before_any_build() {
    let project = Project::new(PLAIN);
    let wrong = |args: &[&str], words: &str| {
        let ran = project.kbuild(&[&["installer"], args].concat());
        ran.exits(2).says(&[words]);
    };
    wrong(&["q", "--out", "a.iso"], "\"q\" is not a pool");
    wrong(&["--out", "a.iso", "--overwrite", "onw"], "\"one\"?");
    wrong(&["--out", "."], "plain file");
    wrong(&["--out", "nowhere/a.iso"], "plain file");
    let second = "[images.other]\n[pools.q]\nrole = 'plain'\nimage = 'other'\n\
                  hosts.two = { address = '192.0.2.22', mac = '52:54:00:00:00:22' }";
    project.write("kbuild.toml", format!("{PLAIN}{second}"));
    wrong(&["--out", "a.iso"], "name `p` or `q`");
    project.write("kbuild.toml", "cluster.name = 'demo'");
    wrong(&["--out", "a.iso"], "no machine to install");
    assert!(!project.path("kbuild.lock").exists());
}

#[test]
#[ignore = "needs tests/run"]
fn a_medium_of_any_size_has_a_sound_esp_and_tells_where_its_payload_is() {
    let project = Project::empty();
    let (store, path) = (
        Store::open(&project.outside("store")).unwrap(),
        project.path("a.iso"),
    );
    let file = |start: &[u8], size| {
        let mut file = Pieces::default();
        file.push_object(store.put(start).unwrap());
        file.pad_to(size);
        file
    };
    let medium = |size| {
        let medium = iso::Medium {
            arch: Arch::Amd64,
            label: "LABEL",
            set: "SET",
            program: &file(b"program", 7),
            payload: &file(b"payload", size),
        };
        iso::assemble(&store, &medium)
    };
    for size in [1, 300, 301, 302, 303, 4000] {
        let (pieces, out) = (
            medium(size * MIB).unwrap(),
            fs::File::create(&path).unwrap(),
        );
        pieces.open(&store).unwrap().write_to(&out, &path).unwrap();
        let offset = read(&path, 16 * 2048 + 883, 8).try_into().unwrap();
        assert_eq!(read(&path, u64::from_le_bytes(offset), 7), b"payload");
        // Only the ESP's ends are copied out. The payload's holes lie between.
        let script = "sfdisk --verify a.iso | grep 'No errors' >&2
            mtype -i a.iso@@1M ::EFI/BOOT/BOOTX64.EFI
            dd if=a.iso of=esp bs=1M skip=1 count=10 conv=sparse status=none
            last=$(($(stat -c %s a.iso) / 1048576 - 24))
            dd if=a.iso of=esp bs=1M skip=$((last + 1)) seek=$last count=22 conv=sparse status=none
            fsck.fat -n esp >&2";
        assert_eq!(shell(&project, script).ok().text(), "program", "{size}");
    }
    assert!(medium(4096 * MIB).is_err());
}

mod full {
    use super::*;

    /// Takes the ESP, its program, and the program's ticket out of `a.iso`.
    const UNPACK: &str = "xorriso -osirrox on -indev a.iso -extract /ESP.IMG esp 2>/dev/null
        mcopy -i esp ::EFI/BOOT/BOOTX64.EFI boot.efi
        grep -ao '{\"version\":1,\"cluster\":.*' boot.efi";

    #[test]
    #[ignore = "needs tests/run --full"]
    fn the_file_is_a_signed_disc_and_disk_that_installs_only_its_own_machines() {
        let project = with_key(example(&format!(
            "hosts.w-1 = {{ address = '192.0.2.21', mac = '{MAC}' }}
             hosts.w-2 = {{ address = '192.0.2.22', mac = '52:54:00:00:00:22', spare = true }}"
        )));
        let make = format!("{KEY_VARIABLE}=db.key {KBUILD} installer --json --out");
        let made = shell(&project, &format!("{make} a.iso")).ok().json();
        assert_eq!(made["hosts"], json!(["w-1", "w-2"]));
        let elsewhere = EXAMPLE.warm_checkout();
        for name in ["kbuild.toml", "db.crt", "db.key"] {
            elsewhere.write(name, project.read(name));
        }
        let first = project.path("a.iso");
        let again = format!("{make} b.iso; cmp b.iso {}", first.display());
        shell(&elsewhere, &again).ok();

        let disc = shell(&project, "xorriso -indev a.iso -report_el_torito plain").ok();
        assert!(disc.text().contains("UEFI  y") && disc.text().contains("/ESP.IMG"));
        assert!(!disc.stderr.contains("WARNING"), "{}", disc.stderr);
        let disk = shell(&project, "sfdisk --verify a.iso; sfdisk --dump a.iso").ok();
        assert!(disk.text().contains("type=C12A7328") && disk.stderr.is_empty());
        let json = shell(&project, UNPACK).ok().text();
        shell(&project, "fsck.fat -n esp; sbverify --cert db.crt boot.efi").ok();
        assert!(!json.contains("PRIVATE KEY"));

        let ticket = Ticket::parse(json.as_bytes()).unwrap();
        let machine = Machine::new(Some(2 << 30));
        machine.add_disk("vda", ticket.image.size, &[]);
        let stick = machine.add_disk("sda", made["size"].as_u64().unwrap(), &[]);
        fs::rename(project.path("a.iso"), stick).unwrap();
        let address = "sys/class/net/eth0/address";
        machine.0.write(address, "52:54:00:00:00:99");
        machine.refuses(&ticket, &["for no machine", "52:54:00:00:00:99"]);
        machine.0.write(address, MAC);
        machine.ends(&ticket, "installed");
        let artifact = project.kbuild(&["show", "cloud-init/workers/w-1"]).ok();
        let user_data = machine.in_var("vda", "cat lib/cloud/seed/nocloud/user-data");
        assert_eq!(user_data, artifact.text());
        machine.ends(&ticket, "kept");
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn a_lock_with_an_older_agent_says_what_to_do() {
        let project = Project::new(&format!("sources.agent = 'old'\n{PLAIN}"));
        let unsigned = "x".repeat(SIGN.len());
        let age = format!("LC_ALL=C sed 's/{SIGN}/{unsigned}/g' {AGENT} >old");
        shell(&project, &age).ok();
        let refused = project.kbuild(&["installer", "--out", "a.iso"]).exits(1);
        refused.says(&["too old", "kbuild lock --update agent"]);
        assert!(!project.path("a.iso").exists());
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn an_empty_machine_with_a_bond_boots_the_disc_and_becomes_a_ready_node() {
        let trial = Trial::new(example(&format!(
            "hosts.w-1 = {{ address = '192.0.2.21', mac = ['{MAC}', '52:54:00:00:01:21'] }}"
        )));
        trial.up(&["--empty", "w-1"]).ok();
        let project = &trial.project;
        project.kbuild(&["installer", "--out", "a.iso"]).ok();
        trial.kbuild(&["start", "w-1", "--iso", "a.iso"]).ok();
        eventually("the installer has ended", || {
            let console = trial.kbuild(&["logs", "w-1"]).text();
            assert!(!console.contains("kbuild: restarting in"), "{console}");
            console.contains("kbuild: starting from the disk")
        });
        trial.wait_for("w-1", "true");
        trial.run(&["kbuild", "reapply", "--yes"]).ok();
        let ready = "kubectl wait --for=condition=Ready node/w-1 --timeout=10m";
        trial.run(&["sh", "-c", ready]).ok();

        trial.assert_booted("w-1");
        let ssh = |script| trial.ssh("w-1", script).ok().text();
        let bond = ssh("cat /proc/net/bonding/bond0");
        assert!(bond.contains("active-backup"), "{bond}");
        assert_eq!(bond.matches("MII Status: up").count(), 3, "{bond}");
        let owners = ssh("ip -o -4 address show to 192.0.2.0/24 | cut -d' ' -f2");
        assert_eq!(owners, "bond0\n");
        ssh("! grep -r 99-kbuild-dhcp /run/systemd/netif/links && ! ls /etc/systemd/network/*");
        // The node stays in reach when the port in use fails.
        ssh("ip link set $(cat /sys/class/net/bond0/bonding/active_slave) down");
        ssh("grep 'MII Status: down' /proc/net/bonding/bond0");
    }
}
