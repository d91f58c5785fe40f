//! What only one host gets: its name and address, and the certificates and keys of its role.

use anyhow::Result;
use kbuild_agent::kubernetes::{
    CONTROL_HEALTH, ControlPlaneSettings, JOIN_FILE, JOIN_VERSION, JoinSettings, NETWORK_HEALTH,
    NetworkSettings, NodeSettings, SETTINGS_FILE, host_environment,
};

use super::control_plane::{ENCRYPTION_CONFIG, SIGNING_CA, service_account_keys};
use super::{HOST_ENV, Member, etcd, has_etcd_pool, joining, key, trusted};
use crate::cluster::{Body, Cluster, Component, Content, Host, Pool};
use crate::node::{Bundle, Entry};
use crate::pki::{ENCRYPTION_KEY, ETCD_CLIENT_CA};
use crate::secrets::{self, Secrets};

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
    if member.runs(Component::Etcd) {
        identity.add_etcd(host, has_etcd_pool(cluster))?;
    }
    if member.is_control_plane() {
        identity.add_control_plane(host, has_etcd_pool(cluster))?;
        joining::add_token_secrets(cluster, &mut identity.bundle);
    }
    if member.runs(Component::Kubelet) {
        identity.add_node(host)?;
    }
    Ok(identity.bundle)
}

/// What a machine of a pool that pulls needs to get itself the rest.
pub fn joining_identity(cluster: &Cluster, pool: &Pool, secrets: &Secrets) -> Result<Bundle> {
    let member = Member::of(cluster, pool, &pool.config).filter(|_| pool.has_nodes());
    let Some((member, pulling)) = member.zip(pool.pulling.as_ref()) else {
        return Ok(Bundle::default());
    };
    let components = running(&member);
    let mut identity = Identity {
        bundle: Bundle::default(),
        running: [&components[..], &[joining::SERVICE]].concat(),
        secrets,
    };
    joining::add_unit(&components, &mut identity.bundle);
    super::stock::relocate(&member, &mut identity.bundle);
    let settings = JoinSettings {
        version: JOIN_VERSION,
        api: member.api_url(),
        addresses: pulling.addresses.iter().map(|range| range.net()).collect(),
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
    let nodes = member.cluster.network.nodes.iter();
    (member.runs(Component::Kubelet) && member.kubernetes.options.pod_network).then(|| {
        NetworkSettings {
            pods: vec![member.kubernetes.pods.net()],
            nodes: nodes.map(|range| range.net()).collect(),
            mtu: None,
            health: NETWORK_HEALTH,
        }
    })
}

/// The services on the member's hosts.
fn running(member: &Member) -> Vec<&'static str> {
    let (options, is_node) = (&member.kubernetes.options, member.runs(Component::Kubelet));
    let services = [
        ("etcd", member.runs(Component::Etcd)),
        ("kube-apiserver", member.is_control_plane()),
        ("kube-controller-manager", member.is_control_plane()),
        ("kube-scheduler", member.is_control_plane()),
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

    fn add_etcd(&mut self, host: &Host, is_own_pool: bool) -> Result<()> {
        self.ca("etcd-ca", &["etcd", "kube-apiserver"])?;
        self.key("etcd-ca", "etcd-ca", &[])?;
        for name in ["etcd-server", "etcd-peer"] {
            self.own_leaf(host, name, &["etcd"])?.owner = "etcd:etcd".parse()?;
        }
        self.leaf("etcd-healthcheck-client", &[])?;
        let mut cas = self.public("etcd-ca")?;
        if is_own_pool {
            cas += &self.public(ETCD_CLIENT_CA)?;
        }
        self.file(etcd::CLIENT_CAS, cas, &["etcd"])
            .origin("cert/etcd-ca");
        Ok(())
    }

    fn add_control_plane(&mut self, host: &Host, has_etcd_pool: bool) -> Result<()> {
        const API: &str = "kube-apiserver";
        const MANAGER: &str = "kube-controller-manager";
        self.own_leaf(host, "apiserver", &[API])?;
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
        if has_etcd_pool {
            self.ca("etcd-ca", &[API])?;
            self.ca(ETCD_CLIENT_CA, &[])?;
            self.key(ETCD_CLIENT_CA, ETCD_CLIENT_CA, &[])?;
        }
        self.key("sa", "sa", &[API, MANAGER])?;
        self.file(&service_account_keys(), self.public("sa")?, &[API])
            .origin("cert/sa");

        // Once a Secret is written with the key, going back would make it unreadable.
        let entry = self.add(ENCRYPTION_CONFIG, encryption_config()?, &[API]);
        entry.one_way().origin(ENCRYPTION_KEY);
        Ok(())
    }

    fn add_node(&mut self, host: &Host) -> Result<()> {
        let all_but_etcd: Vec<_> = self
            .running
            .iter()
            .copied()
            .filter(|unit| *unit != "etcd")
            .collect();
        self.ca("ca", &all_but_etcd)?;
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

fn encryption_config() -> Result<Body> {
    let head = r#"{
  "apiVersion": "apiserver.config.k8s.io/v1",
  "kind": "EncryptionConfiguration",
  "resources": [{"resources": ["secrets"], "providers": [
    {"secretbox": {"keys": [{"name": "key1", "secret": ""#;
    let tail = "\"}]}},\n    {\"identity\": {}}\n  ]}]\n}\n";
    Ok(Body {
        bytes: [head, tail].concat().into_bytes().into(),
        secrets: vec![(head.len(), ENCRYPTION_KEY.parse()?)],
    })
}
