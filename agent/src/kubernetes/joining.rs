//! The two files by which machines that no spec lists become nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::NetworkSettings;

/// On a machine that joins: a [`JoinSettings`].
pub const JOIN_FILE: &str = "/etc/kubernetes/join.json";
/// Beside it: its pool's bootstrap token, as `ID.SECRET`.
pub const JOIN_TOKEN_FILE: &str = "/etc/kubernetes/join-token";
/// On the control plane: a [`JoinRules`].
pub const JOIN_RULES_FILE: &str = "/etc/kubernetes/join-rules.json";
/// With a pool's name after it, the group that the pool's token is in.
pub const JOIN_GROUP: &str = "system:bootstrappers:kbuild:";
pub const JOIN_VERSION: u32 = 1;

/// The same for all of a pool's machines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JoinSettings {
    pub version: u32,
    pub api: String,
    /// Which of its addresses a machine takes as its node's. Empty allows any.
    pub addresses: Vec<IpNet>,
    pub network: Option<NetworkSettings>,
}

/// `control` reads it once, so a change must restart that.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JoinRules {
    pub version: u32,
    pub pools: BTreeMap<String, PoolRules>,
    /// The spec's hosts, whether or not they have Nodes.
    pub listed_names: BTreeSet<String>,
    pub listed_addresses: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolRules {
    /// Patterns for [`name_fits`].
    pub names: Vec<String>,
    /// Empty allows any.
    pub addresses: Vec<IpNet>,
    pub max: u64,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// In `pattern`, `*` stands for any text and `?` for one character.
pub fn name_fits(pattern: &str, name: &str) -> bool {
    // Whether the pattern so far fits the name's first so many bytes.
    let mut fits = vec![false; name.len() + 1];
    fits[0] = true;
    for wanted in pattern.bytes() {
        if wanted == b'*' {
            (1..fits.len()).for_each(|end| fits[end] |= fits[end - 1]);
            continue;
        }
        for (at, found) in name.bytes().enumerate().rev() {
            fits[at + 1] = fits[at] && (wanted == b'?' || wanted == found);
        }
        fits[0] = false;
    }
    fits[name.len()]
}

pub(super) fn address_fits(ranges: &[IpNet], address: &IpAddr) -> bool {
    ranges.is_empty() || ranges.iter().any(|range| range.contains(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_must_fit_the_whole_name() {
        for (pattern, name, fits) in [
            ("*", "a.b", true),
            ("web-*", "web-", true),
            ("web-*", "xweb-1", false),
            ("web-?", "web-1", true),
            ("web-?", "web-12", false),
            ("*-a*b", "x-a-abab", true),
            ("*-a*b", "x-a-aba", false),
            ("web", "web-1", false),
        ] {
            assert_eq!(name_fits(pattern, name), fits, "{pattern} {name}");
        }
    }
}
