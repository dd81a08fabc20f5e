//! The public names of release 0.1.0 that have since changed. Nothing in apilb uses them.
//!
//! A field cannot have an alias, so a struct with a renamed field is kept whole. It has the bytes of
//! layout version 1. `tests/released.rs` uses every name of that release.

#![expect(deprecated, reason = "these names refer to each other")]
#![expect(missing_docs, reason = "each deprecation note leads to the documented name")]

use core::net::SocketAddr;

use bytemuck::{Pod, Zeroable, must_cast};

use crate::{
    layout::{GlobalSettings, RoleFlags, Verb},
    net::{Hop, Mac, Port, Tuple},
    ports::Ports,
    tcp::{SeqState, Side, State, StateFlags, SynReply, TcpFields, TcpFlags, Tracker},
    time::{Instant, Ticks},
};

#[deprecated = "use `GlobalSettings`"]
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    pub slots: u32,
    pub max_connections: u32,
    pub kin_ports: Ports,
    pub node_ports: Ports,
    pub shared_ports: Ports,
    pub nat_addresses: [u32; 2],
    pub local_clients: u16,
    pub has_standby: u16,
    pub cgroup: u64,
    pub reported: u32,
    pub mark: u32,
    pub hop_epoch: u32,
    pub frozen_at: Instant,
}

impl Settings {
    pub const FREEZE: Ticks = GlobalSettings::FREEZE_TIMEOUT;
}

#[deprecated = "use `InterfaceInfo`"]
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Interface {
    pub mac: Mac,
    pub xdp: u8,
    pub inner: u8,
    pub mtu: u32,
}

#[deprecated = "use `RoleFlags`"]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Roles(pub u32);

impl Roles {
    pub const BACKEND: u32 = RoleFlags::BACKEND.bits();
    pub const SHARING: u32 = RoleFlags::SNAT_TO_VIP.bits();
    pub const STANDBY: u32 = RoleFlags::STANDBY.bits();
    pub const KIN: u32 = RoleFlags::PEER_SOURCE.bits();
    pub const NAT_SOURCE: u32 = RoleFlags::SNAT_SOURCE.bits();

    pub const fn has(self, role: u32) -> bool {
        self.0 & role != 0
    }
}

#[deprecated = "use `ConntrackEntry`"]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Connection {
    pub state: State,
    pub backend: u16,
    pub handshake: u16,
    pub tuples: [Tuple; 2],
    pub marks: [Marks; 2],
    pub client_hop: Hop,
    pub hop_epoch: u32,
    pub opened: Instant,
}

impl Connection {
    pub fn client(&self) -> SocketAddr {
        self.tuples[Side::Client as usize].sender().into()
    }

    pub fn frontend(&self) -> SocketAddr {
        self.tuples[Side::Client as usize].receiver().into()
    }

    pub fn nat(&self) -> SocketAddr {
        self.tuples[Side::Backend as usize].receiver().into()
    }

    pub fn server(&self) -> SocketAddr {
        self.tuples[Side::Backend as usize].sender().into()
    }
}

#[deprecated = "use `SavedSyn`"]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Handshake {
    pub slot: u32,
    pub state: State,
    pub word: u32,
    pub options: [u32; 10],
    pub hops: u16,
    pub retries: u16,
}

#[deprecated = "use `AgentCommand` and `Verb`"]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Command {
    pub verb: u32,
    pub slot: u32,
    pub connection: Connection,
}

impl Command {
    pub const ABORT: u32 = Verb::Abort as u32;
    pub const RELEASE: u32 = Verb::Release as u32;
    pub const INSERT: u32 = Verb::Insert as u32;
    pub const REFRESH: u32 = Verb::Refresh as u32;
}

#[deprecated = "use `TcpFlags`"]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Flags(pub u8);

impl Flags {
    pub const FIN: u8 = TcpFlags::FIN.bits();
    pub const SYN: u8 = TcpFlags::SYN.bits();
    pub const RST: u8 = TcpFlags::RST.bits();
    pub const ACK: u8 = TcpFlags::ACK.bits();

    pub const fn any(self, flags: u8) -> bool {
        self.0 & flags != 0
    }

    pub const fn opens(self) -> bool {
        TcpFlags::from_bits_retain(self.0).is_initial_syn()
    }

    pub const fn is_valid(self) -> bool {
        TcpFlags::from_bits_retain(self.0).is_valid()
    }
}

#[deprecated = "use `SynReply`"]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Answer {
    Acceptance,
    Refusal,
    Challenge,
    Stray,
}

#[deprecated = "use `TcpFields`"]
#[derive(Clone, Copy, Debug)]
pub struct Control {
    pub sequence: u32,
    pub acknowledged: u32,
    pub payload: u32,
    pub flags: Flags,
}

impl Control {
    #[inline]
    const fn fields(&self) -> TcpFields {
        let flags = TcpFlags::from_bits_retain(self.flags.0);
        TcpFields::new(self.sequence, self.acknowledged, self.payload, flags)
    }

