//! Writes a first spec, with comments that lead on from it.

use std::path::Path;
use std::str::FromStr;

use super::settings::{DEFAULT_PODS, DEFAULT_SERVICES};
use super::{Checked, FILE_NAME, parse};
use crate::cluster::{
    Account, Address, Arch, Cidr, Cluster, Endpoint, Invalid, KubernetesVersion, Name, Role, SshKey,
};

pub struct Starter {
    pub name: Name,
    pub kubernetes: Option<KubernetesVersion>,
    pub endpoint: Option<Endpoint>,
    pub nodes: Option<Cidr>,
    pub control_plane: Vec<StarterHost>,
    pub workers: Vec<StarterHost>,
    pub plain: Vec<StarterHost>,
    pub arch: Arch,
    pub ssh_user: Account,
    pub ssh_keys: Vec<SshKey>,
}

/// Written `NAME=ADDRESS`.
#[derive(Clone)]
pub struct StarterHost {
    name: Name,
    address: Address,
}

impl FromStr for StarterHost {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let form = "write NAME=ADDRESS, as in node-1=192.0.2.10";
        let (name, address) = text
            .split_once('=')
            .ok_or_else(|| Invalid::not(text, "a host", form))?;
        Ok(Self {
            name: name.parse()?,
            address: address.parse()?,
        })
    }
}

impl Starter {
    pub const KUBERNETES: KubernetesVersion = KubernetesVersion {
        major: 1,
        minor: 34,
        patch: None,
    };

    /// The spec's text, and what reading it back gives.
    pub fn render(&self) -> (String, Checked<Cluster>) {
        let mut tables = vec![self.cluster()];
        if self.kubernetes.is_some() {
            tables.push("[sources]\nkubernetes = [\"release\", \"conda-forge\"]\n".to_owned());
        }
        tables.extend(self.network());
        tables.extend([self.ssh(), self.image()]);
        if self.kubernetes.is_some() {
            tables.push(pool(
                "control",
                Role::ControlPlane,
                &self.control_plane,
                "cp-1 = \"192.0.2.10\"",
            ));
            tables.push(pool(
                "workers",
                Role::Worker,
                &self.workers,
                "w-1 = \"192.0.2.21\"",
            ));
        }
        if self.kubernetes.is_none() || !self.plain.is_empty() {
            tables.push(pool(
                "machines",
                Role::Plain,
                &self.plain,
                "m-1 = \"192.0.2.31\"",
            ));
        }
        let text = tables.join("\n");
        let no_files = |_: &Path| Err(Invalid::new("a first spec names no file", "leave it out"));
        let checked = parse(FILE_NAME, text.as_bytes(), &no_files);
        (text, checked)
    }

    fn cluster(&self) -> String {
        let mut text = format!(
            "# After each edit, `kbuild validate` checks this file and `kbuild plan` shows the effect.\n\
             # To have an editor check and complete keys, see `kbuild schema --help`.\n\n\
             [cluster]\nname = {}\n",
            quoted(&self.name)
        );
        if let Some(version) = self.kubernetes {
            text += &format!("kubernetes = {}\n", quoted(version));
            text += "# Where nodes and kubectl reach the API. Needed with several control-plane hosts.\n";
            text += &setting(
                "endpoint",
                self.endpoint.as_ref(),
                "https://api.example.com:6443",
            );
        }
        text
    }

    fn network(&self) -> Option<String> {
        let mut text =
            "[network]\n# The range that the hosts are in, to catch a mistyped address.\n"
                .to_owned();
        text += &setting("nodes", self.nodes, "192.0.2.0/24");
        if self.kubernetes.is_none() {
            return self.nodes.map(|_| text);
        }
        let (pods, services) = self.free_ranges();
        text += "# Used inside the cluster. They must not overlap any network that it talks to.\n";
        Some(text + &format!("pods = \"{pods}\"\nservices = \"{services}\"\n"))
    }

    /// Ranges for pods and Services that are clear of the hosts, and of their IP version.
    fn free_ranges(&self) -> (&'static str, &'static str) {
        let hosts = self
            .control_plane
            .iter()
            .chain(&self.workers)
            .map(|host| &host.address);
        let addresses = hosts.chain(self.endpoint.iter().map(|endpoint| &endpoint.host));
        let ips: Vec<_> = addresses.filter_map(Address::ip).collect();
        if !ips.is_empty() && ips.iter().all(|ip| ip.is_ipv6()) {
            return ("fd00:10:244::/56", "fd00:10:96::/112");
        }
        let is_free = |range: Cidr| {
            !ips.iter().any(|ip| range.contains(*ip))
                && !self.nodes.is_some_and(|nodes| nodes.overlaps(range))
        };
        let free_or = |usual: &'static str, other| {
            if usual.parse().is_ok_and(is_free) {
                usual
            } else {
                other
            }
        };
        (
            free_or(DEFAULT_PODS, "172.28.0.0/16"),
            free_or(DEFAULT_SERVICES, "172.29.0.0/16"),
        )
    }

    fn ssh(&self) -> String {
        let lines: String = self
            .ssh_keys
            .iter()
            .map(|key| format!("    {},\n", quoted(key)))
            .collect();
        let line_break = if lines.is_empty() { "" } else { "\n" };
        format!(
            "[ssh]\n# A user other than root goes through sudo.\nuser = {}\n\
             # Public keys that may log in to machines booted from the image.\n\
             authorized_keys = [{line_break}{lines}]\n",
            quoted(&self.ssh_user)
        )
    }

    fn image(&self) -> String {
        let recipes = self
            .kubernetes
            .map_or("", |_| "recipes = [\"kubernetes\"]\n");
        format!(
            "[images.node]\nbase = \"debian:trixie\"\narch = {}\n{recipes}\
             # More Debian packages, such as \"nfs-common\".\npackages = []\n",
            quoted(self.arch)
        )
    }
}

fn pool(name: &str, role: Role, hosts: &[StarterHost], example: &str) -> String {
    let mut text = format!(
        "[pools.{name}]\nrole = \"{role}\"\nimage = \"node\"\n\
         # files.\"/etc/motd\" = {{ text = \"Managed by kbuild\\n\" }}\n\n[pools.{name}.hosts]\n"
    );
    text.extend(
        hosts
            .iter()
            .map(|host| format!("{} = {}\n", host.name, quoted(&host.address))),
    );
    if hosts.is_empty() {
        text += &format!("# {example}\n");
    }
    text
}

/// The key with its value, or else commented out with an example.
fn setting(key: &str, value: Option<impl ToString>, example: &str) -> String {
    match value {
        Some(value) => format!("{key} = {}\n", quoted(value)),
        None => format!("# {key} = {}\n", quoted(example)),
    }
}

fn quoted(value: impl ToString) -> String {
    toml::Value::String(value.to_string()).to_string()
}
