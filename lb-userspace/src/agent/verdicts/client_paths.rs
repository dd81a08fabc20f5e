//! Finds out why handshakes fail, and keeps each backend's [`PathRecord`].
//!
//! An overdue SYN proves nothing, since it may be forged, or damaged on purpose. So it only begins a
//! test: the client is challenged, and the agent connects to the backend itself.

use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::{ConntrackEntry, SynCounts},
    tcp::{Mode, Phase, Side, StateFlags},
};
use socket2::Socket;

use super::{Tools, guard};
use crate::{
    agent::{
        context::Context,
        desired::Desired,
        event::Event,
        view::{PathFinding, PathFindings},
    },
    datapath::{self, Table, segments::End},
    health::{PathRecord, ROUND},
    model::{
        BackendKey,
        health::{ClientPath, State},
    },
    plan::{Reach, VipRole, survey::silence},
};

/// How many handshakes are looked at in a round, and kept until they are overdue.
const SAMPLED: u32 = 32;
const WATCHED: usize = 256;
/// How long a test waits for the client, and for a handshake from the VIP.
const TEST_TIMEOUT: Duration = Duration::from_millis(800);
/// How often the counts of refused SYNs are read, while clients connect.
const REFUSALS_INTERVAL: Duration = Duration::from_secs(1);
/// A client that lacks its SYN-ACK has repeated its SYN after this long.
const REPEATED_SYN: Duration = Duration::from_millis(900);
/// One that has not by then never will.
const LAST_REPEAT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct ClientPaths {
    backends: BTreeMap<BackendKey, Backend>,
    /// The number of the first handshake that has not been sampled.
    next: Option<u32>,
    /// The numbers of handshakes that were under way when they were sampled.
    watched: VecDeque<u32>,
    last_round: Option<Instant>,
    /// When the refusals are read next, if any client has connected since the last time.
    refusals_due: Option<Instant>,
    desired: Weak<Desired>,
    loads: u32,
    reported: PathFindings,
}

#[derive(Default)]
struct Backend {
    record: PathRecord,
    /// As they were last read.
    counts: SynCounts,
    /// How the last client to fail was sent there.
    mode: Option<Mode>,
    /// Whether a handshake of our own from the VIP has failed.
    is_vip_dropped: bool,
    test: Option<Test>,
}

/// It is a strike if the clients' way fails, and the probes' way works at the same time.
struct Test {
    began: Instant,
    has_failed: bool,
    /// What a real client echoes.
    secret: u32,
    from_node: Socket,
    from_vip: Option<Socket>,
}

impl ClientPaths {
    /// Whether no client has connected of late, and no backend's path is in doubt. A worker does
    /// not stay awake for clients that have got through.
    pub(super) fn is_idle(&self, context: &Context) -> bool {
        let is_open = |backend: &Backend| backend.test.is_none() && backend.record.is_clean();
        self.watched.is_empty()
            && (self.refusals_due.is_none() || context.view.is_worker())
            && self.backends.values().all(is_open)
    }

    pub(super) fn tick(
        &mut self,
        context: &Context,
        table: &Table,
        tools: &Tools,
        now: Instant,
    ) -> Result<()> {
        if self.last_round.is_some_and(|last| now - last < ROUND / 2) {
            return Ok(());
        }
        let since = self.last_round.replace(now).unwrap_or(now);
        let desired = &context.view.basis.resolved.desired;
        let changed = !std::mem::replace(&mut self.desired, Arc::downgrade(desired))
            .ptr_eq(&Arc::downgrade(desired));
        if changed || self.backends.len() > context.probes.len() {
            self.backends.retain(|key, _| context.probes.contains_key(key));
        }
        let is_reloaded = std::mem::replace(&mut self.loads, desired.loads) != desired.loads;
        for (&key, backend) in &mut self.backends {
            backend.record.advance(is_reloaded, now);
            if backend.test.is_some() || !backend.record.is_clean() {
                backend.conclude(key, context, table, now)?;
            }
        }
        self.sample(table, since)?;
        for number in std::mem::take(&mut self.watched) {
            if let Some(entry) = table.handshake(number)?
                && self.examine(&entry, context, table, tools, now)?
            {
                self.watched.push_back(number);
            }
        }
        if self.refusals_due.take_if(|due| now >= *due).is_some() {
            self.read_refusals(context, table, tools, now)?;
        }
        self.report(tools);
        Ok(())
    }

