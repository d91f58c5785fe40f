//! Reading certificates and requests into plain values, and signing those values again.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SanType, SerialNumber, SubjectPublicKeyInfo,
};
use time::{Duration, OffsetDateTime};
use x509_parser::prelude::{
    FromDer, GeneralName, ParsedExtension, Pem, X509Certificate, X509CertificationRequest, X509Name,
};

pub const LEAF_LIFE: Duration = Duration::days(365);
/// Covers a hardware clock that keeps local time, in any time zone.
const BACKDATING: Duration = Duration::days(1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Dns(String),
    Ip(IpAddr),
}

/// All that a renewal carries over. What says more than this is refused, not trimmed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claims {
    pub common_name: Option<String>,
    pub organization: Option<String>,
    pub names: BTreeSet<Name>,
    pub is_server: bool,
    pub is_client: bool,
}

impl Claims {
    fn read<'a>(
        subject: &X509Name,
        extensions: impl Iterator<Item = &'a ParsedExtension<'a>>,
    ) -> Result<Self> {
        let mut claims = Self::default();
        for attribute in subject.iter_attributes() {
            let field = match attribute.attr_type().to_id_string().as_str() {
                "2.5.4.3" => &mut claims.common_name,
                "2.5.4.10" => &mut claims.organization,
                _ => bail!("its subject has more than a common name and an organization"),
            };
            let earlier = field.replace(attribute.as_str()?.to_owned());
            ensure!(earlier.is_none(), "its subject has a field twice");
        }
        for extension in extensions {
            match extension {
                ParsedExtension::SubjectAlternativeName(all) => {
                    for name in &all.general_names {
                        claims.names.insert(Name::read(name)?);
                    }
                }
                ParsedExtension::ExtendedKeyUsage(usage) => {
                    (claims.is_server, claims.is_client) = (usage.server_auth, usage.client_auth);
                }
                ParsedExtension::BasicConstraints(limits) => ensure!(!limits.ca, "it is for a CA"),
                ParsedExtension::ParseError { .. } => bail!("it has a damaged extension"),
                _ => {}
            }
        }
        Ok(claims)
    }

    fn params(&self) -> Result<CertificateParams> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        for (field, value) in [
            (DnType::OrganizationName, &self.organization),
            (DnType::CommonName, &self.common_name),
        ] {
            if let Some(value) = value {
                params.distinguished_name.push(field, value.as_str());
            }
        }
        for name in &self.names {
            params.subject_alt_names.push(match name {
                Name::Dns(name) => SanType::DnsName(name.as_str().try_into()?),
                Name::Ip(address) => SanType::IpAddress(*address),
            });
        }
        let usages = &mut params.extended_key_usages;
        usages.extend(
            self.is_server
                .then_some(ExtendedKeyUsagePurpose::ServerAuth),
        );
        usages.extend(
            self.is_client
                .then_some(ExtendedKeyUsagePurpose::ClientAuth),
        );
        Ok(params)
    }

    /// A signing request, in PEM.
    pub fn request(&self, key: &KeyPair) -> Result<String> {
        Ok(self.params()?.serialize_request(key)?.pem()?)
    }
}

