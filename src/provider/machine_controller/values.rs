//! The kinds of value in machine-controller's fields. Most may also be read from a Secret or a ConfigMap.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::cluster::{ForeignName, Invalid, SshKey};
use crate::provider::{Key, Kind, key};

const ENTRY: Kind = Kind::Table(&[
    key("name", "name", Kind::OBJECT_NAME).required("\"cloud-credentials\""),
    key("key", "key", Kind::Form(check_entry_key)).required("\"token\""),
    key("namespace", "namespace", Kind::OBJECT_NAME).or("\"kube-system\""),
]);

pub const REFERENCE: Kind = Kind::Table(&[
    key("secret", "secretKeyRef", ENTRY),
    key("config_map", "configMapKeyRef", ENTRY),
]);

macro_rules! or_reference {
    ($kind:expr) => {
        Kind::Any(&[$kind, super::values::REFERENCE])
    };
}
pub(super) use or_reference;

pub const TEXT: Kind = or_reference!(Kind::Text);
pub const TEXTS: Kind = Kind::List(&TEXT);
pub const FLAG: Kind = or_reference!(Kind::Flag);
pub const ADDRESS: Kind = or_reference!(Kind::Form(check_no_login));
pub const DURATION: Kind = or_reference!(Kind::Form(check_duration));
pub const PRICE: Kind = or_reference!(Kind::Form(check_price));

const IN_SECRET: &str = "{ name = \"cloud-credentials\", key = \"token\" }";
pub const CREDENTIAL: Kind = Kind::Any(&[
    Kind::Table(&[key("secret", "secretKeyRef", ENTRY).required(IN_SECRET)]),
    Kind::Form(refuse_credential),
]);

pub const IP: Kind = Kind::Form(check_ip);
pub const IP_WITH_PREFIX: Kind = Kind::Form(check_ip_with_prefix);
pub const SSH_KEY: Kind = Kind::Form(|text| text.parse::<SshKey>().map(drop));
pub const CLOUD_CONFIG: Kind = Kind::Form(check_cloud_config);

/// Whether the key takes nothing but a reference to a Secret.
pub fn is_credential(key: &Key) -> bool {
    matches!(key.kind, Kind::Any([Kind::Table([only]), _]) if only.name == "secret")
}

fn refuse_credential(_: &str) -> Result<(), Invalid> {
    let remedy = format!(
        "put it in a Secret and write {{ secret = {IN_SECRET} }}, or leave the key out \
         to use machine-controller's own environment"
    );
    Err(Invalid::new(
        "a credential does not belong in the spec",
        remedy,
    ))
}

fn check_entry_key(text: &str) -> Result<(), Invalid> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=253).contains(&text.len()) && text.chars().all(is_allowed) {
        return Ok(());
    }
    let form = "use letters, digits and `._-`";
    Err(Invalid::not(text, "a key of a Secret or ConfigMap", form))
}

fn check_no_login(text: &str) -> Result<(), Invalid> {
    if text.contains('@') {
        let remedy = "take it out, or put the whole address in a Secret and refer to that";
        return Err(Invalid::new("this address holds a login", remedy));
    }
    text.parse::<ForeignName>().map(drop)
}

fn is_decimal(text: &str) -> bool {
    text.bytes().all(|b| b.is_ascii_digit() || b == b'.') && text.parse::<f64>().is_ok()
}

/// As Go reads one.
fn check_duration(text: &str) -> Result<(), Invalid> {
    let units = ["ms", "us", "ns", "s", "m", "h"];
    let mut rest = text;
    while let Some((number, tail)) = (rest.find(char::is_alphabetic)).map(|at| rest.split_at(at)) {
        match units.iter().find_map(|unit| tail.strip_prefix(unit)) {
            Some("") if is_decimal(number) => return Ok(()),
            Some(next) if is_decimal(number) => rest = next,
            _ => break,
        }
    }
    Err(Invalid::not(
        text,
        "a length of time",
        "write it as \"5s\" or \"2m30s\"",
    ))
}

fn check_price(text: &str) -> Result<(), Invalid> {
    let refusal = || Invalid::not(text, "a price", "write dollars an hour, as in \"0.05\"");
    is_decimal(text).then_some(()).ok_or_else(refusal)
}

fn check_ip(text: &str) -> Result<(), Invalid> {
    let refusal = |_| Invalid::not(text, "an IP address", "write it as \"192.0.2.1\"");
    text.parse::<IpAddr>().map(drop).map_err(refusal)
}

fn check_ip_with_prefix(text: &str) -> Result<(), Invalid> {
    let form = "write the machine's address and the prefix length, as in \"192.0.2.21/24\"";
    let refusal = |_| Invalid::not(text, "an address in a network", form);
    text.parse::<IpNet>().map(drop).map_err(refusal)
}

/// It is INI, JSON or YAML, by platform. In each, a setting's name ends at `=` or `:`.
fn check_cloud_config(text: &str) -> Result<(), Invalid> {
    let is_credential = |setting: &str| {
        let (name, value) = setting.split_once(['=', ':']).unwrap_or_default();
        let name = name.trim().trim_matches(['"', '\'']).to_ascii_lowercase();
        let ends = ["password", "secret", "token", "key"];
        ends.iter().any(|end| name.ends_with(end)) && value.contains(char::is_alphanumeric)
    };
    if text.split(['\n', ',', '{']).any(is_credential) {
        let cause = "this cloud config holds a credential, which all who can read the MachineDeployment would see";
        return Err(Invalid::new(
            cause,
            "give it to the cloud's own controller in a Secret",
        ));
    }
    Ok(())
}
