//! What a Kubernetes host needs beside Kubernetes: certificates that stay valid, a pod network,
//! addons, and a way for kbuild to ask the API.
//!
//! Config delivers:
//!
//! - [`SETTINGS_FILE`], a [`NodeSettings`].
//! - In [`SEED_DIR`], `NAME.crt` and `NAME.key` (0600) for each leaf, named as in kbuild's PKI
//!   without the host: `kubelet-client`, `kubelet-server`, `super-admin`, `etcd-peer`… Components
//!   read `NAME.crt` from [`LIVE_DIR`], and the key from where it was delivered.
//! - In [`SEED_DIR`] too, each CA's `NAME.crt`, which may be a bundle and has no live copy. Only
//!   `kubelet-client` and `kubelet-server` can be renewed without their CA's `NAME.key` beside it.
//! - On the control plane, manifests in [`ADDONS_DIR`]. `control` notices changes by itself.
//!
//! A machine that no spec lists gets a [`JoinSettings`] and its pool's token instead of the first two,
//! and `join` makes them, if the control plane's [`JoinRules`] allow. On a control plane or
//! etcd that pulls it gets a [`ServerSettings`] and the CAs' keys, and `join --server` makes the rest.
//!
//! | Command | Unit | Order |
//! |---|---|---|
//! | `join` | `Type=oneshot` | before each component |
//! | `etcd-prepare` | `ExecStartPre=` of a seat's etcd | after `certs renew` |
//! | `certs sync` | `ExecStartPre=` of each component | |
//! | `certs renew` | `Type=oneshot`, from an hourly timer with a random delay | |
//! | `network` | `Type=exec`, `Restart=always` | none: it waits for the API and its Node |
//! | `control` | `Type=exec`, `Restart=always` | after `kbuild-agent boot`; it waits for the API |
//!
//! `network` needs `ip`, `bridge` and `iptables`, the `vxlan` and `br_netfilter` modules, IP
//! forwarding, a controller manager with `--allocate-node-cidrs`, and a network manager that leaves
//! `kbuild-vxlan`, `cni0` and `veth*` alone. The only RBAC needed is for it too: the group
//! `system:nodes` must be allowed to `list` and `watch` `nodes`. `control` both approves and signs
//! kubelets' renewals, so they need no binding.

mod api;
mod call;
mod certs;
mod control;
mod health;
mod join;
mod joining;
mod network;
mod retry;
mod server;
mod settings;
mod watch;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::thread::Scope;

use anyhow::Result;

pub use api::escape;
pub use call::{Answer, Call, EtcdMember, EtcdStatus, answer};
pub use certs::{certificate_expiry, superseded_certificates};
pub use control::{POOL_LABEL, manifests};
pub(crate) use join::take_join_problem;
pub use joining::{
    JOIN_FILE, JOIN_GROUP, JOIN_RULES_FILE, JOIN_TOKEN_FILE, JOIN_VERSION, JoinRules, JoinSettings,
    PoolRules, Taint, name_fits,
};
pub(crate) use network::close_to_pods;
pub(crate) use retry::Retry;
pub use server::{Etcd, EtcdView, FirstStart, Quorum, SERVER_FILE, ServerSettings, is_etcd_unit};
pub use settings::{ControlPlaneSettings, NetworkSettings, NodeSettings};

pub const SETTINGS_FILE: &str = "/etc/kubernetes/node.json";
/// Holds [`host_environment`].
pub const HOST_ENV: &str = "/etc/kubernetes/host.env";
pub const SEED_DIR: &str = "/etc/kubernetes/pki";
pub const LIVE_DIR: &str = "/var/lib/kubernetes/pki";
pub const ADDONS_DIR: &str = "/etc/kubernetes/addons";
/// `/healthz` here is 200 when the addons now on disk are applied, and otherwise says why not.
pub const CONTROL_HEALTH: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 10246);
/// `/healthz` here is 200 when this node's pod network is set up, and otherwise says why not.
pub const NETWORK_HEALTH: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 10247);

/// The variables from which units take the host's name and address.
pub fn host_environment(name: &str, address: &str) -> String {
    let url_host = match address.contains(':') {
        true => format!("[{address}]"),
        false => address.to_owned(),
    };
    format!("NODE_NAME={name}\nNODE_IP={address}\nNODE_URL_HOST={url_host}\n")
}

/// Takes one line for the journal.
pub type Log<'a> = &'a (dyn Fn(&str) + Sync);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep this host's Kubernetes certificates valid
    #[command(subcommand)]
    Certs(CertsCommand),
    /// Get this machine a name and certificates in its cluster, with its pool's join token
    Join {
        /// This node's name [default: the host name]
        #[arg(long)]
        name: Option<String>,
        /// This node's address [default: the one that it reaches the API server from]
        #[arg(long)]
        address: Option<IpAddr>,
        /// On the control plane or etcd: sign them here, with the CAs' keys
        #[arg(long)]
        server: bool,
    },
    /// Make sure that a seat's etcd starts no second cluster, and rejoin if its data is lost
    EtcdPrepare {
        /// The unit's name: etcd or etcd-events
        name: String,
    },
    /// Run the pod network
    Network,
    /// Apply addons and answer kubelets' certificate requests, on the control plane
    Control,
}

#[derive(clap::Subcommand)]
pub enum CertsCommand {
    /// Put delivered certificates to use, unless a renewal of them lasts longer
    Sync,
    /// Renew the certificates that have under a third of their life left
    Renew {
        /// Renew all, whatever their age
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    /// `root` stands for `/`. The daemons return only if they cannot start.
    pub fn run(&self, root: &Path, log: Log) -> Result<()> {
        match self {
            Self::Certs(CertsCommand::Sync) => certs::sync(root, log),
            Self::Certs(CertsCommand::Renew { force }) => certs::renew(root, *force, log),
            Self::Join {
                name,
                address,
                server,
            } => join::run(root, name.as_deref(), *address, *server, log),
            Self::EtcdPrepare { name } => server::prepare(root, name, log),
            Self::Network => network::run(root, log),
            Self::Control => control::run(root, log),
        }
    }
}

/// Runs a part of a daemon. Its panic ends the process, so that systemd starts it afresh.
fn spawn<'scope>(scope: &'scope Scope<'scope, '_>, part: impl FnOnce() + Send + 'scope) {
    scope.spawn(|| {
        let _ = std::panic::catch_unwind(AssertUnwindSafe(part));
        std::process::exit(1)
    });
}

pub(crate) fn under(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}
