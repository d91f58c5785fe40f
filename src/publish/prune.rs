//! Which of our images at one target may go. In doubt, an image stays.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use kbuild_publish::Owned;
use kbuild_store::Digest;

use super::ids::Editions;
use super::record::Entry;
use crate::cluster::Target;
use crate::words::some_of;

#[derive(Clone, Copy)]
pub struct Policy {
    /// How many images before the last one of each name stay, for rollbacks.
    pub keep: usize,
    /// How old an image must be to go, if it is not recorded.
    pub min_age: Duration,
    pub now: SystemTime,
}

pub struct Facts<'a> {
    /// All that is ours there.
    pub listed: &'a [Owned],
    /// What is recorded for the target, oldest first.
    pub entries: Vec<&'a Entry>,
    /// The spec's images that belong there.
    pub wanted: Editions<'a>,
    /// By ID, a pool that names it as its stock image.
    pub stock: BTreeMap<&'a str, &'a str>,
    /// The root hashes that nodes run, or would return to.
    pub roots: &'a BTreeSet<String>,
    /// By ID, what the platform says needs it.
    pub users: &'a BTreeMap<String, Vec<String>>,
}

/// For each listed image, why it stays. `None` lets it go.
pub fn judge(facts: &Facts, policy: Policy) -> Vec<Option<String>> {
    let mut by_id: BTreeMap<&str, Vec<&Entry>> = BTreeMap::new();
    for entry in &facts.entries {
        by_id.entry(&entry.id).or_default().push(entry);
    }
    let there = BTreeSet::from_iter(facts.listed.iter().map(|image| image.id.as_str()));
    // `lacking` is an image whose entries may have been lost, with the file or in a merge.
    let (mut recent, mut lacking) = (BTreeMap::new(), None);
    for (name, edition) in &facts.wanted {
        let series = (facts.entries.iter().rev())
            .filter(|it| it.name == *name && there.contains(it.id.as_str()));
        let last = Vec::from_iter(series.take(policy.keep.saturating_add(1)));
        // Only its entry tells which image is a signed one.
        let is_known = edition.certificate.is_none()
            || facts.entries.iter().any(|it| it.edition() == *edition);
        if last.len() <= policy.keep || !is_known {
            lacking = Some(*name);
        }
        recent.extend(last.into_iter().map(|it| (it.id.as_str(), *name)));
    }
    let recorded = (facts.listed.iter()).filter(|image| by_id.contains_key(image.id.as_str()));
    let newest = recorded.filter_map(|image| image.created).max();

    let reason = |image: &Owned| {
        let id = image.id.as_str();
        let entries = by_id.get(id).map_or(&[][..], Vec::as_slice);
        if let Some(name) = image
            .is_ready
            .then(|| current(facts, image.hash, entries))
            .flatten()
        {
            Some(format!("it is image/{name} as the spec stands"))
        } else if let Some(pool) = facts.stock.get(id) {
            Some(format!("pool {pool} names it"))
        } else if let Some(users) = facts.users.get(id).filter(|users| !users.is_empty()) {
            Some(format!(
                "used by {}",
                some_of(users.iter().map(String::as_str), 3)
            ))
        } else if entries.iter().any(|it| facts.roots.contains(&it.root_hash)) {
            Some("a node runs it, or would roll back to it".to_owned())
        } else if let Some(name) = recent.get(id) {
            Some(format!("a rollback of image/{name} would need it"))
        } else if entries.iter().any(|it| it.manual) {
            Some("it was recorded by hand".to_owned())
        } else if entries.is_empty() {
            doubt(image, newest, policy).map(str::to_owned).or_else(|| {
                let name = lacking.filter(|_| image.is_ready)?;
                Some(format!(
                    "it is not recorded, and may be a version of image/{name} that is to stay"
                ))
            })
        } else {
            None
        }
    };
    facts.listed.iter().map(reason).collect()
}

/// Two targets can be one place, as `openstack` and `openstack/RegionOne` are. So an image that
/// stays at one stays at all. Each verdict is a target, an ID there, and why it stays.
pub fn reconcile(verdicts: Vec<(&Target, &str, &mut Option<String>)>) {
    let kept = verdicts.iter().filter(|it| it.2.is_some());
    let kept = BTreeMap::from_iter(kept.map(|it| ((it.0.platform, it.1), it.0)));
    for (target, id, reason) in verdicts {
        if let Some(other) = kept.get(&(target.platform, id)) {
            reason.get_or_insert_with(|| format!("it stays on {other}"));
        }
    }
}

fn current<'a>(facts: &Facts<'a>, hash: Digest, entries: &[&Entry]) -> Option<&'a str> {
    let mut wanted = facts.wanted.iter();
    let found = wanted.find(|(_, edition)| {
        edition.certificate.is_none() && edition.hash == hash
            || entries.iter().any(|it| it.edition() == **edition)
    });
    found.map(|(name, _)| *name)
}

