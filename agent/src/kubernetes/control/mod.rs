//! The control plane's daemon. Each host runs its own, with no leader: all that it does is safe to
//! do twice.

mod addons;
mod admission;
mod approver;
mod discovery;
pub mod manifests;
mod pools;

pub use pools::POOL_LABEL;

use std::path::Path;

use anyhow::Result;

use super::api::Api;
use super::health::Health;
use super::{Log, NodeSettings, ServerSettings, spawn};

pub fn run(root: &Path, log: Log) -> Result<()> {
    let (node, server) = (NodeSettings::read(root)?, ServerSettings::find(root)?);
    let settings = node.control_plane()?;
    let api = Api::as_admin(root, settings);
    let health = Health::listen(settings.health, addons::NOT_YET)?;
    let addons = addons::Addons::new(root, &api, log);
    let rules = pools::read_rules(root)?;
    let admission = admission::Admission::new(&api, &rules);
    std::thread::scope(|scope| {
        spawn(scope, || health.serve(|| addons.unseen_change()));
        spawn(scope, || approver::run(root, &api, &admission, log));
        if !rules.pools.is_empty() {
            scope.spawn(|| pools::settle(&api, &rules, log));
            spawn(scope, || admission.follow_nodes(log));
        }
        if let Some(server) = &server {
            spawn(scope, || {
                pools::keep_own_node(&api, &rules, &node.name, &server.pool, log)
            });
        }
        spawn(scope, || addons.run(&health));
    });
    Ok(())
}
