//! Takes all balancers through one event, and notes what their clients saw.

use std::{
    net::SocketAddr,
    thread::sleep,
    time::{Duration, Instant},
};

use testbed::{Attempt, Load, Outcome, Watch};

use super::{
    Stage,
    events::{Event, Scope, VICTIM},
    tap::Tap,
};

/// New connections a second, through each balancer.
pub(super) const RATE: u32 = 50;
/// A request that succeeds, but takes longer than this, is slow.
pub(super) const SLOW: Duration = Duration::from_millis(500);
/// The load runs for this long before the fault, and after service has returned.
const MARGIN: Duration = Duration::from_secs(2);
/// Until then apilb would spare the apiserver that the last event hit.
const SLOW_START: Duration = Duration::from_secs(8);
/// The longest wait for a watch to notice. client-go's pings take 45 s.
const NOTICE_LIMIT: Duration = Duration::from_secs(50);
/// The longest wait for service after the repair.
const SERVICE_LIMIT: Duration = Duration::from_secs(20);
/// A balancer that uses the victim this close to the fault's end has not stopped using it.
const STILL_IN_USE: Duration = Duration::from_secs(1);

/// The time until something happened.
#[derive(Clone, Copy)]
pub(super) enum Time {
    Took(Duration),
    /// It had not happened when we stopped looking.
    Over(Duration),
}

/// One balancer in one event. A time is `None` where the event gives it no meaning.
pub(super) struct Figures {
    pub balancer: &'static str,
    pub attempts: usize,
    pub failed_connects: usize,
    pub failed_requests: usize,
    pub slow_requests: usize,
    /// From the fault until the last new connection to the victim.
    pub avoided: Option<Time>,
    /// From the fault until the watch on the victim ended.
    pub noticed: Option<Time>,
    /// Watches that ended although their apiserver lived, and how many there were of those.
    pub watches_cut: (usize, usize),
    /// From the repair until the victim answered a request.
    pub service: Time,
}

/// The clients of one balancer.
struct Clients {
    load: Load,
    /// One on each apiserver.
    watches: Vec<Watch>,
}

struct Timeline {
    struck: Instant,
    /// When the repair began.
    relieved: Instant,
    repaired: Instant,
}

pub(super) fn event(stage: &mut Stage, event: &Event) -> Vec<Figures> {
    let victim = stage.cluster.addresses()[VICTIM];
    let clients = start_clients(stage);
    sleep(SLOW_START);
    let tap = Tap::start(&stage.cluster.hosts[VICTIM]);
    sleep(MARGIN);

    let struck = Instant::now();
    (event.strike)(stage);
    sleep(event.hold);
    if event.scope != Scope::None {
        let noticed = |one: &Clients| one.watches[VICTIM].end().is_some();
        linger(struck + NOTICE_LIMIT, || clients.iter().all(noticed));
    }
    let (arrivals, relieved) = (tap.finish(), Instant::now());

    (event.repair)(stage);
    let timeline = Timeline { struck, relieved, repaired: Instant::now() };
    let served = |one: &Clients| one.load.first_answer(victim, timeline.repaired).is_some();
    linger(timeline.repaired + SERVICE_LIMIT, || clients.iter().all(served));
    sleep(MARGIN);

    for one in &clients {
        one.load.stop();
    }
    let figures =
        stage.balancers.iter().zip(clients).map(|(balancer, Clients { load, watches })| {
            let attempts = load.finish(&stage.cluster.api);
            let count =
                |wanted: fn(&Attempt) -> bool| attempts.iter().filter(|one| wanted(one)).count();
            let spared = watches.iter().filter(|watch| match event.scope {
                Scope::None => true,
                Scope::Victim => watch.apiserver != victim,
                Scope::All => false,
            });
            Figures {
                balancer: balancer.name,
                attempts: attempts.len(),
                failed_connects: count(|one| matches!(one.outcome, Outcome::FailedConnect(_))),
                failed_requests: count(|one| matches!(one.outcome, Outcome::FailedRequest(_))),
                slow_requests: count(|one| {
                    matches!(one.outcome, Outcome::Served(_)) && one.end - one.start > SLOW
                }),
                avoided: (event.scope == Scope::Victim)
                    .then(|| timeline.avoided(arrivals.get(&balancer.frontend.ip()).copied())),
                noticed: (event.scope != Scope::None).then(|| timeline.noticed(&watches[VICTIM])),
                watches_cut: (spared.clone().filter_map(Watch::end).count(), spared.count()),
                service: timeline.service(&attempts, victim),
            }
        });
    figures.collect()
}

/// Also brings back the apiservers that the last event left dead. The watches then show that every
/// balancer uses them all.
fn start_clients(stage: &mut Stage) -> Vec<Clients> {
    let cluster = &mut stage.cluster;
    let count = cluster.apiservers.len();
    for index in 0..count {
        if !cluster.apiservers[index].1.is_running() {
            cluster.restart(index);
        }
    }
    let frontends = stage.balancers.iter().map(|balancer| balancer.frontend);
    let watches: Vec<_> = frontends.clone().map(|to| cluster.api.watch_each(to, count)).collect();
    let start = |(frontend, watches)| Clients { load: cluster.api.load(frontend, RATE), watches };
    frontends.zip(watches).map(start).collect()
}

/// Waits for a condition that may never come to hold.
fn linger(deadline: Instant, condition: impl Fn() -> bool) {
    while !condition() && Instant::now() < deadline {
        sleep(Duration::from_millis(20));
    }
}

impl Timeline {
    fn avoided(&self, last_arrival: Option<Instant>) -> Time {
        let last = last_arrival.expect("the tap saw no connection, even before the fault");
        let time = last.saturating_duration_since(self.struck);
        if last + STILL_IN_USE > self.relieved { Time::Over(time) } else { Time::Took(time) }
    }

    fn noticed(&self, watch: &Watch) -> Time {
        match watch.end().filter(|&end| end <= self.relieved) {
            Some(end) => Time::Took(end.saturating_duration_since(self.struck)),
            None => Time::Over(self.relieved - self.struck),
        }
    }

    /// Zero for a balancer that got an answer while the apiserver did not yet call itself ready.
    fn service(&self, attempts: &[Attempt], victim: SocketAddr) -> Time {
        let answers = attempts
            .iter()
            .filter(|one| one.start > self.relieved && one.outcome == Outcome::Served(victim));
        answers.map(|one| one.end).min().map_or(Time::Over(SERVICE_LIMIT), |first| {
            Time::Took(first.saturating_duration_since(self.repaired))
        })
    }
}
