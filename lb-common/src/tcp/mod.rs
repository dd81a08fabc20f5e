//! Connection tracking: what one segment means for a connection.
//!
//! We only watch; the endpoints judge each segment for themselves. So the rules guard our own
//! entry: a sender who cannot see the traffic must not be able to establish it, nor to end it
//! unless both endpoints then stay silent for minutes.

mod state;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};
pub use state::{Phase, State};

use crate::time::Instant;

/// How much a side may have sent beyond its peer's last ACK, for its RST to be believed.
const MAX_IN_FLIGHT: u32 = 1 << 24;

/// Who sent a segment.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Side {
    /// The one that connected.
    Client = 0,
    /// The one that accepted.
    Backend = 1,
}

impl Side {
    /// The other one.
    pub const fn peer(self) -> Self {
        match self {
            Self::Client => Self::Backend,
            Self::Backend => Self::Client,
        }
    }
}

/// The flags byte of a TCP header.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Flags(pub u8);

impl Flags {
    /// The sender has no more data.
    pub const FIN: u8 = 0x01;
    /// The sender opens the connection.
    pub const SYN: u8 = 0x02;
    /// The sender aborts it.
    pub const RST: u8 = 0x04;
    /// The acknowledgement number is valid.
    pub const ACK: u8 = 0x10;

    /// Whether any of `flags` is set.
    pub const fn any(self, flags: u8) -> bool {
        self.0 & flags != 0
    }

    /// Whether this is a client's first segment.
    pub const fn opens(self) -> bool {
        self.0 & (Self::SYN | Self::ACK | Self::RST) == Self::SYN
    }

    /// Whether a TCP stack could have sent this combination.
    pub const fn is_valid(self) -> bool {
        if self.any(Self::SYN) {
            !self.any(Self::FIN | Self::RST)
        } else {
            self.any(Self::ACK | Self::RST)
        }
    }
}

/// The parts of a segment that tracking reads, as numbers.
#[derive(Clone, Copy, Debug)]
pub struct Control {
    /// The sequence number.
    pub sequence: u32,
    /// The acknowledgement number.
    pub acknowledged: u32,
    /// Bytes of data.
    pub payload: u32,
    /// The flags.
    pub flags: Flags,
}

/// What a backend's segment says about a SYN.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Answer {
    /// Its SYN-ACK.
    Acceptance,
    /// Its RST: nothing listens.
    Refusal,
    /// The backend has another connection with this tuple, perhaps in `TIME_WAIT`.
    Challenge,
    /// A RST for something else.
    Stray,
}

impl Control {
    /// What this says about the SYN whose sequence number is one before `first_byte`.
    #[inline]
    pub const fn answer_to(&self, first_byte: u32) -> Answer {
        // It may acknowledge data on the SYN too.
        let fits =
            self.flags.any(Flags::ACK) && self.acknowledged.wrapping_sub(first_byte) < 1 << 16;
        match (self.flags.any(Flags::RST), fits) {
            (true, true) => Answer::Refusal,
            (true, false) => Answer::Stray,
            (false, true) if self.flags.any(Flags::SYN) => Answer::Acceptance,
            (false, _) => Answer::Challenge,
        }
    }

    /// The sequence number after this segment.
    pub fn end(&self) -> u32 {
        let flag = u32::from(self.flags.any(Flags::SYN | Flags::FIN));
        self.sequence.wrapping_add(self.payload).wrapping_add(flag)
    }

    /// The RST with which a closed port answers this segment (RFC 9293, section 3.10.7.1).
    pub fn reset(&self) -> Self {
        if self.flags.any(Flags::ACK) {
            Self {
                sequence: self.acknowledged,
                acknowledged: 0,
                payload: 0,
                flags: Flags(Flags::RST),
            }
        } else {
            Self {
                sequence: 0,
                acknowledged: self.end(),
                payload: 0,
                flags: Flags(Flags::RST | Flags::ACK),
            }
        }
    }
}

/// What one side sent last. Once established, only that side's segments write it, so it needs no lock.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Marks {
    /// The sequence number after its last segment, or after its FIN.
    pub end: u32,
    /// Its last acknowledgement. For a client in the handshake: the `end` of the previous SYN-ACK.
    pub acknowledged: u32,
    /// When.
    pub seen: Instant,
}

impl Marks {
    /// What a segment without SYN, FIN or RST leaves on a [plain](State::is_plain) connection.
    #[inline]
    pub fn after(segment: &Control, now: Instant) -> Self {
        Self { end: segment.end(), acknowledged: segment.acknowledged, seen: now }
    }
}

/// A connection as one of its sides sees it.
#[derive(Clone, Copy, Debug)]
pub struct Track {
    /// Shared by both sides.
    pub state: State,
    /// The sender's marks.
    pub own: Marks,
    /// The receiver's marks.
    pub peer: Marks,
}

