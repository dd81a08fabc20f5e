//! The certificate that a server shows.

use std::net::IpAddr;

use anyhow::{Context as _, Result};
use rustls::{
    client::verify_server_name,
    pki_types::{CertificateDer, ServerName},
    server::ParsedCertificate,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::Credentials;

/// A server's own certificate, whoever signed it.
pub(crate) struct ServerCertificate(CertificateDer<'static>);

impl ServerCertificate {
    /// Shakes hands as a client that connects by address, and so sends no server name.
    pub(crate) async fn fetch(stream: TcpStream) -> Result<Self> {
        let connector = TlsConnector::from(Credentials::new(None, None, None)?.into_tls());
        let address = stream.peer_addr()?.ip();
        let stream = connector.connect(address.into(), stream).await.context("TLS failed")?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
        Ok(Self(chain.first().context("it sent none")?.clone().into_owned()))
    }

    /// Whether a client that connects to `address` finds it among the certificate's names.
    pub(crate) fn names(&self, address: IpAddr) -> bool {
        self.has_name(&address.to_string())
    }

    /// The same for an address or a DNS name. A wildcard stands for any name that it matches.
    pub(crate) fn has_name(&self, name: &str) -> bool {
        let name = ServerName::try_from(name.replace('*', "any-name-at-all"));
        let parsed = ParsedCertificate::try_from(&self.0);
        name.is_ok_and(|name| parsed.and_then(|parsed| verify_server_name(&parsed, &name)).is_ok())
    }
}
