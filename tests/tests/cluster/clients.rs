//! A watch on each apiserver and a stream of requests, all through the VIP, while something is done.

use std::{
    net::SocketAddr,
    ops::Range,
    sync::atomic::{AtomicU32, Ordering},
    time::Instant,
};

use testbed::{Attempt, Load, Outcome, TIMEOUT, Watch, wait_until};

use crate::{CONTROL_PLANE, Cluster, ENDPOINT, settle};

/// New connections a second.
const RATE: u32 = 10;

pub(crate) struct Clients {
    watches: Vec<Watch>,
    load: Load,
    /// The time in which a node was being lost.
    loss: Option<Range<Instant>>,
    /// The times in which the VIP was being moved.
    moves: Vec<Range<Instant>>,
}

impl Clients {
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let watches = cluster.api.watch_each(ENDPOINT, CONTROL_PLANE);
        let load = cluster.api.load_with_timeout(ENDPOINT, RATE, TIMEOUT);
        let this = Self { watches, load, loss: None, moves: Vec::new() };
        this.assert_watches_go_on(cluster);
        this
    }

    /// Takes an apiserver away by `work`, and waits until its watch has ended.
    pub(crate) fn lose(&mut self, apiserver: SocketAddr, work: impl FnOnce()) {
        let start = Instant::now();
        work();
        self.loss = Some(start..Instant::now());
        println!("  the node was gone after {:.1?}", start.elapsed());
        self.await_end_of_watch(apiserver, start);
    }

    /// Has `work` move the VIP, once.
    pub(crate) fn follow_vip(&mut self, work: impl FnOnce()) {
        let start = Instant::now();
        work();
        self.moves.push(start..Instant::now());
    }

    /// Waits until an apiserver's watch has ended, by a cause that began at `start`.
    pub(crate) fn await_end_of_watch(&mut self, apiserver: SocketAddr, start: Instant) {
        let index = self.watches.iter().position(|watch| watch.apiserver == apiserver);
        let watch = self.watches.remove(index.expect("each apiserver has a watch"));
        wait_until("the apiserver's watch ends", || watch.end().is_some());
        assert!(!watch.has_timed_out(), "the watch on {apiserver} was left hanging");
        let delay = watch.end().unwrap().checked_duration_since(start);
        println!("  its watch ended after {:.1?}", delay.expect("the watch ended without cause"));
    }

    /// Writes to the cluster, and waits until each watch has seen it.
    pub(crate) fn assert_watches_go_on(&self, cluster: &Cluster) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let mut name = String::new();
        // A write fails while etcd elects a leader, and may have been made all the same.
        settle("a write succeeds", || {
            name = format!("item-{}", COUNT.fetch_add(1, Ordering::Relaxed));
            cluster.nodes.kubectl(&format!("create configmap {name}")).code == Some(0)
        });
        for watch in &self.watches {
            watch.await_event(&name);
        }
    }

    /// Asserts that every apiserver gets clients again, and that no connect has failed. Requests may
    /// have failed only during the loss, and no more than the lost apiserver's share of those then.
    /// A move of the VIP may reset one, if that was too young to be replicated.
    pub(crate) fn finish(self, cluster: &Cluster) {
        cluster.api.watch_each(ENDPOINT, CONTROL_PLANE);
        self.assert_watches_go_on(cluster);
        let attempts = self.load.finish(&cluster.api);
        let overlaps = |one: &&Attempt| self.loss.as_ref().is_some_and(|loss| is_during(one, loss));
        let is_excused =
            |one: &&Attempt| matches!(one.outcome, Outcome::FailedRequest(_)) && overlaps(one);
        let failed = attempts.iter().filter(|one| !matches!(one.outcome, Outcome::Served(_)));
        let (excused, mut others): (Vec<_>, Vec<_>) = failed.partition(is_excused);
        let failures = excused.len() + others.len();
        for time in &self.moves {
            let is_young = |one: &&Attempt| {
                matches!(one.outcome, Outcome::FailedRequest(_)) && is_during(one, time)
            };
            if let Some(index) = others.iter().position(is_young) {
                others.remove(index);
            }
        }
        assert!(attempts.len() > failures, "no request was served");
        assert!(others.is_empty(), "the loss was at {:?}: {others:#?}", self.loss);
        // A request that fails has not said where it was, and of a few, chance decides the share.
        let share = attempts.iter().filter(overlaps).count() / CONTROL_PLANE + 2;
        assert!(excused.len() <= share, "the loss was at {:?}: {excused:#?}", self.loss);
        println!("  {failures} of {} requests failed", attempts.len());
    }
}

fn is_during(attempt: &Attempt, time: &Range<Instant>) -> bool {
    attempt.start < time.end && attempt.end > time.start
}