    /// Picks some of the handshakes that have begun `since` the last round.
    fn sample(&mut self, table: &Table, since: Instant) -> Result<()> {
        let end = table.handshakes_begun()?;
        let count =
            end.wrapping_sub(self.next.replace(end).unwrap_or(end)).min(table.handshake_count());
        if count > 0 {
            self.refusals_due.get_or_insert(since + REFUSALS_INTERVAL);
        }
        let ages = (0..count.min(SAMPLED))
            .map(|step| if count > SAMPLED { fastrand::u32(..count) } else { step });
        let room = WATCHED - self.watched.len();
        self.watched.extend(ages.take(room).map(|age| end.wrapping_sub(1 + age)));
        Ok(())
    }

    /// Begins a test if the handshake is overdue. Returns whether it is to be looked at again.
    fn examine(
        &mut self,
        entry: &ConntrackEntry,
        context: &Context,
        table: &Table,
        tools: &Tools,
        now: Instant,
    ) -> Result<bool> {
        let Some((key, probed)) =
            context.key(entry.backend).and_then(|key| Some((key, context.probes.get(&key)?)))
        else {
            return Ok(false);
        };
        let age = Duration::from(datapath::now().since(entry.opened));
        let is_overdue = probed.handle.liveness().is_syn_overdue(age);
        if entry.state.is_guarded() {
            let is_waiting = guard::is_connecting(entry);
            if is_waiting && is_overdue {
                probed.handle.suspect(age, now);
            }
            return Ok(is_waiting && !is_overdue);
        }
        if entry.state.contains(StateFlags::CHALLENGE_ACK_SEEN) || entry.handed_over_to().is_some()
        {
            return Ok(false);
        }
        let backend = self.backend(key, context, table)?;
        let is_answered = entry.state.phase() == Phase::SynReceived;
        let frontend = entry.frontend().ip();
        // Where nothing from the VIP gets out, neither does a SYN-ACK, whatever the way to the backend.
        let is_vip_untested = entry.state.mode() == Mode::SnatToNode
            && backend.record.in_effect() == ClientPath::Open
            && SocketAddr::from(entry.tuples[1].receiver()).ip() != frontend
            && context.view.basis.host.has_address(frontend);
        if is_answered && entry.state.hands_over() {
            return Ok(false);
        } else if is_answered {
            let is_doubtful = (is_vip_untested && age < LAST_REPEAT)
                || (backend.is_vip_dropped && backend.record.is_detour_unproven());
            let is_repeated = age >= silence(entry, Side::Client, datapath::now()) + REPEATED_SYN;
            if !(is_doubtful && is_repeated) {
                return Ok(is_doubtful);
            }
        } else if !is_overdue {
            return Ok(true);
        }
        probed.handle.suspect(age, now);
        let is_local = entry.state.contains(StateFlags::LOCAL_CLIENT);
        if entry.state.hands_over()
            || (is_local && !context.view.plan.is_loopback_only(key.service))
        {
            // It has not taken the way that is judged here, and is only prompted to try again.
            let client = End::client(entry, table.settings()?.hop_epoch);
            tools.sender.send(&client.challenge(secret()));
            return Ok(false);
        }
        if backend.test.is_none() {
            let vip = (entry.state.mode() == Mode::SnatToVip || (is_answered && is_vip_untested))
                .then_some(frontend);
            backend.begin_test(key, vip, tools, now);
            backend.mode = backend
                .mode
                .filter(|_| backend.record.in_effect() == ClientPath::Detour)
                .or(Some(entry.state.mode()));
        }
        match &mut backend.test {
            Some(test) if is_answered => test.has_failed |= !is_vip_untested,
            Some(test) => tools
                .sender
                .send(&End::client(entry, table.settings()?.hop_epoch).challenge(test.secret)),
            None => {}
        }
        Ok(false)
    }

    /// A refusal of a SYN that had SNAT is the firewall's or the backend's own, whoever the client is.
    fn read_refusals(
        &mut self,
        context: &Context,
        table: &Table,
        tools: &Tools,
        now: Instant,
    ) -> Result<()> {
        for &key in context.probes.keys().filter(|key| context.view.plan.backends[key].eligible) {
            let (backend, refused) =
                (self.backend(key, context, table)?, counts(key, context, table)?.refused);
            if std::mem::replace(&mut backend.counts.refused, refused) != refused
                && backend.test.is_none()
            {
                backend.begin_test(key, None, tools, now);
                backend.test.iter_mut().for_each(|test| test.has_failed = true);
                let to_vip = |it: &crate::plan::Frontend| {
                    it.service == key.service && it.vip_role == VipRole::Active
                };
                let usual = if context.view.plan.frontends.values().any(to_vip) {
                    Mode::SnatToVip
                } else {
                    Mode::SnatToNode
                };
                backend.mode.get_or_insert(usual);
            }
        }
        Ok(())
    }

