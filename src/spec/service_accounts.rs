//! `[kubernetes.service_accounts]`.

use std::path::Path;

use kbuild_cache::bucket::Location;
use reqwest::Url;

use super::reader::{At, Table};
use super::settings::flaw_of;
use crate::cluster::{CacheUrl, Cluster, Invalid};
use crate::issuer::{FLAG, ServiceAccounts, TABLE};

pub fn read(table: &mut Table) -> Option<ServiceAccounts> {
    let store = table.optional("discovery_store").and_then(store);
    let given = table.optional("issuer").and_then(issuer);
    let accepted: Vec<At<&str>> = table.or_default("accepted_issuers");
    let accepted_issuers = Vec::from_iter(accepted.into_iter().filter_map(accepted_issuer));
    let issuer = match &store {
        Some(store) if !table.has("issuer") => address_of(store),
        _ => given,
    };
    (issuer.is_some() || !accepted_issuers.is_empty()).then(|| ServiceAccounts {
        issuer,
        accepted_issuers,
        discovery_store: store.map(|store| store.value),
        trial_folder: None,
    })
}

fn store(store: At<CacheUrl>) -> Option<At<CacheUrl>> {
    let bucket = store.value.split_once("://").map(|(_, rest)| rest);
    let bucket = bucket.and_then(|rest| rest.split(['/', '?']).next());
    // It goes into a policy, where marks such as `*` would widen the rights.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let cause = if store.value.starts_with("oci://") {
        "a registry serves no plain documents".to_owned()
    } else if let Some(flaw) = flaw_of(&store.value) {
        flaw
    } else if bucket.is_some_and(|name| !name.chars().all(is_plain)) {
        "a bucket's name has only letters, digits and `._-`".to_owned()
    } else {
        return Some(store);
    };
    let remedy = "give an s3://, gs:// or az:// URL, or a folder that a web server serves";
    store.place.error(Invalid::new(cause, remedy))
}

fn address_of(At { value, place }: &At<CacheUrl>) -> Option<String> {
    let address = Location::parse(value, Path::new("/")).and_then(|it| it.https_address());
    let refuse = |error| {
        let invalid = Invalid::new(
            format!("the issuer's URL does not follow from this store: {error}"),
            "add `issuer = \"https://…\"`, the address at which everybody reads the store",
        );
        place.refuse_for_want_of(&format!("{TABLE}.issuer"), invalid);
    };
    address.map_err(refuse).ok()
}

/// Flags join their items with commas.
fn is_one_item(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != ',')
}

fn issuer(At { value, place }: At<&str>) -> Option<String> {
    let has_host = (value.strip_prefix("https://")).is_some_and(|rest| !rest.starts_with('/'));
    let is_plain = is_one_item(value) && !value.contains(['@', '?', '#', '\\']);
    if has_host && is_plain && Url::parse(value).is_ok() {
        return Some(value.to_owned());
    }
    // The value is not quoted, since it may hold a password.
    place.error(Invalid::new(
        "this is not an issuer's URL",
        "write \"https://HOST\" or \"https://HOST/PATH\", with no user, query, comma or space",
    ))
}

/// An earlier issuer need not have been a URL.
fn accepted_issuer(At { value, place }: At<&str>) -> Option<String> {
    if is_one_item(value) && (!value.contains(':') || Url::parse(value).is_ok()) {
        return Some(value.to_owned());
    }
    place.error(Invalid::new(
        "this is not an issuer",
        "give one for each item, just as tokens have it in `iss`",
    ))
}

/// The rules that span tables, which take a spec that is valid in every other way.
pub fn check(spec: &Table, cluster: &Cluster) {
    let place = |key: &str| spec.nearest(&Vec::from_iter(key.split('.').map(String::from)));
    let control = cluster.pools.values();
    let control = control.filter(|it| it.runs_control_plane());
    let control = Vec::from_iter(control);
    if control.is_empty() && place(TABLE).key() == TABLE {
        return place(TABLE).refuse(
            "kbuild runs no API server in this spec, so it holds no key that signs tokens",
            "remove the table, or add a control-plane pool with an image and `hosts`",
        );
    }
    let Some(own) = ServiceAccounts::of(cluster) else {
        return;
    };
    let flags = [
        (FLAG, "give it as `issuer`, or in `accepted_issuers`"),
        ("service-account-signing-key-file", "remove the flag"),
    ];
    for (flag, remedy) in flags {
        let mut configs = control.iter().flat_map(|pool| {
            let hosts = pool.hosts.values().filter_map(|it| it.config.as_deref());
            hosts.chain([&pool.config])
        });
        let set = configs.find_map(|config| config.apiserver.get(flag));
        if let Some(set) = set.filter(|_| flag == FLAG || own.issuer.is_some()) {
            let flag = set.origin.seen_from(&place(TABLE).origin());
            place(TABLE).refuse(format!("{flag} would override this table"), remedy);
        }
    }
    let private = [
        ("[pull]", cluster.pull.as_ref().map(|pull| &pull.url)),
        ("[cache]", cluster.cache.url.as_ref()),
    ];
    let is_exposed = |url: Option<&CacheUrl>| {
        (own.discovery_store.as_ref().zip(url)).is_some_and(|(public, url)| exposes(public, url))
    };
    if let Some((table, _)) = private.iter().find(|(_, url)| is_exposed(*url)) {
        place(&format!("{TABLE}.discovery_store")).refuse(
            format!("opening this store to everybody would open that of `{table}` too"),
            "give the documents a bucket, container or folder of their own",
        );
    }
}

/// Only S3's policies can open single objects to everybody.
fn exposes(public: &str, other: &str) -> bool {
    let account = |url: &Url| {
        let found = url.query_pairs().find(|(name, _)| name == "account");
        found.map(|(_, value)| value.into_owned())
    };
    match [public, other].map(|url| Location::parse(url, Path::new("/spec"))) {
        [Ok(Location::Folder(public)), Ok(Location::Folder(other))] => other.starts_with(public),
        [Ok(Location::Remote(public)), Ok(Location::Remote(other))] => {
            public.scheme() != "s3"
                && (public.scheme(), public.host_str()) == (other.scheme(), other.host_str())
                && (account(&public).zip(account(&other))).is_none_or(|(a, b)| a == b)
        }
        _ => false,
    }
}
