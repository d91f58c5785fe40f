//! The ways in which a rollout changes a pointer. Pure.

use std::collections::BTreeSet;

use kbuild_agent::pull::Pointer;
use kbuild_store::Digest;

/// How many times in a row `rollback` can go back.
const KEPT_RELEASES: usize = 10;

#[derive(Clone, Debug)]
pub enum Move {
    /// Names the release that is to be rolled out. No node is given anything new.
    Propose {
        release: Digest,
        retry: bool,
    },
    /// With no release, the node takes the stable one.
    Give {
        node: String,
        release: Option<Digest>,
    },
    Blame {
        release: Digest,
        why: String,
    },
    /// Gives the release to every node, present and future. With `remembers`, a rollback can return to
    /// the one that was stable.
    Promote {
        release: Digest,
        remembers: bool,
    },
}

impl Move {
    pub fn apply(self, pointer: &mut Pointer) {
        match self {
            Self::Propose { release, retry } => {
                pointer.candidate = Some(release).filter(|_| pointer.stable != Some(release));
                pointer
                    .failed
                    .take_if(|(failed, _)| retry || *failed != release);
                pointer.attempt = pointer.attempt.saturating_add(retry.into());
            }
            Self::Give { node, release } => {
                pointer.admitted.retain(|_, nodes| {
                    nodes.remove(&node);
                    !nodes.is_empty()
                });
                if let Some(release) = release.filter(|_| release != pointer.stable) {
                    pointer.admitted.entry(release).or_default().insert(node);
                }
            }
            Self::Blame { release, why } => _ = pointer.failed.get_or_insert((release, why)),
            Self::Promote { release, remembers } => {
                let before = pointer.stable.replace(release);
                let earlier = &mut pointer.earlier;
                earlier.retain(|one| *one != release);
                earlier.extend(before.filter(|before| *before != release && remembers));
                earlier.drain(..earlier.len().saturating_sub(KEPT_RELEASES));
                (pointer.candidate, pointer.failed) = (None, None);
                pointer.admitted.clear();
            }
        }
    }
}

/// The release that `rollback` goes to, and the one that it leaves. An unfinished rollout is undone
/// first, unless it is itself a rollback.
pub fn way_back(pointer: &Pointer) -> Option<(Digest, Digest)> {
    let (stable, earlier) = (pointer.stable?, pointer.earlier.last().copied());
    let unfinished = pointer
        .candidate
        .or(pointer.admitted.keys().next().copied());
    match unfinished {
        Some(release) if Some(release) != earlier => Some((stable, release)),
        _ => Some((earlier?, stable)),
    }
}

/// Every release that must stay in the store.
pub fn named_releases(pointer: &Pointer) -> BTreeSet<Digest> {
    let current = pointer.stable.iter().chain(&pointer.candidate);
    (current
        .chain(pointer.admitted.keys())
        .chain(&pointer.earlier))
    .copied()
    .collect()
}

#[cfg(test)]
pub(super) mod tests {
    use kbuild_agent::pull::Voucher;
    use kbuild_cache::keys::SigningKey;

    use super::*;

    pub fn key() -> SigningKey {
        SigningKey::from_seed(&[1; 32]).unwrap()
    }

    pub fn empty() -> Pointer {
        Pointer::new(Voucher::issue(&key(), "demo", key().public(), 1), "web")
    }

    pub fn give(node: &str, release: Digest) -> Move {
        Move::Give {
            node: node.into(),
            release: Some(release),
        }
    }

    fn propose(release: Digest) -> Move {
        Move::Propose {
            release,
            retry: false,
        }
    }

    fn promote(release: Digest, is_going_back: bool) -> Move {
        Move::Promote {
            release,
            remembers: !is_going_back,
        }
    }

    #[test]
    fn a_new_candidate_moves_no_node_before_its_turn() {
        let ([a, b, c], mut pointer) = ([1, 2, 3].map(|byte| Digest::of(&[byte])), empty());
        for one in [
            promote(a, false),
            propose(b),
            give("x", b),
            give("y", b),
            propose(c),
            give("x", c),
        ] {
            one.apply(&mut pointer);
        }
        assert_eq!(
            ["x", "y", "new"].map(|node| pointer.release_for(node)),
            [c, b, a].map(Some)
        );
        assert_eq!(named_releases(&pointer), [a, b, c].into());
        assert_eq!(way_back(&pointer), Some((a, c)));
    }

    #[test]
    fn going_back_resumes_and_ends_at_the_oldest_release_kept() {
        let (releases, mut pointer) = (
            Vec::from_iter((0..15).map(|byte| Digest::of(&[byte]))),
            empty(),
        );
        releases
            .iter()
            .for_each(|release| promote(*release, false).apply(&mut pointer));
        for pair in releases[4..].windows(2).rev() {
            for one in [propose(pair[0]), give("x", pair[0]), promote(pair[0], true)] {
                assert_eq!(way_back(&pointer), Some((pair[0], pair[1])));
                one.apply(&mut pointer);
            }
        }
        assert_eq!(way_back(&pointer), None);
    }
}
