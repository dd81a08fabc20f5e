//! Asks backends, at a bounded rate, whether they still have a connection.
//!
//! One that has no such socket answers with a RST, which ends the entry and the client on its way
//! through the datapath. Silence proves nothing. A local backend's RST is not even sent while the
//! client answers no ARP, so this host's sockets are looked at then.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::{ConntrackEntry, Verb},
    tcp::{Side, State, StateFlags},
};

use crate::{
    agent::{context::Context, resets::ResetCounts},
    datapath::{Conntrack, Sender, segments::End},
    model::health::Cause,
    plan::survey::is_gone,
};

/// The evidence for [`Cause::Gone`].
pub(in crate::agent) const GONE: &str = "it answered a keep-alive on each with a RST";
const NO_SOCKET: &str = "it is on this host, which has no socket for them";

/// Keep-alives are sent in batches of this size, with this pause between: 5,000 a second.
const BATCH: usize = 500;
const PAUSE: Duration = Duration::from_millis(100);
/// When the answer is looked for.
const ANSWER_TIME: Duration = Duration::from_millis(600);
/// How often an urgent question is asked if no answer comes.
const ATTEMPTS: u8 = 3;

/// A slot, and the state by which to know its connection.
type Found = (u32, State);

#[derive(Default)]
pub(super) struct Inquiry {
    /// Each with the attempts that are left.
    urgent: VecDeque<(Found, u8)>,
    /// What the last scan found due. The next one finds again what is left.
    due: VecDeque<Found>,
    asked: VecDeque<Question>,
    last_batch: Option<Instant>,
}

struct Question {
    found: Found,
    entry: ConntrackEntry,
    sent: Instant,
    attempts_left: u8,
}

impl Inquiry {
    /// Whether nothing is to be asked, and no answer is awaited.
    pub(super) fn is_idle(&self) -> bool {
        self.urgent.is_empty() && self.due.is_empty() && self.asked.is_empty()
    }

    pub(super) fn enqueue(&mut self, urgent: Vec<Found>, due: VecDeque<Found>) {
        self.urgent.extend(urgent.into_iter().map(|found| (found, ATTEMPTS)));
        self.due = due;
    }

    pub(super) fn tick(
        &mut self,
        context: &Context,
        conntrack: &Conntrack,
        sender: &Sender,
        counts: &ResetCounts,
        now: Instant,
    ) -> Result<()> {
        if self.last_batch.is_some_and(|last| now - last < PAUSE) {
            return Ok(());
        }
        self.last_batch = Some(now);
        let (table, mut gone) = (conntrack.read(), BTreeMap::<_, usize>::new());
        while let Some(Question { found, entry: before, attempts_left, .. }) =
            self.asked.pop_front_if(|it| now - it.sent >= ANSWER_TIME)
        {
            let Some(entry) = table.entry(found)? else { continue };
            let last_seen = |entry: &ConntrackEntry| entry.seq[Side::Backend as usize].last_seen;
            let is_unanswered = last_seen(&entry) == last_seen(&before);
            let evidence = if is_gone(&entry) {
                Some(GONE)
            } else {
                let is_local = entry.state.contains(StateFlags::LOCAL_BACKEND);
                let abort = || conntrack.write().execute(Verb::AbortIfNoSocket, found.0, entry);
                (is_unanswered && is_local && abort()?).then_some(NO_SOCKET)
            };
            if let Some(evidence) = evidence {
                *gone.entry((entry.backend, evidence)).or_default() += 1;
                // The backend's RST may be lost, and for a replica it has no number that the client accepts.
                End::client(&entry, table.settings()?.hop_epoch)
                    .resets()
                    .iter()
                    .for_each(|it| sender.send(it));
            } else if attempts_left > 0 && is_unanswered {
                self.urgent.push_back((found, attempts_left));
            }
        }
        for ((backend, evidence), count) in gone {
            if let Some(key) = context.key(backend) {
                counts.record(context, key, Cause::Gone, evidence, count);
            }
        }
        for _ in 0..BATCH {
            let Some((found, attempts)) =
                self.urgent.pop_front().or_else(|| Some((self.due.pop_front()?, 1)))
            else {
                break;
            };
            let Some(entry) =
                table.entry(found)?.filter(|entry| context.view.plan.looks_after(entry))
            else {
                continue;
            };
            sender.send(&context.backend_end(&entry).keep_alive());
            self.asked.push_back(Question { found, entry, sent: now, attempts_left: attempts - 1 });
        }
        Ok(())
    }
}
