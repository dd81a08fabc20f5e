//! A cache in front of the index, which the shortcut reads with no call and one cache miss.
//!
//! Each bucket has the last four links that were put there, each with a tag from its tuple's hash.
//! A hint may be stale, torn or another tuple's, so it counts only if the slot has the tuple.

use lb_common::{hash, net::Tuple, tcp::Side};

use crate::{
    maps::{self, setting},
    shared::Shared,
    table::Entry,
};

/// Enough for twice the most slots, and the rest is the tag.
const LINK_BITS: u32 = 26;
const LINK: u32 = (1 << LINK_BITS) - 1;

pub type Bucket = [u32; 4];

#[inline(always)]
fn bucket(tuple: &Tuple) -> Option<(Shared<Bucket>, u32)> {
    let [tag, place] = bytemuck::cast::<u64, [u32; 2]>(hash::tuple(tuple));
    let place = (u64::from(place) * u64::from(setting!(slots))) >> 32;
    Some((maps::hints(place.try_into().ok()?)?, tag & !LINK))
}

/// The slot and the side that may have `tuple`.
#[inline(always)]
pub fn find(tuple: &Tuple) -> Option<(Entry, Side)> {
    let (bucket, tag) = bucket(tuple)?;
    // With no branch, which the processor could not predict and the verifier would follow.
    let pick = |found: u32, hint: u32| {
        let differs = (u64::from((hint ^ tag) & !LINK).wrapping_neg() >> 32) as u32;
        found & differs | hint & !differs
    };
    Entry::linked(bucket.get().into_iter().rev().fold(0, pick) & LINK)
}

#[inline(never)]
pub fn remember(tuple: &Tuple, link: u32) {
    let Some((bucket, tag)) = bucket(tuple) else { return };
    let (hint, [first, second, third, _]) = (tag | link, bucket.get());
    if first != hint {
        bucket.set([hint, first, second, third]);
        crate::report::increment(lb_common::counters::Path::FlowCacheMiss.into());
    }
}
