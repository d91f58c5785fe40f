//! The unit that holds the API's address on one control-plane host at a time.

use super::{HOST_ENV, Member, etcd, kubeconfig};
use crate::cluster::{Component, Role};
use crate::node::Bundle;

const UNIT: &str = "kbuild-api-address.service";
const SCRIPT: &str = "/etc/kubernetes/api-address.sh";
const KEY: &str = "cluster.floating_address";

pub fn add(member: &Member, bundle: &mut Bundle) {
    let Some(address) = member.kubernetes.floating_address else {
        return;
    };
    // Also those that do not count: one that runs and hears from nobody takes the address.
    let holders = (member.cluster.listed()).filter(|(pool, ..)| pool.role == Role::ControlPlane);
    let holders = Vec::from_iter(holders.map(|(_, host, _)| host.address.to_string())).join(" ");
    let etcd_port = match member.runs(Component::Etcd) {
        true => etcd::METRICS_PORT.to_string(),
        false => String::new(),
    };
    let kubeconfig = kubeconfig("super-admin");
    // As a part of the API server that starts after it, it hands the address on before that stops.
    // A keepalived that is killed leaves the address behind.
    let unit = format!(
        "[Unit]\n\
         Description=The Kubernetes API's floating address\n\
         Wants=network-online.target\n\
         After=network-online.target kube-apiserver.service\n\
         PartOf=kube-apiserver.service\n\
         StartLimitIntervalSec=0\n\n\
         [Service]\n\
         Type=exec\n\
         Restart=always\n\
         RestartSec=2\n\
         RuntimeDirectory=kbuild-api-address\n\
         EnvironmentFile={HOST_ENV}\n\
         Environment=ADDRESS={address} \"HOLDERS={holders}\"\n\
         Environment=KUBECONFIG={kubeconfig} ETCD_HEALTH_PORT={etcd_port}\n\
         ExecStart=/bin/bash {SCRIPT} hold\n\
         ExecStopPost=-/usr/sbin/ip address flush to {address}\n\n\
         [Install]\n\
         WantedBy=multi-user.target kube-apiserver.service\n"
    );
    (bundle.unit(UNIT, unit).origin(KEY))
        .input("address", address, KEY)
        .input("holders", holders, "pools");
    let script = include_str!("api-address.sh");
    bundle.file(SCRIPT, script).origin(KEY).restart(UNIT);
}
