//! A spec's scaling groups in moto. Its instances run nothing, so this writes what their agents would.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use kbuild::cloud::names;
use kbuild::cluster::Cluster;
use kbuild::pull::keys;
use kbuild::secrets::{Access, Editor};
use kbuild_agent::kubernetes::{EtcdView, POOL_LABEL};
use kbuild_agent::pull::{Layout, NodeStatus, Pointer};
use kbuild_cache::keys::SigningKey;
use serde_json::{Value, json};
use time::OffsetDateTime;

use crate::node_services::server::Server;
use crate::publish::moto;
use crate::servers::Program;
use crate::support::{KBUILD, Project, Ran, eventually, run};

pub const REGION: &str = "eu-west-1";
pub const OLD: &str = "ami-0000000a";
pub const NEW: &str = "ami-0000000b";
/// Its machines never write a status.
pub const BAD: &str = "ami-00000bad";

const OURS: &str = "VersionDescription=Made%20by%20kbuild";
const SCALING: (&str, &str) = ("autoscaling", "2011-01-01");

pub fn project(pools: &str) -> Project {
    let project = Project::empty();
    let store = project.outside("bucket");
    fs::create_dir(&store).unwrap();
    let spec = format!(
        "cluster.name = 'demo'\npull = {{ url = '{}', interval = '1s' }}\n\
         cloud.platform = 'aws'\ncloud.region = '{REGION}'\ncloud.zones = ['{REGION}a']\n\
         cloud.aws.instance_type = 't3.small'\n\
         images.node = {{ base = 'debian:trixie', recipes = ['aws'] }}\n{pools}",
        store.display()
    );
    project.write("kbuild.toml", spec);
    project
}

struct Machine {
    pool: String,
    seat: Option<(String, std::net::IpAddr)>,
    is_mute: bool,
    /// Orders a seat's machines, which may start within one second here.
    at: u64,
    written: Option<NodeStatus>,
}

pub struct Cloud {
    pub moto: Program,
    pub project: Project,
    pub cluster: Cluster,
    /// How many instances were running whenever a new one was first seen.
    pub crowds: Vec<usize>,
    pub host_keys: BTreeMap<String, String>,
    /// The seats whose etcd does not answer.
    pub ill: BTreeSet<String>,
    /// Where machines register their Nodes.
    pub api: Option<Server>,
    machines: BTreeMap<String, Machine>,
    keys: BTreeMap<String, SigningKey>,
}

pub fn texts(xml: &str, name: &str) -> Vec<String> {
    let parts = xml
        .split(&format!("<{name}>"))
        .skip(1)
        .map(str::to_owned)
        .collect::<Vec<_>>();
    Vec::from_iter(
        parts
            .iter()
            .map(|it| it.split('<').next().unwrap().to_owned()),
    )
}

impl Cloud {
    /// With every pool's config in the store, and no group yet.
    pub fn new(pools: &str) -> Self {
        Self::of(project(pools))
    }

    pub fn of(project: Project) -> Self {
        project.kbuild(&["validate"]).ok();
        let folder = kbuild::spec::Folder::new(&project.dir).unwrap();
        let spec = kbuild::spec::parse("spec", project.read("kbuild.toml").as_bytes(), &folder);
        let mut cloud = Self {
            moto: moto::start(),
            cluster: spec.value.unwrap(),
            project,
            crowds: Vec::new(),
            host_keys: BTreeMap::new(),
            ill: BTreeSet::new(),
            api: None,
            machines: BTreeMap::new(),
            keys: BTreeMap::new(),
        };
        cloud
            .kbuild(&["reapply"])
            .ok()
            .says(&["does not exist yet"]);
        cloud.keys = cloud.with_secrets(|editor| {
            let key = |pool: &str| keys::pool_key(editor, pool).unwrap().status_key().unwrap();
            (cloud
                .cluster
                .pools
                .keys()
                .map(|it| (it.to_string(), key(it))))
            .collect()
        });
        cloud
    }

