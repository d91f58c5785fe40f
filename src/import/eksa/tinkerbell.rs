//! TinkerbellDatacenterConfig, TinkerbellMachineConfig and TinkerbellTemplateConfig.

use serde_json::Value;

use super::{Config, look_up};
use crate::import::{Draft, Node, Severity};
use crate::provider::capi::tinkerbell::{IMAGE_MARK, PROVIDER};
use crate::render::yaml;

/// The actions that EKS Anywhere builds into the system that runs workflows.
const ACTIONS: &str = "127.0.0.1/embedded";

pub fn site(config: &Config) {
    let given = config.datacenter.get("spec");
    let has_balancer = given.get("skipLoadBalancerDeployment").default_is("false");
    // Workers would hold the addresses of Services, Tinkerbell's own among them.
    let has_workers = !config.spec.get("workerNodeGroupConfigurations").is_empty();
    if has_balancer && !has_workers && !config.machines().has("kube_vip") {
        (config.machines().table("kube_vip")).set("services", true, &given);
    }
    given.advise("it is a setting of the Tinkerbell stack, which kbuild leaves as it is");
}

pub fn machine(config: &Config, table: &Draft, given: &Node) {
    let site = config.datacenter.get("spec");
    table.lift(given, PROVIDER.machine);
    table.take(
        "hardware_labels",
        &given.get("hardwareSelector"),
        PROVIDER.machine,
    );
    let (address, boot) = (site.get("tinkerbellIP"), site.get("isoBoot"));
    let url = |port_and_path: &str| {
        address
            .text()
            .map(|it| format!("http://{it}:{port_and_path}"))
    };
    if boot.flag() == Some(true) {
        table.set("boot_mode", "iso", &boot);
        table.set("iso_url", url("7171/iso/hook.iso"), &boot);
    } else {
        table.set("boot_mode", "netboot", &boot);
    }
    let (shared, own) = (site.get("osImageURL"), given.get("osImageURL"));
    table.text("image", &shared);
    table.text("image", &own);

    let reference = given.get("templateRef");
    let template = look_up(
        config.documents,
        &config.cluster,
        &reference,
        "TinkerbellTemplateConfig",
    );
    if template.is_none() && !reference.get("name").is_empty() {
        let remedy = "give its file as well, or keep the usual workflow that the pool gets";
        reference.lose(format!(
            "there is no such TinkerbellTemplateConfig; {remedy}"
        ));
    }
    let metadata = url("7172");
    match template
        .map(|it| it.at("spec.template"))
        .filter(|it| !it.get("tasks").is_empty())
    {
        Some(workflow) => own_workflow(table, &workflow),
        None => {
            config.site().push("metadata_urls", metadata, &address);
            table.set("actions", ACTIONS, given);
            if given.get("osFamily").peek() == Some("redhat") {
                table.set("root_partition", 1, given);
            }
            note_usual_workflow(config, boot.flag() == Some(true));
        }
    }
}

/// What EKS Anywhere's usual workflow does, and kbuild's does not.
fn note_usual_workflow(config: &Config, boots_from_iso: bool) {
    let remedy = "if that will not do, copy `templateOverride` from the present \
        TinkerbellMachineTemplate to the pool's `tinkerbell.workflow`";
    // A machine that boots from the network has DHCP.
    let severity = match boots_from_iso {
        true => Severity::Loss,
        false => Severity::Remark,
    };
    let cause = "new machines get their addresses by DHCP, with no static address or VLAN";
    config.datacenter.note(severity, cause, remedy);
    let proxy = config.spec.get("proxyConfiguration");
    if !proxy.is_empty() {
        let cause = "new machines fetch their image without the proxy";
        proxy.note(Severity::Loss, cause, remedy);
    }
}

/// The image that it writes becomes the pool's, so that one line can change it.
fn own_workflow(table: &Draft, workflow: &Node) {
    let (mut value, mut images) = (workflow.json(), Vec::new());
    value["version"] = workflow.get("version").text().unwrap_or_default().into();
    for (index, task) in workflow.get("tasks").list().iter().enumerate() {
        let place = format!("/tasks/{index}");
        environment(&mut value, &place, task);
        for (index, action) in task.get("actions").list().iter().enumerate() {
            let place = format!("{place}/actions/{index}");
            environment(&mut value, &place, action);
            let image = action.at("environment.IMG_URL");
            if image
                .peek()
                .is_some_and(|url| url.starts_with("http") && !url.contains("{{"))
            {
                images.push((format!("{place}/environment/IMG_URL"), image));
            }
        }
    }
    if let [(place, image)] = &images[..]
        && let Some(url) = value.pointer_mut(place)
    {
        *url = IMAGE_MARK.into();
        table.text("image", image);
    }
    let text: String = yaml::document(&value)
        .lines()
        .map(keep_template_quotes)
        .collect();
    table.set("workflow", text, workflow);
}

/// Its values are text, however they are written.
fn environment(workflow: &mut Value, place: &str, given: &Node) {
    if let Some(variables) = workflow.pointer_mut(&format!("{place}/environment")) {
        *variables = given.get("environment").pairs().into_iter().collect();
    }
}

/// Tinkerbell fills in `{{ … }}` before it reads the YAML, so a quote in there cannot be escaped.
fn keep_template_quotes(line: &str) -> String {
    let quoted = line.find('"').map(|start| line.split_at(start));
    let parsed =
        quoted.and_then(|(key, text)| Some((key, serde_json::from_str::<String>(text).ok()?)));
    match parsed {
        Some((key, text)) if text.contains("{{") && text.contains('"') && !text.contains('\n') => {
            format!("{key}'{}'\n", text.replace('\'', "''"))
        }
        _ => format!("{line}\n"),
    }
}
