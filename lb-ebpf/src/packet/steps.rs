//! The global functions that need a hook's context, and so exist once for each hook.

#![expect(unsafe_code, reason = "global functions")]

use aya_ebpf::{
    bindings::{__sk_buff, xdp_md},
    programs::{TcContext, XdpContext},
};
use lb_common::{net::Tuple, tcp::State};

use super::{Segment, Tc, Xdp, compose, quote, rewrite};
use crate::{
    icmp,
    kernel::{checked, checked_mut},
    local,
    nat_ports::{self, Rival},
    report::Attempt,
    retry, shortcut,
    table::{self, Entry},
    trace,
};

/// Steps that the verifier should walk only once, and whose stack is free again afterwards.
/// Each returns whether it succeeded.
pub trait Steps {
    /// Runs [`Segment::read`].
    fn read(&mut self, segment: &mut Segment) -> bool;

    /// Runs [`nat_ports::claim`].
    fn claim_port(&mut self, slot: u32, backend: u32, kind: u32) -> bool;

    /// Runs [`nat_ports::try_port`].
    fn try_port(&mut self, slot: u32, rival: Rival) -> bool;

    /// Runs [`local::means_the_backend`].
    fn means_the_backend(&mut self, frontend: u32, tuple: &Tuple, inner: bool) -> bool;

    /// Runs [`rewrite::clamp_mss`].
    fn clamp_mss(&mut self, segment: &Segment, mtu: u32) -> bool;

    /// Runs [`trace::capture`].
    fn capture(&mut self, hook: u32, verdict: u32) -> bool;

    /// Gives a busy slot its place among the handshakes, and runs [`compose::keep_syn`].
    fn keep_syn(&mut self, slot: u32, segment: &Segment) -> bool;

    /// Runs [`rewrite::translate`].
    fn translate(&mut self, segment: &Segment, to: &Tuple) -> bool;

    /// Runs [`compose::turn_into_reset`].
    fn turn_into_reset(&mut self, segment: &Segment) -> bool;
}

macro_rules! steps {
    ($hook:literal, $packet:ident, $context:ident, $raw:ty) => {
        impl Steps for $packet {
            steps!(@step $hook, $context, $raw, $packet, read(packet, segment: &mut Segment) {
                checked_mut(segment)?.read(packet)
            });
            steps!(@step $hook, $context, $raw, $packet, claim_port(packet, slot: u32, backend: u32, kind: u32) {
                nat_ports::claim(packet, slot, backend, State(kind))
            });
            steps!(@step $hook, $context, $raw, $packet, try_port(packet, slot: u32, rival: Rival) {
                nat_ports::try_port(packet, slot, rival)
            });
            steps!(@step $hook, $context, $raw, $packet, means_the_backend(packet, frontend: u32, tuple: &Tuple, inner: bool) {
                local::means_the_backend(packet, frontend, checked(tuple)?, inner).then_some(())
            });
            steps!(@step $hook, $context, $raw, $packet, clamp_mss(packet, segment: &Segment, mtu: u32) {
                rewrite::clamp_mss(packet, checked(segment)?, mtu)
            });
            steps!(@step $hook, $context, $raw, $packet, capture(packet, hook: u32, verdict: u32) {
                trace::capture(packet, &$context::new(packet.context), hook, verdict);
                Some(())
            });
            steps!(@step $hook, $context, $raw, $packet, keep_syn(packet, slot: u32, segment: &Segment) {
                compose::keep_syn(packet, checked(segment)?, table::take_handshake(&Entry::at(slot)?)?)
            });
            steps!(@step $hook, $context, $raw, $packet, translate(packet, segment: &Segment, to: &Tuple) {
                rewrite::translate(packet, checked(segment)?, checked(to)?).ok()
            });
            steps!(@step $hook, $context, $raw, $packet, turn_into_reset(packet, segment: &Segment) {
                compose::turn_into_reset(packet, checked(segment)?).ok()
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
            $name(self.context $(, $argument)*)
        }
    };
}

steps!("xdp", Xdp, XdpContext, xdp_md);
steps!("tc", Tc, TcContext, __sk_buff);

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn xdp_shortcut(context: *mut xdp_md, is_ipv4: bool) -> Attempt {
    shortcut::take(&mut Xdp::new(&XdpContext::new(context)), is_ipv4)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn tc_shortcut(context: *mut __sk_buff, is_ipv4: bool) -> Attempt {
    shortcut::take(&mut Tc::new(&TcContext::new(context)), is_ipv4)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn tc_retry(
    context: *mut __sk_buff,
    slot: u32,
    state: u32,
    refused: bool,
) -> Attempt {
    retry::rebuild(&mut Tc::new(&TcContext::new(context)), slot, State(state), refused)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn tc_find_quoted(context: *mut __sk_buff, refusal: bool) -> u64 {
    icmp::find(&mut Tc::new(&TcContext::new(context)), refusal).map_or(0, |found| found.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn tc_translate_quote(
    context: *mut __sk_buff,
    slot: u32,
    for_client: bool,
    onward: bool,
) -> bool {
    icmp::translate(&mut Tc::new(&TcContext::new(context)), slot, for_client, onward).is_some()
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn tc_too_big(context: *mut __sk_buff, segment: &Segment, mtu: u32) -> bool {
    let mut packet = Tc::new(&TcContext::new(context));
    checked(segment)
        .is_some_and(|segment| quote::turn_into_too_big(&mut packet, segment, mtu).is_ok())
}
