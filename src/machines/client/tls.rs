//! TLS to a server whose CA is given. It takes two things that kubectl does and rustls does not: a
//! server that shows the CA's own certificate, and a client certificate of X.509's first version.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

pub const NO_IDENTITY: &str = "the user needs both a certificate and its key, as PEM";

#[derive(Debug)]
struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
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
        let parsed = x509_parser::parse_x509_certificate(shown);
        let is_current = parsed.is_ok_and(|(_, it)| it.validity().is_valid());
        if !is_current || self.trusted.iter().all(|it| it != shown) {
            return self.usual.verify_server_cert(shown, chain, name, ocsp, now);
        }
        verify_server_name(&ParsedCertificate::try_from(shown)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, shown, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, shown, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

/// Both are PEM. No error quotes either.
pub fn config(authority: &[u8], identity: Option<&[u8]>) -> Result<ClientConfig> {
    let certificates =
        |pem| Vec::from_iter(CertificateDer::pem_slice_iter(pem).map_while(Result::ok));
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let (trusted, mut roots) = (certificates(authority), RootCertStore::empty());
    roots.add_parsable_certificates(trusted.iter().cloned());
    ensure!(
        !roots.is_empty(),
        "`certificate-authority` holds no PEM certificate"
    );
    let usual =
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { trusted, usual }));
    let Some(pem) = identity else {
        return Ok(builder.with_no_client_auth());
    };
    let (chain, key) = (certificates(pem), PrivateKeyDer::from_pem_slice(pem).ok());
    let key = key.and_then(|key| provider.key_provider.load_private_key(key).ok());
    let key = key.filter(|_| !chain.is_empty()).context(NO_IDENTITY)?;
    let resolver = SingleCertAndKey::from(CertifiedKey::new(chain, key));
    Ok(builder.with_client_cert_resolver(Arc::new(resolver)))
}