impl Name {
    fn read(name: &GeneralName) -> Result<Self> {
        Ok(match *name {
            GeneralName::DNSName(name) => Self::Dns(name.to_owned()),
            GeneralName::IPAddress(bytes) => Self::Ip(match <[u8; 4]>::try_from(bytes) {
                Ok(address) => address.into(),
                Err(_) => <[u8; 16]>::try_from(bytes)?.into(),
            }),
            _ => bail!("it has a name that is neither a DNS name nor an address"),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    der: Vec<u8>,
    /// The subject public key info.
    pub key: Vec<u8>,
    /// The issuer's name and key identifier: a CA's successor may have the same name.
    pub issuer: (Vec<u8>, Option<Vec<u8>>),
    pub not_before: OffsetDateTime,
    pub not_after: OffsetDateTime,
    pub is_ca: bool,
}

impl Certificate {
    pub fn bundle(pem: &[u8]) -> Result<Vec<Self>> {
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
        Pem::iter_from_buffer(pem)
            .map(|block| Self::from_der(block?.contents))
            .collect()
    }

    pub fn first(pem: &[u8]) -> Result<Self> {
        Self::bundle(pem)?
            .into_iter()
            .next()
            .context("it holds no certificate")
    }

    fn from_der(der: Vec<u8>) -> Result<Self> {
        let (_, parsed) = X509Certificate::from_der(&der)?;
        let issuer_key =
            parsed
                .iter_extensions()
                .find_map(|extension| match extension.parsed_extension() {
                    ParsedExtension::AuthorityKeyIdentifier(id) => {
                        Some(id.key_identifier.as_ref()?.0.to_vec())
                    }
                    _ => None,
                });
        Ok(Self {
            key: parsed.public_key().raw.to_vec(),
            issuer: (parsed.issuer().as_raw().to_vec(), issuer_key),
            not_before: parsed.validity().not_before.to_datetime(),
            not_after: parsed.validity().not_after.to_datetime(),
            is_ca: parsed.is_ca(),
            der,
        })
    }

    pub fn pem(&self) -> String {
        let text = super::encode(&self.der);
        let lines: Vec<_> = text
            .as_bytes()
            .chunks(64)
            .map(String::from_utf8_lossy)
            .collect();
        format!(
            "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
            lines.join("\n")
        )
    }

    pub fn claims(&self) -> Result<Claims> {
        let (_, parsed) = X509Certificate::from_der(&self.der)?;
        Claims::read(
            parsed.subject(),
            parsed.iter_extensions().map(|one| one.parsed_extension()),
        )
    }

    pub fn is_signed_by_any(&self, cas: &[Self]) -> bool {
        let verify = |ca: &Self| -> Result<()> {
            let (_, own) = X509Certificate::from_der(&self.der)?;
            let (_, ca) = X509Certificate::from_der(&ca.der)?;
            Ok(own.verify_signature(Some(ca.public_key()))?)
        };
        cas.iter().any(|ca| ca.is_ca && verify(ca).is_ok())
    }
}

/// A signing request whose own signature holds.
pub struct Request {
    pub claims: Claims,
    pub key: Vec<u8>,
}

impl Request {
    pub fn parse(pem: &[u8]) -> Result<Self> {
        let block = Pem::iter_from_buffer(pem).next().context("it is empty")??;
        let (_, parsed) = X509CertificationRequest::from_der(&block.contents)?;
        parsed.verify_signature()?;
        let info = &parsed.certification_request_info;
        let extensions = parsed.requested_extensions().into_iter().flatten();
        Ok(Self {
            claims: Claims::read(&info.subject, extensions)?,
            key: info.subject_pki.raw.to_vec(),
        })
    }
}

/// A CA with its private key.
pub struct Signer {
    issuer: Issuer<'static, KeyPair>,
    pub not_after: OffsetDateTime,
}

impl Signer {
    pub fn new(bundle: &[Certificate], key: KeyPair) -> Result<Self> {
        let public = key.subject_public_key_info();
        let own = bundle.iter().find(|ca| ca.key == public);
        let own = own.context("the CA's key belongs to none of its certificates")?;
        let issuer = Issuer::from_ca_cert_pem(&own.pem(), key)?;
        Ok(Self {
            issuer,
            not_after: own.not_after,
        })
    }

    pub fn sign(&self, claims: &Claims, key: &[u8], now: OffsetDateTime) -> Result<Certificate> {
        ensure!(
            now < self.not_after,
            "the CA expired on {}; check this host's clock",
            self.not_after.date()
        );
        let mut serial = [0; 16];
        aws_lc_rs::rand::fill(&mut serial)
            .map_err(|_| anyhow!("the system gives no random bytes"))?;
        let mut params = claims.params()?;
        params.serial_number = Some(SerialNumber::from_slice(&serial));
        params.not_before = now - BACKDATING;
        params.not_after = self.not_after.min(now + LEAF_LIFE);
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![
            KeyUsagePurpose::DigitalSignature,
            KeyUsagePurpose::KeyEncipherment,
        ];
        let signed = params.signed_by(&SubjectPublicKeyInfo::from_der(key)?, &self.issuer)?;
        Certificate::from_der(signed.der().to_vec())
    }
}
