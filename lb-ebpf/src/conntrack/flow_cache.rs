//! The flow cache in front of the index. The fast path reads it with no helper call and one load
//! from memory.
//!
//! A bucket has the last eight [`IndexValue`]s that were put there, each added to a tag from its
//! tuple's hash. A word less another tuple's tag is rarely within the table, so all the bits that the
//! table's length leaves over tell tuples apart. A value may still be stale, torn or another tuple's,
//! so the caller must compare the entry's tuple.

use lb_common::{hash, layout::IndexValue, net::Tuple, tcp::Side};

use super::Entry;
use crate::sys::{
    MapPtr,
    maps::{self, FlowBucket},
};

/// Beyond every table.
const NO_VALUE: u32 = u32::MAX;

/// A tuple's place in the cache.
#[derive(Clone, Copy)]
struct Place {
    bucket: MapPtr<FlowBucket>,
    tag: u32,
    /// The highest [`IndexValue`] of this table.
    last_value: u64,
}

impl Place {
    #[inline(always)]
    fn of(tuple: &Tuple) -> Option<Self> {
        let [tag, position] = bytemuck::cast::<u64, [u32; 2]>(hash::tuple(tuple));
        let slots = u64::from(maps::SLOTS.load());
        // There is a bucket for every two slots.
        let bucket = maps::flow_bucket(((u64::from(position) * slots) >> 33) as u32)?;
        Some(Self { bucket, tag, last_value: (2 * slots).wrapping_sub(1) })
    }

    /// The newest value with this tag, or [`NO_VALUE`].
    #[inline(always)]
    fn newest(self) -> IndexValue {
        let value = |index: usize| self.bucket.at(index).get().wrapping_sub(self.tag);
        // Unless the table is nearly full, most tuples have a bucket to themselves.
        let first = value(0);
        if u64::from(first) <= self.last_value {
            return IndexValue(first);
        }
        // The rest has no branch, which the processor could not predict and the verifier would follow.
        let pick = |found: u32, index: usize| {
            let value = value(index);
            let is_beyond = (self.last_value.wrapping_sub(value.into()) >> 32) as u32;
            value ^ ((value ^ found) & is_beyond)
        };
        IndexValue([7, 6, 5, 4, 3, 2, 1].into_iter().fold(NO_VALUE, pick))
    }
}

/// The entry and the side that may have `tuple`.
#[inline(always)]
pub(crate) fn find(tuple: &Tuple) -> Option<(Entry, Side)> {
    Entry::indexed(Place::of(tuple)?.newest())
}

/// Makes [`find`] return `value` for `tuple`, and returns whether that was a miss before.
#[inline(always)]
pub(crate) fn fill(tuple: &Tuple, value: IndexValue) -> bool {
    let Some(place) = Place::of(tuple) else { return false };
    let is_miss = place.newest() != value;
    if is_miss {
        let [older @ .., _] = place.bucket.get();
        for (index, word) in older.into_iter().enumerate() {
            place.bucket.at(index + 1).set(word);
        }
        place.bucket.at(0).set(place.tag.wrapping_add(value.0));
    }
    is_miss
}
