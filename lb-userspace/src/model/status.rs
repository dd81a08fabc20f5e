//! What `apilb status` shows. The JSON is a contract: add fields, but change none.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    config::{Algorithm, Forwarding, Mode, Name, Profile},
    error,
    model::{
        health::{Cause, ClientPath, ProbeTimes, State},
        sources,
        vip::VipStatus,
    },
};

#[derive(Deserialize, Serialize)]
pub(crate) struct Status {
    pub version: String,
    pub interfaces: Vec<Interface>,
    /// The loopback interface and pods' veths, through which local clients are balanced.
    #[serde(default)]
    pub local_interfaces: Vec<String>,
    /// The interfaces that take no clients, and through which replies may pass.
    #[serde(default)]
    pub transit_interfaces: Vec<String>,
    #[serde(default)]
    pub pin_dir: PathBuf,
    pub services: Vec<Service>,
    /// Established, those of removed services included.
    pub connections: u64,
    pub max_connections: u32,
    #[serde(default)]
    pub profile: Profile,
    /// By the way they went.
    pub packets: BTreeMap<String, u64>,
    /// Answered with a RST, by reason.
    pub refused: BTreeMap<String, u64>,
    /// By reason.
    pub dropped: BTreeMap<String, u64>,
    /// The connections that this agent has reset, by cause.
    #[serde(default)]
    pub resets: BTreeMap<String, u64>,
    /// Ids in the kernel, by name.
    pub programs: BTreeMap<String, u32>,
    /// The other apilb nodes.
    pub peers: BTreeSet<IpAddr>,
    /// `None` unless the config has `vip`.
    #[serde(default)]
    pub vip: Option<VipStatus>,
    /// `None` unless connections are replicated.
    #[serde(default)]
    pub replication: Option<Replication>,
    /// Whether this node has just started, and waits for its peers' connections.
    #[serde(default)]
    pub catching_up: bool,
    /// Reports for the peers and the connection log that found no room.
    #[serde(default)]
    pub lost_events: u64,
    /// Whether the agent's loop has stopped, so that all but the counters may be out of date.
    #[serde(default)]
    pub stale: bool,
    /// The longest time that an event has waited, from being due until the loop had finished with it.
    #[serde(default)]
    pub longest_pause_seconds: f64,
    /// What the agent's workers have been waiting for, for over a second.
    #[serde(default)]
    pub waiting_for: Vec<String>,
    /// `None` unless the last reload was refused.
    #[serde(default)]
    pub refused_reload: Option<RefusedReload>,
    /// The parts of the stored state that this release could not read.
    #[serde(default)]
    pub not_understood: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct RefusedReload {
    /// Why the last reload was refused.
    pub error: String,
    /// When the first reload since the last good one was refused, in RFC 3339.
    pub since: String,
}

impl RefusedReload {
    pub(crate) fn warning(&self) -> String {
        format!(
            "the last reload was refused, so the running config is not the file's, and the next start may fail: {}",
            error::one_line(&self.error)
        )
    }
}

/// The warning of a status whose snapshot has this age.
pub(crate) fn stale_warning(age: Duration) -> String {
    format!("{STALE}; it last ran {} s ago", age.as_secs())
}

pub(crate) const NO_ROOM_TO_GUARD: &str = "the table is three quarters full, so further straight connections are not guarded; raise `max-connections`";

const STALE: &str = "the status is stale, since the agent's loop has stopped";

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Replication {
    pub peers: Vec<Peer>,
    /// Starts and ends of connections.
    pub sent: u64,
    pub received: u64,
    /// Received connections that have no frontend here, no room, or a rival.
    pub skipped: u64,
    /// Conversations with whoever lacks the key, or is no peer.
    pub refused: u64,
    /// Why this node does not listen.
    pub problem: Option<String>,
}

impl Replication {
    /// These come and go with the peers, and are logged where they arise.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.problem.clone());
        for Peer { address, problem, ports_overlap, without_room, .. } in &self.peers {
            warnings.extend(
                problem.iter().map(|problem| format!("cannot replicate to {address}: {problem}")),
            );
            warnings.extend((*without_room > 0).then(|| {
                format!("some connections of {address} found no room here, and would not survive a move of the VIP; raise `max-connections`")
            }));
            warnings.extend(ports_overlap.then(|| {
                format!("{address} takes some of the same NAT ports; give every node the same `peers` and `nat-ports`")
            }));
        }
        warnings
    }
}

