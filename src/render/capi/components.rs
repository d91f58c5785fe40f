//! kubeadm's `clusterConfiguration`: the flags and volumes of the control plane's static pods.

use std::collections::BTreeSet;

use kbuild_store::Digest;
use serde_json::{Value, json};

use super::bootstrap::{Arguments, Bootstrap};
use super::infrastructure::Habits;
use super::user_data::literal;
use super::{Scope, aws_iam, etcd, runtime};
use crate::kubernetes::OIDC_CA;

pub const AUDIT_POLICY: &str = "/etc/kubernetes/audit-policy.yaml";
const AUDIT_LOGS: &str = "/var/log/kubernetes";

pub const AUDIT_FLAGS: [(&str, &str); 5] = [
    ("audit-policy-file", AUDIT_POLICY),
    ("audit-log-path", "/var/log/kubernetes/api-audit.log"),
    ("audit-log-maxage", "30"),
    ("audit-log-maxbackup", "10"),
    ("audit-log-maxsize", "512"),
];

/// kubeadm mounts these itself.
const MOUNTED: [&str; 2] = ["/etc/kubernetes/pki", "/etc/ssl/certs"];

pub(super) fn add_files(main: &Scope, start: &mut Bootstrap) {
    if let Some(policy) = main.shared.text("audit_policy") {
        start.file(AUDIT_POLICY, policy);
    }
    if let Some(ca) = oidc_ca(main) {
        start.file(OIDC_CA, ca);
    }
}

fn oidc_ca<'a>(main: &Scope<'a>) -> Option<&'a [u8]> {
    main.kubernetes.options.oidc.as_ref()?.ca.as_deref()
}

pub(super) fn cluster_configuration(main: &Scope) -> Value {
    let (config, habits) = (&main.pool.config, Habits::of(main.managed.platform));
    let mut all = main.shared.fields();
    add_apiserver(main, &mut all["apiServer"]);

    let mut manager = Arguments::from(habits.controller_manager);
    manager.add_users(main, &config.controller_manager);
    complete(main, &mut all["controllerManager"], &manager, Vec::new());

    let mut scheduler = Arguments::default();
    scheduler.add_users(main, &config.scheduler);
    complete(main, &mut all["scheduler"], &scheduler, Vec::new());

    if let Some(external) = etcd::external(main) {
        all["etcd"] = json!({"external": external});
    } else {
        let mut flags = Arguments::default();
        flags.add_users(main, &config.etcd);
        all["etcd"]["local"]["extraArgs"] = flags.list();
    }
    all
}

fn add_apiserver(main: &Scope, component: &mut Value) {
    let (kubernetes, platform) = (main.kubernetes, main.managed.platform);
    let (mut flags, mut volumes) = (Arguments::default(), Vec::new());
    if main.shared.has("audit_policy") {
        flags = Arguments::from(&AUDIT_FLAGS);
        volumes.extend(audit_volumes());
    }
    if let Some(oidc) = &kubernetes.options.oidc {
        for (flag, _, value) in &oidc.flags {
            flags.set(flag, literal(value, platform));
        }
        if oidc.ca.is_some() {
            flags.set("oidc-ca-file", OIDC_CA);
            volumes.push(file_volume("oidc-ca", OIDC_CA));
        }
        // The issuer is the one thing that the API server fetches from outside.
        let variables = runtime::proxy_variables(main).into_iter();
        let variable = |(_, name, value): (_, _, String)| json!({"name": name, "value": literal(&value, platform)});
        component["extraEnvs"] = variables.map(variable).collect();
    }
    if main.shared.has("aws_iam") {
        flags.set(aws_iam::FLAG.0, aws_iam::FLAG.1);
        volumes.extend(aws_iam::volumes());
    }
    flags.add_users(main, &main.pool.config.apiserver);
    complete(main, component, &flags, volumes);

    let usual = Habits::of(platform).api_names;
    let extra = kubernetes.extra_names.iter().map(ToString::to_string);
    let extra = extra.filter(|name| !usual.contains(&name.as_str()));
    component["certSANs"] = usual.iter().map(ToString::to_string).chain(extra).collect();
}

pub fn audit_volumes() -> [Value; 2] {
    let logs = json!({
        "name": "audit-log-dir",
        "hostPath": AUDIT_LOGS,
        "mountPath": AUDIT_LOGS,
        "pathType": "DirectoryOrCreate",
        "readOnly": false,
    });
    [file_volume("audit-policy", AUDIT_POLICY), logs]
}

fn file_volume(name: &str, path: &str) -> Value {
    json!({"name": name, "hostPath": path, "mountPath": path, "pathType": "File", "readOnly": true})
}

/// Sets its flags, and adds to the user's volumes kbuild's, and each file that a flag names.
fn complete(main: &Scope, component: &mut Value, flags: &Arguments, own: Vec<Value>) {
    let given = component["extraVolumes"].as_array();
    let mut volumes = given.cloned().unwrap_or_default();
    let declared = main.pool.config.files.keys().map(|path| path.as_str());
    let raw = main.managed.settings.tables("bootstrap_files");
    let files = BTreeSet::from_iter(declared.chain(raw.iter().filter_map(|it| it.text("path"))));
    let named = flags.values().filter(|path| files.contains(path));
    let named = named.map(|path| {
        let digest = Digest::of(path.as_bytes()).to_string();
        file_volume(&format!("file-{}", &digest[..8]), path)
    });
    for volume in own.into_iter().chain(named) {
        let path = std::path::Path::new(volume["mountPath"].as_str().unwrap_or_default());
        let mounted = volumes.iter().filter_map(|it| it["mountPath"].as_str());
        let is_seen = mounted.chain(MOUNTED).any(|above| path.starts_with(above));
        if !is_seen && volumes.iter().all(|other| other["name"] != volume["name"]) {
            volumes.push(volume);
        }
    }
    volumes.sort_by_key(|volume| volume["name"].to_string());
    component["extraVolumes"] = json!(volumes);
    component["extraArgs"] = flags.list();
}
