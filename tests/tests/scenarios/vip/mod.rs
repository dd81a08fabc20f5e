//! `apilb init` and `apilb vip` on control-plane nodes, with the real keepalived.

mod reloads;

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;
use testbed::{Agent, Backend, Carrier, Family, Host, Lab, MIB, Process, Subnet, Wire, wait_until};

/// Longer than the holder's patience with an agent that is not ready, and a takeover after that.
const LONG_STOP: Duration = Duration::from_secs(8);

struct Node {
    host: Host,
    agent: Agent,
    vip: Process,
    backend: Backend,
}

struct Site<'a> {
    lab: &'a Lab,
    config: String,
    address: IpAddr,
}

impl<'a> Site<'a> {
    /// Runs `init` for nodes with the numbers from 1 to `count`, and a VIP in each of `families`.
    fn init(lab: &'a Lab, count: u8, families: &[Family]) -> Self {
        let each =
            |number| families.iter().map(move |&it| Subnet::Near.address(it, number).to_string());
        let [vip, nodes] = [100..=100, 1..=count]
            .map(|numbers| numbers.flat_map(each).collect::<Vec<_>>().join(","));
        let out = lab.sandbox.path("etc").display().to_string();
        lab.balancer
            .apilb(&["init", "--vip", &vip, "--node", &nodes, "--out", &out])
            .expect_success();
        let this = Self { lab, config: format!("{out}/apilb.yaml"), address: lab.address(100) };
        if count > 1 {
            // The machine's other work could hold a node up for longer than the default allows.
            this.edit(|text| text.replace("vip: ", "vip:\n  interval: 1s\n  addresses: "));
        }
        this.edit(|text| format!("{text}datapath: {}\n", lab.wire.datapath()));
        this
    }

    fn edit(&self, change: impl FnOnce(String) -> String) {
        fs::write(&self.config, change(fs::read_to_string(&self.config).unwrap())).unwrap();
    }

    fn agent(&self, host: &Host) -> Agent {
        Agent::start(host, &["--config", &self.config])
    }

    fn vip(&self, host: &Host) -> Process {
        host.spawn(&mut host.apilb_command(&["vip", "--config", &self.config]))
    }

    /// The first node has the VIP, and the others stand by.
    fn start<const N: usize>(&self) -> [Node; N] {
        let mut numbers = 1..;
        let backends = [(); N].map(|()| {
            let host = match numbers.next().unwrap() {
                1 => (self.lab.balancer.clone(), 1),
                number => (self.lab.add_host(&format!("lb{number}"), Subnet::Near, number), number),
            };
            self.lab.serve(&host.0, SocketAddr::new(self.lab.address(host.1), 6443))
        });
        let nodes = backends.map(|backend| {
            let host = backend.host.clone();
            let node = Node { agent: self.agent(&host), vip: self.vip(&host), host, backend };
            wait_until("the first node has the VIP", || {
                self.lab.balancer.has_address(self.address)
            });
            node
        });
        for node in &nodes {
            node.agent.await_all_up();
            node.await_log("Entering BACKUP STATE");
        }
        nodes
    }

    /// Waits until exactly one of the nodes has the VIP, and returns it.
    #[track_caller]
    fn await_holder<'n>(&self, nodes: &'n [Node]) -> &'n Node {
        let mut holders = Vec::new();
        wait_until("one node has the VIP", || {
            holders = nodes.iter().filter(|node| node.host.has_address(self.address)).collect();
            holders.len() == 1
        });
        holders[0]
    }

    #[track_caller]
    fn await_loss(&self, node: &Node) {
        wait_until("the node has given the VIP up", || !node.host.has_address(self.address));
    }
}

impl Node {
    /// Waits for a line of `apilb vip`, which may come after the effect that it tells of.
    #[track_caller]
    fn await_log(&self, text: &str) {
        wait_until(&format!("`apilb vip` says {text:?}"), || self.vip.log().contains(text));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the log of `apilb vip` on {}\n{}", self.host.name, self.vip.log());
        }
    }
}

#[test]
fn both_families_move_together_and_only_when_the_vip_is_stopped() {
    let lab = crate::heavy_lab();
    lab.expect_carrier(Carrier::XdpAndTc("each node has a local backend"));
    let site = Site::init(&lab, 3, &[Family::V4, Family::V6]);
    // Clouds carry no multicast.
    lab.switch().add_rules("table bridge cloud { chain through { type filter hook forward priority 0; ip daddr 224.0.0.18 drop; }; }");
    let mut nodes = site.start::<3>();
    let frontends =
        [Family::V4, Family::V6].map(|it| SocketAddr::new(Subnet::Near.address(it, 100), 6443));
    for (node, holder) in nodes.iter().zip(["this node", "192.0.2.1", "192.0.2.1"]) {
        wait_until("the status names the holder, and has no warning", || {
            let text = node.host.apilb(&["status"]).expect_success();
            text.contains(&format!("192.0.2.100, 2001:db8::64, held by {holder}\n"))
                && !text.contains("warning")
        });
    }
    let watches = frontends
        .map(|frontend| ["lb", "lb2", "lb3"].map(|name| lab.client.connect_to(frontend, name)));
    let assert_served = || {
        watches.iter().flatten().for_each(|watch| watch.assert_echoes(MIB / 4));
        for frontend in frontends {
            lab.client.connect(frontend).assert_echoes(1000);
        }
    };
    assert_served();

    nodes[0].agent.process.stop(Signal::SIGTERM);
    thread::sleep(LONG_STOP);
    assert_served();
    nodes[0].agent = site.agent(&nodes[0].host);
    nodes[1].agent.await_peer();
    assert_eq!(site.await_holder(&nodes).host.name, "lb");
    assert!(nodes[1..].iter().all(|node| !node.vip.log().contains("MASTER STATE")));

    assert_eq!(nodes[0].vip.stop(Signal::SIGTERM), Some(0));
    assert!(!frontends.iter().any(|frontend| nodes[0].host.has_address(frontend.ip())));
    let successor = site.await_holder(&nodes);
    wait_until("its agent knows", || successor.agent.status()["vip"]["held"] == true);
    assert_served();
}

