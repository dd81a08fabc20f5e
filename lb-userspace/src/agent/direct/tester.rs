//! The thread that tests the routes to other nodes' direct ports, and finds this node's unused ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{
    layout::{SynCounts, TestAnswer},
    tcp::Mode,
};

use crate::{
    agent::{
        context::{Context, Contexts},
        event::{Event, Events},
        resets::Resets,
        view::Failure,
    },
    datapath::{Conntrack, Sender, Table, segments::Segment},
    health::{
        PathRecord,
        direct_path::{Actions, DirectPath, Test},
    },
    model::{
        BackendKey,
        direct::{Handover, PathTest, PathTests},
        health::{Cause, ClientPath, State},
    },
    plan::{Reach, direct::Route, resets::Order},
    worker,
};

/// How often answers are looked for, while the round of a route that is not usable is under way.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How often the table is scanned while a port is closed.
const SCAN_INTERVAL: Duration = Duration::from_secs(10);

/// What the thread tells the loop.
pub(in crate::agent) struct Findings {
    pub tests: PathTests,
    /// This node's ports that are closed, and that no connection is left for.
    pub unused_ports: BTreeSet<u16>,
}

struct Tester {
    sender: Arc<Sender>,
    resets: Resets,
    events: Events,
    paths: BTreeMap<(Handover, u16), Path>,
    handshakes: BTreeMap<BackendKey, Handshakes>,
    reported: PathTests,
    /// When the table is scanned next, while a port is closed.
    next_scan: Option<Instant>,
    loads: u32,
}

struct Path {
    rounds: DirectPath,
    /// The number of each test of this round.
    numbers: Vec<(Test, u32)>,
    found: Option<PathTest>,
    /// Whether the backend has been in trouble in this round.
    is_excused: bool,
}

impl Path {
    fn has_passed(&self) -> bool {
        matches!(self.found, Some(PathTest::Passed { .. }))
    }
}

/// How real clients' handshakes with one backend have gone.
struct Handshakes {
    record: PathRecord,
    /// As they were last read.
    counts: SynCounts,
}

pub(in crate::agent) fn start(
    conntrack: Conntrack,
    contexts: Contexts,
    sender: Arc<Sender>,
    resets: Resets,
    events: Events,
) {
    let (paths, handshakes, reported) = Default::default();
    let mut tester =
        Tester { sender, resets, events, paths, handshakes, reported, next_scan: None, loads: 0 };
    worker::spawn("direct", move || {
        let (mut failure, mut context) = (Failure::default(), None);
        loop {
            context = contexts.next(context.as_ref(), tester.wait(Instant::now()));
            if let Some(context) = &context {
                failure.record(tester.tick(context, &conntrack.read(), Instant::now()));
            }
        }
    });
}

impl Tester {
    fn wait(&self, now: Instant) -> Duration {
        let due = |path: &Path| {
            if path.rounds.is_in_round() && !path.has_passed() { now } else { path.rounds.due() }
        };
        let first = self.paths.values().map(due).chain(self.next_scan).min();
        first.map_or(Duration::MAX, |due| due.saturating_duration_since(now).max(POLL_INTERVAL))
    }

    fn tick(&mut self, context: &Context, table: &Table, now: Instant) -> Result<()> {
        let (plan, loads) = (&context.view.plan, context.view.basis.resolved.desired.loads);
        let is_reloaded = std::mem::replace(&mut self.loads, loads) != loads;
        let (mut before, mut tests) = (std::mem::take(&mut self.paths), PathTests::new());
        self.handshakes.retain(|key, _| plan.backends.contains_key(key));
        for (&(key, _), route) in &plan.direct.routes {
            let id = (route.handover, route.offer.port);
            let new = || Path {
                rounds: DirectPath::new(now),
                numbers: Vec::new(),
                found: None,
                is_excused: false,
            };
            let mut path = before.remove(&id).unwrap_or_else(new);
            if is_reloaded {
                path.rounds.hurry(now);
            }
            self.advance(&mut path, key, route, context, table, now)?;
            if !path.has_passed() {
                // That explains the handshakes that have failed.
                self.handshakes.remove(&key);
            }
            let clients_fail = self.do_clients_fail(key, is_reloaded, context, table, now)?;
            tests.extend(path.found.map(|found| match found {
                PathTest::Passed { .. } if clients_fail => (id, PathTest::ClientsFail),
                found => (id, found),
            }));
            self.paths.insert(id, path);
        }
        for (_, number) in before.into_values().flat_map(|path| path.numbers) {
            table.forget_test(number)?;
        }
        let unused_ports = self.unused_ports(context, table, now)?;
        if tests != self.reported || !unused_ports.is_empty() {
            self.reported.clone_from(&tests);
            self.events.send(Event::Direct(Findings { tests, unused_ports }));
        }
        Ok(())
    }

