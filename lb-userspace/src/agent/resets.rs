//! The thread that resets connections, and the counts of what was reset.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::{ConntrackEntry, Verb},
    tcp::Side,
};
use tokio::sync::oneshot;

use super::context::{Context, Contexts};
use crate::{
    datapath::{
        self, Conntrack, Sender, TableGuard,
        segments::{End, Segment},
    },
    model::{BackendKey, health::Cause},
    plan::{
        resets::{self, Order},
        survey::silence,
    },
    worker::{self, lock},
};

/// A RST is not acknowledged, so it is sent again after these times in case one is lost.
const REPEATS: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(1200)];
/// A prompt is sent once more after this time. If two nodes took a VIP at once, clients may send to the
/// wrong one until keepalived announces it again, after 5 s.
const LAST_PROMPT: Duration = Duration::from_secs(6);
/// Upper bound on the segments that are repeated between two looks for new orders.
const REPEAT_BATCH: usize = 4096;

/// Yields how many connections an order has reset.
pub(super) type Receipt = oneshot::Receiver<usize>;

/// Orders that are carried out in one scan.
type Batch = Vec<(Order, oneshot::Sender<usize>)>;

/// The way to the thread.
#[derive(Clone)]
pub(super) struct Resets {
    orders: mpsc::Sender<Batch>,
    pub counts: ResetCounts,
}

/// What has been reset since the agent started: of each backend, and under `None`, of all.
#[derive(Clone, Default)]
pub(super) struct ResetCounts(Arc<Mutex<Counts>>);

type Counts = BTreeMap<(Option<BackendKey>, Cause), u64>;

impl ResetCounts {
    pub(super) fn get(&self, backend: Option<BackendKey>, cause: Cause) -> u64 {
        lock(&self.0).get(&(backend, cause)).copied().unwrap_or(0)
    }

    /// Counts and logs some resets.
    pub(super) fn record(
        &self,
        context: &Context,
        key: BackendKey,
        cause: Cause,
        evidence: &str,
        count: usize,
    ) {
        if count == 0 {
            return;
        }
        let (mut counts, address) = (lock(&self.0), key.address);
        counts.retain(|(known, _), _| {
            known.is_none_or(|known| context.installed.contains_key(&known))
        });
        for backend in [None, Some(key)] {
            *counts.entry((backend, cause)).or_default() += count as u64;
        }
        let what = match cause {
            Cause::Silent => "is silent",
            Cause::Hung => "is hung",
            Cause::Gone => "has lost connections",
            Cause::Evicted => "stays unready",
            Cause::Drained => "is drained",
            Cause::Rebalanced => "has more than its share",
            Cause::AddressLeft => "has clients on a lost address",
        };
        log::warn!(backend:% = address, reset = count, cause:% = cause, evidence = evidence; "backend {address} {what}; connections reset: {count}; {evidence}");
    }
}

impl Resets {
    pub(super) fn start(conntrack: Conntrack, contexts: Contexts, sender: Arc<Sender>) -> Self {
        let ((orders, inbox), counts) = (mpsc::channel(), ResetCounts::default());
        let mut resetter = Resetter {
            conntrack,
            sender,
            counts: counts.clone(),
            repeats: BTreeMap::new(),
            serial: 0,
        };
        worker::spawn("resets", move || resetter.run(&inbox, &contexts));
        Self { orders, counts }
    }

    /// Never waits.
    pub(super) fn order(&self, orders: impl IntoIterator<Item = Order>) -> Vec<Receipt> {
        let with_receipt = |order| {
            let (reply, receipt) = oneshot::channel();
            ((order, reply), receipt)
        };
        let (batch, receipts): (Batch, _) = orders.into_iter().map(with_receipt).unzip();
        if !batch.is_empty() {
            // The thread runs for as long as the process does.
            let _ = self.orders.send(batch);
        }
        receipts
    }
}

