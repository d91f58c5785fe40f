//! KubeOne's dynamic workers, as the MachineDeployments that it would make of them.

use std::collections::{HashMap, HashSet};

use super::group::Group;
use super::optional;
use super::terraform::Terraform;
use crate::cluster::Platform;
use crate::import::{Draft, Node, Stop};
use crate::provider::machine_controller::{
    GROUP_LABEL, cluster_tag, kubelet_annotations, usual_pace,
};

/// Each field of `loggingConfig`, with its flag and the value that goes without saying.
const LOGGING: [(&str, &str, &str); 2] = [
    ("containerLogMaxSize", "container-log-max-size", "100Mi"),
    ("containerLogMaxFiles", "container-log-max-files", "5"),
];

pub fn logging(config: &Node, layer: &Draft) {
    for (flag, value, node) in log_flags(config) {
        layer.component_flag("kubelet", flag, value, &node);
    }
}

fn log_flags(config: &Node) -> impl Iterator<Item = (&'static str, String, Node)> {
    config.drop_marks();
    LOGGING.into_iter().filter_map(|(field, flag, usual)| {
        let node = config.get(field);
        let value = optional(&node).filter(|it| it != usual && it != "0")?;
        Some((flag, value, node))
    })
}

pub fn import(
    manifest: &Node,
    output: &Terraform,
    cluster: &str,
    platform: Option<Platform>,
    running: &HashSet<&str>,
    spec: &Draft,
) -> Result<Vec<Draft>, Stop> {
    let (written, made) = (
        manifest.get("dynamicWorkers"),
        output.output("kubeone_workers"),
    );
    let Some(platform) = platform else {
        if !written.is_empty() && manifest.get("cloudProvider").entries().is_empty() {
            let cause = "there are dynamic workers, but no platform for them";
            return Err(manifest
                .get("cloudProvider")
                .fail(cause, "name one, as in `aws: {}`"));
        }
        for workers in [written, made] {
            workers.lose(
                "kbuild starts no machines on this platform, so keep applying them with KubeOne",
            );
        }
        return Ok(Vec::new());
    };

    // Of a pool that both have, Terraform only fills the gaps in `cloudProviderSpec`.
    let mut fillers: HashMap<_, _> = made.entries().into_iter().collect();
    let (mut workers, mut names) = (Vec::new(), HashSet::new());
    for worker in written.list() {
        let name = worker.get("name").required_text()?;
        if !names.insert(name.clone()) {
            return Err(worker
                .get("name")
                .fail("an earlier pool has this name", "rename one of them"));
        }
        let filler = fillers.remove(&name);
        workers.push((name, worker, filler));
    }
    let others = made
        .entries()
        .into_iter()
        .filter(|it| !names.contains(&it.0));
    workers.extend(others.map(|(name, worker)| (name, worker, None)));

    let mut pools = Vec::new();
    for (name, worker, filler) in workers {
        if running.contains(name.as_str()) {
            worker.remark(
                format!("the MachineDeployment {name} is taken instead"),
                "compare the two",
            );
            worker.skip();
        } else {
            let group = group(&name, &worker, filler.as_ref(), platform)?;
            pools.push(pool(&group, manifest, cluster, spec));
        }
        filler.inspect(|filler| skip_filler(filler, running.contains(name.as_str())));
    }
    Ok(pools)
}

fn skip_filler(filler: &Node, is_unused: bool) {
    let fields = [filler.entries(), filler.get("providerSpec").entries()].concat();
    for (name, node) in fields {
        if is_unused || !["providerSpec", "cloudProviderSpec"].contains(&name.as_str()) {
            node.skip();
        }
    }
}

fn group(
    name: &str,
    worker: &Node,
    filler: Option<&Node>,
    platform: Platform,
) -> Result<Group, Stop> {
    let (config, replicas) = (worker.get("providerSpec"), worker.get("replicas"));
    replicas.required_text()?;
    worker.get("name").skip();
    let cloud = config.get("cloudProviderSpec");
    let filler = filler.map(|it| it.at("providerSpec.cloudProviderSpec"));
    if !cloud.exists() && filler.is_none() {
        return Err(cloud.fail(
            "this field is missing",
            "add it, or give Terraform's output as well",
        ));
    }
    Ok(Group {
        name: name.to_owned(),
        pool_name: name.to_owned(),
        platform,
        whole: worker.clone(),
        replicas,
        filler,
        annotations: config.get("annotations"),
        machine_annotations: config.get("machineObjectAnnotations"),
        // The second is the first's old name.
        node_annotations: config
            .get("nodeAnnotations")
            .or(config.get("machineAnnotations")),
        taints: config.get("taints"),
        config,
    })
}

fn pool(group: &Group, manifest: &Node, cluster: &str, spec: &Draft) -> Draft {
    // KubeOne writes these over whatever the pool says.
    let labels = group.config.get("labels");
    labels.get(GROUP_LABEL).skip();
    let logged = Vec::from_iter(log_flags(&manifest.get("loggingConfig")).map(|it| it.0));
    for (_, annotation) in kubelet_annotations().filter(|it| logged.contains(&it.0)) {
        group.annotations.get(&annotation).skip();
        group.machine_annotations.get(&annotation).skip();
    }

    let pool = group.pool(spec);
    pool.labels(&labels);
    group.set_pace(&pool, usual_pace(group.config.get("network").exists()));
    if group.platform == Platform::Aws {
        let aws = pool.table("aws");
        let mut tags = aws.get("tags").unwrap_or_default();
        tags[cluster_tag(cluster)] = "shared".into();
        aws.set("tags", tags, &group.config);
        super::cloud::settle_cluster_tag(&aws, &group.config);
    }
    pool
}
