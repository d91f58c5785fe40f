//! Acts on etcd on listed hosts, through [`SCRIPT`]: its [`members`], [`snapshots`] and a [`restore`].

mod leaving;
mod members;
mod restore;
mod snapshots;

use anyhow::{Context, Result, ensure};

pub use snapshots::Source;

use super::Fleet;
use crate::cluster::Host;
use crate::etcd::{SCRIPT, data_dir};
use crate::kubernetes::seats;
use crate::remote::Script;
use crate::remote::route::Route;

impl Fleet<'_> {
    fn start_on(&self, host: &Host, verb: &str, args: &[&str]) -> Result<Script> {
        let (route, data) = (Route::to(self.cluster, host), data_dir(self.cluster, host));
        let args = [&[verb, data.as_str()][..], args].concat();
        self.gateway.remote.start_script(&route, SCRIPT, &args)
    }

    /// For a verb with one answer.
    fn run_on(&self, host: &Host, verb: &str, args: &[&str]) -> Result<String> {
        let answer = self
            .start_on(host, verb, args)
            .and_then(|mut it| it.answer());
        answer.with_context(|| format!("on {}", host.name))
    }

    fn listed_etcd(&self) -> Result<&[&Host]> {
        ensure!(
            seats::etcds(self.cluster).is_empty(),
            "etcd runs on a cloud's seats, and kbuild restores only on listed hosts; restore into each \
             seat's volume with etcdutl"
        );
        let hosts = &self.gateway.etcd_hosts;
        ensure!(!hosts.is_empty(), "the spec lists no host that runs etcd");
        Ok(hosts)
    }
}
