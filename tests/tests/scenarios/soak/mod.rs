//! Every fault, in seeded pairs, under transfers whose every byte is checked.
//!
//! `cargo xtask test --soak 10m --seed N` sets the two variables. The seed fixes the faults and the
//! transfers, though not how they interleave.

mod faults;
mod traffic;

use std::{
    env, thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use faults::{BackendFault, BalancerFault, Harm, Site};
use testbed::{Lab, Stream, wait_until, wait_up_to};
use traffic::Break;

use crate::pins;

/// An abandoned handshake keeps its entry for 30 s, and the sweep needs a while to come by.
const EXPIRY_TIMEOUT: Duration = Duration::from_mins(2);

#[test]
fn mixed_faults_corrupt_nothing_and_leak_nothing() {
    let setting = |name, default: &str| env::var(name).unwrap_or_else(|_| default.to_owned());
    let length = humantime::parse_duration(&setting("APILB_SOAK", "15s")).expect("bad --soak");
    let seed = setting("APILB_SEED", "6443").parse().expect("bad --seed");
    println!("seed {seed}");
    let mut random = Rng::with_seed(seed);

    let lab = crate::heavy_lab();
    let mut site = Site::new(&lab, random.fork());
    let (harms, report) =
        traffic::during(&lab, random.fork(), || inflict(&mut site, &mut random, length));
    println!(
        "{} connections, {} bytes, {} broken",
        report.opened,
        report.bytes,
        report.breaks.len()
    );

    let unexcused: Vec<_> =
        report.breaks.iter().filter(|one| !harms.iter().any(|harm| excuses(harm, one))).collect();
    assert!(unexcused.is_empty(), "these broke with no fault of their backend: {unexcused:#?}");
    assert!(!report.open.is_empty(), "no connection is left to count");
    let _evidence = Leftovers(&lab);
    await_true_counts(&site, &report.open);

    report.open.into_iter().for_each(Stream::close);
    await_true_counts(&site, &[]);
    wait_up_to(EXPIRY_TIMEOUT, "the table is empty", || pins::indexed(&lab).is_empty());
}

/// Deals from shuffled decks, so that even the shortest run has every fault.
fn inflict(site: &mut Site, random: &mut Rng, length: Duration) -> Vec<Harm> {
    let (start, mut harms) = (Instant::now(), Vec::new());
    let (mut of_backends, mut of_balancer) = (BackendFault::ALL, BalancerFault::ALL);
    for deck in 0.. {
        random.shuffle(&mut of_backends);
        random.shuffle(&mut of_balancer);
        for (first, &second) in of_backends.into_iter().zip(of_balancer.iter().cycle()) {
            if deck > 0 && start.elapsed() > length {
                return harms;
            }
            // Now and then long enough for a frozen backend to lose its connections.
            let hold = if deck > 1 && random.u8(..8) == 0 { 12_000 } else { random.u64(200..2000) };
            let victim = random.usize(..site.backends.len());
            println!("{:.1?}: b{} {first:?}, {second:?}, {hold} ms", start.elapsed(), victim + 1);
            harms.extend(site.suffer(victim, first, second, Duration::from_millis(hold)));
        }
    }
    unreachable!("the decks never run out")
}

/// A connection that no backend has greeted yet may have been on its way to any.
fn excuses(harm: &Harm, broken: &Break) -> bool {
    harm.time.start <= broken.time.end
        && broken.time.start <= harm.time.end
        && broken.backend.as_ref().is_none_or(|backend| harm.backends.contains(backend))
}

/// Waits until the agent, the client and the backends' kernels agree on what is open.
#[track_caller]
fn await_true_counts(site: &Site, open: &[Stream]) {
    let expected = site.backends.each_ref().map(|backend| {
        open.iter().filter(|stream| stream.backend == backend.host.name).count() as u64
    });
    wait_until(&format!("the backends have {expected:?} sockets"), || {
        // Probes come from the last of `nat-ports`.
        let list = "ss --no-header --tcp --numeric state established dport lt :29936";
        site.backends.each_ref().map(|backend| backend.host.run(list).lines().count() as u64)
            == expected
    });
    wait_up_to(EXPIRY_TIMEOUT, &format!("the agent counts {expected:?}"), || {
        site.agent.each_backend("connections") == expected
    });
    site.agent.await_connections(open.len() as u64);
}

/// Shows the table if the test fails.
struct Leftovers<'a>(&'a Lab);

impl Drop for Leftovers<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            for entry in pins::indexed(self.0).iter().filter(|entry| !entry.state.is_over()) {
                let (state, backend) = (entry.state, entry.backend);
                eprintln!("{:?} {:#x} to {backend}: {:?}", state.phase(), state.0, entry.seq);
            }
        }
    }
}
