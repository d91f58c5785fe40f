//! The VXLAN device, and its routes, neighbours and forwarding entries. It compares with the
//! kernel and changes only what differs, so a restart disturbs no traffic.
//!
//! Each node's device holds the first address of its pod range. A peer's range is routed through
//! that address, whose MAC address is fixed and leads to the peer's own. Nothing is learnt or flooded.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde_json::Value;

use super::mesh::{Member, Mesh};
use super::tool::{list, run};

const DEVICE: &str = "kbuild-vxlan";
const PORT: u16 = 8472;
const NETWORK_ID: u32 = 1;

/// Makes the device, and gives its MTU.
pub fn ensure_device(own: &Member, mtu: Option<u32>) -> Result<u32> {
    let links = list("ip -json -details address show")?;
    let Member { address, mac, .. } = own;
    let mtu = match mtu {
        Some(mtu) => mtu,
        None => tunnel_mtu(&links, *address)?,
    };
    let mut commands = String::new();
    let mut device = links.iter().find(|link| link["ifname"] == DEVICE);
    if device
        .take_if(|device| !is_tunnel_of(device, own))
        .is_some()
    {
        commands += &format!("link delete {DEVICE}\n");
    }
    if device.is_none() {
        commands += &format!(
            "link add {DEVICE} address {mac} type vxlan id {NETWORK_ID} local {address} dstport {PORT} nolearning\n"
        );
    }
    let is_up = |device: &Value| array(&device["flags"]).any(|flag| flag == "UP");
    if !device
        .is_some_and(|device| device["mtu"] == mtu && device["address"] == **mac && is_up(device))
    {
        commands += &format!("link set {DEVICE} address {mac} mtu {mtu} up\n");
    }
    let held = device
        .into_iter()
        .flat_map(|device| array(&device["addr_info"]));
    let held = held.filter(|info| info["scope"] == "global").map(|info| {
        (
            format!("{}/{}", text(&info["local"]), info["prefixlen"]),
            String::new(),
        )
    });
    let wanted = own
        .ranges
        .iter()
        .map(|range| (IpNet::from(range.network()).to_string(), String::new()));
    commands += &difference("address", &held.collect(), &wanted.collect());
    batch("ip", &commands)?;
    Ok(mtu)
}

fn is_tunnel_of(device: &Value, own: &Member) -> bool {
    let data = &device["linkinfo"]["info_data"];
    let local = data.get("local").or(data.get("local6"));
    data["id"] == NETWORK_ID && data["port"] == PORT && local.and_then(address) == Some(own.address)
}

fn tunnel_mtu(links: &[Value], own: IpAddr) -> Result<u32> {
    let holds_own =
        |link: &&Value| array(&link["addr_info"]).any(|info| address(&info["local"]) == Some(own));
    let link = links
        .iter()
        .find(holds_own)
        .with_context(|| format!("no link here has this Node's address, {own}"))?;
    // An address on loopback says nothing of the wire.
    let mtu = link["mtu"]
        .as_u64()
        .filter(|_| link["link_type"] != "loopback");
    let headers = if own.is_ipv4() { 50 } else { 70 };
    Ok(u32::try_from(mtu.unwrap_or(1500))?.saturating_sub(headers))
}

/// An entry's key, and the rest of the command that makes it.
type Table = BTreeMap<String, String>;

pub fn ensure_peers(mesh: &Mesh) -> Result<()> {
    let (mut forwarding, mut neighbours, mut routes) = (Table::new(), Table::new(), Table::new());
    for Member {
        address,
        mac,
        ranges,
    } in &mesh.peers
    {
        forwarding.insert(mac.clone(), format!("dst {address} self permanent"));
        for range in ranges {
            let gateway = range.network();
            neighbours.insert(gateway.to_string(), format!("lladdr {mac} nud permanent"));
            routes.insert(range.to_string(), format!("via {gateway} onlink"));
        }
    }

    let held = list(&format!("bridge -json fdb show dev {DEVICE}"))?;
    let held = held.iter().map(|entry| {
        (
            text(&entry["mac"]).into(),
            format!("dst {} self permanent", text(&entry["dst"])),
        )
    });
    let forwarded = batch("bridge", &difference("fdb", &held.collect(), &forwarding));

    let held = list(&format!(
        "ip -json neighbour show dev {DEVICE} nud permanent"
    ))?;
    let held = held.iter().map(|entry| {
        (
            text(&entry["dst"]).into(),
            format!("lladdr {} nud permanent", text(&entry["lladdr"])),
        )
    });
    let mut commands = difference("neighbour", &held.collect(), &neighbours);

    let mut held = list(&format!("ip -json -4 route show dev {DEVICE}"))?;
    if mesh.own.ranges.iter().any(|range| range.addr().is_ipv6()) {
        held.extend(list(&format!("ip -json -6 route show dev {DEVICE}"))?);
    }
    let held = held.iter().filter_map(|route| {
        let range = text(&route["dst"])
            .parse()
            .ok()
            .or_else(|| address(&route["dst"]).map(IpNet::from))?;
        Some((
            IpNet::to_string(&range),
            format!("via {} onlink", route["gateway"].as_str()?),
        ))
    });
    commands += &difference("route", &held.collect(), &routes);
    batch("ip", &commands).and(forwarded)
}

/// Batch commands that turn `held` into `wanted`.
fn difference(object: &str, held: &Table, wanted: &Table) -> String {
    let stale = held.iter().filter(|(key, _)| !wanted.contains_key(*key));
    let missing = wanted
        .iter()
        .filter(|(key, rest)| held.get(*key) != Some(rest));
    let line = |verb: &'static str| {
        move |(key, rest)| format!("{object} {verb} {key} dev {DEVICE} {rest}\n")
    };
    stale
        .map(line("delete"))
        .chain(missing.map(line("replace")))
        .collect()
}

/// One failing line does not stop the others.
fn batch(tool: &str, commands: &str) -> Result<()> {
    if !commands.is_empty() {
        run(&format!("{tool} -force -batch -"), commands)?;
    }
    Ok(())
}

fn array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn address(value: &Value) -> Option<IpAddr> {
    text(value).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_is_touched() {
        let table = |entries: [(&str, &str); 3]| {
            entries.map(|(key, rest)| (key.into(), rest.into())).into()
        };
        let held = table([("same", "1"), ("moved", "2"), ("gone", "3")]);
        let wanted = table([("same", "1"), ("moved", "4"), ("new", "5")]);
        assert_eq!(
            difference("route", &held, &wanted).replace(" dev kbuild-vxlan", ""),
            "route delete gone 3\nroute replace moved 4\nroute replace new 5\n"
        );
    }
}
