//! PAM's `common-*` files, from the templates and profiles that `pam-auth-update` reads.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::read_text;
use crate::content::ContentReader;
use crate::tree::{Node, Tree};

/// A template may ask for all the rules on each of its lines.
const MAX_FILE: usize = 1 << 20;

/// A profile's fields, each with its continuation lines.
type Profile = BTreeMap<String, Vec<String>>;

pub fn configure(tree: &mut Tree, reader: &ContentReader) -> Result<()> {
    let mut profiles = Vec::new();
    for (path, _) in tree.children("/usr/share/pam-configs") {
        profiles.push(parse(&read_text(tree, reader, path)?));
    }
    profiles.retain(|profile| value(profile, "Default") == "yes");
    profiles.sort_by_key(|profile| Reverse(value(profile, "Priority").parse().unwrap_or(0)));

    for (file, kind) in [
        ("auth", "Auth"),
        ("account", "Account"),
        ("password", "Password"),
        ("session", "Session"),
        ("session-noninteractive", "Session"),
    ] {
        let template = format!("/usr/share/pam/common-{file}");
        if tree.get(&template).is_none() {
            continue;
        }
        let wanted = profiles.iter().filter(|profile| {
            !file.ends_with("noninteractive") || value(profile, "Session-Interactive-Only") != "yes"
        });
        let mut primary = stack(wanted.clone(), kind, "Primary");
        if primary.is_empty() {
            // Jumps over the template's pam_deny.
            primary.push(format!(
                "{}\t[default=1]\t\t\tpam_permit.so",
                kind.to_lowercase()
            ));
        }
        let additional = stack(wanted, kind, "Additional");
        let mut text = String::new();
        for line in read_text(tree, reader, &template)?.lines() {
            let own = [line.to_owned()];
            let lines = match line.strip_prefix('$') {
                Some(name) if name.ends_with("_primary") => &primary[..],
                Some(name) if name.ends_with("_additional") => &additional[..],
                _ => &own[..],
            };
            text.extend(lines.iter().flat_map(|line| [line, "\n"]));
            ensure!(
                text.len() <= MAX_FILE,
                "with PAM's profiles, {template} is over the limit of 1 MiB"
            );
        }
        tree.insert(
            &format!("/etc/pam.d/common-{file}"),
            Node::file(text, 0o644),
        )?;
    }
    Ok(())
}

/// One block's lines. `end` becomes the jump past the block and the pam_deny that follows it.
fn stack<'a>(profiles: impl Iterator<Item = &'a Profile>, kind: &str, block: &str) -> Vec<String> {
    let mut rules: Vec<&String> = Vec::new();
    for profile in profiles.filter(|profile| value(profile, &format!("{kind}-Type")) == block) {
        let initial = profile
            .get(&format!("{kind}-Initial"))
            .filter(|_| rules.is_empty());
        rules.extend(initial.or(profile.get(kind)).into_iter().flatten());
    }
    (rules.iter().enumerate())
        .map(|(index, rule)| {
            let rule = rule.replace("=end", &format!("={}", rules.len() - index));
            format!("{}\t{rule}", kind.to_lowercase())
        })
        .collect()
}

fn parse(text: &str) -> Profile {
    let mut profile = Profile::new();
    let mut key = "";
    for line in text.lines() {
        let rest = match line.split_once(':') {
            Some((name, rest)) if !line.starts_with([' ', '\t']) => {
                key = name;
                rest
            }
            _ => line,
        };
        if !rest.trim().is_empty() {
            profile
                .entry(key.into())
                .or_default()
                .push(rest.trim().into());
        }
    }
    profile
}

fn value<'a>(profile: &'a Profile, key: &str) -> &'a str {
    profile
        .get(key)
        .and_then(|lines| lines.first())
        .map_or("", String::as_str)
}
