//! The flow cache in front of the index. The fast path reads it with no helper call and one load
//! from memory.
//!
//! A bucket has the last four [`IndexValue`]s that were put there, each with a tag from its tuple's
//! hash. One may be stale, torn or another tuple's, so the caller must compare the entry's tuple.

use lb_common::{hash, layout::IndexValue, net::Tuple, tcp::Side};

use super::Entry;
use crate::sys::{
    MapPtr,
    maps::{self, FlowBucket},
    setting,
};

/// The bits of a cached word that hold the [`IndexValue`]: enough for the largest table. The rest is the tag.
const VALUE_MASK: u32 = (1 << 26) - 1;

/// The tuple's bucket and tag.
#[inline(always)]
fn bucket(tuple: &Tuple) -> Option<(MapPtr<FlowBucket>, u32)> {
    let [tag, position] = bytemuck::cast::<u64, [u32; 2]>(hash::tuple(tuple));
    let position = (u64::from(position) * u64::from(setting!(slots))) >> 32;
    Some((maps::flow_bucket(position.try_into().ok()?)?, tag & !VALUE_MASK))
}

/// The newest value with this tag, or 0.
///
/// It has no branch, which the processor could not predict and the verifier would follow.
#[inline(always)]
fn newest(bucket: FlowBucket, tag: u32) -> IndexValue {
    let pick = |found: u32, word: u32| {
        let differs = (u64::from((word ^ tag) & !VALUE_MASK).wrapping_neg() >> 32) as u32;
        found & differs | word & !differs
    };
    IndexValue(bucket.into_iter().rev().fold(0, pick) & VALUE_MASK)
}

/// The entry and the side that may have `tuple`.
#[inline(always)]
pub(crate) fn find(tuple: &Tuple) -> Option<(Entry, Side)> {
    let (bucket, tag) = bucket(tuple)?;
    Entry::indexed(newest(bucket.get(), tag))
}

/// Makes [`find`] return `value` for `tuple`, and returns whether that was a miss before.
#[inline(always)]
pub(crate) fn fill(tuple: &Tuple, value: IndexValue) -> bool {
    let Some((bucket, tag)) = bucket(tuple) else { return false };
    let words @ [first, second, third, _] = bucket.get();
    let is_miss = newest(words, tag) != value;
    if is_miss {
        bucket.set([tag | value.0, first, second, third]);
    }
    is_miss
}
