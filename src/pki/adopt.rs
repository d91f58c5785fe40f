//! Taking over the CAs and the service account key of a cluster that exists, from kubeadm's folder.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild_store::Progress;
use rcgen::{CertificateParams, Issuer, KeyPair, PublicKeyData};
use time::OffsetDateTime;
use x509_parser::pem::Pem;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{Kind, Wanted};
use crate::secrets::{Access, Editor, Name, NewSecret, Secret};

const MOST_BYTES: u64 = 1 << 20;
/// Each secret, its files without their endings, and whether every cluster has those.
const FILES: [(&str, &str, bool); 4] = [
    ("cert/ca", "ca", true),
    ("cert/etcd-ca", "etcd/ca", false),
    ("cert/front-proxy-ca", "front-proxy-ca", false),
    ("cert/sa", "sa", true),
];

/// What `dir` holds of `wanted`, checked.
pub fn read(dir: &Path, wanted: &[Wanted], now: OffsetDateTime) -> Result<Vec<NewSecret>> {
    let mut found = Vec::new();
    for (name, stem, is_required) in FILES {
        let Some(Wanted { name, kind }) = wanted.iter().find(|it| it.name.as_str() == name) else {
            continue;
        };
        let [key_path, path] = ["key", "crt"].map(|end| dir.join(format!("{stem}.{end}")));
        if !is_required && is_absent(&key_path) && is_absent(&path) {
            continue;
        }
        let unusable = |path: &Path| format!("cannot adopt {}", path.display());
        let (key, text) = private_key(&key_path).with_context(|| unusable(&key_path))?;
        let public = match kind {
            Kind::KeyPair => token_key(&key).with_context(|| unusable(&key_path))?,
            _ => authority(&path, key, now).with_context(|| unusable(&path))?,
        };
        found.push(NewSecret {
            name: name.clone(),
            public,
            value: Secret::new(text),
        });
    }
    Ok(found)
}

/// Keeps all of `found`, or none if one would take another key's place.
pub fn keep(found: Vec<NewSecret>, access: Access, progress: &dyn Progress) -> Result<()> {
    let mut editor = Editor::open(access, progress)?;
    for NewSecret { name, public, .. } in &found {
        let held = editor.secrets().get(name);
        ensure!(
            held.is_none_or(|held| held.current().public == *public),
            "{} already holds another key, which hosts may trust; if none was ever given it, move \
             {} aside and adopt again",
            editor.secrets().path(name).display(),
            access.dir.display()
        );
    }
    let names: Vec<Name> = found.iter().map(|one| one.name.clone()).collect();
    for new in found {
        if editor.secrets().get(&new.name).is_none() {
            editor.put(new)?;
        }
    }
    editor.mark_irreplaceable(&names)
}

/// A file in a folder that cannot be read, or a link to nothing, is not: a new CA must not take its place.
fn is_absent(path: &Path) -> bool {
    (path.symlink_metadata()).is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

/// The one block whose label ends so.
fn block(path: &Path, ending: &str) -> Result<Pem> {
    let mut bytes = Vec::new();
    let file = File::open(path).context("give kubeadm's pki folder, with its keys")?;
    file.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "it is larger than 1 MiB");
    ensure!(
        !bytes.contains(&0),
        "it is saved as UTF-16 or DER; save it as PEM, in UTF-8"
    );
    // What is copied out of YAML or a terminal has space around its lines.
    let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
    let lines = text.split(['\r', '\n']).map(str::trim);
    let text = String::from_iter(lines.filter(|it| !it.is_empty()).flat_map(|it| [it, "\n"]));
    ensure!(
        !text.contains("ENCRYPTED"),
        "it has a passphrase; take that off with `openssl pkey`"
    );
    let blocks = Pem::iter_from_buffer(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    let mut blocks = blocks.ok().context("its PEM is damaged")?;
    blocks.retain(|block| block.label.ends_with(ending));
    match (blocks.pop(), blocks.len()) {
        (Some(only), 0) => Ok(only),
        (None, _) => bail!("it holds no {ending} in PEM"),
        _ => bail!("it holds more than one {ending}; leave only the one that is in use"),
    }
}

fn text_of(block: &Pem) -> String {
    let (label, encoded) = (&block.label, BASE64_STANDARD.encode(&block.contents));
    let lines = encoded.as_bytes().chunks(64).map(String::from_utf8_lossy);
    let lines = Vec::from_iter(lines).join("\n");
    format!("-----BEGIN {label}-----\n{lines}\n-----END {label}-----\n")
}

fn private_key(path: &Path) -> Result<(KeyPair, String)> {
    let text = text_of(&block(path, "PRIVATE KEY")?);
    let key = KeyPair::from_pem(&text).ok();
    let key = key.context("it is no RSA key of 2048 to 8192 bits, and no ECDSA key")?;
    Ok((key, text))
}

fn token_key(key: &KeyPair) -> Result<String> {
    ensure!(
        key.is_compatible(&rcgen::PKCS_RSA_SHA256),
        "kbuild signs pods' tokens with RSA only, and this is another kind of key"
    );
    Ok(key.public_key_pem())
}

fn authority(path: &Path, key: KeyPair, now: OffsetDateTime) -> Result<String> {
    let block = block(path, "CERTIFICATE")?;
    let certificate = block.parse_x509().context("it is damaged")?;
    ensure!(certificate.is_ca(), "it is not a CA's certificate");
    ensure!(
        certificate.public_key().raw == key.subject_public_key_info(),
        "the key beside it is another certificate's"
    );
    let usage = certificate.key_usage().context("it is damaged")?;
    ensure!(
        usage.is_none_or(|usage| usage.value.key_cert_sign()),
        "its key usage does not allow signing certificates"
    );
    let end = certificate.validity().not_after.to_datetime();
    ensure!(now < end, "it expired on {}", end.date());

    // rcgen writes the issuer's name anew, and a verifier compares its bytes.
    let text = text_of(&block);
    let unfit = "kbuild cannot sign under its subject, which may have no field twice";
    let issuer = Issuer::from_ca_cert_pem(&text, key).context(unfit)?;
    let probe = CertificateParams::default().signed_by(&KeyPair::generate()?, &issuer)?;
    let (_, probe) = X509Certificate::from_der(probe.der())?;
    ensure!(
        probe.issuer().as_raw() == certificate.subject().as_raw(),
        unfit
    );
    Ok(text)
}
