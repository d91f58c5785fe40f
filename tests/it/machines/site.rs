//! A project with a namespace of its own on a server, and what controllers would do there.

use serde_json::{Value, json};

use crate::api_server::{ApiServer, GUEST_TOKEN};
use crate::support::{Project, Ran, eventually};

pub const MC: &str = "cluster.k8s.io/v1alpha1";
pub const CAPI: &str = "cluster.x-k8s.io/v1beta2";

pub const MC_SPEC: &str = r#"
[cluster]
name = "demo"
kubernetes = "1.34.2"

[machines]
controller = "machine-controller"
namespace = "NAMESPACE"

[pools.web]
role = "worker"
count = 2
labels = { tier = "front", zone = "a" }
hetzner = { instance_type = "cx22", image = "web-1" }

[pools.batch]
role = "worker"
count = { min = 1, max = 9, start = 2 }
hetzner = { instance_type = "cx32", image = "batch-1" }
"#;

pub const CAPI_SPEC: &str = r#"
[cluster]
name = "demo"
kubernetes = "1.34.2"
endpoint = "https://192.0.2.10:6443"

[kubernetes]
pod_network = false

[machines]
controller = "capi"
namespace = "NAMESPACE"

[pools.main]
role = "control-plane"
count = 3
docker.image = "example.com/main:1"

[pools.web]
role = "worker"
count = 2
docker.image = "example.com/web:1"

[pools.batch]
role = "worker"
count = 1
docker.image = "example.com/batch:1"
"#;

/// "ACTION KIND POOL" for each object that is not up to date.
pub fn actions(result: &Value) -> Vec<String> {
    let objects = result["objects"].as_array().unwrap().iter();
    let line = |it: &Value| {
        ["action", "kind", "pool"]
            .map(|key| it[key].as_str().unwrap_or("-"))
            .join(" ")
    };
    objects
        .filter(|it| it["action"] != "none")
        .map(line)
        .collect()
}

pub fn owner(object: &Value) -> Value {
    let (name, uid) = (&object["metadata"]["name"], &object["metadata"]["uid"]);
    let (version, kind) = (&object["apiVersion"], &object["kind"]);
    json!([{"apiVersion": version, "kind": kind, "name": name, "uid": uid, "controller": true}])
}

pub struct Site<'a> {
    pub api: &'a ApiServer,
    pub project: Project,
    pub namespace: &'static str,
    version: &'static str,
}

impl<'a> Site<'a> {
    pub fn new(api: &'a ApiServer, namespace: &'static str, spec: &str) -> Self {
        Self::of(
            api,
            namespace,
            Project::new(&spec.replace("NAMESPACE", namespace)),
        )
    }

    pub fn of(api: &'a ApiServer, namespace: &'static str, project: Project) -> Self {
        let is_capi = project.read("kbuild.toml").contains("\"capi\"");
        let version = if is_capi { CAPI } else { MC };
        Self {
            api,
            project,
            namespace,
            version,
        }
    }

    #[track_caller]
    pub fn applied(api: &'a ApiServer, namespace: &'static str, spec: &str) -> Self {
        let site = Self::new(api, namespace, spec);
        site.run("machines apply").ok();
        site
    }

    pub fn run(&self, words: &str) -> Ran {
        (self.api).kbuild(&self.project, &Vec::from_iter(words.split(' ')))
    }

    /// Also gives the writes that were no dry runs.
    pub fn run_audited(&self, words: &str) -> (Ran, Vec<String>) {
        let mut ran = None;
        let mut writes = self.api.writes_during(|| ran = Some(self.run(words)));
        writes.retain(|it| !it.contains("dryRun=All") && !it.contains("accessreviews"));
        (ran.unwrap(), writes)
    }

    #[track_caller]
    pub fn changes_nothing(&self, words: &str) -> Ran {
        let (ran, writes) = self.run_audited(words);
        assert_eq!(writes, [""; 0], "{}{}", ran.text(), ran.stderr);
        ran
    }

    /// Not even a dry run or an access review may be sent.
    #[track_caller]
    pub fn assert_settled(&self) {
        let mut text = String::new();
        let writes = self
            .api
            .writes_during(|| text = self.run("machines apply --yes").ok().text());
        assert_eq!(writes, [""; 0], "{text}");
    }

    #[track_caller]
    pub fn apply(&self, flags: &str) -> Vec<String> {
        actions(
            &self
                .run(format!("machines apply --json {flags}").trim())
                .ok()
                .json(),
        )
    }

    pub fn object(&self, kind: &str, name: &str) -> Value {
        let version = match kind {
            "Secret" => "v1",
            "KubeadmControlPlane" => "controlplane.cluster.x-k8s.io/v1beta2",
            "KubeadmConfigTemplate" => "bootstrap.cluster.x-k8s.io/v1beta2",
            "DockerCluster" | "DockerMachineTemplate" => "infrastructure.cluster.x-k8s.io/v1beta2",
            _ => self.version,
        };
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": self.namespace}})
    }

    pub fn path(&self, kind: &str, name: &str) -> String {
        ApiServer::path_of(&self.object(kind, name))
    }

    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Value {
        self.api.server.get(&self.path(kind, name)).unwrap()
    }