    fn advance(
        &self,
        path: &mut Path,
        key: BackendKey,
        route: &Route,
        context: &Context,
        table: &Table,
        now: Instant,
    ) -> Result<()> {
        let plan = &context.view.plan;
        let reach @ Reach::Remote { hop, .. } = plan.backends[&key].reach else { return Ok(()) };
        let interface = plan.interfaces.routed().find(|it| it.index == hop.interface);
        let mtu = interface.and_then(|it| it.mtu.try_into().ok()).unwrap_or(u16::MAX);
        let answer = |&(test, number): &(Test, u32)| Ok((test, table.test_answer(number)?));
        let answers: Vec<_> = path.numbers.iter().map(answer).collect::<Result<_>>()?;
        let answer = |test| find(&answers, test).unwrap_or_default();
        let Actions { send, found } = path.rounds.advance(mtu, answer, now);
        for test in send {
            let number = find(&path.numbers, test).unwrap_or_else(|| {
                let flag = if test == Test::FrontendSource { TestAnswer::FROM_FRONTEND } else { 0 };
                let number = fastrand::u32(..) & !TestAnswer::FROM_FRONTEND | flag;
                path.numbers.push((test, number));
                number
            });
            table.expect_test(number)?;
            let (source, length) = match test {
                Test::Sized(length) => (route.handover.entry_node, length),
                Test::ClientSource => (plan.stand_in_for_client(key.address), 0),
                Test::FrontendSource => (route.handover.entry_node, 0),
            };
            let to = SocketAddr::new(key.address.ip(), route.offer.port);
            self.sender.send(&Segment::direct_test(source, to, number, length, reach));
        }
        path.is_excused |=
            (found.is_some() || path.rounds.is_in_round()) && is_in_trouble(key, context);
        let Some(mut found) = found else { return Ok(()) };
        if std::mem::take(&mut path.is_excused) && found == PathTest::Unanswered {
            found = PathTest::Inconclusive;
        }
        if path.found.replace(found) != Some(found) && found == PathTest::Closed {
            let evidence = format!("its host has closed direct port {}", route.offer.port);
            self.resets.order(context.index(key).map(|index| Order {
                only_handed_over_from: Some(route.handover.frontend),
                ..Order::new(key, index, Cause::Gone, evidence)
            }));
        }
        path.numbers.drain(..).try_for_each(|(_, number)| table.forget_test(number))
    }

    /// Whether several handshakes in a row have failed, while the backend was up. What the backend's
    /// host does with a client's address, no test can tell.
    fn do_clients_fail(
        &mut self,
        key: BackendKey,
        is_reloaded: bool,
        context: &Context,
        table: &Table,
        now: Instant,
    ) -> Result<bool> {
        let Some(index) = context.index(key) else { return Ok(false) };
        let counts = table.syn_counts(index)?;
        let Handshakes { record, counts: last } = self
            .handshakes
            .entry(key)
            .or_insert(Handshakes { record: PathRecord::default(), counts });
        let last = std::mem::replace(last, counts);
        record.advance(is_reloaded, now);
        if counts.direct_completed != last.direct_completed {
            record.on_success();
        } else if is_in_trouble(key, context) {
            record.forgive();
        } else {
            (0..counts.direct_failed.wrapping_sub(last.direct_failed))
                .for_each(|_| record.on_strike(false, now));
        }
        Ok(record.in_effect() != ClientPath::Open)
    }

    fn unused_ports(
        &mut self,
        context: &Context,
        table: &Table,
        now: Instant,
    ) -> Result<BTreeSet<u16>> {
        let closed = || context.view.plan.direct.ports.iter().filter(|(_, port)| !port.is_open);
        if closed().next().is_none() {
            self.next_scan = None;
        } else if now >= *self.next_scan.get_or_insert(now + SCAN_INTERVAL) {
            self.next_scan = Some(now + SCAN_INTERVAL);
            // Any peer may come to carry a connection, and then needs its own port.
            let slots = table.slots()?;
            let direct = slots.iter().filter(|(_, entry)| entry.state.mode() == Mode::DirectLocal);
            let used: BTreeSet<_> =
                direct.map(|(_, it)| (it.frontend(), it.backend_address())).collect();
            let unused = closed()
                .filter(|(_, it)| !used.contains(&(it.handover.frontend, it.handover.backend)));
            return Ok(unused.map(|(&number, _)| number).collect());
        }
        Ok(BTreeSet::new())
    }
}

fn is_in_trouble(key: BackendKey, context: &Context) -> bool {
    context.view.plan.backends[&key].health != State::Up
        || context.probes.get(&key).is_some_and(|it| it.handle.liveness().is_lapsing())
}

fn find<T: Copy>(by_test: &[(Test, T)], wanted: Test) -> Option<T> {
    by_test.iter().find(|(test, _)| *test == wanted).map(|&(_, value)| value)
}
