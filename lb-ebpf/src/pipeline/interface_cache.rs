//! Recent copies of what `INTERFACES` says, which the fast path reads with no helper call.

use lb_common::{
    layout::InterfaceInfo,
    time::{Instant, Ticks},
};

use crate::sys::{
    self, MapPtr, field,
    maps::{self, CachedInterface},
};

/// How long a copy is used. A packet that does not fit a changed interface may be lost for that long.
const LIFETIME: Ticks = Ticks::milliseconds(100);

/// The interface with this index, if [`cache_interface`] has copied it lately.
#[inline(always)]
pub(super) fn get(index: u32, now: Instant) -> Option<MapPtr<InterfaceInfo>> {
    let cached = maps::cached_interface(index)?;
    let is_valid = field!(cached, CachedInterface.index).get() == index
        && field!(cached, CachedInterface.copied).get().is_within(LIFETIME, now);
    is_valid.then(|| field!(cached, CachedInterface.info))
}

/// Copies the interface with this index, unless the cache has it. Returns whether it did.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
pub(super) extern "C" fn cache_interface(index: u32) -> bool {
    let copied = sys::now();
    let copy = || {
        let (cached, info) = (maps::cached_interface(index)?, maps::interface(index)?.get());
        cached.set(CachedInterface { index, copied, info });
        Some(())
    };
    get(index, copied).is_none() && copy().is_some()
}
