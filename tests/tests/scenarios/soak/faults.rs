//! What can happen to a backend and to the balancer, and how each is put right.

use std::{
    io::Write as _,
    ops::Range,
    thread::sleep,
    time::{Duration, Instant},
};

use fastrand::Rng;
use nix::sys::signal::Signal;
use socket2::Socket;
use testbed::{Agent, Backend, Flood, Host, Lab, Stray, Subnet, wait_until};

use crate::pins;

/// The longest that the balancer's link is promised to be down without harm.
const LINK_DROP: Duration = Duration::from_secs(2);

/// How long a backend may be hung, and with [`OPTIONS`] unready, before its clients are reset.
const PATIENCE: Duration = Duration::from_secs(10);
const OPTIONS: &str = "max-connections-per-client: 200, health: {evict-after: 10s}";

#[derive(Clone, Copy, Debug)]
pub(super) enum BackendFault {
    Killed,
    Silent,
    Frozen,
    Unready,
    Drained,
    Removed,
    /// Paused, with a full accept queue.
    Overloaded,
    SlowToAnswer,
    /// Its host forgets every socket.
    Rebooted,
    /// A firewall drops its clients' SYNs, and not the probes'.
    Firewalled,
    DrainedWithTimeout,
    /// The other backends have more connections than it, and `rebalance` evens that out.
    Rebalanced,
    /// It gives up on a client that has gone.
    ClientVanished,
}

impl BackendFault {
    pub(super) const ALL: [Self; 13] = [
        Self::Killed,
        Self::Silent,
        Self::Frozen,
        Self::Unready,
        Self::Drained,
        Self::Removed,
        Self::Overloaded,
        Self::SlowToAnswer,
        Self::Rebooted,
        Self::Firewalled,
        Self::DrainedWithTimeout,
        Self::Rebalanced,
        Self::ClientVanished,
    ];

    /// Whether the backend's clients may lose their connections if it lasts for `time`.
    fn is_harmful(self, time: Duration) -> bool {
        match self {
            Self::Killed
            | Self::Silent
            | Self::Rebooted
            | Self::DrainedWithTimeout
            | Self::Rebalanced => true,
            Self::Frozen | Self::Overloaded | Self::Unready | Self::SlowToAnswer => {
                time >= PATIENCE
            }
            Self::Drained | Self::Removed | Self::Firewalled | Self::ClientVanished => false,
        }
    }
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
    SynFlood,
}

impl BalancerFault {
    pub(super) const ALL: [Self; 8] = [
        Self::Killed,
        Self::Restarted,
        Self::Resized,
        Self::Paused,
        Self::LinkDropped,
        Self::ProgramsRemoved,
        Self::Strays,
        Self::SynFlood,
    ];
}

/// A time in which new connections may fail.
pub(super) struct Harm {
    /// The backends whose open connections may break too.
    pub backends: Vec<String>,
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
    syns: Flood,
    /// The client that vanishes.
    laptop: Host,
    /// The connections that fill an accept queue.
    sockets: Vec<Socket>,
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
        let strays = Flood::new(lab, &[Stray::Ack, Stray::Rst], random.u64(..));
        Self {
            agent: lab.balance(&backends, OPTIONS),
            backends,
            lab,
            removed: None,
            max_connections: 65_536,
            syns: strays.with_mix(lab, &[Stray::Syn], random.u64(..)),
            strays,
            laptop: lab.add_host("laptop", Subnet::Near, 20),
            sockets: Vec::new(),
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

        let is_harmful = of_backend.is_harmful(start.elapsed());
        let is_hit = |&(index, _): &(usize, _)| {
            is_harmful && (index == victim || matches!(of_backend, BackendFault::Rebalanced))
        };
        let backends = self
            .backends
            .iter()
            .enumerate()
            .filter(is_hit)
            .map(|(_, backend)| backend.host.name.clone());
        (is_harmful || matches!(of_balancer, BalancerFault::LinkDropped))
            .then(|| Harm { backends: backends.collect(), time: start..Instant::now() })
    }

