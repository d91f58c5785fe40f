//! The certificates that a cluster needs. They are kubeadm's, and one for each kubelet to serve with.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use super::{Claims, Kind, Usage, Wanted};
use crate::cluster::{Address, Cluster, Host, Kubernetes, Role};
use crate::kubernetes::seats;
use crate::pull::keys;

/// What Secrets are encrypted with in etcd.
pub const ENCRYPTION_KEY: &str = "key/encryption";
/// Signs the API server's certificate for an etcd pool. The control plane can then renew that
/// without holding the key that makes etcd members.
pub const ETCD_CLIENT_CA: &str = "etcd-client-ca";

/// The AWS IAM authenticator serves with it. It is its own CA, and so outlives any machine.
pub const AWS_IAM_CERTIFICATE: &str = "cert/aws-iam-authenticator";
pub const LOCALHOST: &str = "localhost";

const CA: &str = "ca";
const ETCD_CA: &str = "etcd-ca";
const PROXY_CA: &str = "front-proxy-ca";
const ADMINS: Option<&str> = Some("kubeadm:cluster-admins");
const NODES: Option<&str> = Some("system:nodes");

/// Name and common name.
const CAS: [(&str, &str); 3] = [(CA, "kubernetes"), (ETCD_CA, ETCD_CA), (PROXY_CA, PROXY_CA)];

/// Name, CA, common name and organization of the clients that are the same on every host.
#[rustfmt::skip]
const CLIENTS: [(&str, &str, &str, Option<&str>); 7] = [
    ("admin", CA, "kubernetes-admin", ADMINS),
    ("super-admin", CA, "kubernetes-super-admin", Some("system:masters")),
    ("controller-manager", CA, "system:kube-controller-manager", None),
    ("scheduler", CA, "system:kube-scheduler", None),
    ("apiserver-kubelet-client", CA, "kube-apiserver-kubelet-client", ADMINS),
    ("etcd-healthcheck-client", ETCD_CA, "kube-etcd-healthcheck-client", None),
    ("front-proxy-client", PROXY_CA, "front-proxy-client", None),
];

/// Nothing, unless a pool pulls or has a Kubernetes role.
pub fn wanted(cluster: &Cluster) -> Result<Vec<Wanted>> {
    let mut all = [for_kubernetes(cluster)?, for_pulling(cluster)].concat();
    let machines = cluster.machines.as_ref().map(|it| &it.settings);
    if machines.is_some_and(|it| it.knows("aws_iam") && it.has("aws_iam")) {
        all.push(Wanted {
            name: AWS_IAM_CERTIFICATE.parse()?,
            kind: Kind::Ca {
                common_name: LOCALHOST,
            },
        });
    }
    Ok(all)
}

fn for_pulling(cluster: &Cluster) -> Vec<Wanted> {
    let mut all = Vec::new();
    for (pool, _) in cluster.pulling_pools() {
        if all.is_empty() {
            all.push((keys::root_name(), Kind::RootKey));
            all.push((keys::deploy_name(), Kind::DeployKey));
        }
        all.push((keys::pool_key_name(&pool.name), Kind::PoolKey));
        if pool.has_nodes() && !pool.is_pulling_server() {
            all.push((keys::join_token(pool), Kind::JoinToken));
        }
    }
    Vec::from_iter(all.into_iter().map(|(name, kind)| Wanted { name, kind }))
}

