//! The transitions that segments cause. [`Phase`] lists them.

use bytemuck::{Pod, Zeroable};

use super::{Phase, Side, State, StateFlags, SynReply, TcpFields, TcpFlags};
use crate::time::Instant;

/// Upper bound on what an end may have sent beyond the other's last ACK, for its RST to be valid.
const MAX_IN_FLIGHT: u32 = 1 << 24;

/// What one end of a connection sent last.
///
/// Once the connection is established, only that end's segments write it, so it needs no lock. With
/// direct return the client's also write the backend's, and a lost write only leaves an older value.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct SeqState {
    /// The sequence number after the end's last segment, or after its FIN. ISN + 1 in the handshake.
    pub next_seq: u32,
    /// The end's last acknowledgement number. For a client in the handshake: the ISN + 1 of the
    /// previous SYN-ACK.
    pub last_ack: u32,
    /// When the end's last segment passed.
    pub last_seen: Instant,
}

impl SeqState {
    /// What data or an ACK leaves on a connection that [allows the fast path](State::allows_fast_path).
    #[inline]
    pub fn after(segment: &TcpFields, now: Instant) -> Self {
        Self { next_seq: segment.next_seq(), last_ack: segment.ack, last_seen: now }
    }

    /// Whether this end is known, and `ack` acknowledges more than it has so far.
    ///
    /// With direct return, such an ACK of the client's stands for the backend's unseen segments.
    #[inline]
    pub const fn is_advanced_by(&self, ack: u32) -> bool {
        self.last_ack != 0 && ack.wrapping_sub(self.last_ack).cast_signed() > 0
    }
}

/// A copy of what conntrack knows of a connection, arranged for one segment.
#[derive(Clone, Copy, Debug)]
pub struct Tracker {
    /// The connection's state word.
    pub state: State,
    /// The sequence numbers of the end that sent the segment.
    pub sender: SeqState,
    /// The sequence numbers of the end that will receive the segment.
    pub receiver: SeqState,
}

impl Tracker {
    /// Tracks a segment from `side`, and returns whether it may be forwarded.
    ///
    /// The phase becomes [`Phase::Free`] if the caller must release the entry.
    #[inline]
    pub fn on_segment(&mut self, side: Side, segment: &TcpFields, now: Instant) -> bool {
        match self.state.phase() {
            _ if segment.is_confirmation() => self.on_confirmation(segment),
            // Only the backend knows whether the old connection lives, so the SYN renews no timeout.
            Phase::Established if side == Side::Client && segment.flags.is_initial_syn() => {
                self.state = self.state | StateFlags::REOPENING;
                return true;
            }
            Phase::Established => {
                if side == Side::Client && self.state.hands_over() {
                    self.infer_backend(segment, now);
                }
                self.on_established(side, segment);
            }
            // A dead endpoint answers this segment with another RST, which ends the connection
            // again. Its own last segment, which the RST may have overtaken, could go unanswered.
            Phase::Reset
                if !segment.flags.contains(TcpFlags::RST)
                    && (side == Side::Client)
                        == self.state.contains(StateFlags::RESET_BY_BACKEND) =>
            {
                self.state =
                    self.state.with_phase(Phase::Established) - StateFlags::RESET_BY_BACKEND;
                self.on_established(side, segment);
            }
            // Late segments pass, but renew no timeout.
            Phase::Reset | Phase::Closed | Phase::Aborted => return true,
            Phase::SynSent | Phase::SynReceived => match side {
                _ if self.state.is_guarded() && self.pick_up(side, segment) => {}
                Side::Backend if self.on_backend_handshake(segment) => {}
                // A RST leaves the SYN as overdue as it was.
                Side::Client if segment.flags.contains(TcpFlags::RST) => {
                    return self.on_client_handshake(segment);
                }
                Side::Client if self.on_client_handshake(segment) => {}
                _ => return false,
            },
            Phase::Free | Phase::Busy => return false,
        }
        self.sender.last_seen = now;
        true
    }

    /// Completes a handshake whose SYN-ACK was not reported before the client's ACK came.
    #[inline]
    fn on_confirmation(&mut self, segment: &TcpFields) {
        if self.state.is_opening() {
            self.state = self.state.with_phase(Phase::Established);
            // Only the SYN is known to have arrived.
            (self.sender.next_seq, self.sender.last_ack) = (segment.seq, self.receiver.next_seq);
            (self.receiver.next_seq, self.receiver.last_ack) = (segment.ack, segment.seq);
        }
    }

    /// Tracks a segment of a guarded connection whose handshake was not seen. Returns whether it is one.
    ///
    /// The entry is established only by the backend's answer. Without that, a later NAT may give the
    /// connection another tuple, and a keep-alive on this one would draw a RST.
    #[inline]
    fn pick_up(&mut self, side: Side, segment: &TcpFields) -> bool {
        if !segment.flags.is_data_or_ack() {
            return false;
        }
        if side == Side::Client {
            let completes =
                self.state.phase() == Phase::SynReceived && segment.ack == self.receiver.next_seq;
            if !completes {
                self.state = self.state | StateFlags::REOPENING;
                (self.sender.next_seq, self.sender.last_ack) = (segment.next_seq(), segment.ack);
            }
            return !completes;
        }
        let distance = segment.ack.wrapping_sub(self.receiver.next_seq).wrapping_add(MAX_IN_FLIGHT);
        let answers = self.state.contains(StateFlags::REOPENING) && distance < 2 * MAX_IN_FLIGHT;
        if answers {
            self.state = self.state.with_phase(Phase::Established) - StateFlags::REOPENING;
            (self.sender.next_seq, self.sender.last_ack) = (segment.next_seq(), segment.ack);
        }
        answers
    }

