//! Tinkerbell. Paths start at the spec of a machine.

use kbuild_formats::Format;
use kbuild_publish::Api;

use super::check::{Findings, published_to};
use super::forms::{PATH, SCRIPT, URL, WORD};
use crate::cluster::Platform;
use crate::provider::Kind::{Choice, List, Number, Table};
use crate::provider::{Key, Kind, Provider, Settings, key};

/// In a workflow, it stands for the URL of the pool's image.
pub const IMAGE_MARK: &str = "@IMAGE@";

#[rustfmt::skip]
pub const PROVIDER: Provider = Provider {
    platform: Platform::Tinkerbell,
    cluster: &[key("metadata_urls", "", List(&URL))],
    machine: &[
        key("hardware_labels", "", Kind::LABELS),
        key("required_hardware", "hardwareAffinity.required", List(&Table(REQUIRED))),
        key("preferred_hardware", "hardwareAffinity.preferred", List(&Table(PREFERRED))),
        key("boot_mode", "bootOptions.bootMode", Choice(&["netboot", "isoboot", "iso"])),
        key("iso_url", "bootOptions.isoURL", URL),
        key("workflow", "templateOverride", SCRIPT),
        key("disk", "", PATH),
        key("root_partition", "", Number(1, 128)).or("2"),
        key("actions", "", WORD).or("\"quay.io/tinkerbell/actions\""),
    ],
};

#[rustfmt::skip]
const REQUIRED: &[Key] = &[
    key("labels", "labelSelector.matchLabels", Kind::LABELS),
    key("expressions", "labelSelector.matchExpressions", List(&Table(EXPRESSION))),
];

#[rustfmt::skip]
const PREFERRED: &[Key] = &[
    key("weight", "weight", Number(1, 100)).required("50"),
    key("labels", "hardwareAffinityTerm.labelSelector.matchLabels", Kind::LABELS),
    key("expressions", "hardwareAffinityTerm.labelSelector.matchExpressions", List(&Table(EXPRESSION))),
];

#[rustfmt::skip]
const EXPRESSION: &[Key] = &[
    key("key", "key", Kind::LABEL).required("\"rack\""),
    key("operator", "operator", Choice(&["In", "NotIn", "Exists", "DoesNotExist"])).required("\"In\""),
    key("values", "values", Kind::TEXTS),
];

pub(super) fn check(found: &mut Findings, site: &Settings) {
    let cluster = found.cluster;
    let mut needs_metadata = false;
    for (pool, managed) in cluster.managed_pools() {
        let (name, machine) = (pool.name.as_str(), &managed.machine);
        let at = |key| ["pools", name, "tinkerbell", key];
        let pair = ["hardware_labels", "required_hardware"];
        found.at_most_one(&at(pair[1]), machine, pair);
        for key in ["required_hardware", "preferred_hardware"] {
            let is_empty = |term: &Settings| {
                term.pairs("labels").is_empty() && term.tables("expressions").is_empty()
            };
            if machine.tables(key).iter().any(is_empty) {
                found.missing(&at(key), "labels", "{ type = \"worker\" }");
            }
        }
        if matches!(machine.text("boot_mode"), Some("iso" | "isoboot")) && !machine.has("iso_url") {
            let example = "\"http://10.0.0.2:7171/iso/hook.iso\"";
            found.missing(&at("boot_mode"), "iso_url", example);
        }
        if let Some(image) = pool.image.as_ref().and_then(|it| cluster.images.get(it)) {
            needs_metadata = true;
            if !image.has_recipe("tinkerbell") {
                let cause = format!("image {} would not find its user data", image.name);
                let remedy = "add \"tinkerbell\" to its `recipes`";
                found.error(&["pools", name, "image"], cause, remedy);
            }
        }
        match machine.text("workflow") {
            Some(text) if pool.image.is_some() && !text.contains(IMAGE_MARK) => found.error(
                &at("workflow"),
                "this workflow does not write the pool's image",
                format!("put {IMAGE_MARK} where it takes the image's URL"),
            ),
            Some(_) => {}
            None => {
                needs_metadata = true;
                let http = published_to(cluster, Platform::Http).filter(|_| pool.image.is_some());
                if matches!(http, Some(Api::Http(http)) if http.format != Format::Raw) {
                    found.error(
                        &["providers", "http", "format"],
                        format!("Tinkerbell writes pool {name}'s image to a disk byte for byte"),
                        "set `format = \"raw\"`, or give the pool a `workflow` that converts it",
                    );
                }
            }
        }
    }
    if needs_metadata && site.texts("metadata_urls").is_empty() {
        let example = "[\"http://10.0.0.2:7172\"]";
        found.missing(&["machines", "tinkerbell"], "metadata_urls", example);
    }
}
