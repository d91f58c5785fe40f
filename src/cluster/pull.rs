//! Pools whose machines come and go by themselves, and the store where they find their config.

use std::path::PathBuf;

use serde::Serialize;

use super::text::{Invalid, checked_text, is_word};
use super::{CacheUrl, Cidr, SecretName, Span};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pull {
    /// A bucket or an absolute path; never a registry.
    pub url: CacheUrl,
    pub endpoint: Option<StoreEndpoint>,
    pub region: Option<Region>,
    /// How often a node looks at its pool's pointer.
    pub interval: Span,
    /// In a trial, the folder that is served to its nodes as `url`.
    #[serde(skip)]
    pub trial_folder: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pulling {
    pub count: Count,
    /// A node's name must fit one. Never empty.
    pub names: Vec<NamePattern>,
    /// Each of a node's addresses must be in one. Never empty where the pool has Nodes.
    pub addresses: Vec<Cidr>,
    /// Holds `KEY=VALUE` lines, for a store that knows no instance roles.
    pub store_credentials: Option<SecretName>,
    /// Its machines take a new image from the store, and are not replaced for one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_in_place: bool,
}

impl super::Pool {
    pub fn pulls_images(&self) -> bool {
        self.pulling.as_ref().is_some_and(|it| it.is_in_place)
    }
}

/// `min` is at most `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Count {
    pub min: u32,
    pub max: u32,
}

checked_text! {
    /// The `http://` or `https://` URL of a store's server, with no user and no final slash.
    StoreEndpoint, check_endpoint
}

fn check_endpoint(text: &str) -> Result<&str, Invalid> {
    let url = text.trim_end_matches('/');
    let rest = (url.strip_prefix("https://")).or_else(|| url.strip_prefix("http://"));
    if rest.is_some_and(|rest| is_word(rest, ".-_:/[]")) && reqwest::Url::parse(url).is_ok() {
        return Ok(url);
    }
    // The text is left out, because a URL may hold a password.
    Err(Invalid::new(
        "this is not a usable endpoint",
        "write \"https://HOST\" or \"https://HOST:PORT\", with no user or password",
    ))
}

checked_text! {
    Region, check_region
}

fn check_region(text: &str) -> Result<&str, Invalid> {
    if is_word(text, "-_") && text.len() <= 63 {
        return Ok(text);
    }
    let form = "use letters, digits and hyphens, as in \"eu-west-1\"";
    Err(Invalid::not(text, "a region", form))
}

checked_text! {
    /// A node's name, in which `*` stands for any run of characters and `?` for any one.
    NamePattern, check_pattern
}

impl NamePattern {
    pub fn any() -> Self {
        Self("*".to_owned())
    }
}

fn check_pattern(text: &str) -> Result<&str, Invalid> {
    if is_word(text, "-.*?") && text.len() <= 253 && !text.contains(char::is_uppercase) {
        return Ok(text);
    }
    let form = "use lower-case letters, digits, `-`, `.`, `*` and `?`, as in \"worker-*\"";
    Err(Invalid::not(text, "a pattern for node names", form))
}
