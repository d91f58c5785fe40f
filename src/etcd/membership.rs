//! From etcd's members and the spec's hosts to the changes between them, in a safe order. Pure.
//!
//! Nothing is remembered between runs: whatever an interrupted one left shows in the members, and in
//! the list that each host has until the rollout that follows the changes.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::cluster::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: u64,
    /// Empty from when it is added until it starts.
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    /// Empty until it has served.
    #[serde(rename = "clientURLs")]
    pub client_urls: Vec<String>,
    #[serde(rename = "isLearner")]
    pub is_learner: bool,
    #[serde(skip)]
    pub is_healthy: bool,
}

/// A host that the spec gives etcd to.
#[derive(Clone, Debug)]
pub struct Listed {
    pub name: Name,
    pub peer_url: String,
    /// `None` if it is not selected, or could not be asked.
    pub has_data: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Remove {
        id: u64,
        name: String,
        /// The host that takes its place, unless it has left the spec.
        heir: Option<Name>,
    },
    /// As a learner, which is then promoted.
    Join { host: Name, peer_url: String },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub changes: Vec<Change>,
    /// Why the changes cannot be made now.
    pub refusal: Option<String>,
    /// The hosts that were seen to hold a member's data.
    pub with_data: BTreeSet<Name>,
}

impl Member {
    pub fn label(&self) -> String {
        match self.name.is_empty() {
            true => format!("{:x}", self.id),
            false => self.name.clone(),
        }
    }

    pub fn is_at(&self, url: &str) -> bool {
        (self.peer_urls.iter()).any(|own| own.eq_ignore_ascii_case(url))
    }

    pub fn removal(&self, heir: Option<&Name>) -> Change {
        Change::Remove {
            id: self.id,
            name: self.label(),
            heir: heir.cloned(),
        }
    }
}

impl Listed {
    fn member<'a>(&self, members: &'a [Member]) -> Option<&'a Member> {
        // An empty host at another address is another machine, whatever its name.
        let may_have_moved = self.has_data != Some(false);
        let by_name =
            || (members.iter()).find(|it| may_have_moved && it.name == self.name.as_str());
        (members.iter().find(|it| it.is_at(&self.peer_url))).or_else(by_name)
    }
}

impl Change {
    /// The host that it is about, if the spec has one.
    pub fn host(&self) -> Option<&Name> {
        match self {
            Self::Remove { heir, .. } => heir.as_ref(),
            Self::Join { host, .. } => Some(host),
        }
    }

    pub fn cause(&self) -> String {
        match self {
            Self::Remove {
                name, heir: None, ..
            } => format!("etcd: remove the member {name}, which has left the spec"),
            Self::Remove { name, .. } => {
                format!("etcd: remove the member {name}, which this host cannot go on as")
            }
            Self::Join { .. } => "etcd: join as a learner, and then become a voting member".into(),
        }
    }

    /// Why it must not be made while the members are these.
    pub fn check(&self, members: &[Member]) -> Result<(), String> {
        let voters = || members.iter().filter(|it| !it.is_learner);
        let down = |but: Option<u64>| {
            let down = voters().filter(|it| !it.is_healthy && Some(it.id) != but);
            Vec::from_iter(down.map(Member::label)).join(", ")
        };
        match self {
            Self::Remove { id, name, .. } => {
                let left = Vec::from_iter(voters().filter(|it| it.id != *id));
                let healthy = left.iter().filter(|it| it.is_healthy).count();
                let (count, needed) = (left.len(), left.len() / 2 + 1);
                if healthy >= needed {
                    return Ok(());
                }
                Err(format!(
                    "without {name}, etcd would lose its quorum: it would need {needed} of {count} \
                     members, and {healthy} would be healthy; bring back {} first",
                    down(Some(*id))
                ))
            }
            Self::Join { host, peer_url } => {
                let mut learners = members.iter().filter(|it| it.is_learner);
                if let Some(other) = learners.find(|it| !it.is_at(peer_url)) {
                    return Err(format!(
                        "{host} cannot join etcd while {} is a learner, as etcd has one at a time; \
                         let that one join, or remove it",
                        other.label()
                    ));
                }
                match down(None) {
                    down if down.is_empty() => Ok(()),
                    down => Err(format!(
                        "{host} cannot join etcd while a member is not healthy, as that puts the \
                         quorum at risk; bring back {down} first, or take it out of the spec"
                    )),
                }
            }
        }
    }

