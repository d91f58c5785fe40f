//! What reaching, serving and trying a cluster need.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Result, anyhow, ensure};
use rustix::thread::{CapabilitySet, capabilities};

use super::finding::program;
use super::{Examination, Finding, own_arch};
use crate::remote;
use crate::tool::{system_path, user_path};
use crate::trial::{is_native, needs};

/// The lowest that `serve` listens on.
const DHCP_PORT: u16 = 67;

impl Examination<'_> {
    pub(super) fn has_hosts(&self) -> bool {
        self.project.cluster.hosts().next().is_some()
    }

    fn may_have_machines(&self) -> bool {
        !self.has_spec || !self.project.cluster.pools.is_empty()
    }

    pub(super) fn reaching(&self) -> Vec<Finding> {
        let (cluster, mut findings) = (&self.project.cluster, Vec::new());
        let needed_for = "plan, reapply, status, ssh and tunnel";
        if self.may_have_machines() {
            let ssh = program("ssh", "openssh-client", &user_path());
            findings.push(Finding::new("ssh", needed_for, ssh).needed(self.has_hosts()));
        }
        if let Some(identity) = &cluster.ssh.identity {
            let found = remote::check_identity(cluster, &self.project.places);
            let found = found.map(|()| identity.display().to_string());
            findings.push(Finding::new("ssh identity", needed_for, found).needed(self.has_hosts()));
        }
        let needed_for =
            "plan --against, diff with a commit, and reapply's refusal of a stale checkout";
        let git = program("git", "git", &user_path());
        findings.push(Finding::new("git", needed_for, git));
        if !self.has_spec || (cluster.listed()).any(|(_, host, _)| !host.metal.macs.is_empty()) {
            let ip = program("ip", "iproute2", &system_path());
            findings.push(Finding::new("ip", "serve", ip));
            findings.push(Finding::new("low ports", "serve", low_ports()));
        }
        findings
    }

    pub(super) fn trying(&self) -> Vec<Finding> {
        if !self.may_have_machines() {
            return Vec::new();
        }
        let check = |name: &str, needed_for, checked: Result<()>, found: &str| {
            Finding::new(name, needed_for, checked.map(|()| found.to_owned()))
        };
        let (any, qemu) = ("try", "try, with --driver qemu");
        let mut findings = vec![
            check(
                "trial's programs",
                any,
                needs::check_programs(),
                "all are installed",
            ),
            check(
                "trial's network",
                any,
                needs::check_network(),
                "its namespace can be made",
            ),
            check(
                "tap device",
                qemu,
                needs::check_tap(),
                "/dev/net/tun can be opened",
            ),
        ];
        let cluster = &self.project.cluster;
        let images = (cluster.pools.values()).map(|pool| cluster.images.get(pool.image.as_ref()?));
        let mut arches = BTreeSet::from_iter(images.map(|it| it.map_or(own_arch(), |it| it.arch)));
        arches.extend((!self.has_spec).then(own_arch));
        for arch in arches {
            let emulator = needs::check_emulator(arch);
            findings.push(check(
                &format!("QEMU {arch}"),
                qemu,
                emulator,
                "it is installed",
            ));
            let firmware = needs::firmware(arch).map(|[code, _]| code.display().to_string());
            findings.push(Finding::new(format!("firmware {arch}"), qemu, firmware));
            if is_native(arch) {
                let kvm = needs::has_kvm(arch).then_some(()).ok_or_else(|| {
                    anyhow!(
                        "/dev/kvm cannot be used; join the group kvm, or turn on virtualisation"
                    )
                });
                let needed_for = "quick virtual machines";
                findings.push(check("KVM", needed_for, kvm, "/dev/kvm can be used"));
                let nodes = needs::check_namespace_nodes(arch);
                let needed_for = "try, with --driver namespace";
                findings.push(check("namespace nodes", needed_for, nodes, "they can run"));
            }
        }
        findings
    }
}

fn low_ports() -> Result<String> {
    let start = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start");
    let start = start.ok().and_then(|text| text.trim().parse::<u16>().ok());
    let own = capabilities(None)?.effective;
    ensure!(
        own.contains(CapabilitySet::NET_BIND_SERVICE) || start.is_some_and(|it| it <= DHCP_PORT),
        "this user may not listen for DHCP and TFTP; that takes root, or CAP_NET_BIND_SERVICE"
    );
    Ok("this user may listen for DHCP and TFTP".into())
}
