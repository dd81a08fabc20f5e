//! The thread that goes through the table for entries and counts that no packet will put right.

mod evictions;
mod inquiry;
mod recount;

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use bytemuck::Zeroable as _;
use evictions::Evictions;
pub(super) use inquiry::GONE;
use inquiry::Inquiry;
use lb_common::{
    layout::{ConntrackEntry, Verb},
    tcp::Side,
};
use recount::Recount;

use super::{
    context::{Context, Contexts},
    resets::{self, Resets},
    view::Failure,
};
use crate::{
    datapath::{self, Conntrack, Sender},
    model::{BackendKey, health::Cause},
    plan::{VipRole, survey},
    worker::{self, Alarm, lock},
};

/// The time between two ticks while there is work between the scans.
const TICK: Duration = Duration::from_millis(100);
/// The time between two scans: the longer of the first, and the second for each slot.
const INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_PER_SLOT: Duration = Duration::from_micros(20);

/// The way to have connections asked about before their time.
#[derive(Clone, Default)]
pub(super) struct Inquiries {
    requested: Arc<Mutex<Option<BTreeSet<BackendKey>>>>,
    alarm: Arc<Alarm>,
}

impl Inquiries {
    /// Has the table scanned now.
    pub(super) fn hurry(&self) {
        lock(&self.requested).get_or_insert_default();
        self.alarm.ring();
    }

    /// Has the backend asked about every connection, since it has lost one.
    pub(super) fn ask_all_of(&self, backend: BackendKey) {
        lock(&self.requested).get_or_insert_default().insert(backend);
        self.alarm.ring();
    }
}

struct Survey {
    conntrack: Conntrack,
    sender: Arc<Sender>,
    resets: Resets,
    inquiries: Inquiries,
    inquiry: Inquiry,
    recount: Recount,
    evictions: Evictions,
    /// `None` if a scan is due.
    last_scan: Option<Instant>,
}

pub(super) fn start(
    conntrack: Conntrack,
    contexts: Contexts,
    sender: Arc<Sender>,
    resets: Resets,
) -> Inquiries {
    let (inquiry, recount, evictions, inquiries): (_, _, _, Inquiries) = Default::default();
    let mut survey = Survey {
        conntrack,
        sender,
        resets,
        inquiries: inquiries.clone(),
        inquiry,
        recount,
        evictions,
        last_scan: None,
    };
    worker::spawn("survey", move || {
        let (mut failure, mut known) = (Failure::default(), None);
        survey.inquiries.alarm.listen();
        loop {
            // A tick passes in any case, so that requests cannot make one scan follow on another.
            let Some(mut context) = contexts.next(known.as_ref(), TICK) else { continue };
            if let Some(time) = survey.idle_time(&context) {
                context = contexts.rest(known.as_ref(), time).unwrap_or(context);
            }
            let before =
                known.replace(context.clone()).filter(|before| !Arc::ptr_eq(before, &context));
            failure.record(survey.tick(&context, before.as_deref(), Instant::now()));
        }
    });
    inquiries
}

impl Survey {
    /// The time to the next scan, unless there is work before it.
    fn idle_time(&self, context: &Context) -> Option<Duration> {
        let is_idle = self.inquiry.is_idle()
            && self.evictions.is_idle(context)
            && !self.recount.wants_second_look();
        self.interval().checked_sub(self.last_scan.filter(|_| is_idle)?.elapsed())
    }

    fn interval(&self) -> Duration {
        INTERVAL.max(INTERVAL_PER_SLOT * self.conntrack.read().capacity())
    }

