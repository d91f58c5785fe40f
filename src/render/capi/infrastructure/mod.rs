//! Each provider's cluster and machine template, and what it expects of kubeadm.

pub mod cloudstack;
pub mod nutanix;
pub mod tinkerbell;
pub mod vsphere;

use anyhow::{Context, Result};
use serde_json::json;

use super::bootstrap::Bootstrap;
use super::{Scope, tidy};
use crate::cluster::Platform;
use crate::render::objects::Object;

/// Each platform, how its kinds' names start, and their version.
pub const KINDS: [(Platform, &str, &str); 5] = [
    (Platform::Cloudstack, "CloudStack", "v1beta3"),
    (Platform::Docker, "Docker", "v1beta2"),
    (Platform::Nutanix, "Nutanix", "v1beta1"),
    (Platform::Tinkerbell, "Tinkerbell", "v1beta1"),
    (Platform::Vsphere, "VSphere", "v1beta2"),
];

fn version_and_kind(scope: &Scope, suffix: &str) -> Result<(String, String)> {
    let platform = scope.managed.platform;
    let known = KINDS.iter().find(|(known, ..)| *known == platform);
    let (_, stem, version) = known.with_context(|| format!("{platform} has no provider"))?;
    let version = format!("infrastructure.cluster.x-k8s.io/{version}");
    Ok((version, format!("{stem}{suffix}")))
}

pub(super) fn cluster(main: &Scope) -> Result<Object> {
    let spec = match main.managed.platform {
        Platform::Cloudstack => cloudstack::cluster(main),
        Platform::Nutanix => nutanix::cluster(main),
        Platform::Tinkerbell => json!({"controlPlaneEndpoint": main.endpoint()}),
        Platform::Vsphere => vsphere::cluster(main),
        _ => main.site.fields(),
    };
    let (version, kind) = version_and_kind(main, "Cluster")?;
    let name = main.shared.text("infrastructure_name");
    let body = json!({"apiVersion": version, "kind": kind, "spec": tidy(spec)});
    Ok(main.object(name.unwrap_or(main.cluster_name()), body))
}

pub(super) fn machine_template(scope: &Scope) -> Result<Object> {
    let image = scope.inputs.image(scope.pool);
    let needed = || image.with_context(|| format!("pool {} has no image ID", scope.pool.name));
    let spec = match scope.managed.platform {
        Platform::Cloudstack => cloudstack::machine(scope, needed()?),
        Platform::Nutanix => nutanix::machine(scope, needed()?),
        Platform::Tinkerbell => tinkerbell::machine(scope, needed)?,
        Platform::Vsphere => vsphere::machine(scope, needed()?),
        _ => {
            let mut spec = scope.managed.machine.fields();
            spec["customImage"] = json!(image);
            spec
        }
    };
    let (version, kind) = version_and_kind(scope, "MachineTemplate")?;
    Ok(scope.template(&version, &kind, tidy(spec)))
}

pub(super) fn prepare(scope: &Scope, start: &mut Bootstrap) {
    if scope.managed.platform == Platform::Cloudstack {
        cloudstack::prepare(scope, start);
    }
}

/// What a provider needs kubeadm to be told. Jinja in it is meant.
#[derive(Default)]
pub struct Habits {
    pub node_name: Option<&'static str>,
    pub kubelet: &'static [(&'static str, &'static str)],
    pub controller_manager: &'static [(&'static str, &'static str)],
    /// For the API server's certificate.
    pub api_names: &'static [&'static str],
}

impl Habits {
    pub fn of(platform: Platform) -> Self {
        const EXTERNAL: &[(&str, &str)] = &[("cloud-provider", "external")];
        let node_name = Some("{{ ds.meta_data.hostname }}");
        match platform {
            Platform::Cloudstack => Self {
                node_name,
                kubelet: &[(
                    "provider-id",
                    "cloudstack:///'{{ ds.meta_data.instance_id }}'",
                )],
                ..Self::default()
            },
            Platform::Docker => Self {
                // A container sees how full its host's disk is.
                kubelet: &[(
                    "eviction-hard",
                    "nodefs.available<0%,nodefs.inodesFree<0%,imagefs.available<0%",
                )],
                api_names: &["localhost", "127.0.0.1"],
                ..Self::default()
            },
            Platform::Tinkerbell => Self {
                kubelet: &[("provider-id", "PROVIDER_ID")],
                ..Self::default()
            },
            _ => Self {
                node_name,
                kubelet: EXTERNAL,
                controller_manager: EXTERNAL,
                api_names: &[],
            },
        }
    }
}