    #[inline]
    pub const fn answer_to(&self, first_byte: u32) -> Answer {
        match self.fields().as_syn_reply(first_byte) {
            SynReply::SynAck => Answer::Acceptance,
            SynReply::Refused => Answer::Refusal,
            SynReply::ChallengeAck => Answer::Challenge,
            SynReply::StrayRst => Answer::Stray,
        }
    }

    #[inline]
    pub fn end(&self) -> u32 {
        self.fields().next_seq()
    }

    #[inline]
    pub fn reset(&self) -> Self {
        let TcpFields { seq, ack, payload_len, flags, .. } = self.fields().rst_reply();
        Self { sequence: seq, acknowledged: ack, payload: payload_len, flags: Flags(flags.bits()) }
    }
}

#[deprecated = "use `SeqState`"]
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Marks {
    pub end: u32,
    pub acknowledged: u32,
    pub seen: Instant,
}

impl Marks {
    #[inline]
    pub fn after(segment: &Control, now: Instant) -> Self {
        must_cast(SeqState::after(&segment.fields(), now))
    }
}

#[deprecated = "use `Tracker`"]
#[derive(Clone, Copy, Debug)]
pub struct Track {
    pub state: State,
    pub own: Marks,
    pub peer: Marks,
}

impl Track {
    #[inline]
    pub fn advance(&mut self, side: Side, segment: &Control, now: Instant) -> bool {
        let (sender, receiver) = (must_cast(self.own), must_cast(self.peer));
        let mut tracker = Tracker { state: self.state, sender, receiver };
        let forward = tracker.on_segment(side, &segment.fields(), now);
        let (own, peer) = (must_cast(tracker.sender), must_cast(tracker.receiver));
        *self = Self { state: tracker.state, own, peer };
        forward
    }
}

impl State {
    #[deprecated = "use `StateFlags::BOTH_FINS`"]
    pub const BOTH_FINS: u32 = StateFlags::BOTH_FINS.bits();
    #[deprecated = "use `StateFlags::RST_UNVERIFIED`"]
    pub const DOUBTED: u32 = StateFlags::RST_UNVERIFIED.bits();
    #[deprecated = "use `StateFlags::LOCAL_BACKEND`"]
    pub const LOCAL: u32 = StateFlags::LOCAL_BACKEND.bits();
    #[deprecated = "use `StateFlags::QUEUED`"]
    pub const QUEUED: u32 = StateFlags::QUEUED.bits();
    #[deprecated = "use `StateFlags::REOPENING`"]
    pub const REOPENING: u32 = StateFlags::REOPENING.bits();
    #[deprecated = "use `StateFlags::CHALLENGE_ACK_SEEN`"]
    pub const CHALLENGED: u32 = StateFlags::CHALLENGE_ACK_SEEN.bits();
    #[deprecated = "use `StateFlags::LOCAL_CLIENT`"]
    pub const INNER: u32 = StateFlags::LOCAL_CLIENT.bits();
    #[deprecated = "use `Mode::PortReservation`"]
    pub const OWN: u32 = StateFlags::PORT_RESERVATION.bits();
    #[deprecated = "use `Mode::SnatToVip`"]
    pub const SHARED: u32 = StateFlags::SNAT_TO_VIP.bits();
    #[deprecated = "use `StateFlags::REPLICA`"]
    pub const REPLICA: u32 = StateFlags::REPLICA.bits();
    #[deprecated = "use `StateFlags::RESET_BY_BACKEND`"]
    pub const RESET_BY_BACKEND: u32 = StateFlags::RESET_BY_BACKEND.bits();

    #[deprecated = "use `StateFlags::fin`"]
    pub const fn fin(side: Side) -> u32 {
        StateFlags::fin(side).bits()
    }

    #[deprecated = "use `contains`"]
    pub const fn has(self, flags: u32) -> bool {
        self.0 & flags == flags
    }

    #[deprecated = "use `intersects`"]
    pub const fn has_any(self, flags: u32) -> bool {
        self.0 & flags != 0
    }

    #[deprecated = "use `state | flags`"]
    pub const fn with(self, flags: u32) -> Self {
        Self(self.0 | flags)
    }

    #[deprecated = "use `state - flags`"]
    pub const fn without(self, flags: u32) -> Self {
        Self(self.0 & !flags)
    }

    #[deprecated = "use `allows_fast_path`"]
    pub const fn is_plain(self) -> bool {
        self.allows_fast_path()
    }
}

impl Side {
    #[deprecated = "use `opposite`"]
    pub const fn peer(self) -> Self {
        self.opposite()
    }
}

impl Ports {
    #[deprecated = "use `contains`"]
    pub const fn contain(self, port: Port) -> bool {
        self.contains(port)
    }
}

#[cfg(feature = "user")]
crate::pod::pod!(Connection, Handshake, Interface, Roles, Settings);