    /// Takes what a client acknowledges anew for a segment that the backend has sent it directly.
    #[inline]
    fn infer_backend(&mut self, segment: &TcpFields, now: Instant) {
        if (segment.flags - TcpFlags::FIN).is_data_or_ack()
            && self.sender.is_advanced_by(segment.ack)
        {
            self.receiver.last_seen = now;
            if !self.state.contains(StateFlags::BACKEND_FIN) {
                self.receiver.next_seq = segment.ack;
            }
        }
    }

    /// Tracks a client's segment during the handshake, and returns whether it may be forwarded.
    #[inline]
    fn on_client_handshake(&mut self, segment: &TcpFields) -> bool {
        let saw_syn_ack = self.state.phase() == Phase::SynReceived;
        if segment.flags.is_initial_syn() {
            // Data on a SYN does not count, since the backend may decline it.
            self.sender.next_seq = segment.seq.wrapping_add(1);
        } else if segment.flags.contains(TcpFlags::RST) {
            // Before a SYN-ACK, a RST answers a challenge ACK and clears the backend's TIME_WAIT.
            // The client's next SYN must use the same SNAT port, so the entry stays.
            if saw_syn_ack && segment.seq == self.sender.next_seq {
                self.state = self.state.with_phase(Phase::Free);
            }
        } else if saw_syn_ack
            && !segment.flags.contains(TcpFlags::SYN)
            && (segment.ack == self.receiver.next_seq || segment.ack == self.sender.last_ack)
        {
            self.state = self.state.with_phase(Phase::Established);
            self.on_established(Side::Client, segment);
        } else {
            // The report of the SYN-ACK may be late or lost. The backend's node judges the segment then.
            return self.state.hands_over() && !segment.flags.contains(TcpFlags::SYN);
        }
        true
    }

    /// Tracks a backend's segment during the handshake, and returns whether it may be forwarded.
    #[inline]
    fn on_backend_handshake(&mut self, segment: &TcpFields) -> bool {
        let reply = segment.as_syn_reply(self.receiver.next_seq);
        let saw_syn_ack = self.state.phase() == Phase::SynReceived;
        if reply == SynReply::Refused || (reply == SynReply::StrayRst && saw_syn_ack) {
            self.state = self.state.with_phase(Phase::Free);
        } else if reply == SynReply::StrayRst {
            return false;
        } else if reply == SynReply::ChallengeAck {
            self.state = self.state | StateFlags::CHALLENGE_ACK_SEEN;
        } else {
            // With SYN cookies a repeated SYN can draw a new ISN, and the client may take either.
            let isn_plus_one = segment.seq.wrapping_add(1);
            self.receiver.last_ack = if saw_syn_ack { self.sender.next_seq } else { isn_plus_one };
            self.sender.next_seq = isn_plus_one;
            self.sender.last_ack = segment.ack;
            self.state = self.state.with_phase(Phase::SynReceived);
        }
        true
    }

    /// Tracks a segment after the handshake.
    #[inline]
    fn on_established(&mut self, side: Side, segment: &TcpFields) {
        if segment.flags.contains(TcpFlags::RST) {
            let from_backend = side == Side::Backend;
            // It refuses a new SYN, or it is a report, which no stranger can forge.
            let is_certain = from_backend
                && (self.state.contains(StateFlags::REOPENING) || self.state.hands_over());
            self.state = if is_certain || self.rst_is_valid(segment.seq) {
                let reset = self.state.with_phase(Phase::Reset);
                reset
                    | if from_backend { StateFlags::RESET_BY_BACKEND } else { StateFlags::empty() }
            } else {
                self.state | StateFlags::RST_UNVERIFIED
            };
            return;
        }
        self.state = self.state - (StateFlags::RST_UNVERIFIED | StateFlags::REOPENING);
        // A report also comes to a node that has only asked, and through which the client does not enter.
        if side == Side::Client || !self.state.hands_over() {
            self.state = self.state - StateFlags::REPLICA;
        }
        if segment.flags.contains(TcpFlags::SYN) {
            if side == Side::Client {
                return;
            }
            // Both ends forgot the old connection without a RST, and begin a new one.
            self.state = self.state - StateFlags::BOTH_FINS;
        }
        if segment.flags.contains(TcpFlags::FIN) {
            self.state = self.state | StateFlags::fin(side);
            self.sender.next_seq = segment.next_seq();
        } else if !self.state.contains(StateFlags::fin(side)) {
            self.sender.next_seq = segment.next_seq();
        }
        self.sender.last_ack = segment.ack;
        if self.state.contains(StateFlags::BOTH_FINS)
            && self.sender.last_ack == self.receiver.next_seq
            && self.receiver.last_ack == self.sender.next_seq
        {
            self.state = self.state.with_phase(Phase::Closed);
        }
    }

    /// Whether a RST carries the receiver's last ACK, or follows the sender's last segment.
    ///
    /// An off-path sender can set the latter, so it counts only near the former.
    #[inline]
    fn rst_is_valid(&self, seq: u32) -> bool {
        let in_flight = seq.wrapping_sub(self.receiver.last_ack);
        in_flight == 0 || (seq == self.sender.next_seq && in_flight < MAX_IN_FLIGHT)
    }
}
