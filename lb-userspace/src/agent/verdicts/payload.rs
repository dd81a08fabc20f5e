//! Looks for payload from backends that answer no probe. Only a running process sends any.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::tcp::{Side, State};

use crate::{
    agent::context::Context, datapath::Table, model::BackendKey, plan::survey::is_unheard,
};

const SCAN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct PayloadWatch {
    /// In the order of the slots: each watched connection, and the furthest that its backend has sent.
    marks: Vec<(u32, State, u32)>,
    last_scan: Option<Instant>,
}

impl PayloadWatch {
    /// Those of `watched` that have sent payload since the last scan. It scans once a second, or if `forced`.
    pub(super) fn senders(
        &mut self,
        watched: &[BackendKey],
        forced: bool,
        context: &Context,
        table: &Table,
        now: Instant,
    ) -> Result<BTreeSet<BackendKey>> {
        let mut senders = BTreeSet::new();
        if watched.is_empty() {
            *self = Self::default();
            return Ok(senders);
        }
        if !forced && self.last_scan.is_some_and(|last| now - last < SCAN_INTERVAL) {
            return Ok(senders);
        }
        // Payload under any service shows that the process runs.
        let mut by_address = HashMap::<_, Vec<_>>::new();
        for &key in watched {
            by_address.entry(key.address).or_default().push(key);
        }
        let (slots, before) = (table.slots()?, std::mem::take(&mut self.marks));
        for (slot, entry) in slots.iter() {
            let Some(keys) = by_address.get(&entry.backend_address()) else { continue };
            if !context.view.plan.may_carry(&entry) || is_unheard(&entry, Side::Backend) {
                continue;
            }
            let sent = entry.seq[Side::Backend as usize].next_seq;
            let known = before
                .binary_search_by_key(&slot, |&(slot, ..)| slot)
                .ok()
                .map(|index| before[index]);
            let mark = known
                .filter(|(_, state, _)| state.same_connection(entry.state))
                .map(|(.., mark)| mark);
            // The kernel alone moves the number by one, with a keep-alive.
            let has_advanced = mark.is_some_and(|mark| sent.wrapping_sub(mark).cast_signed() > 1);
            if has_advanced {
                senders.extend(keys);
            }
            self.marks.push((slot, entry.state, mark.filter(|_| !has_advanced).unwrap_or(sent)));
        }
        self.last_scan = Some(now);
        Ok(senders)
    }
}
