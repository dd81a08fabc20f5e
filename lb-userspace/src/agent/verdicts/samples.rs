//! A few connections of each backend in trouble, on which it and its clients are asked.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::ConntrackEntry,
    net::Tuple,
    tcp::{Side, StateFlags},
};

use super::Tools;
use crate::{
    agent::{context::Context, survey::GONE},
    datapath::{self, Sender, Table, segments::End},
    health::{
        ROUND,
        judge::{self, Judge, Subject, Way},
    },
    model::{BackendKey, health::Cause},
    plan::survey::{is_gone, is_unheard, silence},
};

/// How long a backend's samples are used, or the lack of any is believed, before the table is scanned again.
const RESCAN: Duration = Duration::from_secs(1);
/// For how many rounds a backend is asked after a disturbance, unless it answers.
const CHECKS: u8 = 10;

#[derive(Default)]
pub(super) struct Samples {
    sets: BTreeMap<BackendKey, Set>,
    /// Each probe's count of disturbances, as last seen.
    disturbances: HashMap<BackendKey, u32>,
}

struct Set {
    /// The oldest two connections, which a host that has booted cannot know, and the busiest.
    samples: Vec<Sample>,
    found: Instant,
    /// The rounds that are left of a check whether the backend still has its sockets.
    checks: u8,
    last_check: Option<Instant>,
}

struct Sample {
    /// As it was last read.
    entry: ConntrackEntry,
    /// When both ends were last asked.
    asked: Option<Instant>,
}

impl Samples {
    /// Whether no backend is being asked, or waits to be.
    pub(super) fn is_idle(&self) -> bool {
        self.sets.is_empty()
    }

    pub(super) fn has_any(&self, key: BackendKey) -> bool {
        self.sets.get(&key).is_some_and(|set| !set.samples.is_empty())
    }

    /// Keeps samples for the subjects that are in trouble or were disturbed, and for no others.
    pub(super) fn follow(
        &mut self,
        subjects: &[Subject],
        context: &Context,
        table: &Table,
        now: Instant,
    ) -> Result<()> {
        let (mut before, mut lacking) = (std::mem::take(&mut self.sets), HashMap::new());
        if self.disturbances.len() > subjects.len() {
            self.disturbances.retain(|key, _| context.probes.contains_key(key));
        }
        for Subject { key, liveness, limit, .. } in subjects {
            let mut set = before.remove(key);
            let is_recent = set.as_ref().is_some_and(|set| now - set.found < RESCAN);
            // Connections may have opened since a scan that found none, so a disturbance waits for the next.
            let must_wait = is_recent && set.as_ref().is_some_and(|set| set.samples.is_empty());
            // The backend may also have booted while no agent ran.
            let is_disturbed = !must_wait
                && self.disturbances.insert(*key, liveness.disturbances)
                    != Some(liveness.disturbances);
            let is_needed = is_disturbed
                || set.as_ref().is_some_and(|set| set.checks > 0)
                || (limit.is_some() && judge::is_troubled(liveness));
            if is_needed && !is_recent && set.as_ref().is_none_or(|set| set.samples.is_empty()) {
                let checks = set.map_or(0, |set| set.checks);
                set = Some(Set { samples: Vec::new(), found: now, checks, last_check: None });
                if context.connections(table, *key) > 0 {
                    lacking.extend(context.index(*key).map(|index| (index, *key)));
                }
            }
            if let Some(mut set) = set.filter(|_| is_needed || is_recent) {
                set.checks = if is_disturbed { CHECKS } else { set.checks };
                self.sets.insert(*key, set);
            }
        }
        if lacking.is_empty() { Ok(()) } else { self.scan(&lacking, context, table) }
    }

    fn scan(
        &mut self,
        lacking: &HashMap<u16, BackendKey>,
        context: &Context,
        table: &Table,
    ) -> Result<()> {
        let (slots, now) = (table.slots()?, datapath::now());
        let mut best = HashMap::<u16, [ConntrackEntry; 3]>::new();
        for (_, entry) in slots.iter().filter(|(_, entry)| lacking.contains_key(&entry.backend)) {
            if !context.view.plan.may_carry(&entry) {
                continue;
            }
            let [oldest, second, busiest] = best.entry(entry.backend).or_insert([entry; 3]);
            let mut three = [*oldest, *second, entry];
            three.sort_by_key(|entry| Reverse(now.since(entry.opened)));
            let other = three.iter().find(|other| other.tuples != three[0].tuples);
            (*oldest, *second) = (three[0], *other.unwrap_or(&three[0]));
            if silence(&entry, Side::Backend, now) < silence(busiest, Side::Backend, now) {
                *busiest = entry;
            }
        }
        for (index, entries) in best {
            let Some(set) = self.sets.get_mut(&lacking[&index]) else { continue };
            for entry in entries {
                if set.samples.iter().all(|sample| sample.entry.tuples != entry.tuples) {
                    set.samples.push(Sample { entry, asked: None });
                }
            }
        }
        Ok(())
    }

