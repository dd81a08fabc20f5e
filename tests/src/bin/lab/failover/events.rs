//! What happens, and what apilb promises for it. A new event is one more entry in [`EVENTS`].

use std::time::Duration;

use nix::sys::signal::Signal;
use testbed::{Family, Subnet};

use super::Stage;

/// The index of the apiserver that a fault hits, or that returns first.
pub(super) const VICTIM: usize = 2;
/// The number of its host.
const VICTIM_HOST: u8 = 13;

pub(super) struct Event {
    /// For `--only`.
    pub name: &'static str,
    pub title: &'static str,
    pub scope: Scope,
    pub strike: fn(&mut Stage),
    /// The least time that the fault lasts. It goes on while a lost watch has not noticed.
    pub hold: Duration,
    /// Ends the fault, and returns at the moment from which service is possible.
    pub repair: fn(&mut Stage),
    pub targets: &'static [Target],
}

/// Which apiservers are lost, and so which watches have to end.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    None,
    Victim,
    All,
}

/// A promise of apilb's. Times are in seconds.
#[derive(Clone, Copy)]
pub(super) enum Target {
    NoFailedConnect,
    /// And no failed connect.
    NoFailedRequest,
    NoWatchCut,
    AvoidedWithin(f64),
    NoticedWithin(f64),
    ServiceWithin(f64),
}

pub(super) const EVENTS: &[Event] = &[
    Event {
        name: "kill",
        title: "An apiserver is killed",
        scope: Scope::Victim,
        strike: |stage| signal(stage, Signal::SIGKILL),
        hold: Duration::from_secs(10),
        repair: restart_victim,
        targets: &[Target::NoFailedConnect, Target::NoWatchCut],
    },
    Event {
        name: "silence",
        title: "Its host goes silent",
        scope: Scope::Victim,
        strike: |stage| change_addresses(stage, "delete"),
        hold: Duration::from_secs(15),
        repair: |stage| {
            change_addresses(stage, "add");
            stage.cluster.await_ready(VICTIM);
        },
        targets: &[Target::NoFailedConnect, Target::NoticedWithin(1.0), Target::NoWatchCut],
    },
    Event {
        name: "freeze",
        title: "It freezes",
        scope: Scope::Victim,
        strike: |stage| signal(stage, Signal::SIGSTOP),
        hold: Duration::from_secs(15),
        repair: |stage| {
            signal(stage, Signal::SIGCONT);
            stage.cluster.await_ready(VICTIM);
        },
        // 1 s to find it hung, the 10 s that it then keeps its connections, and 1 s to reset them.
        targets: &[Target::AvoidedWithin(1.0), Target::NoticedWithin(12.0), Target::NoWatchCut],
    },
    Event {
        name: "overload",
        title: "It stalls for 3 s in a storm of connects",
        scope: Scope::None,
        strike: stall_in_a_storm,
        hold: Duration::from_secs(3),
        repair: |stage| {
            stage.storm.clear();
            signal(stage, Signal::SIGCONT);
            stage.cluster.await_ready(VICTIM);
        },
        targets: &[Target::NoFailedConnect, Target::NoWatchCut],
    },
    Event {
        name: "graceful",
        title: "It restarts gracefully",
        scope: Scope::Victim,
        strike: |stage| signal(stage, Signal::SIGTERM),
        hold: Duration::from_secs(12),
        repair: restart_victim,
        targets: &[Target::NoFailedRequest, Target::NoWatchCut],
    },
    Event {
        name: "etcd",
        title: "etcd stalls for 15 s",
        scope: Scope::None,
        strike: |stage| stage.cluster.etcd.signal(Signal::SIGSTOP),
        hold: Duration::from_secs(15),
        repair: |stage| {
            stage.cluster.etcd.signal(Signal::SIGCONT);
            stage.cluster.await_ready(VICTIM);
        },
        targets: &[Target::NoFailedRequest, Target::NoWatchCut],
    },
    Event {
        name: "outage",
        title: "All are killed, and one returns",
        scope: Scope::All,
        strike: |stage| {
            for (_, process) in &stage.cluster.apiservers {
                process.signal(Signal::SIGKILL);
            }
        },
        hold: Duration::from_secs(8),
        repair: restart_victim,
        targets: &[Target::ServiceWithin(1.0)],
    },
    Event {
        name: "balancer",
        title: "The balancer is killed, and started 1 s later",
        scope: Scope::None,
        strike: |stage| stage.balancers.iter_mut().for_each(super::Balancer::kill),
        hold: Duration::from_secs(1),
        // The proxies first, so that they do not wait for the kernel to verify our programs.
        repair: |stage| stage.balancers.iter_mut().rev().for_each(|one| one.restart(&stage.lab)),
        targets: &[Target::NoFailedRequest, Target::NoWatchCut],
    },
];

fn signal(stage: &Stage, signal: Signal) {
    stage.cluster.apiservers[VICTIM].1.signal(signal);
}

/// The storm goes straight to the apiserver, as pods' connections do, and fills its accept queue.
fn stall_in_a_storm(stage: &mut Stage) {
    signal(stage, Signal::SIGSTOP);
    let victim = (&stage.cluster.hosts[VICTIM], stage.cluster.addresses()[VICTIM]);
    stage.storm = stage.lab.client.fill_accept_queue(victim.0, victim.1);
}

fn restart_victim(stage: &mut Stage) {
    stage.cluster.apiservers[VICTIM].1.wait();
    stage.cluster.restart(VICTIM);
}

/// A host without addresses answers nothing, not even ARP, while its link still feeds the tap.
fn change_addresses(stage: &Stage, verb: &str) {
    for family in [Family::V4, Family::V6] {
        let address = Subnet::Near.prefix(family, VICTIM_HOST);
        stage.cluster.hosts[VICTIM].run(&format!("ip address {verb} {address} dev eth0"));
    }
}