    fn backend(
        &mut self,
        key: BackendKey,
        context: &Context,
        table: &Table,
    ) -> Result<&mut Backend> {
        Ok(match self.backends.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(Backend { counts: counts(key, context, table)?, ..Backend::default() })
            }
        })
    }

    fn report(&mut self, tools: &Tools) {
        let finding =
            |(&key, Backend { record, mode, is_vip_dropped, .. }): (&BackendKey, &Backend)| {
                let finding = PathFinding {
                    found: record.found(),
                    in_effect: record.in_effect(),
                    mode: (*mode)?,
                    is_vip_dropped: *is_vip_dropped,
                };
                (finding.found != ClientPath::Open).then_some((key, finding))
            };
        let findings: PathFindings = self.backends.iter().filter_map(finding).collect();
        if findings != self.reported {
            self.reported.clone_from(&findings);
            tools.events.send(Event::ClientPaths(findings));
        }
    }
}

/// What became of the SYNs of the clients whose way is judged: the remote ones, or with only loopback
/// frontends, this host's.
fn counts(key: BackendKey, context: &Context, table: &Table) -> Result<SynCounts> {
    let Some(index) = context.index(key) else { return Ok(SynCounts::default()) };
    let counts = table.syn_counts(index)?;
    if !context.view.plan.is_loopback_only(key.service) {
        return Ok(counts);
    }
    // Only a change of either matters, so the time of the last refusal does for their number.
    let load = table.load(index)?;
    #[expect(clippy::cast_possible_truncation, reason = "it wraps")]
    Ok(SynCounts { completed: load.total as u32, refused: load.refused.0, ..counts })
}

/// An offset for a challenge, beyond any data that a SYN can carry.
fn secret() -> u32 {
    fastrand::u32(1 << 16..1 << 31)
}

impl Backend {
    fn begin_test(&mut self, key: BackendKey, vip: Option<IpAddr>, tools: &Tools, now: Instant) {
        self.test = tools.dialer.begin(None, key.address).ok().map(|from_node| Test {
            began: now,
            has_failed: false,
            secret: secret(),
            from_node,
            from_vip: vip.and_then(|vip| tools.dialer.begin(Some(vip), key.address).ok()),
        });
    }

    /// Takes in the clients that got through, and the outcome of the test.
    fn conclude(
        &mut self,
        key: BackendKey,
        context: &Context,
        table: &Table,
        now: Instant,
    ) -> Result<()> {
        let (counts, planned) = (counts(key, context, table)?, context.view.plan.backends[&key]);
        let has_succeeded =
            std::mem::replace(&mut self.counts.completed, counts.completed) != counts.completed;
        if has_succeeded {
            self.record.on_success();
        }
        let liveness = *context.probes[&key].handle.liveness();
        if planned.health == State::Down
            || planned.reach == Reach::Unreachable
            || liveness.is_lapsing()
        {
            self.record.forgive();
            self.test = None;
        }
        let Some(test) = self.test.take() else { return Ok(()) };
        let is_connected = |socket: &Socket| socket.peer_addr().is_ok();
        let is_late = now - test.began >= TEST_TIMEOUT.max(liveness.patience());
        let is_vip_dropped =
            is_late && test.from_vip.as_ref().is_some_and(|socket| !is_connected(socket));
        if is_connected(&test.from_node)
            && (test.has_failed || is_vip_dropped || counts.last_client_rst == test.secret)
        {
            self.is_vip_dropped |= is_vip_dropped;
            let has_no_detour = matches!(
                self.mode,
                Some(Mode::SnatToNode | Mode::LocalClient | Mode::LocalClientAndBackend)
            );
            self.record.on_strike(!has_no_detour, now);
        } else if !is_late {
            self.test = Some(test);
        } else if !is_connected(&test.from_node) {
            self.record.forgive();
            context.probes[&key].handle.reconnect();
        }
        Ok(())
    }
}
