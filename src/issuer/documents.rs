//! OpenID Connect's two discovery documents, with the very bytes that kOps writes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use sha2::{Digest, Sha256};
use x509_parser::pem::Pem;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use x509_parser::public_key::PublicKey;

use crate::cluster::Cluster;
use crate::secrets::{Name, Secrets};

const ALGORITHM: &str = "RS256";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Document {
    Keys,
    Configuration,
}

/// The secret that signs tokens.
pub fn key_name() -> Name {
    Name::of_parts(&["cert", "sa"])
}

impl Document {
    /// In the order in which they are written, so that none points at what is not there.
    pub const ALL: [Self; 2] = [Self::Keys, Self::Configuration];

    /// As an artifact.
    pub fn name(self) -> &'static str {
        match self {
            Self::Keys => "issuer/jwks",
            Self::Configuration => "issuer/openid-configuration",
        }
    }

    /// Below the store's URL, and below the issuer's.
    pub fn path(self) -> &'static str {
        match self {
            Self::Keys => "openid/v1/jwks",
            Self::Configuration => ".well-known/openid-configuration",
        }
    }

    pub fn url(self, issuer: &str) -> String {
        format!("{}/{}", issuer.trim_end_matches('/'), self.path())
    }

    /// `None` while the key that it lists is not issued.
    pub fn bytes(self, cluster: &Cluster, secrets: &Secrets) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Configuration => {
                let issuer = super::public(cluster).context("the spec names no issuer")?;
                configuration(issuer).map(Some)
            }
            Self::Keys => {
                let name = key_name();
                let listed = secrets.get(&name).map(|entry| key_set(&entry.bundle()));
                (listed.transpose())
                    .with_context(|| format!("cannot use {}", secrets.path(&name).display()))
            }
        }
    }
}

fn configuration(issuer: &str) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Configuration<'a> {
        issuer: &'a str,
        jwks_uri: String,
        authorization_endpoint: &'a str,
        response_types_supported: [&'a str; 1],
        subject_types_supported: [&'a str; 1],
        id_token_signing_alg_values_supported: [&'a str; 1],
        claims_supported: [&'a str; 2],
    }
    unindented(&Configuration {
        issuer,
        jwks_uri: Document::Keys.url(issuer),
        authorization_endpoint: "urn:kubernetes:programmatic_authorization",
        response_types_supported: ["id_token"],
        subject_types_supported: ["public"],
        id_token_signing_alg_values_supported: [ALGORITHM],
        claims_supported: ["sub", "iss"],
    })
}

#[derive(Serialize)]
struct Key {
    r#use: &'static str,
    kty: &'static str,
    kid: String,
    alg: &'static str,
    n: String,
    e: String,
}

/// From public keys or certificates in PEM, as the API server takes both.
fn key_set(bundle: &str) -> Result<Vec<u8>> {
    let damaged = "a `public` in it is no RSA public key or certificate; \
                   restore it from version control or a backup";
    let mut keys = BTreeMap::new();
    for block in Pem::iter_from_buffer(bundle.as_bytes()) {
        let key = block.ok().as_ref().and_then(Key::of).context(damaged)?;
        keys.insert(key.kid.clone(), key);
    }
    if keys.is_empty() {
        bail!(damaged);
    }
    let keys = Vec::from_iter(keys.into_values());
    unindented(&BTreeMap::from([("keys", keys)]))
}

impl Key {
    fn of(block: &Pem) -> Option<Self> {
        let info = match block.label.as_str() {
            "CERTIFICATE" => block.parse_x509().ok()?.tbs_certificate.subject_pki,
            _ => SubjectPublicKeyInfo::from_der(&block.contents).ok()?.1,
        };
        let PublicKey::RSA(rsa) = info.parsed().ok()? else {
            return None;
        };
        // DER puts a zero before a number whose first bit is set.
        let number =
            |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes.strip_prefix(&[0]).unwrap_or(bytes));
        Some(Self {
            r#use: "sig",
            kty: "RSA",
            // As the API server names it in a token's header.
            kid: BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(info.raw)),
            alg: ALGORITHM,
            n: number(rsa.modulus),
            e: number(rsa.exponent),
        })
    }
}

fn unindented(value: &impl Serialize) -> Result<Vec<u8>> {
    let (mut bytes, formatter) = (Vec::new(), PrettyFormatter::with_indent(b""));
    value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))?;
    bytes.push(b'\n');
    Ok(bytes)
}
