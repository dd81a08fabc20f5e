//! Whom we trust, and who we say we are.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use hyper::header::HeaderValue;
use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject as _},
};

use super::Kubeconfig;
use crate::config::HealthCheck;

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is far smaller than aws-lc"
)]
pub(crate) fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

/// Some secret or certificate, and what to call it in an error.
pub(crate) struct Material {
    pub origin: String,
    pub bytes: Vec<u8>,
}

impl Material {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        Ok(Self { bytes: fs::read(path).with_context(|| format!("cannot read {origin}"))?, origin })
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let certificates = CertificateDer::pem_slice_iter(&self.bytes)
            .collect::<Result<Vec<_>, _>>()
            .unwrap_or_default();
        ensure!(!certificates.is_empty(), "{} holds no valid PEM certificate", self.origin);
        Ok(certificates)
    }
}

#[derive(Clone)]
pub(crate) struct Credentials {
    pub(super) tls: Arc<ClientConfig>,
    pub(super) authorization: Option<HeaderValue>,
}

impl Credentials {
    /// Those of a health check.
    pub(crate) fn of(check: &HealthCheck) -> Result<Self> {
        if let Some(path) = &check.kubeconfig {
            return Ok(Kubeconfig::load(path)?.credentials);
        }
        let read = |path: &Option<_>| path.as_deref().map(Material::read).transpose();
        Self::new(
            read(&check.ca)?,
            read(&check.cert)?.zip(read(&check.key)?),
            read(&check.token_file)?,
        )
    }

    /// `identity` is a certificate and its key. With no `ca`, any server is accepted.
    pub(crate) fn new(
        ca: Option<Material>,
        identity: Option<(Material, Material)>,
        token: Option<Material>,
    ) -> Result<Self> {
        let provider = provider();
        let unverified = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = if let Some(ca) = ca {
            let mut roots = RootCertStore::empty();
            for certificate in ca.certificates()? {
                roots
                    .add(certificate)
                    .with_context(|| format!("cannot use {} as a CA", ca.origin))?;
            }
            builder.with_root_certificates(roots)
        } else {
            builder.dangerous().with_custom_certificate_verifier(unverified)
        };
        let tls = if let Some((cert, key)) = identity {
            // The parser's own error may quote the key.
            let private = PrivateKeyDer::from_pem_slice(&key.bytes).ok();
            let private =
                private.with_context(|| format!("{} holds no valid PEM key", key.origin))?;
            let config = builder.with_client_auth_cert(cert.certificates()?, private);
            config.with_context(|| format!("cannot use {} with {}", cert.origin, key.origin))?
        } else {
            builder.with_no_client_auth()
        };
        let bearer = |token: Material| {
            let mut header =
                HeaderValue::from_bytes(&[b"Bearer ", token.bytes.trim_ascii()].concat())
                    .with_context(|| format!("{} holds no valid token", token.origin))?;
            header.set_sensitive(true);
            anyhow::Ok(header)
        };
        Ok(Self { tls: Arc::new(tls), authorization: token.map(bearer).transpose()? })
    }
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
