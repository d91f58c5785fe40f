//! From a [`Bundle`] to the agent's tarball.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use anyhow::{Error, Result};
use kbuild_agent::config::{self as packed, Access, Effects, Kind, Omit, SecretRef, Splice};
use kbuild_store::Digest;

use super::{Bundle, Entry, Layer};
use crate::cluster::{Content, User};
use crate::secrets::{Name, Secrets};

/// Stands for the version of a secret that has none.
const UNSET: &str = "unset";

/// Takes `omit` out of the layer below.
pub fn layer(bundle: Bundle, omit: Omit, secrets: &Secrets) -> Result<Layer> {
    let (mut versions, mut unset) = (BTreeMap::new(), BTreeSet::new());
    let mut refer = |name: &Name| {
        let version = secrets.get(name).map(|entry| &entry.current().version);
        match version {
            Some(version) => _ = versions.insert(name.clone(), version.clone()),
            None => _ = unset.insert(name.clone()),
        }
        SecretRef {
            name: name.to_string(),
            version: version.map_or(UNSET, |version| version.as_str()).to_owned(),
        }
    };
    let packed = packed::Layer {
        entries: convert(&bundle.entries, |one| entry(one, &mut refer))?,
        units: convert(&bundle.units, |state| Ok(*state))?,
        users: convert(&bundle.users, user)?,
        checks: (bundle.checks.iter())
            .map(|(name, check)| (name.clone(), check.for_agent()))
            .collect(),
        omit,
    };
    let tarball = packed.pack()?;
    Ok(Layer {
        id: Digest::of(&tarball),
        tarball,
        is_empty: packed.is_empty(),
        omit: packed.omit,
        bundle,
        secrets: versions,
        unset: unset.into_iter().collect(),
    })
}

/// What `below` has and `own` lacks.
pub fn omitted(own: &Bundle, below: &Bundle) -> Result<Omit> {
    fn lacking<'a, V>(
        own: &BTreeMap<String, V>,
        below: &'a BTreeMap<String, V>,
    ) -> Vec<&'a String> {
        Vec::from_iter(below.keys().filter(|name| !own.contains_key(*name)))
    }
    Ok(Omit {
        entries: parse_all(lacking(&own.entries, &below.entries))?,
        units: parse_all(lacking(&own.units, &below.units))?,
        users: parse_all(lacking(&own.users, &below.users))?,
        checks: BTreeSet::from_iter(lacking(&own.checks, &below.checks).into_iter().cloned()),
    })
}

fn entry(entry: &Entry, refer: &mut impl FnMut(&Name) -> SecretRef) -> Result<packed::Entry> {
    let access = Access {
        mode: packed::Mode::from_bits(entry.mode.bits()),
        owner: entry.owner.user.parse()?,
        group: entry.owner.group.parse()?,
    };
    let kind = match &entry.content {
        Content::File(body) => Kind::File {
            content: body.bytes.clone(),
            secrets: Vec::from_iter(body.secrets.iter().map(|(at, name)| Splice {
                at: *at as u64,
                secret: refer(name),
            })),
            access,
        },
        Content::Directory => Kind::Directory(access),
        Content::Link(target) => Kind::Symlink {
            target: target.clone(),
        },
    };
    let effects = Effects {
        restart: parse_all(&entry.restart)?,
        reload: parse_all(&entry.reload)?,
        drain: entry.drain,
        one_way: entry.one_way,
    };
    Ok(packed::Entry { kind, effects })
}

fn user(user: &User) -> Result<packed::User> {
    Ok(packed::User {
        uid: user.uid,
        groups: parse_all(&user.groups)?,
        home: user.home.as_deref().map(str::parse).transpose()?,
        shell: user.shell.as_deref().map(str::parse).transpose()?,
        system: user.system,
    })
}

fn convert<K: FromStr<Err = Error> + Ord, V, W>(
    map: &BTreeMap<String, V>,
    mut convert: impl FnMut(&V) -> Result<W>,
) -> Result<BTreeMap<K, W>> {
    let pairs = map.iter();
    (pairs.map(|(name, value)| Ok((name.parse()?, convert(value)?)))).collect()
}

fn parse_all<T: FromStr<Err = Error> + Ord>(
    names: impl IntoIterator<Item = impl ToString>,
) -> Result<BTreeSet<T>> {
    names
        .into_iter()
        .map(|name| name.to_string().parse())
        .collect()
}
