use bytemuck::Zeroable as _;

use super::{
    Side::{Backend, Client},
    *,
};
use crate::time::{Instant, Ticks};

const SYN: TcpFlags = TcpFlags::SYN;
const ACK: TcpFlags = TcpFlags::ACK;
const FIN: TcpFlags = TcpFlags::FIN;
const RST: TcpFlags = TcpFlags::RST;

struct Observer {
    state: State,
    seq: [SeqState; 2],
}

impl Observer {
    /// After a SYN with ISN 100.
    fn opening() -> Self {
        let mut this =
            Self { state: State(0).with_phase(Phase::SynSent), seq: [SeqState::zeroed(); 2] };
        assert!(this.see(Client, SYN, 100, 0, 0));
        this
    }

    /// The client's next byte is 101, the backend's 501.
    fn established() -> Self {
        let mut this = Self::opening();
        this.see(Backend, SYN | ACK, 500, 101, 0);
        this.see(Client, ACK, 101, 501, 0);
        assert_eq!(this.state.phase(), Phase::Established);
        this
    }

    /// The same observer, at an entry node that hands the connection over.
    fn handing_over(self) -> Self {
        Self { state: self.state | Mode::Direct.flags(), ..self }
    }

    fn see(&mut self, side: Side, flags: TcpFlags, seq: u32, ack: u32, payload_len: u32) -> bool {
        self.see_at(side, &TcpFields::new(seq, ack, payload_len, flags), Instant(1))
    }

    fn see_at(&mut self, side: Side, segment: &TcpFields, now: Instant) -> bool {
        let (sender, receiver) = (self.seq[side as usize], self.seq[side.opposite() as usize]);
        let mut tracker = Tracker { state: self.state, sender, receiver };
        let forwarded = tracker.on_segment(side, segment, now);
        (self.state, self.seq[side as usize]) = (tracker.state, tracker.sender);
        self.seq[side.opposite() as usize] = tracker.receiver;
        forwarded
    }
}

#[test]
fn only_the_ack_of_the_backends_isn_establishes() {
    let mut tcp = Observer::opening();
    assert!(!tcp.see(Client, ACK, 101, 0, 0), "no SYN-ACK yet");
    tcp.see(Backend, SYN | ACK, 500, 101, 0);
    for wrong in [0, 101, 500, 502] {
        assert!(!tcp.see(Client, ACK, 101, wrong, 0));
    }
    assert_eq!(tcp.state.phase(), Phase::SynReceived);
    assert!(tcp.see(Client, ACK, 101, 501, 20));
    assert_eq!(tcp.state.phase(), Phase::Established);
}

#[test]
fn a_guarded_connection_is_picked_up_by_the_backends_answer_alone() {
    let mut tcp = Observer::opening();
    tcp.state = tcp.state | Mode::Guarded.flags();
    tcp.see(Backend, ACK, 9000, 101, 0);
    assert!(tcp.state.is_opening(), "that answers a SYN");
    tcp.see(Client, ACK, 7000, 9000, 20);
    tcp.see(Backend, ACK, 9000, 7020 + (1 << 30), 0);
    assert!(tcp.state.is_opening(), "that answers nothing that the client sent");
    tcp.see(Backend, ACK, 9000, 7020, 5);
    assert!(tcp.state.allows_client_fast_path());
    assert_eq!(tcp.seq.map(|seq| (seq.next_seq, seq.last_ack)), [(7020, 9000), (9005, 7020)]);
}

#[test]
fn either_of_two_syn_cookies_establishes() {
    for taken in [501, 901] {
        let mut tcp = Observer::opening();
        tcp.see(Backend, SYN | ACK, 500, 101, 0);
        tcp.see(Backend, SYN | ACK, 900, 101, 0);
        tcp.see(Client, ACK, 101, taken, 0);
        assert_eq!(tcp.state.phase(), Phase::Established);
    }
}

#[test]
fn a_refusal_frees_the_entry() {
    let mut tcp = Observer::opening();
    assert!(tcp.see(Backend, RST | ACK, 0, 101, 0));
    assert_eq!(tcp.state.phase(), Phase::Free);
}