    pub fn with_secrets<T>(&self, read: impl FnOnce(&Editor) -> T) -> T {
        let access = Access {
            dir: &self.project.path("kbuild.secrets"),
            cluster: &self.cluster.name,
            recipients: &[],
            key_file: Some(&self.project.outside("key.txt")),
        };
        read(&Editor::open(access, &kbuild_store::Silent).unwrap())
    }

    pub fn ec2(&self, query: &str) -> String {
        moto::ec2(&self.moto, REGION, query)
    }

    pub fn scaling(&self, query: &str) -> String {
        moto::call(&self.moto, REGION, SCALING, query)
    }

    pub fn make_group(&self, name: &str, size: usize) {
        make_group(&self.moto, name, size, "");
    }

    /// `more` is further data. moto tags each instance with the default version, so this sets that too.
    pub fn new_template(&self, name: &str, image: &str, more: &str) {
        let made = self.ec2(&format!(
            "CreateLaunchTemplateVersion&LaunchTemplateName={name}&LaunchTemplateData.ImageId={image}\
             &LaunchTemplateData.InstanceType=t3.small&{OURS}{more}"
        ));
        let version = &texts(&made, "versionNumber")[0];
        self.ec2(&format!(
            "ModifyLaunchTemplate&LaunchTemplateName={name}&SetDefaultVersion={version}"
        ));
    }

    /// Those with this image; `*` is any.
    pub fn running(&self, image: &str) -> BTreeSet<String> {
        let listed = self.ec2(&format!(
            "DescribeInstances&Filter.1.Name=instance-state-name&Filter.1.Value.1=running{}",
            match image {
                "*" => String::new(),
                _ => format!("&Filter.2.Name=image-id&Filter.2.Value.1={image}"),
            }
        ));
        texts(&listed, "instanceId").into_iter().collect()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.project.command(KBUILD);
        crate::tofu::aimed_at(&mut command, &self.moto).args(args);
        command
    }

    /// The machines do nothing meanwhile.
    pub fn kbuild(&self, args: &[&str]) -> Ran {
        run(&mut self.command(args))
    }

    /// The machines boot and follow their pointers meanwhile.
    pub fn live(&mut self, args: &[&str]) -> Ran {
        let mut command = self.command(args);
        self.crowds.clear();
        std::thread::scope(|scope| {
            let ran = scope.spawn(move || run(&mut command));
            while !ran.is_finished() {
                self.tick();
                std::thread::sleep(Duration::from_millis(200));
            }
            ran.join().unwrap()
        })
    }

    /// Kills kbuild once it has said `words`.
    pub fn interrupt(&self, args: &[&str], words: &str) {
        let log = self.project.outside("log");
        let mut command = self.command(args);
        command.env("KBUILD_CLAIM_SECONDS", "2");
        let mut child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        eventually(words, || fs::read_to_string(&log).unwrap().contains(words));
        child.kill().unwrap();
        child.wait().unwrap();
    }

    pub fn tick(&mut self) {
        let listed = self.scaling("DescribeAutoScalingInstances");
        let running = self.running("*");
        let members = texts(&listed, "InstanceId").into_iter();
        for (id, group) in members.zip(texts(&listed, "AutoScalingGroupName")) {
            if !self.machines.contains_key(&id) && running.contains(&id) {
                self.crowds.push(running.len());
                self.boot(id, &group);
            }
        }
        let living = || {
            self.machines
                .iter()
                .filter(|(id, it)| running.contains(*id) && !it.is_mute)
        };
        let up = BTreeSet::from_iter(living().filter_map(|(_, it)| Some(it.seat.clone()?.0)));
        let seats = self.cluster.cloud.iter().flat_map(|it| it.seats());
        let (mut healthy, mut unhealthy): (BTreeSet<_>, BTreeSet<_>) = (seats
            .map(|(_, seat)| seat.name.to_string()))
        .partition(|it| up.contains(it) && !self.ill.contains(it));
        if healthy.len() <= unhealthy.len() {
            unhealthy.append(&mut healthy);
        }
        let status = |(id, it): (&String, &Machine)| NodeStatus {
            cluster: self.cluster.name.to_string(),
            pool: it.pool.clone(),
            name: id.clone(),
            addresses: it.seat.iter().map(|it| it.1).collect(),
            host_key: self.host_keys.get(id).cloned(),
            release: self.pointer(&it.pool).release_for(id),
            etcd: it.seat.clone().map(|(seat, _)| EtcdView {
                seat,
                healthy: healthy.clone(),
                unhealthy: unhealthy.clone(),
            }),
            at: it.at,
            ..NodeStatus::default()
        };
        for status in Vec::from_iter(living().map(status)) {
            if self.machines[&status.name].written.as_ref() != Some(&status) {
                let path = self.layout(&status.pool).status(&status.name);
                let path = self.project.outside("bucket").join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                let bytes = status.sign(&self.keys[&status.pool]).unwrap();
                kbuild_store::atomic::write(&path, &bytes, 0o644).unwrap();
                let machine = self.machines.get_mut(&status.name).unwrap();
                machine.written = Some(status);
            }
        }
    }