    fn strike(&mut self, victim: usize, fault: BackendFault) {
        let backend = &mut self.backends[victim];
        match fault {
            BackendFault::Killed => backend.kill(),
            BackendFault::Silent => drop(backend.host.run("ip link set eth0 down")),
            BackendFault::Frozen => backend.process.signal(Signal::SIGSTOP),
            BackendFault::Unready => backend.answer_probes_with(500),
            BackendFault::Drained | BackendFault::Rebalanced => self.command(&["drain"], victim),
            BackendFault::DrainedWithTimeout => self.command(&["drain", "--timeout", "100ms"], victim),
            BackendFault::Overloaded => self.sockets = backend.pause_in_a_storm(&self.laptop),
            BackendFault::SlowToAnswer => backend.answer_probes_late(200, Duration::from_secs(6)),
            BackendFault::Rebooted => backend.forget(""),
            BackendFault::Firewalled => backend.host.add_rules(
                "table inet fw { chain c { type filter hook input priority 0; tcp sport < 29936 tcp flags syn drop; }; }",
            ),
            BackendFault::ClientVanished => self.vanish(),
            BackendFault::Removed => self.list_all_but(Some(victim)),
        }
    }

    fn heal(&mut self, victim: usize, fault: BackendFault) {
        let backend = &mut self.backends[victim];
        match fault {
            BackendFault::Killed => backend.restart(),
            BackendFault::Silent => drop(backend.host.run("ip link set eth0 up")),
            BackendFault::Frozen => backend.process.signal(Signal::SIGCONT),
            BackendFault::Unready | BackendFault::SlowToAnswer => backend.answer_probes_with(200),
            BackendFault::Drained | BackendFault::DrainedWithTimeout => {
                self.command(&["undrain"], victim);
            }
            BackendFault::Rebalanced => {
                self.command(&["undrain"], victim);
                self.agent.await_all_up();
                self.lab.balancer.apilb(&["rebalance", "--over", "300ms"]).expect_success();
            }
            BackendFault::Overloaded => {
                self.sockets.clear();
                backend.process.signal(Signal::SIGCONT);
            }
            BackendFault::Rebooted | BackendFault::ClientVanished => {}
            BackendFault::Firewalled => {
                backend.host.run("nft delete table inet fw");
                self.list_all_but(None);
            }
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
            BalancerFault::SynFlood => {
                self.syns.send(30 * u32::try_from(hold.as_millis()).unwrap(), 30_000);
            }
        }
    }

    /// Leaves an entry whose ends have both forgotten it, with the backend's last segment unacknowledged.
    fn vanish(&self) {
        let stream = self.laptop.connect(self.lab.frontend());
        let drop_all = |hook| {
            format!(
                "table inet gone {{ chain {hook} {{ type filter hook {hook} priority 0; meta l4proto tcp drop; }}; }}"
            )
        };
        self.laptop.add_rules(&drop_all("input"));
        (&stream.socket).write_all(b"its echo is never acknowledged").unwrap();
        self.laptop.add_rules(&drop_all("output"));
        let backend =
            self.backends.iter().find(|backend| backend.host.name == stream.backend).unwrap();
        backend.forget(&format!("dport = :{}", stream.seen_as.port()));
        stream.abort();
        self.laptop.run("nft delete table inet gone");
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

    fn command(&self, words: &[&str], backend: usize) {
        let address = self.backends[backend].address.to_string();
        self.lab.balancer.apilb(&[words, &[&address]].concat()).expect_success();
    }

    fn list_all_but(&mut self, removed: Option<usize>) {
        self.removed = removed;
        self.agent.reload(&self.config()).expect_success();
    }

    fn config(&self) -> String {
        let listed = (0..self.backends.len()).filter(|&index| Some(index) != self.removed);
        let addresses: Vec<_> = listed.map(|index| self.backends[index].address).collect();
        let services = self.lab.config(self.lab.frontend(), &addresses, OPTIONS);
        format!("max-connections: {}\n{services}", self.max_connections)
    }
}
