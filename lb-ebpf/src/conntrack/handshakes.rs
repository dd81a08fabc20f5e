//! The ring of handshakes, which bounds the half-open connections and saves each one's SYN.

use lb_common::{
    layout::{self, SavedSyn, Totals},
    tcp::Phase,
};

use super::Entry;
use crate::sys::{self, MapPtr, field, maps};

/// Gives a busy slot the next position in the ring, and evicts the previous connection there unless
/// its handshake is complete. So a SYN flood can evict nothing but other handshakes.
#[inline(always)]
pub(crate) fn push(entry: &Entry) -> Option<MapPtr<SavedSyn>> {
    let number = field!(maps::totals()?, Totals.next_handshake).fetch_add(1);
    let position = number & (layout::handshakes(maps::SLOTS.load()) - 1);
    let syn = maps::saved_syn(position)?;
    let (slot, state) = (field!(syn, SavedSyn.slot), field!(syn, SavedSyn.state));
    if let Some(previous) = Entry::at(slot.get())
        && state.get().is_opening()
        && previous.state().is_opening()
        && previous.state().same_connection(state.get())
    {
        previous.release();
    }
    slot.set(entry.slot());
    state.set(entry.state().with_phase(Phase::SynSent));
    entry.handshake().set(sys::low_half(position));
    Some(syn)
}

/// The entry's saved SYN, unless a newer handshake has taken its position.
#[inline(always)]
pub(crate) fn saved_syn(entry: &Entry) -> Option<MapPtr<SavedSyn>> {
    let syn = maps::saved_syn(entry.handshake().get().into())?;
    (field!(syn, SavedSyn.slot).get() == entry.slot()).then_some(syn)
}
