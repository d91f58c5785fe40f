//! A real control plane in a network namespace of its own, and hosts' files for the agent.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use kbuild_agent::kubernetes::{
    Answer, CONTROL_HEALTH, Call, ControlPlaneSettings, NETWORK_HEALTH, NetworkSettings,
    NodeSettings, answer,
};
use rustix::thread::move_into_link_name_space;
use serde_json::Value;

use crate::support::{AGENT, Ran, eventually, run};

const API: &str = "https://127.0.0.1:6443";
/// On loopback too; other namespaces can be routed to it.
const SHARED_ADDRESS: &str = "192.0.2.254";

pub fn shell(script: &str) -> Ran {
    run(Command::new("sh").args(["-ec", script]))
}

/// Ends when dropped. A failing test shows the end of its output.
pub struct Process {
    child: Child,
    output: tempfile::NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let output = tempfile::NamedTempFile::new().unwrap();
        let sink = || output.as_file().try_clone().unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(sink())
            .stderr(sink())
            .spawn()
            .unwrap();
        Self { child, output }
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.output.path()).unwrap_or_default()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            let output = self.output();
            let lines = Vec::from_iter(output.lines());
            eprintln!("---\n{}", lines[lines.len().saturating_sub(8)..].join("\n"));
        }
    }
}

/// A network namespace with only loopback.
pub struct Namespace(Process);

/// Until dropped, this thread and what it starts are in another network namespace.
pub struct Entered(File);

impl Namespace {
    pub fn create() -> Self {
        let script = "ip link set lo up && echo ready && exec sleep 3600";
        let holder = Process::start(Command::new("unshare").args(["--net", "sh", "-c", script]));
        eventually("a namespace", || holder.output().contains("ready"));
        Self(holder)
    }

    pub fn pid(&self) -> u32 {
        self.0.child.id()
    }

    pub fn enter(&self) -> Entered {
        let entered = Entered(File::open("/proc/thread-self/ns/net").unwrap());
        let target = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        move_into_link_name_space(target.as_fd(), None).unwrap();
        entered
    }

    pub fn shell(&self, script: &str) -> Ran {
        let _inside = self.enter();
        shell(script)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        move_into_link_name_space(self.0.as_fd(), None).unwrap();
    }
}

/// etcd and an API server with Node and RBAC authorization, on their usual ports. The calling
/// thread lives in their namespace until this is dropped.
pub struct Server {
    api: Option<Process>,
    _etcd: Process,
    _inside: Entered,
    admin: Host,
    dir: tempfile::TempDir,
}

impl Server {
    pub fn start() -> Self {
        let mut server = Self::without_api();
        server.start_api();
        server
    }

    pub fn without_api() -> Self {
        let inside = Namespace::create().enter();
        shell(&format!("ip address add {SHARED_ADDRESS}/32 dev lo")).ok();
        let dir = tempfile::tempdir().unwrap();
        let at = dir.path();
        for ca in ["ca", "etcd-ca"] {
            openssl(at, ca, &format!("-subj /CN={ca} -days 3650"));
        }
        let local = format!(
            "serverAuth,clientAuth -addext subjectAltName=DNS:kubernetes,IP:127.0.0.1,IP:{SHARED_ADDRESS}"
        );
        leaf(at, "apiserver", "ca", "/CN=kube-apiserver", &local);
        leaf(at, "etcd-server", "etcd-ca", "/CN=etcd", &local);
        leaf(
            at,
            "super-admin",
            "ca",
            "/O=system:masters/CN=admin",
            "clientAuth",
        );
        leaf(
            at,
            "etcd-healthcheck-client",
            "etcd-ca",
            "/CN=health",
            "clientAuth",
        );
        let config = format!(
            "{{apiVersion: v1, kind: Config, current-context: x, contexts: [{{name: x, context: {{cluster: x, user: x}}}}],\n\
             clusters: [{{name: x, cluster: {{server: '{API}', certificate-authority: ca.crt}}}}],\n\
             users: [{{name: x, user: {{client-certificate: super-admin.crt, client-key: super-admin.key}}}}]}}"
        );
        fs::write(at.join("kubeconfig"), format!("---\n{config}")).unwrap();
        let etcd = Process::start(&mut command(
            at,
            "etcd --unsafe-no-fsync --listen-client-urls=https://127.0.0.1:2379 \
             --advertise-client-urls=https://127.0.0.1:2379 --client-cert-auth \
             --trusted-ca-file=etcd-ca.crt --cert-file=etcd-server.crt --key-file=etcd-server.key",
        ));
        Self {
            api: None,
            _etcd: etcd,
            _inside: inside,
            admin: Host::control_plane(at),
            dir,
        }
    }

    pub fn start_api(&mut self) {
        self.start_api_with("");
    }

    pub fn start_api_with(&mut self, flags: &str) {
        self.start_api_signing(&format!(
            "--service-account-issuer={API} {flags} \
             --service-account-key-file=apiserver.crt --service-account-signing-key-file=apiserver.key"
        ));
    }

    /// `flags` name the issuer of tokens, and its keys.
    pub fn start_api_signing(&mut self, flags: &str) {
        let line = format!(
            "kube-apiserver --etcd-servers=https://127.0.0.1:2379 --etcd-cafile=etcd-ca.crt \
             --etcd-certfile=etcd-server.crt --etcd-keyfile=etcd-server.key --client-ca-file=ca.crt \
             --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key \
             --advertise-address={SHARED_ADDRESS} --authorization-mode=Node,RBAC \
             --enable-bootstrap-token-auth --service-cluster-ip-range=10.96.0.0/24 {flags}"
        );
        let mut api = Process::start(&mut command(self.dir.path(), &line));
        eventually("the API server", || {
            assert_eq!(api.child.try_wait().unwrap(), None, "the API server ended");
            self.request("GET", "/readyz", &Value::Null).0 == 200
        });
        self.api = Some(api);
    }

