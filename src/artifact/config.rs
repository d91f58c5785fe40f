//! A pool's config as a tarball, whose format is the agent's: see [`kbuild_agent::config`].

use std::sync::Arc;

use anyhow::{Context, Result};
use kbuild_agent::config::{self as packed, Mode};

use crate::cluster::{Cluster, Config, File, NodePath, Origin, Pool};

/// Depends on nothing but what the pool's hosts are given, so pools that are alike share an ID.
pub fn tarball(_: &Cluster, pool: &Pool) -> Result<Vec<u8>> {
    let pack = || {
        let files = files(pool)?.into_iter().map(|(path, file)| {
            let access = packed::Access {
                mode: Mode::from_bits(file.mode.bits()),
                owner: file.owner.user.to_string().try_into()?,
                group: file.owner.group.to_string().try_into()?,
            };
            let kind = packed::Kind::File {
                content: file.content,
                secrets: Vec::new(),
                access,
            };
            Ok((path.to_string().try_into()?, kind.into()))
        });
        let entries = files.collect::<Result<_>>()?;
        packed::Layer {
            entries,
            ..Default::default()
        }
        .pack()
    };
    pack().with_context(|| format!("cannot make the config of pool {}", pool.name))
}

/// Every file that the pool's hosts get, with its units and sysctls as files too.
pub fn files(pool: &Pool) -> Result<Vec<(NodePath, File)>> {
    let Config {
        files,
        units,
        sysctls,
    } = &pool.config;
    let plain = |content: Arc<[u8]>, origin| File {
        content,
        mode: Default::default(),
        owner: Default::default(),
        origin,
    };
    let mut all: Vec<_> = files.clone().into_iter().collect();
    for (name, unit) in units {
        let file = plain(unit.content.clone(), unit.origin.clone());
        all.push((name.path(), file));
    }
    if !sysctls.is_empty() {
        let line = |(name, value)| format!("{name} = {value}\n");
        let text: String = sysctls.iter().map(line).collect();
        let origin = Origin {
            key: format!("pools.{}.sysctls", pool.name),
            ..Origin::default()
        };
        let file = plain(text.into_bytes().into(), origin);
        all.push((Config::SYSCTL_PATH.parse()?, file));
    }
    Ok(all)
}
