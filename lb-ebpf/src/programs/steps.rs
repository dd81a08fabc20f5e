//! The global functions behind the pipeline's steps. Each takes a hook's context, and so exists once
//! for each hook.

#![expect(unsafe_code, reason = "global functions")]

use aya_ebpf::{
    bindings::{__sk_buff, xdp_md},
    programs::{TcContext, XdpContext},
};
use lb_common::{
    counters::DropReason,
    net::{Port, Tuple},
    tcp::{Mode, State},
};

use super::handled::Handled;
use crate::{
    conntrack::{
        Entry, handshakes,
        nat_ports::{self, SocketClash},
        table::Lookup,
    },
    observe::trace::{self, Traceable},
    packet::{self, Packet, Segment, Tc, Xdp},
    pipeline::{
        HookSteps, Steps, TcSteps, admit, direct, fast_path, forward, guard,
        handed_over::{self, About},
        icmp, ingress, local, next_hop, policy, retry, tunnel,
    },
    sys::{self, Attempt, Fast, Verdict, checked, checked_mut},
};

/// Implements [`Steps`] and [`Traceable`] for one hook. Each `@step` becomes a method that calls a
/// global function named `HOOK_STEP`, which returns whether the body gave `Some`. A `@stage`
/// is the same for a body that gives a [`Verdict`], and may send the frame.
macro_rules! steps {
    ($hook:literal, $packet:ident, $context:ident, $raw:ty) => {
        impl Steps for $packet {
            steps!(@step $hook, $context, $raw, $packet, parse(packet, segment: &mut Segment) {
                checked_mut(segment)?.parse(packet)
            });
            steps!(@stage $hook, $context, $raw, $packet, admit(packet, segment: &Segment, found: &mut Lookup) {
                admit::run(packet, given(segment)?, checked_mut(found).ok_or(DropReason::Internal)?)
            });
            steps!(@stage $hook, $context, $raw, $packet, forward(packet, segment: &Segment, found: &Lookup) {
                forward::run(packet, given(segment)?, *given(found)?)
            });
            steps!(@stage $hook, $context, $raw, $packet, on_report(packet, segment: &Segment, found: &Lookup) {
                direct::on_report(packet, given(segment)?, *given(found)?)
            });
            steps!(@stage $hook, $context, $raw, $packet, refuse(packet, segment: &Segment, reason: DropReason) {
                Err(ingress::refuse(packet, given(segment)?, reason))
            });
            steps!(@step $hook, $context, $raw, $packet, allocate_snat(packet, slot: u32, backend: u32, mode: Mode) {
                nat_ports::allocate(slot, backend, mode, |clash| packet.claim_snat(slot, clash))
            });
            steps!(@step $hook, $context, $raw, $packet, claim_snat(packet, slot: u32, clash: SocketClash) {
                nat_ports::claim(packet, slot, clash)
            });
            steps!(@step $hook, $context, $raw, $packet, targets_backend(packet, frontend: u32, tuple: &Tuple, local_client: bool) {
                local::targets_backend(packet, frontend, checked(tuple)?, local_client).then_some(())
            });
            steps!(@step $hook, $context, $raw, $packet, choose_client_hop(packet, slot: u32, is_remote: bool) {
                next_hop::choose_client_hop(packet, slot, is_remote)
            });
            steps!(@step $hook, $context, $raw, $packet, clamp_mss(packet, segment: &Segment, mtu: u32) {
                packet::clamp_mss(packet, checked(segment)?, mtu)
            });
            steps!(@step $hook, $context, $raw, $packet, save_syn(packet, slot: u32, segment: &Segment) {
                packet::save_syn(packet, checked(segment)?, handshakes::push(&Entry::at(slot)?)?)
            });
            steps!(@step $hook, $context, $raw, $packet, apply_nat(packet, segment: &Segment, translated: &Tuple) {
                packet::apply_nat(packet, checked(segment)?, checked(translated)?).ok()
            });
            steps!(@step $hook, $context, $raw, $packet, replace_with_reply(packet, segment: &Segment, is_challenge: bool) {
                packet::replace_with_reply(packet, checked(segment)?, is_challenge).ok()
            });
        }

        impl Traceable for $packet {
            steps!(@step $hook, $context, $raw, $packet, capture(packet, hook: u32, verdict: u32) {
                trace::capture(packet, &$context::new(packet.context()), hook, verdict);
                Some(())
            });
        }
    };
    (@step $hook:literal, $context:ident, $raw:ty, $packet:ident,
     $name:ident($this:ident $(, $argument:ident: $type:ty)*) $body:block) => {
        #[inline(always)]
        fn $name(&mut self $(, $argument: $type)*) -> bool {
            #[inline(always)]
            fn body($this: &mut $packet $(, $argument: $type)*) -> Option<()> $body

            #[unsafe(export_name = concat!($hook, "_", stringify!($name)))]
            #[inline(never)]
            extern "C" fn $name(context: *mut $raw $(, $argument: $type)*) -> bool {
                body(&mut $packet::new(&$context::new(context)) $(, $argument)*).is_some()
            }
            $name(self.context() $(, $argument)*)
        }
    };
    (@stage $hook:literal, $context:ident, $raw:ty, $packet:ident,
     $name:ident($this:ident $(, $argument:ident: $type:ty)*) $body:block) => {
        #[inline(always)]
        fn $name(&mut self $(, $argument: $type)*) -> Verdict {
            #[inline(always)]
            fn body($this: &mut $packet $(, $argument: $type)*) -> Verdict $body

            #[unsafe(export_name = concat!($hook, "_", stringify!($name)))]
            #[inline(never)]
            extern "C" fn $name(context: *mut $raw $(, $argument: $type)*) -> u32 {
                // For an argument that is not used, the compiler would pass what the verifier refuses.
                sys::opaque(context as usize);
                let mut packet = $packet::new(&$context::new(context));
                let verdict = body(&mut packet $(, $argument)*);
                Handled::pack(&mut packet, verdict)
            }
            let packed = $name(self.context() $(, $argument)*);
            // SAFETY: it comes from `pack`.
            unsafe { Handled::unpack(self, packed) }
        }
    };
}

