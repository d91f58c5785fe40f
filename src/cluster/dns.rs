//! What `[dns]` says of listed hosts' names, and of who keeps them.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::{Address, DnsName, Endpoint, Invalid, SecretName};

/// The keys of `[dns]` that a cloud has no use for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DnsSettings {
    pub domain: Option<DnsName>,
    pub ttl: Option<u32>,
    pub api_addresses: Option<Vec<IpAddr>>,
    pub name_servers: Vec<DnsName>,
    pub updates: Option<Updates>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Updates {
    Rfc2136 {
        server: ServerAddress,
        key: SecretName,
    },
    Route53,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerAddress {
    pub host: Address,
    pub port: u16,
}

impl FromStr for ServerAddress {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Ok(host) = text.parse() {
            return Ok(Self { host, port: 53 });
        }
        match format!("https://{text}").parse() {
            Ok(Endpoint { host, port }) if text.ends_with(&format!(":{port}")) => {
                Ok(Self { host, port })
            }
            _ => {
                let form = "write \"HOST\", \"HOST:PORT\" or \"[IPV6]:PORT\"";
                Err(Invalid::not(text, "a name server's address", form))
            }
        }
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Address::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

/// Whether `name` is `zone`, or lies below it.
pub fn is_within(name: &str, zone: &str) -> bool {
    (name.strip_suffix(zone)).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
