//! Tinkerbell's machine templates, and the image inside their workflows.

use serde_json::{Value, json};

use super::yaml_in;
use crate::import::{Draft, Node};
use crate::provider::capi::tinkerbell::{IMAGE_MARK, PROVIDER};
use crate::render::capi::infrastructure::tinkerbell::{FIRST_DISK, Install};

pub fn skip_image_lookup(spec: &Node) {
    for (field, value) in spec.entries() {
        if field.starts_with("imageLookup") {
            value.skip();
        }
    }
}

pub fn machine(site: &Draft, table: &Draft, spec: &Node) {
    let node = spec.get("templateOverride");
    if let Some(text) = node.verbatim() {
        skip_image_lookup(spec);
        if take_install(site, table, &node, &text).is_none() {
            let image = image_in(&text);
            table.set("image", image, &node);
            let marked = image.map_or(text.clone(), |url| text.replace(url, IMAGE_MARK));
            table.set("workflow", marked, &node);
        }
        node.skip();
    }
    table.lift(spec, PROVIDER.machine);
    let required = table.get("required_hardware").unwrap_or_default();
    let labels = &required[0]["labels"];
    if required == json!([{"labels": labels}]) {
        table.remove("required_hardware");
        table.set("hardware_labels", labels.clone(), spec);
    }
}

/// A workflow is a Go template, and so need not be YAML yet.
fn image_in(workflow: &str) -> Option<&str> {
    let mut lines = workflow.lines();
    let url = lines.find_map(|line| line.trim().strip_prefix("IMG_URL:"))?;
    let url = url.trim().trim_matches(['"', '\'']);
    let is_plain = |c: char| c.is_ascii_graphic() && !"{}\"'\\".contains(c);
    (url.contains('/') && url.chars().all(is_plain)).then_some(url)
}

/// kbuild's default workflow for a stock image, as the keys that it is made from.
fn take_install(site: &Draft, table: &Draft, node: &Node, text: &str) -> Option<()> {
    let workflow = yaml_in(text);
    let actions = &workflow["tasks"][0]["actions"];
    let variable = |index: usize, name: &str| actions[index]["environment"][name].as_str();
    let source = yaml_in(variable(1, "CONTENTS")?);
    let urls = source["datasource"]["Ec2"]["metadata_urls"].as_array()?;
    let partition = variable(1, "DEST_DISK")?.rsplit(' ').nth(1)?.parse().ok()?;
    let install = Install {
        image: variable(0, "IMG_URL")?,
        actions: actions[0]["image"].as_str()?.strip_suffix("/image2disk")?,
        disk: variable(0, "DEST_DISK").filter(|disk| *disk != FIRST_DISK),
        cloud_init: Some((urls.iter().filter_map(Value::as_str).collect(), partition)),
    };
    let is_shared = (site.get("metadata_urls")).is_none_or(|known| known == json!(urls));
    (is_shared && install.workflow() == text).then_some(())?;
    site.set("metadata_urls", urls.clone(), node);
    table.set("image", install.image, node);
    table.set("actions", install.actions, node);
    table.set("disk", install.disk, node);
    table.set("root_partition", partition, node);
    Some(())
}
