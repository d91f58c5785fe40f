//! What a machine is to Kubernetes: its role, version, labels and taints.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use super::text::{Invalid, checked_text, choice, is_dns_label, is_word};

choice! {
    Role, "a role", {
        Etcd = "etcd",
        ControlPlane = "control-plane",
        Worker = "worker",
        Bastion = "bastion",
        Plain = "plain",
    }
}

impl Role {
    /// Whether it is part of a Kubernetes cluster.
    pub fn is_kubernetes(self) -> bool {
        self == Self::Etcd || self.is_node()
    }

    /// Whether it runs a kubelet.
    pub fn is_node(self) -> bool {
        matches!(self, Self::ControlPlane | Self::Worker)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct KubernetesVersion {
    pub major: u16,
    pub minor: u16,
    /// When absent, the lock chooses.
    pub patch: Option<u16>,
}

impl KubernetesVersion {
    /// How many minor versions a kubelet may be behind the newest API server.
    pub const MOST_LAG: u16 = 3;
}

impl FromStr for KubernetesVersion {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let number = |part: &str| part.parse().ok().filter(|n: &u16| n.to_string() == part);
        let parts = text.strip_prefix('v').unwrap_or(text).split('.');
        match parts.map(number).collect::<Vec<_>>()[..] {
            [Some(major @ 1), Some(minor)] => Ok(Self {
                major,
                minor,
                patch: None,
            }),
            [Some(major @ 1), Some(minor), patch @ Some(_)] => Ok(Self {
                major,
                minor,
                patch,
            }),
            _ => Err(Invalid::not(
                text,
                "a Kubernetes version",
                "write it as \"1.34\" or \"1.34.2\"",
            )),
        }
    }
}

impl fmt::Display for KubernetesVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)?;
        self.patch.map_or(Ok(()), |patch| write!(f, ".{patch}"))
    }
}

checked_text! {
    /// The key of a label or a taint.
    Label, check_label
}

impl Label {
    /// Whether a kubelet may put it on its own node. Any other has to be set through the API.
    pub fn kubelet_may_set(&self) -> bool {
        const WELL_KNOWN: [&str; 10] = [
            "kubernetes.io/hostname",
            "kubernetes.io/os",
            "kubernetes.io/arch",
            "topology.kubernetes.io/zone",
            "topology.kubernetes.io/region",
            "beta.kubernetes.io/os",
            "beta.kubernetes.io/arch",
            "beta.kubernetes.io/instance-type",
            "failure-domain.beta.kubernetes.io/zone",
            "failure-domain.beta.kubernetes.io/region",
        ];
        let prefix = format!(".{}", self.split_once('/').map_or("", |(prefix, _)| prefix));
        let is_under = |domains: [&str; 2]| domains.iter().any(|domain| prefix.ends_with(domain));
        !is_under([".kubernetes.io", ".k8s.io"])
            || is_under([".kubelet.kubernetes.io", ".node.kubernetes.io"])
            || WELL_KNOWN.contains(&self.as_str())
    }
}

const LABEL_FORM: &str = "use up to 63 letters, digits and inner `._-`";

fn is_label_word(text: &str) -> bool {
    is_word(text, "._-") && text.len() <= 63 && text.trim_matches(['.', '_', '-']) == text
}

fn check_label(text: &str) -> Result<&str, Invalid> {
    let is_prefix = |prefix: &str| prefix.len() <= 253 && prefix.split('.').all(is_dns_label);
    match text.split_once('/') {
        Some((prefix, name)) if is_prefix(prefix) && is_label_word(name) => Ok(text),
        None if is_label_word(text) => Ok(text),
        _ => {
            let form = format!("{LABEL_FORM}, perhaps after a lower-case DNS name and `/`");
            Err(Invalid::not(text, "a label's or taint's key", form))
        }
    }
}

checked_text! {
    /// The value of a label or a taint, which may be empty.
    LabelValue, check_label_value
}

fn check_label_value(text: &str) -> Result<&str, Invalid> {
    if text.is_empty() || is_label_word(text) {
        return Ok(text);
    }
    Err(Invalid::not(text, "a label's or taint's value", LABEL_FORM))
}

choice! {
    Effect, "a taint's effect", {
        NoSchedule = "NoSchedule",
        PreferNoSchedule = "PreferNoSchedule",
        NoExecute = "NoExecute",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Taint {
    pub key: Label,
    pub value: LabelValue,
    pub effect: Effect,
}

impl FromStr for Taint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let form = "write \"KEY=VALUE:EFFECT\" or \"KEY:EFFECT\", as in \"team=ml:NoSchedule\"";
        let (pair, effect) = text
            .rsplit_once(':')
            .ok_or_else(|| Invalid::not(text, "a taint", form))?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        Ok(Self {
            key: key.parse()?,
            value: value.parse()?,
            effect: effect.parse()?,
        })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}