#[derive(Clone, Deserialize, Serialize)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub(crate) struct Peer {
    pub address: IpAddr,
    pub sending: bool,
    pub receiving: bool,
    /// Whether its whole table has come.
    pub caught_up: bool,
    /// Whether its slice of the NAT ports overlaps ours.
    pub ports_overlap: bool,
    /// Whether it says that its clients get through to no backend of some service.
    #[serde(default)]
    pub blocked: bool,
    /// Whether it says that it has its config's `vip`. `None` if it has not said.
    #[serde(default)]
    pub holds_vip: Option<bool>,
    /// How many of its connections found no room here, until a full sync has brought them all.
    #[serde(default)]
    pub without_room: u64,
    /// Why we are not sending.
    pub problem: Option<String>,
}

impl Peer {
    pub(crate) fn is_in_step(&self) -> bool {
        self.sending && self.receiving && self.caught_up
    }

    pub(crate) fn new(address: IpAddr) -> Self {
        Self {
            address,
            sending: false,
            receiving: false,
            caught_up: false,
            ports_overlap: false,
            blocked: false,
            holds_vip: None,
            without_room: 0,
            problem: None,
        }
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Interface {
    pub name: String,
    /// Never `auto`.
    pub datapath: Mode,
    /// Why it is not XDP.
    pub note: Option<String>,
    /// Absent from an older agent's answer.
    #[serde(default)]
    pub other_programs: Vec<OtherProgram>,
}

/// Somebody else's program or tc filter on one of our interfaces.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(crate) struct OtherProgram {
    /// `xdp`, `ingress` or `egress`.
    pub hook: String,
    pub name: String,
    /// Its id in the kernel, if it is eBPF.
    pub id: Option<u32>,
    /// Whether it sees packets before we do.
    pub ahead: bool,
}

#[derive(Deserialize, Serialize)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub(crate) struct Service {
    pub name: Name,
    pub source: Name,
    /// With `:PORT` expanded.
    pub frontends: Vec<SocketAddr>,
    /// Those of them that translate from their own address, which this host does not have now.
    #[serde(default)]
    pub standby_frontends: Vec<SocketAddr>,
    /// Those of them whose address this host has.
    #[serde(default)]
    pub held_frontends: Vec<SocketAddr>,
    /// Those of them whose interface could not be attached to.
    #[serde(default)]
    pub unattached_frontends: Vec<SocketAddr>,
    /// Whether a frontend has a backend for a new connection. With no frontends: whether any would do.
    #[serde(default)]
    pub serving: bool,
    #[serde(default)]
    pub guard: bool,
    /// Whether remote clients get through to none of those backends.
    #[serde(default)]
    pub blocked: bool,
    pub algorithm: Algorithm,
    pub sticky: bool,
    pub backends: Vec<Backend>,
    /// No longer listed, but still with connections.
    pub removed_backends: Vec<RemovedBackend>,
}

impl Service {
    /// Names that cause of not `serving` which is no fault of the backends.
    fn check_frontends(&self) -> Result<()> {
        ensure!(
            self.serving || self.guard || !self.frontends.is_empty(),
            "service `{}` has no frontend on this host, and so no usable backend",
            self.name
        );
        Ok(())
    }

    fn check_attached(&self) -> Result<()> {
        let Some(frontend) = self.unattached_frontends.first() else { return Ok(()) };
        bail!("the agent is not attached to the interface of {frontend}")
    }
}

#[derive(Deserialize, Serialize)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub(crate) struct Backend {
    pub address: SocketAddr,
    pub state: State,
    pub reason: String,
    /// When the agent saw it enter that state, in RFC 3339.
    #[serde(default)]
    pub since: String,
    /// Whether it counts as up only because it denied an anonymous probe.
    pub readiness_unknown: bool,
    /// Whether the operator has stopped its new connections.
    pub draining: bool,
    pub weight: u32,
    /// Whether it is on this host.
    pub local: bool,
    pub connections: u32,
    /// The straight connections to it that `guard` tracks.
    #[serde(default)]
    pub guarded: u32,
    pub connections_total: u64,
    #[serde(default)]
    pub backup: bool,
    /// Whether it gets new connections now.
    #[serde(default)]
    pub in_pool: bool,
    #[serde(default)]
    pub client_path: ClientPath,
    /// What new connections of remote clients get.
    #[serde(default)]
    pub forwarding: Forwarding,
    /// Why they get NAT, from some frontend or from all, though the service asks for direct return.
    #[serde(default)]
    pub forwarding_reason: Option<String>,
    /// When the connections that a drain leaves are reset, in RFC 3339.
    #[serde(default)]
    pub drain_deadline: Option<String>,
    /// SYNs that it rejected, and that were sent again unseen.
    #[serde(default)]
    pub retried_syns: u64,
    #[serde(default)]
    pub unanswered_syns: u64,
    /// Its connections that this agent has reset, by cause.
    #[serde(default)]
    pub resets: BTreeMap<String, u64>,
    #[serde(default)]
    pub probe_times: ProbeTimes,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct RemovedBackend {
    pub address: SocketAddr,
    pub connections: u32,
    #[serde(default)]
    pub guarded: u32,
}

