//! The certificate and key that sign images for Secure Boot.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{KeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use kbuild_images::secure_boot::Signer;
use kbuild_store::download::Sha256;
use serde::{Serialize, Serializer};
use x509_parser::pem::Pem;
use x509_parser::public_key::PublicKey;

use crate::cluster::{Invalid, holds_private_key};

const MAKE_ONE: &str = "make one with \
    `openssl req -x509 -newkey rsa:2048 -nodes -days 3650 -subj /CN=NAME -keyout db.key -out db.crt`";

/// An X.509 certificate of an RSA key. It serialises as its SHA-256 fingerprint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    der: Arc<[u8]>,
    subject: String,
    issuer: Vec<u8>,
    serial: Vec<u8>,
    public_key: Vec<u8>,
}

impl Certificate {
    /// From PEM or DER.
    pub fn parse(file: &[u8]) -> Result<Self, Invalid> {
        if holds_private_key(&String::from_utf8_lossy(file)) {
            let remedy = "name the certificate alone, and keep the key out of the repository";
            return Err(Invalid::new("this file holds a private key", remedy));
        }
        let not_one = || Invalid::new("this is not a certificate in PEM (ASCII) or DER", MAKE_ONE);
        let der = match &blocks(file, "CERTIFICATE")[..] {
            [] => return Err(not_one()),
            [only] => only.to_vec(),
            _ => {
                let remedy = "keep only the one whose key signs";
                return Err(Invalid::new("this file holds several certificates", remedy));
            }
        };
        let Ok(([], parsed)) = x509_parser::parse_x509_certificate(&der) else {
            return Err(not_one());
        };
        let key = parsed.public_key();
        // The size is counted with or without the modulus's leading zero.
        let fits = |modulus: &[u8]| (256..=513).contains(&modulus.len());
        if !matches!(key.parsed(), Ok(PublicKey::RSA(rsa)) if fits(rsa.modulus)) {
            let cause = "firmware takes only RSA keys of 2048 to 4096 bits, and this is not one";
            return Err(Invalid::new(cause, MAKE_ONE));
        }
        Ok(Self {
            subject: parsed.subject().to_string(),
            issuer: parsed.issuer().as_raw().to_vec(),
            serial: parsed.raw_serial().to_vec(),
            public_key: key.subject_public_key.data.to_vec(),
            der: der[..].into(),
        })
    }

    pub fn der(&self) -> &Arc<[u8]> {
        &self.der
    }
}

impl Serialize for Certificate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Sha256::of(&self.der).serialize(serializer)
    }
}

/// A key, with the certificate that it was found to match.
pub struct Key<'a> {
    pair: &'a RsaKeyPair,
    certificate: Certificate,
}

/// From PKCS #8 or PKCS #1, in PEM or DER.
pub fn parse_key(file: &[u8]) -> Result<RsaKeyPair> {
    ensure!(
        !String::from_utf8_lossy(file).contains("ENCRYPTED"),
        "it has a passphrase; give a decrypted copy, such as `<(openssl pkey -in FILE)`"
    );
    let parse = |der: &[u8]| RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der));
    let blocks = blocks(file, "PRIVATE KEY");
    let pair = blocks.iter().find_map(|der| parse(der).ok());
    pair.context("it is not an RSA private key of 2048 bits or more, in PEM (ASCII) or DER")
}

impl<'a> Key<'a> {
    pub fn new(pair: &'a RsaKeyPair, certificate: &Certificate) -> Result<Self> {
        ensure!(
            pair.public_key().as_ref() == certificate.public_key,
            "it is not the key of the certificate {:?}",
            certificate.subject
        );
        let certificate = certificate.clone();
        Ok(Self { pair, certificate })
    }
}

impl Signer for Key<'_> {
    fn certificate(&self) -> &[u8] {
        &self.certificate.der
    }

    fn issuer_and_serial(&self) -> (&[u8], &[u8]) {
        (&self.certificate.issuer, &self.certificate.serial)
    }

    fn sign(&self, message: &[u8]) -> Result<Vec<u8>> {
        let mut signature = vec![0; self.pair.public_modulus_len()];
        (self.pair)
            .sign(
                &RSA_PKCS1_SHA256,
                &SystemRandom::new(),
                message,
                &mut signature,
            )
            .map_err(|_| anyhow!("the key cannot sign"))?;
        Ok(signature)
    }
}

/// The PEM blocks whose labels end with `label`, or the whole of a file that is not PEM.
fn blocks<'a>(file: &'a [u8], label: &str) -> Vec<Cow<'a, [u8]>> {
    let text = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let all = Vec::from_iter(Pem::iter_from_buffer(text).map_while(Result::ok));
    if all.is_empty() {
        return vec![file.into()];
    }
    let wanted = all.into_iter().filter(|pem| pem.label.ends_with(label));
    wanted.map(|pem| pem.contents.into()).collect()
}
