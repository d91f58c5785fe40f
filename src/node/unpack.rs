//! From the agent's tarball back to a [`Layer`], to compare with.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbuild_agent::config::{self as packed, Config, Kind};

use super::{Bundle, Layer};
use crate::cluster::{Body, Content, Mode, Owner, User};
use crate::secrets::Version;

impl Layer {
    /// It lacks checks, origins and inputs.
    pub fn unpack(tarball: Vec<u8>) -> Result<Self> {
        let config = Config::parse(tarball)?;
        let (layer, mut bundle) = (config.layer(), Bundle::default());
        for (path, entry) in &layer.entries {
            add(&mut bundle, path.as_str(), entry)?;
        }
        for (name, state) in &layer.units {
            bundle.units.insert(name.to_string(), *state);
        }
        for (name, one) in &layer.users {
            bundle.users.insert(name.to_string(), user(one)?);
        }
        let mut secrets = BTreeMap::new();
        for secret in layer.secrets() {
            secrets.insert(secret.name.parse()?, Version::named(&secret.version));
        }
        Ok(Self {
            id: config.id(),
            tarball: config.tarball().into(),
            bundle,
            secrets,
            unset: Vec::new(),
            omit: layer.omit.clone(),
            is_empty: layer.is_empty(),
        })
    }
}

fn add(bundle: &mut Bundle, path: &str, packed: &packed::Entry) -> Result<()> {
    let (content, access) = match &packed.kind {
        Kind::File {
            content,
            secrets,
            access,
        } => {
            let mut body = Body::new(content.clone());
            for splice in secrets {
                (body.secrets).push((splice.at.try_into()?, splice.secret.name.parse()?));
            }
            (Content::File(body), Some(access))
        }
        Kind::Directory(access) => (Content::Directory, Some(access)),
        Kind::Symlink { target } => (Content::Link(target.clone()), None),
    };
    let entry = bundle.add(path, content);
    if let Some(access) = access {
        entry.mode = Mode::from_bits(access.mode.bits());
        entry.owner = Owner {
            user: access.owner.as_str().parse()?,
            group: access.group.as_str().parse()?,
        };
    }
    let effects = &packed.effects;
    entry.restart = effects.restart.iter().map(ToString::to_string).collect();
    entry.reload = effects.reload.iter().map(ToString::to_string).collect();
    (entry.drain, entry.one_way) = (effects.drain, effects.one_way);
    Ok(())
}

fn user(user: &packed::User) -> Result<User> {
    let path = |path: &Option<packed::NodePath>| path.as_ref().map(|path| path.as_str().parse());
    let groups = user.groups.iter().map(|group| group.as_str().parse());
    Ok(User {
        uid: user.uid,
        groups: groups.collect::<Result<BTreeSet<_>, _>>()?,
        home: path(&user.home).transpose()?,
        shell: path(&user.shell).transpose()?,
        system: user.system,
    })
}