    /// `before` is the last tick's context, if this is another.
    fn tick(&mut self, context: &Context, before: Option<&Context>, now: Instant) -> Result<()> {
        let (view, table, mut departed) = (&context.view, self.conntrack.read(), BTreeSet::new());
        let requested = lock(&self.inquiries.requested).take();
        if let Some(before) = before {
            departed = view.basis.host.departed_since(&before.view.basis.host);
            let active = |context: &Context| context.view.plan.frontends_in(&[VipRole::Active]);
            let is_new_state =
                !Arc::ptr_eq(&before.view.basis.resolved.desired, &view.basis.resolved.desired);
            if is_new_state || !departed.is_empty() || active(before) != active(context) {
                self.last_scan = None;
            }
        }
        if requested.is_some()
            || self.recount.wants_second_look()
            || self.last_scan.is_none_or(|last| now - last >= self.interval())
        {
            self.last_scan = Some(now);
            self.scan(context, &requested.unwrap_or_default(), &departed)?;
        }
        self.inquiry.tick(context, &self.conntrack, &self.sender, &self.resets.counts, now)?;
        self.evictions.tick(context, &table, &self.resets, now);
        Ok(())
    }

    fn scan(
        &mut self,
        context: &Context,
        doubted: &BTreeSet<BackendKey>,
        departed: &BTreeSet<IpAddr>,
    ) -> Result<()> {
        let (table, plan) = (self.conntrack.read(), &context.view.plan);
        let mut tally = self.recount.begin(context, &table)?;
        if table.established()? == 0 {
            return self.recount.finish(tally, &table);
        }
        let drained = &context.view.basis.resolved.desired.applied.drained;
        let is_draining = |entry: &ConntrackEntry| {
            !drained.is_empty() && drained.contains(&entry.backend_address())
        };
        let (slots, now) = (table.slots()?, datapath::now());
        let (mut urgent, mut due, mut stranded) = (Vec::new(), Vec::new(), Vec::new());
        let (mut entry, mut moved) = (ConntrackEntry::zeroed(), Vec::new());
        for slot in 0..slots.count() {
            if !slots.read(slot, &mut entry) || !entry.state.is_established() {
                continue;
            }
            tally.add(&entry);
            if !plan.looks_after(&entry) {
                continue;
            }
            let is_doubted = !doubted.is_empty()
                && context.key(entry.backend).is_some_and(|key| doubted.contains(&key));
            if survey::is_stranded(&entry, plan, departed) {
                stranded.push(entry);
            } else if entry.state.hands_over() && departed.contains(&entry.frontend().ip()) {
                moved.push((slot, entry));
            } else if is_doubted {
                urgent.push((slot, entry.state));
            } else if survey::is_due(&entry, is_draining(&entry), now) {
                // An entry that may be dead goes before one that is merely idle.
                let is_idle = survey::silence(&entry, Side::Backend, now) >= survey::IDLE;
                due.push((is_idle, slot, entry.state));
            }
        }
        due.sort_by_key(|&(is_idle, ..)| is_idle);
        self.inquiry
            .enqueue(urgent, due.into_iter().map(|(_, slot, state)| (slot, state)).collect());
        self.recount.finish(tally, &table)?;
        // Their clients follow the address, so they are replicas here from now on.
        for (slot, entry) in moved {
            self.conntrack.write().execute(Verb::Refresh, slot, entry)?;
        }
        stranded.sort_by_key(|entry| entry.backend);
        stranded
            .chunk_by(|one, other| one.backend == other.backend)
            .try_for_each(|entries| self.end_stranded(context, entries))
    }

    /// Resets connections of one backend whose clients can no longer send.
    fn end_stranded(&self, context: &Context, entries: &[ConntrackEntry]) -> Result<()> {
        let (table, mut count) = (self.conntrack.write(), 0);
        for entry in entries {
            let Some(found) = table.find(&entry.tuples[0])? else { continue };
            let segments = resets::abort(&table, context, found, 0, Cause::AddressLeft)?;
            for segment in &segments {
                self.sender.send(segment);
            }
            count += usize::from(!segments.is_empty());
        }
        if let Some(key) = context.key(entries[0].backend) {
            let evidence = format!(
                "they are this host's own, and sent from {}, which it no longer has",
                entries[0].client().ip()
            );
            self.resets.counts.record(context, key, Cause::AddressLeft, &evidence, count);
        }
        Ok(())
    }
}
