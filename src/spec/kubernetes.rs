//! `[kubernetes]`.

use std::path::PathBuf;

use kbuild_agent::kubernetes::manifests;

use super::Files;
use super::reader::{At, Field, Table};
use crate::cluster::{Invalid, Manifest, Oidc, Options, Proxy};
use crate::document;

/// Each key of `[kubernetes.oidc]` that may be left out, and the API server's flag for it.
const OIDC_FLAGS: [(&str, &str); 4] = [
    ("username_claim", "oidc-username-claim"),
    ("username_prefix", "oidc-username-prefix"),
    ("groups_claim", "oidc-groups-claim"),
    ("groups_prefix", "oidc-groups-prefix"),
];

pub fn options(table: &mut Table, files: &dyn Files) -> Options {
    let manifests: Vec<At<PathBuf>> = table.or_default("manifests");
    Options {
        pod_network: table.or("pod_network", true),
        kube_proxy: table.or("kube_proxy", true),
        dns: table.or("dns", true),
        manifests: manifests
            .iter()
            .filter_map(|path| manifest(path, files))
            .collect(),
        registry_mirrors: table
            .entries("registry_mirrors")
            .iter()
            .filter_map(mirrors)
            .collect(),
        proxy: table.table("proxy", proxy),
        oidc: table
            .field("oidc")
            .and_then(|field| field.table(|table| oidc(table, files))?),
        service_accounts: table.table("service_accounts", super::service_accounts::read),
    }
}

fn manifest(At { value: path, place }: &At<PathBuf>, files: &dyn Files) -> Option<Manifest> {
    let bytes = place.check(files.read(path))?;
    let path = path.to_string_lossy().into_owned();
    if bytes.len() as u64 > manifests::MAX_FILE_BYTES {
        let cause = format!(
            "{path} is larger than {} MiB",
            manifests::MAX_FILE_BYTES >> 20
        );
        return place.error(Invalid::new(cause, "split it"));
    }
    // One bad manifest keeps no other from being applied, so it must not stop a repair either.
    match manifests::parse(&path, &bytes) {
        Ok(objects) if objects.is_empty() => {
            place.warn(
                format!("{path} holds no object"),
                "restore it, or take it off the list",
            );
        }
        Ok(_) => {}
        Err(error) => {
            let cause = format!("{error:#}");
            let remedy = document::remedy(&String::from_utf8_lossy(&bytes), &cause);
            let remedy = remedy.unwrap_or("mend it");
            place.warn(
                cause,
                format!("{remedy}; until then nothing in it is applied"),
            );
        }
    }
    Some(Manifest { path, bytes })
}

fn mirrors(field: &Field) -> Option<(String, Vec<String>)> {
    let is_host = |c: char| c.is_ascii_alphanumeric() || ".-:".contains(c);
    let name = field.name;
    if name != "*" && !(name.starts_with(char::is_alphanumeric) && name.chars().all(is_host)) {
        let remedy = "give its host name as images do, as in \"docker.io\", or \"*\" for all";
        return field
            .name_place
            .error(Invalid::not(name, "a registry", remedy));
    }
    let urls = field
        .read::<Vec<_>>()?
        .into_iter()
        .filter_map(|text| url(text, &["https://", "http://"]));
    Some((name.to_owned(), urls.collect()))
}

fn proxy(table: &mut Table) -> Proxy {
    let mut read = |key| url(table.optional(key)?, &["http://", "https://", "socks5://"]);
    let (http, https) = (read("http"), read("https"));
    let direct: Vec<At<&str>> = table.or_default("no_proxy");
    Proxy {
        http,
        https,
        no_proxy: direct.into_iter().filter_map(line).collect(),
    }
}

fn oidc(table: &mut Table, files: &dyn Files) -> Option<Oidc> {
    let issuer = table.required("issuer", "\"https://login.example.com\"");
    let issuer = issuer.and_then(|text| url(text, &["https://"]));
    let client = table.required("client_id", "\"kubernetes\"").and_then(line);
    let mut flags: Vec<_> = (OIDC_FLAGS.iter())
        .filter_map(|&(key, flag)| Some((flag, key, line(table.optional(key)?)?)))
        .collect();
    let ca = table.optional::<At<PathBuf>>("ca");
    let ca = ca.and_then(|path| path.place.check(files.read(&path.value)));
    flags.push(("oidc-issuer-url", "issuer", issuer?));
    flags.push(("oidc-client-id", "client_id", client?));
    Some(Oidc { flags, ca })
}

fn url(At { value, place }: At<&str>, schemes: &[&str]) -> Option<String> {
    // The value is not quoted, since it may hold a password.
    let invalid = match schemes.iter().find_map(|scheme| value.strip_prefix(scheme)) {
        Some(rest) if rest.contains('@') => Invalid::new(
            "this URL holds a user or password, which every config would carry in clear",
            "take it out, and give it in a template that uses `secret(\"NAME\")`",
        ),
        Some(rest) if !rest.is_empty() && rest.chars().all(|c| c.is_ascii_graphic()) => {
            return Some(value.to_owned());
        }
        _ => Invalid::new(
            "this is not a URL",
            format!("write it as {}HOST, with no spaces", schemes[0]),
        ),
    };
    place.error(invalid)
}

fn line(At { value, place }: At<&str>) -> Option<String> {
    if value.is_empty() || value.contains(char::is_control) {
        return place.error(Invalid::not(
            value,
            "one line of text",
            "keep it to one line",
        ));
    }
    Some(value.to_owned())
}
