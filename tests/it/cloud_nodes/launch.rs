//! From `reapply` and user data to a machine that has its first config.

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{AWS, GCE, HETZNER, mocks};
use crate::artifacts::files_under;
use crate::servers::{Kind, SECRET, Server, USER};
use crate::support::{AGENT, KBUILD, Project, Ran, run};

const KEY_PREFIX: &str = "kbuild-pool-key:";
const KEY_FILE: &str = "root/etc/kbuild/pool.key";

/// A group of plain machines on a stock image, and the variables that lead to the mocks.
struct Site {
    project: Project,
    user: Vec<(&'static str, String)>,
    machine: Vec<(&'static str, String)>,
}

impl Site {
    /// Its agent stands in for the real one, and takes any arguments.
    fn new(like: &str, platform: &str, pull: &str) -> Self {
        let cloud = like.lines().find(|it| it.starts_with("cloud")).unwrap();
        let project = Project::new(&format!(
            "cluster.name = 'demo'\nsources.agent = 'agent'\npull = {{ {pull} }}\n{cloud}\n\
             [pools.web]\nrole = 'plain'\ncount = 1\n{platform}.image = 'debian-13'\n\
             bootstrap = {{ attempts = 1 }}\nfiles.'/etc/motd'.text = 'one'\n"
        ));
        fs::copy("/usr/bin/true", project.path("agent")).unwrap();
        // Unless a test has a mock of it, the metadata service is a closed port.
        let machine = vec![
            (
                "AWS_EC2_METADATA_SERVICE_ENDPOINT",
                "http://127.0.0.1:1".into(),
            ),
            ("GCE_METADATA_HOST", "127.0.0.1:1".into()),
        ];
        Self {
            project,
            user: machine.clone(),
            machine,
        }
    }

    fn kbuild(&self, line: &str) -> Ran {
        let mut command = self.project.command(KBUILD);
        run(command.envs(self.user.clone()).args(line.split(' ')))
    }

    fn on_machine(&self, program: &str) -> Command {
        let mut command = self.project.command(program);
        // Its credentials come from the mock that `machine` names.
        command.env_remove("AWS_EC2_METADATA_DISABLED");
        command.envs(self.machine.clone());
        command
    }

    fn start_machine(&self, options: &str) {
        let _ = fs::remove_dir_all(self.project.path("root"));
        let shown = self.kbuild(&format!("show ignition/web{options}"));
        unpack(&self.project, &shown.ok());
    }

    fn bootstrap(&self, shell: &str) -> Ran {
        let script = format!(
            "set -a; . root/etc/kbuild/bootstrap.env; S3_KEYS=${{S3_KEYS:+$PWD/root$S3_KEYS}}
             rm -rf root/opt/kbuild/bin; {shell} root/opt/kbuild/bootstrap >&2
             cmp agent root/opt/kbuild/bin/kbuild-agent"
        );
        run(self.on_machine("sh").args(["-ec", &script]))
    }

    fn pull(&self) -> Ran {
        run(self
            .on_machine(AGENT)
            .args(["pull", "--once", "--root", "root"]))
    }

    /// `writes` counts those to the secret store.
    fn walk(&self, node: &str, writes: impl Fn() -> usize) {
        self.start_machine("");
        (self.bootstrap("sh").exits(1)).says(&["run 'kbuild reapply'"]);
        self.pull().exits(1).says(&["is not there yet"]);
        let first = self.kbuild("reapply").ok();
        let first = first.says(&["web: its key is in", "web: the agent is in"]);
        self.bootstrap("sh").ok();
        let pulled = self.pull().ok();
        assert_eq!(self.project.read("root/etc/motd"), "one");
        assert!(self.kbuild("status").text().contains(node));
        let key = self.project.read(KEY_FILE);
        assert_eq!(self.kbuild("secret pool-key web").ok().text(), key);
        let said = first.text() + &first.stderr + &pulled.stderr;
        assert!(!said.contains(KEY_PREFIX), "{said}");

        let again = self.kbuild("reapply").ok().stderr;
        assert!(!again.contains(" is in "), "{again}");
        assert_eq!(writes(), 1);
    }
}

fn unpack(project: &Project, ignition: &Ran) {
    for file in ignition.json()["storage"]["files"].as_array().unwrap() {
        let source = file["contents"]["source"].as_str().unwrap();
        let bytes = BASE64_STANDARD.decode(source.split_once(',').unwrap().1);
        let path = format!("root{}", file["path"].as_str().unwrap());
        project.write(&path, bytes.unwrap());
    }
}

#[test]
fn user_data_has_no_secret_takes_no_age_key_and_ignores_config() {
    for spec in [AWS, GCE] {
        let project = Project::new(spec);
        let show = || {
            ["control", "web"].map(|pool| {
                project
                    .kbuild(&["show", &format!("cloud-init/{pool}")])
                    .ok()
                    .text()
            })
        };
        let first = show();
        for text in &first {
            assert!(
                text.contains("pull.json") && !text.contains("pool.key"),
                "{text}"
            );
            assert!(
                !text.contains(KEY_PREFIX) && !text.contains("(secret"),
                "{text}"
            );
        }
        let revealed = project.kbuild(&["show", "--reveal", "cloud-init/web"]);
        assert_eq!(revealed.ok().text(), first[1]);

        fs::remove_file(project.outside("key.txt")).unwrap();
        project.edit(
            "count = 2",
            "count = 9, labels.a = 'b', files.'/etc/motd'.text = 'hi'",
        );
        project.edit("'1.34'", "'1.35', sysctls.'vm.swappiness' = 1");
        assert_eq!(show(), first);
    }
}

#[test]
fn validate_refuses_user_data_that_is_too_large_or_cannot_fetch_the_agent() {
    #[rustfmt::skip]
    let cases = [
        ("count = 1", "count = 1\nuser_data.cloud_init = ['big']", "aws allows 16384"),
        ("s3://", "gs://", "it has only its role"),
        ("count = 1", "count = 1\nstore_credentials = 'store'", "it has only its role"),
        ("fleet", "fleet?endpoint=http://a.test/$x", "its URL has more than"),
    ];
    for (old, new, cause) in cases {
        let site = Site::new(AWS, "aws", "url = 's3://fleet'");
        site.project
            .write("big", format!("#!/bin/sh\n#{}", "x".repeat(12_000)));
        site.project.edit(old, new);
        site.kbuild("validate")
            .exits(2)
            .says(&[cause, "kbuild.toml:"]);
    }

    // The largest that kbuild makes by itself leaves room for the user's keys and parts.
    let site = Site::new(AWS, "aws", "url = 's3://fleet/x'");
    site.project.edit("debian-13", "Flatcar-stable");
    site.project
        .edit("count = 1", "count = 1\nuser_data.limit = 12000");
    let shown = site.kbuild("show ignition/web").ok();
    unpack(&site.project, &shown);
    let folder = "'https://fleet.s3.eu-west-1.amazonaws.com/x/clusters/demo/pools/web/objects'";
    assert!(
        site.project
            .read("root/etc/kbuild/bootstrap.env")
            .contains(folder)
    );
    site.project
        .edit("12000", &(shown.stdout.len() - 1).to_string());
    site.kbuild("validate")
        .exits(2)
        .says(&["ignition/web may come to"]);
}

#[test]
fn a_stock_image_is_given_the_programs_for_its_volumes_only_where_it_has_some() {
    for (role, is_wanted) in [("control-plane", true), ("plain", false)] {
        let site = Site::new(AWS, "aws", "url = 's3://fleet'");
        site.project.edit("plain", role);
        if is_wanted {
            site.project
                .edit("'demo'", "'demo'\ncluster.kubernetes = '1.34'");
        }
        site.start_machine("");
        let settings = site.project.read("root/etc/kbuild/bootstrap.env");
        assert_eq!(settings.contains("mkfs.ext4:e2fsprogs"), is_wanted);
    }
}

#[test]
fn elsewhere_a_server_waits_until_its_key_is_brought() {
    let project = Project::new(HETZNER);
    let kbuild = |line: &str| project.kbuild(&Vec::from_iter(line.split(' ')));
    kbuild("secret pool-key control")
        .exits(1)
        .says(&["no key yet"]);
    kbuild("secret pool-key contrl").exits(2).says(&["control"]);
    kbuild("show ignition/web").exits(2).says(&["--reveal"]);
    project.edit("/srv/store", project.outside("home").to_str().unwrap());
    unpack(&project, &kbuild("show --reveal ignition/control").ok());
    assert!(
        files_under(&project.path("root/etc/kbuild"))
            .keys()
            .eq(["identity.json", "pull.json"])
    );

    let is_waiting = || {
        let said = run(project
            .command(AGENT)
            .args(["pull", "--once", "--name", "a", "--root", "root"]));
        said.stderr.contains("kbuild secret pool-key")
    };
    assert!(is_waiting());
    project.write(KEY_FILE, kbuild("secret pool-key web").ok().stdout);
    assert!(is_waiting());
    project.write(
        KEY_FILE,
        kbuild("secret pool-key control")
            .ok()
            .text()
            .replace('\n', "\r\n"),
    );
    assert!(!is_waiting());
}

#[test]
#[ignore = "needs tests/run"]
fn on_gce_a_machine_gets_agent_key_and_config_by_its_service_account() {
    let (store, metadata) = (Server::start(Kind::Gcs), mocks::gce_metadata());
    let (manager, versions) = mocks::secret_manager();
    let pull = format!("url = '{}', endpoint = '{}'", store.url, store.endpoint);
    let mut site = Site::new(GCE, "gce", &pull);
    let way = (
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER",
        manager.url(),
    );
    site.user
        .extend([way.clone(), ("GOOGLE_OAUTH_ACCESS_TOKEN", SECRET.into())]);
    site.machine
        .extend([way, ("GCE_METADATA_HOST", metadata.address.to_string())]);
    let writes = || versions.lock().unwrap().values().flatten().count();
    site.walk("web-x7k2", writes);

    // An earlier cluster of this name left its key behind.
    let other = kbuild_agent::pull::PoolKey::generate().unwrap().to_text();
    (versions.lock().unwrap().values_mut())
        .for_each(|all| all.push(BASE64_STANDARD.encode(&other)));
    site.start_machine("");
    site.pull().exits(1).says(&["is not the key"]);
    site.kbuild("reapply --offline").exits(2);
    assert_eq!(writes(), 2);
    site.kbuild("reapply").ok();
    site.pull().ok();

    site.project.edit(
        "{ attempts = 1 }",
        "{ mirrors = ['https://a.test'] }\nstore_credentials = 'store'",
    );
    site.project.write("keys", "export A='b'\r\n");
    site.kbuild("secret set store --from-file keys").ok();
    site.kbuild("reapply").ok();
    site.start_machine("");
    site.pull().ok();
    assert_eq!(site.project.read("root/etc/kbuild/store.env"), "A=b\n");
}

mod full {
    use serde_json::json;

    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_real_s3_server_takes_the_scripts_signature_and_keeps_the_agent() {
        let long = "k/+=".repeat(16);
        for secret in [SECRET, &long] {
            let store = Server::start_with(Kind::S3, &[("MINIO_ROOT_PASSWORD", secret)]);
            let pull = format!("url = '{}', endpoint = '{}'", store.url, store.endpoint);
            let mut site = Site::new(HETZNER, "hetzner", &pull);
            site.kbuild("validate").ok().says(&["`store_credentials`"]);
            site.project
                .edit("count = 1", "count = 1\nstore_credentials = 'store'");
            let keys = [
                ("AWS_ACCESS_KEY_ID", USER.to_owned()),
                ("AWS_SECRET_ACCESS_KEY", secret.into()),
            ];
            site.project.write(
                "keys",
                keys.clone()
                    .map(|(name, it)| format!("{name}={it}\n"))
                    .concat(),
            );
            site.user.extend(keys);
            site.kbuild("secret set store --from-file keys").ok();
            site.kbuild("reapply").ok();
            site.project.edit("'one'", "'two'");
            assert!(
                !site
                    .kbuild("reapply")
                    .ok()
                    .stderr
                    .contains("the agent is in")
            );
            site.start_machine(" --reveal");
            site.bootstrap("dash").ok();
            site.bootstrap("bash").ok();
            site.project.write(
                "root/etc/kbuild/store.env",
                format!("AWS_ACCESS_KEY_ID={USER}\nAWS_SECRET_ACCESS_KEY=no\n"),
            );
            site.bootstrap("sh").exits(1).says(&["403"]);
        }
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn on_aws_a_machine_gets_agent_key_and_config_by_its_role() {
        let (aws, metadata) = (mocks::Aws::start(), mocks::ec2_metadata("i-0abc"));
        aws.send("PUT", "s3", "/fleet", "", "<CreateBucketConfiguration><LocationConstraint>eu-west-1</LocationConstraint></CreateBucketConfiguration>");
        let pull = format!(
            "url = 's3://fleet?region=eu-west-1', endpoint = '{}'",
            aws.url()
        );
        let mut site = Site::new(AWS, "aws", &pull);
        let way = ("AWS_ENDPOINT_URL", aws.url());
        site.user.extend([
            way.clone(),
            ("AWS_ACCESS_KEY_ID", USER.into()),
            ("AWS_SECRET_ACCESS_KEY", SECRET.into()),
        ]);
        site.machine
            .extend([way, ("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url())]);
        site.walk("i-0abc", || aws.count("PutParameter"));
        assert_eq!(aws.count("GET agent"), 2);
        let stored = aws.ssm(
            "GetParameter",
            json!({ "Name": "/kbuild/demo.internal/pools/web/key" }),
        );
        assert_eq!(stored["Parameter"]["Type"], "SecureString");

        let warm = mocks::ec2_metadata(mocks::WARM);
        site.machine
            .push(("AWS_EC2_METADATA_SERVICE_ENDPOINT", warm.url()));
        site.start_machine("");
        site.pull().exits(1).says(&["warm pool"]);
    }
}
