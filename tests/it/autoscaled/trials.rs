//! Machines that are given only their user data, under `kbuild try`.

use std::fs;

use super::SPEC;
use crate::images::EXAMPLE;
use crate::support::Project;
use crate::trial::{Trial, eventually};

/// It lies on `/var`, which a test can read from outside the machine.
const GREETING: &str = "var/lib/demo/greeting";

fn project(spec: &str) -> Project {
    let project = EXAMPLE.warm_checkout();
    let greeting = format!("files.'/{GREETING}' = {{ text = 'first', drain = true }}\n");
    project.write("kbuild.toml", spec.to_owned() + &greeting);
    project
}

fn greeting(trial: &Trial, host: &str) -> String {
    fs::read_to_string(trial.dir().join("hosts").join(host).join(GREETING)).unwrap_or_default()
}

mod full {
    use std::process::{Child, Stdio};

    use serde_json::Value;

    use super::*;
    use crate::autoscaled::policy;
    use crate::servers::{self, Access, Kind};
    use crate::support::{KBUILD, Ran, run};

    const MINIO: &str = "192.0.2.5:9000";

    /// The example's control plane and MinIO, with no worker yet. Workers have their pool's
    /// policy alone, and their config turns ssh off.
    struct Site {
        minio: Child,
        trial: Trial,
        admin: Access,
    }

    impl Site {
        fn up() -> Self {
            let admin = Access::new(Kind::S3, MINIO.parse().unwrap());
            let more = "store_credentials = 'store'\nunits.'ssh.service'.mask = true\n\
                        files.'/var/lib/demo/token' = { secret = 'token' }\n";
            let project = project(&(SPEC.to_owned() + more));
            project.edit("min = 2", "min = 0");
            project.edit("s3://example-fleet/kbuild", &admin.url);
            let settings = format!("endpoint = '{}'\ninterval = '2s'", admin.endpoint);
            project.edit("region = \"eu-west-1\"", &settings);
            let trial = Trial::new(project);
            trial.up(&["--own-store", "--no-apply"]).ok();

            let server = servers::minio(&trial.project.outside("minio"), MINIO.parse().unwrap());
            let settings = server.get_envs().filter(|(name, _)| *name != "HOME");
            let minio = (trial.command(&["minio"]).args(server.get_args()))
                .envs(settings.map(|(name, value)| (name, value.unwrap())))
                .stdout(Stdio::null())
                .spawn()
                .unwrap();
            let site = Self {
                minio,
                trial,
                admin,
            };
            let (trial, endpoint) = (&site.trial, &site.admin.endpoint);
            let health = format!("{endpoint}/minio/health/cluster");
            eventually("MinIO answers", || {
                trial.run(&["curl", "-fs", &health]).code == Some(0)
            });
            policy::add_user(&trial.project, endpoint, || trial.command(&["mc"]));
            let (user, password) = (policy::USER, policy::PASSWORD);
            let login = format!("AWS_ACCESS_KEY_ID={user}\nAWS_SECRET_ACCESS_KEY={password}");
            site.set_secret("store", &login);
            site.set_secret("token", "value-of-the-token");
            let mut up = trial.project.command(KBUILD);
            run(up.args(["try", "up"]).envs(&site.admin.environment)).ok();
            site
        }

        fn kbuild(&self, line: &str) -> Ran {
            let mut command = self.trial.command(&["kbuild"]);
            run(command.args(line.split(' ')).envs(&self.admin.environment))
        }

        fn set_secret(&self, name: &str, value: &str) {
            fs::write(self.trial.project.outside("value"), value).unwrap();
            self.kbuild(&format!("secret set {name} --from-file ../value"))
                .ok();
        }

        fn log(&self, host: &str) -> String {
            self.trial.kbuild(&["logs", host]).text()
        }

        fn has_ssh(&self, host: &str) -> bool {
            let script = format!("</dev/tcp/{host}/22");
            self.trial.run(&["bash", "-c", &script]).code == Some(0)
        }
    }

    impl Drop for Site {
        fn drop(&mut self) {
            let _ = self.minio.kill();
            let _ = self.minio.wait();
        }
    }

    fn node(trial: &Trial, name: &str) -> Value {
        let found = trial.run(&["kubectl", "get", "node", name, "-o", "json"]);
        serde_json::from_slice(&found.stdout).unwrap_or_default()
    }

