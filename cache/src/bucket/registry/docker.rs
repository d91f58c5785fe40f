//! Docker's conventions: where a registry is, and where `docker login` leaves credentials.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::Value;

use crate::bucket::Options;
use crate::bucket::credentials::{field, json, read, run};

const HUB: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];

pub enum Account {
    Password(String, String),
    RefreshToken(String),
}

/// Only a registry on this machine goes without TLS unasked.
pub fn endpoint(host: &str) -> String {
    let name = match host.rsplit_once(':') {
        Some((name, port)) if !port.ends_with(']') => name,
        _ => host,
    };
    let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
    if name == "localhost" || address.is_ok_and(|address| address.is_loopback()) {
        format!("http://{host}")
    } else if HUB.contains(&host) {
        format!("https://{}", HUB[2])
    } else {
        format!("https://{host}")
    }
}

pub fn account(options: &Options, host: &str) -> Result<Option<Account>> {
    // GitLab's jobs get the config in a variable.
    if let Some(text) = options.variable(&["DOCKER_AUTH_CONFIG"])
        && let Some(found) = look_up(options, text, host).context("DOCKER_AUTH_CONFIG")?
    {
        return Ok(Some(found));
    }
    let runtime = options.variable(&["XDG_RUNTIME_DIR"]).map(Path::new);
    let files = [
        options.variable(&["REGISTRY_AUTH_FILE"]).map(PathBuf::from),
        (options.path("DOCKER_CONFIG", ".docker")).map(|it| it.join("config.json")),
        runtime.map(|it| it.join("containers/auth.json")),
    ];
    for path in files.into_iter().flatten().filter(|path| path.exists()) {
        let found = look_up(options, &read(&path)?, host);
        if let Some(found) = found.with_context(|| path.display().to_string())? {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

fn look_up(options: &Options, config: &str, host: &str) -> Result<Option<Account>> {
    let config = json(config)?;
    let helper = entry(&config["credHelpers"], host).unwrap_or(&config["credsStore"]);
    if let Some(helper) = helper.as_str().filter(|name| !name.is_empty())
        && let Some(found) = ask_helper(options, helper, host)?
    {
        return Ok(Some(found));
    }
    let Some(entry) = entry(&config["auths"], host) else {
        return Ok(None);
    };
    if let Ok(token) = field(entry, "identitytoken") {
        return Ok(Some(Account::RefreshToken(token.into())));
    }
    let Ok(encoded) = field(entry, "auth") else {
        let pair = field(entry, "username")
            .ok()
            .zip(field(entry, "password").ok());
        return Ok(pair.map(|(user, password)| Account::Password(user.into(), password.into())));
    };
    let decoded = (BASE64.decode(encoded).ok()).and_then(|bytes| String::from_utf8(bytes).ok());
    let pair = decoded.as_ref().and_then(|text| text.split_once(':'));
    let (user, password) =
        pair.with_context(|| format!("`auth` for {host} is not USER:PASSWORD in base64"))?;
    Ok(Some(Account::Password(user.into(), password.into())))
}

/// Entries are named by host or, in older files, by URL.
fn entry<'a>(table: &'a Value, host: &str) -> Option<&'a Value> {
    let is_it = |name: &str| {
        let name = match name.split_once("://") {
            Some((_, rest)) => rest.split('/').next().unwrap_or(rest),
            None => name,
        };
        name == host || (HUB.contains(&name) && HUB.contains(&host))
    };
    Some(table.as_object()?.iter().find(|(name, _)| is_it(name))?.1)
}

fn ask_helper(options: &Options, helper: &str, host: &str) -> Result<Option<Account>> {
    let program = format!("docker-credential-{helper}");
    let server = match HUB.contains(&host) {
        true => format!("https://{}/v1/", HUB[1]),
        false => host.into(),
    };
    let printed = run(options, &[&program, "get"], &server)?;
    if !printed.succeeded && printed.output.contains("credentials not found") {
        return Ok(None);
    }
    ensure!(printed.succeeded, "{program} failed: {}", printed.complaint);
    let reply = json(&printed.output).with_context(|| format!("{program}'s reply"))?;
    let secret = field(&reply, "Secret").ok();
    Ok(
        secret.map(|secret| match reply["Username"].as_str().unwrap_or("") {
            "<token>" => Account::RefreshToken(secret.into()),
            user => Account::Password(user.into(), secret.into()),
        }),
    )
}