/// What is not recorded may be another checkout's work, finished or not.
fn doubt(image: &Owned, newest: Option<SystemTime>, policy: Policy) -> Option<&'static str> {
    let age = (image.created).and_then(|created| policy.now.duration_since(created).ok());
    let is_behind = image
        .created
        .zip(newest)
        .is_some_and(|(it, last)| it < last);
    if age.unwrap_or_default() < policy.min_age {
        Some("it is not recorded, and not known to be older than --min-age")
    } else if image.is_ready && !is_behind {
        Some("it is not recorded, and no recorded image is newer: this checkout may be behind")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Platform;
    use crate::publish::record::tests::entry;

    const DAY: Duration = Duration::from_secs(86_400);

    /// Image N was made on day N, and today is day 9.
    #[derive(Default)]
    struct Case {
        listed: Vec<u8>,
        unfinished: Vec<u8>,
        entries: Vec<Entry>,
        wanted: Option<Entry>,
        stock: Option<&'static str>,
        root: Option<&'static str>,
        used: Option<&'static str>,
        keep: usize,
    }

    impl Case {
        fn usual() -> Self {
            Self {
                listed: vec![1, 2, 3, 4],
                entries: Vec::from_iter((1..=4).map(|number| entry("node", number))),
                wanted: Some(entry("node", 4)),
                keep: 1,
                ..Self::default()
            }
        }

        fn goes(self) -> Vec<u8> {
            let numbers = [&self.listed[..], &self.unfinished].concat();
            let listed = Vec::from_iter(numbers.iter().map(|&number| Owned {
                id: entry("", number).id,
                hash: entry("", number).hash,
                created: Some(SystemTime::UNIX_EPOCH + DAY * number.into()),
                is_ready: !self.unfinished.contains(&number),
            }));
            let facts = Facts {
                listed: &listed,
                entries: self.entries.iter().collect(),
                wanted: (self.wanted.iter().map(|it| (&*it.name, it.edition()))).collect(),
                stock: self.stock.iter().map(|id| (*id, "pool")).collect(),
                roots: &self.root.iter().map(|it| it.to_string()).collect(),
                users: &(self
                    .used
                    .iter()
                    .map(|id| (id.to_string(), vec!["i-1".into()])))
                .collect(),
            };
            let policy = Policy {
                keep: self.keep,
                min_age: DAY,
                now: SystemTime::UNIX_EPOCH + DAY * 9,
            };
            let verdicts = numbers.iter().zip(judge(&facts, policy));
            Vec::from_iter(verdicts.filter(|it| it.1.is_none()).map(|it| *it.0))
        }
    }

    fn goes(change: impl FnOnce(&mut Case)) -> Vec<u8> {
        let mut case = Case::usual();
        change(&mut case);
        case.goes()
    }

    #[test]
    fn each_kind_of_use_spares_an_image() {
        assert_eq!(goes(|_| ()), [1, 2]);
        assert_eq!(goes(|it| it.keep = 0), [1, 2, 3]);
        assert_eq!(goes(|it| it.stock = Some("ami-1")), [2]);
        assert_eq!(goes(|it| it.root = Some("root-1")), [2]);
        assert_eq!(goes(|it| it.used = Some("ami-2")), [1]);
        assert_eq!(goes(|it| it.entries[0].manual = true), [2]);
        assert_eq!(goes(|it| it.wanted = Some(entry("node", 1))), [2]);
        assert_eq!(goes(|it| it.wanted = Some(entry("node", 5))), [1, 2]);
        assert_eq!(goes(|it| it.wanted = None), [1, 2, 3, 4]);
    }

    #[test]
    fn a_rollback_gets_an_image_that_is_still_there() {
        assert_eq!(goes(|it| it.listed = vec![1, 2, 4]), [1]);
    }

    #[test]
    fn a_signed_image_is_known_by_its_record() {
        let signed = |it: &mut Case| {
            it.entries[0].hash = Digest::of(b"unsigned");
            it.entries[0].certificate = Some(Digest::of(b"certificate"));
            it.wanted = Some(it.entries[0].clone());
        };
        assert_eq!(goes(signed), [2]);
    }

    #[test]
    fn a_record_that_lost_entries_costs_no_image_that_is_to_stay() {
        let lose = |it: &mut Case, count: usize| drop(it.entries.drain(..count));
        assert_eq!(goes(|it| lose(it, 3)), [0; 0]);
        assert_eq!(goes(|it| lose(it, 2)), [1, 2]);
        let signed = |it: &mut Case| {
            let mut lost = it.entries.remove(0);
            lost.certificate = Some(Digest::of(b"certificate"));
            it.wanted = Some(lost);
        };
        assert_eq!(goes(signed), [2]);
    }

    #[test]
    fn an_image_that_two_targets_list_goes_only_if_both_let_it() {
        let [default, named, other] = [
            (Platform::Openstack, None),
            (Platform::Openstack, Some("RegionOne".to_owned())),
            (Platform::Nutanix, None),
        ]
        .map(|(platform, region)| Target { platform, region });
        let mut reasons = [None, Some("used".to_owned()), None, None];
        let places = [
            (&default, "1"),
            (&named, "1"),
            (&default, "2"),
            (&other, "1"),
        ];
        let verdicts = places.into_iter().zip(&mut reasons);
        reconcile(Vec::from_iter(
            verdicts.map(|((at, id), why)| (at, id, why)),
        ));
        let elsewhere = Some("it stays on openstack/RegionOne");
        assert_eq!(
            reasons.each_ref().map(Option::as_deref),
            [elsewhere, Some("used"), None, None]
        );
    }

    #[test]
    fn what_another_checkout_may_have_made_stays() {
        assert_eq!(goes(|it| it.listed.extend([0, 5, 9])), [1, 2, 0]);
        assert_eq!(goes(|it| it.unfinished = vec![5, 9]), [1, 2, 5]);
        assert_eq!(goes(|it| it.entries.clear()), [0; 0]);
    }
}
