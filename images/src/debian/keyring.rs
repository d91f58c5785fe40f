//! Which OpenPGP signatures count.
//!
//! The `pgp` crate does the mathematics and leaves the policy to us. A file is accepted if one
//! signature on it uses a strong hash, has not expired, and is by a key that may sign and is
//! not short, expired or revoked. A subkey must also be bound to such a primary key, both ways.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use pgp::composed::{CleartextSignedMessage, Deserializable, SignedPublicKey, SignedPublicSubKey};
use pgp::crypto::hash::HashAlgorithm;
use pgp::packet::{PublicKey, Signature, SignatureType, SubpacketData};
use pgp::ser::Serialize;
use pgp::types::{KeyDetails, PublicParams, Tag};

use super::Timestamp;
use crate::deb::Deb;
use crate::tarball::Limits;

const ARMOUR: &str = "-----BEGIN PGP PUBLIC KEY BLOCK-----";
const MIN_KEY_BITS: u16 = 2048;
const MAX_KEYRING_BYTES: u64 = 4 << 20;
const PACKAGE: Limits = Limits {
    entries: 10_000,
    bytes: 64 << 20,
};

pub struct Keyring(Vec<SignedPublicKey>);

impl Keyring {
    /// Reads public keys: binary, or any number of armoured blocks.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        const REMEDY: &str = "it is not an OpenPGP public key; export one with `gpg --export`";
        let mut keys = Vec::new();
        if let Ok(text) = str::from_utf8(bytes) {
            for block in text.split(ARMOUR).skip(1) {
                let block = format!("{ARMOUR}{block}");
                let (parsed, _) = SignedPublicKey::from_string_many(&block).context(REMEDY)?;
                keys.extend(parsed.map_while(Result::ok));
            }
        } else {
            let parsed = SignedPublicKey::from_bytes_many(bytes).context(REMEDY)?;
            keys.extend(parsed.map_while(Result::ok));
        }
        ensure!(!keys.is_empty(), REMEDY);
        Ok(Self(keys))
    }

    /// The keys in a `debian-archive-keyring` package whose primary fingerprints are `pinned`.
    /// The package itself need not be trusted.
    pub fn from_package(deb: impl Read, pinned: &[String]) -> Result<Self> {
        let mut bytes = Vec::new();
        Deb::open(deb)?.walk_data(PACKAGE, |entry| {
            let path = Path::new(OsStr::from_bytes(&entry.path)).with_extension("");
            if bytes.is_empty()
                && entry.header.entry_type().is_file()
                && path.ends_with("usr/share/keyrings/debian-archive-keyring")
            {
                entry.data.take(MAX_KEYRING_BYTES).read_to_end(&mut bytes)?;
            }
            Ok(())
        })?;
        ensure!(!bytes.is_empty(), "it holds no keyring");
        let Self(mut keys) = Self::parse(&bytes)?;
        keys.retain(|key| pinned.contains(&fingerprint(key)));
        ensure!(
            !keys.is_empty(),
            "it holds none of Debian's archive keys, so this is not Debian's archive"
        );
        Ok(Self(keys))
    }

    /// The signed text of a clear-signed file, and nothing else of it.
    pub(super) fn verify(&self, file: &[u8], now: Timestamp) -> Result<String> {
        let message = read_message(file)?;
        let text = message.signed_text();
        let mut refusal = None;
        for signature in message.signatures() {
            for key in &self.0 {
                match judge(signature, key, text.as_bytes(), now) {
                    Some(Ok(())) => return Ok(text),
                    Some(Err(cause)) => refusal = Some(cause),
                    None => {}
                }
            }
        }
        Err(refusal.unwrap_or_else(|| {
            let signers = message.signatures().iter();
            let signers = signers.flat_map(|signature| signature.issuer_fingerprint());
            let signers: Vec<_> = signers.map(|signer| format!("{signer:X}")).collect();
            let trusted: Vec<_> = self.0.iter().map(fingerprint).collect();
            anyhow!(
                "it is not signed by a trusted key\n  signed by: {}\n  trusted:   {}",
                signers.join(", "),
                trusted.join(", ")
            )
        }))
    }
}

/// The text of a clear-signed file, whoever signed it.
pub(super) fn signed_text(file: &[u8]) -> Result<String> {
    Ok(read_message(file)?.signed_text())
}

fn read_message(file: &[u8]) -> Result<CleartextSignedMessage> {
    let parsed = CleartextSignedMessage::from_armor(file).ok();
    let parsed = parsed.context("it is not one clear-signed OpenPGP message and nothing else")?;
    Ok(parsed.0)
}

fn fingerprint(key: &impl KeyDetails) -> String {
    format!("{:X}", key.fingerprint())
}

/// `None` if the signature does not claim to be by this key.
fn judge(
    signature: &Signature,
    key: &SignedPublicKey,
    text: &[u8],
    now: Timestamp,
) -> Option<Result<()>> {
    let mut subkeys = key.public_subkeys.iter();
    let subkey = subkeys.find(|subkey| is_by(signature, &subkey.key));
    if subkey.is_none() && !is_by(signature, key) {
        return None;
    }
    let check = || {
        ensure!(
            is_strong(signature),
            "it uses a weak hash; sign with SHA-256 or better"
        );
        let checked = match subkey {
            Some(subkey) => signature.verify(&subkey.key, text),
            None => signature.verify(&key.primary_key, text),
        };
        ensure!(checked.is_ok(), "the file was changed after it was signed");
        check_signature_expiry(signature, now).context("the signature has expired")?;
        let own = check_primary(key, now)?;
        match subkey {
            Some(subkey) => check_subkey(&key.primary_key, subkey, now),
            None => check_may_sign(own),
        }
    };
    Some(check().with_context(|| format!("bad signature by key {}", fingerprint(key))))
}

