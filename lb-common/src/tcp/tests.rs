use bytemuck::Zeroable as _;

use super::{
    Side::{Backend, Client},
    *,
};
use crate::time::Ticks;

const SYN: u8 = Flags::SYN;
const ACK: u8 = Flags::ACK;
const FIN: u8 = Flags::FIN;
const RST: u8 = Flags::RST;

struct Observer {
    state: State,
    marks: [Marks; 2],
}

impl Observer {
    /// After a SYN with ISN 100.
    fn opening() -> Self {
        let mut this =
            Self { state: State(0).with_phase(Phase::SynSent), marks: [Marks::zeroed(); 2] };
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

    fn see(
        &mut self,
        side: Side,
        flags: u8,
        sequence: u32,
        acknowledged: u32,
        payload: u32,
    ) -> bool {
        let (own, peer) = (self.marks[side as usize], self.marks[side.peer() as usize]);
        let mut track = Track { state: self.state, own, peer };
        let segment = Control { sequence, acknowledged, payload, flags: Flags(flags) };
        let forwarded = track.advance(side, &segment, Instant(1));
        (self.state, self.marks[side as usize]) = (track.state, track.own);
        self.marks[side.peer() as usize] = track.peer;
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
        tcp.see(side.peer(), ACK, acknowledged, next, 0);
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
fn traffic_cancels_the_timer_of_a_doubted_reset() {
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
    let used = State(0xffff_0000).with_phase(Phase::Closed).with(State::LOCAL | State::QUEUED);
    assert_eq!(used.freed(), State(State::QUEUED));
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
fn the_shortcut_for_plain_connections_is_what_tracking_would_do() {
    let segment = Control { sequence: 7, acknowledged: 9, payload: 3, flags: Flags(ACK) };
    let plain: Vec<_> = (0..1 << 17).map(State).filter(|state| state.is_plain()).collect();
    assert!(plain.contains(&Observer::established().state));
    for (state, side) in plain.iter().flat_map(|&state| [(state, Client), (state, Backend)]) {
        let mut track = Track { state, own: Marks::zeroed(), peer: Marks::zeroed() };
        assert!(track.advance(side, &segment, Instant(5)));
        assert_eq!(
            (track.state, track.own, track.peer),
            (state, Marks::after(&segment, Instant(5)), Marks::zeroed())
        );
    }
}
