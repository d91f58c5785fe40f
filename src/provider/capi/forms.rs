//! The forms of text that this route's keys take.
//!
//! The bootstrap provider pastes several fields into YAML with no quotes, so those are kept plain.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::cluster::{Address, Invalid, Name, Span, holds_private_key};
use crate::provider::Kind;

pub const WORD: Kind = Kind::Form(|text| {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphanumeric()) && is_plain(text, "+:@/");
    let form = "use letters, digits and inner `._-+:@/`";
    Invalid::unless(is_word, text, "a single word", form)
});

pub const PATH: Kind = Kind::Form(|text| {
    let is_path = text.starts_with('/') && is_plain(text, "+:@/=");
    let form = "start with `/`, and use letters, digits and `._-+:@/=`";
    Invalid::unless(is_path, text, "a path", form)
});

pub const FLAG_NAME: Kind = Kind::Form(|text| {
    let is_part = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_name = text.starts_with(|c| c != '-') && text.chars().all(is_part);
    Invalid::unless(is_name, text, "a flag's name", "write it as `node-ip`")
});

pub const OWNER: Kind = Kind::Form(|text| {
    let form = "write \"USER\" or \"USER:GROUP\"";
    Invalid::unless(is_plain(text, ":"), text, "an owner", form)
});

pub const MODE: Kind = Kind::Form(|text| {
    let is_mode = matches!(text.len(), 3 | 4) && text.bytes().all(|b| matches!(b, b'0'..=b'7'));
    Invalid::unless(is_mode, text, "a mode", "write it as \"0644\"")
});

pub const HARDWARE_VERSION: Kind = Kind::Form(|text| {
    let is_version = (1..100).any(|number| text == format!("vmx-{number}"));
    Invalid::unless(
        is_version,
        text,
        "a hardware version",
        "write it as \"vmx-19\"",
    )
});

pub const IMAGE_TAG: Kind = Kind::Form(|text| {
    let form = "use letters, digits and `._-`";
    Invalid::unless(is_plain(text, ""), text, "an image's tag", form)
});

/// Cluster API reads it to migrate CoreDNS's config.
pub const VERSION_TAG: Kind = Kind::Form(|text| {
    let release = text.trim_start_matches('v').split(['-', '_']).next();
    let mut numbers = release.unwrap_or_default().split('.');
    let is_version = is_plain(text, "") && numbers.all(|it| it.parse::<u32>().is_ok());
    Invalid::unless(is_version, text, "a version", "write it as \"v1.12.1\"")
});

pub const STARTUP_TIME: Kind = Kind::Form(|text| match seconds(text)? {
    1..30 => Err(Invalid::new(
        format!("{text} is too short for Cluster API"),
        "give at least \"30s\", or \"0s\" for no limit",
    )),
    _ => Ok(()),
});

pub const ADDRESS: Kind = Kind::Form(|text| text.parse::<Address>().map(drop));
pub const NAME: Kind = Kind::Form(|text| text.parse::<Name>().map(drop));
pub const TIME: Kind = Kind::Form(|text| seconds(text).map(drop));
pub const URL: Kind = Kind::Form(|text| url(text, &["https://", "http://"]));
pub const HTTPS_URL: Kind = Kind::Form(|text| url(text, &["https://"]));

/// Any lines that may stand in an object which is no Secret.
pub const SCRIPT: Kind = Kind::Form(|text| {
    if holds_private_key(text) {
        let remedy = "put it in a Secret, and name that in `bootstrap_files`";
        return Err(Invalid::new("this holds a private key", remedy));
    }
    let remedy = "fill it in, or take the key out";
    (!text.trim().is_empty())
        .then_some(())
        .ok_or_else(|| Invalid::new("this is empty", remedy))
});

/// Cluster API reads zero as no limit.
pub fn seconds(text: &str) -> Result<u64, Invalid> {
    if text == "0s" {
        return Ok(0);
    }
    let seconds = text.parse::<Span>()?.duration().as_secs();
    let fits = i32::try_from(seconds).is_ok();
    Invalid::unless(fits, text, "a length of time", "give a shorter one").map(|()| seconds)
}

/// It may be in lines.
pub fn from_base64(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD
        .decode(String::from_iter(text.split_whitespace()))
        .ok()
}

pub fn is_uuid(text: &str) -> bool {
    let is_hex = |part: &str| part.bytes().all(|b| b.is_ascii_hexdigit());
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.split('-').all(is_hex)
}

/// The host in `HOST`, `HOST:PORT` or a URL, and its port.
pub fn host_and_port(endpoint: &str) -> (&str, Option<u16>) {
    let rest = endpoint
        .split_once("://")
        .map_or(endpoint, |(_, rest)| rest);
    let rest = rest.split('/').next().unwrap_or(rest);
    let rest = rest.rsplit('@').next().unwrap_or(rest);
    let split = rest.rsplit_once(':');
    (split.and_then(|(host, port)| Some((host, Some(port.parse().ok()?))))).unwrap_or((rest, None))
}

fn is_plain(text: &str, others: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c) || others.contains(c);
    (1..=256).contains(&text.len()) && text.chars().all(is_allowed) && !text.ends_with(':')
}

fn url(text: &str, schemes: &[&str]) -> Result<(), Invalid> {
    let is_allowed = |c: char| c.is_ascii_graphic() && !"@{}\"'`\\".contains(c);
    let rest = schemes.iter().find_map(|scheme| text.strip_prefix(scheme));
    if rest.is_some_and(|rest| !rest.is_empty() && rest.chars().all(is_allowed)) {
        return Ok(());
    }
    // The text is not quoted, since it may hold a password.
    let remedy = format!("write {}HOST, with no user, space or quote", schemes[0]);
    Err(Invalid::new("this is not a plain URL", remedy))
}
