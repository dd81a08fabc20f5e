//! What conntrack reads of a TCP segment.

use bitflags::bitflags;
use bytemuck::NoUninit;

use super::{State, StateFlags};

/// The end of a connection that sent a segment.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Side {
    /// The end that connected. It sends in the original direction.
    Client = 0,
    /// The end that accepted. It sends in the reply direction.
    Backend = 1,
}

impl Side {
    /// The other end of the connection.
    pub const fn opposite(self) -> Self {
        match self {
            Self::Client => Self::Backend,
            Self::Backend => Self::Client,
        }
    }
}

/// The flags byte of a TCP header. Only the flags that conntrack reads have a name.
#[derive(Clone, Copy, Debug, Eq, NoUninit, PartialEq)]
#[repr(transparent)]
pub struct TcpFlags(u8);

bitflags! {
    impl TcpFlags: u8 {
        /// The sender has no more data.
        const FIN = 0x01;
        /// The sender opens the connection.
        const SYN = 0x02;
        /// The sender aborts the connection.
        const RST = 0x04;
        /// The acknowledgement number is valid.
        const ACK = 0x10;
    }
}

impl TcpFlags {
    /// Whether the segment is a client's first: a SYN with neither ACK nor RST.
    #[inline]
    pub const fn is_initial_syn(self) -> bool {
        self.difference(Self::FIN).intersection(Self::all()).bits() == Self::SYN.bits()
    }

    /// Whether the segment only acknowledges or carries data: an ACK with no SYN, FIN or RST.
    #[inline]
    pub const fn is_data_or_ack(self) -> bool {
        self.intersection(Self::all()).bits() == Self::ACK.bits()
    }

    /// Whether a TCP stack could have sent this combination of flags.
    #[inline]
    pub const fn is_valid(self) -> bool {
        if self.contains(Self::SYN) {
            !self.intersects(Self::FIN.union(Self::RST))
        } else {
            self.intersects(Self::ACK.union(Self::RST))
        }
    }
}

/// The fields of a segment that conntrack reads, in host byte order.
#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct TcpFields {
    /// The sequence number.
    pub seq: u32,
    /// The acknowledgement number.
    pub ack: u32,
    /// The number of bytes of data.
    pub payload_len: u32,
    /// The header's flags.
    pub flags: TcpFlags,
    is_confirmation: bool,
    padding: [u8; 2],
}

/// What a backend's segment says about a SYN.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SynReply {
    /// The backend accepts the SYN.
    SynAck,
    /// A RST that acknowledges the SYN: nothing listens.
    Refused,
    /// A challenge ACK (RFC 5961): the backend has another connection with this tuple, perhaps in
    /// `TIME_WAIT`.
    ChallengeAck,
    /// A RST that does not acknowledge the SYN.
    StrayRst,
}

impl TcpFields {
    /// Joins the fields.
    #[inline]
    pub const fn new(seq: u32, ack: u32, payload_len: u32, flags: TcpFlags) -> Self {
        Self { seq, ack, payload_len, flags, is_confirmation: false, padding: [0; 2] }
    }

    /// The same fields, as a confirmation or not.
    #[inline]
    pub const fn confirming(self, is_confirmation: bool) -> Self {
        Self { is_confirmation, ..self }
    }

    /// Whether this is no segment, but the word of the backend's node that the handshake is complete.
    #[inline]
    pub const fn is_confirmation(&self) -> bool {
        self.is_confirmation
    }

    /// The confirmation that answers this segment of a client's.
    #[inline]
    pub fn confirmation(&self) -> Self {
        Self::new(self.ack, self.next_seq(), 0, TcpFlags::ACK).confirming(true)
    }

    /// Whether the entry node must hear of this segment of a backend's, which has direct return.
    ///
    /// It must of the handshake and the close, and of an ACK that only answers a keep-alive.
    /// `state` and `last_ack`, the backend's, are from before the segment.
    #[inline]
    pub const fn needs_report(&self, state: State, last_ack: u32) -> bool {
        !self.flags.is_data_or_ack()
            || state.is_opening()
            || (self.payload_len == 0
                && (self.ack == last_ack || state.contains(StateFlags::CLIENT_FIN)))
    }

    /// Classifies a backend's segment as a reply to the SYN with the client's ISN.
    #[inline]
    pub const fn as_syn_reply(&self, isn_plus_one: u32) -> SynReply {
        // The backend may acknowledge data on the SYN too.
        let acks_syn =
            self.flags.contains(TcpFlags::ACK) && self.ack.wrapping_sub(isn_plus_one) < 1 << 16;
        match (self.flags.contains(TcpFlags::RST), acks_syn) {
            (true, true) => SynReply::Refused,
            (true, false) => SynReply::StrayRst,
            (false, true) if self.flags.contains(TcpFlags::SYN) => SynReply::SynAck,
            (false, _) => SynReply::ChallengeAck,
        }
    }

    /// The sequence number after this segment.
    #[inline]
    pub fn next_seq(&self) -> u32 {
        let flag = u32::from(self.flags.intersects(TcpFlags::SYN | TcpFlags::FIN));
        self.seq.wrapping_add(self.payload_len).wrapping_add(flag)
    }

    /// The ACK that a connecting client rejects with a RST. Linux then repeats this SYN at once.
    #[inline]
    pub const fn challenge(&self) -> Self {
        Self::new(0, self.seq.wrapping_add(1 << 30), 0, TcpFlags::ACK)
    }

    /// The RST with which a closed port answers this segment (RFC 9293, section 3.10.7.1).
    #[inline]
    pub fn rst_reply(&self) -> Self {
        if self.flags.contains(TcpFlags::ACK) {
            Self::new(self.ack, 0, 0, TcpFlags::RST)
        } else {
            Self::new(0, self.next_seq(), 0, TcpFlags::RST | TcpFlags::ACK)
        }
    }
}
