//! Asks which of the host's own sockets uses a tuple.

#![expect(unsafe_code, reason = "socket look-up helpers")]

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, bpf_sock_tuple},
    cty::c_void,
    helpers::{bpf_sk_release, bpf_skc_lookup_tcp},
};
use lb_common::net::Tuple;

use super::narrow;

/// The kind of socket that would receive a segment.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Socket {
    None,
    Listener,
    Connected,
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
        let connected = (*socket).state != BPF_TCP_LISTEN;
        bpf_sk_release(socket.cast());
        if connected { Socket::Connected } else { Socket::Listener }
    }
}
