//! age: who a value is sealed to, and the key file that opens it.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::fs::DirBuilder;
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use age::armor::{ArmoredReader, ArmoredWriter, Format};
use age::secrecy::{ExposeSecret, SecretString};
use age::{ssh, x25519};
use anyhow::{Context, Result, anyhow, bail, ensure};
use kbuild_store::{Digest, atomic};

use super::Secret;
use crate::document;

const MOST_BYTES: u64 = 1 << 20;

/// Public keys, age's or ssh's. Order, repeats and comments make no difference.
pub(super) struct Recipients {
    texts: BTreeSet<String>,
    keys: Vec<Box<dyn age::Recipient + Send + Sync>>,
}

impl Recipients {
    pub fn parse<'a, T: Borrow<str> + 'a>(listed: impl IntoIterator<Item = &'a T>) -> Result<Self> {
        let (mut texts, mut keys) = (BTreeSet::new(), Vec::new());
        for (text, number) in listed.into_iter().zip(1..) {
            let text = text.borrow().trim();
            let (text, key): (_, Box<dyn age::Recipient + Send + Sync>) =
                if let Ok(key) = text.parse::<x25519::Recipient>() {
                    (key.to_string(), Box::new(key))
                } else if let Ok(key) = text.parse::<ssh::Recipient>() {
                    (key.to_string(), Box::new(key))
                } else {
                    // Not echoed: it may be a private key.
                    bail!(
                        "recipient {number} is not a public key that age can encrypt to; give \
                         age1…, ssh-ed25519, or ssh-rsa of 2048 to 4096 bits"
                    );
                };
            if texts.insert(text) {
                keys.push(key);
            }
        }
        ensure!(!keys.is_empty(), "there are no recipients");
        Ok(Self { texts, keys })
    }

    pub fn texts(&self) -> &BTreeSet<String> {
        &self.texts
    }

    /// Stands for the whole list in each secret's file.
    pub fn fingerprint(&self) -> String {
        fingerprint_of(&self.texts)
    }

    /// An armored age file.
    pub fn seal(&self, secret: &Secret) -> Result<String> {
        let keys = self.keys.iter().map(|key| &**key as &dyn age::Recipient);
        let armor = ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?;
        let mut writer = age::Encryptor::with_recipients(keys)?.wrap_output(armor)?;
        writer.write_all(secret.expose())?;
        Ok(String::from_utf8(writer.finish()?.finish()?)?)
    }
}

pub(super) fn fingerprint_of(texts: &BTreeSet<String>) -> String {
    let lines: String = texts.iter().flat_map(|text| [text, "\n"]).collect();
    format!("{:.32}", Digest::of(lines.as_bytes()))
}

/// The private keys in a key file: age identities, or one ssh key.
#[derive(Default)]
pub(super) struct Identity {
    public: Vec<String>,
    keys: Vec<Box<dyn age::Identity + Send + Sync>>,
}

impl Identity {
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let text = match document::read(path, MOST_BYTES).and_then(document::text) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map(SecretString::from).map_err(anyhow::Error::from),
        };
        text.and_then(|text| Self::parse(text.expose_secret()))
            .map(Some)
            .with_context(|| format!("cannot use the key file {}", path.display()))
    }

    pub fn read_or_make(path: &Path) -> Result<Self> {
        if let Some(identity) = Self::read(path)? {
            return Ok(identity);
        }
        if let Some(dir) = path.parent() {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
            made.with_context(|| format!("cannot make {}", dir.display()))?;
        }
        let key = x25519::Identity::generate();
        let text = Secret::new(format!(
            "# public key: {}\n{}\n",
            key.to_public(),
            key.to_string().expose_secret()
        ));
        match atomic::create(path, text.expose(), 0o600) {
            // Another run was first, and its key is as good.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => created?,
        }
        Self::read(path)?.with_context(|| format!("{} is a link to nothing", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        if text.trim_start().starts_with("-----BEGIN") {
            return Self::parse_ssh(text.trim());
        }
        let mut identity = Self::default();
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let key: x25519::Identity = line.parse().map_err(|_| {
                anyhow!("line {number} is not an age private key (AGE-SECRET-KEY-1…)")
            })?;
            identity.public.push(key.to_public().to_string());
            identity.keys.push(Box::new(key));
        }
        ensure!(
            !identity.keys.is_empty(),
            "it holds no key; restore it, or name another with KBUILD_KEY_FILE"
        );
        Ok(identity)
    }

    fn parse_ssh(text: &str) -> Result<Self> {
        let text = Secret::new(format!("{text}\n"));
        let Ok(key @ ssh::Identity::Unencrypted(_)) =
            ssh::Identity::from_buffer(text.expose(), None)
        else {
            bail!("it must be an age identity, or an ed25519 or RSA ssh key, with no passphrase");
        };
        let public = ssh::Recipient::try_from(key.clone())
            .map_err(|_| anyhow!("age cannot encrypt to this ssh key"))?;
        Ok(Self {
            public: vec![public.to_string()],
            keys: vec![Box::new(key)],
        })
    }

    pub fn public(&self) -> &[String] {
        &self.public
    }

    /// The value in an armored age file, or nothing if that is sealed to others.
    pub fn open(&self, sealed: &str) -> Result<Option<Secret>> {
        let keys = self.keys.iter().map(|key| &**key as &dyn age::Identity);
        let file = age::Decryptor::new_buffered(ArmoredReader::new(sealed.as_bytes()))?;
        let mut reader = match file.decrypt(keys) {
            Err(age::DecryptError::NoMatchingKeys) => return Ok(None),
            opened => opened?,
        };
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes)?;
        Ok(Some(Secret::new(bytes)))
    }
}