#[test]
fn the_entry_outlives_the_clearing_of_time_wait() {
    let mut tcp = Observer::opening();
    assert!(tcp.see(Backend, ACK, 7000, 9000, 0));
    assert!(tcp.see(Client, RST, 9000, 0, 0));
    assert_eq!(tcp.state.phase(), Phase::SynSent);
}

#[test]
fn closes_once_both_fins_are_acknowledged() {
    let mut tcp = Observer::established();
    tcp.see(Client, FIN | ACK, 101, 501, 10);
    tcp.see(Backend, FIN | ACK, 501, 112, 30);
    tcp.see(Client, ACK, 112, 520, 0);
    assert_eq!(tcp.state.phase(), Phase::Established, "the backend's FIN is still unacknowledged");
    tcp.see(Backend, ACK, 520, 112, 5);
    tcp.see(Client, ACK, 112, 525, 0);
    assert_eq!(tcp.state.phase(), Phase::Established, "a retransmission is not the FIN");
    tcp.see(Client, ACK, 112, 532, 0);
    assert_eq!(tcp.state.phase(), Phase::Closed);
}

#[test]
fn a_real_reset_ends_it_until_traffic_goes_on() {
    for unacknowledged in [0, 4000] {
        let mut tcp = Observer::established();
        tcp.see(Client, ACK, 101, 501, unacknowledged);
        tcp.see(Client, RST | ACK, 101 + unacknowledged, 501, 0);
        assert_eq!(tcp.state.phase(), Phase::Reset);
        tcp.see(Backend, ACK, 501, 101, 1);
        assert_eq!(tcp.state.phase(), Phase::Established);
    }
}

#[test]
fn a_segment_that_its_senders_reset_overtook_revives_nothing() {
    for (side, next, acknowledged) in [(Client, 101, 501), (Backend, 501, 101)] {
        let mut tcp = Observer::established();
        tcp.see(side, RST | ACK, next, acknowledged, 0);
        assert!(tcp.see(side, ACK, next, acknowledged, 0));
        assert_eq!(tcp.state.phase(), Phase::Reset);
        tcp.see(side.opposite(), ACK, acknowledged, next, 0);
        assert_eq!(tcp.state.phase(), Phase::Established);
    }
}

#[test]
fn blind_segments_do_not_end_it() {
    let mut tcp = Observer::established();
    for flags in [ACK, FIN | ACK, SYN, RST, RST | ACK] {
        assert!(tcp.see(Client, flags, 0x8000_0000, 0x8000_0000, 0));
        assert_eq!(tcp.state.phase(), Phase::Established);
        assert!(tcp.state.timeout() >= Ticks::seconds(600));
    }
}

#[test]
fn traffic_cancels_the_timeout_of_an_unverified_rst() {
    let mut tcp = Observer::established();
    tcp.see(Client, RST, 102, 0, 0);
    assert_eq!(tcp.state.timeout(), Ticks::seconds(600));
    tcp.see(Backend, ACK, 501, 101, 0);
    assert_eq!(tcp.state.timeout(), Ticks::seconds(24 * 3600));
}

#[test]
fn a_new_handshake_forgets_the_old_fin() {
    let mut tcp = Observer::established();
    tcp.see(Backend, FIN | ACK, 501, 101, 0);
    tcp.see(Client, SYN, 9000, 0, 0);
    tcp.see(Backend, SYN | ACK, 7000, 9001, 0);
    assert_eq!(tcp.state.timeout(), Ticks::seconds(24 * 3600));
}

#[test]
fn freeing_keeps_only_the_place_in_the_queue() {
    let used = State(0xffff_0000).with_phase(Phase::Closed)
        | StateFlags::LOCAL_BACKEND
        | StateFlags::QUEUED;
    assert_eq!(used.freed(), StateFlags::QUEUED.into());
    assert!(!used.same_connection(used.freed()));
}

#[test]
fn answers_to_another_syn_are_not_taken_for_ours() {
    let mut tcp = Observer::opening();
    assert!(!tcp.see(Backend, RST | ACK, 0, 0x7000_0000, 0));
    tcp.see(Backend, SYN | ACK, 500, 0x7000_0000, 0);
    assert_eq!(tcp.state.phase(), Phase::SynSent);
}

