//! A host's NoCloud seed. Its user data is the artifact, byte for byte; the address and the trial's
//! ssh key come in the files beside it. JSON serves as YAML.

use anyhow::Result;
use ipnet::IpNet;
use kbuild_store::Digest;
use serde_json::json;

use super::{Layout, Machine, layout};

/// Apart from `authorized_keys`, so that a config which owns that file does not lock the trial out.
pub(super) const SSHD_CONFIG: &str = "/etc/ssh/sshd_config.d/00-kbuild-trial.conf";

pub struct Seed {
    pub files: Vec<(&'static str, Vec<u8>)>,
    /// Changes with the files and the image, so that cloud-init then runs afresh.
    pub instance: String,
}

impl Seed {
    pub fn new(
        name: &str,
        machine: &Machine,
        layout: &Layout,
        user_data: &[u8],
        public_key: &str,
    ) -> Result<Self> {
        let gateway = layout.gateway(machine.address)?;
        // systemd-resolved sends no such name to a name server unless it is told to.
        let has_local = layout.names.keys().any(|name| name.ends_with(".local"));
        let mut subnet = json!({
            "type": if machine.address.is_ipv4() { "static" } else { "static6" },
            "address": IpNet::new(machine.address, gateway.prefix_len())?,
            "gateway": gateway.addr(),
            "dns_nameservers": [gateway.addr()],
        });
        if has_local {
            subnet["dns_search"] = json!(["~local"]);
        }
        let network = json!({ "version": 1, "config": [{
            "type": "physical", "name": "eth0", "mac_address": layout::mac(name),
            "subnets": [subnet],
        }]});

        let sshd = sshd_config(machine, public_key);
        let write = format!(r#"printf %s "$0" >{SSHD_CONFIG}"#);
        let vendor = json!({ "bootcmd": [["sh", "-c", write, sshd]] });

        let mut files = vec![
            ("user-data", user_data.to_vec()),
            ("vendor-data", format!("#cloud-config\n{vendor}\n").into()),
            ("network-config", network.to_string().into()),
        ];
        let instance = Digest::of(&serde_json::to_vec(&(&files, machine.image))?).short();
        let name = machine.hostname.as_deref().unwrap_or(name);
        let meta = json!({ "instance-id": format!("trial-{instance}"), "local-hostname": name });
        files.push(("meta-data", meta.to_string().into()));
        Ok(Self { files, instance })
    }
}

pub(super) fn sshd_config(machine: &Machine, public_key: &str) -> String {
    let mut sshd = format!(
        "AuthorizedKeysCommand /usr/bin/echo {public_key}\nAuthorizedKeysCommandUser nobody\n"
    );
    if machine.port != 22 {
        sshd += &format!("Port {}\n", machine.port);
    }
    sshd
}
