//! The control plane's daemon. Each host runs its own, with no leader: all that it does is safe to
//! do twice.

mod addons;
mod approver;
mod discovery;
mod manifests;

use std::path::Path;

use anyhow::Result;

use super::api::Api;
use super::health::Health;
use super::{Log, NodeSettings, spawn};

pub fn run(root: &Path, log: Log) -> Result<()> {
    let settings = NodeSettings::read(root)?;
    let settings = settings.control_plane()?;
    let api = Api::as_admin(root, settings);
    let health = Health::listen(settings.health, addons::NOT_YET)?;
    let addons = addons::Addons::new(root, &api, log);
    std::thread::scope(|scope| {
        spawn(scope, || health.serve(|| addons.unseen_change()));
        spawn(scope, || approver::run(root, &api, log));
        spawn(scope, || addons.run(&health));
    });
    Ok(())
}
