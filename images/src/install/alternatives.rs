//! Debian's alternatives: for each name, the candidate of the highest priority gets the links.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::tree::{Node, Tree};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alternative {
    priority: i32,
    main: Link,
    followers: Vec<Link>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Link {
    path: String,
    name: String,
    target: String,
}

impl Alternative {
    /// From the arguments of `update-alternatives --install`.
    pub fn parse(arguments: &[&str]) -> Option<Self> {
        let link = |path: &str, name: &str, target: &str| Link {
            path: path.into(),
            name: name.into(),
            target: target.into(),
        };
        let start = arguments.iter().position(|word| *word == "--install")?;
        let [_, path, name, target, priority, rest @ ..] = &arguments[start..] else {
            return None;
        };
        let followers = rest.chunks(4).map(|words| match words {
            ["--slave", path, name, target] => Some(link(path, name, target)),
            _ => None,
        });
        Some(Self {
            priority: priority.parse().ok()?,
            main: link(path, name, target),
            followers: followers.collect::<Option<_>>()?,
        })
    }
}

pub fn choose<'a>(
    tree: &mut Tree,
    candidates: impl Iterator<Item = &'a Alternative>,
) -> Result<()> {
    let mut chosen: BTreeMap<&str, &Alternative> = BTreeMap::new();
    for candidate in candidates.filter(|candidate| tree.follow(&candidate.main.target).is_some()) {
        let best = chosen.entry(&candidate.main.name).or_insert(candidate);
        if candidate.priority > best.priority {
            *best = candidate;
        }
    }
    for alternative in chosen.values() {
        for link in [&alternative.main]
            .into_iter()
            .chain(&alternative.followers)
        {
            if tree.follow(&link.target).is_some() && tree.get(&link.path).is_none() {
                let middle = format!("/etc/alternatives/{}", link.name);
                tree.insert(&middle, Node::symlink(&link.target))?;
                tree.insert(&link.path, Node::symlink(middle))?;
            }
        }
    }
    Ok(())
}
