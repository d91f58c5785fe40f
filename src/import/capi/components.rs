//! kubeadm's `clusterConfiguration`: flags, OIDC, the audit policy, volumes and etcd.

use serde_json::Value;

use super::bootstrap::{Flag, flags};
use super::{Group, Source, addons};
use crate::cluster::Address;
use crate::import::{Node, Severity};
use crate::provider::capi::CLUSTER;
use crate::render::capi::components::{AUDIT_FLAGS, AUDIT_POLICY, audit_volumes};
use crate::render::capi::infrastructure::Habits;
use crate::render::capi::{aws_iam, etcd};

const OIDC: [(&str, &str); 6] = [
    ("oidc-issuer-url", "issuer"),
    ("oidc-client-id", "client_id"),
    ("oidc-username-claim", "username_claim"),
    ("oidc-username-prefix", "username_prefix"),
    ("oidc-groups-claim", "groups_claim"),
    ("oidc-groups-prefix", "groups_prefix"),
];

pub(super) fn read(source: &Source, main: &Group, has_etcd_pool: bool, port: &str) {
    let (all, habits) = (
        main.config.get("clusterConfiguration"),
        Habits::of(main.platform),
    );
    apiserver(source, main, &all.get("apiServer"));
    for (component, path, usual) in [
        (
            "controller_manager",
            "controllerManager",
            habits.controller_manager,
        ),
        ("scheduler", "scheduler", &[]),
        ("etcd", "etcd.local", &[]),
    ] {
        let given = flags(&all.at(path).get("extraArgs"), main.platform);
        (given.iter().filter(|flag| !flag.is_among(usual)))
            .for_each(|it| carry(main, component, it));
    }
    source.machines().lift(&all, CLUSTER);

    let external = all.at("etcd.external");
    for (field, path) in etcd::FILES {
        external.get(field).default_is(path);
    }
    match has_etcd_pool {
        true => external.get("endpoints").skip(),
        false => (source.machines()).texts("etcd_endpoints", &external.get("endpoints")),
    }
    for step in ["initConfiguration", "joinConfiguration.controlPlane"] {
        (main.config.at(step).at("localAPIEndpoint.bindPort")).default_is(port);
    }
    for phase in main.config.at("initConfiguration.skipPhases").list() {
        for (key, name) in [("dns", "addon/coredns"), ("kube_proxy", "addon/kube-proxy")] {
            if phase.default_is(name) {
                source.out.table("kubernetes").set(key, false, &phase);
            }
        }
    }
}

fn carry(main: &Group, component: &str, flag: &Flag) {
    if flag.is_jinja {
        let (cause, remedy) = (
            "not carried over, as it is a Jinja template",
            "give the flag a value",
        );
        return flag.node.note(Severity::Loss, cause, remedy);
    }
    (main.pool).component_flag(component, &flag.name, flag.value.as_str(), &flag.node);
}

fn apiserver(source: &Source, main: &Group, given: &Node) {
    let all = flags(&given.get("extraArgs"), main.platform);
    let has = |name: &str| all.iter().any(|flag| flag.name == name);
    let (mut usual, mut volumes) = (Vec::new(), Vec::<Value>::new());
    let is_audited = AUDIT_FLAGS.iter().all(|(name, _)| has(name));
    if let Some(policy) = main.file(AUDIT_POLICY).filter(|_| is_audited) {
        (source.machines()).set("audit_policy", policy.text, &policy.node);
        policy.node.skip();
        usual.extend(AUDIT_FLAGS);
        volumes.extend(audit_volumes());
    }
    if addons::aws_iam(source, main) {
        usual.push(aws_iam::FLAG);
        volumes.extend(aws_iam::volumes());
    }
    let has_oidc = has(OIDC[0].0) && has(OIDC[1].0);
    for flag in all.iter().filter(|flag| !flag.is_among(&usual)) {
        match OIDC.iter().find(|(name, _)| has_oidc && *name == flag.name) {
            Some((_, key)) => {
                (source.out.at("kubernetes.oidc")).set(key, flag.value.as_str(), &flag.node);
            }
            None => carry(main, "apiserver", flag),
        }
    }
    for volume in given.get("extraVolumes").list() {
        let is_same = |own: &Value| {
            let fields = ["name", "hostPath", "mountPath"];
            fields
                .iter()
                .all(|it| volume.get(it).peek() == own[it].as_str())
        };
        if volumes.iter().any(is_same) {
            volume.skip();
        }
    }
    let has_proxy = main
        .file(crate::render::capi::runtime::PROXY_FILE)
        .is_some();
    for variable in given.get("extraEnvs").items() {
        let is_proxy = (variable.get("name").peek()).is_some_and(|it| it.ends_with("_PROXY"));
        if has_oidc && has_proxy && is_proxy {
            variable.skip();
        }
    }
    for item in given.get("certSANs").list() {
        let usual = Habits::of(main.platform).api_names;
        match item.text().filter(|name| !usual.contains(&name.as_str())) {
            Some(name) if name.parse::<Address>().is_err() => {
                item.lose("`cluster.extra_names` takes a machine's address or a DNS name");
            }
            name => source.out.table("cluster").push("extra_names", name, &item),
        }
    }
}
