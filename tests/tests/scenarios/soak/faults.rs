//! What can happen to a backend and to the balancer, and how each is put right.

use std::{
    ops::Range,
    thread::sleep,
    time::{Duration, Instant},
};

use fastrand::Rng;
use nix::sys::signal::Signal;
use testbed::{Agent, Backend, Flood, Lab, Stray, wait_until};

use crate::pins;

/// The longest that the balancer's link is promised to be down without harm.
const LINK_DROP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub(super) enum BackendFault {
    Killed,
    Silent,
    Frozen,
    Unready,
    Drained,
    Removed,
}

impl BackendFault {
    pub(super) const ALL: [Self; 6] =
        [Self::Killed, Self::Silent, Self::Frozen, Self::Unready, Self::Drained, Self::Removed];
}

#[derive(Clone, Copy, Debug)]
pub(super) enum BalancerFault {
    Killed,
    Restarted,
    Resized,
    Paused,
    LinkDropped,
    ProgramsRemoved,
    Strays,
}

impl BalancerFault {
    pub(super) const ALL: [Self; 7] = [
        Self::Killed,
        Self::Restarted,
        Self::Resized,
        Self::Paused,
        Self::LinkDropped,
        Self::ProgramsRemoved,
        Self::Strays,
    ];
}

/// A time in which new connections may fail.
pub(super) struct Harm {
    /// The backend whose open connections may break too.
    pub backend: Option<String>,
    /// Until the agent has seen all backends up again.
    pub time: Range<Instant>,
}

/// The balancer and its backends.
pub(super) struct Site<'a> {
    pub agent: Agent,
    pub backends: [Backend; 4],
    lab: &'a Lab,
    /// The backend that the config leaves out.
    removed: Option<usize>,
    max_connections: u32,
    strays: Flood,
    random: Rng,
}

impl<'a> Site<'a> {
    pub(super) fn new(lab: &'a Lab, mut random: Rng) -> Self {
        let backends = lab.add_backends();
        for backend in &backends {
            // So that a backend soon finds out about a client that left while it could not hear.
            for (name, value) in [("time", "3"), ("intvl", "1"), ("probes", "60")] {
                backend.host.sysctl(&format!("ipv4/tcp_keepalive_{name}"), value);
            }
        }
        Self {
            agent: lab.balance(&backends, ""),
            backends,
            lab,
            removed: None,
            max_connections: 65_536,
            strays: Flood::new(lab, &[Stray::Ack, Stray::Rst], random.u64(..)),
            random,
        }
    }

    /// Has a backend and the balancer suffer together for `hold`, and waits until all is well again.
    pub(super) fn suffer(
        &mut self,
        victim: usize,
        of_backend: BackendFault,
        of_balancer: BalancerFault,
        hold: Duration,
    ) -> Option<Harm> {
        let start = Instant::now();
        self.strike(victim, of_backend);
        // The agent may or may not have noticed when its own turn comes. Busy clients have: if
        // the last RST of a dead backend's client were lost, only a timeout could end the entry.
        sleep(Duration::from_millis(self.random.u64(300..1000)));
        self.disturb_balancer(of_balancer, hold);
        self.heal(victim, of_backend);
        self.agent.await_all_up();

        let is_harmful = matches!(
            of_backend,
            BackendFault::Killed | BackendFault::Silent | BackendFault::Frozen
        );
        let backend = is_harmful.then(|| self.backends[victim].host.name.clone());
        (is_harmful || matches!(of_balancer, BalancerFault::LinkDropped))
            .then(|| Harm { backend, time: start..Instant::now() })
    }

    fn strike(&mut self, victim: usize, fault: BackendFault) {
        let backend = &mut self.backends[victim];
        match fault {
            BackendFault::Killed => backend.kill(),
            BackendFault::Silent => drop(backend.host.run("ip link set eth0 down")),
            BackendFault::Frozen => backend.process.signal(Signal::SIGSTOP),
            BackendFault::Unready => backend.answer_probes_with(500),
            BackendFault::Drained => self.command("drain", victim),
            BackendFault::Removed => self.list_all_but(Some(victim)),
        }
    }

