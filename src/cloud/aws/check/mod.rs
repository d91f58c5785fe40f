//! What AWS would refuse, or would take and then not work with.

mod access;
mod firewall;
mod groups;
mod network;
mod quotas;

use crate::cloud::Cloud;
use crate::cluster::Cluster;
use crate::provider::Objection;

#[derive(Default)]
struct Found(Vec<Objection>);

impl Found {
    fn refuse_if(&mut self, is_so: bool, at: &[&str], cause: &str, remedy: &str) {
        self.add(is_so.then(|| Objection::error(at, cause, remedy)));
    }

    fn warn_if(&mut self, is_so: bool, at: &[&str], cause: &str, remedy: &str) {
        self.add(is_so.then(|| Objection::warning(at, cause, remedy)));
    }

    /// A key of the whole cloud's is objected to once, not for each pool.
    fn add(&mut self, objection: Option<Objection>) {
        let new = objection.filter(|it| !self.0.contains(it));
        self.0.extend(new);
    }
}

pub fn all(cluster: &Cluster, cloud: &Cloud) -> Vec<Objection> {
    let mut found = Found::default();
    if cluster.hub().is_none() {
        network::check(&mut found, cloud);
    }
    access::check(&mut found, cluster, cloud);
    firewall::check(&mut found, cloud);
    groups::check(&mut found, cluster, cloud);
    quotas::check(&mut found, cluster, cloud);
    found.0
}