#[inline(always)]
fn given<T: bytemuck::NoUninit>(argument: &T) -> Result<&T, DropReason> {
    checked(argument).ok_or(DropReason::Internal)
}

steps!("xdp", Xdp, XdpContext, xdp_md);
steps!("tc", Tc, TcContext, __sk_buff);

impl HookSteps for Xdp {
    #[inline(always)]
    fn fast_path(&mut self, is_ipv4: bool) -> Fast {
        let done = xdp_fast_path(self.context(), is_ipv4);
        adopt_fast(self, done)
    }

    #[inline(always)]
    fn take_report(&mut self, segment: &mut Segment) -> Lookup {
        Lookup(xdp_take_report(self.context(), segment))
    }
}

impl HookSteps for Tc {
    steps!(@stage "tc", TcContext, __sk_buff, Tc, relay_icmp(packet) { icmp::relay(packet) });
    steps!(@stage "tc", TcContext, __sk_buff, Tc, observe(packet, segment: &Segment, found: &Lookup) {
        Ok(guard::observe(packet, given(segment)?, *given(found)?))
    });
    steps!(@step "tc", TcContext, __sk_buff, Tc, ask_policy(packet, segment: &Segment) {
        policy::ask(packet, checked(segment)?)
    });
    steps!(@step "tc", TcContext, __sk_buff, Tc, replace_with_rst(packet, tuple: &Tuple, segment: &Segment) {
        direct::replace_with_rst(packet, checked(tuple)?, checked(segment)?)
    });
    steps!(@step "tc", TcContext, __sk_buff, Tc, report_to_sender(packet, port: u32, about: About) {
        handed_over::report_to_sender(packet, Port(sys::low_half(port)), about)
    });

    #[inline(always)]
    fn fast_path_to_local(&mut self, is_ipv4: bool) -> Fast {
        tc_fast_path_to_local(self.context(), is_ipv4)
    }

    #[inline(always)]
    fn take_report(&mut self, segment: &mut Segment) -> Lookup {
        Lookup(tc_take_report(self.context(), segment))
    }

    #[inline(always)]
    fn take_handed_over(&mut self, segment: &mut Segment) -> Lookup {
        Lookup(tc_take_handed_over(self.context(), segment))
    }

    #[inline(always)]
    fn fast_path(&mut self, is_ipv4: bool) -> Fast {
        let done = tc_fast_path(self.context(), is_ipv4);
        adopt_fast(self, done)
    }

    #[inline(always)]
    fn fast_path_of_local_client(&mut self, is_ipv4: bool, is_egress: bool) -> Fast {
        let done = tc_fast_path_of_local_client(self.context(), is_ipv4, is_egress);
        adopt_fast(self, done)
    }

    #[inline(always)]
    fn resend_syn(&mut self, slot: u32, state: State, refused: bool) -> Attempt {
        let attempt = tc_resend_syn(self.context(), slot, state.0, refused);
        adopt(self, attempt)
    }

    #[inline(always)]
    fn replace_with_too_big(&mut self, segment: &Segment, mtu: u32) -> bool {
        tc_replace_with_too_big(self.context(), segment, mtu)
    }
}

impl TcSteps for Tc {
    steps!(@step "tc", TcContext, __sk_buff, Tc, adopt_segment(packet, is_egress: bool) {
        tunnel::adopt_segment(packet, is_egress)
    });
    steps!(@step "tc", TcContext, __sk_buff, Tc, adopt_icmp(packet) { tunnel::adopt_icmp(packet) });
    steps!(@step "tc", TcContext, __sk_buff, Tc, report_reply(packet, slot: u32) {
        handed_over::report_reply(packet, slot)
    });
    steps!(@step "tc", TcContext, __sk_buff, Tc, build_report(packet, note: u32) {
        handed_over::build_report(packet, note)
    });