    fn wait_until_ready(trial: &Trial, name: &str) {
        eventually(&format!("{name} is Ready"), || {
            let conditions = node(trial, name)["status"]["conditions"].take();
            let mut conditions = conditions.as_array().into_iter().flatten();
            conditions.any(|one| one["type"] == "Ready" && one["status"] == "True")
        });
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_worker_with_only_its_user_data_joins_and_takes_changes_with_ssh_off() {
        let site = Site::up();
        let trial = &site.trial;
        let user_data = || site.kbuild("show --reveal cloud-init/workers").ok().stdout;
        let first = user_data();

        let workers = ["workers-1", "workers-2"];
        for name in workers {
            trial.kbuild(&["add", "workers"]).ok();
            let home = trial.dir().join("hosts").join(name);
            assert_eq!(fs::read(home.join("seed/user-data")).unwrap(), first);
            wait_until_ready(trial, name);
            assert_eq!(node(trial, name)["metadata"]["labels"]["tier"], "general");
            let token = fs::read_to_string(home.join("var/lib/demo/token"));
            assert_eq!(token.unwrap(), "value-of-the-token");
        }
        site.kbuild("wait").ok();
        assert!(site.has_ssh("cp-1") && !workers.iter().any(|name| site.has_ssh(name)));

        trial.project.edit("'first'", "'second'");
        let workers_table = "[pools.workers]";
        let with = |line| format!("{workers_table}\n{line}");
        (trial.project).edit(workers_table, &with("kubelet.max-pods = 200"));
        let said = site.kbuild("reapply --yes").ok().stderr;
        for name in workers {
            for step in ["draining", "uncordoning"] {
                assert!(said.contains(&format!("{name}: {step}")), "{said}");
            }
            assert_eq!(greeting(trial, name), "second");
            eventually("the new capacity", || {
                node(trial, name)["status"]["capacity"]["pods"] == "200"
            });
        }
        site.kbuild("plan --exit-code").ok();
        assert_eq!(user_data(), first);

        a_bad_config_stops_at_the_canary(&site, workers);
        a_machine_that_was_just_removed_stops_no_rollout(&site);
        no_machine_takes_a_nodes_name(&site);
        for (name, bytes) in crate::artifacts::files_under(&trial.project.outside("minio")) {
            let text = String::from_utf8_lossy(&bytes);
            assert!(!text.contains("value-of-the-token"), "{name}");
        }
    }

    fn a_bad_config_stops_at_the_canary(site: &Site, workers: [&str; 2]) {
        let (trial, flag) = (&site.trial, "no-such-flag");
        trial.project.edit("max-pods = 200", "no-such-flag = 1");
        let said = site.kbuild("reapply --yes").exits(1).says(&[flag]).stderr;
        let has_tried = |name: &str| said.contains(&format!("{name}: applying"));
        assert!(has_tried(workers[0]) != has_tried(workers[1]), "{said}");
        trial.kbuild(&["add", "workers"]).ok();
        for name in [workers[0], workers[1], "workers-3"] {
            wait_until_ready(trial, name);
            assert_eq!(site.log(name).contains(flag), has_tried(name), "{name}");
        }
        trial.project.edit("no-such-flag = 1", "max-pods = 200");
        site.kbuild("reapply --yes").ok();
        site.kbuild("wait").ok();
    }

    fn a_machine_that_was_just_removed_stops_no_rollout(site: &Site) {
        site.trial.kbuild(&["stop", "workers-3"]).ok();
        site.trial.project.edit("hello", "goodbye");
        site.kbuild("reapply --yes").ok();
    }

    fn no_machine_takes_a_nodes_name(site: &Site) {
        let trial = &site.trial;
        for (name, why) in [("workers-1", "another machine is"), ("cp-1", "listed host")] {
            let identity = || {
                let node = node(trial, name);
                let machine = &node["status"]["nodeInfo"]["machineID"];
                [&node["metadata"]["uid"], machine].map(|it| it.as_str().unwrap().to_owned())
            };
            let before = identity();
            trial.kbuild(&["add", "workers", "--hostname", name]).ok();
            eventually("the machine is refused", || {
                site.log("workers-4").contains(why)
            });
            assert!(!site.log("workers-4").contains("joined as"));
            assert_eq!(identity(), before);
            trial.kbuild(&["remove", "workers-4"]).ok();
        }
        wait_until_ready(trial, "workers-1");
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_example_comes_up_as_it_stands() {
        let trial = Trial::new(EXAMPLE.warm_checkout());
        trial.project.write("kbuild.toml", SPEC);
        trial.up(&[]).ok();
        let ready = "kubectl wait --timeout=0 --for=condition=Ready node/workers-1 node/workers-2";
        trial.run(&Vec::from_iter(ready.split(' '))).ok();
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_trial_serves_its_machines_a_store_of_its_own() {
        let pool = "[pools.web]\nrole = 'plain'\nimage = 'node'\ncount = { min = 1, max = 2 }\n\
                names = ['web-??']\nstore_credentials = 'real'\n";
        let spec = SPEC[..SPEC.find("[pools.").unwrap()].to_owned() + pool;
        let trial = Trial::new(project(&spec));
        trial.up(&[]).ok();
        assert_eq!(greeting(&trial, "web-01"), "first");
        assert!(!trial.project.path("kbuild.secrets").exists());

        trial.project.edit("'first'", "'second'");
        trial.run(&["kbuild", "reapply", "--yes"]).ok();
        assert_eq!(greeting(&trial, "web-01"), "second");
        for name in ["web-01", "web"] {
            assert_eq!(trial.ssh(name, "hostname").ok().text(), "web-01\n");
        }

        trial.kbuild(&["add", "wev"]).exits(2).says(&["\"web\"?"]);
        trial.kbuild(&["add", "web"]).ok().says(&["web-02"]);
        eventually("a new machine has the config", || {
            greeting(&trial, "web-02") == "second"
        });
        trial.kbuild(&["remove", "web-01"]).ok();
        assert_eq!(trial.status()["hosts"].as_array().unwrap().len(), 1);
        trial.assert_down_leaves_nothing();
    }
}
