//! One try at asking one backend how it is.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use hyper::StatusCode;
use tokio::time::timeout;

use super::{Health, State, Target, dialer::Dialer, liveness::SharedLiveness};
use crate::{config::ProbeKind, https::Connection};

/// A longer body is not read to its end, at the price of a new connection for the next probe.
const MAX_BODY: usize = 64 << 10;
/// How long a late answer is still awaited. Without etcd, `/readyz` takes 2 s to say so.
pub(super) const LATE_ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Allows for one retransmitted SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

/// How an attempt ended.
pub(super) enum Outcome {
    /// The backend answered, perhaps on a connection that can be used again.
    Answer(Health, Option<Connection>),
    /// The probe cannot work, which says nothing about the backend.
    OwnFault(Health),
    /// A server may close an idle connection at any time, so only a new one can fail.
    Closed,
    /// Nothing came, perhaps for a known reason.
    Nothing(Option<String>),
}

/// Asks on a connection that an earlier attempt left, or else on a new one.
pub(super) async fn run(
    target: &Target,
    kept: Option<Connection>,
    liveness: &SharedLiveness,
    dialer: &Dialer,
) -> Outcome {
    let limit = target.check.fall_timeout().max(LATE_ANSWER_TIMEOUT);
    let outcome = match kept {
        Some(connection) => timeout(limit, ask(target, connection))
            .await
            .map(|asked| asked.unwrap_or(Outcome::Closed)),
        None => timeout(limit, on_new_connection(target, liveness, dialer)).await,
    };
    outcome.unwrap_or(Outcome::Nothing(None))
}

async fn on_new_connection(target: &Target, liveness: &SharedLiveness, dialer: &Dialer) -> Outcome {
    let check = &target.check;
    let address = SocketAddr::new(
        target.backend.ip(),
        check.port.map_or(target.backend.port(), |port| port.0),
    );
    let stream =
        match timeout(check.fall_timeout().max(CONNECT_TIMEOUT), dialer.connect(address)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return failed(&error),
            Err(_) => return Outcome::Nothing(None),
        };
    liveness.lock().on_connected(Instant::now());
    if check.kind == ProbeKind::Tcp {
        return Outcome::Answer(Health::new(State::Up, "accepts connections"), None);
    }
    let secure = match (check.kind, target.credentials.get(Duration::ZERO).await) {
        (ProbeKind::Https, Ok(credentials)) => Some((credentials, address.ip().into())),
        (ProbeKind::Https, Err(error)) => {
            return Outcome::OwnFault(Health::new(State::Unknown, error));
        }
        _ => None,
    };
    let exchange = async { ask(target, Connection::open(stream, secure).await?).await };
    exchange.await.unwrap_or_else(|error| Outcome::Answer(Health::new(State::Hung, error), None))
}

fn failed(error: &std::io::Error) -> Outcome {
    match error.raw_os_error() {
        Some(libc::ECONNREFUSED | libc::ECONNRESET) => {
            Outcome::Answer(Health::new(State::Down, error.kind()), None)
        }
        Some(
            libc::EHOSTUNREACH
            | libc::ENETUNREACH
            | libc::ENETDOWN
            | libc::ETIMEDOUT
            | libc::EINVAL
            | libc::EACCES,
        ) => Outcome::Nothing(Some(error.kind().to_string())),
        _ => Outcome::OwnFault(Health::new(
            State::Unknown,
            format_args!("cannot open a socket: {error}"),
        )),
    }
}

async fn ask(Target { check, .. }: &Target, mut connection: Connection) -> anyhow::Result<Outcome> {
    let (status, body) = connection.get(&check.path, MAX_BODY).await?;
    let denied = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    let has_credentials = check.has_credentials();
    let answer = format!("{} answers {}", check.path, status.as_u16());
    let health = if status.is_success() {
        Health::new(State::Up, answer)
    } else if denied && (!has_credentials || check.accept_denial) {
        // With anonymous access off, that is all an apiserver ever tells a stranger.
        let reason =
            format_args!("{answer}: alive, but readiness is unknown without valid credentials");
        Health { readiness_unknown: true, ..Health::new(State::Up, reason) }
    } else {
        Health::new(State::Unready, answer)
    };
    // After a denial, only a new connection would use renewed credentials.
    let is_reusable = body.is_some() && !(denied && has_credentials);
    Ok(Outcome::Answer(health, is_reusable.then_some(connection)))
}
