//! Each provider's cluster and machine templates.

use serde_json::json;

use super::{Group, Source, tinkerbell};
use crate::cluster::{Platform, one_of};
use crate::import::eksa::nutanix as prism;
use crate::import::{Draft, Node, Stop};
use crate::provider::capi::{ROUTE, cloudstack, is_uuid, nutanix, vsphere};
use crate::provider::{Provider, Settings};
use crate::render::capi::infrastructure::{self as rendered, KINDS};

fn provider(object: &Node, suffix: &str) -> Result<&'static Provider, Stop> {
    let stem = object.kind().strip_suffix(suffix);
    let known = KINDS.iter().find(|(_, known, _)| Some(*known) == stem);
    known
        .and_then(|(it, ..)| ROUTE.provider(*it))
        .ok_or_else(|| {
            let kinds = KINDS.map(|(_, stem, _)| format!("{stem}{suffix}"));
            let remedy = format!(
                "it renders {}",
                one_of(&kinds.each_ref().map(String::as_str))
            );
            object.fail("kbuild has no such provider for Cluster API", remedy)
        })
}

pub(super) fn cluster(source: &Source, object: &Node) -> Result<(), Stop> {
    let (provider, spec) = (provider(object, "Cluster")?, object.get("spec"));
    let site = source.machines().table(provider.platform.name());
    site.trace(object);
    match provider.platform {
        Platform::Cloudstack => {
            spec.get("syncWithACS").default_is("true");
            for domain in spec.get("failureDomains").list() {
                (domain.at("acsEndpoint.namespace")).default_is(object.namespace());
            }
        }
        Platform::Nutanix => nutanix_cluster(source, &site, &spec),
        // They find an image only for a machine that has no workflow.
        Platform::Tinkerbell => tinkerbell::skip_image_lookup(&spec),
        Platform::Vsphere => vsphere_cluster(source, &site, &spec),
        _ => {}
    }
    site.lift(&spec, provider.cluster);
    Ok(())
}

pub(super) fn machine(source: &Source, template: &Node, pool: &Draft) -> Result<Platform, Stop> {
    let provider = provider(template, "MachineTemplate")?;
    let (platform, spec) = (provider.platform, template.at("spec.template.spec"));
    let (table, site) = (
        pool.table(platform.name()),
        source.machines().table(platform.name()),
    );
    table.keep(template);
    // Each machine gets its own.
    spec.get("providerID").skip();
    match platform {
        Platform::Cloudstack => cloudstack_machine(&table, template, &spec),
        Platform::Nutanix => {
            prism::machine(&table, &spec);
            table.set("subnet", prism::subnets(&spec.get("subnet")), &spec);
        }
        Platform::Tinkerbell => tinkerbell::machine(&site, &table, &spec),
        Platform::Vsphere => vsphere_machine(&site, &table, &spec),
        _ => {
            table.text("image", &spec.get("customImage"));
            table.lift(&spec, provider.machine);
        }
    }
    Ok(platform)
}

fn vsphere_cluster(source: &Source, site: &Draft, spec: &Node) {
    // The provider writes these.
    spec.get("clusterModules").skip();
    let name = spec.at("identityRef.name");
    if spec.at("identityRef.kind").text().as_deref() == Some("VSphereClusterIdentity") {
        site.text("identity", &name);
    } else if !name.default_is(&rendered::vsphere::usual_secret(source.name)) {
        site.text("credentials_secret", &name);
    }
}

fn vsphere_machine(site: &Draft, table: &Draft, spec: &Node) {
    table.text("image", &spec.get("template"));
    for key in ["server", "thumbprint"] {
        let node = spec.get(key);
        match site.get(key) {
            Some(known) => drop(node.default_is(known.as_str().unwrap_or_default())),
            None => site.text(key, &node),
        }
    }
    table.lift(spec, vsphere::PROVIDER.machine);
    let networks = table.get("networks").unwrap_or_default();
    let name = &networks[0]["name"];
    if networks == json!([{"name": name, "dhcp4": true}]) {
        table.remove("networks");
        table.set("network", name.clone(), spec);
    }
}

fn nutanix_cluster(source: &Source, site: &Draft, spec: &Node) {
    let central = spec.get("prismCentral");
    for (path, usual) in [
        ("port", &*nutanix::USUAL_PORT.to_string()),
        ("insecure", "false"),
        ("additionalTrustBundle.kind", "String"),
        ("credentialRef.kind", "Secret"),
        (
            "credentialRef.name",
            &rendered::nutanix::usual_secret(source.name),
        ),
    ] {
        central.at(path).default_is(usual);
    }
    (central.at("additionalTrustBundle.name"))
        .advise("put the certificates in `machines.nutanix.ca`");
    for domain in spec.get("failureDomains").list() {
        let table = json!({
            "name": domain.get("name").text(),
            "cluster": prism::identifier(&domain.get("cluster")),
            "subnet": prism::subnets(&domain.get("subnets")),
            "control_plane": domain.get("controlPlane").flag(),
        });
        site.push("failure_domains", table, &domain);
    }
}

fn cloudstack_machine(table: &Draft, template: &Node, spec: &Node) {
    let (id, name) = (spec.at("template.id"), spec.at("template.name"));
    let has_id = id.peek().is_some_and(is_uuid) || name.is_empty();
    table.text("image", if has_id { &id } else { &name });
    spec.get("template").skip();
    // EKS Anywhere's copy of what the spec and the commands say.
    for (key, value) in template.at("metadata.annotations").entries() {
        if key.contains(".cloudstack.anywhere.eks.amazonaws.com/") {
            value.skip();
        }
    }
    table.lift(spec, cloudstack::PROVIDER.machine);
}

/// Takes what kbuild renders into a config from the platform's keys.
pub(super) fn skip_preparation(group: &Group) {
    if group.platform != Platform::Cloudstack {
        return;
    }
    let table = group.pool.table("cloudstack");
    let disk = table
        .get("data_disk")
        .map(|it| ("data_disk".to_owned(), it));
    let machine = Settings::new(cloudstack::PROVIDER.machine, disk.into_iter().collect());
    if let Some(disk) = machine.table("data_disk") {
        group.skip_command(&rendered::cloudstack::mount_command(&disk));
        // EKS Anywhere's command for the same, which must not run after kbuild's.
        let partitions = format!("| sfdisk {} &&", disk.text("device").unwrap_or_default());
        let commands = group.commands("pre").items();
        (commands
            .iter()
            .filter(|it| it.peek().is_some_and(|text| text.contains(&partitions))))
        .for_each(Node::skip);
        for path in [
            "diskSetup.partitions.0",
            "diskSetup.filesystems.0",
            "mounts.0",
        ] {
            group.config.at(path).skip();
        }
    }
    for command in group.commands("pre").items() {
        let text = command.peek().unwrap_or_default();
        if let ["mkdir", "-p", to, from, ..] = Vec::from_iter(text.split(' '))[..]
            && text == rendered::cloudstack::link_command(from, to)
        {
            table.table("symlinks").set(from, to, &command);
            command.skip();
        }
    }
}