#[test]
fn traffic_does_not_revive_an_aborted_connection() {
    let mut tcp = Observer::established();
    tcp.state = tcp.state.with_phase(Phase::Aborted);
    tcp.see(Backend, ACK, 501, 101, 1);
    assert!(tcp.state.is_over());
}

#[test]
fn the_fast_path_does_what_the_tracker_would() {
    let segment = TcpFields::new(7, 9, 3, ACK);
    let eligible: Vec<_> =
        (0..1 << 17).map(State).filter(|state| state.allows_fast_path()).collect();
    assert!(eligible.contains(&Observer::established().state));
    for (state, side) in eligible.iter().flat_map(|&state| [(state, Client), (state, Backend)]) {
        let mut tracker =
            Tracker { state, sender: SeqState::zeroed(), receiver: SeqState::zeroed() };
        assert!(tracker.on_segment(side, &segment, Instant(5)));
        assert_eq!(
            (tracker.state, tracker.sender, tracker.receiver),
            (state, SeqState::after(&segment, Instant(5)), SeqState::zeroed())
        );
    }
}

#[test]
fn a_mode_survives_the_state_word() {
    use Mode::*;
    let others = State(0xffff_0000).with_phase(Phase::Aborted) | StateFlags::REPLICA;
    for mode in
        [SnatToNode, SnatToVip, LocalClient, LocalBackend, LocalClientAndBackend, PortReservation]
    {
        assert_eq!((others | mode.flags()).mode(), mode);
    }
}

#[test]
fn snat_to_a_vip_is_for_remote_clients_wherever_the_backend_is() {
    assert_eq!(Mode::balanced(false, true, true), Mode::SnatToVip);
    assert_eq!(Mode::balanced(true, false, true), Mode::LocalClient);
}

#[test]
fn flags_without_a_name_change_no_classification() {
    let push_and_ecn = TcpFlags::from_bits_retain(0xc8);
    assert!((SYN | push_and_ecn).is_initial_syn() && !(SYN | ACK).is_initial_syn());
    assert!((ACK | push_and_ecn).is_data_or_ack() && !(FIN | ACK).is_data_or_ack());
}

#[test]
fn with_direct_return_an_early_ack_passes_and_only_a_confirmation_establishes() {
    let mut tcp = Observer::opening().handing_over();
    assert!(tcp.see(Client, ACK, 101, 501, 20));
    assert_eq!(tcp.state.phase(), Phase::SynSent);
    tcp.see_at(Backend, &TcpFields::new(101, 501, 20, ACK).confirmation(), Instant(1));
    assert_eq!(tcp.state.phase(), Phase::Established);
    assert_eq!(tcp.seq.map(|it| (it.next_seq, it.last_ack)), [(121, 501), (501, 101)]);
}

#[test]
fn with_direct_return_only_an_ack_that_advances_shows_that_the_backend_lives() {
    let backend_after = |mut tcp: Observer, ack| {
        tcp.see_at(Client, &TcpFields::new(101, ack, 0, ACK), Instant(9));
        (tcp.seq[Backend as usize].next_seq, tcp.seq[Backend as usize].last_seen)
    };
    assert_eq!(backend_after(Observer::established().handing_over(), 900), (900, Instant(9)));
    assert_eq!(backend_after(Observer::established().handing_over(), 501), (501, Instant(1)));
    assert_eq!(backend_after(Observer::established(), 900), (501, Instant(1)));
}

#[test]
fn data_and_acks_of_data_need_no_report() {
    let state = Observer::established().state;
    let needs_report = |state, flags, ack, length| {
        TcpFields::new(501, ack, length, flags).needs_report(state, 101)
    };
    assert!(!needs_report(state, ACK, 101, 20) && !needs_report(state, ACK, 121, 0));
    assert!(needs_report(state, ACK, 101, 0), "the answer to a keep-alive");
    assert!(needs_report(state | StateFlags::CLIENT_FIN, ACK, 102, 0));
    assert!([SYN | ACK, FIN | ACK, RST].iter().all(|&flags| needs_report(state, flags, 121, 0)));
}
