//! Which servers are believed.

use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::{Material, provider};

/// The certificates that a server's must lead to.
#[derive(Debug)]
pub(super) struct Trust {
    roots: RootCertStore,
    /// As they were given, since a server may show one of them as its own.
    listed: Vec<CertificateDer<'static>>,
}

impl Trust {
    /// Like Go, it passes over the certificates in a bundle that it cannot use.
    pub(super) fn of(ca: &Material) -> Result<Arc<Self>> {
        let (mut roots, listed) = (RootCertStore::empty(), ca.certificates()?);
        roots.add_parsable_certificates(listed.iter().cloned());
        ensure!(!roots.is_empty(), "cannot use {} as a CA", ca.origin);
        Ok(Arc::new(Self { roots, listed }))
    }

    /// The host's own CAs, which are read once.
    pub(super) fn system() -> Arc<Self> {
        static SYSTEM: LazyLock<Arc<Trust>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Arc::new(Trust { roots, listed: Vec::new() })
        });
        SYSTEM.clone()
    }
}

#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` accepts any server. A probe then only asks how it is, and clients verify it for themselves.
    trust: Option<Arc<Trust>>,
    /// A name that will do in place of the one that the connection asks for.
    other_name: Option<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(
        trust: Option<Arc<Trust>>,
        other_name: Option<ServerName<'static>>,
    ) -> Arc<Self> {
        let algorithms = provider().signature_verification_algorithms;
        Arc::new(Self { trust, other_name, algorithms })
    }
}

fn is_out_of_date(error: &Error) -> bool {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    matches!(
        error,
        Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. }
        )
    )
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(Trust { roots, listed }) = self.trust.as_deref() else {
            return Ok(ServerCertVerified::assertion());
        };
        let (parsed, algorithms) = (ParsedCertificate::try_from(own)?, self.algorithms.all);
        // Go believes a certificate that is itself listed as a CA, whoever signed it.
        if let Err(error) = verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            algorithms,
        ) && (is_out_of_date(&error) || !listed.iter().any(|it| it == own))
        {
            return Err(error);
        }
        if self.other_name.as_ref().is_none_or(|it| verify_server_name(&parsed, it).is_err()) {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
