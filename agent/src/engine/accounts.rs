//! Owners' names to numbers, by the node's own account files.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::root::Root;
use crate::config::{Account, Config};

/// `/etc/passwd` or `/etc/group`, read when first needed.
pub struct Accounts<'a> {
    root: &'a Root,
    config: &'a Config,
    file: &'static str,
    noun: &'static str,
    own_id: u32,
    ids: Option<BTreeMap<String, u32>>,
}

impl<'a> Accounts<'a> {
    pub fn users_and_groups(root: &'a Root, config: &'a Config) -> [Self; 2] {
        let users = ("/etc/passwd", "user", root.own_ids.uid);
        let groups = ("/etc/group", "group", root.own_ids.gid);
        [users, groups].map(|(file, noun, own_id)| Self {
            root,
            config,
            file,
            noun,
            own_id,
            ids: None,
        })
    }

    pub fn id(&mut self, account: &Account) -> Result<u32> {
        if account.is_root() {
            return Ok(self.own_id);
        }
        if self.ids.is_none() {
            self.ids = Some(self.read()?);
        }
        let (name, noun, file) = (account.as_str(), self.noun, self.file);
        let listed = self.ids.as_ref().and_then(|ids| ids.get(name).copied());
        listed.or_else(|| number(name)).with_context(|| {
            format!("{file} has no {noun} {name:?}; add the {noun} first, or give its number")
        })
    }

    /// A config that brings the file itself is taken at its word.
    fn read(&self) -> Result<BTreeMap<String, u32>> {
        let bytes = match self
            .config
            .layer()
            .entries
            .get(self.file)
            .and_then(|e| e.content())
        {
            Some((bytes, _)) => Some(bytes.to_vec()),
            None => (self.root.read_through_links(self.file))
                .with_context(|| format!("cannot read {}", self.file))?,
        };
        let account = |line: &str| {
            let mut fields = line.split(':');
            Some((fields.next()?.to_owned(), number(fields.nth(1)?)?))
        };
        // Backwards, so that the first line for a name wins, as it does in the C library.
        let text = String::from_utf8_lossy(bytes.as_deref().unwrap_or_default());
        Ok(text.lines().rev().filter_map(account).collect())
    }
}

/// To `chown`, the highest number means "leave it as it is".
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}
