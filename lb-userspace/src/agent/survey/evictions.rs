//! Paced resets: of a backend that stays unready, and of what a drain's timeout leaves.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::oneshot::error::TryRecvError;

use crate::{
    agent::{
        context::Context,
        resets::{Receipt, Resets},
    },
    config::Period,
    datapath::Table,
    model::{
        BackendKey,
        health::{Cause, State},
    },
    plan::resets::Order,
};

/// The time between two batches, and how many batches a backend's connections are spread over.
const STEP: Duration = Duration::from_millis(250);
const STEPS: u32 = 40;
/// So that a few connections do not take that long: about 50 a second.
const SMALLEST_BATCH: u32 = 12;
/// The pause after a batch that found nothing, as on a standby.
const IDLE_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Evictions {
    /// Since when each backend has been unready while another was up.
    unready_since: BTreeMap<BackendKey, Instant>,
    jobs: BTreeMap<BackendKey, Job>,
    last_step: Option<Instant>,
}

struct Job {
    batch: u32,
    receipt: Option<Receipt>,
    not_before: Instant,
}

impl Evictions {
    /// Whether no eviction can become due before the context changes.
    pub(super) fn is_idle(&self, context: &Context) -> bool {
        let is_well = |health| matches!(health, State::Up | State::Unknown);
        let backends = &context.view.plan.backends;
        self.jobs.is_empty()
            && self.unready_since.is_empty()
            && context.view.basis.resolved.desired.applied.drain_deadlines.is_empty()
            && context
                .probes
                .iter()
                .all(|(key, probed)| probed.evict_after.is_none() || is_well(backends[key].health))
    }

    pub(super) fn tick(&mut self, context: &Context, table: &Table, resets: &Resets, now: Instant) {
        if self.last_step.is_some_and(|last| now - last < STEP) {
            return;
        }
        self.last_step = Some(now);
        let mut due = self.unready(context, now);
        due.extend(past_deadline(context));
        self.jobs.retain(|key, _| due.contains_key(key));
        let mut orders = Vec::new();
        for (key, (cause, evidence)) in due {
            let (left, Some(index)) = (context.connections(table, key), context.index(key)) else {
                continue;
            };
            let job = self.jobs.entry(key).or_insert(Job {
                batch: SMALLEST_BATCH,
                receipt: None,
                not_before: now,
            });
            job.batch = job.batch.max(left.div_ceil(STEPS));
            match job.receipt.as_mut().map(Receipt::try_recv) {
                Some(Err(TryRecvError::Empty)) => continue,
                Some(Ok(0) | Err(TryRecvError::Closed)) => job.not_before = now + IDLE_PAUSE,
                _ => {}
            }
            job.receipt = None;
            if left > 0 && now >= job.not_before {
                orders.push(Order {
                    count: job.batch as usize,
                    ..Order::new(key, index, cause, evidence)
                });
            }
        }
        let keys: Vec<_> = orders.iter().map(|order| order.key).collect();
        for (key, receipt) in keys.into_iter().zip(resets.order(orders)) {
            self.jobs.entry(key).and_modify(|job| job.receipt = Some(receipt));
        }
    }

    /// The backends that have been unready for their `evict-after`.
    fn unready(
        &mut self,
        context: &Context,
        now: Instant,
    ) -> BTreeMap<BackendKey, (Cause, String)> {
        let (plan, before, mut due) =
            (&context.view.plan, std::mem::take(&mut self.unready_since), BTreeMap::new());
        for (&key, probed) in &context.probes {
            let (Some(limit), backend) = (probed.evict_after, plan.backends[&key]) else {
                continue;
            };
            // One that refuses may be shutting down with its watches open. Silence has its own rules.
            let is_unready = !matches!(backend.health, State::Up | State::Unknown)
                && probed.handle.liveness().silence < limit.min(IDLE_PAUSE) / 2;
            // Without etcd, an apiserver that has restarted denies every probe, and so counts as up.
            let is_better = |other: &BackendKey| {
                let found = context.view.findings.get(other);
                backend.health != State::Unready
                    || found.is_none_or(|it| !it.health.readiness_unknown)
            };
            if is_unready && !backend.eligible && plan.alternatives_to(key).any(is_better) {
                let since = before.get(&key).copied().unwrap_or(now);
                self.unready_since.insert(key, since);
                if now - since >= limit {
                    let reason =
                        context.view.findings.get(&key).map_or("", |found| &found.health.reason);
                    let evidence = format!(
                        "it has not been up for {}, while another backend has: {reason}",
                        Period(limit)
                    );
                    due.insert(key, (Cause::Evicted, evidence));
                }
            }
        }
        due
    }
}

/// The backends whose drain has timed out.
fn past_deadline(context: &Context) -> Vec<(BackendKey, (Cause, String))> {
    let (deadlines, now) =
        (&context.view.basis.resolved.desired.applied.drain_deadlines, SystemTime::now());
    let due = |&key: &BackendKey| {
        let deadline = humantime::format_rfc3339_seconds(
            *deadlines.get(&key.address).filter(|&&deadline| deadline <= now)?,
        );
        Some((key, (Cause::Drained, format!("the drain's timeout ended at {deadline}"))))
    };
    context
        .view
        .plan
        .backends
        .keys()
        .take_while(|_| !deadlines.is_empty())
        .filter_map(due)
        .collect()
}
