//! One look at one backend.

use std::net::SocketAddr;

use anyhow::{Context as _, Result};
use http_body_util::{BodyExt as _, Empty, Limited};
use hyper::{
    Request, StatusCode,
    body::Bytes,
    client::conn::http1::{self, SendRequest},
    header::{AUTHORIZATION, HOST, USER_AGENT},
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::{Health, State, Target, tls};
use crate::config::{HealthCheck, ProbeKind};

/// A longer body is not read to its end, at the price of a new connection for the next probe.
const MAX_BODY: usize = 64 << 10;

/// An HTTP/1.1 connection, which an apiserver keeps alive even for anonymous clients.
struct Connection {
    requests: SendRequest<Empty<Bytes>>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

pub struct Probe<'a> {
    address: SocketAddr,
    check: &'a HealthCheck,
    kept: Option<Connection>,
}

impl<'a> Probe<'a> {
    pub fn new(Target { backend, check }: &'a Target) -> Self {
        let port = check.port.map_or(backend.port(), |port| port.0);
        Self { address: SocketAddr::new(backend.ip(), port), check, kept: None }
    }

    pub async fn run(&mut self) -> Health {
        self.look().await.unwrap_or_else(|failure| failure)
    }

    async fn look(&mut self) -> Result<Health, Health> {
        if self.check.kind == ProbeKind::Tcp {
            return self.connect().await.map(|_| Health::new(State::Up, "accepts connections"));
        }
        // A fault of our own files says nothing about the backend.
        let ours = |error| Health::new(State::Unknown, error);
        let request = self.request().map_err(ours)?;
        let limit = self.check.timeout;
        let late = |_| Health::new(State::Hung, format_args!("no answer within {limit}"));

        if let Some(connection) = self.kept.take() {
            // A server may close an idle connection at any time, so only a new one can fail.
            if let Ok(health) =
                timeout(limit.0, self.ask(connection, request.clone())).await.map_err(late)?
            {
                return Ok(health);
            }
        }
        let secure = (self.check.kind == ProbeKind::Https).then(|| tls::client_config(self.check));
        let secure = secure.transpose().map_err(ours)?;
        let stream = self.connect().await?;
        let exchange = async {
            let connection = if let Some(config) = secure {
                let handshake =
                    TlsConnector::from(config).connect(self.address.ip().into(), stream);
                speak_http(handshake.await.context("TLS failed")?).await?
            } else {
                speak_http(stream).await?
            };
            self.ask(connection, request).await.context("HTTP failed")
        };
        timeout(limit.0, exchange)
            .await
            .map_err(late)?
            .map_err(|error| Health::new(State::Hung, error))
    }

    async fn connect(&self) -> Result<TcpStream, Health> {
        let limit = self.check.timeout;
        match timeout(limit.0, TcpStream::connect(self.address)).await {
            Ok(Ok(stream)) => stream
                .set_nodelay(true)
                .map(|()| stream)
                .map_err(|error| Health::new(State::Down, error)),
            Ok(Err(error))
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS)
                ) =>
            {
                Err(Health::new(State::Unknown, format_args!("cannot open a socket: {error}")))
            }
            Ok(Err(error)) => Err(Health::new(State::Down, error.kind())),
            Err(_) => {
                Err(Health::new(State::Down, format_args!("no TCP handshake within {limit}")))
            }
        }
    }

    fn request(&self) -> Result<Request<Empty<Bytes>>> {
        let mut request = Request::get(&self.check.path)
            .header(HOST, self.address.to_string())
            .header(USER_AGENT, concat!("apilb/", env!("CARGO_PKG_VERSION")));
        if let Some(token) = tls::authorization(self.check)? {
            request = request.header(AUTHORIZATION, token);
        }
        Ok(request.body(Empty::new())?)
    }

    async fn ask(
        &mut self,
        mut connection: Connection,
        request: Request<Empty<Bytes>>,
    ) -> hyper::Result<Health> {
        connection.requests.ready().await?;
        let response = connection.requests.send_request(request).await?;
        let status = response.status();
        let denied = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        // After a denial, only a new handshake would present a renewed client certificate.
        if Limited::new(response.into_body(), MAX_BODY).collect().await.is_ok()
            && !(denied && self.check.cert.is_some())
        {
            self.kept = Some(connection);
        }
        let answer = format!("{} answers {}", self.check.path, status.as_u16());
        Ok(if status.is_success() {
            Health::new(State::Up, answer)
        } else if denied && !self.check.has_credentials() {
            // With anonymous access off, that is all an apiserver ever tells a stranger.
            Health::new(State::Up, format_args!("{answer}: alive, but readiness needs credentials"))
        } else {
            Health::new(State::Unready, answer)
        })
    }
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> hyper::Result<Connection> {
    let (requests, driver) = http1::handshake(TokioIo::new(stream)).await?;
    Ok(Connection { requests, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
}