    pub fn names(&self, kind: &str) -> Vec<String> {
        let list = self
            .api
            .server
            .get(self.path(kind, "").trim_end_matches('/'))
            .unwrap();
        let all = list["items"].as_array().unwrap().iter();
        Vec::from_iter(all.map(|it| it["metadata"]["name"].as_str().unwrap().to_owned()))
    }

    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        self.api.patch(&self.path(kind, name), &patch)
    }

    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        let (status, body) =
            (self.api.server).request("DELETE", &self.path(kind, name), &Value::Null);
        assert_eq!(status, 200, "{body}");
    }

    pub fn hold(&self, kind: &str, name: &str, is_held: bool) {
        let finalizers = Vec::from_iter(is_held.then_some("example.com/busy"));
        self.patch(kind, name, json!({"metadata": {"finalizers": finalizers}}));
    }

    pub fn is_deleting(&self, kind: &str, name: &str) -> bool {
        !self.get(kind, name)["metadata"]["deletionTimestamp"].is_null()
    }

    /// A MachineDeployment that is not kbuild's, like the one called `like`.
    pub fn add_foreign(&self, name: &str, like: &str) {
        let mut group = self.object("MachineDeployment", name);
        group["spec"] = self.get("MachineDeployment", like)["spec"].take();
        self.api.apply(&group);
    }

    /// With the group's present template.
    pub fn add_set(&self, group: &str, name: &str) {
        let (group, mut set) = (
            self.get("MachineDeployment", group),
            self.object("MachineSet", name),
        );
        set["metadata"]["ownerReferences"] = owner(&group);
        let (mut selector, mut template) = (
            group["spec"]["selector"].clone(),
            group["spec"]["template"].clone(),
        );
        selector["matchLabels"]["machine-template-hash"] = json!(name);
        template["metadata"]["labels"]["machine-template-hash"] = json!(name);
        set["spec"] = json!({"selector": selector, "template": template});
        if self.version == CAPI {
            set["spec"]["clusterName"] = json!("demo");
        }
        self.api.apply(&set);
    }

    /// With the Node `node-NAME`, which under machine-controller is on this server.
    pub fn add_machine(&self, (kind, maker): (&str, &str), name: &str) {
        let (maker, mut machine) = (self.get(kind, maker), self.object("Machine", name));
        machine["metadata"]["ownerReferences"] = owner(&maker);
        if let Some(labels) = maker.pointer("/spec/template/metadata/labels") {
            machine["metadata"]["labels"] = labels.clone();
        }
        let node = format!("node-{name}");
        if self.version == MC {
            let made = self
                .api
                .apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}}));
            machine["status"]["nodeRef"] = json!({"name": node, "uid": made["metadata"]["uid"]});
            return drop(self.api.apply(&machine));
        }
        let own = json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "DockerMachine", "name": name});
        machine["spec"] = json!({"clusterName": "demo", "bootstrap": {"dataSecretName": name}, "infrastructureRef": own});
        self.api.apply(&machine);
        self.patch(
            "Machine",
            &format!("{name}/status"),
            json!({"status": {"nodeRef": {"name": node}}}),
        );
    }

    /// Says that the group has all the machines that it asks for, and `ready` of them are.
    pub fn report(&self, kind: &str, name: &str, ready: u32) {
        let group = self.get(kind, name);
        let (count, generation) = (&group["spec"]["replicas"], &group["metadata"]["generation"]);
        let fresh = if self.version == MC {
            "updatedReplicas"
        } else {
            "upToDateReplicas"
        };
        let status = json!({"observedGeneration": generation, "replicas": count, fresh: count, "readyReplicas": ready});
        self.patch(kind, &format!("{name}/status"), json!({"status": status}));
    }

    /// Writes the kubeconfig `name` into the project, for this server.
    pub fn write_kubeconfig(&self, name: &str, cluster: Value, user: Value) {
        let mut server = json!({"server": "https://127.0.0.1:6443", "certificate-authority": self.api.server.path("ca.crt")});
        (server.as_object_mut().unwrap()).extend(cluster.as_object().cloned().unwrap_or_default());
        let config = json!({
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "b", "user": "c"}}],
            "clusters": [{"name": "b", "cluster": server}],
            "users": [{"name": "c", "user": user}],
        });
        self.project.write(name, config.to_string());
    }

    /// Writes the kubeconfig `guest`, whose user may do only `verbs`, to anything in this namespace.
    pub fn admit_guest(&self, verbs: &[&str]) {
        self.write_kubeconfig("guest", Value::Null, json!({"token": GUEST_TOKEN}));
        let (group, name) = ("rbac.authorization.k8s.io", verbs.join("-"));
        let (version, metadata) = (
            format!("{group}/v1"),
            json!({"name": name, "namespace": self.namespace}),
        );
        let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": verbs});
        self.api.apply(
            &json!({"apiVersion": version, "kind": "Role", "metadata": metadata, "rules": [rule]}),
        );
        self.api.apply(&json!({
            "apiVersion": version, "kind": "RoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": group, "kind": "Role", "name": name},
            "subjects": [{"apiGroup": group, "kind": "User", "name": "guest"}],
        }));
        let ask = format!(
            "auth can-i {} secrets --as=guest -n {}",
            verbs[0], self.namespace
        );
        eventually("the guest's rights", || {
            crate::support::run(&mut self.api.server.kubectl(&ask)).code == Some(0)
        });
    }
}
