//! The fewest resets that even a service's backends out.

use std::cmp::Reverse;

/// How many connections each backend must lose. Each is given as its connections and its weight.
pub(crate) fn surpluses(backends: &[(u32, u32)]) -> Vec<u32> {
    let sum =
        |part: fn(&(u32, u32)) -> u32| backends.iter().map(|it| u64::from(part(it))).sum::<u64>();
    let (total, weights) = (sum(|it| it.0), sum(|it| it.1).max(1));
    let exact = |index: usize| total * u64::from(backends[index].1);
    let mut shares: Vec<_> = (0..backends.len()).map(|index| exact(index) / weights).collect();
    // A share may be rounded either way. Rounding a full backend's up saves a reset.
    let mut order: Vec<_> =
        (0..backends.len()).filter(|&index| exact(index) % weights != 0).collect();
    order.sort_by_key(|&index| Reverse(u64::from(backends[index].0).saturating_sub(shares[index])));
    let left = total - shares.iter().sum::<u64>();
    for (index, _) in order.into_iter().zip(0..left) {
        shares[index] += 1;
    }
    let surplus = |(&(open, _), share): (&(u32, u32), u64)| {
        open.saturating_sub(share.try_into().unwrap_or(u32::MAX))
    };
    backends.iter().zip(shares).map(surplus).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_exceeds_a_share_is_reset() {
        assert_eq!(surpluses(&[(30, 1), (0, 1), (0, 1)]), [20, 0, 0]);
        assert_eq!(surpluses(&[(0, 1), (16, 1), (16, 1)]), [0, 5, 5]);
        assert_eq!(surpluses(&[(10, 1), (11, 1), (11, 1)]), [0, 0, 0]);
        assert_eq!(surpluses(&[(20, 1), (20, 3)]), [10, 0]);
        assert_eq!(surpluses(&[(1, 1), (0, 1)]), [0, 0]);
    }
}