    fn layout(&self, pool: &str) -> Layout {
        Layout::new(&self.cluster.name, pool)
    }

    fn pointer(&self, pool: &str) -> Pointer {
        let path = self
            .project
            .outside("bucket")
            .join(self.layout(pool).pointer());
        let text = fs::read_to_string(path).unwrap();
        serde_json::from_str(text.lines().next().unwrap()).unwrap()
    }

    fn boot(&mut self, id: String, group: &str) {
        let cloud = self.cluster.cloud.as_ref().unwrap();
        let mut parts = cloud.groups.values().flat_map(|it| it.parts());
        let part = parts
            .find(|it| names::scaling_group(cloud, *it) == group)
            .unwrap();
        let now = OffsetDateTime::now_utc().unix_timestamp().unsigned_abs();
        let machine = Machine {
            pool: part.group.pool.to_string(),
            seat: part.seat.map(|it| (it.name.to_string(), it.address)),
            is_mute: self.running(BAD).contains(&id),
            at: now + self.machines.len() as u64,
            written: None,
        };
        if let Some(api) = self.api.as_ref().filter(|_| !machine.is_mute) {
            let node = json!({
                "metadata": { "name": id, "labels": { POOL_LABEL: machine.pool } },
                "spec": { "providerID": format!("aws:///{REGION}a/{id}") },
                "status": { "conditions": [{ "type": "Ready", "status": "True" }] },
            });
            assert_eq!(api.request("POST", "/api/v1/nodes", &node).0, 201);
        }
        self.machines.insert(id, machine);
    }

    /// The plan's hosts that are to be replaced, with their causes.
    pub fn to_replace(&self) -> BTreeMap<String, Value> {
        let plan = self.kbuild(&["plan", "--json"]).ok().json();
        let hosts = plan["hosts"].as_array().unwrap().iter();
        let hosts = hosts.filter(|it| it["action"] == "replace");
        let pair = |it: &Value| (it["name"].as_str().unwrap().into(), it["causes"].clone());
        hosts.map(pair).collect()
    }
}

/// From `reapply`'s progress, the steps that `host` went through.
pub fn steps<'a>(progress: &'a str, host: &str) -> Vec<&'a str> {
    let start = format!("] {host}: ");
    Vec::from_iter(
        progress
            .lines()
            .filter_map(|it| Some(it.split_once(&start)?.1)),
    )
}

/// As Terraform would make it. `more` is further parameters.
pub fn make_group(moto: &Program, name: &str, size: usize, more: &str) {
    let template = format!(
        "CreateLaunchTemplate&LaunchTemplateName={name}&LaunchTemplateData.ImageId={OLD}\
         &LaunchTemplateData.InstanceType=t3.small&{OURS}"
    );
    let group = format!(
        "CreateAutoScalingGroup&AutoScalingGroupName={name}&MinSize={size}&MaxSize=9\
         &AvailabilityZones.member.1={REGION}a&LaunchTemplate.LaunchTemplateName={name}\
         &LaunchTemplate.Version=%24Latest{more}"
    );
    moto::ec2(moto, REGION, &template);
    moto::call(moto, REGION, SCALING, &group);
}
