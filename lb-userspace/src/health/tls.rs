//! The credentials of an HTTPS probe. Files are read at each use, so they may be rotated.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use hyper::header::HeaderValue;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject as _},
};

use crate::config::HealthCheck;

/// Checks that every file of the check can be used.
pub fn check_credentials(check: &HealthCheck) -> Result<()> {
    client_config(check).and(authorization(check)).map(drop)
}

pub fn client_config(check: &HealthCheck) -> Result<Arc<ClientConfig>> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far smaller than aws-lc"
    )]
    let provider = Arc::new(crypto::ring::default_provider());
    let unverified = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = if let Some(ca) = &check.ca {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(ca)? {
            roots
                .add(certificate)
                .with_context(|| format!("cannot use {} as a CA", ca.display()))?;
        }
        builder.with_root_certificates(roots)
    } else {
        builder.dangerous().with_custom_certificate_verifier(unverified)
    };
    let (Some(cert), Some(key)) = (&check.cert, &check.key) else {
        return Ok(Arc::new(builder.with_no_client_auth()));
    };
    let private = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a key from {}", key.display()))?;
    let config = builder.with_client_auth_cert(certificates(cert)?, private);
    Ok(Arc::new(
        config.with_context(|| format!("cannot use {} with {}", cert.display(), key.display()))?,
    ))
}

/// The value of the `Authorization` header, if there is a token.
pub fn authorization(check: &HealthCheck) -> Result<Option<HeaderValue>> {
    let Some(path) = &check.token_file else { return Ok(None) };
    let context = || format!("cannot read a token from {}", path.display());
    let token = fs::read_to_string(path).with_context(context)?;
    let mut header =
        HeaderValue::try_from(format!("Bearer {}", token.trim())).with_context(context)?;
    header.set_sensitive(true);
    Ok(Some(header))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}

/// Without a CA a probe only asks how the server is. Clients verify it for themselves, end to end.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
