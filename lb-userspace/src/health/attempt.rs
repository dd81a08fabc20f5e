//! One try at asking one backend how it is.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use hyper::StatusCode;
use socket2::{SockRef, TcpKeepalive};
use tokio::time::{sleep, timeout};

use super::{
    Health, State, Target, cadence::KEEP_ALIVE_INTERVAL, dialer::Dialer, liveness::ProbeHandle,
    tcp_info::Meter,
};
use crate::{
    config::ProbeKind,
    https::{Connection, Credentials},
};

/// A longer body is not read to its end, at the price of a new connection for the next probe.
const MAX_BODY: usize = 64 << 10;
/// How long a late answer is still awaited: longer than a backend may be hung.
const LATE_ANSWER_TIMEOUT: Duration = Duration::from_secs(12);
/// How often a request that waits looks whether the backend's kernel has acknowledged it.
const ACK_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// Allows for one retransmitted SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

/// What a backend is asked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Question {
    /// The check's own request.
    Readiness,
    /// Only whether the process answers, which then counts as up.
    Ping,
}

/// A connection that can be used again.
pub(super) struct Kept {
    pub connection: Connection,
    pub meter: Meter,
    pub opened: Instant,
    sender: Sender,
}

/// Whom the backend takes a connection's requests to be from.
#[derive(Clone, Copy, PartialEq)]
enum Sender {
    Identified,
    Anonymous,
    /// Anonymous only because a file of the credentials does not exist yet.
    AwaitingFiles,
}

impl Sender {
    fn of(credentials: &Credentials) -> Self {
        match (&credentials.missing, credentials.has_identity()) {
            (Some(_), _) => Self::AwaitingFiles,
            (None, true) => Self::Identified,
            (None, false) => Self::Anonymous,
        }
    }
}

/// How an attempt ended.
pub(super) enum Outcome {
    /// The backend answered, perhaps on a connection that can be used again.
    Answer(Health, Option<Kept>),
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
    question: Question,
    kept: Option<Kept>,
    handle: &ProbeHandle,
    dialer: &Dialer,
) -> Outcome {
    let limit = target.check.fall_timeout().max(LATE_ANSWER_TIMEOUT);
    let sent = Instant::now();
    handle.liveness().on_question(sent);
    let is_outdated = |kept: &Kept| {
        kept.sender == Sender::AwaitingFiles && target.credentials.missing().is_none()
    };
    let outcome = match kept.filter(|kept| !is_outdated(kept)) {
        Some(kept) => {
            timeout(limit, on_kept_connection(target, question, kept, handle, sent)).await
        }
        None => timeout(limit, on_new_connection(target, question, handle, dialer, sent)).await,
    };
    outcome.unwrap_or(Outcome::Nothing(None))
}

async fn on_kept_connection(
    target: &Target,
    question: Question,
    kept: Kept,
    handle: &ProbeHandle,
    sent: Instant,
) -> Outcome {
    let (Kept { connection, meter, opened, sender }, mut is_acked) = (kept, false);
    let before = meter.read().bytes_acked;
    let answer = {
        let mut answer = std::pin::pin!(ask(target, question, connection, sender));
        loop {
            let answer = tokio::select! {
                biased;
                answer = &mut answer => Some(answer),
                () = sleep(ACK_POLL_INTERVAL), if !is_acked => None,
            };
            let info = meter.read();
            if info.bytes_acked > before {
                let mut liveness = handle.liveness();
                is_acked = true;
                liveness.on_heard(sent, Some(info.rtt), Instant::now());
                liveness.on_delivered();
            }
            if info.was_reset {
                handle.disturb();
            }
            if let Some(answer) = answer {
                break answer;
            }
        }
    };
    answer.map_or(Outcome::Closed, |(health, connection)| {
        Outcome::Answer(
            health,
            connection.map(|connection| Kept { connection, meter, opened, sender }),
        )
    })
}

async fn on_new_connection(
    target: &Target,
    question: Question,
    handle: &ProbeHandle,
    dialer: &Dialer,
    sent: Instant,
) -> Outcome {
    let check = &target.check;
    let address = SocketAddr::new(
        target.backend.ip(),
        check.port.map_or(target.backend.port(), |port| port.0),
    );
    let connect = async {
        let stream = dialer.connect(address).await?;
        if target.cadence.is_worker {
            let every = KEEP_ALIVE_INTERVAL;
            SockRef::from(&stream)
                .set_tcp_keepalive(&TcpKeepalive::new().with_time(every).with_interval(every))?;
        }
        std::io::Result::Ok((Meter::new(&stream)?, stream))
    };
    let (meter, stream) = match timeout(check.fall_timeout().max(CONNECT_TIMEOUT), connect).await {
        Ok(Ok(connected)) => connected,
        Ok(Err(error)) => {
            let outcome = failed(&error);
            if matches!(outcome, Outcome::Answer(..)) {
                handle.liveness().on_heard(sent, None, Instant::now());
            }
            return outcome;
        }
        Err(_) => return Outcome::Nothing(None),
    };
    handle.liveness().on_heard(sent, Some(meter.read().rtt), Instant::now());
    handle.liveness().on_delivered();
    if check.kind == ProbeKind::Tcp {
        return Outcome::Answer(Health::new(State::Up, "accepts connections"), None);
    }
    let secure = match (check.kind, target.credentials.get(Duration::ZERO).await) {
        (ProbeKind::Https, Ok(credentials)) => Some(credentials.for_backend(address.ip())),
        (ProbeKind::Https, Err(error)) => {
            return Outcome::OwnFault(Health::new(State::Unknown, error));
        }
        _ => None,
    };
    let sender = secure.as_ref().map_or(Sender::Anonymous, |(it, _)| Sender::of(it));
    let exchange = async {
        let connection = Connection::open(stream, &address.to_string(), secure).await?;
        ask(target, question, connection, sender).await
    };
    let (health, connection) =
        exchange.await.unwrap_or_else(|error| (Health::new(State::Hung, error), None));
    Outcome::Answer(
        health,
        connection.map(|connection| Kept { connection, meter, opened: sent, sender }),
    )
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
            | libc::EADDRNOTAVAIL
            | libc::EACCES,
        ) => Outcome::Nothing(Some(error.kind().to_string())),
        _ => Outcome::OwnFault(Health::new(
            State::Unknown,
            format_args!("cannot open a socket: {error}"),
        )),
    }
}

/// Also returns the connection, if it can be used again.
async fn ask(
    Target { check, .. }: &Target,
    question: Question,
    mut connection: Connection,
    sender: Sender,
) -> anyhow::Result<(Health, Option<Connection>)> {
    if question == Question::Ping {
        let is_reusable = connection.ping(MAX_BODY).await?;
        return Ok((Health::new(State::Up, "answers"), is_reusable.then_some(connection)));
    }
    let (status, body) = connection.get(&check.path, MAX_BODY).await?;
    let denied = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    let has_credentials = sender == Sender::Identified;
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
    Ok((health, is_reusable.then_some(connection)))
}
