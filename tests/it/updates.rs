//! Images updated in place, on a namespace node and on a virtual machine.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use serde_json::Value;

use crate::images::EXAMPLE;
use crate::support::Ran;
use crate::trial::Trial;

const SPEC: &str = r#"
cluster.name = "demo"
ssh.user = "ops"

[images.node]
packages = []
slot_size = "512MiB"
files."/etc/issue".text = "old issue\n"
files."/etc/taken".text = "old own\n"

[pools.nodes]
role = "plain"
image = "node"
hosts.one = "192.0.2.10"
files."/etc/motd".text = "first\n"
files."/etc/taken".text = "config\n"
"#;

const STATE: &str = "cat /etc/issue /etc/motd /etc/taken /var/kept; command -v hello || true";
const OLD: &str = "old issue\nfirst\nconfig\nkept\n";
const NEW: &str = "new issue\nsecond\nconfig\nkept\n/usr/bin/hello\n";

fn up(args: &[&str]) -> Trial {
    let project = EXAMPLE.warm_checkout();
    project.write("kbuild.toml", SPEC);
    let trial = Trial::new(project);
    trial.up(args).ok();
    ssh(&trial, "echo kept | sudo tee /var/kept");
    trial
}

fn ssh(trial: &Trial, script: &str) -> String {
    trial.ssh("one", script).ok().text()
}

fn kbuild(trial: &Trial, args: &str) -> Ran {
    trial.run(&Vec::from_iter(
        ["kbuild"].into_iter().chain(args.split(' ')),
    ))
}

fn planned(trial: &Trial, args: &str) -> Value {
    kbuild(trial, &format!("{args} --json")).ok().json()["hosts"][0].clone()
}

fn change_image_and_config(trial: &Trial) {
    for (old, new) in [
        ("packages = []", "packages = ['hello']"),
        ("old issue", "new issue"),
        ("old own", "new own"),
        ("first", "second"),
    ] {
        trial.project.edit(old, new);
    }
}

