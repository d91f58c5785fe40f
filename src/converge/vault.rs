//! Secret values for a rollout. The key is used only once some host lacks a value.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use kbuild_agent::config::SecretRef;
use kbuild_store::{Progress, map_in_order};

use crate::node::Layer;
use crate::secrets::{Access, Editor, Name, Secret, Version};

pub struct Vault<'a> {
    access: Access<'a>,
    progress: &'a dyn Progress,
    wanted: BTreeMap<&'a Name, &'a Version>,
    /// Opened all at once, so that the folder is not locked for the length of a rollout.
    values: OnceLock<Result<BTreeMap<&'a Name, Secret>>>,
}

impl<'a> Vault<'a> {
    pub fn new(
        access: Access<'a>,
        layers: impl Iterator<Item = &'a Layer>,
        progress: &'a dyn Progress,
    ) -> Self {
        let wanted = layers.flat_map(|layer| &layer.secrets).collect();
        Self {
            access,
            progress,
            wanted,
            values: OnceLock::new(),
        }
    }

    /// A host gets only what its own `layers` refer to, whatever it asks for.
    pub fn value(&self, asked: &SecretRef, layers: &[&Layer]) -> Result<&Secret> {
        let name = own_name(asked, layers)?;
        let values = self.values.get_or_init(|| self.open()).as_ref();
        let values = values.map_err(|error| anyhow!("{error:#}"))?;
        values
            .get(name)
            .with_context(|| format!("{name} was not opened"))
    }

    fn open(&self) -> Result<BTreeMap<&'a Name, Secret>> {
        let editor = Editor::open(self.access, self.progress)?;
        let values = map_in_order(&Vec::from_iter(self.wanted.clone()), |&(name, version)| {
            let is_same = editor.secrets().require(name)?.current().version == *version;
            ensure!(is_same, "{name} changed during this run; run it again");
            Ok((name, editor.reveal(name)?))
        })?;
        Ok(values.into_iter().collect())
    }
}

fn own_name<'a>(asked: &SecretRef, layers: &[&'a Layer]) -> Result<&'a Name> {
    let mut own = layers.iter().flat_map(|layer| &layer.secrets);
    let found = own
        .find(|(name, version)| name.as_str() == asked.name && version.as_str() == asked.version);
    let refusal = || format!("the agent asked for {asked}, which is not in its config");
    Ok(found.with_context(refusal)?.0)
}