    /// What the members are afterwards.
    pub(super) fn foresee(&self, members: &mut Vec<Member>) {
        match self {
            Self::Remove { id, .. } => members.retain(|it| it.id != *id),
            Self::Join { host, peer_url } => {
                members.retain(|it| !it.is_at(peer_url));
                members.push(Member {
                    name: host.to_string(),
                    peer_urls: vec![peer_url.clone()],
                    is_healthy: true,
                    ..Member::default()
                });
            }
        }
    }
}

/// `former` has the peer URLs that the hosts were last given. Only a member with one of those can
/// have left the spec: any other is somebody else's, and stays.
///
/// The dead go first, since etcd takes no member while one is down. The living go last, so that the
/// cluster is never smaller than it has to be.
pub fn changes(hosts: &[Listed], members: &[Member], former: &BTreeSet<String>) -> Vec<Change> {
    let (mut first, mut joins, mut last) = (Vec::new(), Vec::new(), Vec::new());
    for host in hosts {
        let Some(has_data) = host.has_data else {
            continue;
        };
        let join = Change::Join {
            host: host.name.clone(),
            peer_url: host.peer_url.clone(),
        };
        let Some(member) = host.member(members) else {
            joins.push(join);
            continue;
        };
        let is_intact = has_data && member.is_at(&host.peer_url) && !member.name.is_empty();
        let is_late_founder = !member.name.is_empty() && member.client_urls.is_empty();
        if member.is_learner && is_intact {
            joins.insert(0, join);
        } else if member.is_learner || !(member.is_healthy || is_intact || is_late_founder) {
            // A member that has forgotten its votes must not keep its ID.
            first.push(member.removal(Some(&host.name)));
            joins.push(join);
        }
    }
    let kept = BTreeSet::from_iter(hosts.iter().filter_map(|it| Some(it.member(members)?.id)));
    for member in members.iter().filter(|it| !kept.contains(&it.id)) {
        let has_left = former.iter().any(|url| member.is_at(url));
        // It has neither data nor a vote.
        let is_in_the_way = member.is_learner && member.name.is_empty() && !joins.is_empty();
        if has_left && member.is_healthy {
            last.push(member.removal(None));
        } else if has_left || is_in_the_way {
            first.push(member.removal(None));
        }
    }
    [first, joins, last].concat()
}

/// Why `changes` must not begin: each is checked against what those before it will leave.
pub fn refusal(hosts: &[Listed], members: &[Member], changes: &[Change]) -> Option<String> {
    let is_absent = |it: &&Listed| it.has_data.is_none() && it.member(members).is_none();
    let leaving = changes.iter().find_map(|change| match change {
        Change::Remove { name, heir, .. } if heir.is_none() => Some(name),
        _ => None,
    });
    if let Some((absent, leaving)) = hosts.iter().find(is_absent).zip(leaving) {
        return Some(format!(
            "{} cannot be asked to join etcd, so {leaving} is not removed; bring it up first",
            absent.name
        ));
    }
    let mut members = members.to_vec();
    changes.iter().find_map(|change| {
        let refusal = change.check(&members).err();
        change.foresee(&mut members);
        refusal
    })
}

/// Whether an API server that uses these client URLs would lose the last member that it has.
pub fn strands(urls: &str, members: &[Member], changes: &[Change]) -> bool {
    let is_known = |url: &String| urls.split(',').any(|it| it.eq_ignore_ascii_case(url));
    let known = |it: &&Member| it.is_healthy && it.client_urls.iter().any(is_known);
    let goes = |member: &Member| {
        (changes.iter()).any(|it| matches!(it, Change::Remove { id, .. } if *id == member.id))
    };
    let mut known = members.iter().filter(known).peekable();
    known.peek().is_some() && known.all(goes)
}

/// The value of `--initial-cluster` for `host`, which has just been added at `url`.
pub fn initial_cluster(members: &[Member], host: &str, url: &str) -> String {
    let pairs = members.iter().flat_map(|member| {
        let name = match member.is_at(url) {
            true => host.to_owned(),
            // Two of one name would be taken for one member.
            false => format!("peer-{:x}", member.id),
        };
        (member.peer_urls.iter()).map(move |url| format!("{name}={url}"))
    });
    Vec::from_iter(pairs).join(",")
}
