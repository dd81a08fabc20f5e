//! The segments that the agent sends on a connection, each to one end in the name of the other.

use std::net::{IpAddr, SocketAddr};

use etherparse::{PacketBuilder, PacketBuilderStep, TcpHeader};
use lb_common::{
    layout::{ConntrackEntry, HalfOpen},
    net::{Hop, Mac, Tuple},
    tcp::{Side, StateFlags},
};

use crate::plan::{Reach, survey::is_unheard};

const HOP_LIMIT: u8 = 64;
/// Upper bound on what an end may have sent beyond the other's last ACK, for that ACK to be trusted.
const MAX_IN_FLIGHT: u32 = 1 << 24;

/// An IP packet, and the way that it takes.
pub(crate) struct Segment {
    pub(super) from: IpAddr,
    pub(super) to: IpAddr,
    pub(super) packet: Vec<u8>,
    pub(super) way: Way,
    /// Whether it is from [`End::prompt`], and so works only if its answer comes to this node.
    pub is_prompt: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Way {
    Link(Hop),
    /// By the route for its source and destination, and also to a hop that may be outdated.
    Routed(Option<Hop>),
    /// To a socket of this host, even if the host has lost that socket's address.
    Loopback,
    /// As if it arrived on the interface by which the hop's own segments leave. So it meets the NAT
    /// of netfilter, or of a CNI, as the backend's segments do.
    Inbound(Hop),
}

impl Way {
    /// The way of the clients' segments, past this host's firewall. A routed segment reaches a local
    /// backend as if by its address's interface, to which its socket may be bound.
    fn to_backend(reach: Reach) -> Self {
        match reach {
            Reach::Remote { hop, .. } if hop.neighbour != Mac::UNKNOWN => Self::Link(hop),
            _ => Self::Routed(None),
        }
    }
}

impl Segment {
    /// The RST that has a backend drop a half-open socket.
    pub(crate) fn clearing(socket: &HalfOpen, reach: Reach) -> Self {
        Self::answering(
            socket.reply,
            Way::to_backend(reach),
            socket.next_seq,
            PacketBuilderStep::rst,
            &[],
        )
    }

    /// The test with this number of the direct port `to`, padded to an IP packet of `length`.
    pub(crate) fn direct_test(
        from: IpAddr,
        to: SocketAddr,
        number: u32,
        length: u16,
        reach: Reach,
    ) -> Self {
        let tuple = Tuple::new(&to.into(), &SocketAddr::new(from, to.port()).into());
        let build = |padding: &[u8]| {
            Self::answering(tuple, Way::to_backend(reach), 0, |tcp| tcp.ack(number), padding)
        };
        build(&vec![0; usize::from(length).saturating_sub(build(&[]).packet.len())])
    }

    /// A segment for the sender of `tuple`.
    fn answering(
        tuple: Tuple,
        way: Way,
        sequence: u32,
        flags: impl FnOnce(PacketBuilderStep<TcpHeader>) -> PacketBuilderStep<TcpHeader>,
        payload: &[u8],
    ) -> Self {
        let (from, to) = (SocketAddr::from(tuple.receiver()), SocketAddr::from(tuple.sender()));
        let wide = |address: IpAddr| bytemuck::cast(lb_common::net::Address::from(address));
        let ip = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
            }
            (from, to) => PacketBuilder::ipv6(wide(from), wide(to), HOP_LIMIT),
        };
        let mut packet = Vec::new();
        // A firewall on the way takes the window for the other end's, and must not see it closed.
        let tcp = flags(ip.tcp(from.port(), to.port(), sequence, u16::MAX));
        tcp.write(&mut packet, payload).expect("it fits an IP packet");
        Self { from: from.ip(), to: to.ip(), packet, way, is_prompt: false }
    }
}

/// One end of a connection.
pub(crate) struct End {
    entry: ConntrackEntry,
    side: Side,
    way: Way,
}

impl End {
    /// Its segments go the way of the replies, if `hop_epoch` still holds.
    pub(crate) fn client(&entry: &ConntrackEntry, hop_epoch: u32) -> Self {
        if entry.state.is_guarded() {
            return Self::guarded_client(entry);
        }
        let way = match entry.client_hop {
            // That hop leads to the entry node.
            _ if entry.handed_over_to().is_some() => Way::Routed(None),
            hop if hop.interface == Hop::LOOPBACK.interface => Way::Loopback,
            hop if hop.neighbour == Mac::UNKNOWN => Way::Routed(None),
            hop if ConntrackEntry::is_hop_current(entry.hop_epoch, hop_epoch) => Way::Link(hop),
            hop => Way::Routed(Some(hop)),
        };
        Self { entry, side: Side::Client, way }
    }

