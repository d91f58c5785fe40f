//! The private keys that a user holds.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};

use super::finding::writable;
use super::{Examination, Finding};
use crate::cli::context::SIGNING_KEY_VARIABLE;
use crate::cli::images::{SECURE_BOOT_KEY_VARIABLE, Signing};
use crate::secrets::{KeyFile, Secrets};

impl Examination<'_> {
    pub(super) fn keys(&self) -> Vec<Finding> {
        let mut findings = vec![self.age_key()];
        findings.extend(self.signing_key());
        findings.extend(self.secure_boot_key());
        let named = [SIGNING_KEY_VARIABLE, SECURE_BOOT_KEY_VARIABLE].map(std::env::var_os);
        let files = named.into_iter().flatten().map(PathBuf::from);
        let files = files.chain(self.project.places.key_file.clone());
        findings.extend(files.filter_map(|file| exposure(&file)));
        findings
    }

    fn age_key(&self) -> Finding {
        let access = self.project.access();
        let secrets = match self.has_spec {
            true => Secrets::read(access.dir, access.cluster),
            false => Ok(Secrets::empty(access.dir)),
        };
        let needed_for = "reapply, kubeconfig, secret, and issuing certificates";
        let secrets = match secrets {
            Ok(secrets) => secrets,
            Err(error) => return Finding::new("secrets", needed_for, Err(error)).needed(true),
        };
        let key = KeyFile::new(access);
        let found = key.try_on(&secrets).and_then(|has_opened| {
            let file = access.key_file;
            let path = file.context("this user has no home directory; set KBUILD_KEY_FILE")?;
            let file = path.display();
            if has_opened {
                return Ok(format!("{file} opens this cluster's secrets"));
            }
            ensure!(
                key.is_recipient(&secrets)?,
                "the secrets will not be encrypted to a key in {file}; set KBUILD_KEY_FILE to a \
                 recipient's, or add your public key to secrets.recipients"
            );
            if let Some(public) = key.public()?.first() {
                return Ok(format!("{file}, whose public key is {public}"));
            }
            writable(&std::path::absolute(path)?, "or set KBUILD_KEY_FILE")?;
            Ok(format!("{file} will be made when a cluster first needs it"))
        });
        Finding::new("age key", needed_for, found).needed(!secrets.is_empty())
    }

    fn signing_key(&self) -> Option<Finding> {
        let (name, cache) = ("signing key", &self.project.cluster.cache);
        let own = match self.context.trust() {
            Ok(trust) => trust.own().map(String::from),
            Err(error) => return Some(Finding::new(name, "every build", Err(error)).needed(true)),
        };
        let is_trusted = |own: &str| cache.trusted_keys.iter().any(|key| key.as_str() == own);
        let found = match own {
            None if cache.url.is_none() => return None,
            None => Err(anyhow!(
                "there is none; name a key from `kbuild cache keygen` in {SIGNING_KEY_VARIABLE}"
            )),
            Some(own) if self.has_spec && !is_trusted(&own) => Err(anyhow!(
                "others will not take what it signs; add \"{own}\" to cache.trusted_keys"
            )),
            Some(own) => Ok(own),
        };
        Some(Finding::new(name, "cache push, with images", found))
    }

    fn secure_boot_key(&self) -> Option<Finding> {
        let images = self.project.cluster.images.values();
        let signed = Vec::from_iter(images.filter(|image| image.secure_boot.is_some()));
        let attempt = || -> Result<String> {
            let signing = Signing::new(self.context, &self.project, self.scratch()?);
            (signed.iter()).try_for_each(|image| signing.key(&image.name).map(drop))?;
            Ok("it fits each image's certificate".into())
        };
        let needed_for = "images --sign, installer, serve, and new images in place";
        (!signed.is_empty()).then(|| Finding::new("Secure Boot key", needed_for, attempt()))
    }
}

fn exposure(file: &Path) -> Option<Finding> {
    let mode = file.metadata().ok().filter(|it| it.is_file())?.mode() & 0o777;
    let file = file.display();
    let error = anyhow!("{file} has mode {mode:o}, which lets others in; run chmod 600 on it");
    (mode & 0o077 != 0).then(|| Finding::new("key's mode", "keeping it secret", Err(error)))
}