    /// Tells the judge what the samples have carried, and goes on with the checks.
    pub(super) fn listen(
        &mut self,
        context: &Context,
        table: &Table,
        judge: &mut Judge,
        tools: &Tools,
    ) -> Result<()> {
        for (&key, set) in &mut self.sets {
            let (mut gone, mut has_answered) = (0, false);
            for mut sample in std::mem::take(&mut set.samples) {
                let Some(entry) = read(table, &sample.entry.tuples)? else { continue };
                let (before, now, clock) = (sample.entry, Instant::now(), datapath::now());
                let at = |side| now.checked_sub(silence(&entry, side, clock)).unwrap_or(now);
                let has_spoken = |side: Side| {
                    entry.seq[side as usize].last_seen != before.seq[side as usize].last_seen
                };
                if has_spoken(Side::Backend) {
                    has_answered = set.last_check.is_some();
                    judge.hear(key, at(Side::Backend));
                }
                if has_spoken(Side::Client)
                    && !entry.state.contains(StateFlags::LOCAL_CLIENT)
                    && let Some(interface) = entry.two_way_interface()
                {
                    judge.hear_client(interface, at(Side::Client));
                    if let Some(asked) =
                        sample.asked.filter(|_| is_settled(&before) && is_settled(&entry))
                    {
                        judge.prove(Way { interface, gateway: None }, asked, at(Side::Client));
                    }
                }
                if sample.asked.is_some() && is_gone(&entry) {
                    gone += 1;
                    End::client(&entry, table.settings()?.hop_epoch)
                        .resets()
                        .iter()
                        .for_each(|it| tools.sender.send(it));
                }
                if context.view.plan.may_carry(&entry) {
                    sample.entry = entry;
                    set.samples.push(sample);
                }
            }
            if gone > 0 {
                tools.resets.counts.record(context, key, Cause::Gone, GONE, gone);
                tools.inquiries.ask_all_of(key);
            }
            let now = Instant::now();
            if has_answered || set.samples.is_empty() {
                (set.checks, set.last_check) = (0, None);
            } else if set.checks > 0 && set.last_check.is_none_or(|last| now - last >= ROUND) {
                (set.checks, set.last_check) = (set.checks - 1, Some(now));
                for Sample { entry, asked } in &mut set.samples {
                    asked.get_or_insert(now);
                    tools.sender.send(&context.backend_end(entry).urgent_keep_alive());
                }
            }
        }
        Ok(())
    }

    /// Sends one round to these backends and to their remote clients. Returns each of those with its interface.
    pub(super) fn ask(
        &mut self,
        backends: &[BackendKey],
        context: &Context,
        table: &Table,
        sender: &Sender,
        now: Instant,
    ) -> Result<Vec<(IpAddr, u32)>> {
        let mut clients = Vec::new();
        for key in backends {
            let hop_epoch = table.settings()?.hop_epoch;
            for Sample { entry, asked } in
                self.sets.get_mut(key).into_iter().flat_map(|set| &mut set.samples)
            {
                *asked = Some(now);
                sender.send(&context.backend_end(entry).urgent_keep_alive());
                if !entry.state.contains(StateFlags::LOCAL_CLIENT) {
                    clients.push((entry.client().ip(), entry.client_hop.interface));
                    // A replica learns from the answer the numbers to ask its backend with.
                    if is_settled(entry) || is_unheard(entry, Side::Client) {
                        sender.send(&End::client(entry, hop_epoch).urgent_keep_alive());
                    }
                }
            }
        }
        Ok(clients)
    }
}

fn read(table: &Table, tuples: &[Tuple; 2]) -> Result<Option<ConntrackEntry>> {
    Ok(table.find(&tuples[0])?.map(|(_, entry)| entry).filter(|entry| entry.tuples == *tuples))
}

/// Whether the client has nothing to repeat, so that a segment from it can only be an answer.
fn is_settled(entry: &ConntrackEntry) -> bool {
    let [client, backend] = entry.seq;
    !is_unheard(entry, Side::Client) && client.next_seq == backend.last_ack
}
