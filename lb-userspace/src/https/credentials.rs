//! Whom we trust, and who we say we are.

use std::{fs, io, net::IpAddr, path::Path, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use rustls::{
    ClientConfig, crypto,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject as _},
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::{
    Kubeconfig,
    verifier::{Trust, Verifier},
};
use crate::{config::HealthCheck, error};

/// The object identifier of the curve P-521, in DER.
const P521: [u8; 7] = [0x06, 0x05, 0x2b, 0x81, 0x04, 0x00, 0x23];

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is far smaller than aws-lc"
)]
pub(crate) fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

/// Whether the cause of an error is a file that does not exist.
pub(crate) fn is_missing_file(error: &anyhow::Error) -> bool {
    let cause = error.root_cause().downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::NotFound)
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

    pub(super) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let certificates = CertificateDer::pem_slice_iter(&self.bytes)
            .collect::<Result<Vec<_>, _>>()
            .unwrap_or_default();
        ensure!(!certificates.is_empty(), "{} holds no valid PEM certificate", self.origin);
        Ok(certificates)
    }
}

#[derive(Clone)]
pub(crate) struct Credentials {
    tls: ClientConfig,
    trust: Option<Arc<Trust>>,
    /// What each request says of its sender.
    pub(super) headers: HeaderMap,
    /// What a backend is asked for by a probe. `None` means its address.
    server_name: Option<ServerName<'static>>,
    /// Whether a certificate that names the backend's address will do as well.
    accepts_address: bool,
    /// Why these stand in for a check's own, whose kubeconfig is not there yet.
    pub missing: Option<String>,
}

impl Credentials {
    /// Those of a health check.
    pub(crate) fn of(check: &HealthCheck) -> Result<Self> {
        let own = if let Some(path) = &check.kubeconfig {
            let Kubeconfig { credentials, server_name, .. } = Kubeconfig::load(path)?;
            // The server may be one node's own address, which the other nodes' certificates lack.
            Self { server_name, accepts_address: true, ..credentials }
        } else {
            let read = |path: &Option<_>| path.as_deref().map(Material::read).transpose();
            let identity = read(&check.cert)?.zip(read(&check.key)?);
            Self::new(
                read(&check.ca)?.as_ref(),
                identity.as_ref(),
                read(&check.token_file)?.as_ref(),
            )?
        };
        Ok(own.named_by(check))
    }

    /// The same, or while its kubeconfig or a file named there does not exist, those of a stranger who believes any server.
    ///
    /// A cluster's first node gets its credentials from `kubeadm init`, which needs the balancer.
    pub(crate) fn of_or_anonymous(check: &HealthCheck) -> Result<Self> {
        match Self::of(check) {
            Err(error) if check.kubeconfig.is_some() && is_missing_file(&error) => Ok(Self {
                missing: Some(format!("{error:#}")),
                ..Self::new(None, None, None)?.named_by(check)
            }),
            outcome => outcome,
        }
    }

    /// `identity` is a certificate and its key. With no `ca`, any server is accepted.
    pub(crate) fn new(
        ca: Option<&Material>,
        identity: Option<&(Material, Material)>,
        token: Option<&Material>,
    ) -> Result<Self> {
        Self::trusting(ca.map(Trust::of).transpose()?, identity, token)
    }

    pub(super) fn trusting(
        trust: Option<Arc<Trust>>,
        identity: Option<&(Material, Material)>,
        token: Option<&Material>,
    ) -> Result<Self> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Verifier::new(trust.clone(), None));
        let tls = match identity {
            Some((cert, key)) => builder
                .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair(cert, key)?))),
            None => builder.with_no_client_auth(),
        };
        let headers = HeaderMap::new();
        let mut this =
            Self { tls, trust, headers, server_name: None, accepts_address: false, missing: None };
        if let Some(token) = token {
            this.authorize(&[b"Bearer ", token.bytes.trim_ascii()].concat())
                .with_context(|| format!("{} holds no valid token", token.origin))?;
        }
        Ok(this)
    }

    pub(super) fn authorize(&mut self, value: &[u8]) -> Result<()> {
        let mut header = HeaderValue::from_bytes(value)?;
        header.set_sensitive(true);
        self.headers.insert(AUTHORIZATION, header);
        Ok(())
    }

    fn named_by(self, check: &HealthCheck) -> Self {
        let Some(name) = &check.server_name else { return self };
        Self { server_name: Some(name.0.clone()), accepts_address: false, ..self }
    }

    /// Whether they say who we are, so that a 401 or 403 means that something is wrong.
    pub(crate) fn has_identity(&self) -> bool {
        self.headers.contains_key(AUTHORIZATION) || self.tls.client_auth_cert_resolver.has_certs()
    }

    /// What a probe's connection to a backend is made with.
    pub(crate) fn for_backend(mut self, address: IpAddr) -> (Self, ServerName<'static>) {
        if self.accepts_address {
            let verifier = Verifier::new(self.trust.clone(), Some(address.into()));
            self.tls.dangerous().set_certificate_verifier(verifier);
        }
        let name = self.server_name.clone().unwrap_or(address.into());
        (self, name)
    }

    pub(super) fn into_tls(self) -> Arc<ClientConfig> {
        Arc::new(self.tls)
    }
}

/// Joins a client's certificate and its key.
///
/// rustls would parse the certificate, and refuse X.509 v1, which OpenSSL 3.0 writes and apiservers take.
fn pair(cert: &Material, key: &Material) -> Result<CertifiedKey> {
    // The parser's own error may quote the key.
    let private = PrivateKeyDer::from_pem_slice(&key.bytes).ok();
    let private = private.with_context(|| format!("{} holds no valid PEM key", key.origin))?;
    let is_p521 = contains(private.secret_der(), &P521);
    let private = provider().key_provider.load_private_key(private).map_err(|_| {
        let kind = if is_p521 { "on the curve P-521" } else { "of a kind or size" };
        error::with_help(
            format!("{} holds a key {kind}, which apilb cannot sign with", key.origin),
            "use a key on P-256 or P-384, an Ed25519 key, or an RSA key of 2048 to 4096 bits",
        )
    })?;
    let chain = cert.certificates()?;
    ensure!(
        private.public_key().is_none_or(|public| contains(&chain[0], &public)),
        "cannot use {} with {}: the key is not the certificate's",
        cert.origin,
        key.origin
    );
    Ok(CertifiedKey::new(chain, private))
}

fn contains(whole: &[u8], part: &[u8]) -> bool {
    whole.windows(part.len()).any(|window| window == part)
}
