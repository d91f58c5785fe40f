//! How what is issued differs from what is wanted. Needs no key.

use std::fmt;

use anyhow::{Context, Result};
use kbuild_store::map_in_order;
use time::{Date, Duration, OffsetDateTime};
use x509_parser::pem::parse_x509_pem;
use x509_parser::prelude::X509Certificate;

use super::rotation::{Journal, can_rotate};
use super::{Claims, Kind, Wanted};
use crate::cluster::{Address, Recipient};
use crate::pull::keys;
use crate::secrets::{Name, REENCRYPT, Secrets};

const LEAF_NOTICE: Duration = Duration::days(90);
/// Leaves cannot outlast their CA, and rotating it takes planning.
const CA_NOTICE: Duration = Duration::days(365);

#[derive(Debug)]
pub struct Difference<'a> {
    pub wanted: &'a Wanted,
    pub reason: Reason,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reason {
    Missing,
    NamesChanged {
        added: Vec<Address>,
        removed: Vec<Address>,
    },
    SubjectChanged,
    OtherCa,
    Expiring(Date),
    Expired(Date),
    /// It is to be issued anew, for this reason.
    Renewal(Box<Reason>),
    Asked,
}

impl Reason {
    /// Time alone never changes an artifact: only [`due`] makes a renewal of an expiry.
    pub fn calls_for_issuing(&self) -> bool {
        !matches!(self, Self::Expiring(_) | Self::Expired(_))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("not issued yet"),
            Self::NamesChanged { added, removed } => {
                let added = added.iter().map(|name| format!("{name} added"));
                let removed = removed.iter().map(|name| format!("{name} removed"));
                let changes = Vec::from_iter(added.chain(removed));
                write!(f, "names changed: {}", changes.join(", "))
            }
            Self::SubjectChanged => f.write_str("its subject or usage changed"),
            Self::OtherCa => f.write_str("signed by another CA"),
            Self::Expiring(date) => write!(f, "expires on {date}"),
            Self::Expired(date) => write!(f, "expired on {date}"),
            Self::Renewal(why) => write!(f, "renewal, as it {why}"),
            Self::Asked => f.write_str("renewal, as asked"),
        }
    }
}

/// Those of `wanted` that are not issued as wanted, in their order.
pub fn compare<'a>(
    wanted: &'a [Wanted],
    secrets: &Secrets,
    now: OffsetDateTime,
) -> Result<Vec<Difference<'a>>> {
    let reasons = map_in_order(wanted, |wanted| reason(wanted, secrets, now))?;
    let pairs = wanted.iter().zip(reasons);
    let differences = pairs.filter_map(|(wanted, reason)| {
        let reason = reason?;
        Some(Difference { wanted, reason })
    });
    Ok(differences.collect())
}

/// Like [`compare`], for a rollout: a certificate near its end is renewed, if its CA lasts longer.
pub fn due<'a>(
    wanted: &'a [Wanted],
    secrets: &Secrets,
    now: OffsetDateTime,
) -> Result<Vec<Difference<'a>>> {
    let judge = |Difference { wanted, reason }: Difference<'a>| {
        let reason = match &wanted.kind {
            Kind::Leaf { ca, .. }
                if !reason.calls_for_issuing()
                    && end_of(secrets, ca)? > end_of(secrets, &wanted.name)?.max(now) =>
            {
                Reason::Renewal(reason.into())
            }
            _ => reason,
        };
        Ok(Difference { wanted, reason })
    };
    let differences = compare(wanted, secrets, now)?;
    differences.into_iter().map(judge).collect()
}

/// What the secrets need that no rollout does for them.
pub fn warnings(
    wanted: &[Wanted],
    secrets: &Secrets,
    recipients: &[Recipient],
    now: OffsetDateTime,
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    let is_ca = |one: &&Wanted| matches!(one.kind, Kind::Ca { .. }) && can_rotate(one);
    for ca in wanted.iter().filter(is_ca) {
        let ending = reason(ca, secrets, now)?.filter(|it| !it.calls_for_issuing());
        warnings.extend(
            ending.map(|reason| format!("{} {reason}; `kbuild certs rotate` replaces it", ca.name)),
        );
    }
    if let Some(rotation) = Journal::of(secrets)?.under_way {
        warnings.push(format!(
            "a rotation is under way, at {}; `kbuild certs rotate` finishes it",
            rotation.stage
        ));
    }
    if !secrets.is_sealed_to(recipients)? {
        warnings.push(REENCRYPT.into());
    }
    Ok(warnings)
}

/// When the current certificate of `name` expires.
pub fn end_of(secrets: &Secrets, name: &Name) -> Result<OffsetDateTime> {
    inspect(secrets, name, |it| {
        Ok(it.validity().not_after.to_datetime())
    })
}

fn reason(wanted: &Wanted, secrets: &Secrets, now: OffsetDateTime) -> Result<Option<Reason>> {
    if secrets.get(&wanted.name).is_none() {
        return Ok(Some(Reason::Missing));
    }
    match &wanted.kind {
        Kind::KeyPair | Kind::Key | Kind::RootKey | Kind::PoolKey | Kind::JoinToken => Ok(None),
        Kind::DeployKey => {
            let issued = keys::root(secrets)?.zip(keys::voucher(secrets)?);
            let is_ours = issued.is_some_and(|(root, voucher)| {
                voucher.is_by(root) && secrets.cluster() == Some(&voucher.cluster)
            });
            Ok((!is_ours).then_some(Reason::OtherCa))
        }
        Kind::Ca { .. } => inspect(secrets, &wanted.name, |ca| Ok(expiry(ca, now, CA_NOTICE))),
        Kind::Leaf { ca, .. } if secrets.get(ca).is_none() => Ok(Some(Reason::OtherCa)),
        Kind::Leaf { ca, claims } => inspect(secrets, &wanted.name, |leaf| {
            let is_ours = inspect(secrets, ca, |ca| {
                Ok(leaf.verify_signature(Some(ca.public_key())).is_ok())
            })?;
            let issued = Claims::of(leaf).with_context(|| damaged(secrets, &wanted.name))?;
            Ok(if !is_ours {
                Some(Reason::OtherCa)
            } else if issued.names != claims.names {
                Some(Reason::NamesChanged {
                    added: claims.names.difference(&issued.names).cloned().collect(),
                    removed: issued.names.difference(&claims.names).cloned().collect(),
                })
            } else if issued != *claims {
                Some(Reason::SubjectChanged)
            } else {
                expiry(leaf, now, LEAF_NOTICE)
            })
        }),
    }
}

fn expiry(certificate: &X509Certificate, now: OffsetDateTime, notice: Duration) -> Option<Reason> {
    let end = certificate.validity().not_after.to_datetime();
    if end < now {
        Some(Reason::Expired(end.date()))
    } else {
        (end - now < notice).then_some(Reason::Expiring(end.date()))
    }
}

/// Gives `look` the current certificate of `name`.
pub(super) fn inspect<T>(
    secrets: &Secrets,
    name: &Name,
    look: impl FnOnce(&X509Certificate) -> Result<T>,
) -> Result<T> {
    let public = &secrets.require(name)?.current().public;
    let pem = parse_x509_pem(public.as_bytes()).ok().map(|(_, pem)| pem);
    let certificate = pem.as_ref().and_then(|pem| pem.parse_x509().ok());
    look(&certificate.with_context(|| damaged(secrets, name))?)
}

fn damaged(secrets: &Secrets, name: &Name) -> String {
    format!(
        "the certificate in {} is damaged; restore the file from version control or a backup",
        secrets.path(name).display()
    )
}
