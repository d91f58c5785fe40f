//! A pool's `cloudProviderSpec`.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::cluster::{Managed, Platform, Pool};
use crate::provider::machine_controller::{cluster_tag, image_field};
use crate::render::objects::Inputs;

pub fn spec(inputs: &Inputs, pool: &Pool, managed: &Managed) -> Result<Value> {
    let (platform, machine) = (managed.platform, &managed.machine);
    let mut spec = machine.fields();
    if let (Some(field), Some(id)) = (image_field(platform), inputs.image(pool)) {
        spec[field] = match platform {
            Platform::Gce => json!(gce_image(id, pool, managed)?),
            // The controller searches these by name, and would not find an ID.
            Platform::Nutanix | Platform::Openstack => json!(inputs.image_name(pool)),
            _ => json!(id),
        };
    }
    // A pool may leave out the one region that its image is published to.
    let placement = pool.placement.as_ref().filter(|_| pool.image.is_some());
    if let Some(region) = placement.and_then(|it| it.target.region.as_ref()) {
        let field = if platform == Platform::Azure {
            "location"
        } else {
            "region"
        };
        or_insert(&mut spec[field], json!(region));
    }
    match platform {
        Platform::Aws => {
            if machine.is_on("cluster_tag") {
                or_insert(
                    &mut spec["tags"][cluster_tag(&inputs.cluster.name)],
                    json!("shared"),
                );
            }
            // The controller wants the table even where it takes every default.
            if machine.is_on("spot") {
                or_insert(&mut spec["spotInstanceConfig"], json!({}));
            }
        }
        Platform::Nutanix => {
            if let Some(port) = machine.number("port") {
                spec["port"] = json!(port.to_string());
            }
        }
        _ => {}
    }
    Ok(spec)
}

fn or_insert(field: &mut Value, value: Value) {
    if field.is_null() {
        *field = value;
    }
}

/// The controller puts `global/images/` before whatever it is given, so it can use only the bare
/// name of an image in the machines' own project.
fn gce_image<'a>(id: &'a str, pool: &Pool, managed: &Managed) -> Result<&'a str> {
    let path = id
        .strip_prefix("projects/")
        .and_then(|it| it.split_once("/global/images/"));
    let Some((project, name)) = path else {
        return Ok(id);
    };
    let own = managed.machine.text("project").unwrap_or(project);
    ensure!(
        own == project,
        "pool {} runs in the project {own}, and machine-controller cannot take its image from {project}; \
         set `[providers.gce] project` to {own}, and publish again",
        pool.name
    );
    Ok(name)
}
