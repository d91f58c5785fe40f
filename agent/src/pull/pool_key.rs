//! The secret that a pool's nodes share.
//!
//! A sealed value is a version byte, a nonce of 12 bytes, and the value under AES-256-GCM-SIV, bound
//! to the secret's name and version.

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kbuild_cache::keys::SigningKey;

use crate::config::SecretRef;

const PREFIX: &str = "kbuild-pool-key:";
const SEALED_VERSION: u8 = 1;

#[derive(Clone)]
pub struct PoolKey([u8; 32]);

impl PoolKey {
    pub fn generate() -> Result<Self> {
        let mut bytes = [0; 32];
        (aws_lc_rs::rand::fill(&mut bytes).ok()).context("no randomness")?;
        Ok(Self(bytes))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let bytes = (text.trim().strip_prefix(PREFIX))
            .and_then(|rest| BASE64_STANDARD.decode(rest).ok()?.try_into().ok());
        (bytes.map(Self)).with_context(|| format!("a pool key is {PREFIX} and 32 bytes in base64"))
    }

    /// One line, as a node's file holds it.
    pub fn to_text(&self) -> String {
        format!("{PREFIX}{}\n", BASE64_STANDARD.encode(self.0))
    }

    /// Signs what nodes report. Its public half is all that a reader needs.
    pub fn status_key(&self) -> Result<SigningKey> {
        SigningKey::from_seed(&blake3::derive_key("kbuild pool key 1: status", &self.0))
    }

    /// The same arguments give the same bytes, so an unchanged secret is not uploaded again.
    pub fn seal(&self, secret: &SecretRef, value: &[u8]) -> Result<Vec<u8>> {
        let bound_to = serde_json::to_vec(secret)?;
        let key = blake3::derive_key("kbuild pool key 1: nonce", &self.0);
        let mut hasher = blake3::Hasher::new_keyed(&key);
        let mut nonce = [0; NONCE_LEN];
        (hasher.update(&bound_to).update(value).finalize_xof()).fill(&mut nonce);
        let mut text = value.to_vec();
        let unique = Nonce::assume_unique_for_key(nonce);
        (self.cipher()?)
            .seal_in_place_append_tag(unique, Aad::from(bound_to), &mut text)
            .map_err(|_| anyhow!("cannot seal the secret {}", secret.name))?;
        Ok([&[SEALED_VERSION][..], &nonce, &text].concat())
    }

    pub fn open(&self, secret: &SecretRef, sealed: &[u8]) -> Result<Vec<u8>> {
        let (cipher, bound_to) = (self.cipher()?, serde_json::to_vec(secret)?);
        let open = || {
            let (nonce, text) = sealed
                .strip_prefix(&[SEALED_VERSION])?
                .split_first_chunk()?;
            let (nonce, mut text) = (Nonce::assume_unique_for_key(*nonce), text.to_vec());
            let value = cipher.open_in_place(nonce, Aad::from(bound_to), &mut text);
            Some(value.ok()?.to_vec())
        };
        open().with_context(|| format!("the secret {} is not sealed to this pool key", secret.name))
    }

    fn cipher(&self) -> Result<LessSafeKey> {
        let key = blake3::derive_key("kbuild pool key 1: seal", &self.0);
        let key = UnboundKey::new(&AES_256_GCM_SIV, &key).ok();
        Ok(LessSafeKey::new(key.context("cannot set up the cipher")?))
    }
}
