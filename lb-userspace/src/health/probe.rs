//! One look at one backend.

use std::net::SocketAddr;

use hyper::StatusCode;
use tokio::{net::TcpStream, time::timeout};

use super::{Health, State, Target};
use crate::{
    config::{HealthCheck, ProbeKind},
    https::{Connection, Credentials},
};

/// A longer body is not read to its end, at the price of a new connection for the next probe.
const MAX_BODY: usize = 64 << 10;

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
        let limit = self.check.timeout;
        let late = |_| Health::new(State::Hung, format_args!("no answer within {limit}"));
        if let Some(connection) = self.kept.take() {
            // A server may close an idle connection at any time, so only a new one can fail.
            if let Ok(health) = timeout(limit.0, self.ask(connection)).await.map_err(late)? {
                return Ok(health);
            }
        }
        let credentials =
            (self.check.kind == ProbeKind::Https).then(|| Credentials::of(self.check));
        // A fault of our own files says nothing about the backend.
        let credentials =
            credentials.transpose().map_err(|error| Health::new(State::Unknown, error))?;
        let stream = self.connect().await?;
        let exchange = async {
            let secure = credentials.map(|credentials| (credentials, self.address.ip().into()));
            self.ask(Connection::open(stream, secure).await?).await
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

    async fn ask(&mut self, mut connection: Connection) -> anyhow::Result<Health> {
        let (status, body) = connection.get(&self.check.path, MAX_BODY).await?;
        let denied = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let has_credentials = self.check.has_credentials();
        // After a denial, only a new connection would use renewed credentials.
        if body.is_some() && !(denied && has_credentials) {
            self.kept = Some(connection);
        }
        let answer = format!("{} answers {}", self.check.path, status.as_u16());
        Ok(if status.is_success() {
            Health::new(State::Up, answer)
        } else if denied && (!has_credentials || self.check.accept_denial) {
            // With anonymous access off, that is all an apiserver ever tells a stranger.
            let reason =
                format_args!("{answer}: alive, but readiness is unknown without valid credentials");
            Health { readiness_unknown: true, ..Health::new(State::Up, reason) }
        } else {
            Health::new(State::Unready, answer)
        })
    }
}
