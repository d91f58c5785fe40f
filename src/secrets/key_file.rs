//! The user's key file, which is read on first use, and opening values with it.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use super::format::RESTORE;
use super::keys::Identity;
use super::{Access, Generation, INDEX, Name, Secret, Secrets};

pub struct KeyFile<'a> {
    access: Access<'a>,
    identity: OnceLock<Identity>,
}

impl<'a> KeyFile<'a> {
    pub fn new(access: Access<'a>) -> Self {
        let identity = OnceLock::new();
        Self { access, identity }
    }

    /// The public halves of its keys: none if there is no such file.
    pub fn public(&self) -> Result<&[String]> {
        Ok(self.identity()?.map_or(&[][..], Identity::public))
    }

    /// Opens one secret for each set of recipients in the folder, and says whether there was any.
    pub fn try_on(&self, secrets: &Secrets) -> Result<bool> {
        let mut seen = BTreeSet::new();
        for (name, entry) in &secrets.entries {
            if seen.insert(&entry.sealed_to) {
                self.unseal(secrets, name, entry.current())?;
            }
        }
        Ok(!seen.is_empty())
    }

    /// Whether the next secret would be encrypted to it.
    pub fn is_recipient(&self, secrets: &Secrets) -> Result<bool> {
        let (own, recipients) = (self.public()?, secrets.recipients(self.access.recipients)?);
        Ok(recipients.is_none_or(|all| own.iter().any(|key| all.texts().contains(key))))
    }

    pub(super) fn unseal(
        &self,
        secrets: &Secrets,
        name: &Name,
        generation: &Generation,
    ) -> Result<Secret> {
        let path = secrets.path(name);
        let refusal = |cause: String| {
            format!(
                "cannot open {}: {cause}; set KBUILD_KEY_FILE to the key of a recipient in {}, \
                 or have one of them run this command",
                path.display(),
                self.access.dir.join(INDEX).display()
            )
        };
        let key_file = self.access.key_file;
        let key_file = key_file.with_context(|| refusal("there is no key file".into()))?;
        let shown = key_file.display();
        let identity = self
            .identity()?
            .with_context(|| refusal(format!("there is no key file at {shown}")))?;
        identity
            .open(&generation.sealed)
            .with_context(|| format!("{} is damaged; {RESTORE}", path.display()))?
            .with_context(|| refusal(format!("it is not encrypted to the key in {shown}")))
    }

    fn identity(&self) -> Result<Option<&Identity>> {
        if self.identity.get().is_none()
            && let Some(path) = self.access.key_file
            && let Some(identity) = Identity::read(path)?
        {
            self.identity.get_or_init(|| identity);
        }
        Ok(self.identity.get())
    }
}
