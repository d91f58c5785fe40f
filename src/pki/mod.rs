//! The cluster's CAs and certificates: which are [`wanted`], how those issued [`compare`], and
//! making up the difference.
//!
//! Each is a secret named like its artifact. CAs and key pairs are made once and marked
//! irreplaceable before anything that depends on them is written.

pub mod adopt;
mod claims;
mod compare;
pub mod encryption;
mod issue;
pub mod rotation;
mod wanted;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kbuild_store::{Progress, Unit};
use time::OffsetDateTime;

pub use claims::{Claims, Usage};
pub use compare::{Difference, Reason, compare, due, end_of, warnings};
pub use issue::Signer;
pub use wanted::{AWS_IAM_CERTIFICATE, ENCRYPTION_KEY, ETCD_CLIENT_CA, api_names, wanted};

use crate::pull::keys;
use crate::secrets::{Access, Editor, Name, Secret, Secrets};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub name: Name,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Ca {
        common_name: &'static str,
    },
    KeyPair,
    /// 32 random bytes in base64. It has no public half, so it is no artifact.
    Key,
    Leaf {
        ca: Name,
        claims: Claims,
    },
    /// This and those below are [pull mode's](crate::pull::keys).
    RootKey,
    DeployKey,
    PoolKey,
    JoinToken,
}

impl Kind {
    pub fn is_artifact(&self) -> bool {
        matches!(self, Self::Ca { .. } | Self::KeyPair | Self::Leaf { .. })
    }

    /// The others are renewed by deleting their files.
    fn is_irreplaceable(&self) -> bool {
        !matches!(self, Self::Leaf { .. } | Self::DeployKey | Self::JoinToken)
    }
}

/// Issues whatever [`Reason::calls_for_issuing`], and follows a change of recipients.
pub fn issue(
    wanted: &[Wanted],
    access: Access,
    now: OffsetDateTime,
    progress: &dyn Progress,
) -> Result<Secrets> {
    let editor = Editor::open(access, progress)?;
    let due = compare(wanted, editor.secrets(), now)?;
    make(wanted, due, editor, access, now, progress)
}

/// Like [`issue`], and also renews what is [`due`] and the certificates that are `asked` for.
pub fn renew(
    wanted: &[Wanted],
    asked: &BTreeSet<&Name>,
    access: Access,
    now: OffsetDateTime,
    progress: &dyn Progress,
) -> Result<Secrets> {
    let editor = Editor::open(access, progress)?;
    let mut due = due(wanted, editor.secrets(), now)?;
    let is_asked =
        |one: &Wanted| matches!(one.kind, Kind::Leaf { .. }) && asked.contains(&one.name);
    due.retain(|difference| !is_asked(difference.wanted));
    let more = wanted.iter().filter(|one| is_asked(one));
    due.extend(more.map(|wanted| Difference {
        wanted,
        reason: Reason::Asked,
    }));
    make(wanted, due, editor, access, now, progress)
}

fn make(
    wanted: &[Wanted],
    mut due: Vec<Difference>,
    mut editor: Editor,
    access: Access,
    now: OffsetDateTime,
    progress: &dyn Progress,
) -> Result<Secrets> {
    due.retain(|difference| difference.reason.calls_for_issuing());

    // Keys made here are used as they are, since this user need not be a recipient.
    let mut made = BTreeMap::<_, Secret>::new();
    let mut leaves = Vec::new();
    for Difference { wanted, reason } in &due {
        let name = &wanted.name;
        let root = match &wanted.kind {
            Kind::Ca { common_name } => issue::ca(name, common_name, now)?,
            Kind::KeyPair => issue::key_pair(name)?,
            Kind::Key => issue::key(name)?,
            Kind::RootKey => keys::new_root()?,
            Kind::DeployKey => {
                let root = match made.get(&keys::root_name()) {
                    Some(key) => Secret::new(key.expose()),
                    None => editor.reveal(&keys::root_name())?,
                };
                let now = (now.unix_timestamp_nanos() / 1_000_000).try_into()?;
                keys::new_deploy_key(editor.secrets(), &root, access.cluster, now)?
            }
            Kind::PoolKey => keys::new_pool_key(name)?,
            Kind::JoinToken => keys::new_join_token(name)?,
            Kind::Leaf { ca, claims } => {
                leaves.push((name, ca, claims, reason));
                continue;
            }
        };
        made.insert(name, Secret::new(root.value.expose()));
        editor.put(root)?;
    }
    let roots = wanted.iter();
    let roots = roots.filter(|wanted| wanted.kind.is_irreplaceable());
    editor.mark_irreplaceable(&Vec::from_iter(roots.map(|root| root.name.clone())))?;

    let mut signers = BTreeMap::new();
    for &(name, ca, _, reason) in &leaves {
        if let Entry::Vacant(slot) = signers.entry(ca) {
            let signer = match made.get(ca) {
                Some(key) => Signer::new(&editor, ca, key, now),
                None => Signer::open(&editor, ca, now),
            };
            slot.insert(signer.with_context(|| format!("cannot issue {name} ({reason})"))?);
        }
    }
    if !leaves.is_empty() {
        let task = progress.task("Issuing certificates", leaves.len() as u64, Unit::Items);
        editor.put_each(&leaves, |&(name, ca, claims, reason)| {
            task.advance(1);
            progress.detail(&format!("issuing {name}: {reason}"));
            signers[ca].issue(name, claims, now)
        })?;
    }
    editor.finish()
}