fn is_by(signature: &Signature, key: &impl KeyDetails) -> bool {
    signature.issuer_fingerprint().contains(&&key.fingerprint())
        || signature.issuer_key_id().contains(&&key.legacy_key_id())
}

fn is_strong(signature: &Signature) -> bool {
    use HashAlgorithm::{Sha3_256, Sha3_512, Sha256, Sha384, Sha512};
    matches!(
        signature.hash_alg(),
        Some(Sha256 | Sha384 | Sha512 | Sha3_256 | Sha3_512)
    )
}

/// Gives the newest self-signature, which says what the key may do and for how long.
fn check_primary(key: &SignedPublicKey, now: Timestamp) -> Result<&Signature> {
    let (primary, details) = (&key.primary_key, &key.details);
    check_size(primary)?;
    let is_own = |signature: &&Signature| signature.verify_key(primary).is_ok();
    ensure!(
        !details.revocation_signatures.iter().any(|s| is_own(&s)),
        "the key is revoked; get its successor from the repository's owner"
    );
    let on_users = details.users.iter().flat_map(|user| {
        user.signatures.iter().filter(|signature| {
            signature.typ() != Some(SignatureType::CertRevocation)
                && (signature.verify_certification(primary, Tag::UserId, &user.id)).is_ok()
        })
    });
    // A direct signature may only name a revoker, and then says nothing of expiry.
    let direct = details.direct_signatures.iter();
    let direct = direct.filter(|s| s.key_expiration_time().is_some() || details.users.is_empty());
    let newest = on_users
        .chain(direct.filter(is_own))
        .max_by_key(|s| created(s));
    let newest = newest.context("the key has no valid self-signature")?;
    check_key_expiry(primary, newest, now)?;
    Ok(newest)
}

fn check_subkey(primary: &PublicKey, subkey: &SignedPublicSubKey, now: Timestamp) -> Result<()> {
    let (revocations, bindings): (Vec<_>, Vec<_>) = (subkey.signatures.iter())
        .filter(|signature| {
            signature
                .verify_subkey_binding(primary, &subkey.key)
                .is_ok()
        })
        .partition(|signature| signature.typ() == Some(SignatureType::SubkeyRevocation));
    ensure!(
        revocations.is_empty(),
        "the subkey is revoked; get the current key from the repository's owner"
    );
    let agrees = |back: &Signature| {
        back.verify_primary_key_binding(&subkey.key, primary)
            .is_ok()
    };
    let binding = (bindings.into_iter().max_by_key(|s| created(s)))
        .filter(|binding| binding.embedded_signature().is_some_and(agrees))
        .context("the subkey is not bound to its primary key")?;
    check_size(&subkey.key)?;
    check_may_sign(binding)?;
    check_key_expiry(&subkey.key, binding, now)
}

fn check_size(key: &impl KeyDetails) -> Result<()> {
    let params @ (PublicParams::RSA(_) | PublicParams::DSA(_)) = key.public_params() else {
        return Ok(());
    };
    // Both start with their modulus, and OpenPGP starts a number with its length in bits.
    let bytes = params.to_bytes()?;
    let bits = bytes
        .first_chunk()
        .map_or(0, |two| u16::from_be_bytes(*two));
    ensure!(
        bits >= MIN_KEY_BITS,
        "the key has only {bits} bits; the repository's owner must sign with one of \
         {MIN_KEY_BITS} or more"
    );
    Ok(())
}

fn check_may_sign(own: &Signature) -> Result<()> {
    let mut subpackets = own.config().into_iter().flat_map(|c| c.hashed_subpackets());
    let has_flags = subpackets.any(|packet| matches!(packet.data, SubpacketData::KeyFlags(_)));
    ensure!(
        !has_flags || own.key_flags().sign(),
        "the key is not meant for signing"
    );
    Ok(())
}

fn check_key_expiry(key: &impl KeyDetails, own: &Signature, now: Timestamp) -> Result<()> {
    let lifetime = own.key_expiration_time().and_then(|span| span.as_secs());
    check_lifetime(key.created_at().as_secs(), lifetime, now)
        .and_then(|()| check_signature_expiry(own, now))
        .context("the key has expired")
}

fn check_signature_expiry(signature: &Signature, now: Timestamp) -> Result<()> {
    let lifetime = signature.signature_expiration_time();
    check_lifetime(
        created(signature),
        lifetime.and_then(|span| span.as_secs()),
        now,
    )
}

/// A lifetime of zero has no end.
fn check_lifetime(start: u32, lifetime: Option<u32>, now: Timestamp) -> Result<()> {
    let Some(lifetime @ 1..) = lifetime else {
        return Ok(());
    };
    let end = Timestamp(i64::from(start) + i64::from(lifetime));
    ensure!(
        now < end,
        "it ended at {end}; get a current one, or check this machine's clock"
    );
    Ok(())
}

fn created(signature: &Signature) -> u32 {
    signature.created().map_or(0, |time| time.as_secs())
}
