//! Resets the connections of backends that are lost.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use lb_common::{layout::Verb, tcp::Side};

use super::{
    event::{Event, Events},
    probes::Probes,
};
use crate::{
    datapath::{
        self, Conntrack, Installed,
        rst::{self, Reset},
    },
    health::loss::{self, Egress, Evidence},
    host::Host,
    model::{BackendKey, health::Loss},
    plan::{
        Plan,
        resets::{self, Action, LostBackend},
    },
    worker::{self, Worker},
};

/// How long a lost backend whose connections are all a peer's is left alone, since a look scans the table.
const STANDBY_PAUSE: Duration = Duration::from_millis(250);
/// How long a backend is left alone after its connections could not be reset.
const FAILURE_PAUSE: Duration = Duration::from_secs(10);
/// A RST is not acknowledged, so it is sent again after these pauses in case one is lost.
const REPEAT_PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];

/// The lost backends that a scan has left alone, and for how long they are to stay so.
pub(super) type Postponed = Vec<(BackendKey, Duration)>;

pub(super) struct ResetState {
    conntrack: Conntrack,
    scanner: Worker<Conntrack>,
    events: Events,
    /// When each postponed backend is to be looked at again.
    postponed: HashMap<BackendKey, Instant>,
    is_scanning: bool,
}

impl ResetState {
    pub(super) fn new(conntrack: Conntrack, scanner: Worker<Conntrack>, events: Events) -> Self {
        Self { conntrack, scanner, events, postponed: HashMap::new(), is_scanning: false }
    }

    /// Judges the failed backends, and has the connections of all lost ones reset in one scan. `plan`
    /// is the one in the maps, and `lags` says that a newer one is on its way there.
    pub(super) fn reset_lost(
        &mut self,
        plan: &Arc<Plan>,
        lags: bool,
        probes: &Probes,
        host: &Host,
        installed: &Installed,
        now: Instant,
    ) {
        if self.is_scanning {
            return;
        }
        self.postponed.retain(|_, until| *until > now);
        let unresponsive: BTreeSet<_> = probes.monitor().unresponsive().collect();
        let table = self.conntrack.read();
        let suspects: HashMap<_, _> = (plan.backends.iter())
            .filter(|(key, _)| {
                unresponsive.contains(&key.address) && !self.postponed.contains_key(key)
            })
            // It must leave the pool first, or the clients that are reset would come back to it.
            .filter(|(_, backend)| !(backend.eligible && lags))
            .filter_map(|(&key, _)| Some((key, installed.get(&key)?.index)))
            .filter(|&(_, index)| table.load(index).is_ok_and(|load| load.established > 0))
            .collect();
        if suspects.is_empty() {
            return;
        }
        let evidence = |(&key, backend): (&BackendKey, &crate::plan::Backend)| {
            let (state, liveness) =
                probes.monitor().liveness(key.address, probes.check(key.service)?)?;
            Some(Evidence {
                key,
                listed: backend.listed,
                egress: Egress::of(backend.reach, host, now),
                state,
                liveness,
            })
        };
        let all: Vec<_> = plan.backends.iter().filter_map(evidence).collect();
        let judge = |suspect: &Evidence| {
            let (key, index) = (suspect.key, *suspects.get(&suspect.key)?);
            let limit = probes.silence_limit(key.service)?;
            Some(LostBackend { key, index, loss: loss::judge(suspect, limit, &all, now)?, limit })
        };
        let lost: Vec<_> = all.iter().filter_map(judge).collect();
        if lost.is_empty() {
            return;
        }
        self.is_scanning = true;
        let (plan, events) = (plan.clone(), self.events.clone());
        self.scanner.submit(move |conntrack| {
            let postponed = reset(conntrack, &plan, &lost).unwrap_or_else(|error| {
                log::error!("cannot reset the connections of lost backends: {error:#}");
                lost.iter().map(|lost| (lost.key, FAILURE_PAUSE)).collect()
            });
            events.send(Event::Scanned(postponed));
        });
    }

    pub(super) fn record(&mut self, postponed: Postponed, now: Instant) {
        self.is_scanning = false;
        self.postponed.extend(postponed.into_iter().map(|(key, pause)| (key, now + pause)));
    }
}

/// The scanner's job.
fn reset(conntrack: &Conntrack, plan: &Plan, lost: &[LostBackend]) -> Result<Postponed> {
    let _waiting = worker::waiting_for("the resets of lost backends' connections");
    let table = conntrack.write();
    let (slots, hop_epoch) = (table.slots()?, table.settings()?.hop_epoch);
    let actions = resets::decide(lost, plan, slots.iter(), datapath::now());
    let (mut postponed, mut sent, mut sender) = (Postponed::new(), Vec::new(), None);
    for (&LostBackend { key, loss, limit, .. }, action) in lost.iter().zip(actions) {
        let found = match action {
            Action::Reset(found) if !found.is_empty() => found,
            Action::Reset(_) => {
                // The rest are a peer's, unless their address moves here.
                postponed.push((key, STANDBY_PAUSE));
                continue;
            }
            Action::Wait(left) => {
                postponed.push((key, left));
                continue;
            }
        };
        let sender = match &mut sender {
            Some(sender) => sender,
            none => none.insert(
                rst::Sender::open().context("cannot open raw sockets, which needs CAP_NET_RAW")?,
            ),
        };
        let (first, mut count) = (sent.len(), 0);
        for (slot, state) in found {
            let Some(entry) = slots.get(slot).filter(|entry| entry.state.same_connection(state))
            else {
                continue;
            };
            // With many backends to see to, this one may have come back since the scan.
            let is_back =
                loss == Loss::Silent && resets::backend_silence(&entry, datapath::now()) < limit;
            if !is_back && table.execute(Verb::Abort, slot, entry)? {
                count += 1;
                sent.extend(Reset::of(&entry, Side::Client, hop_epoch));
                if loss == Loss::Hung {
                    sent.extend(Reset::of(&entry, Side::Backend, hop_epoch));
                }
            }
        }
        sender.send(&sent[first..]);
        if count > 0 {
            log::warn!(backend:% = key.address, reset = count; "backend {} is {loss}; connections reset: {count}", key.address);
        }
    }
    if let Some(sender) = sender {
        // On a thread of their own, so that they hold up no later scan.
        worker::spawn("resets", move || {
            for pause in REPEAT_PAUSES {
                std::thread::sleep(pause);
                sender.send(&sent);
            }
        });
    }
    Ok(postponed)
}
