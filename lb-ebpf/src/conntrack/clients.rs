//! Counts each client's established connections, for `max-connections-per-client`.
//!
//! Handshakes do not count, since anyone can forge them in a client's name. Two CPUs can lose a step
//! while a count passes through zero, which the agent's survey puts right.

use aya_ebpf::bindings::BPF_NOEXIST;
use lb_common::{layout::ScopedAddress, net::Tuple};

use crate::sys::{self, maps};

/// Whether the sender of `tuple` may have no more connections to the service of this backend.
#[inline(always)]
pub(crate) fn is_at_limit(backend: u32, tuple: &Tuple) -> bool {
    has_limit(backend) && client_is_at_limit(backend, tuple)
}

/// Adds `change`, which is 1 or -1, to the count of the sender of `tuple`.
#[inline(always)]
pub(super) fn count(backend: u32, tuple: &Tuple, change: i32) {
    let Some(backend) = maps::backend(backend).filter(|it| it.as_ref().client_limit() != 0) else {
        return;
    };
    let client: &ScopedAddress = &backend.as_ref().client(tuple.source);
    if change > 0 && maps::CLIENTS.insert(client, 1, BPF_NOEXIST.into()).is_ok() {
        return;
    }
    let Some(count) = maps::client_count(client) else { return };
    if count.fetch_add(change).cast_signed() + change <= 0 {
        let _ = maps::CLIENTS.remove(client);
    }
}

#[inline(always)]
fn has_limit(backend: u32) -> bool {
    maps::backend(backend).is_some_and(|backend| backend.as_ref().client_limit() != 0)
}

#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn client_is_at_limit(backend: u32, tuple: &Tuple) -> bool {
    let (Some(backend), Some(tuple)) = (maps::backend(backend), sys::checked(tuple)) else {
        return false;
    };
    let backend = backend.as_ref();
    let count = maps::client_count(&backend.client(tuple.source));
    count.is_some_and(|count| count.get().cast_signed() >= backend.client_limit().cast_signed())
}