    pub fn stop_api(&mut self) {
        self.api = None;
    }

    /// With only these controllers.
    pub fn controller_manager(&self, controllers: &str) -> Process {
        let line = format!(
            "kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
             --cluster-signing-cert-file=ca.crt --cluster-signing-key-file=ca.key --controllers={controllers}"
        );
        Process::start(&mut command(self.dir.path(), &line))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    pub fn kubectl(&self, words: &str) -> Command {
        command(
            self.dir.path(),
            &format!("kubectl --kubeconfig=kubeconfig --cache-dir=cache {words}"),
        )
    }

    /// As the administrator. The status is 0 if there is no answer.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        self.send(method, path, "json", body)
    }

    pub fn send(&self, method: &str, path: &str, kind: &str, body: &Value) -> (u16, Value) {
        let call = Call::Api {
            method: method.into(),
            path: path.into(),
            content_type: Some(format!("application/{kind}")),
            body: if body.is_null() {
                String::new()
            } else {
                body.to_string()
            },
        };
        match answer(&self.admin.root, &call).unwrap() {
            Answer::Api { status, body } => {
                (status, serde_json::from_str(&body).unwrap_or_default())
            }
            _ => (0, Value::Null),
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Option<Value> {
        let (status, body) = self.request("GET", path, &Value::Null);
        assert!([200, 404].contains(&status), "{status} {body}");
        (status == 200).then_some(body)
    }

    pub fn control_plane(&self) -> Host {
        Host::control_plane(self.dir.path())
    }

    /// A machine with no files.
    pub fn blank(&self) -> Host {
        let root = tempfile::tempdir_in(self.dir.path()).unwrap().keep();
        Host { root }
    }

    pub fn worker(&self, name: &str, address: &str) -> Host {
        let (at, subject) = (
            self.dir.path(),
            format!("/O=system:nodes/CN=system:node:{name}"),
        );
        leaf(at, "kubelet-client", "ca", &subject, "clientAuth");
        let serving = format!("serverAuth -addext subjectAltName=DNS:{name},IP:{address}");
        leaf(at, "kubelet-server", "ca", &subject, &serving);
        let settings = NodeSettings {
            version: NodeSettings::VERSION,
            name: name.into(),
            api: Some(format!("https://{SHARED_ADDRESS}:6443")),
            control_plane: None,
            etcd: None,
            network: Some(NetworkSettings {
                pods: vec![
                    "10.244.0.0/16".parse().unwrap(),
                    "fd00:10::/48".parse().unwrap(),
                ],
                nodes: Vec::new(),
                mtu: None,
                health: NETWORK_HEALTH,
            }),
        };
        Host::new(at, &settings, &["kubelet-client", "kubelet-server"])
    }
}

fn command(dir: &Path, line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    let path = std::env::var_os("PATH").map(|path| ("PATH", path));
    command.args(words).current_dir(dir).env_clear().envs(path);
    command
}

fn openssl(dir: &Path, name: &str, more: &str) {
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    run(&mut command(
        dir,
        &format!("openssl req -x509 {key} -keyout {name}.key -out {name}.crt {more}"),
    ))
    .ok();
}

fn leaf(dir: &Path, name: &str, ca: &str, subject: &str, usage: &str) {
    let extensions = format!("-addext basicConstraints=CA:FALSE -addext extendedKeyUsage={usage}");
    openssl(
        dir,
        name,
        &format!("-CA {ca}.crt -CAkey {ca}.key -days 30 -subj {subject} {extensions}"),
    );
}

/// A directory that stands for a host's `/`.
pub struct Host {
    pub root: PathBuf,
}

impl Host {
    fn new(pki: &Path, settings: &NodeSettings, with_keys: &[&str]) -> Self {
        let host = Self {
            root: tempfile::tempdir_in(pki).unwrap().keep(),
        };
        host.write(
            "etc/kubernetes/node.json",
            serde_json::to_vec(settings).unwrap(),
        );
        let files = with_keys
            .iter()
            .flat_map(|name| [format!("{name}.crt"), format!("{name}.key")]);
        for file in files.chain(["ca.crt".into()]) {
            host.write(
                &format!("etc/kubernetes/pki/{file}"),
                fs::read(pki.join(file)).unwrap(),
            );
        }
        host
    }

    fn control_plane(pki: &Path) -> Self {
        let settings = NodeSettings {
            version: NodeSettings::VERSION,
            name: "control".into(),
            api: None,
            control_plane: Some(ControlPlaneSettings {
                api: API.into(),
                health: CONTROL_HEALTH,
            }),
            etcd: Some("https://127.0.0.1:2379".into()),
            network: None,
        };
        Self::new(
            pki,
            &settings,
            &["ca", "etcd-ca", "super-admin", "etcd-healthcheck-client"],
        )
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        let path = self.root.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        kbuild_store::atomic::write(&path, content.as_ref(), 0o600).unwrap();
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.root.join(file)).unwrap()
    }

    /// With a proxy set that nothing may use.
    pub fn agent(&self, words: &str) -> Command {
        let mut command = Command::new(AGENT);
        command.args(words.split(' ')).arg("--root").arg(&self.root);
        command.env("HTTPS_PROXY", "http://127.0.0.1:1");
        command
    }
}

/// What a daemon in this thread's namespace says of itself.
pub fn health(address: std::net::SocketAddr) -> String {
    shell(&format!(
        "curl -s --noproxy '*' -m 20 -w '%{{http_code}}' http://{address}/healthz"
    ))
    .text()
}

pub const HEALTHY: &str = "ok\n200";