    #[inline(always)]
    fn fast_path_from_local(&mut self, is_ipv4: bool) -> Fast {
        tc_fast_path_from_local(self.context(), is_ipv4)
    }

    #[inline(always)]
    fn resume_pod_syn(&mut self, segment: &Segment) -> Attempt {
        let attempt = tc_resume_pod_syn(self.context(), segment);
        adopt(self, attempt)
    }

    #[inline(always)]
    fn find_quoted(&mut self, only_refusal: bool) -> Lookup {
        Lookup(tc_find_quoted(self.context(), only_refusal))
    }

    #[inline(always)]
    fn apply_icmp_nat(&mut self, slot: u32, for_client: bool, is_forwarded: bool) -> bool {
        tc_apply_icmp_nat(self.context(), slot, for_client, is_forwarded)
    }
}

/// Tells the caller's `packet` if a global function, which has a [`Packet`] of its own, sent the frame.
#[inline(always)]
fn adopt(packet: &mut impl Packet, attempt: Attempt) -> Attempt {
    if attempt == Attempt::Sent {
        packet.set_sent(false);
    }
    attempt
}

/// The same for the fast path.
#[inline(always)]
fn adopt_fast(packet: &mut impl Packet, done: Fast) -> Fast {
    if matches!(done, Fast::Sent | Fast::Redirected) {
        packet.set_sent(done == Fast::Redirected);
    }
    done
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn xdp_fast_path(context: *mut xdp_md, is_ipv4: bool) -> Fast {
    fast_path::run(&mut Xdp::new(&XdpContext::new(context)), is_ipv4)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_fast_path(context: *mut __sk_buff, is_ipv4: bool) -> Fast {
    fast_path::run(&mut Tc::new(&TcContext::new(context)), is_ipv4)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_fast_path_to_local(context: *mut __sk_buff, is_ipv4: bool) -> Fast {
    fast_path::run_to_local(&mut Tc::new(&TcContext::new(context)), is_ipv4)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_fast_path_from_local(context: *mut __sk_buff, is_ipv4: bool) -> Fast {
    fast_path::run_from_local(&mut Tc::new(&TcContext::new(context)), is_ipv4)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_fast_path_of_local_client(
    context: *mut __sk_buff,
    is_ipv4: bool,
    is_egress: bool,
) -> Fast {
    fast_path::run_for_local_client(&mut Tc::new(&TcContext::new(context)), is_ipv4, is_egress)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn xdp_take_report(context: *mut xdp_md, segment: &mut Segment) -> u64 {
    let mut packet = Xdp::new(&XdpContext::new(context));
    checked_mut(segment).and_then(|it| direct::take_report(&mut packet, it)).map_or(0, |it| it.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_take_report(context: *mut __sk_buff, segment: &mut Segment) -> u64 {
    let mut packet = Tc::new(&TcContext::new(context));
    checked_mut(segment).and_then(|it| direct::take_report(&mut packet, it)).map_or(0, |it| it.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_take_handed_over(context: *mut __sk_buff, segment: &mut Segment) -> u64 {
    let mut packet = Tc::new(&TcContext::new(context));
    checked_mut(segment).and_then(|it| handed_over::take(&mut packet, it)).map_or(0, |it| it.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_resend_syn(
    context: *mut __sk_buff,
    slot: u32,
    state: u32,
    refused: bool,
) -> Attempt {
    retry::resend_syn(&mut Tc::new(&TcContext::new(context)), slot, State(state), refused)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_find_quoted(context: *mut __sk_buff, only_refusal: bool) -> u64 {
    let mut packet = Tc::new(&TcContext::new(context));
    icmp::find_quoted(&mut packet, only_refusal).map_or(0, |found| found.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_apply_icmp_nat(
    context: *mut __sk_buff,
    slot: u32,
    for_client: bool,
    is_forwarded: bool,
) -> bool {
    let mut packet = Tc::new(&TcContext::new(context));
    icmp::apply_nat(&mut packet, slot, for_client, is_forwarded).is_some()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_replace_with_too_big(
    context: *mut __sk_buff,
    segment: &Segment,
    mtu: u32,
) -> bool {
    let mut packet = Tc::new(&TcContext::new(context));
    checked(segment)
        .is_some_and(|segment| packet::replace_with_too_big(&mut packet, segment, mtu).is_ok())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn tc_resume_pod_syn(context: *mut __sk_buff, segment: &Segment) -> Attempt {
    let mut packet = Tc::new(&TcContext::new(context));
    checked(segment).map_or(Attempt::Declined, |segment| policy::resume(&mut packet, segment))
}
