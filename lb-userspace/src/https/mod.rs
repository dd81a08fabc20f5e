//! A small HTTP/1.1 client, for probes and for the Kubernetes API.

mod cache;
mod certificate;
mod credentials;
mod kubeconfig;
mod proxy;
mod verifier;

use anyhow::{Context as _, Result};
pub(crate) use cache::CredentialCache;
pub(crate) use certificate::ServerCertificate;
pub(crate) use credentials::{Credentials, Material, is_missing_file, provider};
use http_body_util::{BodyExt as _, Empty, Limited};
use hyper::{
    Method, Request, StatusCode,
    body::{Bytes, Incoming},
    client::conn::http1::{self, SendRequest},
    header::{HOST, HeaderMap, HeaderValue, USER_AGENT},
};
use hyper_util::rt::TokioIo;
pub(crate) use kubeconfig::Kubeconfig;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

/// An apiserver keeps HTTP/1.1 alive even for anonymous clients, unlike HTTP/2.
pub(crate) struct Connection {
    requests: SendRequest<Empty<Bytes>>,
    headers: HeaderMap,
    driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    /// Speaks TLS with the server of that name if `secure` is given, and else plain HTTP.
    /// `host` is what requests are addressed to.
    pub(crate) async fn open(
        stream: TcpStream,
        host: &str,
        secure: Option<(Credentials, ServerName<'static>)>,
    ) -> Result<Self> {
        let mut headers = HeaderMap::new();
        headers.insert(HOST, host.try_into()?);
        headers.insert(
            USER_AGENT,
            HeaderValue::from_static(concat!("apilb/", env!("CARGO_PKG_VERSION"))),
        );
        let Some((credentials, name)) = secure else { return Self::over(stream, headers).await };
        headers.extend(credentials.headers.clone());
        Self::over(
            TlsConnector::from(credentials.into_tls())
                .connect(name, stream)
                .await
                .context("TLS failed")?,
            headers,
        )
        .await
    }

    async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        headers: HeaderMap,
    ) -> Result<Self> {
        let (requests, driver) = http1::handshake(TokioIo::new(stream)).await?;
        Ok(Self { requests, headers, driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    /// Waits until the server closes the connection, which is of no use afterwards.
    pub(crate) async fn closed(&mut self) {
        let _ = (&mut self.driver).await;
    }

    /// Returns the status, and the body unless it breaks off or exceeds `limit`, which ends the connection.
    pub(crate) async fn get(
        &mut self,
        path: &str,
        limit: usize,
    ) -> Result<(StatusCode, Option<Bytes>)> {
        let (status, body) = self.request(Method::GET, path).await?;
        Ok((status, collect(body, limit).await))
    }

    /// Returns the status, and the body as it comes.
    pub(crate) async fn stream(&mut self, path: &str) -> Result<(StatusCode, Incoming)> {
        self.request(Method::GET, path).await
    }

    /// Has the server answer anything, and returns whether that came whole.
    ///
    /// Go's HTTP server answers `OPTIONS *` itself. So an apiserver neither authenticates nor audits it.
    pub(crate) async fn ping(&mut self, limit: usize) -> Result<bool> {
        let (_, body) = self.request(Method::OPTIONS, "*").await?;
        Ok(collect(body, limit).await.is_some())
    }

    async fn request(&mut self, method: Method, path: &str) -> Result<(StatusCode, Incoming)> {
        let mut request = Request::builder().method(method).uri(path).body(Empty::new())?;
        request.headers_mut().clone_from(&self.headers);
        self.requests.ready().await.context("HTTP failed")?;
        let (head, body) =
            self.requests.send_request(request).await.context("HTTP failed")?.into_parts();
        Ok((head.status, body))
    }
}

async fn collect(body: Incoming, limit: usize) -> Option<Bytes> {
    Limited::new(body, limit).collect().await.ok().map(http_body_util::Collected::to_bytes)
}
