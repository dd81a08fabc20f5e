//! A connection as people see it, in `apilb connections` and in the log. The JSON is a contract.

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use lb_common::{
    layout::ConntrackEntry,
    tcp::{Phase, StateFlags},
    time::Instant,
};
use serde::Serialize;

use crate::config::{Forwarding, Name};

#[derive(Serialize)]
pub(crate) struct Row {
    /// `None` if it is no longer configured.
    pub service: Option<Name>,
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    pub backend: SocketAddr,
    /// Where the backend sees it come from.
    pub nat: SocketAddr,
    pub nat_port: u16,
    pub forwarding: Forwarding,
    pub state: &'static str,
    /// Whether it is known only from a peer.
    pub replica: bool,
    /// Whether it goes straight to its backend, and is only tracked.
    pub guarded: bool,
    pub opened: String,
    pub age_seconds: f64,
    pub idle_seconds: f64,
}

impl Row {
    pub(crate) fn new(connection: &ConntrackEntry, service: Option<Name>, now: Instant) -> Self {
        let age = Duration::from(now.since(connection.opened));
        let idle = connection.seq.map(|seq| Duration::from(now.since(seq.last_seen)));
        let seconds = |time: Duration| (time.as_secs_f64() * 1000.0).round() / 1000.0;
        Self {
            service,
            client: connection.client(),
            frontend: connection.frontend(),
            backend: connection.backend_address(),
            nat: connection.snat_source(),
            nat_port: connection.snat_source().port(),
            forwarding: if connection.state.contains(StateFlags::DIRECT) {
                Forwarding::Direct
            } else {
                Forwarding::Nat
            },
            state: match connection.state.phase() {
                Phase::SynSent | Phase::SynReceived => "opening",
                Phase::Established => "established",
                Phase::Reset => "reset",
                Phase::Closed => "closed",
                Phase::Aborted => "aborted",
                Phase::Free | Phase::Busy => "forgotten",
            },
            replica: connection.state.contains(StateFlags::REPLICA),
            guarded: connection.state.is_guarded(),
            opened: timestamp(age),
            age_seconds: seconds(age),
            idle_seconds: seconds(idle[0].min(idle[1])),
        }
    }
}

/// The time `ago` before now, in RFC 3339.
pub(crate) fn timestamp(ago: Duration) -> String {
    humantime::format_rfc3339_millis(SystemTime::now() - ago).to_string()
}