struct Resetter {
    conntrack: Conntrack,
    sender: Arc<Sender>,
    counts: ResetCounts,
    /// The segments to send again, by when they are due.
    repeats: BTreeMap<(Instant, u64), Arc<Vec<Segment>>>,
    serial: u64,
}

impl Resetter {
    fn run(&mut self, inbox: &mpsc::Receiver<Batch>, contexts: &Contexts) {
        loop {
            let due = self.repeats.first_key_value().map(|(&(due, _), _)| due);
            let wait =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match inbox.recv_timeout(wait) {
                Ok(first) => {
                    let batch: Batch =
                        first.into_iter().chain(inbox.try_iter().flatten()).collect();
                    if let Some(Err(error)) =
                        contexts.latest().map(|context| self.carry_out(batch, &context))
                    {
                        log::error!("cannot reset connections: {error:#}");
                    }
                }
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    let segments =
                        self.repeats.pop_first().map(|(_, segments)| segments).unwrap_or_default();
                    segments.iter().for_each(|segment| self.sender.send(segment));
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn carry_out(&mut self, batch: Batch, context: &Context) -> Result<()> {
        let _waiting = worker::waiting_for("the resets of connections");
        let conntrack = self.conntrack.clone();
        let table = conntrack.write();
        let (slots, orders) =
            (table.slots()?, batch.iter().map(|(order, _)| order).collect::<Vec<_>>());
        let chosen = resets::decide(&orders, &context.view.plan, slots.iter(), datapath::now());
        let hop_epoch = table.settings()?.hop_epoch;
        for ((order, reply), chosen) in batch.into_iter().zip(chosen) {
            let (mut count, mut sent) = (0, Vec::new());
            for (slot, state) in chosen {
                let Some(entry) =
                    slots.get(slot).filter(|entry| entry.state.same_connection(state))
                else {
                    continue;
                };
                // With many connections to see to, the backend may have come back since the scan.
                if silence(&entry, Side::Backend, datapath::now()) < order.unless_heard_within {
                    break;
                }
                let segments = abort(&table, context, (slot, entry), hop_epoch, order.cause)?;
                for segment in &segments {
                    self.sender.send(segment);
                }
                count += usize::from(!segments.is_empty());
                sent.extend(segments);
                if sent.len() >= REPEAT_BATCH {
                    self.repeat(std::mem::take(&mut sent));
                }
            }
            self.repeat(sent);
            self.counts.record(context, order.key, order.cause, &order.evidence, count);
            let _ = reply.send(count);
        }
        Ok(())
    }

    fn repeat(&mut self, segments: Vec<Segment>) {
        let (prompts, resets): (Vec<_>, Vec<_>) = segments.into_iter().partition(|it| it.is_prompt);
        let now = Instant::now();
        for (segments, last) in [(Arc::new(resets), None), (Arc::new(prompts), Some(LAST_PROMPT))] {
            for after in REPEATS.into_iter().chain(last).filter(|_| !segments.is_empty()) {
                self.serial += 1;
                self.repeats.insert((now + after, self.serial), segments.clone());
            }
        }
    }
}

/// Ends a connection in the table. Returns the segments that tell its ends, or none if it had ended.
pub(super) fn abort(
    table: &TableGuard,
    context: &Context,
    (slot, entry): (u32, ConntrackEntry),
    hop_epoch: u32,
    cause: Cause,
) -> Result<Vec<Segment>> {
    if !table.execute(Verb::Abort, slot, entry)? {
        return Ok(Vec::new());
    }
    let client = End::client(&entry, hop_epoch);
    // Another node may reach the backend well. The client is reset only if its answer comes here.
    if cause.is_loss() && context.view.plan.may_enter_elsewhere(&entry) {
        return Ok(vec![client.prompt()]);
    }
    let mut segments = client.resets();
    if cause != Cause::Silent {
        segments.extend(context.backend_end(&entry).resets());
    }
    Ok(segments)
}
