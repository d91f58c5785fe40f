//! Text that must come out of the bootstrap provider's user data as it went in.
//!
//! That provider pastes fields into YAML, some with no quotes; cloud-init then reads the whole as a
//! Jinja template; and Tinkerbell's provider replaces `PROVIDER_ID` anywhere in it.

use crate::cluster::Platform;

pub const RAW_BRACE: &str = "{%raw%}{{%endraw%}";

/// For a field of kubeadm's config, which is quoted for YAML but not for Jinja.
pub fn literal(text: &str, platform: Platform) -> String {
    // Docker's provider runs no Jinja.
    if platform == Platform::Docker {
        return text.to_owned();
    }
    let mut out = String::new();
    for (index, c) in text.char_indices() {
        match c == '{' && text[index + 1..].starts_with(['{', '%', '#']) {
            true => out.push_str(RAW_BRACE),
            false => out.push(c),
        }
    }
    out
}

/// For a field that is pasted into YAML as it is.
pub fn scalar(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || " +/=@._-():,".contains(c);
    let words = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_safe = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(is_plain)
        && !text.ends_with([':', ' '])
        && !text.contains(": ")
        && !words.iter().any(|word| word.eq_ignore_ascii_case(text))
        && !text.contains("PROVIDER_ID");
    if is_safe {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '{' | '_' | '"' | '\\' => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}
