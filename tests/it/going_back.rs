//! When a namespace node leaves its new image, and when it must not.

use crate::support::{Ran, run};
use crate::trial::{Trial, with_example_image};

const POOL: &str = r#"
[pools.nodes]
role = "plain"
image = "node"
hosts.one = "192.0.2.10"
units."work.service".text = """
[Service]
ExecStartPre=test ! -e /etc/broken
ExecStart=sleep infinity
[Install]
WantedBy=multi-user.target
"""
"#;

fn up() -> Trial {
    let trial = with_example_image("", POOL);
    trial.up(&[]).ok();
    trial
}

fn add_to_image(trial: &Trial, path: &str) {
    let file = format!("[images.node]\nfiles.'{path}'.text = ''");
    trial.project.edit("[images.node]", &file);
}

fn shell(trial: &Trial, script: &str) -> Ran {
    trial.run(&["sh", "-c", script])
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run --full"]
    fn an_image_that_never_becomes_healthy_is_not_kept() {
        let trial = up();
        add_to_image(&trial, "/etc/broken");
        let said = ["not healthy after", "work.service", "back to its old image"];
        shell(&trial, "kbuild reapply").exits(1).says(&said);
        let is_old = "test ! -e /etc/broken && test ! -e /run/kbuild-image-on-trial";
        (trial.ssh("one", &format!("{is_old} && systemctl is-active work"))).ok();
        shell(&trial, "kbuild reapply").exits(1).says(&["--retry"]);
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn nor_is_it_by_a_node_that_pulls() {
        let pool = POOL.replace(
            "hosts.one = \"192.0.2.10\"",
            "count = 1\nupdate = 'in-place'",
        );
        let rest = "[network]\nnodes = '192.0.2.0/24'\n[pull]\nurl = 's3://example-fleet'";
        let trial = with_example_image("", &(pool + rest));
        trial.up(&[]).ok();
        shell(&trial, "kbuild wait --timeout 3m").ok();
        add_to_image(&trial, "/etc/broken");
        let said = ["was not kept", "work.service"];
        shell(&trial, "kbuild reapply").exits(1).says(&said);
        let is_old = "test ! -e /etc/broken && test ! -e /run/kbuild-image-on-trial";
        trial.wait_for("nodes-1", &format!("{is_old} && systemctl is-active work"));
    }

    #[test]
    #[ignore = "needs tests/run --full"]
    fn a_stale_checkout_undoes_no_image_and_a_killed_rollback_goes_on() {
        let trial = up();
        let git = |line: &str| {
            let mut git = trial.project.command("git");
            git.args(["-c", "user.name=a", "-c", "user.email=a@example.org"]);
            run(git.args(line.split(' '))).ok();
        };
        for line in ["init -q", "add kbuild.toml", "commit -qm old"] {
            git(line);
        }
        add_to_image(&trial, "/etc/new");
        git("commit -qam new");
        shell(&trial, "kbuild reapply").ok();
        git("checkout -q HEAD~");
        (shell(&trial, "kbuild reapply").exits(1)).says(&["lacks commit"]);
        trial.ssh("one", "test -e /etc/new").ok();

        let until_it_reboots = "kbuild rollback & run=$!; \
            while kbuild ssh one -- '! grep -q is_way_back.:true /var/lib/kbuild-slots/state.json'; \
            do kill -0 $run || exit; done; kill $run; wait $run";
        shell(&trial, until_it_reboots);
        trial.wait_for("one", "test -e /run/kbuild-image-on-trial");
        shell(&trial, "kbuild rollback").ok();
        let is_old = "test ! -e /etc/new && test ! -e /run/kbuild-image-on-trial";
        trial.ssh("one", is_old).ok();
        shell(&trial, "kbuild plan --exit-code").ok();
    }
}