#[test]
fn status_warns_of_two_holders_and_of_none() {
    let lab = crate::lab_on(Wire::TcOffloaded, Family::V6);
    let site = Site::init(&lab, 2, &[Family::V6]);
    let mut nodes = site.start::<2>();
    lab.client.connect(SocketAddr::new(site.address, 6443)).assert_echoes(MIB);
    let await_warning = |nodes: &[Node], text: &str, is_wanted| {
        wait_until(&format!("{text:?} is {is_wanted}"), || {
            nodes.iter().all(|node| node.agent.warns_of(text) == is_wanted)
        });
    };

    nodes[1].host.add_rules("table inet wall { chain in { type filter hook input priority 0; meta l4proto 112 drop; }; }");
    await_warning(&nodes, &format!("several nodes hold the VIP {}", site.address), true);
    let report = nodes[0].host.apilb(&["doctor"]);
    assert!(report.code == Some(1) && report.stdout.contains("IP protocol 112"), "{report:?}");
    assert!(!report.stdout.contains("nat-source"), "it blames a backend: {report:?}");
    nodes[1].host.run("nft delete table inet wall");
    await_warning(&nodes, "the VIP", false);
    site.await_holder(&nodes);

    for node in &mut nodes {
        node.vip.stop(Signal::SIGINT);
    }
    await_warning(&nodes, "no node holds the VIP", true);
}

#[test]
fn a_node_that_cannot_serve_gives_the_vip_up() {
    let lab = crate::default_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let site = Site::init(&lab, 1, &[Family::V4]);
    let mut nodes = site.start::<1>();
    wait_until("it has no warning", || nodes[0].agent.status()["warnings"] == json!([]));
    nodes[0]
        .host
        .apilb(&["vip", "--config", &site.config])
        .expect_error("another `apilb vip` runs");
    let out = lab.sandbox.path("other").display().to_string();
    let init = ["init", "--vip", "203.0.113.1", "--node", "192.0.2.1", "--out", &out];
    assert!(nodes[0].host.apilb(&init).stderr.contains("has a subnet with the VIP"));

    // As after another node has held the VIP by mistake. The first announcements are over by then.
    thread::sleep(LONG_STOP);
    let stale = "02:00:00:00:00:ee";
    lab.client
        .run(&format!("ip neighbour replace {} lladdr {stale} dev eth0 nud stale", site.address));
    wait_until("the client has heard from the holder", || {
        !lab.client.run("ip neighbour").contains(stale)
    });

    nodes[0].backend.kill();
    site.await_loss(&nodes[0]);
    nodes[0].await_log("may not hold the VIP: service `api` has no usable backend");
    nodes[0].backend.restart();
    site.await_holder(&nodes);

    nodes[0].agent.process.stop(Signal::SIGTERM);
    nodes[0].host.apilb(&["detach"]).expect_success();
    site.await_loss(&nodes[0]);
}

#[test]
fn the_vip_outlives_neither_process() {
    let lab = crate::default_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let site = Site::init(&lab, 1, &[Family::V4]);
    let mut nodes = site.start::<1>();
    let files = nodes[0].host.state_dir().join("vip");
    let kill_keepalived = || {
        let processes = ["main.pid", "vrrp.pid"].map(|name| {
            Pid::from_raw(fs::read_to_string(files.join(name)).unwrap().trim().parse().unwrap())
        });
        // Frozen first, so that neither can clean up after the other.
        for (process, signal) in [(0, Signal::SIGSTOP), (1, Signal::SIGKILL), (0, Signal::SIGKILL)]
        {
            kill(processes[process], signal).unwrap();
        }
    };
    kill_keepalived();
    assert_eq!(nodes[0].vip.wait(), Some(1));
    assert!(nodes[0].vip.log().contains("error: keepalived has ended"));
    assert!(!nodes[0].host.has_address(site.address));

    nodes[0].vip = site.vip(&nodes[0].host);
    site.await_holder(&nodes);
    nodes[0].vip.stop(Signal::SIGKILL);
    site.await_loss(&nodes[0]);
    // It removes these files a second later, whoever has written them by then.
    wait_until("keepalived has ended", || {
        !["main.pid", "vrrp.pid"].iter().any(|name| files.join(name).exists())
    });

    // In a container all die together. The next start cleans up, even if it gets no further.
    nodes[0].vip = site.vip(&nodes[0].host);
    site.await_holder(&nodes);
    nodes[0].vip.signal(Signal::SIGSTOP);
    kill_keepalived();
    nodes[0].vip.stop(Signal::SIGKILL);
    assert!(nodes[0].host.has_address(site.address));
    site.edit(|text| text + "typo: 1\n");
    nodes[0].host.apilb(&["vip", "--config", &site.config]).expect_error("typo");
    assert!(!nodes[0].host.has_address(site.address));
}
