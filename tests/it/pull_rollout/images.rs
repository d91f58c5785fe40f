//! A pool that pulls its images, on namespace nodes.

use crate::support::Project;

const SPEC: &str = r#"
cluster.name = "demo"
network.nodes = "192.0.2.0/24"
pull.url = "s3://example-fleet"

[images.node]
packages = []
slot_size = "512MiB"
files."/etc/issue".text = "old "

[pools.web]
role = "plain"
image = "node"
update = "in-place"
count = { min = 2, max = 9 }
files."/etc/motd".text = "first"
"#;

#[test]
fn only_a_pool_with_an_image_takes_one_in_place() {
    let project = Project::new(SPEC);
    project.kbuild(&["validate"]).ok();
    project.edit("image = \"node\"", "");
    (project.kbuild(&["validate"]).exits(2)).says(&["kbuild.toml:14", "this pool has none"]);
}

mod full {
    use std::fs;

    use super::SPEC;
    use crate::images::EXAMPLE;
    use crate::pull_rollout::fixture::widths;
    use crate::support::Ran;
    use crate::trial::{Trial, eventually};

    const NODES: [&str; 2] = ["web-1", "web-2"];

    fn kbuild(trial: &Trial, args: &str) -> Ran {
        trial.run(&Vec::from_iter(
            ["kbuild"].into_iter().chain(args.split(' ')),
        ))
    }

    #[track_caller]
    fn assert_runs(trial: &Trial, nodes: &[&str], expected: &str) {
        let script = "test ! -e /run/kbuild-image-on-trial && cat /etc/issue /etc/motd";
        for node in nodes {
            assert_eq!(trial.ssh(node, script).ok().text(), expected, "{node}");
        }
    }

    fn boots(trial: &Trial) -> [String; 2] {
        let script = "cat /proc/sys/kernel/random/boot_id";
        NODES.map(|node| trial.ssh(node, script).ok().text())
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_pool_pulls_its_image_goes_back_and_stops_at_one_that_fails() {
        let project = EXAMPLE.warm_checkout();
        project.write("kbuild.toml", SPEC);
        let trial = Trial::new(project);
        let (project, trial) = (&trial.project, &trial);
        trial.up(&[]).ok();
        kbuild(trial, "wait --timeout 3m").ok();
        kbuild(trial, "plan --exit-code").ok();

        project.edit("old ", "new ");
        project.edit("first", "second");
        let plan = kbuild(trial, "plan --json").ok().json();
        assert_eq!(plan["hosts"][1]["action"], "reboot");
        assert_eq!(widths(&kbuild(trial, "reapply").ok().stderr), [1, 1]);
        assert_runs(trial, &NODES, "new second");
        kbuild(trial, "plan --exit-code").ok();
        let status = kbuild(trial, "status --json").ok().json();
        let image = status["pools"][0]["stable_image"].as_str().unwrap();
        assert_eq!(status["hosts"][0]["root_hash"], image);

        kbuild(trial, "rollback").ok();
        assert_runs(trial, &NODES, "old first");

        a_damaged_pack_reboots_nothing_and_is_mended(trial);
        let good = project.read("kbuild.toml");
        an_image_that_fails_stops_at_the_canary(trial, &good);

        // A config alone reboots nothing, and leaves the pool its image.
        project.write("kbuild.toml", good.replace("second", "third"));
        let before = boots(trial);
        kbuild(trial, "reapply --config-only").ok();
        assert_eq!(boots(trial), before);
        kbuild(trial, "plan --exit-code").ok();

        // A new machine from the first image moves to the pool's by itself.
        project.edit("newer ", "old ");
        trial.kbuild(&["add", "web"]).ok();
        project.edit("old ", "newer ");
        trial.wait_for("web-3", "grep third /etc/motd");
        assert_runs(trial, &["web-3"], "newer third");
        kbuild(trial, "wait --timeout 3m").ok();
    }

    fn a_damaged_pack_reboots_nothing_and_is_mended(trial: &Trial) {
        let objects = trial
            .dir()
            .join("pull-store/clusters/demo/pools/web/objects");
        let list = || Vec::from_iter(fs::read_dir(&objects).unwrap().map(|it| it.unwrap().path()));
        trial.project.edit("new ", "newer ");
        let known = list();
        kbuild(trial, "reapply --host web-1").ok();
        let is_pack = |bytes: &[u8]| bytes.windows(6).any(|it| it == b"newer ");
        for path in list()
            .iter()
            .filter(|it| it.is_file() && !known.contains(it))
        {
            let bytes = fs::read(path).unwrap();
            if is_pack(&bytes) {
                fs::write(path, vec![1; bytes.len()]).unwrap();
            }
        }
        let before = boots(trial);
        (kbuild(trial, "reapply").exits(1)).says(&["web-2", "is damaged in the store"]);
        assert_eq!(boots(trial), before);
        kbuild(trial, "reapply --retry").ok();
        assert_runs(trial, &NODES, "newer second");
    }

    fn an_image_that_fails_stops_at_the_canary(trial: &Trial, good: &str) {
        let no_init = "files.'/usr/lib/systemd/systemd'.text = ''\nslot_size";
        let bad_unit = "units.'bad.service'.text = \"[Service]\\nExecStart=false\\n[Install]\\nWantedBy=multi-user.target\"";
        for (spec, cause) in [
            (good.replace("slot_size", no_init), "did not start"),
            (good.replace("newer ", "bad ") + bad_unit, "bad.service"),
        ] {
            trial.project.write("kbuild.toml", spec);
            let before = boots(trial);
            kbuild(trial, "reapply")
                .exits(1)
                .says(&["was not kept", cause]);
            assert_runs(trial, &NODES, "newer second");
            let after = boots(trial);
            assert_eq!(before.iter().filter(|it| after.contains(it)).count(), 1);
            eventually("the status tells", || {
                let status = kbuild(trial, "status").text();
                status.contains("its rollout stopped") && status.contains(cause)
            });
            kbuild(trial, "reapply").exits(1).says(&["--retry"]);
            assert_eq!(boots(trial), after);
        }
    }
}
