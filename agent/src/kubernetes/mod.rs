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
//! | Command | Unit | Order |
//! |---|---|---|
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

mod settings;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

pub use settings::{ControlPlaneSettings, NetworkSettings, NodeSettings};

pub const SETTINGS_FILE: &str = "/etc/kubernetes/node.json";
pub const SEED_DIR: &str = "/etc/kubernetes/pki";
pub const LIVE_DIR: &str = "/var/lib/kubernetes/pki";
pub const ADDONS_DIR: &str = "/etc/kubernetes/addons";
/// `/healthz` here is 200 when the addons now on disk are applied, and otherwise says why not.
pub const CONTROL_HEALTH: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 10246);
/// `/healthz` here is 200 when this node's pod network is set up, and otherwise says why not.
pub const NETWORK_HEALTH: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 10247);

/// Takes one line for the journal.
pub type Log<'a> = &'a (dyn Fn(&str) + Sync);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep this host's Kubernetes certificates valid
    #[command(subcommand)]
    Certs(CertsCommand),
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
        log(&NodeSettings::read(root)?.name);
        bail!("not available yet")
    }
}

/// A question for a server on this host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// A request to this control-plane host's own API server, as its administrator.
    Api {
        method: String,
        /// With any query, such as `/api/v1/nodes?limit=500`.
        path: String,
        content_type: Option<String>,
        body: String,
    },
    /// The health of this host's etcd member, and the members that it knows.
    Etcd,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// Whatever the server said, refusals included.
    Api {
        status: u16,
        body: String,
    },
    Etcd(EtcdStatus),
    /// The server did not answer, and why.
    Unreachable(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdStatus {
    /// Why this member is unhealthy. A healthy one has a quorum and no alarm.
    pub problem: Option<String>,
    pub members: Vec<EtcdMember>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdMember {
    /// Empty for a member that has never started.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub is_learner: bool,
}

/// Fails only if the call is malformed, or is for a server that this host does not run.
pub fn answer(root: &Path, _call: &Call) -> Result<Answer> {
    NodeSettings::read(root)?;
    bail!("not available yet")
}

/// When each certificate in use ends, CAs included, in seconds since 1970, by name. Empty on a
/// host that has none.
pub fn certificate_expiry(_root: &Path) -> Result<BTreeMap<String, i64>> {
    Ok(BTreeMap::new())
}

fn under(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}
