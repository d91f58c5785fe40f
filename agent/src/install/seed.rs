//! The files that a new machine starts with, and how they travel.
//!
//! The machine sends a fresh X25519 public key. The answer is another, and then the seed's JSON under
//! AES-256-GCM, with a key that is derived from their agreement and used this once.

use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use serde::{Deserialize, Serialize};

const KEY_BYTES: usize = 32;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seed {
    pub files: Vec<SeedFile>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeedFile {
    /// Relative to /var.
    pub path: String,
    pub mode: u32,
    pub text: String,
}

impl Seed {
    /// For the machine that sent `request` alone.
    pub fn seal(&self, request: &[u8]) -> Result<Vec<u8>> {
        let own = Opener::new()?;
        let cipher = own.cipher(request, [request, &own.public]);
        let cipher = cipher.context("the request is not an X25519 public key")?;
        let mut text = serde_json::to_vec(self)?;
        let sealed = cipher.seal_in_place_append_tag(nonce(), Aad::empty(), &mut text);
        sealed.ok().context("cannot seal the machine's secrets")?;
        Ok([own.public, text].concat())
    }

    pub(super) fn write(&self, var: &Path) -> Result<()> {
        for SeedFile { path, mode, text } in &self.files {
            let mut parts = Path::new(path).components();
            let stays_inside = parts.all(|it| matches!(it, Component::Normal(_)));
            ensure!(stays_inside, "the seed's {path:?} is not below /var");
            let path = var.join(path);
            path.parent().map(fs_err::create_dir_all).transpose()?;
            fs_err::write(&path, text)?;
            fs_err::set_permissions(&path, PermissionsExt::from_mode(*mode))?;
        }
        Ok(())
    }
}

/// A key for one exchange.
pub struct Opener {
    private: PrivateKey,
    public: Vec<u8>,
}

impl Opener {
    pub fn new() -> Result<Self> {
        let make = || {
            let private = PrivateKey::generate(&X25519).ok()?;
            let public = private.compute_public_key().ok()?.as_ref().to_vec();
            Some(Self { private, public })
        };
        make().context("cannot make a key")
    }

    pub fn request(&self) -> Vec<u8> {
        self.public.clone()
    }

    pub fn open(self, sealed: &[u8]) -> Result<Seed> {
        let open = || {
            let (other, text) = sealed.split_at_checked(KEY_BYTES)?;
            let (cipher, mut text) = (self.cipher(other, [&self.public, other])?, text.to_vec());
            let json = cipher.open_in_place(nonce(), Aad::empty(), &mut text);
            serde_json::from_slice(json.ok()?).ok()
        };
        open().context("the secrets are damaged, or were sealed to another machine")
    }

    /// `both` are the machine's public key, and then the server's.
    fn cipher(&self, other: &[u8], both: [&[u8]; 2]) -> Option<LessSafeKey> {
        let derive = |shared: &[u8]| {
            let material = [shared, both[0], both[1]].concat();
            Ok(blake3::derive_key("kbuild installer 1: seed", &material))
        };
        let other = (other.len() == KEY_BYTES).then_some(other)?;
        let other = UnparsedPublicKey::new(&X25519, other);
        let key = agree(&self.private, other, (), derive).ok()?;
        Some(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).ok()?))
    }
}

fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}
