//! `/etc/kubernetes/node.json`: what this host is to its cluster.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The daemons read it once, so a change must restart them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeSettings {
    /// [`Self::VERSION`].
    pub version: u32,
    /// The host's name, which is its Node's.
    pub name: String,
    /// The API server's URL as the kubelet has it, on a host with a kubelet. Called as
    /// `kubelet-client`, trusting `ca`.
    pub api: Option<String>,
    pub control_plane: Option<ControlPlaneSettings>,
    /// This host's own etcd member, such as `https://127.0.0.1:2379`. Called as
    /// `etcd-healthcheck-client`, trusting `etcd-ca`.
    pub etcd: Option<String>,
    /// Absent where the user brings a pod network.
    pub network: Option<NetworkSettings>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ControlPlaneSettings {
    /// This host's own API server, such as `https://127.0.0.1:6443`. Called as `super-admin`,
    /// trusting `ca`.
    pub api: String,
    /// Where `control` serves `/healthz`; as a rule [`CONTROL_HEALTH`](super::CONTROL_HEALTH).
    pub health: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkSettings {
    /// The cluster's pod ranges, at most one per address family.
    pub pods: Vec<IpNet>,
    /// Where nodes' addresses must lie. Empty allows any.
    pub nodes: Vec<IpNet>,
    /// The pods' MTU. By default, that of the node's link less the tunnel's headers.
    pub mtu: Option<u32>,
    /// Where `network` serves `/healthz`; as a rule [`NETWORK_HEALTH`](super::NETWORK_HEALTH).
    pub health: SocketAddr,
}

impl NodeSettings {
    pub const VERSION: u32 = 1;

    pub(super) fn read(root: &Path) -> Result<Self> {
        let path = super::under(root, super::SETTINGS_FILE);
        let bytes = fs_err::read(&path)?;
        crate::versioned::parse(&path.display().to_string(), &bytes, Self::VERSION)
    }

    pub(super) fn control_plane(&self) -> Result<&ControlPlaneSettings> {
        self.control_plane
            .as_ref()
            .context("this host is not on the control plane")
    }
}
