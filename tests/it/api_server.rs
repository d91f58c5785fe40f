//! A real API server and etcd, with the controllers' CRDs and an audit log. No controller runs.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::node_services::server::Server;
use crate::support::{Project, Ran, eventually, run};

/// The token of the user `guest`, who has no rights until a test grants some.
pub const GUEST_TOKEN: &str = "guest-token-4f1c";

/// A request is logged before it is served, so the log never lags behind a client.
const AUDIT_POLICY: &str = "---\n{apiVersion: audit.k8s.io/v1, kind: Policy, \
    omitStages: [ResponseStarted, ResponseComplete], \
    rules: [{level: None, users: ['system:apiserver']}, {level: Metadata}]}";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Other projects' files, which this repository does not hold. Tests that need them say so and end.
pub fn corpus() -> Option<PathBuf> {
    let corpus = std::env::var_os("KBUILD_CORPUS").map(PathBuf::from);
    if corpus.is_none() {
        eprintln!("skipped: KBUILD_CORPUS is not set");
    }
    corpus
}

/// The calling thread, and what it starts, live in the server's network until this is dropped.
pub struct ApiServer {
    pub server: Server,
    corpus: PathBuf,
}

impl ApiServer {
    /// With every CRD of the corpus. `None` without a corpus.
    pub fn start() -> Option<Self> {
        let server = Self::bare()?;
        server.install("");
        Some(server)
    }

    /// With no CRD.
    pub fn bare() -> Option<Self> {
        let (corpus, mut server) = (corpus()?, Server::without_api());
        fs::write(server.path("audit.yaml"), AUDIT_POLICY).unwrap();
        fs::write(server.path("tokens"), format!("{GUEST_TOKEN},guest,1\n")).unwrap();
        server.start_api_with(
            "--audit-policy-file=audit.yaml --audit-log-path=audit.log --token-auth-file=tokens \
             --disable-admission-plugins=ServiceAccount --feature-gates=MutatingAdmissionPolicy=true \
             --runtime-config=admissionregistration.k8s.io/v1beta1=true",
        );
        Some(Self { server, corpus })
    }

    /// The CRDs whose files' names start with `prefix`.
    pub fn install(&self, prefix: &str) {
        let mut create = self.server.kubectl("create --validate=false");
        for entry in fs::read_dir(self.corpus.join("crds")).unwrap().flatten() {
            if entry.file_name().to_string_lossy().starts_with(prefix) {
                create.arg("-f").arg(entry.path());
            }
        }
        run(&mut create).ok();
        for crd in self.server.get(CRDS).unwrap()["items"].as_array().unwrap() {
            let spec = &crd["spec"];
            let mut versions = spec["versions"].as_array().unwrap().iter();
            let stored = versions.find(|it| it["storage"] == true).unwrap();
            let [group, version] = [&spec["group"], &stored["name"]].map(|it| it.as_str().unwrap());
            eventually("a CRD to be served", || {
                let listed = self.server.get(&format!("/apis/{group}/{version}"));
                let all = listed.and_then(|it| it["resources"].as_array().cloned());
                all.is_some_and(|all| all.iter().any(|it| it["kind"] == spec["names"]["kind"]))
            });
        }
    }

    /// The administrator's.
    pub fn kubeconfig(&self) -> PathBuf {
        self.server.path("kubeconfig")
    }

    /// kbuild, with this server in KUBECONFIG.
    pub fn kbuild(&self, project: &Project, args: &[&str]) -> Ran {
        let mut command = project.command(crate::support::KBUILD);
        run(command.env("KUBECONFIG", self.kubeconfig()).args(args))
    }

    /// Where `object` is kept. It needs only its API version, kind, name and any namespace.
    pub fn path_of(object: &Value) -> String {
        let text = |pointer: &str| object.pointer(pointer).and_then(Value::as_str);
        let version = text("/apiVersion").unwrap();
        let root = if version == "v1" { "api" } else { "apis" };
        let within = text("/metadata/namespace").map(|name| format!("/namespaces/{name}"));
        let plural = (text("/kind").unwrap().to_lowercase() + "s").replace("cys", "cies");
        let (within, name) = (within.unwrap_or_default(), text("/metadata/name").unwrap());
        format!("/{root}/{version}{within}/{plural}/{name}")
    }

    fn try_apply(&self, object: &Value, more: &str) -> Result<Value, String> {
        let path = Self::path_of(object);
        let query = format!("{path}?fieldManager=tester&fieldValidation=Strict&force=true{more}");
        match self
            .server
            .send("PATCH", &query, "apply-patch+yaml", object)
        {
            (200 | 201, stored) => Ok(stored),
            (status, refusal) => Err(format!("{path}: {status} {}", refusal["message"])),
        }
    }

    /// Applies as the manager `tester`, and gives what was stored.
    #[track_caller]
    pub fn apply(&self, object: &Value) -> Value {
        self.try_apply(object, "").unwrap()
    }

    /// A strict dry run, in a namespace that is made if need be. The error is the server's.
    pub fn validate(&self, object: &Value) -> Result<Value, String> {
        if let Some(name) = object["metadata"]["namespace"].as_str() {
            self.apply(
                &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}),
            );
        }
        self.try_apply(object, "&dryRun=All")
    }

    /// A merge patch as the manager `tester`. `path` may end in a subresource.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        let path = format!("{path}?fieldManager=tester");
        let (status, stored) = self.server.send("PATCH", &path, "merge-patch+json", patch);
        assert_eq!(status, 200, "{path}: {stored}");
        stored
    }

    /// "VERB URI" for each request of kbuild's during `action` that was no read, dry runs included.
    pub fn writes_during(&self, action: impl FnOnce()) -> Vec<String> {
        let log = self.server.path("audit.log");
        let before = writes(&log).len();
        action();
        writes(&log).split_off(before)
    }
}

fn writes(log: &Path) -> Vec<String> {
    let log = fs::read_to_string(log).unwrap();
    let lines = log.lines().filter(|line| line.contains("\"kbuild/"));
    let events = lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
    let events = events.filter(|it| it["verb"] != "get" && it["verb"] != "list");
    let line = |it: Value| {
        ["verb", "requestURI"]
            .map(|key| it[key].as_str().unwrap())
            .join(" ")
    };
    events.map(line).collect()
}
