//! Why an instance is not what its group would start now.
//!
//! Versions of a launch template are compared by what they hold. So going back to an earlier image
//! spares the instances that still run it.

use std::collections::BTreeSet;

use super::{Census, Group, Instance, Launch};

/// Tags follow a pool's labels and taints, which change in place. The other two are compared with
/// the instance itself.
const COMPARED_ELSEWHERE: [&str; 3] = ["tagSpecificationSet", "imageId", "instanceType"];

/// What an instance was started from. EC2's own tags outlast a detachment.
pub fn launch_of(group: &Group, instance: &Instance) -> Option<Launch> {
    let tag = |name: &str| instance.tags.get(&format!("aws:ec2launchtemplate:{name}"));
    let tagged = tag("id").zip(tag("version")).map(|(id, version)| Launch {
        template: id.clone(),
        version: version.clone(),
    });
    let listed = group.members.get(&instance.id);
    let listed = listed.and_then(|member| member.launch.clone());
    let is_numbered = |launch: &Launch| launch.version.parse::<u64>().is_ok();
    tagged.into_iter().chain(listed).find(is_numbered)
}

/// Empty for one that is up to date, and where the group has no template to start another from.
/// An instance that `pulls_images` is not replaced for one.
pub fn causes(
    census: &Census,
    group: &Group,
    instance: &Instance,
    pulls_images: bool,
) -> Vec<String> {
    let current = |launch| Some((launch, census.templates.get(launch)?));
    let Some((wanted, new)) = group.launch.as_ref().and_then(current) else {
        return Vec::new();
    };
    let mut causes = Vec::new();
    let said = |key: &str| new.data[key].as_str();
    let image = said("imageId").filter(|_| !pulls_images);
    if let Some(image) = image.filter(|it| it.starts_with("ami-") && *it != instance.image) {
        causes.push(format!("image {} → {image}", instance.image));
    }
    let types = match &group.instance_types[..] {
        [] => Vec::from_iter(said("instanceType")),
        mixed => Vec::from_iter(mixed.iter().map(String::as_str)),
    };
    if !types.is_empty() && !types.contains(&&*instance.instance_type) {
        let (old, new) = (&instance.instance_type, types.join(" or "));
        causes.push(format!("instance type {old} → {new}"));
    }
    let Some(launch) = launch_of(group, instance) else {
        return causes;
    };
    let versions = format!(
        "launch template version {} → {}",
        launch.version, new.version
    );
    match census.templates.get(&launch) {
        _ if launch.template != wanted.template => causes.push(format!(
            "launch template {} → {}",
            launch.template, wanted.template
        )),
        None => causes.push(format!("{versions}; the old one has been deleted")),
        Some(old) => {
            let both = [old, new].into_iter().filter_map(|it| it.data.as_object());
            let mut keys = BTreeSet::from_iter(both.flat_map(|it| it.keys().map(String::as_str)));
            let is_alias = image.is_some_and(|it| !it.starts_with("ami-"));
            keys.retain(|key| {
                let counts = !COMPARED_ELSEWHERE.contains(key) || (*key == "imageId" && is_alias);
                counts && old.data[*key] != new.data[*key]
            });
            // By name alone, since user data may hold a secret.
            if !keys.is_empty() {
                causes.push(format!("{versions}: {}", Vec::from_iter(keys).join(", ")));
            }
        }
    }
    causes
}