    fn heal(&mut self, victim: usize, fault: BackendFault) {
        let backend = &mut self.backends[victim];
        match fault {
            BackendFault::Killed => backend.restart(),
            BackendFault::Silent => drop(backend.host.run("ip link set eth0 up")),
            BackendFault::Frozen => backend.process.signal(Signal::SIGCONT),
            BackendFault::Unready => backend.answer_probes_with(200),
            BackendFault::Drained => self.command("undrain", victim),
            BackendFault::Removed => self.list_all_but(None),
        }
    }

    fn disturb_balancer(&mut self, fault: BalancerFault, hold: Duration) {
        let balancer = &self.lab.balancer;
        match fault {
            BalancerFault::Killed => self.restart(Signal::SIGKILL, hold),
            BalancerFault::Restarted => {
                self.restart(Signal::SIGTERM, Duration::ZERO);
                sleep(hold);
            }
            BalancerFault::Resized => {
                self.max_connections = self.random.u32(1000..100_000);
                self.restart(Signal::SIGTERM, Duration::ZERO);
                sleep(hold);
            }
            BalancerFault::Paused => {
                self.agent.process.signal(Signal::SIGSTOP);
                sleep(hold);
                self.agent.process.signal(Signal::SIGCONT);
            }
            BalancerFault::LinkDropped => {
                balancer.run("ip link set eth0 down");
                sleep(hold.min(LINK_DROP));
                balancer.run("ip link set eth0 up");
                // Until here the agent's verdicts may be from before the drop, and about to change.
                sleep(LINK_DROP);
            }
            BalancerFault::ProgramsRemoved => {
                self.remove_programs();
                sleep(hold);
            }
            BalancerFault::Strays => {
                self.strays.send(10 * u32::try_from(hold.as_millis()).unwrap(), 10_000);
            }
        }
    }

    /// Until the repair, segments reach the host's stack. Its RSTs would end any connection, which
    /// no balancer can prevent, so a firewall holds them back.
    fn remove_programs(&self) {
        let balancer = &self.lab.balancer;
        balancer.run(
            "nft add table inet quiet ; \
             add chain inet quiet out { type filter hook output priority 0 ; } ; \
             add rule inet quiet out tcp flags & rst == rst drop",
        );
        let repairs = || self.agent.process.log().matches("a program was removed").count();
        let before = repairs();
        // Paused, so that it repairs all at once.
        self.agent.process.signal(Signal::SIGSTOP);
        pins::remove_programs(self.lab);
        self.agent.process.signal(Signal::SIGCONT);
        wait_until("the programs are back", || {
            repairs() > before
                && balancer.run("ip link show eth0").contains("xdp")
                && balancer.apilb(&["status"]).code == Some(0)
        });
        balancer.run("nft delete table inet quiet");
    }

    fn restart(&mut self, signal: Signal, pause: Duration) {
        self.agent.process.stop(signal);
        sleep(pause);
        self.agent = self.lab.start(&self.config());
    }

    fn command(&self, verb: &str, backend: usize) {
        let address = self.backends[backend].address.to_string();
        self.lab.balancer.apilb(&[verb, &address]).expect_success();
    }

    fn list_all_but(&mut self, removed: Option<usize>) {
        self.removed = removed;
        self.agent.reload(&self.config()).expect_success();
    }

    fn config(&self) -> String {
        let listed = (0..self.backends.len()).filter(|&index| Some(index) != self.removed);
        let addresses: Vec<_> = listed.map(|index| self.backends[index].address).collect();
        let services = self.lab.config(self.lab.frontend(), &addresses, "");
        format!("max-connections: {}\n{services}", self.max_connections)
    }
}
