//! TLS to a BMC whose certificate, or whose authority's, the spec has.
//!
//! The certificate that a BMC comes with seldom names its address, and may have expired or be of
//! X.509's first version. So one that is listed itself is taken as a pin, like an ssh host key.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use x509_parser::x509::{SubjectPublicKeyInfo, X509Version};

#[derive(Debug)]
struct Verifier {
    pins: Vec<CertificateDer<'static>>,
    /// Absent if none of them can be an authority.
    usual: Option<Arc<WebPkiServerVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
}

fn key_of(certificate: &[u8]) -> Result<SubjectPublicKeyInfo<'_>, Error> {
    let parsed = x509_parser::parse_x509_certificate(certificate);
    let (_, parsed) = parsed.map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.tbs_certificate.subject_pki)
}

/// webpki takes any root for an authority, so one BMC's key could vouch for every other. X.509's
/// first version cannot say which it is.
fn may_issue(certificate: &[u8]) -> bool {
    x509_parser::parse_x509_certificate(certificate)
        .is_ok_and(|(_, it)| it.is_ca() || it.version() == X509Version::V1)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.pins.iter().any(|it| it == shown) {
            return Ok(ServerCertVerified::assertion());
        }
        let usual = self.usual.as_ref().ok_or(CertificateError::UnknownIssuer)?;
        usual.verify_server_cert(shown, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = key_of(shown)?.subject_public_key.data;
        let schemes = self.algorithms.mapping.iter();
        let fitting = schemes.filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = fitting.flat_map(|(_, algorithms)| algorithms.iter());
        match algorithms.any(|it| (it.verify_signature(&key, message, signed.signature())).is_ok())
        {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = key_of(shown)?.raw.into();
        verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

pub fn config(pem: &[u8]) -> Result<ClientConfig> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    let pins = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let pins = pins.unwrap_or_default();
    ensure!(
        !pins.is_empty(),
        "`bmc_certificates` is damaged; save the certificates again, as PEM"
    );
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(pins.iter().filter(|it| may_issue(it)).cloned());
    let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
    let verifier = Verifier {
        pins,
        usual: usual.build().ok(),
        algorithms: provider.signature_verification_algorithms,
    };
    Ok(ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}
