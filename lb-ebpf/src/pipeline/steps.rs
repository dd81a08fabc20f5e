//! The steps that the pipeline calls as global functions with a hook's context.
//!
//! The verifier walks such a function only once, and its stack is free again afterwards. It cannot be
//! generic, so the `programs` layer implements these traits for each hook. A step that returns
//! `bool` returns whether the function that it runs succeeded.

use lb_common::{
    counters::DropReason,
    net::Tuple,
    tcp::{Mode, State},
};

use super::handed_over::About;
use crate::{
    conntrack::{nat_ports::SocketClash, table::Lookup},
    observe::trace::Traceable,
    packet::Segment,
    sys::{Attempt, Fast, Outcome, Verdict},
};

/// The steps that are the same at every hook.
#[expect(clippy::trivially_copy_pass_by_ref, reason = "Linux 6.1 takes no struct by value")]
pub(crate) trait Steps: HookSteps + Traceable {
    /// Runs [`Segment::parse`].
    fn parse(&mut self, segment: &mut Segment) -> bool;

    /// Runs [`admit::run`](super::admit::run).
    fn admit(&mut self, segment: &Segment, found: &mut Lookup) -> Verdict;

    /// Runs [`forward::run`](super::forward::run).
    fn forward(&mut self, segment: &Segment, found: &Lookup) -> Verdict;

    /// Runs [`direct::on_report`](super::direct::on_report).
    fn on_report(&mut self, segment: &Segment, found: &Lookup) -> Verdict;

    /// Runs [`ingress::refuse`](super::ingress::refuse), and returns its reason.
    fn refuse(&mut self, segment: &Segment, reason: DropReason) -> Verdict;

    /// Runs [`nat_ports::allocate`](crate::conntrack::nat_ports::allocate).
    fn allocate_snat(&mut self, slot: u32, backend: u32, mode: Mode) -> bool;

    /// Runs [`nat_ports::claim`](crate::conntrack::nat_ports::claim).
    fn claim_snat(&mut self, slot: u32, clash: SocketClash) -> bool;

    /// Runs [`local::targets_backend`](super::local::targets_backend), and returns its result.
    fn targets_backend(&mut self, frontend: u32, tuple: &Tuple, local_client: bool) -> bool;

    /// Runs [`next_hop::choose_client_hop`](super::next_hop::choose_client_hop).
    fn choose_client_hop(&mut self, slot: u32, is_remote: bool) -> bool;

    /// Runs [`packet::clamp_mss`](crate::packet::clamp_mss).
    fn clamp_mss(&mut self, segment: &Segment, mtu: u32) -> bool;

    /// Adds a busy slot to the ring of handshakes, and runs [`packet::save_syn`](crate::packet::save_syn).
    fn save_syn(&mut self, slot: u32, segment: &Segment) -> bool;

    /// Runs [`packet::apply_nat`](crate::packet::apply_nat).
    fn apply_nat(&mut self, segment: &Segment, translated: &Tuple) -> bool;

    /// Runs [`packet::replace_with_reply`](crate::packet::replace_with_reply).
    fn replace_with_reply(&mut self, segment: &Segment, is_challenge: bool) -> bool;
}

/// The steps in which the hooks differ. The defaults are for XDP, which leaves such frames to tc.
pub(crate) trait HookSteps {
    /// Runs [`fast_path::run`](super::fast_path::run).
    fn fast_path(&mut self, is_ipv4: bool) -> Fast;

    /// Runs [`fast_path::run_to_local`](super::fast_path::run_to_local).
    fn fast_path_to_local(&mut self, _is_ipv4: bool) -> Fast {
        Fast::Declined
    }

    /// Runs [`fast_path::run_for_local_client`](super::fast_path::run_for_local_client).
    fn fast_path_of_local_client(&mut self, _is_ipv4: bool, _is_egress: bool) -> Fast {
        Fast::Declined
    }

    /// Runs [`guard::observe`](super::guard::observe).
    #[expect(clippy::trivially_copy_pass_by_ref, reason = "Linux 6.1 takes no struct by value")]
    fn observe(&mut self, _segment: &Segment, _found: &Lookup) -> Verdict {
        Ok(Outcome::Deferred)
    }

    /// Runs [`direct::take_report`](super::direct::take_report).
    fn take_report(&mut self, segment: &mut Segment) -> Lookup;

    /// Runs [`direct::replace_with_rst`](super::direct::replace_with_rst).
    fn replace_with_rst(&mut self, _tuple: &Tuple, _segment: &Segment) -> bool {
        false
    }

    /// Runs [`handed_over::take`](super::handed_over::take).
    fn take_handed_over(&mut self, _segment: &mut Segment) -> Lookup {
        Lookup::NONE
    }

    /// Runs [`handed_over::report_to_sender`](super::handed_over::report_to_sender).
    fn report_to_sender(&mut self, _port: u32, _about: About) -> bool {
        false
    }

    /// Runs [`retry::resend_syn`](super::retry::resend_syn).
    fn resend_syn(&mut self, _slot: u32, _state: State, _refused: bool) -> Attempt {
        Attempt::Declined
    }

    /// Runs [`policy::ask`](super::policy::ask). No pod's veth has XDP.
    fn ask_policy(&mut self, _segment: &Segment) -> bool {
        false
    }

    /// Runs [`icmp::relay`](super::icmp::relay).
    fn relay_icmp(&mut self) -> Verdict {
        Ok(Outcome::Foreign)
    }

    /// Runs [`packet::replace_with_too_big`](crate::packet::replace_with_too_big).
    fn replace_with_too_big(&mut self, _segment: &Segment, _mtu: u32) -> bool {
        false
    }
}

/// The steps that only tc runs.
pub(crate) trait TcSteps {
    /// Runs [`fast_path::run_from_local`](super::fast_path::run_from_local).
    fn fast_path_from_local(&mut self, is_ipv4: bool) -> Fast;

    /// Runs [`handed_over::report_reply`](super::handed_over::report_reply).
    fn report_reply(&mut self, slot: u32) -> bool;

    /// Runs [`handed_over::build_report`](super::handed_over::build_report).
    fn build_report(&mut self, note: u32) -> bool;

    /// Runs [`tunnel::adopt_segment`](super::tunnel::adopt_segment).
    fn adopt_segment(&mut self, is_egress: bool) -> bool;

    /// Runs [`tunnel::adopt_icmp`](super::tunnel::adopt_icmp).
    fn adopt_icmp(&mut self) -> bool;

    /// Runs [`policy::resume`](super::policy::resume).
    fn resume_pod_syn(&mut self, segment: &Segment) -> Attempt;

    /// Runs [`icmp::find_quoted`](super::icmp::find_quoted).
    fn find_quoted(&mut self, only_refusal: bool) -> Lookup;

    /// Runs [`icmp::apply_nat`](super::icmp::apply_nat).
    fn apply_icmp_nat(&mut self, slot: u32, for_client: bool, is_forwarded: bool) -> bool;
}
