//! The thread that gathers evidence against backends, and acts on what [`Judge`] makes of it.

mod client_paths;
mod guard;
mod payload;
mod samples;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use client_paths::ClientPaths;
use guard::Lost;
use lb_common::layout::GlobalSettings;
use payload::PayloadWatch;
use samples::Samples;
use tokio::sync::oneshot::error::TryRecvError;

use super::{
    context::{Context, Contexts},
    event::Events,
    probes::Probed,
    resets::{Receipt, Resets},
    survey::Inquiries,
    view::Failure,
};
use crate::{
    datapath::{self, Conntrack, Sender, Table},
    health::{
        Dialer, ROUND,
        judge::{self, Judge, Place, Subject, Verdict, Way},
    },
    host::Pinger,
    model::{BackendKey, health::Cause},
    plan::resets::Order,
    worker,
};

/// The time between two ticks while there is nothing to follow. A probe that sees trouble cuts it
/// short, and no handshake is overdue any sooner.
const IDLE_TICK: Duration = ROUND.saturating_mul(2);
const WORKER_IDLE_TICK: Duration = Duration::from_secs(1);
/// The same while there is, and while a backend is under suspicion.
const TICK: Duration = Duration::from_millis(50);
const BUSY_TICK: Duration = Duration::from_millis(25);
/// How long a backend is left alone after a verdict was carried out, since each costs a scan.
const VERDICT_PAUSE: Duration = Duration::from_millis(250);

/// What the thread works with.
pub(super) struct Tools {
    pub conntrack: Conntrack,
    pub sender: Arc<Sender>,
    pub dialer: Dialer,
    pub resets: Resets,
    pub inquiries: Inquiries,
    pub events: Events,
}

struct Verdicts {
    tools: Tools,
    judge: Judge,
    samples: Samples,
    payload: PayloadWatch,
    pinger: Pinger<Way>,
    lost: Lost,
    /// The verdicts that are being carried out, and when each was last seen unfinished.
    orders: BTreeMap<BackendKey, (Receipt, Instant)>,
}

pub(super) fn start(tools: Tools, contexts: Contexts) -> Result<()> {
    let (judge, samples, payload, lost, orders) = Default::default();
    let mut verdicts =
        Verdicts { tools, judge, samples, payload, pinger: Pinger::open()?, lost, orders };
    worker::spawn("verdicts", move || {
        let (mut paths, mut failure, mut context) =
            (ClientPaths::default(), Failure::default(), None::<Arc<Context>>);
        loop {
            let known = context.as_ref();
            context = if verdicts.judge.is_busy() {
                contexts.next(known, BUSY_TICK)
            } else if let Some(idle) = known.filter(|it| paths.is_idle(it) && verdicts.is_idle(it))
            {
                contexts
                    .rest(known, if idle.view.is_worker() { WORKER_IDLE_TICK } else { IDLE_TICK })
            } else {
                contexts.next(known, TICK)
            };
            let Some(context) = &context else { continue };
            let table = verdicts.tools.conntrack.read();
            let outcome = verdicts.tick(context, &table);
            failure.record(outcome.and(paths.tick(
                context,
                &table,
                &verdicts.tools,
                Instant::now(),
            )));
        }
    });
    Ok(())
}

impl Verdicts {
    fn is_idle(&self, context: &Context) -> bool {
        let is_troubled = |probed: &Probed| judge::is_troubled(&probed.handle.liveness());
        self.samples.is_idle()
            && self.orders.is_empty()
            && !context.probes.values().any(is_troubled)
    }

