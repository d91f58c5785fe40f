//! The main job, end to end: a spec becomes a disk, which boots and takes config changes.

mod vm;

use std::path::Path;

use crate::support::{Project, run};
use vm::Vm;

fn assert_healthy(vm: &Vm) {
    let state =
        vm.ssh("timeout 600 systemctl is-system-running --wait; systemctl --failed --no-legend");
    assert_eq!(state.text(), "running\n");
    vm.ssh("cloud-init status --long").ok();
    vm.ssh("systemctl is-active systemd-timesyncd && systemctl is-active systemd-resolved")
        .ok();
    vm.ssh("! journalctl -b | grep -i 'ordering cycle'").ok();
}

#[test]
#[ignore = "needs tests/run"]
fn the_example_boots_and_keeps_a_change_across_a_reboot() {
    let project = Project::empty();
    run(project
        .command("ssh-keygen")
        .args(["-q", "-t", "ed25519", "-N", "", "-f", "id"]))
    .ok();
    let (key, port) = (project.read("id.pub"), vm::free_port());
    project.write(
        "kbuild.toml",
        format!(
            r#"
            cluster = {{ name = "demo", kubernetes = "1.34" }}
            ssh = {{ user = "root", port = {port}, identity = "id", authorized_keys = [{key:?}] }}

            [images.node]
            recipes = ["kubernetes"]
            packages = ["nfs-common"]
            kernel_args = ["kbuild.test=1"]
            files."/opt/from-image" = {{ text = "shipped\n" }}

            [pools.nodes]
            role = "plain"
            image = "node"
            hosts = {{ vm = "127.0.0.1" }}
            files."/etc/motd" = {{ text = "first\n" }}
            files."/usr/local/bin/probe" = {{ text = "echo probed\n", mode = "0755" }}
            "#,
            key = key.trim()
        ),
    );
    let images = project.kbuild(&["images", "--json"]).ok().json();
    let disk = Path::new(images["images"][0]["path"].as_str().unwrap());
    let user_data = project.kbuild(&["show", "cloud-init/nodes"]).ok().stdout;

    let mut vm = Vm::boot(&project, disk, &user_data, port);
    vm.wait_for("true");
    assert_healthy(&vm);
    vm.ssh("grep -w kbuild.test=1 /proc/cmdline && grep shipped /opt/from-image")
        .ok();
    vm.ssh("dmsetup status root | grep -w V").ok();
    vm.ssh("! touch /usr/bin/x && touch /opt/x /home/x /root/x /srv/x /var/x")
        .ok();
    let labels = vm.ssh("lsblk -nro PARTLABEL | grep -c _empty");
    assert_eq!(labels.ok().text().trim(), "2", "the second slot is there");
    let identity = "cat /etc/machine-id /etc/ssh/ssh_host_ed25519_key.pub";
    let first_identity = vm.ssh(identity).ok().text();

    let action =
        || project.kbuild(&["reapply", "--json"]).ok().json()["hosts"][0]["action"].clone();
    assert_eq!(action(), "write");
    project.edit("first", "second");
    assert_eq!(action(), "write");
    assert_eq!(vm.ssh("cat /etc/motd").ok().text(), "second\n");

    vm.reboot();
    assert_healthy(&vm);
    assert_eq!(
        vm.ssh("cat /etc/motd; probe").ok().text(),
        "second\nprobed\n"
    );
    assert_eq!(vm.ssh(identity).ok().text(), first_identity);
    assert_eq!(action(), "none");
}
