//! What only one host gets: its name and address, and the certificates and keys of its role.

use anyhow::Result;
use kbuild_agent::kubernetes::{
    CONTROL_HEALTH, ControlPlaneSettings, Etcd, JOIN_FILE, JOIN_VERSION, JoinSettings,
    NETWORK_HEALTH, NetworkSettings, NodeSettings, SERVER_FILE, SETTINGS_FILE, ServerSettings,
    host_environment,
};

use super::control_plane::{ENCRYPTION_CONFIG, SIGNING_CA, service_account_keys};
use super::{HOST_ENV, Member, etcd, joining, key, seats, trusted};
use crate::cluster::{Body, Cluster, Component, Content, Host, Pool};
use crate::node::{Bundle, Entry};
use crate::pki::{ENCRYPTION_KEY, ETCD_CLIENT_CA, api_names, encryption};
use crate::secrets::{self, Secrets};

const API: &str = "kube-apiserver";

pub fn identity(cluster: &Cluster, pool: &Pool, host: &Host, secrets: &Secrets) -> Result<Bundle> {
    let config = host.config.as_deref().unwrap_or(&pool.config);
    let Some(member) = Member::of(cluster, pool, config) else {
        return Ok(Bundle::default());
    };
    let mut identity = Identity {
        bundle: Bundle::default(),
        running: running(&member),
        secrets,
    };
    identity.add_names(&member, host)?;
    identity.add_roles(&member, Some(host))?;
    Ok(identity.bundle)
}

/// What a machine of a pool that pulls needs to get itself the rest.
pub fn joining_identity(cluster: &Cluster, pool: &Pool, secrets: &Secrets) -> Result<Bundle> {
    let member = Member::of(cluster, pool, &pool.config);
    let member = member.filter(|_| pool.has_nodes() || pool.is_pulling_server());
    let Some((member, pulling)) = member.zip(pool.pulling.as_ref()) else {
        return Ok(Bundle::default());
    };
    let components = running(&member);
    let mut identity = Identity {
        bundle: Bundle::default(),
        running: [&components[..], &[joining::SERVICE]].concat(),
        secrets,
    };
    joining::add_unit(&components, pool.is_pulling_server(), &mut identity.bundle);
    super::stock::relocate(&member, &mut identity.bundle);
    if pool.is_pulling_server() {
        identity.add_server_settings(&member)?;
        identity.add_roles(&member, None)?;
        return Ok(identity.bundle);
    }
    let settings = JoinSettings {
        version: JOIN_VERSION,
        api: member.api_url(),
        addresses: joining::node_addresses(&member, pulling),
        network: network_settings(&member),
    };
    let json = serde_json::to_string_pretty(&settings)? + "\n";
    let ranges = Vec::from_iter(pulling.addresses.iter().map(ToString::to_string)).join(", ");
    (identity.file(JOIN_FILE, json, &[joining::SERVICE, "kbuild-network"]))
        .input("server", member.api_url(), "cluster.endpoint")
        .input(
            "addresses",
            ranges,
            &format!("pools.{}.addresses", pool.name),
        );
    joining::add_token(pool, &mut identity.bundle);
    identity.ca("ca", &identity.running.clone())?;
    Ok(identity.bundle)
}

fn network_settings(member: &Member) -> Option<NetworkSettings> {
    let mut nodes = seats::node_ranges(member.cluster);
    nodes.retain(|_| !seats::has_unknown_addresses(member.cluster));
    (member.runs(Component::Kubelet) && member.kubernetes.options.pod_network).then(|| {
        NetworkSettings {
            pods: vec![member.kubernetes.pods.net()],
            nodes: nodes.iter().map(|range| range.net()).collect(),
            mtu: None,
            health: NETWORK_HEALTH,
        }
    })
}

/// The services on the member's hosts.
pub(super) fn running(member: &Member) -> Vec<&'static str> {
    let (options, is_node) = (&member.kubernetes.options, member.runs(Component::Kubelet));
    let has_events = seats::etcds(member.cluster).len() > 1;
    let services = [
        (Etcd::MAIN, member.runs(Component::Etcd)),
        (Etcd::EVENTS, member.runs(Component::Etcd) && has_events),
        ("kube-apiserver", member.is_control_plane()),
        (
            "kube-controller-manager",
            member.runs(Component::ControllerManager),
        ),
        ("kube-scheduler", member.runs(Component::Scheduler)),
        ("kbuild-control", member.is_control_plane()),
        ("kubelet", is_node),
        ("kbuild-network", is_node && options.pod_network),
        ("kube-proxy", is_node && options.kube_proxy),
        ("coredns", is_node && options.dns),
    ];
    services
        .into_iter()
        .filter_map(|(name, is_run)| is_run.then_some(name))
        .collect()
}

