//! A random site, and all that befalls it. Times are in milliseconds.

use std::ops::Range;

use fastrand::Rng;

/// Faults begin within this time, when every probe has had its first answer.
const ONSET: Range<u64> = 1500..4000;
pub(super) const FOR_EVER: u64 = 1 << 40;

#[derive(Debug)]
pub(super) struct History {
    pub backends: Vec<Backend>,
    /// `reset-after`.
    pub limit: u64,
    /// The share of packets that are lost, in each direction.
    pub loss: f64,
    /// Whether a gateway, a peer or a client on the link answers.
    pub has_neighbour: bool,
    pub own_fault: Option<(OwnFault, Range<u64>)>,
    /// Whether pings wait in ARP's queue while our link fails, and are all answered when it is back.
    pub queues_pings: bool,
}

/// A fault on our side of the backends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OwnFault {
    Link { loses_carrier: bool },
    Router,
    AgentPause,
}

#[derive(Debug)]
pub(super) struct Backend {
    pub site: Site,
    pub rtt: u64,
    /// How much longer than others ARP takes to find it after a long fault of ours.
    pub arp_lag: u64,
    pub fault: Option<(Fault, Range<u64>)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Site {
    Local,
    OnLink,
    Routed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Silent,
    /// Silent, and then back with none of its sockets.
    Reboot,
    /// The process stands still. With a full accept queue, its kernel drops SYNs.
    Paused {
        queue_is_full: bool,
    },
    /// The process answers each probe after this long, and may be sending to its clients.
    Slow {
        delay: u64,
        is_busy: bool,
    },
}

/// From `range`, with each order of magnitude as likely as the next.
fn spread(random: &mut Rng, range: Range<u64>) -> u64 {
    let bits = random.u32(range.start.ilog2()..=range.end.ilog2());
    random.u64(1 << bits..2 << bits).clamp(range.start, range.end)
}

impl History {
    pub(super) fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let count = if random.u8(..50) == 0 { spread(random, 8..300) } else { random.u64(1..=5) };
        let (routed, is_far) = (random.choice([0.0, 0.0, 0.5, 1.0]).unwrap(), random.u8(..3) == 0);
        let mass_death = (random.u8(..6) == 0).then(|| random.u64(ONSET));
        let backend = |number| {
            let site = match random.f64() {
                _ if number == 1 && random.u8(..3) == 0 => Site::Local,
                share if share < routed => Site::Routed,
                _ => Site::OnLink,
            };
            let fault = match mass_death {
                Some(start) => (number > 0).then_some((Fault::Silent, start..FOR_EVER)),
                None => (random.u64(..=count) < 2).then(|| fault(random)),
            };
            Backend {
                site,
                // Less than a millisecond counts as none.
                rtt: if is_far && site != Site::Local {
                    random.u64(..=300)
                } else {
                    random.u64(..2)
                },
                arp_lag: random.u64(..1000),
                fault: fault.filter(|(fault, _)| {
                    site != Site::Local || !matches!(fault, Fault::Silent | Fault::Reboot)
                }),
            }
        };
        let backends = (0..count).map(backend).collect();
        let link = OwnFault::Link { loses_carrier: random.bool() };
        let (own, start) =
            (random.choice([link, OwnFault::Router, OwnFault::AgentPause]), random.u64(ONSET));
        Self {
            backends,
            limit: random.choice([750, 750, 750, 2000]).unwrap(),
            loss: random.choice([0.0, 0.0, 0.01, 0.03]).unwrap(),
            has_neighbour: random.u8(..4) > 0,
            own_fault: own
                .filter(|_| random.bool())
                .map(|own| (own, start..start + spread(random, 100..13_000))),
            queues_pings: random.bool(),
        }
    }

    /// When the fault on our side keeps packets from this backend.
    pub(super) fn cut_off(&self, backend: &Backend) -> Range<u64> {
        match (&self.own_fault, backend.site) {
            (Some((OwnFault::Link { .. }, time)), Site::OnLink | Site::Routed)
            | (Some((OwnFault::Router, time)), Site::Routed) => {
                time.start
                    ..time.end + if time.end - time.start > 2000 { backend.arp_lag } else { 0 }
            }
            _ => 0..0,
        }
    }

    pub(super) fn own_fault_at(&self, time: u64) -> Option<OwnFault> {
        self.own_fault.as_ref().filter(|(_, when)| when.contains(&time)).map(|&(fault, _)| fault)
    }

    /// Whether a packet gets to the backend's kernel and back, unless by chance it is lost.
    pub(super) fn is_reachable(&self, backend: &Backend, time: u64) -> bool {
        !self.cut_off(backend).contains(&time)
            && !matches!(backend.fault_at(time), Some(Fault::Silent | Fault::Reboot))
    }
}

impl Backend {
    pub(super) fn fault_at(&self, time: u64) -> Option<Fault> {
        self.fault.as_ref().filter(|(_, when)| when.contains(&time)).map(|&(fault, _)| fault)
    }
}

fn fault(random: &mut Rng) -> (Fault, Range<u64>) {
    let (start, length) = (random.u64(ONSET), spread(random, 50..13_000));
    let paused = Fault::Paused { queue_is_full: random.bool() };
    let (fault, length) = match random.u8(..7) {
        0 | 1 => (Fault::Silent, FOR_EVER),
        2 => (Fault::Silent, length),
        3 => (Fault::Reboot, length),
        4 => (paused, length),
        5 => (paused, FOR_EVER),
        _ => (Fault::Slow { delay: spread(random, 500..20_000), is_busy: random.bool() }, FOR_EVER),
    };
    (fault, start..start + length)
}
