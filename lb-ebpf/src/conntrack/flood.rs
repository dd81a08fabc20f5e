//! Keeps a flood of forged SYNs away from the table and the backends.
//!
//! While SYNs from unknown addresses come faster than handshakes can be kept, such a SYN is admitted
//! only when it comes again. A forger does not bother, and any TCP does, so no client is shut out.

use lb_common::{
    hash,
    layout::MAX_HANDSHAKES,
    net::{Address, Port, Tuple},
    time::Ticks,
};

use crate::sys::{
    self, field,
    maps::{self, Flood},
};

/// A flood has more than this in a window, and so would turn the ring of handshakes within a second.
const SYNS_PER_WINDOW: u32 = MAX_HANDSHAKES / 8;
const WINDOW: Ticks = Ticks::milliseconds(125);
/// How long a flood is taken to last after such a window.
const HOLD: Ticks = Ticks::seconds(1);

/// The place and the fingerprint of a hash. A fingerprint is never 0.
#[inline(always)]
fn split(hash: u64) -> (usize, u16) {
    ((hash >> 48) as usize, sys::low_half((hash >> 32) as u32) | 1)
}

/// Notes that a client has completed a handshake, and so is no forgery.
#[inline(always)]
pub(super) fn note_real(client: &Address) {
    let (place, fingerprint) = split(hash::endpoint(client, Port::ANY));
    if let Some(flood) = maps::flood() {
        let known = field!(flood, Flood.known).at(place);
        known.update(known.get(), fingerprint);
    }
}

/// Whether a remote client's SYN with this ISN must come again before it is admitted.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) extern "C" fn flood_challenges(tuple: &Tuple, isn: u32) -> bool {
    let (Some(flood), Some(tuple)) = (maps::flood(), sys::checked(tuple)) else { return false };
    let client = hash::endpoint(&tuple.source, Port::ANY);
    let (place, fingerprint) = split(client);
    if field!(flood, Flood.known).at(place).get() == fingerprint {
        return false;
    }
    let (now, window, syns) = (sys::now(), field!(flood, Flood.window), field!(flood, Flood.syns));
    if !window.get().is_within(WINDOW, now) {
        window.set(now);
        syns.set(0);
    }
    let flooded = field!(flood, Flood.flooded);
    if syns.fetch_add(1) == SYNS_PER_WINDOW {
        flooded.set(now);
    }
    if !flooded.get().is_within(HOLD, now) {
        return false;
    }
    // Without the port, since a NAT that has seen the client's RST may give the next SYN another.
    let (place, fingerprint) = split(hash::mix(client, isn.into()));
    let challenged = field!(flood, Flood.challenged).at(place);
    let is_first = challenged.get() != fingerprint;
    challenged.set(fingerprint);
    is_first
}