fn for_kubernetes(cluster: &Cluster) -> Result<Vec<Wanted>> {
    let roles = BTreeSet::from_iter(cluster.pools.values().map(|pool| pool.role));
    // kubeadm, or whoever made the cluster, has the keys for the other managed pools.
    let has_members = cluster.pools.values().any(|pool| {
        pool.role.is_kubernetes() && (pool.managed.is_none() || pool.runs_kubernetes())
    });
    let Some(kubernetes) = cluster.kubernetes.as_ref().filter(|_| has_members) else {
        return Ok(Vec::new());
    };
    let etcd_role = *roles.get(&Role::Etcd).unwrap_or(&Role::ControlPlane);

    let mut list = List(Vec::new());
    for (name, common_name) in CAS {
        list.add(name, Kind::Ca { common_name })?;
    }
    list.add("sa", Kind::KeyPair)?;
    list.0.push(Wanted {
        name: ENCRYPTION_KEY.parse()?,
        kind: Kind::Key,
    });
    let mut etcd_client_ca = ETCD_CA;
    if etcd_role == Role::Etcd {
        etcd_client_ca = ETCD_CLIENT_CA;
        list.add(
            ETCD_CLIENT_CA,
            Kind::Ca {
                common_name: ETCD_CLIENT_CA,
            },
        )?;
    }
    let etcd_client = claims("kube-apiserver-etcd-client", None, Usage::Client, []);
    list.leaf("apiserver-etcd-client", etcd_client_ca, etcd_client)?;
    for (name, ca, common_name, organization) in CLIENTS {
        list.leaf(
            name,
            ca,
            claims(common_name, organization, Usage::Client, []),
        )?;
    }
    for (pool, host) in cluster.hosts() {
        let mut add = |name, ca, claims| list.leaf(&format!("{name}/{}", host.name), ca, claims);
        if pool.role == Role::ControlPlane {
            let names = local_names(host)?.chain(api_names(cluster, kubernetes)?);
            add(
                "apiserver",
                CA,
                claims("kube-apiserver", None, Usage::Server, names),
            )?;
        }
        if pool.role == etcd_role {
            let member = claims(&host.name, None, Usage::Both, local_names(host)?);
            add("etcd-server", ETCD_CA, member.clone())?;
            add("etcd-peer", ETCD_CA, member)?;
        }
        if pool.role.is_node() {
            let node = format!("system:node:{}", host.name);
            let server = claims(&node, NODES, Usage::Server, own_names(host));
            add("kubelet-server", CA, server)?;
            add(
                "kubelet-client",
                CA,
                claims(&node, NODES, Usage::Client, []),
            )?;
        }
    }
    Ok(list.0)
}

struct List(Vec<Wanted>);

impl List {
    fn add(&mut self, name: &str, kind: Kind) -> Result<()> {
        let name = format!("cert/{name}").parse()?;
        self.0.push(Wanted { name, kind });
        Ok(())
    }

    fn leaf(&mut self, name: &str, ca: &str, claims: Claims) -> Result<()> {
        let ca = format!("cert/{ca}").parse()?;
        self.add(name, Kind::Leaf { ca, claims })
    }
}

fn claims(
    common_name: &str,
    organization: Option<&str>,
    usage: Usage,
    names: impl IntoIterator<Item = Address>,
) -> Claims {
    Claims {
        common_name: common_name.to_owned(),
        organization: organization.map(str::to_owned),
        usage,
        names: names.into_iter().collect(),
    }
}

fn own_names(host: &Host) -> impl Iterator<Item = Address> {
    // A name that is all digits is no DNS name.
    let name = host.name.parse().ok().map(Address::Dns);
    name.into_iter().chain([host.address.clone()])
}

/// For a server that its own host calls too.
fn local_names(host: &Host) -> Result<impl Iterator<Item = Address>> {
    Ok(own_names(host).chain([
        "localhost".parse()?,
        Address::Ip(Ipv4Addr::LOCALHOST.into()),
        Address::Ip(Ipv6Addr::LOCALHOST.into()),
    ]))
}

pub fn api_names(cluster: &Cluster, kubernetes: &Kubernetes) -> Result<Vec<Address>> {
    let mut names = vec![
        "kubernetes".parse()?,
        "kubernetes.default".parse()?,
        "kubernetes.default.svc".parse()?,
        format!("kubernetes.default.svc.{}", kubernetes.domain).parse()?,
    ];
    names.extend(kubernetes.services.nth(1).map(Address::Ip));
    names.extend(kubernetes.endpoint.iter().map(|at| at.host.clone()));
    names.extend(seats::internal_endpoint(cluster).map(|at| at.host.clone()));
    names.extend(kubernetes.floating_address.map(Address::Ip));
    names.extend(kubernetes.extra_names.iter().cloned());
    Ok(names)
}
