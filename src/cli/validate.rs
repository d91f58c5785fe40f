//! `kbuild validate`

use anyhow::Result;
use serde_json::json;

use super::project::Project;
use super::{Context, output};
use crate::words::count;

/// Check the spec, without the network or any key
#[derive(clap::Args)]
pub struct Args {}

pub fn run(context: &Context, _: &Args) -> Result<()> {
    let (
        Project {
            spec_path, cluster, ..
        },
        warnings,
    ) = Project::load_with_warnings(context)?;
    let (images, pools, hosts) = (
        cluster.images.len(),
        cluster.pools.len(),
        cluster.hosts().count(),
    );
    if context.globals.json {
        return output::json(&json!({
            "valid": true,
            "cluster": cluster.name,
            "counts": { "images": images, "pools": pools, "hosts": hosts },
            "diagnostics": warnings,
        }));
    }
    output::line(&format!(
        "{} is valid: cluster {} has {}, {} and {}",
        spec_path.display(),
        cluster.name,
        count(images, "image"),
        count(pools, "pool"),
        count(hosts, "host"),
    ))
}
