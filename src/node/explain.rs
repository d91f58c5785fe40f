//! Which layer set each value of a config, and what it overrode.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use crate::cluster::{Cluster, Host, Pool};
use crate::kubernetes;

#[derive(Debug, Serialize)]
pub struct Explained {
    pub setting: String,
    #[serde(flatten)]
    pub last: Claim,
    /// Latest first.
    pub overrides: Vec<Claim>,
}

/// One layer's word on a setting. What the role brings has no key, file or line.
#[derive(Clone, Debug, Serialize)]
pub struct Claim {
    /// Absent where the layer removes the setting.
    pub value: Option<String>,
    pub layer: String,
    pub key: Option<String>,
    pub file: Option<String>,
    pub line: Option<usize>,
}

/// Sorted by setting.
pub fn explain(cluster: &Cluster, pool: &Pool, host: Option<&Host>) -> Result<Vec<Explained>> {
    let config = host.and_then(|host| host.config.as_deref());
    let shared = kubernetes::shared(cluster, pool, config.unwrap_or(&pool.config))?;
    let built_in = Claim {
        value: Some("built in".to_owned()),
        layer: "kubernetes".to_owned(),
        key: None,
        file: None,
        line: None,
    };
    let files = shared
        .entries
        .keys()
        .map(|path| format!("files.\"{path}\""));
    let units = shared.units.keys().map(|name| format!("units.\"{name}\""));
    let checks = shared.checks.keys().map(|name| format!("checks.{name}"));
    let built_ins = Vec::from_iter(files.chain(units).chain(checks));

    let mut claims = BTreeMap::<&str, Vec<Claim>>::new();
    for said in pool
        .layers
        .iter()
        .chain(host.and_then(|host| host.layer.as_ref()))
    {
        for one in &said.assignments {
            let claim = Claim {
                value: one.value.clone(),
                layer: said.layer.clone(),
                key: Some(one.origin.key.clone()),
                file: Some(one.origin.file.to_string()),
                line: Some(one.origin.line),
            };
            if let Some(prefix) = one.takes_along.as_deref() {
                let later = claims.range_mut(prefix..);
                let taken = later.take_while(|(setting, _)| setting.starts_with(prefix));
                taken.for_each(|(_, earlier)| earlier.push(claim.clone()));
            }
            claims.entry(&one.setting).or_default().push(claim);
        }
    }
    for setting in &built_ins {
        let earlier = claims.entry(setting).or_default();
        // Removing a replacement brings back what it replaced.
        let is_removed = earlier.last().is_some_and(|last| last.value.is_none());
        earlier.insert(if is_removed { earlier.len() } else { 0 }, built_in.clone());
    }
    let explained = claims.into_iter().filter_map(|(setting, mut overrides)| {
        let last = overrides.pop()?;
        overrides.reverse();
        let setting = setting.to_owned();
        Some(Explained {
            setting,
            last,
            overrides,
        })
    });
    Ok(explained.collect())
}
