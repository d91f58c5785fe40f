//! Replacing CAs and keys in stages, as far as the secrets go.
//!
//! The [`Journal`] is written first and says what the secrets should be, and [`enact`] makes them
//! so. A run that stops anywhere is therefore finished by the next.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Result, bail, ensure};
use kbuild_store::{Digest, Progress};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::{AWS_IAM_CERTIFICATE, ENCRYPTION_KEY, Kind, Wanted, encryption, issue};
use crate::secrets::{Access, Editor, Name, NewSecret, Secrets, Version, random};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// Everything accepts the new keys too
    Trust,
    /// The new keys sign, and the old ones are still accepted
    Promote,
    /// The old keys are no longer accepted
    Distrust,
}

impl Stage {
    pub fn next(self) -> Option<Self> {
        match self {
            Self::Trust => Some(Self::Promote),
            Self::Promote => Some(Self::Distrust),
            Self::Distrust => None,
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Trust => "trust",
            Self::Promote => "promote",
            Self::Distrust => "distrust",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rotation {
    /// The last one begun.
    pub stage: Stage,
    /// Each secret, with the version that is on its way out.
    pub replaces: BTreeMap<Name, Version>,
}

impl Rotation {
    pub fn of(names: &BTreeSet<Name>, secrets: &Secrets) -> Result<Self> {
        let old = |name: &Name| {
            Ok((
                name.clone(),
                secrets.require(name)?.current().version.clone(),
            ))
        };
        Ok(Self {
            stage: Stage::Trust,
            replaces: names.iter().map(old).collect::<Result<_>>()?,
        })
    }

    pub fn covers(&self, name: &str) -> bool {
        self.replaces.keys().any(|one| one.as_str() == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Journal {
    /// Random, and new with each stage, so that two branches that both rotate are told apart.
    mark: Option<String>,
    /// The fingerprints that these secrets had before each stage.
    pub earlier: BTreeSet<String>,
    pub under_way: Option<Rotation>,
    /// The versions of the CAs and `sa` that have had a successor promoted.
    #[serde(default)]
    retired: BTreeMap<Name, BTreeSet<Version>>,
    /// Which of the [`encryption`] keys is in use, once they have been rotated.
    #[serde(default)]
    pub(super) encrypts_with: Option<u32>,
}

fn journal_name() -> Name {
    Name::of_parts(&["record", "rotation"])
}

pub fn cluster_ca() -> Name {
    Name::of_parts(&["cert", "ca"])
}

impl Journal {
    pub fn of(secrets: &Secrets) -> Result<Self> {
        secrets.record(&journal_name())
    }

    /// What a host records of the secrets that it was given: the cluster's CA, and the last stage of
    /// any rotation. Absent with no such CA.
    pub fn fingerprint(&self, secrets: &Secrets) -> Option<String> {
        let certificate = &secrets.get(&cluster_ca())?.current().public;
        let mut text =
            String::from_iter(certificate.split_whitespace().chain(self.mark.as_deref()));
        // A file from before a rotation, beside the journal from after it, is not what hosts hold.
        for (name, retired) in &self.retired {
            let entry = secrets.get(name);
            if entry.is_some_and(|entry| entry.versions().all(|it| retired.contains(it))) {
                text += name.as_str();
            }
        }
        Some(Digest::of(text.as_bytes()).to_string())
    }

    /// Notes that a stage begins, or with none that the rotation is over.
    pub fn advance(
        &mut self,
        next: Option<Rotation>,
        access: Access,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut editor = open_reencrypted(access, progress)?;
        ensure!(
            Self::of(editor.secrets())? == *self,
            "another run has moved the rotation on; run this again"
        );
        if let Some(next) = &next {
            // Whoever cannot carry the stage out must not begin it.
            // The token of a pool that has left the spec may be gone.
            let secrets = editor.secrets();
            for name in next.replaces.keys().filter(|it| secrets.get(it).is_some()) {
                editor.reveal(name)?;
            }
            self.begin(next, secrets)?;
        }
        self.under_way = next;
        editor.put(NewSecret::record(journal_name(), &*self)?)
    }

    fn begin(&mut self, next: &Rotation, secrets: &Secrets) -> Result<()> {
        self.earlier.extend(self.fingerprint(secrets));
        self.mark = Some(format!("{:032x}", u128::from_be_bytes(random()?)));
        if next.stage != Stage::Promote {
            return Ok(());
        }
        // If this run stops before the CA is promoted, a `reapply` leaves this on the hosts.
        if next.replaces.contains_key(&cluster_ca()) {
            self.earlier.extend(self.fingerprint(secrets));
        }
        for (name, old) in &next.replaces {
            if name.as_str().starts_with("cert/") {
                let retired = self.retired.entry(name.clone()).or_default();
                retired.insert(old.clone());
            }
        }
        if next.covers(ENCRYPTION_KEY) {
            self.encrypts_with = Some(encryption::newest(secrets)?);
        }
        Ok(())
    }
}

/// What a removed recipient knows is noted before any file changes, or it would be missed.
fn open_reencrypted<'a>(access: Access<'a>, progress: &'a dyn Progress) -> Result<Editor<'a>> {
    Editor::open(access, progress)?.finish()?;
    Editor::open(access, progress)
}

pub fn can_rotate(wanted: &Wanted) -> bool {
    match wanted.kind {
        Kind::Ca { .. } => wanted.name.as_str() != AWS_IAM_CERTIFICATE,
        Kind::KeyPair | Kind::Key | Kind::DeployKey | Kind::JoinToken => true,
        Kind::Leaf { .. } | Kind::RootKey | Kind::PoolKey => false,
    }
}

/// Brings the secrets to the journal's stage, and issues what follows from that.
pub fn enact(
    wanted: &[Wanted],
    access: Access,
    now: OffsetDateTime,
    progress: &dyn Progress,
) -> Result<()> {
    let mut editor = open_reencrypted(access, progress)?;
    let Some(Rotation { stage, replaces }) = Journal::of(editor.secrets())?.under_way else {
        return Ok(());
    };
    for Wanted { name, kind } in wanted {
        let Some((old, entry)) = replaces.get(name).zip(editor.secrets().get(name)) else {
            continue;
        };
        let has_new = entry.versions().any(|version| version != old);
        match (kind, stage, has_new) {
            (Kind::Ca { common_name }, Stage::Trust, false) => {
                editor.add_generation(issue::ca(name, common_name, now)?)?;
            }
            (Kind::KeyPair, Stage::Trust, false) => {
                editor.add_generation(issue::key_pair(name)?)?
            }
            (Kind::Key, Stage::Trust, _) => {
                let next = encryption::name(encryption::in_use(editor.secrets())? + 1)?;
                if editor.secrets().get(&next).is_none() {
                    editor.put(issue::key(&next)?)?;
                }
                editor.mark_irreplaceable(&[next])?;
            }
            (Kind::Key, ..) | (_, Stage::Trust, _) => {}
            (Kind::Ca { .. } | Kind::KeyPair, _, true) => {
                editor.use_newest(name, stage == Stage::Promote)?;
            }
            (Kind::Ca { .. } | Kind::KeyPair, _, false) => bail!(
                "{} lacks the key that the stage trust made; restore it from version control",
                editor.secrets().path(name).display()
            ),
            // Nothing has to trust these beforehand, so they are simply issued again.
            (_, _, false) => editor.remove(name)?,
            (_, _, true) => {}
        }
    }
    drop(editor);
    super::issue(wanted, access, now, progress).map(drop)
}
