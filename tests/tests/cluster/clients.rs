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
}

impl Clients {
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let watches = cluster.api.watch_each(ENDPOINT, CONTROL_PLANE);
        let load = cluster.api.load_with_timeout(ENDPOINT, RATE, TIMEOUT);
        let this = Self { watches, load, loss: None };
        this.assert_watches_go_on(cluster);
        this
    }

    /// Takes an apiserver away by `work`, and waits until its watch has ended.
    pub(crate) fn lose(&mut self, apiserver: SocketAddr, work: impl FnOnce()) {
        let start = Instant::now();
        work();
        let end = Instant::now();
        self.loss = Some(start..end);
        for lost in self.watches.extract_if(.., |watch| watch.apiserver == apiserver) {
            wait_until("the lost apiserver's watch ends", || lost.end().is_some());
            assert!(!lost.has_timed_out(), "the watch on {apiserver} was left hanging");
            let delay = lost.end().unwrap().saturating_duration_since(start);
            println!(
                "  its watch ended after {delay:.1?}; the node was gone after {:.1?}",
                end - start
            );
        }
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

    /// Asserts that every apiserver gets clients again, that no connect has failed, and that no
    /// request has but one that was under way at the loss.
    pub(crate) fn finish(self, cluster: &Cluster) {
        cluster.api.watch_each(ENDPOINT, CONTROL_PLANE);
        self.assert_watches_go_on(cluster);
        let attempts = self.load.finish(&cluster.api);
        let is_excused = |one: &&Attempt| {
            let overlaps = |loss: &Range<_>| one.start < loss.end && one.end > loss.start;
            matches!(one.outcome, Outcome::FailedRequest(_))
                && self.loss.as_ref().is_some_and(overlaps)
        };
        let failed = attempts.iter().filter(|one| !matches!(one.outcome, Outcome::Served(_)));
        let (excused, others): (Vec<_>, Vec<_>) = failed.partition(is_excused);
        assert!(attempts.len() > excused.len(), "no request was served");
        assert!(others.is_empty(), "the loss was at {:?}: {others:#?}", self.loss);
        println!("  {} of {} requests failed", excused.len(), attempts.len());
    }
}