    fn tick(&mut self, context: &Context, table: &Table) -> Result<()> {
        // The time is read first, so that no answer that came before it is missed.
        let now = Instant::now();
        let subjects = self.subjects(context, table, now)?;
        if self.judge.is_busy() {
            if table
                .settings()?
                .frozen_at
                .is_within(GlobalSettings::FREEZE_TIMEOUT, datapath::now())
            {
                self.judge.start_over(now);
            }
            self.pinger.answers().for_each(|(way, sent)| self.judge.prove(way, sent, now));
        }
        self.samples.listen(context, table, &mut self.judge, &self.tools)?;

        let plan = &context.view.plan;
        self.judge.set_sparing(context.view.is_worker());
        let actions = self.judge.tick(&subjects, |key| plan.has_alternative_to(key), now);
        let clients = self.samples.ask(&actions.ask, context, table, &self.tools.sender, now)?;
        for key in &actions.hurry {
            context.probes[key].handle.hurry();
        }
        for (address, way) in other_witnesses(context, &actions.call, &clients) {
            self.pinger.send(address, way.interface, way);
        }

        self.orders.retain(|_, (receipt, seen)| {
            if receipt.try_recv() == Err(TryRecvError::Empty) {
                *seen = now;
            }
            now - *seen < VERDICT_PAUSE
        });
        let mut verdicts = actions.verdicts;
        verdicts.retain(|verdict| !self.orders.contains_key(&verdict.key));
        let needs_last_look = verdicts.iter().any(|verdict| verdict.cause == Cause::Hung);
        for key in self.payload.senders(&actions.watch, needs_last_look, context, table, now)? {
            self.judge.excuse(key, now);
            verdicts.retain(|verdict| verdict.key != key);
        }
        self.lost.follow(&verdicts, context);
        self.lost.refuse(context, table, &self.tools.sender, now)?;
        let orders: Vec<_> =
            verdicts.into_iter().filter_map(|verdict| order(verdict, context)).collect();
        let keys: Vec<_> = orders.iter().map(|order| order.key).collect();
        let receipts = self.tools.resets.order(orders).into_iter().map(|receipt| (receipt, now));
        self.orders.extend(keys.into_iter().zip(receipts));
        Ok(())
    }

    /// Reads every probe, and finds connections on which to ask the backends that are in trouble.
    fn subjects(&mut self, context: &Context, table: &Table, now: Instant) -> Result<Vec<Subject>> {
        let (plan, host) = (&context.view.plan, &context.view.basis.host);
        let subject = |(&key, probed): (&BackendKey, &Probed)| {
            probed.handle.alarm().listen();
            let (backend, liveness) = (plan.backends[&key], *probed.handle.liveness());
            let place = Place::of(key.address.ip(), backend.reach, host, now);
            Subject { key, place, liveness, limit: probed.reset_after, in_pool: backend.eligible }
        };
        let mut subjects: Vec<_> = context.probes.iter().map(subject).collect();
        self.samples.follow(&subjects, context, table, now)?;
        for subject in subjects.iter_mut().filter(|subject| judge::is_troubled(&subject.liveness)) {
            let is_guarded =
                subject.liveness.is_lapsing() && self.lost.awaits_verdict(subject.key, context);
            subject.limit =
                subject.limit.filter(|_| is_guarded || self.samples.has_any(subject.key));
        }
        Ok(subjects)
    }
}

fn order(
    Verdict { key, cause, evidence, spared_interface }: Verdict,
    context: &Context,
) -> Option<Order> {
    let limit = context.probes[&key].reset_after.filter(|_| cause == Cause::Silent);
    let order = Order::new(key, context.index(key)?, cause, evidence);
    Some(Order { unless_heard_within: limit.unwrap_or_default(), spared_interface, ..order })
}

/// The peers, gateways and `clients` whose answer to a ping would prove one of `ways`.
fn other_witnesses(
    context: &Context,
    ways: &BTreeSet<Way>,
    clients: &[(IpAddr, u32)],
) -> BTreeSet<(IpAddr, Way)> {
    /// How many gateways, and how many clients, are asked on each link.
    const EACH: usize = 3;

    let (host, mut witnesses) = (&context.view.basis.host, BTreeSet::new());
    for &way in ways {
        let peers =
            context.view.plan.peers.keys().filter_map(|&peer| Some((peer, Way::to(peer, host)?)));
        witnesses.extend(peers.filter(|(_, own)| own.interface == way.interface));
        let gateways = host.gateway_routes.iter().map(|(_, gateway)| gateway);
        // A CNI may have a route through every node of the cluster.
        let gateways = gateways
            .filter(|gateway| gateway.interface == way.interface)
            .map(|gateway| gateway.address);
        let defaults = host
            .gateway_routes
            .iter()
            .filter(|(net, gateway)| gateway.interface == way.interface && net.prefix_len() == 0);
        let gateways = defaults.map(|(_, gateway)| gateway.address).chain(gateways).take(EACH);
        let is_on_link = |&&(address, interface): &&(IpAddr, u32)| {
            interface == way.interface
                && host.links_with_subnet(address).any(|link| link == interface)
        };
        let clients = clients.iter().filter(is_on_link).map(|&(address, _)| address).take(EACH);
        witnesses.extend(
            gateways.chain(way.gateway).chain(clients).map(|address| (address, way.link())),
        );
    }
    // A ping to one of our own addresses never leaves the host.
    witnesses.retain(|&(address, _)| !host.has_address(address));
    witnesses
}
