//! Addresses and ranges.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::Serialize;

use super::text::{Invalid, checked_text, is_dns_label, is_word};

/// A range of addresses, named by its first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Cidr(IpNet);

impl Cidr {
    pub fn net(self) -> IpNet {
        self.0
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other.0.network()) || other.contains(self.0.network())
    }

    pub fn is_ipv4(self) -> bool {
        self.0.addr().is_ipv4()
    }

    /// The address `n` after the range's own. In the service range, 1 is the API server's.
    pub fn nth(self, n: u32) -> Option<IpAddr> {
        let address = match self.0.network() {
            IpAddr::V4(first) => IpAddr::V4(first.to_bits().checked_add(n)?.into()),
            IpAddr::V6(first) => IpAddr::V6(first.to_bits().checked_add(n.into())?.into()),
        };
        self.contains(address).then_some(address)
    }
}

impl FromStr for Cidr {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refuse = |remedy| Err(Invalid::not(text, "an address range", remedy));
        // Unlike `IpNet`, `IpAddr` refuses leading zeros, which some programs read as octal.
        let first = text
            .split('/')
            .next()
            .and_then(|first| first.parse::<IpAddr>().ok());
        match first.and(text.parse::<IpNet>().ok()) {
            Some(net) if net == net.trunc() => Ok(Self(net)),
            Some(net) => refuse(format!("start at its first address: \"{}\"", net.trunc())),
            None => {
                refuse("write an address and a prefix length, as in \"10.0.0.0/16\"".to_owned())
            }
        }
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

checked_text! {
    /// In lower case, with no final dot.
    DnsName, check_dns_name
}

fn check_dns_name(text: &str) -> Result<String, Invalid> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let last = name.rsplit('.').next().unwrap_or_default();
    let is_like_ip = last.chars().all(|c| c.is_ascii_digit());
    if name.len() <= 253 && name.split('.').all(is_dns_label) && !is_like_ip {
        return Ok(name);
    }
    Err(Invalid::not(
        text,
        "a DNS name",
        "use letters, digits, hyphens and dots",
    ))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(untagged)]
pub enum Address {
    Ip(IpAddr),
    Dns(DnsName),
}

impl Address {
    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Ip(ip) => Some(*ip),
            Self::Dns(_) => None,
        }
    }
}

impl FromStr for Address {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let remedy = match text.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
            Ok(ip) if ip.is_unspecified() || ip.is_multicast() => "give one machine's address",
            Ok(ip) => return Ok(Self::Ip(ip)),
            Err(_) => match text.parse() {
                Ok(name) => return Ok(Self::Dns(name)),
                Err(_) => "write an IP address or a DNS name, with no port or prefix length",
            },
        };
        Err(Invalid::not(text, "an address", remedy))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Dns(name) => name.fmt(f),
        }
    }
}

/// Splits `host`, `host:port`, `[ipv6]` or `[ipv6]:port`.
fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, rest) = match text.strip_prefix('[') {
        Some(inner) => inner
            .split_once(']')
            .filter(|(ip, _)| ip.parse::<Ipv6Addr>().is_ok())?,
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    if rest.is_empty() {
        return Some((host, None));
    }
    let port = rest.strip_prefix(':').filter(|port| is_word(port, ""))?;
    Some((host, Some(port.parse().ok().filter(|port| *port != 0)?)))
}

/// Where the API server is reached. Displays as an `https://` URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Endpoint {
    pub host: Address,
    pub port: u16,
}

impl FromStr for Endpoint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let rest = text.strip_prefix("https://")?;
            let (host, port) = split_port(rest.strip_suffix('/').unwrap_or(rest))?;
            Some(Self {
                host: host.parse().ok()?,
                port: port.unwrap_or(443),
            })
        };
        let form = "write \"https://HOST:PORT\", with an IPv6 address in brackets";
        parse().ok_or_else(|| Invalid::not(text, "an API endpoint", form))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Address::Ip(IpAddr::V6(ip)) => write!(f, "https://[{ip}]:{}", self.port),
            host => write!(f, "https://{host}:{}", self.port),
        }
    }
}

checked_text! {
    /// `[user@]host[:port]`, or several with commas, as ssh's `ProxyJump` takes them.
    Bastion, check_bastion
}

fn check_bastion(text: &str) -> Result<&str, Invalid> {
    let is_safe = |word: &str, others| is_word(word, others) && !word.starts_with('-');
    let is_hop = |hop: &str| {
        let (user, rest) = hop.split_once('@').unwrap_or(("root", hop));
        is_safe(user, "._-") && split_port(rest).is_some_and(|(host, _)| is_safe(host, "._-:"))
    };
    if text.split(',').all(is_hop) {
        return Ok(text);
    }
    let form = "write \"HOST\" or \"USER@HOST:PORT\", with an IPv6 address in brackets";
    Err(Invalid::not(text, "a bastion", form))
}