impl Track {
    /// Takes in a segment from `side`. Returns false if it must not be forwarded.
    #[inline]
    pub fn advance(&mut self, side: Side, segment: &Control, now: Instant) -> bool {
        match self.state.phase() {
            // Only the backend knows whether the old connection lives, so the SYN keeps nothing alive.
            Phase::Established if side == Side::Client && segment.flags.opens() => {
                self.state = self.state.with(State::REOPENING);
                return true;
            }
            Phase::Established => self.converse(side, segment),
            // A dead endpoint answers this segment with another RST, which ends it again. Its own
            // last segment, which the RST may have overtaken, could go unanswered.
            Phase::Reset
                if !segment.flags.any(Flags::RST)
                    && (side == Side::Client) == self.state.has(State::RESET_BY_BACKEND) =>
            {
                self.state =
                    self.state.with_phase(Phase::Established).without(State::RESET_BY_BACKEND);
                self.converse(side, segment);
            }
            // Stragglers pass, but do not keep the entry.
            Phase::Reset | Phase::Closed | Phase::Aborted => return true,
            Phase::SynSent | Phase::SynReceived => match side {
                Side::Backend if self.answer(segment) => {}
                Side::Client if self.greet(segment) => {}
                _ => return false,
            },
            Phase::Free | Phase::Busy => return false,
        }
        self.own.seen = now;
        true
    }

    /// The client's part of the handshake.
    #[inline]
    fn greet(&mut self, segment: &Control) -> bool {
        let answered = self.state.phase() == Phase::SynReceived;
        if segment.flags.opens() {
            // Data on a SYN does not count, since the backend may decline it.
            self.own.end = segment.sequence.wrapping_add(1);
        } else if segment.flags.any(Flags::RST) {
            // Before a SYN-ACK, a RST answers the ACK of a backend in TIME_WAIT and clears that
            // state. The client's next SYN must use the same NAT port, so the entry stays.
            if answered && segment.sequence == self.own.end {
                self.state = self.state.with_phase(Phase::Free);
            }
        } else if answered
            && !segment.flags.any(Flags::SYN)
            && (segment.acknowledged == self.peer.end
                || segment.acknowledged == self.own.acknowledged)
        {
            self.state = self.state.with_phase(Phase::Established);
            self.converse(Side::Client, segment);
        } else {
            return false;
        }
        true
    }

    /// The backend's part of the handshake.
    #[inline]
    fn answer(&mut self, segment: &Control) -> bool {
        let answer = segment.answer_to(self.peer.end);
        let answered = self.state.phase() == Phase::SynReceived;
        if answer == Answer::Refusal || (answer == Answer::Stray && answered) {
            self.state = self.state.with_phase(Phase::Free);
        } else if answer == Answer::Stray {
            return false;
        } else if answer == Answer::Challenge {
            self.state = self.state.with(State::CHALLENGED);
        } else {
            // With SYN cookies a repeated SYN can draw a new ISN, and the client may take either.
            let end = segment.sequence.wrapping_add(1);
            self.peer.acknowledged = if answered { self.own.end } else { end };
            self.own.end = end;
            self.own.acknowledged = segment.acknowledged;
            self.state = self.state.with_phase(Phase::SynReceived);
        }
        true
    }

    /// Everything after the handshake.
    #[inline]
    fn converse(&mut self, side: Side, segment: &Control) {
        if segment.flags.any(Flags::RST) {
            let refusal = side == Side::Backend && self.state.has(State::REOPENING);
            self.state = if refusal || self.believes_reset(segment.sequence) {
                let sender = if side == Side::Backend { State::RESET_BY_BACKEND } else { 0 };
                self.state.with_phase(Phase::Reset).with(sender)
            } else {
                self.state.with(State::DOUBTED)
            };
            return;
        }
        self.state = self.state.without(State::DOUBTED | State::REOPENING | State::REPLICA);
        if segment.flags.any(Flags::SYN) {
            if side == Side::Client {
                return;
            }
            // Both ends forgot the old connection without telling us, and begin a new one.
            self.state = self.state.without(State::BOTH_FINS);
        }
        if segment.flags.any(Flags::FIN) {
            self.state = self.state.with(State::fin(side));
            self.own.end = segment.end();
        } else if !self.state.has(State::fin(side)) {
            self.own.end = segment.end();
        }
        self.own.acknowledged = segment.acknowledged;
        if self.state.has(State::BOTH_FINS)
            && self.own.acknowledged == self.peer.end
            && self.peer.acknowledged == self.own.end
        {
            self.state = self.state.with_phase(Phase::Closed);
        }
    }

    /// A real RST carries the receiver's last ACK, or follows the sender's last segment. A forger
    /// can set the latter, so it counts only near the former.
    #[inline]
    fn believes_reset(&self, sequence: u32) -> bool {
        let in_flight = sequence.wrapping_sub(self.peer.acknowledged);
        in_flight == 0 || (sequence == self.own.end && in_flight < MAX_IN_FLIGHT)
    }
}
