//! The keys of an ECS task, an EKS pod, CloudShell, or any program that serves them as those do.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::header::AUTHORIZATION;
use reqwest::redirect::Policy;
use url::Url;

use super::Keys;
use crate::bucket::Options;
use crate::bucket::credentials::{client_builder, field, json, read, text};
use crate::bucket::patience::persist;

const FULL_URI: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
const ECS: &str = "169.254.170.2";
/// Beside loopback, those that AWS's own tools ask without TLS.
const NEAR: [&str; 4] = [ECS, "169.254.170.23", "fd00:ec2::23", "localhost"];

/// Nothing, outside such a container.
pub(super) fn keys(options: &Options) -> Result<Option<Keys>> {
    let variable = |name| options.variable(&[name]);
    let relative = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    let relative = relative.map(|path| format!("http://{ECS}{path}"));
    let Some(url) = relative.as_deref().or(variable(FULL_URI)) else {
        return Ok(None);
    };
    let url = Url::parse(url).context("its address is malformed")?;
    let host = url.host_str().unwrap_or("").trim_matches(['[', ']']);
    let is_near = NEAR.contains(&host) || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    ensure!(
        is_near || url.scheme() == "https",
        "keys from {host} would travel without TLS; make {FULL_URI} an https:// URL"
    );
    let token = match variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE") {
        Some(file) => Some(read(Path::new(file))?),
        None => variable("AWS_CONTAINER_AUTHORIZATION_TOKEN").map(String::from),
    };
    let client = client_builder(options.patience).redirect(Policy::none());
    let client = if is_near { client.no_proxy() } else { client }.build()?;
    let reply = json(&persist(options.patience, || {
        let mut request = client.get(url.clone());
        if let Some(token) = &token {
            request = request.header(AUTHORIZATION, token.trim());
        }
        text(request, options.patience)
    })?)?;
    let keys = Keys::new(
        field(&reply, "AccessKeyId")?,
        field(&reply, "SecretAccessKey")?,
        reply["Token"].as_str(),
        reply["Expiration"].as_str(),
    );
    keys.map(Some)
}
