//! Making keys and certificates. Certificates have ECDSA P-256 keys and random serial numbers.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, RsaKeySize, SanType, SerialNumber,
};
use time::{Duration, OffsetDateTime};

use super::compare::inspect;
use super::{Claims, Usage};
use crate::cluster::Address;
use crate::secrets::{Editor, Name, NewSecret, Secret, random};

const CA_LIFE: Duration = Duration::days(3650);
const LEAF_LIFE: Duration = Duration::days(365);
/// Covers a hardware clock that keeps local time, in any time zone.
const BACKDATING: Duration = Duration::days(1);

pub(super) fn ca(name: &Name, common_name: &str, now: OffsetDateTime) -> Result<NewSecret> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let mut params = params(now, now + CA_LIFE)?;
    let subject = &mut params.distinguished_name;
    subject.push(DnType::CommonName, common_name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    // One of this name is a server's own certificate too.
    if common_name == super::wanted::LOCALHOST {
        let name = SanType::DnsName(common_name.try_into()?);
        params.subject_alt_names.push(name);
    }
    Ok(new_secret(name, params.self_signed(&key)?.pem(), &key))
}

/// RSA, which every service that accepts a cluster's tokens can verify.
pub(super) fn key_pair(name: &Name) -> Result<NewSecret> {
    let key = KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_2048)?;
    Ok(new_secret(name, key.public_key_pem(), &key))
}

pub(super) fn key(name: &Name) -> Result<NewSecret> {
    Ok(NewSecret {
        name: name.clone(),
        public: String::new(),
        value: Secret::new(BASE64_STANDARD.encode(random::<32>()?)),
    })
}

/// A CA with its private key.
pub struct Signer {
    issuer: Issuer<'static, KeyPair>,
    not_after: OffsetDateTime,
}

impl Signer {
    pub fn open(editor: &Editor, name: &Name, now: OffsetDateTime) -> Result<Self> {
        Self::new(editor, name, &editor.reveal(name)?, now)
    }

    pub(super) fn new(
        editor: &Editor,
        name: &Name,
        key: &Secret,
        now: OffsetDateTime,
    ) -> Result<Self> {
        let secrets = editor.secrets();
        let key = KeyPair::from_pem(str::from_utf8(key.expose())?)?;
        let not_after = inspect(secrets, name, |certificate| {
            ensure!(
                certificate.public_key().raw == key.subject_public_key_info(),
                "the key in {} is not its certificate's; restore the whole file from version \
                 control or a backup",
                secrets.path(name).display()
            );
            Ok(certificate.validity().not_after.to_datetime())
        })?;
        ensure!(
            now < not_after,
            "{name} expired on {} and can sign nothing; check this machine's clock",
            not_after.date()
        );
        let issuer = Issuer::from_ca_cert_pem(&secrets.require(name)?.current().public, key)?;
        Ok(Self { issuer, not_after })
    }

    /// Makes what is issued from now on expire no later than `end`, and says when that will be.
    pub fn end_by(&mut self, end: OffsetDateTime) -> OffsetDateTime {
        self.not_after = self.not_after.min(end);
        self.not_after
    }

    /// A new key, and a certificate for it.
    pub fn issue(&self, name: &Name, claims: &Claims, now: OffsetDateTime) -> Result<NewSecret> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};

        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut params = params(now, self.not_after.min(now + LEAF_LIFE))?;
        let subject = &mut params.distinguished_name;
        if let Some(organization) = &claims.organization {
            subject.push(DnType::OrganizationName, organization.as_str());
        }
        subject.push(DnType::CommonName, claims.common_name.as_str());
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = match claims.usage {
            Usage::Server => vec![ServerAuth],
            Usage::Client => vec![ClientAuth],
            Usage::Both => vec![ServerAuth, ClientAuth],
        };
        for name in &claims.names {
            params.subject_alt_names.push(match name {
                Address::Dns(name) => SanType::DnsName(name.as_str().try_into()?),
                Address::Ip(address) => SanType::IpAddress(*address),
            });
        }
        let certificate = params.signed_by(&key, &self.issuer)?;
        Ok(new_secret(name, certificate.pem(), &key))
    }
}

fn params(now: OffsetDateTime, not_after: OffsetDateTime) -> Result<CertificateParams> {
    let mut params = CertificateParams::default();
    params.not_before = now - BACKDATING;
    params.not_after = not_after;
    params.serial_number = Some(SerialNumber::from_slice(&random::<16>()?));
    params.distinguished_name = DistinguishedName::new();
    params.key_usages = vec![
        KeyUsagePurpose::DigitalSignature,
        KeyUsagePurpose::KeyEncipherment,
    ];
    Ok(params)
}

fn new_secret(name: &Name, public: String, key: &KeyPair) -> NewSecret {
    NewSecret {
        name: name.clone(),
        public,
        value: Secret::new(key.serialize_pem()),
    }
}
