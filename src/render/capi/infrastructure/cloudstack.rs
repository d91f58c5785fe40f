//! CloudStack's specs, and the data disk that its machines set up.

use serde_json::{Value, json};

use crate::cluster::Role;
use crate::provider::Settings;
use crate::provider::capi::is_uuid;
use crate::render::capi::Scope;
use crate::render::capi::bootstrap::Bootstrap;
use crate::render::capi::user_data::scalar;

pub(super) fn cluster(main: &Scope) -> Value {
    let mut spec = main.site.fields();
    spec["controlPlaneEndpoint"] = main.endpoint();
    for domain in spec["failureDomains"].as_array_mut().into_iter().flatten() {
        domain["acsEndpoint"]["namespace"] = json!(main.inputs.machines.namespace);
        // The schema wants a name even beside an ID.
        let name = &mut domain["zone"]["network"]["name"];
        *name = json!(name.as_str().unwrap_or_default());
    }
    spec
}

pub(super) fn machine(scope: &Scope, image: &str) -> Value {
    let mut spec = scope.managed.machine.fields();
    spec["template"][if is_uuid(image) { "id" } else { "name" }] = json!(image);
    spec
}

pub(super) fn prepare(scope: &Scope, start: &mut Bootstrap) {
    let machine = &scope.managed.machine;
    if let Some(disk) = machine.table("data_disk") {
        if scope.pool.role == Role::Etcd {
            start.before.push(mount_command(&disk));
        } else {
            let [device, filesystem, label, path] = parts(&disk);
            let is_numbered = device.ends_with(|c: char| c.is_ascii_digit());
            let partition = format!("{device}{}1", if is_numbered { "p" } else { "" });
            start.disk_setup = json!({
                "partitions": [
                    {"device": device, "tableType": "gpt", "layout": true, "overwrite": false},
                ],
                "filesystems": [{
                    "device": partition,
                    "filesystem": scalar(filesystem),
                    "label": scalar(label),
                    "overwrite": false,
                }],
            });
            start.mounts = json!([[format!("LABEL={label}"), path]]);
        }
    }
    let links = machine.pairs("symlinks").into_iter();
    start
        .before
        .extend(links.map(|(from, to)| link_command(from, to)));
}

fn parts(disk: &Settings) -> [&str; 4] {
    ["device", "filesystem", "label", "mount_path"].map(|key| disk.text(key).unwrap_or_default())
}

/// etcdadm's config has no disk setup. The keys' forms leave nothing here for a shell to read.
pub fn mount_command(disk: &Settings) -> String {
    let [device, filesystem, label, path] = parts(disk);
    format!(
        "(blkid {device} || mkfs -t {filesystem} -L {label} {device}) && mkdir -p {path} && \
         echo LABEL={label} {path} {filesystem} defaults 0 2 >>/etc/fstab && mount {path}"
    )
}

/// What `from` held moves with it.
pub fn link_command(from: &str, to: &str) -> String {
    let path = from.trim_end_matches('/');
    format!(
        "mkdir -p {to} {from} && ([ -L {path} ] || \
         (cp -a {path}/. {to} && mv {path} {path}.moved && ln -s {to} {path}))"
    )
}
