//! Ed25519 keys and signatures, as they are written in specs and stored objects.
//!
//! A signature covers a purpose as well as a message, so one made for one use fits no other.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "kbuild-ed25519:";
const PEM_START: &str = "-----BEGIN PRIVATE KEY-----";
const PEM_END: &str = "-----END PRIVATE KEY-----";

pub struct SigningKey {
    pair: Ed25519KeyPair,
    public: PublicKey,
}

impl SigningKey {
    pub fn generate() -> Result<Self> {
        Self::of(Ed25519KeyPair::generate().ok().context("no randomness")?)
    }

    pub fn from_seed(seed: &[u8; 32]) -> Result<Self> {
        Self::of(Ed25519KeyPair::from_seed_unchecked(seed).map_err(|error| anyhow!("{error}"))?)
    }

    /// PKCS#8, as `openssl genpkey -algorithm ed25519` writes it. How lines break does not matter,
    /// since CI systems rewrite the secrets that they keep.
    pub fn from_pem(text: &str) -> Result<Self> {
        let pair = || {
            let body = text.split_once(PEM_START)?.1.split_once(PEM_END)?.0;
            let der = BASE64_STANDARD.decode(String::from_iter(body.split_whitespace()));
            Ed25519KeyPair::from_pkcs8_maybe_unchecked(&der.ok()?).ok()
        };
        Self::of(pair().context("it is not an Ed25519 private key in PEM")?)
    }

    pub fn to_pem(&self) -> Result<String> {
        let der = self.pair.to_pkcs8v1().ok().context("cannot encode a key")?;
        let body = BASE64_STANDARD.encode(der.as_ref());
        Ok(format!("{PEM_START}\n{body}\n{PEM_END}\n"))
    }

    pub fn public(&self) -> PublicKey {
        self.public
    }

    pub fn sign(&self, purpose: &str, message: &[u8]) -> Signature {
        Signature {
            signer: self.public,
            bytes: self.pair.sign(&framed(purpose, message)).as_ref().to_vec(),
        }
    }

    fn of(pair: Ed25519KeyPair) -> Result<Self> {
        let public = PublicKey(pair.public_key().as_ref().try_into()?);
        Ok(Self { pair, public })
    }
}

/// Written `kbuild-ed25519:BASE64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey([u8; 32]);

impl FromStr for PublicKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = (text.strip_prefix(PREFIX))
            .and_then(|rest| BASE64_STANDARD.decode(rest).ok()?.try_into().ok());
        bytes
            .map(Self)
            .with_context(|| format!("a public key is {PREFIX} and 44 characters of base64"))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", BASE64_STANDARD.encode(self.0))
    }
}

/// Written `PUBLIC-KEY:BASE64`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Signature {
    signer: PublicKey,
    bytes: Vec<u8>,
}

impl Signature {
    /// Who it claims to be from.
    pub fn signer(&self) -> PublicKey {
        self.signer
    }

    pub fn is_by(&self, trusted: &[PublicKey], purpose: &str, message: &[u8]) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, self.signer.0);
        trusted.contains(&self.signer) && key.verify(&framed(purpose, message), &self.bytes).is_ok()
    }
}

impl FromStr for Signature {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (signer, bytes) = text.rsplit_once(':').context("it is not a signature")?;
        Ok(Self {
            signer: signer.parse()?,
            bytes: BASE64_STANDARD.decode(bytes)?,
        })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.signer, BASE64_STANDARD.encode(&self.bytes))
    }
}

macro_rules! stored_as_text {
    ($($type:ty),*) => {$(
        impl TryFrom<String> for $type {
            type Error = anyhow::Error;

            fn try_from(text: String) -> Result<Self> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    )*};
}
stored_as_text!(PublicKey, Signature);

fn framed(purpose: &str, message: &[u8]) -> Vec<u8> {
    [b"kbuild ", purpose.as_bytes(), b"\0", message].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_its_key_purpose_and_message_alone() {
        let [key, other] = [1, 2].map(|byte| SigningKey::from_seed(&[byte; 32]).unwrap());
        let signature: Signature = key.sign("step", b"text").to_string().parse().unwrap();
        let trusted = [other.public(), key.public().to_string().parse().unwrap()];
        assert!(signature.is_by(&trusted, "step", b"text"));
        assert!(!signature.is_by(&trusted[..1], "step", b"text"));
        assert!(!signature.is_by(&trusted, "pointer", b"text"));
        assert!(!signature.is_by(&trusted, "step", b"test"));
    }

    #[test]
    fn a_key_reads_back_however_its_lines_break() {
        let key = SigningKey::generate().unwrap();
        for line_end in ["\n", "\r\n", " "] {
            let text = format!("\u{feff}{}", key.to_pem().unwrap().replace('\n', line_end));
            assert_eq!(SigningKey::from_pem(&text).unwrap().public(), key.public());
        }
        assert!(SigningKey::from_pem(&key.public().to_string()).is_err());
    }
}
