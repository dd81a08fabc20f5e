//! Refuses the straight connections that a lost backend leaves unanswered.
//!
//! kube-proxy goes on choosing a dead apiserver until its endpoint expires. A client that has just
//! been reset would otherwise wait for it again, in its next handshake.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::ConntrackEntry,
    tcp::{Phase, StateFlags},
};

use crate::{
    agent::context::Context,
    datapath::{self, Sender, Table, segments::End},
    health::{ROUND, judge::Verdict},
    model::{BackendKey, health::Cause},
};

#[derive(Default)]
pub(super) struct Lost {
    /// The guarded backends that were found silent, and whose probes have heard nothing since.
    backends: BTreeSet<BackendKey>,
    /// How many handshakes had begun at the last scan, unless that left some waiting.
    settled_at: Option<u32>,
    last_scan: Option<Instant>,
}

impl Lost {
    pub(super) fn follow(&mut self, verdicts: &[Verdict], context: &Context) {
        for Verdict { key, cause, .. } in verdicts {
            if *cause == Cause::Silent && self.awaits_verdict(*key, context) {
                self.backends.insert(*key);
                self.settled_at = None;
            }
        }
        self.backends.retain(|key| {
            context.probes.get(key).is_some_and(|probed| probed.handle.liveness().is_lapsing())
        });
    }

    /// Whether the backend needs a verdict even with no client, for the sake of those that will come.
    pub(super) fn awaits_verdict(&self, key: BackendKey, context: &Context) -> bool {
        context.view.plan.guarded.get(&key.address) == Some(&key) && !self.backends.contains(&key)
    }

    /// Refuses each overdue SYN to a lost backend.
    ///
    /// The SYN has been sent, so a backend that is back, or that only the probes cannot reach, is never
    /// kept from a client.
    pub(super) fn refuse(
        &mut self,
        context: &Context,
        table: &Table,
        sender: &Sender,
        now: Instant,
    ) -> Result<()> {
        if self.backends.is_empty() || self.last_scan.is_some_and(|last| now - last < ROUND) {
            return Ok(());
        }
        let begun = Some(table.handshakes_begun()?);
        if std::mem::replace(&mut self.settled_at, begun) == begun {
            return Ok(());
        }
        self.last_scan = Some(now);
        for (_, entry) in table.slots()?.iter().filter(|(_, entry)| is_connecting(entry)) {
            let key = context.key(entry.backend).filter(|key| self.backends.contains(key));
            let Some(probed) = key.and_then(|key| context.probes.get(&key)) else { continue };
            let age = Duration::from(datapath::now().since(entry.opened));
            if probed.handle.liveness().is_syn_overdue(age) {
                sender.send(&End::client(&entry, 0).refusal());
            } else {
                self.settled_at = None;
            }
        }
        Ok(())
    }
}

/// Whether a guarded client has sent a SYN, and nothing else. Any other segment may need no answer.
pub(super) fn is_connecting(entry: &ConntrackEntry) -> bool {
    entry.state.is_guarded()
        && entry.state.phase() == Phase::SynSent
        && !entry.state.contains(StateFlags::REOPENING)
}