struct Identity<'a> {
    bundle: Bundle,
    running: Vec<&'static str>,
    secrets: &'a Secrets,
}

impl Identity<'_> {
    fn add_names(&mut self, member: &Member, host: &Host) -> Result<()> {
        let Host { name, address, .. } = host;
        let text = host_environment(name, &address.to_string());
        let key = format!("pools.{}.hosts.{name}", member.pool.name);
        self.file(HOST_ENV, text, &self.running.clone())
            .input("address", address, &key);

        let is_node = member.runs(Component::Kubelet);
        let settings = NodeSettings {
            version: NodeSettings::VERSION,
            name: name.to_string(),
            api: is_node.then(|| member.api_url()),
            control_plane: member.is_control_plane().then(|| ControlPlaneSettings {
                api: member.api_url(),
                health: CONTROL_HEALTH,
            }),
            etcd: (member.runs(Component::Etcd))
                .then(|| format!("https://127.0.0.1:{}", etcd::CLIENT_PORT)),
            network: network_settings(member),
        };
        let json = serde_json::to_string_pretty(&settings)? + "\n";
        self.file(SETTINGS_FILE, json, &["kbuild-control", "kbuild-network"]);
        Ok(())
    }

    /// What stands in the place of [`Self::add_names`], and of each host's own certificates.
    fn add_server_settings(&mut self, member: &Member) -> Result<()> {
        let (cluster, pool) = (member.cluster, member.pool);
        let seats = seats::of(cluster, pool);
        let mut names = api_names(cluster, member.kubernetes)?;
        names.retain(|_| member.is_control_plane());
        let pulling = pool.pulling.iter();
        let settings = ServerSettings {
            version: ServerSettings::VERSION,
            pool: pool.name.to_string(),
            etcds: match seats.is_empty() {
                true => Vec::new(),
                false => seats::etcds(cluster),
            },
            seats,
            addresses: (pulling.flat_map(|it| joining::node_addresses(member, it))).collect(),
            api: member.is_control_plane().then(|| member.api_url()),
            api_names: names.iter().map(ToString::to_string).collect(),
            network: network_settings(member),
        };
        let json = serde_json::to_string_pretty(&settings)? + "\n";
        let readers = [joining::SERVICE, API, "kbuild-control", "kbuild-network"];
        let names = settings.api_names.join(", ");
        (self.file(SERVER_FILE, json, &readers)).input("names", names, "cluster.extra_names");
        Ok(())
    }

    /// With no `host`, all but the certificates that name one.
    fn add_roles(&mut self, member: &Member, host: Option<&Host>) -> Result<()> {
        if member.runs(Component::Etcd) {
            self.add_etcd(host, member.cluster.has_etcd_pool())?;
        }
        if member.is_control_plane() {
            self.add_control_plane(member, host)?;
            joining::add_token_secrets(member.cluster, &mut self.bundle);
        }
        if member.runs(Component::Kubelet) {
            self.add_node(host)?;
        }
        Ok(())
    }

    fn add_etcd(&mut self, host: Option<&Host>, is_own_pool: bool) -> Result<()> {
        self.ca(
            "etcd-ca",
            &[Etcd::MAIN, Etcd::EVENTS, API, joining::SERVICE],
        )?;
        self.key("etcd-ca", "etcd-ca", &[])?;
        if let Some(host) = host {
            for name in ["etcd-server", "etcd-peer"] {
                self.own_leaf(host, name, &[Etcd::MAIN])?.owner = "etcd:etcd".parse()?;
            }
        }
        self.leaf("etcd-healthcheck-client", &[])?;
        let mut cas = self.public("etcd-ca")?;
        if is_own_pool {
            cas += &self.public(ETCD_CLIENT_CA)?;
        }
        self.file(etcd::CLIENT_CAS, cas, &[Etcd::MAIN, Etcd::EVENTS])
            .origin("cert/etcd-ca");
        Ok(())
    }

    fn add_control_plane(&mut self, member: &Member, host: Option<&Host>) -> Result<()> {
        const MANAGER: &str = "kube-controller-manager";
        if let Some(host) = host {
            self.own_leaf(host, "apiserver", &[API])?;
        }
        for name in [
            "apiserver-etcd-client",
            "apiserver-kubelet-client",
            "front-proxy-client",
        ] {
            self.leaf(name, &[API])?;
        }
        self.leaf("controller-manager", &[MANAGER])?;
        self.leaf("scheduler", &["kube-scheduler"])?;
        self.leaf("super-admin", &["kbuild-control"])?;

        self.key("ca", "ca", &[MANAGER])?;
        let signing = self.entry("ca")?.map(|ca| ca.current().public.clone());
        self.file(SIGNING_CA, signing.unwrap_or_default(), &[MANAGER])
            .origin("cert/ca");
        self.ca("front-proxy-ca", &[API])?;
        self.key("front-proxy-ca", "front-proxy-ca", &[])?;
        if member.cluster.has_etcd_pool() {
            self.ca("etcd-ca", &[API])?;
            self.ca(ETCD_CLIENT_CA, &[])?;
            self.key(ETCD_CLIENT_CA, ETCD_CLIENT_CA, &[])?;
        } else if !member.runs(Component::Etcd) {
            // With the key, it can renew the certificate that it calls etcd with.
            self.ca("etcd-ca", &[API])?;
            self.key("etcd-ca", "etcd-ca", &[])?;
        }
        self.key("sa", "sa", &[API, MANAGER])?;
        self.file(&service_account_keys(), self.public("sa")?, &[API])
            .origin("cert/sa");

        // Once a Secret is written with the key, going back would make it unreadable. A new machine
        // that pulls must go back to nothing, though, since only then does it try again unasked.
        let entry = self.add(ENCRYPTION_CONFIG, encryption_config(self.secrets)?, &[API]);
        entry.origin(ENCRYPTION_KEY).one_way = host.is_some();
        Ok(())
    }

    fn add_node(&mut self, host: Option<&Host>) -> Result<()> {
        let all_but_etcd: Vec<_> = self
            .running
            .iter()
            .copied()
            .filter(|unit| ![Etcd::MAIN, Etcd::EVENTS].contains(unit))
            .collect();
        self.ca("ca", &all_but_etcd)?;
        let Some(host) = host else {
            return Ok(());
        };
        self.own_leaf(host, "kubelet-server", &["kubelet"])?;
        self.own_leaf(
            host,
            "kubelet-client",
            &["kubelet", "kube-proxy", "coredns", "kbuild-network"],
        )?;
        Ok(())
    }

    fn ca(&mut self, name: &str, units: &[&str]) -> Result<()> {
        self.file(&trusted(name), self.public(name)?, units)
            .origin(format!("cert/{name}"));
        Ok(())
    }

    fn leaf(&mut self, name: &str, units: &[&str]) -> Result<&mut Entry> {
        self.pair(name, name, units)
    }

    fn own_leaf(&mut self, host: &Host, name: &str, units: &[&str]) -> Result<&mut Entry> {
        self.pair(name, &format!("{name}/{}", host.name), units)
    }

    /// Gives the key's entry.
    fn pair(&mut self, name: &str, issued_as: &str, units: &[&str]) -> Result<&mut Entry> {
        let public = self
            .entry(issued_as)?
            .map(|leaf| leaf.current().public.clone());
        self.file(&trusted(name), public.unwrap_or_default(), units)
            .origin(format!("cert/{issued_as}"));
        self.key(name, issued_as, units)
    }

    fn key(&mut self, name: &str, issued_as: &str, units: &[&str]) -> Result<&mut Entry> {
        let secret = format!("cert/{issued_as}");
        Ok(self
            .add(&key(name), Body::secret(secret.parse()?), units)
            .origin(secret))
    }

    /// Every trusted certificate of that name; none before it is issued.
    fn public(&self, name: &str) -> Result<String> {
        Ok(self
            .entry(name)?
            .map(secrets::Entry::bundle)
            .unwrap_or_default())
    }

    fn entry(&self, name: &str) -> Result<Option<&secrets::Entry>> {
        Ok(self.secrets.get(&format!("cert/{name}").parse()?))
    }

    fn file(&mut self, path: &str, text: String, units: &[&str]) -> &mut Entry {
        self.add(path, Body::new(text.into_bytes()), units)
    }

    /// A file that restarts those of `units` that run here.
    fn add(&mut self, path: &str, body: Body, units: &[&str]) -> &mut Entry {
        let entry = self.bundle.add(path, Content::File(body));
        let units = units.iter().filter(|unit| self.running.contains(unit));
        entry
            .restart
            .extend(units.map(|unit| format!("{unit}.service")));
        entry
    }
}

fn encryption_config(secrets: &Secrets) -> Result<Body> {
    let head = r#"{
  "apiVersion": "apiserver.config.k8s.io/v1",
  "kind": "EncryptionConfiguration",
  "resources": [{"resources": ["secrets"], "providers": [
    {"secretbox": {"keys": ["#;
    let (mut text, mut keys) = (head.to_owned(), Vec::new());
    for number in encryption::all(secrets)? {
        let comma = if keys.is_empty() { "" } else { ", " };
        text += &format!(r#"{comma}{{"name": "key{number}", "secret": ""#);
        keys.push((text.len(), encryption::name(number)?));
        text += "\"}";
    }
    text += "]}},\n    {\"identity\": {}}\n  ]}]\n}\n";
    Ok(Body {
        bytes: text.into_bytes().into(),
        secrets: keys,
    })
}
