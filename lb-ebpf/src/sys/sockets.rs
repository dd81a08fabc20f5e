//! Asks which of the host's own sockets uses a tuple.

#![expect(unsafe_code, reason = "socket look-up helpers")]

use aya_ebpf::{
    bindings::{
        BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, bpf_sk_lookup, bpf_sock_tuple,
    },
    cty::c_void,
    helpers::{bpf_sk_release, bpf_skc_lookup_tcp},
    programs::SkLookupContext,
};
use lb_common::net::{Address, Port, Tuple};

use super::{context, low_half, narrow};

const AF_INET: usize = 2;
const IPPROTO_TCP: usize = 6;

/// The kind of socket that would receive a segment.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Socket {
    None,
    Listener,
    Connected,
    TimeWait,
}

/// Looks for the socket that would receive `tuple`.
///
/// # Safety
///
/// `context` must be the running program's.
#[inline(always)]
pub(crate) unsafe fn find(context: *mut c_void, tuple: &Tuple) -> Socket {
    let short = [tuple.source.0[3], tuple.destination.0[3], tuple.ports()];
    let namespace = i64::from(BPF_F_CURRENT_NETNS).cast_unsigned();
    // SAFETY: each key has the layout and size of one arm of `bpf_sock_tuple`, which the helper
    // only reads. The socket is read only if there is one, and released exactly once.
    unsafe {
        let look_up = |key: *const c_void, size| {
            bpf_skc_lookup_tcp(
                context,
                key.cast::<bpf_sock_tuple>().cast_mut(),
                narrow(size),
                namespace,
                0,
            )
        };
        let socket = if tuple.source.is_ipv4() {
            look_up((&raw const short).cast(), size_of_val(&short))
        } else {
            look_up(core::ptr::from_ref(tuple).cast(), size_of::<Tuple>())
        };
        if socket.is_null() {
            return Socket::None;
        }
        let state = (*socket).state;
        bpf_sk_release(socket.cast());
        match state {
            BPF_TCP_LISTEN => Socket::Listener,
            BPF_TCP_TIME_WAIT => Socket::TimeWait,
            _ => Socket::Connected,
        }
    }
}

/// The tuple for which a TCP listener is looked for. `None` for any other look-up.
#[inline(always)]
pub(crate) fn sought_tuple(context: &SkLookupContext) -> Option<Tuple> {
    let lookup = context.lookup;
    if context!(lookup, bpf_sk_lookup.protocol) != IPPROTO_TCP {
        return None;
    }
    macro_rules! address {
        ($short:ident, $long:ident) => {
            if context!(lookup, bpf_sk_lookup.family) == AF_INET {
                Address::from_ipv4(narrow(context!(lookup, bpf_sk_lookup.$short)))
            } else {
                Address([
                    narrow(context!(lookup, bpf_sk_lookup.$long[0])),
                    narrow(context!(lookup, bpf_sk_lookup.$long[1])),
                    narrow(context!(lookup, bpf_sk_lookup.$long[2])),
                    narrow(context!(lookup, bpf_sk_lookup.$long[3])),
                ])
            }
        };
    }
    Some(Tuple {
        source: address!(remote_ip4, remote_ip6),
        destination: address!(local_ip4, local_ip6),
        source_port: Port(low_half(narrow(context!(lookup, bpf_sk_lookup.remote_port)))),
        destination_port: Port::new(low_half(narrow(context!(lookup, bpf_sk_lookup.local_port)))),
    })
}
