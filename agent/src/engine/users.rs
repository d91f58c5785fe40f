//! From the users that a node has and should have, to the steps between. Pure.
//!
//! A user that the agent made is removed when it leaves the config; its files stay. One that was
//! there before is only put back as it was. Numbers are remembered for good, so that files under
//! `/var` find their owner again after a rollback or with a fresh `/etc`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::accounts::{Accounts, Login};
use crate::config::{Account, NodePath, User};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UserStep {
    AddGroup {
        name: Account,
        gid: Option<u32>,
        system: bool,
    },
    Add {
        name: Account,
        user: User,
    },
    Set {
        name: Account,
        login: Login,
    },
    Join {
        name: Account,
        group: Account,
    },
    Leave {
        name: Account,
        group: Account,
    },
    Remove {
        name: Account,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserLedger {
    held: BTreeMap<Account, Held>,
    uids: BTreeMap<Account, u32>,
    gids: BTreeMap<Account, u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Held {
    is_ours: bool,
    /// What holds where the config does not say.
    usual: Option<Login>,
    /// The groups that the agent put the user in.
    joined: BTreeSet<Account>,
}

#[derive(Default)]
pub struct UserPlan {
    /// Taken before files are written.
    pub steps: Vec<UserStep>,
    /// Taken once units have stopped.
    pub removals: Vec<UserStep>,
    /// To be saved before the first step.
    pub ledger: UserLedger,
}

type Users = BTreeMap<Account, User>;

pub fn plan(wanted: &Users, ledger: &UserLedger, found: &Accounts) -> Result<UserPlan> {
    let mut plan = UserPlan {
        ledger: ledger.clone(),
        ..UserPlan::default()
    };
    let mut groups = BTreeMap::new();
    for (name, user) in wanted {
        let held = plan.ledger.held.entry(name.clone()).or_default();
        groups.extend(user.groups.iter().map(|group| (group, true)));
        match (found.users.get(name.as_str()), user.uid) {
            (Some((uid, _)), Some(asked)) if *uid != asked => bail!(
                "user {name} has the number {uid} on this host, not {asked}; give that number, or \
                 renumber the user and their files by hand"
            ),
            (Some(_), _) => {}
            (None, _) => {
                held.is_ours = true;
                groups.insert(name, user.system);
                let is_free = |uid: &u32| found.users.values().all(|(taken, _)| taken != uid);
                let uid = user.uid.or(ledger.uids.get(name).copied().filter(is_free));
                let (name, user) = (
                    name.clone(),
                    User {
                        uid,
                        ..user.clone()
                    },
                );
                plan.steps.push(UserStep::Add { name, user });
            }
        }
        plan.steps.extend(adjust(name, user, held, found));
    }
    for (name, held) in &mut plan.ledger.held {
        match (wanted.contains_key(name), held.is_ours) {
            (false, _) if !found.users.contains_key(name.as_str()) => {}
            (false, true) => plan.removals.push(UserStep::Remove { name: name.clone() }),
            (false, false) => (plan.steps).extend(adjust(name, &User::default(), held, found)),
            (true, _) => {}
        }
    }
    groups.retain(|name, _| !found.groups.contains_key(name.as_str()));
    plan.steps.extend(groups.into_iter().map(|(name, system)| {
        let is_free = |gid: &u32| found.groups.values().all(|(taken, _)| taken != gid);
        let own = wanted.get(name).and_then(|user| user.uid);
        let gid = ledger.gids.get(name).copied().or(own).filter(is_free);
        let name = name.clone();
        UserStep::AddGroup { name, gid, system }
    }));
    // Fixed numbers are claimed before free ones are handed out.
    plan.steps.sort_by_key(|step| match step {
        UserStep::AddGroup { gid, .. } => (0, gid.is_none()),
        UserStep::Add { user, .. } => (1, user.uid.is_none()),
        _ => (2, false),
    });
    Ok(plan)
}

fn adjust(name: &Account, user: &User, held: &mut Held, found: &Accounts) -> Vec<UserStep> {
    let mut steps = Vec::new();
    if let Some((_, now)) = found.users.get(name.as_str()) {
        if user.home.is_some() || user.shell.is_some() {
            held.usual.get_or_insert_with(|| now.clone());
        }
        let usual = held.usual.as_ref().unwrap_or(now);
        let or = |given: &Option<NodePath>, usual: &String| {
            (given.as_ref()).map_or_else(|| usual.clone(), ToString::to_string)
        };
        let login = Login {
            home: or(&user.home, &usual.home),
            shell: or(&user.shell, &usual.shell),
        };
        let name = name.clone();
        steps.extend((login != *now).then_some(UserStep::Set { name, login }));
    }
    let is_in = |group: &Account| {
        (found.groups.get(group.as_str())).is_some_and(|(_, all)| all.contains(name.as_str()))
    };
    for group in held.joined.difference(&user.groups).filter(|g| is_in(g)) {
        let (name, group) = (name.clone(), group.clone());
        steps.push(UserStep::Leave { name, group });
    }
    for group in user.groups.iter().filter(|group| !is_in(group)) {
        held.joined.insert(group.clone());
        let (name, group) = (name.clone(), group.clone());
        steps.push(UserStep::Join { name, group });
    }
    steps
}

impl UserLedger {
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Notes the numbers that were handed out, and forgets what has been put back.
    pub fn settle(&mut self, wanted: &Users, found: &Accounts) {
        self.held.retain(|name, held| {
            let user = wanted.get(name);
            held.joined
                .retain(|g| user.is_some_and(|u| u.groups.contains(g)));
            if user.is_none_or(|user| user.home.is_none() && user.shell.is_none()) {
                held.usual = None;
            }
            user.is_some()
        });
        for (name, user) in wanted {
            let uid = found.uid(name.as_str());
            self.uids.extend(uid.map(|uid| (name.clone(), uid)));
            let gid = |group: &Account| Some((group.clone(), found.gid(group.as_str())?));
            self.gids
                .extend(user.groups.iter().chain([name]).filter_map(gid));
        }
    }
}

impl fmt::Display for UserStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AddGroup { name, .. } => write!(f, "add group {name}"),
            Self::Add { name, .. } => write!(f, "add user {name}"),
            Self::Set { name, login } => {
                let Login { home, shell } = login;
                write!(f, "change user {name} (home {home}, shell {shell})")
            }
            Self::Join { name, group } => write!(f, "add user {name} to group {group}"),
            Self::Leave { name, group } => write!(f, "remove user {name} from group {group}"),
            Self::Remove { name } => write!(f, "remove user {name}"),
        }
    }
}
