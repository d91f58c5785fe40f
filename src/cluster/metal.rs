//! What the spec says of a physical machine.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use kbuild_agent::install::Choice;
use serde::Serialize;

use super::text::{Invalid, checked_text, choice};
use super::{Cidr, DnsName, SecretName};

/// A listed host's, with `[metal]` and its pool's settings filled in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Metal {
    /// Several form a bond. With none, kbuild cannot install the machine.
    pub macs: Vec<Mac>,
    pub disk: Option<DiskChoice>,
    pub bmc: Option<BmcUrl>,
    /// As the spec has it, whatever has become of the machine since.
    pub spare: bool,
    /// Holds the host's address.
    pub subnet: Option<Cidr>,
    pub gateway: Option<IpAddr>,
    pub name_servers: Vec<IpAddr>,
    pub search: Vec<DnsName>,
    pub vlan: Option<u16>,
    pub mtu: Option<u16>,
    /// There exactly with several MACs.
    pub bond: Option<BondMode>,
    /// The secret that holds `USER:PASSWORD`.
    pub bmc_credentials: Option<SecretName>,
    /// PEM: the controllers' own certificates, or those of their authorities.
    pub bmc_certificates: Option<Arc<[u8]>>,
}

impl Metal {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

choice! {
    /// Why a listed machine is not among its pool's hosts.
    Idle, "a machine's state", {
        Spare = "spare",
        Detached = "detached",
        Deleted = "deleted",
    }
}

choice! {
    BondMode, "a bond's mode", {
        ActiveBackup = "active-backup",
        Lacp = "802.3ad",
        Xor = "balance-xor",
        Adaptive = "balance-alb",
    }
}

/// One interface's address. Displays in lower case, with colons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// One or several, as a spreadsheet's cell has them.
    pub fn list(text: &str) -> Result<Vec<Self>, Invalid> {
        let is_between = |c: char| c.is_whitespace() || ",;+/|".contains(c);
        let several = Vec::from_iter(text.split(is_between).filter(|it| !it.is_empty()));
        match several.first().is_some_and(|it| it.len() >= 11) {
            true => several.into_iter().map(str::parse).collect(),
            false => Ok(vec![text.parse()?]),
        }
    }

    fn octets(text: &str) -> Option<[u8; 6]> {
        let groups = Vec::from_iter(text.split([':', '-', '.', ' ']));
        let width = 12 / groups.len();
        // BSD's tools leave out an octet's leading zero.
        let fits = |group: &&str| group.len() == width || (width == 2 && group.len() == 1);
        let padded = groups.iter().map(|group| format!("{group:0>width$}"));
        let digits: String = groups.iter().all(fits).then(|| padded.collect())?;
        hex::decode(digits).ok()?.try_into().ok()
    }
}

impl FromStr for Mac {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let remedy = match Self::octets(text.trim()) {
            Some(octets) if octets[0] & 1 == 0 && octets != [0; 6] => return Ok(Self(octets)),
            Some(_) => "give one interface's own, and no group's or placeholder",
            None if text.parse::<f64>().is_ok() => {
                "a spreadsheet may have made a number of it; write it with colons"
            }
            None => "write six pairs of hex digits, as in \"52:54:00:12:34:56\"",
        };
        Err(Invalid::not(text, "a MAC address", remedy))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

impl Serialize for Mac {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

checked_text! {
    /// Which of a machine's disks takes the image.
    DiskChoice, check_disk
}

fn check_disk(text: &str) -> Result<&str, Invalid> {
    match text.parse::<Choice>() {
        Ok(_) => Ok(text),
        Err(remedy) => Err(Invalid::not(text, "a disk", remedy)),
    }
}

checked_text! {
    /// A Redfish service, or one of its systems: a whole URL with no login and no final slash.
    BmcUrl, check_bmc
}

fn check_bmc(text: &str) -> Result<String, Invalid> {
    if text.contains(['@', '?']) {
        let remedy = "keep that in a secret, and name it in `bmc_credentials`";
        return Err(Invalid::new("a BMC's address may hold no login", remedy));
    }
    let whole = match text.parse() {
        Ok(IpAddr::V6(ip)) => format!("https://[{ip}]"),
        _ if text.contains("://") => text.to_owned(),
        _ => format!("https://{text}"),
    };
    let url = reqwest::Url::parse(&whole).ok();
    let url = url.filter(|it| matches!(it.scheme(), "http" | "https") && it.fragment().is_none());
    let form = "write its address, or a URL such as \"https://192.0.2.99/redfish/v1/Systems/1\"";
    let url = url.ok_or_else(|| Invalid::not(text, "a Redfish BMC", form))?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_of_a_mac_is_one_address() {
        for text in [
            "00:1b:21:0a:4d:5e",
            "00-1B-21-0A-4D-5E",
            "001b.210a.4d5e",
            "001b-210a-4d5e",
            "001b21-0a4d5e",
            "001B210A4D5E",
            "00 1b 21 0a 4d 5e",
            "0:1b:21:a:4d:5e",
        ] {
            let macs = Mac::list(text).unwrap();
            assert_eq!(macs, [Mac([0, 0x1b, 0x21, 0xa, 0x4d, 0x5e])], "{text}");
        }
        assert_eq!(Mac::list("0:0:0:0:0:1, 0000.0000.0002").unwrap().len(), 2);
        for text in [
            "",
            "1B210A4D5E",
            "5.254E+11",
            "00:1b:21:0a:4d",
            "00:1b:21:0a:4d:5e:6f",
            "ff:ff:ff:ff:ff:ff",
            "00:00:00:00:00:00",
            "é0:1b:21:0a:4d:5e",
            "::::::::::::",
        ] {
            assert!(Mac::list(text).is_err(), "{text}");
        }
    }
}