/// A count for every cause, by its name.
pub(crate) fn by_cause(count: impl Fn(Cause) -> u64) -> BTreeMap<String, u64> {
    Cause::ALL.into_iter().map(|cause| (cause.to_string(), count(cause))).collect()
}

/// One peer's answer to a command.
#[derive(Deserialize, Serialize)]
pub(crate) struct PeerAnswer<T> {
    pub peer: IpAddr,
    pub answer: Result<T, String>,
}

impl Status {
    /// Fails if the agent's loop has stopped.
    pub(crate) fn check_live(&self) -> Result<()> {
        ensure!(!self.stale, STALE);
        Ok(())
    }

    /// Fails unless this node can serve each of these services, or with none named, any.
    pub(crate) fn check_ready(&self, names: &[Name]) -> Result<()> {
        self.check_live()?;
        ensure!(!self.services.is_empty(), "there is no service");
        ensure!(!self.interfaces.is_empty(), "the agent is on no interface");
        ensure!(!self.catching_up, "it is catching up with its peers");
        for name in names {
            // A recovered service has lost its name, so it may be the one that is meant.
            let is_named = self.services.iter().any(|service| service.name == *name);
            let is_meant = |service: &&Service| {
                if is_named {
                    service.name == *name
                } else {
                    service.source == sources::recovered()
                }
            };
            let mut found = self.services.iter().filter(is_meant).peekable();
            ensure!(found.peek().is_some(), "there is no service `{name}`");
            for service in found {
                service.check_frontends()?;
                ensure!(service.serving, "service `{name}` has no usable backend");
                service.check_attached()?;
                ensure!(
                    !self.yields(service),
                    "clients get through to no backend of service `{name}`"
                );
            }
        }
        self.services.iter().map(Service::check_frontends).reduce(Result::or).unwrap_or(Ok(()))?;
        ensure!(
            self.services.iter().any(|service| service.serving),
            "no service has a usable backend"
        );
        ensure!(
            self.services.iter().any(|service| service.serving && !self.yields(service)),
            "clients get through to no backend"
        );
        let usable =
            self.services.iter().filter(|service| service.serving && !self.yields(service));
        usable.map(Service::check_attached).reduce(Result::or).unwrap_or(Ok(()))
    }

    /// Whether clients do not get through here, and might on another node. If all nodes gave the VIP
    /// up, their own clients and the open connections would lose it too.
    fn yields(&self, service: &Service) -> bool {
        let may_do_better = |peer: &Peer| peer.receiving && !peer.blocked;
        service.blocked
            && self.replication.as_ref().is_none_or(|it| it.peers.iter().any(may_do_better))
    }

    /// The name of the service that has this frontend, or else that guards this backend.
    pub(crate) fn service_of(&self, destination: SocketAddr) -> Option<&Name> {
        let guards =
            |it: &&Service| it.guard && it.backends.iter().any(|it| it.address == destination);
        let balancing = self.services.iter().find(|it| it.frontends.contains(&destination));
        balancing.or_else(|| self.services.iter().find(guards)).map(|service| &service.name)
    }

    /// The connections to a backend, over all services.
    pub(crate) fn connections_to(&self, address: SocketAddr) -> u32 {
        let of_service = |service: &Service| {
            let listed =
                service.backends.iter().map(|backend| (backend.address, backend.connections));
            let removed = service
                .removed_backends
                .iter()
                .map(|backend| (backend.address, backend.connections));
            listed
                .chain(removed)
                .filter(|(backend, _)| *backend == address)
                .map(|(_, count)| count)
                .sum::<u32>()
        };
        self.services.iter().map(of_service).sum()
    }
}
