//! The files for containerd that kbuild renders from `[kubernetes]`, where all nodes have the same.

use super::bootstrap::File;
use super::{Group, Source};
use crate::kubernetes::REGISTRIES;
use crate::render::capi::runtime::{MIRROR_CA, PROXY_FILE, RESTART, hosts};

pub(super) fn read(source: &Source, groups: &[Group]) {
    let nodes = Vec::from_iter(groups.iter().filter(|group| group.role.is_node()));
    take_shared(&nodes, REGISTRIES, |files| mirrors(source, files));
    if take_shared(&nodes, PROXY_FILE, |files| proxy(source, files.first()?)) {
        nodes.iter().for_each(|group| group.skip_command(RESTART));
    }
}

/// Offers `take` the files under `start`, and settles them if it takes them.
fn take_shared(groups: &[&Group], start: &str, take: impl Fn(&[File]) -> Option<()>) -> bool {
    let under = |group: &&Group| {
        let files = group.files().into_iter();
        Vec::from_iter(files.filter(|file| file.path.starts_with(start)))
    };
    let each = Vec::from_iter(groups.iter().map(under));
    let contents =
        |files: &[File]| Vec::from_iter(files.iter().map(|it| [&*it.path, &*it.text].join("\0")));
    let Some(first) = each.first().filter(|files| !files.is_empty()) else {
        return false;
    };
    let wanted = contents(first);
    let is_taken = each.iter().all(|files| contents(files) == wanted) && take(first).is_some();
    if is_taken {
        each.iter().flatten().for_each(|file| file.node.skip());
    }
    is_taken
}

fn mirrors(source: &Source, files: &[File]) -> Option<()> {
    let (cas, files): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.path == MIRROR_CA);
    let is_insecure = files.first()?.text.contains("skip_verify = true");
    let mut all = Vec::new();
    for file in &files {
        let name = file.path.strip_prefix(REGISTRIES)?.strip_prefix('/')?;
        let name = name.strip_suffix("/hosts.toml")?.replace("_default", "*");
        let url = |line: &str| {
            Some(
                line.strip_prefix("[host.\"")?
                    .strip_suffix("\"]")?
                    .to_owned(),
            )
        };
        let urls = Vec::from_iter(file.text.lines().filter_map(url));
        (hosts(&urls, !cas.is_empty(), is_insecure) == file.text).then_some(())?;
        all.push((name, urls, &file.node));
    }
    for (name, urls, node) in all {
        (source.out.at("kubernetes.registry_mirrors")).set(&name, urls, node);
    }
    for ca in cas {
        source.machines().set("mirror_ca", &*ca.text, &ca.node);
    }
    (source.machines()).set(
        "mirror_insecure",
        is_insecure.then_some(true),
        &files[0].node,
    );
    Some(())
}

fn proxy(source: &Source, File { node, text, .. }: &File) -> Option<()> {
    let variable = |name: &str| {
        let start = format!("Environment=\"{name}=");
        let quoted = text.lines().find_map(|line| line.strip_prefix(&start))?;
        serde_json::from_str::<String>(&format!("\"{}", quoted.replace("%%", "%"))).ok()
    };
    let direct = variable("NO_PROXY")?;
    let direct = Vec::from_iter(direct.split(','));
    let [
        "localhost",
        "127.0.0.1",
        "::1",
        ".svc",
        domain,
        pods,
        services,
        rest @ ..,
    ] = &direct[..]
    else {
        return None;
    };
    let (cluster, network) = (source.out.table("cluster"), source.out.table("network"));
    // Workers alone tell of these nowhere else.
    for (table, key, value) in [
        (&cluster, "domain", domain.trim_start_matches('.')),
        (&network, "pods", pods),
        (&network, "services", services),
    ] {
        if !table.has(key) {
            table.set(key, value, node);
        }
    }
    let endpoint = cluster
        .get("endpoint")
        .and_then(|it| it.as_str()?.parse().ok());
    let host = endpoint.map(|it: crate::cluster::Endpoint| it.host.to_string());
    let rest = match (rest, host.as_deref()) {
        ([own, rest @ ..], Some(host)) if *own == host => rest,
        ([nodes, own, rest @ ..], Some(host)) if *own == host => {
            network.set("nodes", *nodes, node);
            rest
        }
        _ => rest,
    };
    let table = source.out.at("kubernetes.proxy");
    table.set("http", variable("HTTP_PROXY"), node);
    table.set("https", variable("HTTPS_PROXY"), node);
    table.set("no_proxy", rest, node);
    Some(())
}
