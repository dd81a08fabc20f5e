//! The Internet checksum (RFC 1071) and its incremental update (RFC 1624).
//!
//! Words are summed as they lie in memory: a one's-complement sum is the same in either byte order.

use crate::net::{Address, Tuple};

const TCP_PROTOCOL: u32 = 6;

/// A one's-complement sum, or the change in one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(u64);

impl Sum {
    /// The sum of nothing.
    pub const ZERO: Self = Self(0);

    /// The sum of a TCP pseudo-header.
    pub fn pseudo_header(tuple: &Tuple, tcp_length: u32) -> Self {
        Self::addresses(tuple).word(TCP_PROTOCOL.to_be()).word(tcp_length.to_be())
    }

    /// The sum of both addresses. The `ffff` of a mapped IPv4 address is all ones, which adds zero.
    pub fn addresses(tuple: &Tuple) -> Self {
        Self::ZERO.address(&tuple.source).address(&tuple.destination)
    }

    fn address(self, address: &Address) -> Self {
        let [a, b, c, d] = address.0;
        self.word(a).word(b).word(c).word(d)
    }

    /// Adds a 16- or 32-bit word.
    pub fn word(self, word: impl Into<u32>) -> Self {
        Self(self.0 + u64::from(word.into()))
    }

    /// Adds the change from one word to another.
    pub fn replace(self, old: impl Into<u32>, new: impl Into<u32>) -> Self {
        self.word(!old.into()).word(new)
    }

    /// Adds another sum.
    pub const fn plus(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    /// Folds the carries in.
    #[expect(clippy::cast_possible_truncation, reason = "four rounds leave 16 bits of any 64")]
    pub const fn fold(self) -> u16 {
        let sum = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        let sum = (sum & 0xffff) + (sum >> 16);
        let sum = (sum & 0xffff) + (sum >> 16);
        ((sum & 0xffff) + (sum >> 16)) as u16
    }

    /// The checksum field for data with this sum.
    pub const fn checksum(self) -> u16 {
        !self.fold()
    }

    /// The checksum field after its data changed by this much. A wrong checksum stays wrong.
    pub fn update(self, checksum: u16) -> u16 {
        self.word(!checksum).checksum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(words: &[u16]) -> Sum {
        words.iter().fold(Sum::ZERO, |sum, &word| sum.word(word))
    }

    #[test]
    fn matches_the_example_of_rfc_1071() {
        assert_eq!(sum(&[0x0001, 0xf203, 0xf4f5, 0xf6f7]).fold(), 0xddf2);
    }

    #[test]
    fn update_handles_the_boundary_case_of_rfc_1624() {
        assert_eq!(Sum::ZERO.replace(0x5555_u16, 0x3285_u16).update(0xdd2f), 0x0000);
    }

    #[test]
    fn every_carry_is_folded() {
        for raw in [u64::MAX, u64::MAX - 1, 0xffff_0000_ffff_ffff, 0x1_ffff_ffff, 0x1_0000] {
            assert_eq!(u64::from(Sum(raw).fold()) % 0xffff, raw % 0xffff);
        }
    }
}