    fn guarded_client(mut entry: ConntrackEntry) -> Self {
        let hop = entry.client_hop;
        if hop.neighbour == Mac::UNKNOWN {
            // The way out is a tunnel, which takes no frame. Netfilter undoes its NAT at the output too.
            return Self { entry, side: Side::Client, way: Way::Routed(None) };
        }
        // Ingress gives the client its own port back, if it has got another.
        entry.tuples[0] = entry.tuples[1].reversed();
        Self { entry, side: Side::Client, way: Way::Inbound(hop) }
    }

    pub(crate) fn backend(&entry: &ConntrackEntry, reach: Reach) -> Self {
        Self { entry, side: Side::Backend, way: Way::to_backend(reach) }
    }

    /// Tells the end that the connection is over.
    ///
    /// A RST must carry the number that the end acknowledged last. If the end has moved on, its next
    /// segment draws a RST from the datapath. If that number is not known, the end is prompted.
    pub(crate) fn resets(&self) -> Vec<Segment> {
        if self.entry.state.contains(StateFlags::REPLICA) || is_unheard(&self.entry, self.side) {
            return vec![self.prompt()];
        }
        // The second number is right if the end's last acknowledgement was lost.
        let mut numbers = vec![
            self.entry.seq[self.side as usize].last_ack,
            self.entry.seq[self.side.opposite() as usize].next_seq,
        ];
        numbers.dedup();
        numbers
            .into_iter()
            .map(|number| self.segment(number, PacketBuilderStep::rst, &[]))
            .collect()
    }

    /// Tells a guarded client whose SYN has had no answer that none will come.
    pub(crate) fn refusal(&self) -> Segment {
        let isn_plus_one = self.entry.seq[self.side as usize].next_seq;
        self.segment(0, |tcp| tcp.rst().ack(isn_plus_one), &[])
    }

    /// A SYN-ACK, which any socket answers with a challenge ACK.
    pub(crate) fn prompt(&self) -> Segment {
        Segment { is_prompt: true, ..self.segment(0, |tcp| tcp.syn().ack(0), &[]) }
    }

    /// Asks whether the end still has the connection. It answers with an ACK, or else with a RST that
    /// the other end accepts. The segment lies below the window, so it renews none of the end's timers.
    pub(crate) fn keep_alive(&self) -> Segment {
        self.below_window(&[])
    }

    /// The same with one old byte, since Linux answers an empty one only twice a second. The end would
    /// take the byte as data if the number were wrong, so it is left out unless both ends agree.
    pub(crate) fn urgent_keep_alive(&self) -> Segment {
        let (own, other) =
            (self.entry.seq[self.side as usize], self.entry.seq[self.side.opposite() as usize]);
        let is_sure = !self.entry.state.contains(StateFlags::REPLICA)
            && !is_unheard(&self.entry, self.side)
            && other.next_seq.wrapping_sub(own.last_ack) < MAX_IN_FLIGHT;
        self.below_window(if is_sure { &[0] } else { &[] })
    }

    /// An ACK of what a connecting client never sent, `offset` beyond its SYN. A real client echoes
    /// that number in a RST (RFC 9293, section 3.10.7.3), and Linux then repeats its SYN at once.
    pub(crate) fn challenge(&self, offset: u32) -> Segment {
        let number = self.entry.seq[self.side as usize].next_seq.wrapping_add(offset);
        self.segment(0, |tcp| tcp.ack(number), &[])
    }

    fn below_window(&self, payload: &[u8]) -> Segment {
        let (own, other) = (self.entry.seq[self.side as usize], self.side.opposite());
        let ack = if is_unheard(&self.entry, other) {
            own.next_seq
        } else {
            self.entry.seq[other as usize].last_ack
        };
        // A stateful firewall drops a segment that is far from the window.
        let expected = if is_unheard(&self.entry, self.side) {
            self.entry.seq[other as usize].next_seq
        } else {
            own.last_ack
        };
        let sequence = expected.wrapping_sub(1 + u32::from(!payload.is_empty()));
        self.segment(sequence, |tcp| tcp.ack(ack), payload)
    }

    fn segment(
        &self,
        sequence: u32,
        flags: impl FnOnce(PacketBuilderStep<TcpHeader>) -> PacketBuilderStep<TcpHeader>,
        payload: &[u8],
    ) -> Segment {
        Segment::answering(self.entry.wire_tuple(self.side), self.way, sequence, flags, payload)
    }
}
