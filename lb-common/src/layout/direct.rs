//! Direct return. The *entry node* selects a backend, and hands the client's segments over to a
//! *direct port* of that backend's node, which answers the client and reports to the entry node.

use bytemuck::{Pod, Zeroable};

use crate::{
    net::{Address, Endpoint, Port, Tuple},
    ports::Ports,
    tcp::{TcpFields, TcpFlags},
};

/// The ports that direct return uses. They lie above Linux's ephemeral ports and Kubernetes' node ports.
///
/// A direct port is even. The odd one above it takes the same segments, and also has the backend's
/// node confirm that their connection is established.
pub const DIRECT_PORTS: Ports = Ports { first: 61_000, count: 1000 };
/// Upper bound on one node's direct ports.
pub const MAX_DIRECT_PORTS: u32 = DIRECT_PORTS.count as u32 / 2;
/// Upper bound on the direct ports of other nodes that one node hands over to.
pub const MAX_DIRECT_ROUTES: u32 = 1024;
/// Upper bound on the tests of those routes that await an answer.
pub const MAX_DIRECT_TESTS: u32 = 16 * MAX_DIRECT_ROUTES;

/// An entry node's secret, which a [`Report`] must show.
pub type Token = [u32; 2];

/// What one of this node's direct ports stands for: an entry node, a frontend and a local backend.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct DirectPort {
    /// The backend's address, which segments are handed over to. Zero while the port is free.
    pub address: Address,
    /// What the clients connect to.
    pub frontend: Endpoint,
    /// The entry node's address.
    pub entry_node: Address,
    /// The entry node's token.
    pub token: Token,
    /// The length of the longest IP packet that the entry node takes from a client.
    pub mtu: u32,
    /// The index of the backend.
    pub backend: u16,
    /// 1 if the port takes new connections.
    pub is_open: u16,
}

impl DirectPort {
    /// The index of a port, or of the odd one above it. Out of range for any other port.
    #[inline]
    pub const fn index(port: Port) -> u32 {
        port.number().wrapping_sub(DIRECT_PORTS.first) as u32 / 2
    }

    /// The direct port that a segment to `port` is handed over to.
    #[inline]
    pub const fn even(port: Port) -> Port {
        Port(port.0 & !Port::new(1).0)
    }

    /// The port at which a segment for the direct port `port` asks for a confirmation.
    #[inline]
    pub const fn asking(port: Port) -> Port {
        Port(port.0 | Port::new(1).0)
    }
}

/// The key of a [`DirectRoute`].
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct DirectRouteKey {
    /// The frontend's address.
    pub address: Address,
    /// The frontend's port.
    pub port: Port,
    /// The index of the backend.
    pub backend: u16,
}

/// The direct port at which a backend's node takes a frontend's segments from this node.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct DirectRoute {
    /// The direct port.
    pub port: Port,
    /// 1 if new connections take the route.
    pub is_usable: u16,
    /// The address of this node that reports go to, kept for the next agent.
    pub entry_node: Address,
}

/// What the backend's node tells the entry node of one of the backend's segments.
///
/// It travels as the payload of a RST, which no stack answers, from a direct port to the same port of
/// the entry node. Numbers are in network byte order.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Report {
    /// The entry node's token.
    pub token: Token,
    /// The tuple that the client sends.
    pub tuple: Tuple,
    seq: u32,
    ack: u32,
    payload_len: u32,
    /// The TCP flags, whether this is a confirmation, and two zeros.
    flags: [u8; 4],
}

impl Report {
    /// The length of a report in 32-bit words.
    pub const WORDS: usize = size_of::<Self>() / 4;

    /// Stores the fields of the backend's segment.
    #[inline]
    pub fn set_fields(&mut self, fields: &TcpFields) {
        (self.seq, self.ack) = (fields.seq.to_be(), fields.ack.to_be());
        self.payload_len = fields.payload_len.to_be();
        self.flags = [fields.flags.bits(), fields.is_confirmation().into(), 0, 0];
    }

    /// The fields of the backend's segment.
    #[inline]
    pub fn fields(&self) -> TcpFields {
        let [seq, ack, length] = [self.seq, self.ack, self.payload_len].map(u32::from_be);
        TcpFields::new(seq, ack, length, TcpFlags::from_bits_retain(self.flags[0]))
            .confirming(self.flags[1] != 0)
    }
}

/// What has come back for a test of a [`DirectRoute`].
///
/// A test is an ACK between two equal direct ports. Its acknowledgement number is its key in the
/// `DIRECT_TESTS` map, and comes back as the sequence number of a RST.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct TestAnswer(u32);

impl TestAnswer {
    /// Nothing yet.
    pub const NONE: Self = Self(0);
    /// The backend's node has reported the RST.
    pub const REPORTED: Self = Self(1);
    /// The RST is that of a closed port, so no datapath takes the direct port.
    pub const CLOSED: Self = Self(2);
    /// Set in a test's number to have it reported from the frontend's address.
    pub const FROM_FRONTEND: u32 = 1;
}
