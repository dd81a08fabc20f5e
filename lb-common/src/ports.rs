//! Ranges of SNAT ports, and the order in which they are tried.
//!
//! A cursor per backend moves up through the range, so a port is reused as late as possible.
//! Connections that were opened together and stay open leave a long run of taken ports. Growing
//! strides cross such a run within one SYN, where single steps would refuse hundreds of clients.

use bytemuck::{Pod, Zeroable};

use crate::net::Port;

/// A range of ports, in one word so that it changes at once.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C, align(4))]
pub struct Ports {
    /// The lowest port of the range.
    pub first: u16,
    /// The number of ports in the range.
    pub count: u16,
}

impl Ports {
    /// Whether the port is in the range.
    pub const fn contains(self, port: Port) -> bool {
        port.number().wrapping_sub(self.first) < self.count
    }
}

/// Upper bound on the SNAT ports that one SYN tries.
pub const ATTEMPTS: u32 = 64;

/// The sum of `attempt²` over all attempts.
const SQUARES: u32 = (ATTEMPTS - 1) * ATTEMPTS * (2 * ATTEMPTS - 1) / 6;

/// How far the cursor moves for this attempt, in a range of `count` ports.
///
/// All attempts together go round the range about once, and try each port of a small one.
#[expect(clippy::cast_possible_truncation, reason = "it is less than `count`")]
pub const fn stride(attempt: u32, count: u32) -> u32 {
    1 + ((attempt * attempt) as u64 * count.saturating_sub(ATTEMPTS) as u64 / SQUARES as u64) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn walk(count: u32) -> impl Iterator<Item = u32> {
        (0..ATTEMPTS).scan(0, move |at, attempt| {
            *at += stride(attempt, count);
            Some(*at)
        })
    }

    #[test]
    fn a_small_range_is_tried_port_by_port() {
        assert!(walk(ATTEMPTS).eq(1..=ATTEMPTS));
    }

    #[test]
    fn a_large_range_starts_at_the_next_port_and_is_crossed_once() {
        for count in [1000, 28_976, 65_535, 64 * 65_535] {
            assert_eq!(walk(count).next(), Some(1));
            assert!((count - ATTEMPTS..=count).contains(&walk(count).last().unwrap()));
        }
    }
}
