//! The logins that lead to a host: any bastions, and then the host itself.

use crate::cluster::{Cluster, Host, Role};

/// One login. Where a part is absent, the user's ssh config decides.
pub struct Hop<'a> {
    /// The name under which its key is pinned.
    pub alias: String,
    pub user: Option<&'a str>,
    pub address: String,
    pub port: Option<u16>,
}

impl<'a> Hop<'a> {
    pub fn host(cluster: &'a Cluster, host: &Host) -> Self {
        Self {
            // By name, so that a host keeps its pin when its address changes.
            alias: format!("{}.{}", host.name, cluster.name),
            user: Some(&cluster.ssh.user),
            address: host.address.to_string(),
            port: host.port,
        }
    }

    /// `text` is a checked `[user@]host[:port]`.
    fn written(text: &'a str, cluster: &str) -> Self {
        let (user, rest) = text.split_once('@').unzip();
        let rest = rest.unwrap_or(text);
        let with_port = rest.rsplit_once(':');
        let with_port = with_port.and_then(|(address, port)| Some((address, port.parse().ok()?)));
        let (address, port) = with_port.unzip();
        let address = address.unwrap_or(rest).trim_matches(['[', ']']);
        let alias = format!("{address}-{}.bastion.{cluster}", port.unwrap_or(22));
        Self {
            alias: alias.to_lowercase(),
            user,
            address: address.into(),
            port,
        }
    }
}

/// The host of the cluster's own through which `host` is reached. `[ssh] bastion` takes its place.
pub fn own_bastion<'a>(cluster: &'a Cluster, host: &Host) -> Option<&'a Host> {
    let pools = cluster.pools.values();
    let mut pools = pools.filter(|pool| pool.role == Role::Bastion);
    let is_one = (pools.clone()).any(|pool| pool.hosts.contains_key(&host.name));
    let first = pools.find_map(|pool| pool.hosts.values().next());
    first.filter(|_| !is_one && cluster.ssh.bastion.is_none())
}

pub fn bastions<'a>(cluster: &'a Cluster, host: &Host) -> Vec<Hop<'a>> {
    let written = cluster.ssh.bastion.iter().flat_map(|hops| hops.split(','));
    let written = written.map(|text| Hop::written(text, &cluster.name));
    let own = own_bastion(cluster, host).map(|own| Hop::host(cluster, own));
    written.chain(own).collect()
}

/// The names under which the keys on the way to `host` are pinned, its own last.
pub fn aliases(cluster: &Cluster, host: &Host) -> Vec<String> {
    let hops = bastions(cluster, host).into_iter();
    let hops = hops.chain([Hop::host(cluster, host)]);
    hops.map(|hop| hop.alias).collect()
}
