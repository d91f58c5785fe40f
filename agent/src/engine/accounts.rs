//! The node's users and groups, by its own account files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::item::Ids;
use super::root::Root;
use crate::config::{Access, Account, Layer};

const USERS: &str = "/etc/passwd";
const GROUPS: &str = "/etc/group";

#[derive(Default)]
pub struct Accounts {
    pub users: BTreeMap<String, (u32, Login)>,
    /// With their members.
    pub groups: BTreeMap<String, (u32, BTreeSet<String>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub home: String,
    pub shell: String,
}

impl Accounts {
    /// A config that brings one of the files itself is taken at its word.
    pub fn read(root: &Root, layer: &Layer) -> Result<Self> {
        let text = |file: &str| -> Result<String> {
            let bytes = match layer.entries.get(file).and_then(|entry| entry.content()) {
                Some((bytes, _)) => Some(bytes.to_vec()),
                None => (root.read_through_links(file))
                    .with_context(|| format!("cannot read {file}"))?,
            };
            Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
        };
        let user = |line: &str| {
            let fields: Vec<_> = line.split(':').collect();
            let field = |at| fields.get(at).copied().unwrap_or_default();
            let (home, shell) = (field(5).into(), field(6).into());
            Some((field(0).into(), (number(field(2))?, Login { home, shell })))
        };
        let group = |line: &str| {
            let mut fields = line.split(':');
            let (name, gid) = (fields.next()?, number(fields.nth(1)?)?);
            let members = fields.next().unwrap_or_default().split_terminator(',');
            Some((name.into(), (gid, members.map(String::from).collect())))
        };
        // Backwards, so that the first line for a name wins, as it does in the C library.
        Ok(Self {
            users: text(USERS)?.lines().rev().filter_map(user).collect(),
            groups: text(GROUPS)?.lines().rev().filter_map(group).collect(),
        })
    }

    pub fn uid(&self, name: &str) -> Option<u32> {
        self.users.get(name).map(|(uid, _)| *uid)
    }

    pub fn gid(&self, name: &str) -> Option<u32> {
        self.groups.get(name).map(|(gid, _)| *gid)
    }
}

/// Turns owners' names into numbers.
pub struct Owners<'a> {
    pub accounts: &'a Accounts,
    pub layer: &'a Layer,
    /// Who stands in for `root`.
    pub own: Ids,
    /// Who stands in for the layer's users and groups that are not made yet.
    pub unmade: Ids,
    /// For an owner that the node does not know, use the numbers that the path last had.
    pub is_lenient: bool,
}

impl Owners<'_> {
    pub fn ids(&self, access: &Access, before: Option<Ids>) -> Result<Ids> {
        let ids = || {
            Ok(Ids {
                uid: self.uid(&access.owner)?,
                gid: self.gid(&access.group)?,
            })
        };
        ids().or_else(|error| before.filter(|_| self.is_lenient).ok_or(error))
    }

    fn uid(&self, name: &Account) -> Result<u32> {
        let is_coming = self.layer.users.contains_key(name);
        (name.is_root().then_some(self.own.uid))
            .or(self.accounts.uid(name.as_str()))
            .or(number(name.as_str()))
            .or(is_coming.then_some(self.unmade.uid))
            .with_context(|| unknown(USERS, "user", name))
    }

    fn gid(&self, name: &Account) -> Result<u32> {
        let mut users = self.layer.users.iter();
        let is_coming = users.any(|(own, user)| {
            user.groups.contains(name) || own == name && self.accounts.uid(own.as_str()).is_none()
        });
        (name.is_root().then_some(self.own.gid))
            .or(self.accounts.gid(name.as_str()))
            .or(number(name.as_str()))
            .or(is_coming.then_some(self.unmade.gid))
            .with_context(|| unknown(GROUPS, "group", name))
    }
}

fn unknown(file: &str, noun: &str, name: &Account) -> String {
    format!("{file} has no {noun} \"{name}\"; add the {noun} first, or give its number")
}

fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != Ids::UNMADE.uid)
}
