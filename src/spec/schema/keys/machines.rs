//! The keys of `[machines]`, and of a managed pool.

use super::noted::{Notes, noted, with_defaults_elsewhere};
use super::{capi, machine_controller};
use crate::cluster::{Controller, Platform};
use crate::provider::{self, Provider, Route};
use crate::spec::schema::Shape::Text;
use crate::spec::schema::shape::{key, only, section, table, word};
use crate::spec::schema::{Key, Shape, When};

/// What is said of one controller's keys.
pub struct Guide {
    pub controller: Controller,
    pub title: &'static str,
    pub cluster: &'static Notes,
    pub pool: &'static Notes,
    pub platform: fn(Platform) -> &'static Notes,
}

const GUIDES: [Guide; 2] = [capi::GUIDE, machine_controller::GUIDE];

impl Guide {
    fn route(&self) -> &'static Route {
        Route::of(self.controller)
    }

    fn section(&self, table: &str, keys: Vec<Key>) -> Vec<Key> {
        let keys = section(&format!("`[{table}]` with {}", self.title), keys);
        only(When::Controller(self.controller), keys)
    }

    fn pool_keys(&self) -> Vec<Key> {
        let keys = with_defaults_elsewhere(self.route().pool, self.pool);
        self.section("pools.NAME.machines", keys)
    }
}

#[rustfmt::skip]
pub fn machines() -> Shape {
    let mut keys = vec![
        key("controller", word(Controller::NAMES), "`\"capi\"` for [Cluster API](capi.md), or [`\"machine-controller\"`](machine-controller.md)").required(),
        key("namespace", Text, "Where the objects go").usually("`\"default\"`, or `\"kube-system\"` for machine-controller"),
        key("context", Text, "The kubeconfig's context for the cluster in which the controller runs").usually("[found from the kubeconfig](machines.md)"),
    ];
    for platform in Platform::ALL {
        let inner = [of_provider(platform, "machines", |it| it.cluster), machine(platform)].concat();
        if !inner.is_empty() {
            keys.push(key(platform.name(), table(inner), "The cluster's settings on this platform, and defaults for its pools there"));
        }
    }
    let mut keys = section("`[machines]`", keys);
    for guide in &GUIDES {
        keys.extend(guide.section("machines", noted(guide.route().cluster, guide.cluster)));
        keys.extend(guide.pool_keys());
    }
    table(keys)
}

#[rustfmt::skip]
pub fn of_pool() -> Shape {
    let mut keys = section("`[pools.NAME.machines]`", [
        key("name", Text, "The name of its MachineDeployment, control plane or etcd cluster").usually("the controller's usual one"),
        key("kubernetes", Text, "The whole version that a stock image holds, such as `\"1.33.4\"`").usually("the cluster's"),
    ]);
    keys.extend(GUIDES.iter().flat_map(Guide::pool_keys));
    table(keys)
}

/// What controllers take in a pool's platform table.
pub fn machine(platform: Platform) -> Vec<Key> {
    of_provider(platform, "pools.NAME", |it| it.machine)
}

fn of_provider(
    platform: Platform,
    parent: &str,
    part: fn(&Provider) -> &'static [provider::Key],
) -> Vec<Key> {
    let keys = |guide: &Guide| {
        let keys = guide.route().provider(platform).map(part);
        let keys = with_defaults_elsewhere(keys.unwrap_or_default(), (guide.platform)(platform));
        guide.section(&format!("{parent}.{platform}"), keys)
    };
    GUIDES.iter().flat_map(keys).collect()
}
