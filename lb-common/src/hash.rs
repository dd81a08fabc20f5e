//! The hash behind Maglev and `sticky`.
//!
//! It has no seed and reads addresses as numbers, so that all nodes send a client the same way.

use crate::net::{Address, Port, Tuple};

/// 2^64 divided by the golden ratio: an odd multiplier whose bits have no pattern.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Folds `value` into the hash `state`.
pub const fn mix(state: u64, value: u64) -> u64 {
    let x = (state ^ value).wrapping_mul(MULTIPLIER);
    let x = (x ^ (x >> 32)).wrapping_mul(MULTIPLIER);
    x ^ (x >> 29)
}

/// Hashes an address and a port.
pub fn endpoint(address: &Address, port: Port) -> u64 {
    let word = |index: usize| u64::from(u32::from_be(address.0[index]));
    let state = mix(MULTIPLIER, word(0) << 32 | word(1));
    mix(mix(state, word(2) << 32 | word(3)), u64::from(port.number()))
}

/// A quick hash of a tuple's most varied words, for the flow cache.
#[inline]
pub fn tuple(tuple: &Tuple) -> u64 {
    let (source, destination) = (&tuple.source.0, &tuple.destination.0);
    mix(
        u64::from(source[3] ^ source[1]) << 32 | u64::from(destination[3]),
        u64::from(tuple.ports()).wrapping_mul(MULTIPLIER),
    )
}

/// Hashes a name.
pub fn text(text: &str) -> u64 {
    text.bytes().fold(MULTIPLIER, |state, byte| mix(state, u64::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_ports_spread_evenly() {
        let address = Address::from_ipv4(0xc000_0201_u32.to_be());
        let mut buckets = [0_u32; 7];
        for port in 32768..60768 {
            buckets[usize::try_from(endpoint(&address, Port::new(port)) % 7).unwrap()] += 1;
        }
        assert!(buckets.iter().all(|count| (3800..4200).contains(count)), "{buckets:?}");
    }
}
