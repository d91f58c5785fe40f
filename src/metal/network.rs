//! A machine's static address, bond and VLAN, as systemd-networkd's files.

use anyhow::{Context, Result, ensure};

use crate::cluster::{BondMode, Host};

/// networkd reads it, and it outlasts a change of image. A file in /etc with the same name wins.
pub const FOLDER: &str = "/usr/local/lib/systemd/network";
const BOND: &str = "bond0";

/// Each file's name and text.
pub fn files(host: &Host) -> Result<Vec<(String, String)>> {
    let (name, metal) = (&host.name, &host.metal);
    ensure!(!metal.macs.is_empty(), "{name} has no `mac`; give it one");
    let ip = (host.address.ip())
        .with_context(|| format!("{name}'s address is a DNS name; give it an IP address"))?;
    let subnet = metal.subnet.with_context(|| {
        format!("{name}'s subnet is unknown; set `[network] nodes` or `[metal] subnet`")
    })?;

    let mut addressed = format!("Address={ip}/{}\n", subnet.net().prefix_len());
    addressed.extend(metal.gateway.map(|it| format!("Gateway={it}\n")));
    addressed.extend(metal.name_servers.iter().map(|it| format!("DNS={it}\n")));
    addressed.extend(metal.search.iter().map(|it| format!("Domains={it}\n")));
    let mtu = (metal.mtu).map_or(String::new(), |it| format!("\n[Link]\nMTUBytes={it}\n"));
    let network =
        |matching: &str, keys: &str| format!("[Match]\n{matching}\n{mtu}\n[Network]\n{keys}");
    let carrying = |key: &str| format!("{key}\nLinkLocalAddressing=no\nIPv6AcceptRA=no\n");

    let mut files = Vec::new();
    let mut add = |name: &str, text| files.push((format!("50-kbuild-{name}"), text));
    // A bond gives its ports its own address, and a VLAN takes its parent's.
    let macs = Vec::from_iter(metal.macs.iter().map(ToString::to_string));
    let (mut link, mut matching) = ("port", format!("PermanentMACAddress={}", macs.join(" ")));
    if let Some(mode) = metal.bond {
        let keys = carrying(&format!("Bond={BOND}"));
        add("port.network", network(&matching, &keys));
        let hash = match mode {
            BondMode::Lacp | BondMode::Xor => "TransmitHashPolicy=layer3+4\n",
            BondMode::ActiveBackup | BondMode::Adaptive => "",
        };
        let device = format!("[NetDev]\nName={BOND}\nKind=bond\nMACAddress={}\n", macs[0]);
        let bond = format!("[Bond]\nMode={mode}\nMIIMonitorSec=100ms\n{hash}");
        add("bond.netdev", format!("{device}\n{bond}"));
        (link, matching) = ("bond", format!("Name={BOND}"));
    }
    if let Some(id) = metal.vlan {
        let keys = carrying(&format!("VLAN=vlan{id}"));
        add(&format!("{link}.network"), network(&matching, &keys));
        let device = format!("[NetDev]\nName=vlan{id}\nKind=vlan\n\n[VLAN]\nId={id}\n");
        add("vlan.netdev", device);
        (link, matching) = ("vlan", format!("Name=vlan{id}"));
    }
    add(&format!("{link}.network"), network(&matching, &addressed));
    Ok(files)
}
