//! Turns weights into a table that the datapath only has to index.

use std::{cmp::Reverse, collections::BinaryHeap, net::SocketAddr};

use lb_common::{
    hash,
    layout::{Policy, SCHEDULE_LENGTH},
    net::Endpoint,
};

/// Indices into `candidates`, of which there are at most 256, each with a weight above 0.
pub(crate) fn schedule(policy: Policy, candidates: &[(SocketAddr, u16)]) -> Vec<u8> {
    if candidates.is_empty() {
        Vec::new()
    } else if policy == Policy::MAGLEV || policy == Policy::STICKY {
        maglev(candidates)
    } else {
        rotation(candidates)
    }
}

/// The candidates in an endless order in which each comes evenly, as often as its weight says.
fn turns(weights: Vec<u64>) -> impl Iterator<Item = u8> {
    // A candidate's turns fall in the middle of equal steps of 1 / weight.
    let due = |turn: u64, weight: u64| ((2 * turn + 1) << 32) / weight;
    let mut queue: BinaryHeap<_> = (0..=u8::MAX)
        .zip(weights)
        .map(|(index, weight)| Reverse((due(0, weight), index, 0, weight)))
        .collect();
    std::iter::from_fn(move || {
        let Reverse((_, index, turn, weight)) = queue.pop()?;
        queue.push(Reverse((due(turn + 1, weight), index, turn + 1, weight)));
        Some(index)
    })
}

/// The weights, scaled down if need be until a whole round fits the table with a turn for each.
fn fitted_weights(candidates: &[(SocketAddr, u16)]) -> Vec<u64> {
    let weights = || candidates.iter().map(|&(_, weight)| u64::from(weight));
    let (total, room) = (weights().sum::<u64>(), (SCHEDULE_LENGTH - candidates.len()) as u64);
    weights()
        .map(|weight| if total <= room { weight } else { (weight * room / total).max(1) })
        .collect()
}

fn rotation(candidates: &[(SocketAddr, u16)]) -> Vec<u8> {
    let weights = fitted_weights(candidates);
    let round = usize::try_from(weights.iter().sum::<u64>()).unwrap_or(SCHEDULE_LENGTH);
    turns(weights).take(round).collect()
}

/// Maglev hashing (Eisenbud et al., NSDI 2016). On its turn, a candidate takes the first free entry
/// in an order that depends only on its address, so a change of candidates moves few other entries.
fn maglev(candidates: &[(SocketAddr, u16)]) -> Vec<u8> {
    let walk = |&(address, _): &(SocketAddr, u16)| {
        let endpoint = Endpoint::from(address);
        let hash = hash::endpoint(&endpoint.address, endpoint.port);
        let (high, low) = ((hash >> 32) as usize, (hash & 0xffff_ffff) as usize);
        // The length is a prime, so any step visits every entry.
        (high % SCHEDULE_LENGTH, low % (SCHEDULE_LENGTH - 1) + 1)
    };
    let mut walks: Vec<_> = candidates.iter().map(walk).collect();
    let mut table = vec![None; SCHEDULE_LENGTH];
    for index in turns(fitted_weights(candidates)).take(SCHEDULE_LENGTH) {
        let (at, step) = &mut walks[usize::from(index)];
        while table[*at].is_some() {
            *at = (*at + *step) % SCHEDULE_LENGTH;
        }
        table[*at] = Some(index);
    }
    table.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn candidates(weights: &[u16]) -> Vec<(SocketAddr, u16)> {
        (1..)
            .zip(weights)
            .map(|(port, &weight)| (SocketAddr::from(([192, 0, 2, 1], port)), weight))
            .collect()
    }

    #[test]
    fn a_round_interleaves_the_backends() {
        assert_eq!(schedule(Policy::ROUND_ROBIN, &candidates(&[4, 1, 1])), [0, 0, 1, 2, 0, 0]);
        assert_eq!(schedule(Policy::ROUND_ROBIN, &candidates(&[3, 3])), [0, 1, 0, 1, 0, 1]);
    }

    #[test]
    fn maglev_moves_few_entries_of_the_backends_that_stay() {
        let all = candidates(&[1; 10]);
        let (before, after) = (schedule(Policy::MAGLEV, &all), schedule(Policy::MAGLEV, &all[..9]));
        let moved = before.iter().zip(&after).filter(|(old, new)| **old != 9 && old != new).count();
        assert!(moved < SCHEDULE_LENGTH / 50, "{moved}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_backend_gets_its_share(weights in vec(1..=1000_u16, 1..=256)) {
            let total: f64 = weights.iter().copied().map(f64::from).sum();
            for policy in [Policy::ROUND_ROBIN, Policy::MAGLEV] {
                let table = schedule(policy, &candidates(&weights));
                prop_assert!(table.len() <= SCHEDULE_LENGTH);
                let mut counts = vec![0.0; weights.len()];
                for &index in &table {
                    counts[usize::from(index)] += 1.0;
                }
                let length: f64 = counts.iter().sum();
                for (count, &weight) in counts.iter().zip(&weights) {
                    let fair = length * f64::from(weight) / total;
                    prop_assert!(*count >= 1.0 && (count - fair).abs() <= 2.0 + fair / 20.0, "{count} for {fair}");
                }
            }
        }
    }
}
