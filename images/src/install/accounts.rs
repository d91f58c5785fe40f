//! System users and groups, from base-passwd's lists and from sysusers.d lines.

mod adopt;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::Digest;
use serde::{Deserialize, Serialize};

use super::{read_text, words};
use crate::content::ContentReader;
use crate::tree::{Node, Tree};

/// On a running node adduser counts up from 100 and systemd down from 999; this lies between.
const DYNAMIC_IDS: std::ops::Range<u32> = 200..900;
const SHADOW_GROUP: u32 = 42;
/// Each account is compared with every other.
const MAX_LINES: usize = 10_000;

/// The numbers of the accounts that Debian does not fix. The lock pins them, so that a new package
/// never renumbers the owners of files on `/var`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccountIds {
    #[serde(default)]
    pub users: BTreeMap<String, u32>,
    #[serde(default)]
    pub groups: BTreeMap<String, u32>,
}

struct User {
    name: String,
    uid: u32,
    gid: u32,
    /// Description, home and shell, as passwd has them.
    details: String,
}

struct Group {
    name: String,
    gid: u32,
    members: Vec<String>,
}

pub struct Accounts {
    users: Vec<User>,
    groups: Vec<Group>,
    ids: AccountIds,
}

impl Accounts {
    /// The accounts that the tree's packages declare, and those of the sysusers.d lines `declared`.
    pub fn gather<'a>(
        tree: &Tree,
        reader: &ContentReader,
        declared: impl Iterator<Item = &'a str>,
        pinned: &AccountIds,
    ) -> Result<Self> {
        let mut accounts = Self {
            users: Vec::new(),
            groups: Vec::new(),
            ids: pinned.clone(),
        };
        let master = |name| match format!("/usr/share/base-passwd/{name}.master") {
            path if tree.get(&path).is_some() => read_text(tree, reader, &path),
            _ => Ok(String::new()),
        };
        accounts
            .read_masters(&master("passwd")?, &master("group")?)
            .context("base-passwd's lists are damaged")?;

        let mut lines: Vec<Vec<String>> = declared.map(words::split).collect();
        for (path, node) in tree.children("/usr/lib/sysusers.d") {
            if path.ends_with(".conf") && node.content().is_some() {
                let text = read_text(tree, reader, path)?;
                let more = text.lines().map(words::split).filter(|it| !it.is_empty());
                lines.extend(more.take(MAX_LINES + 1));
                ensure!(
                    lines.len() <= MAX_LINES,
                    "with {path}, the accounts are over the limit of {MAX_LINES} lines"
                );
            }
        }
        lines.retain(|words| !words.is_empty());
        // Groups before the users in them, and users before their memberships.
        lines.sort_by_key(|words| {
            ["g", "u", "u!"]
                .iter()
                .position(|kind| *kind == words[0])
                .unwrap_or(3)
        });
        for words in lines {
            accounts
                .declare(&words)
                .with_context(|| format!("cannot make the account {:?}", words.join(" ")))?;
        }
        Ok(accounts)
    }

    pub fn into_ids(self) -> AccountIds {
        self.ids
    }

    /// The number of a user given by name or number.
    pub fn uid(&self, user: &str) -> Result<u32> {
        let known = self.users.iter().find(|known| known.name == user);
        (known.map(|known| known.uid).or(user.parse().ok()))
            .with_context(|| format!("the image has no user {user}"))
    }

    pub fn gid(&self, group: &str) -> Result<u32> {
        let known = self.groups.iter().find(|known| known.name == group);
        (known.map(|known| known.gid).or(group.parse().ok()))
            .with_context(|| format!("the image has no group {group}"))
    }

    /// Writes the four account files. No account has a password.
    pub fn write(&self, tree: &mut Tree) -> Result<()> {
        let [mut passwd, mut shadow, mut group, mut gshadow] = [const { String::new() }; 4];
        for User {
            name,
            uid,
            gid,
            details,
        } in &self.users
        {
            passwd += &format!("{name}:x:{uid}:{gid}:{details}\n");
            shadow += &format!("{name}:*:::::::\n");
        }
        for Group { name, gid, members } in &self.groups {
            group += &format!("{name}:x:{gid}:{}\n", members.join(","));
            gshadow += &format!("{name}:*::{}\n", members.join(","));
        }
        let private = |text: String| Node {
            gid: SHADOW_GROUP,
            ..Node::file(text, 0o640)
        };
        tree.insert("/etc/passwd", Node::file(passwd, 0o644))?;
        tree.insert("/etc/group", Node::file(group, 0o644))?;
        tree.insert("/etc/shadow", private(shadow))?;
        tree.insert("/etc/gshadow", private(gshadow))?;
        Ok(())
    }

    fn read_masters(&mut self, passwd: &str, group: &str) -> Result<()> {
        ensure!(
            passwd.lines().chain(group.lines()).count() <= MAX_LINES,
            "they are over the limit of {MAX_LINES} lines"
        );
        for line in passwd.lines() {
            let [name, _, uid, gid, details] = line.splitn(5, ':').collect::<Vec<_>>()[..] else {
                bail!("{line:?} is not a user");
            };
            self.users.push(User {
                name: name.into(),
                uid: uid.parse()?,
                gid: gid.parse()?,
                details: details.into(),
            });
        }
        for line in group.lines() {
            let [name, _, gid, _] = line.split(':').collect::<Vec<_>>()[..] else {
                bail!("{line:?} is not a group");
            };
            self.add_group(name, Some(gid.parse()?))?;
        }
        Ok(())
    }

    fn declare(&mut self, words: &[String]) -> Result<()> {
        let word = |index: usize| {
            words
                .get(index)
                .map(String::as_str)
                .filter(|word| *word != "-")
        };
        if word(0) == Some("r") {
            return Ok(());
        }
        let name = word(1).context("it has no name")?;
        let is_id = |index| index == 2 && word(0) != Some("m");
        if (0..words.len()).any(|index| !is_id(index) && words[index].contains(':')) {
            bail!("a colon may only stand between a user's number and its group");
        }
        match word(0) {
            Some("g") => self
                .add_group(name, word(2).and_then(|id| id.parse().ok()))
                .map(drop),
            Some("u" | "u!") => {
                let home = word(4).unwrap_or("/");
                let shell = word(5).unwrap_or("/usr/sbin/nologin");
                let details = format!("{}:{home}:{shell}", word(3).unwrap_or(""));
                self.add_user(name, word(2).unwrap_or("-"), details)
            }
            Some("m") => {
                let group = word(2).context("it names no group")?;
                self.add_user(name, "-", ":/:/usr/sbin/nologin".into())?;
                self.add_group(group, None)?;
                let groups = self.groups.iter_mut().filter(|known| known.name == group);
                for group in groups.filter(|group| !group.members.iter().any(|m| m == name)) {
                    group.members.push(name.into());
                }
                Ok(())
            }
            _ => bail!("a line starts with u, g, m or r"),
        }
    }

    fn add_group(&mut self, name: &str, fixed: Option<u32>) -> Result<u32> {
        if let Some(group) = self.groups.iter().find(|group| group.name == name) {
            return Ok(group.gid);
        }
        let gid = match fixed {
            Some(gid) => gid,
            None => self.pin(name, |ids| &mut ids.groups)?,
        };
        self.groups.push(Group {
            name: name.into(),
            gid,
            members: Vec::new(),
        });
        Ok(gid)
    }

    /// `id` is `UID`, or `UID:GROUP` for a user without a group of its own; `-` leaves it to us.
    fn add_user(&mut self, name: &str, id: &str, details: String) -> Result<()> {
        if self.users.iter().any(|user| user.name == name) {
            return Ok(());
        }
        let (uid, group) = id.split_once(':').unwrap_or((id, name));
        let fixed = uid.parse().ok();
        let gid = match group.parse() {
            Ok(gid) => gid,
            Err(_) => self.add_group(group, fixed.filter(|_| group == name))?,
        };
        let uid = match fixed {
            Some(uid) => uid,
            None => self.pin(name, |ids| &mut ids.users)?,
        };
        let name = name.into();
        self.users.push(User {
            name,
            uid,
            gid,
            details,
        });
        Ok(())
    }

    /// The pinned number, or else the first free one from where the name's hash points, so that
    /// even separate locks mostly agree. A user and a group of one name share their number.
    fn pin(
        &mut self,
        name: &str,
        table: fn(&mut AccountIds) -> &mut BTreeMap<String, u32>,
    ) -> Result<u32> {
        if let Some(id) = table(&mut self.ids).get(name) {
            return Ok(*id);
        }
        let is_taken = |id: u32| {
            let pinned =
                (self.ids.users.iter().chain(&self.ids.groups)).map(|(name, id)| (name, *id));
            let users = self.users.iter().map(|user| (&user.name, user.uid));
            let groups = self.groups.iter().map(|group| (&group.name, group.gid));
            (pinned.chain(users).chain(groups)).any(|(other, used)| used == id && other != name)
        };
        let [low, high, ..] = *Digest::of(name.as_bytes()).as_bytes();
        let start = usize::from(u16::from_le_bytes([low, high])) % DYNAMIC_IDS.len();
        let mut candidates = DYNAMIC_IDS.cycle().skip(start).take(DYNAMIC_IDS.len());
        let id = candidates
            .find(|id| !is_taken(*id))
            .context("all system IDs are taken")?;
        table(&mut self.ids).insert(name.into(), id);
        Ok(id)
    }
}