fn add_to_image(trial: &Trial, keys: &str) {
    (trial.project).edit("slot_size", &format!("{keys}\nslot_size"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_file_of_var_that_one_boot_left_short_is_whole_after_the_next() {
    let dir = tempfile::tempdir().unwrap();
    // The script needs the image's cp. A full disk stops its first run where a power cut might.
    let script = r#"cp() { $debian_cp "$@"; } && export -f cp
        mount -t tmpfs none /run && mkdir -p root/{etc,home,mnt,opt,root,srv,usr/local,var/lib}
        seq 200000 | tee whole >root/var/lib/data && ln -s data root/var/lib/link
        mount -t tmpfs -o size=500k none root/var
        bash $0 $PWD/root one && exit 9
        mount -o remount,size=5m root/var && bash $0 $PWD/root one && cmp whole root/var/lib/link"#;
    let mount_state = concat!(env!("CARGO_MANIFEST_DIR"), "/recipes/base/mount-state");
    let mut run = std::process::Command::new("unshare");
    run.args(["--mount", "bash", "-c", script, mount_state]);
    run.env(
        "debian_cp",
        crate::support::test_dir().join("bin/debian-cp"),
    );
    crate::support::run(run.current_dir(&dir)).ok();
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_namespace_node_moves_between_images_with_its_config() {
        let trial = up(&[]);
        let spec = || trial.project.read("kbuild.toml");
        assert_eq!(planned(&trial, "plan")["action"], "none");
        ssh(&trial, "echo stale | sudo tee /etc/issue");
        change_image_and_config(&trial);
        assert_eq!(planned(&trial, "plan --config-only")["action"], "write");
        let plan = planned(&trial, "plan");
        assert_eq!(plan["action"], "reboot");
        assert!(
            plan["causes"][0]
                .as_str()
                .unwrap()
                .starts_with("image/node")
        );
        kbuild(&trial, "reapply").ok();
        assert_eq!(ssh(&trial, STATE), NEW);
        assert_eq!(planned(&trial, "plan")["action"], "none");

        assert_eq!(planned(&trial, "rollback")["action"], "reboot");
        assert_eq!(ssh(&trial, STATE), OLD);
        kbuild(&trial, "reapply").ok();
        trial.kbuild(&["stop", "one"]).ok();
        trial.kbuild(&["start", "one"]).ok();
        assert_eq!(ssh(&trial, STATE), NEW);

        // A config that fails takes the image back with it.
        let good = spec();
        trial.project.edit("new issue", "third issue");
        let broken = "units.'bad.service'.text = \"[Service]\\nExecStart=false\\n[Install]\\nWantedBy=multi-user.target\"";
        trial.project.write("kbuild.toml", spec() + broken);
        (kbuild(&trial, "reapply").exits(1)).says(&["bad.service", "back on its old image"]);
        assert_eq!(ssh(&trial, STATE), NEW);
        kbuild(&trial, "reapply").exits(1).says(&["--retry"]);

        // Neither a slot that is too small nor an image that cannot be had changes the image.
        trial
            .project
            .write("kbuild.toml", good.replace("second", "third"));
        trial.project.edit("512MiB", "16MiB");
        kbuild(&trial, "reapply").exits(1).says(&["slot_size"]);
        assert_eq!(ssh(&trial, STATE), NEW);
        trial.project.edit("16MiB", "512MiB");
        trial.project.edit("'hello'", "'no-such-package'");
        trial
            .project
            .edit("files.\"/etc/taken\".text = \"config\\n\"", "");
        (kbuild(&trial, "reapply").ok()).says(&["only configs", "no-such-package"]);
        let expected = NEW.replace("second", "third").replace("config", "new own");
        assert_eq!(ssh(&trial, STATE), expected);
    }

    /// All that the trial's network has handed to the machine.
    fn received(trial: &Trial) -> u64 {
        let links = trial.run(&["ip", "-s", "-j", "link", "show", "type", "tun"]);
        let bytes = &links.ok().json()[0]["stats64"]["tx"]["bytes"];
        bytes.as_u64().unwrap()
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_vm_updates_cheaply_and_survives_a_power_cut_and_a_bad_image() {
        let trial = up(&["--vm", "one"]);
        let disk = trial.dir().join("hosts/one/disk.raw");
        assert_eq!(planned(&trial, "plan")["action"], "none");
        change_image_and_config(&trial);
        let image = trial.project.kbuild(&["images", "--json"]).ok().json();
        let mut count = trial.project.command("sh");
        let script = "dd if=\"$0\" bs=1M status=none | tr -d '\\0' | wc -c";
        count.args(["-c", script, image["images"][0]["path"].as_str().unwrap()]);
        let non_zero: u64 = crate::support::run(&mut count)
            .ok()
            .text()
            .trim()
            .parse()
            .unwrap();

        // The power goes when the idle slot is partly written.
        let table = crate::support::run(trial.project.command("sfdisk").arg("-J").arg(&disk));
        let idle = table.ok().json()["partitiontable"]["partitions"][3]["start"].as_u64();
        let (file, mut bytes) = (fs::File::open(&disk).unwrap(), vec![0; 1 << 16]);
        let mut reapply = trial.command(&["kbuild", "reapply"]);
        let mut reapply = reapply.stdout(Stdio::null()).spawn().unwrap();
        crate::trial::eventually("the slot is being written", || {
            assert_eq!(reapply.try_wait().unwrap(), None);
            file.read_exact_at(&mut bytes, idle.unwrap() * 512 + (40 << 20))
                .unwrap();
            bytes.iter().any(|byte| *byte != 0)
        });
        trial.kbuild(&["stop", "one"]).ok();
        reapply.kill().unwrap();
        reapply.wait().unwrap();
        trial.kbuild(&["start", "one"]).ok();
        trial.wait_for("one", "true");
        assert_eq!(ssh(&trial, STATE), OLD);
        ssh(
            &trial,
            "sudo grep -F '\"writing\":{' /var/lib/kbuild-slots/state.json",
        );
        eprintln!("after the power cut it runs its old image");

        let before = received(&trial);
        kbuild(&trial, "reapply").ok();
        let sent = received(&trial) - before;
        eprintln!("it received {sent} bytes, and the disk has {non_zero} that are not zero");
        assert!(sent < non_zero / 20);
        assert_eq!(ssh(&trial, STATE), NEW);
        assert_eq!(planned(&trial, "plan")["action"], "none");
        ssh(&trial, "test ! -e /run/kbuild-image-on-trial");
        let mut check = trial.project.command("sfdisk");
        let checked = crate::support::run(check.arg("--verify").arg(&disk)).ok();
        assert!(checked.text().contains("No errors") && checked.stderr.is_empty());

        // The initrd finds no systemd, so the kernel panics.
        let good = trial.project.read("kbuild.toml");
        add_to_image(&trial, "files.'/usr/lib/systemd/systemd'.text = ''");
        (kbuild(&trial, "reapply").exits(1)).says(&["did not start"]);
        assert_eq!(ssh(&trial, STATE), NEW);
        kbuild(&trial, "reapply").exits(1).says(&["--retry"]);
        let log = trial.kbuild(&["logs", "one"]).ok().text();
        assert!(log.contains("Kernel panic"));
        trial.project.write("kbuild.toml", good);
        assert_eq!(planned(&trial, "plan")["action"], "none");
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_vm_leaves_an_emergency_shell_and_a_hang_by_itself() {
        let trial = up(&["--vm", "one"]);
        let good = trial.project.read("kbuild.toml");
        for (arguments, sign) in [
            ("'systemd.unit=emergency.target'", "emergency.service"),
            // systemd starts nothing, so only the guard from the initrd is left.
            (
                "'kbuild.confirm_within=1', 'systemd.unit=paths.target'",
                "sysrq",
            ),
        ] {
            trial.project.write("kbuild.toml", &good);
            add_to_image(&trial, &format!("kernel_args = [{arguments}]"));
            (kbuild(&trial, "reapply").exits(1)).says(&["did not start"]);
            assert_eq!(ssh(&trial, STATE), OLD);
            let log = trial.kbuild(&["logs", "one"]).ok().text();
            assert!(log.contains(sign), "{sign}");
            eprintln!("it is back from {arguments}");
        }
    }
}
