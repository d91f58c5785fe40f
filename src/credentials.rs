//! Tells credentials by their look, for the fields that no importer knows to hold one.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::cluster::holds_private_key;

const NAME_ENDS: [&str; 11] = [
    "password",
    "passwd",
    "passphrase",
    "token",
    "secret",
    "apikey",
    "accesskey",
    "secretkey",
    "keydata",
    "authorization",
    "signature",
];

/// These name a credential only where its value is long: `sig: node` is a label.
const SHORT_NAMES: [&str; 2] = ["auth", "sig"];

fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase().replace(['-', '_'], "");
    let is_sudo_rule = name == "nopasswd";
    SHORT_NAMES.contains(&&*name)
        || !is_sudo_rule && NAME_ENDS.iter().any(|end| name.ends_with(end))
}

/// Whether `name` is a credential's, and `value` is more than a switch or a pointer to one.
pub fn is_credential(name: &str, value: &str) -> bool {
    let value = value.trim_start_matches([' ', '\t', '"', '\'']);
    let value = &value[..value.floor_char_boundary(64)];
    let word = value
        .split([' ', '"', '\'', ','])
        .next()
        .unwrap_or_default();
    let is_variable = word.starts_with('$') && !word.contains(char::is_lowercase);
    let points = ["${", "$(", "{{", "/etc/", "/var/", "/run/"];
    is_secret_name(name)
        && (word.len() >= 12 || !SHORT_NAMES.contains(&name))
        && !["", "{", "{}", "true", "false", "yes", "no", "null"].contains(&word)
        && !is_variable
        && !points.iter().any(|start| word.starts_with(start))
}

/// Whether a script or a config file has one somewhere, also under one coat of base64.
pub fn is_in(text: &str) -> bool {
    let has_one = |text: &str| {
        holds_private_key(text) || without_logins(text) != text || text.lines().any(assigns_one)
    };
    let decoded = BASE64_STANDARD.decode(text.replace('\n', "")).ok();
    let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok());
    has_one(text) || decoded.as_deref().is_some_and(has_one)
}

/// As `password = "x"`, `"token": "x"` or `--password x`.
fn assigns_one(line: &str) -> bool {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let mut rest = line;
    while let Some(start) = rest.find(is_name) {
        let from = &rest[start..];
        let (name, after) = from.split_at(from.find(|c| !is_name(c)).unwrap_or(from.len()));
        if is_secret_name(name) {
            let assigned = after
                .trim_start_matches([' ', '"', '\''])
                .strip_prefix([':', '=']);
            let value = assigned.or(name.starts_with("--").then_some(after));
            if value.is_some_and(|value| is_credential(name, value)) {
                return true;
            }
        }
        // The `secret:NAME` in an ARN only points at one.
        let is_arn = name == "arn" && after.starts_with(':');
        rest =
            after.trim_start_matches(|c: char| is_arn && !c.is_whitespace() && !"\"',".contains(c));
    }
    false
}

/// With no `USER:PASSWORD@` and no signed query in any URL.
pub fn without_logins(text: &str) -> String {
    text.split_inclusive(char::is_whitespace)
        .map(bare_url)
        .collect()
}

fn bare_url(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else {
        return bare_proxy(word).to_owned();
    };
    let authority = rest.split('/').next().unwrap_or_default();
    let port = authority.split_once(':').map(|(_, port)| port);
    // A password may hold a slash, which makes its start look like a port.
    let has_odd_port =
        !authority.starts_with('[') && port.is_some_and(|it| it.parse::<u16>().is_err());
    let is_ssh_user =
        scheme.ends_with("ssh") && !authority.split('@').take(1).any(|it| it.contains(':'));
    let rest = match rest.rsplit_once('@') {
        Some((_, host)) if authority.contains('@') && !is_ssh_user || has_odd_port => host,
        _ => rest,
    };
    match rest.split_once('?') {
        Some((path, query)) if assigns_one(query) => {
            format!("{scheme}://{path}{}", &query[query.trim_end().len()..])
        }
        _ => format!("{scheme}://{rest}"),
    }
}

/// `USER:PASSWORD@HOST:PORT` becomes `HOST:PORT`.
fn bare_proxy(word: &str) -> &str {
    let has_port = |host: &str| {
        let port = host
            .trim_end_matches(|c: char| !c.is_alphanumeric())
            .rsplit_once(':');
        port.is_some_and(|(_, port)| port.parse::<u16>().is_ok())
    };
    match word.rsplit_once('@') {
        Some((login, host)) if login.contains(':') && has_port(host) => host,
        _ => word,
    }
}

#[test]
fn credentials_are_told_from_their_look_alikes() {
    let secret = [
        "login --password hunter2",
        "export API_TOKEN=hunter2",
        "{\"clientSecret\": \"$ecret\"}",
        "auth = \"dXNlcjpodW50ZXIy\"",
        "curl https://me:hunter2@host/a",
        "https://host/a?sv=1&sig=0123456789abcdef",
        "cGFzc3dvcmQ6IGh1bnRlcjI=",
    ];
    let harmless = [
        "ALL=(ALL) NOPASSWD:ALL",
        "login --password \"$PASSWORD\" --token=$(cat /etc/token)",
        "automountServiceAccountToken: false\nsecret:\n  secretName: a",
        "sig=node",
        "registry:5000/node:1@sha256:0123abcd",
        "oidc:bob@example.com",
        "ssh://git@host/a.git",
        "https://[::1]:6443/a@b",
    ];
    assert_eq!(secret.map(is_in), [true; 7]);
    assert_eq!(harmless.map(is_in), [false; 8]);
}
