//! Three control-plane nodes, with the real keepalived and the files that we ship.

use std::{
    fs,
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use nix::sys::signal::Signal;
use testbed::{
    Agent, Carrier, Cluster, DEPLOY, Deadline, Host, Lab, MIB, Process, Subnet, TIMEOUT, wait_until,
};

struct Node {
    host: Host,
    agent: Agent,
    keepalived: Process,
}

impl Node {
    fn start(lab: &Lab, host: &Host) -> Self {
        lab.sandbox.write("peer.key", "a key for the testbed alone");
        let config = fs::read_to_string(format!("{DEPLOY}/keepalived/apilb.yaml")).unwrap();
        let agent = lab.start_on(host, &format!("{config}datapath: {}\n", lab.wire.datapath()));
        Self {
            host: host.clone(),
            agent,
            keepalived: host.keepalived(&format!("{DEPLOY}/keepalived/keepalived.conf")),
        }
    }

    fn power_off(&mut self, lab: &Lab) {
        lab.power_off(&self.host, &mut [&mut self.keepalived, &mut self.agent.process]);
    }

    fn await_standby(&self) {
        wait_until("keepalived stands by", || {
            self.keepalived.log().contains("Entering BACKUP STATE")
        });
    }
}

fn hosts(lab: &Lab) -> [Host; 3] {
    [
        lab.balancer.clone(),
        lab.add_host("lb2", Subnet::Near, 2),
        lab.add_host("lb3", Subnet::Near, 3),
    ]
}

/// The first has the VIP.
fn start(lab: &Lab, hosts: &[Host; 3]) -> ([Node; 3], SocketAddr) {
    let vip = SocketAddr::new(lab.address(100), 6443);
    let nodes = hosts.each_ref().map(|host| {
        let node = Node::start(lab, host);
        wait_until("the first node has the VIP", || hosts[0].has_address(vip.ip()));
        node
    });
    for node in &nodes {
        node.agent.await_all_up();
        node.await_standby();
    }
    (nodes, vip)
}

#[test]
fn idle_and_busy_connections_outlive_a_power_cut_and_the_move_back() {
    let lab = crate::heavy_lab();
    lab.expect_carrier(Carrier::XdpAndTc("each node has a local backend"));
    let hosts = hosts(&lab);
    let _backends = [0, 1, 2].map(|node| {
        lab.serve(&hosts[usize::from(node)], SocketAddr::new(lab.address(node + 1), 6443))
    });
    let ([mut first, mut second, mut third], vip) = start(&lab, &hosts);
    let [doomed, idle, busy] = ["lb", "lb2", "lb3"].map(|name| lab.client.connect_to(vip, name));
    let kubelet = hosts[1].connect_to(vip, "lb3");
    second.agent.await_connections(4);
    third.agent.await_connections(3);

    let (stop, deadline) = (AtomicBool::new(false), Deadline::after(2 * TIMEOUT));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) && !deadline.has_passed() {
                busy.assert_echoes(MIB / 16);
                thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        first.power_off(&lab);
        doomed.await_reset();
        idle.assert_echoes(MIB);
        assert_ne!(lab.client.connect(vip).backend, "lb");

        // It boots with nothing.
        first.host.run(&format!("ip address del {}/32 dev eth0", vip.ip()));
        first.host.apilb(&["detach"]).expect_success();
        lab.end_silence(&first.host);
        first = Node::start(&lab, &hosts[0]);
        first.await_standby();
        for node in [&mut second, &mut third] {
            node.keepalived.stop(Signal::SIGTERM);
        }
        wait_until("the VIP is back", || first.host.has_address(vip.ip()));
        idle.assert_echoes(MIB);
        stop.store(true, Ordering::Relaxed);
    });
    busy.assert_echoes(MIB);
    kubelet.assert_echoes(MIB);
    lab.assert_hook_carried(&first.agent);
}

#[test]
fn kubectl_watches_on_one_connection_across_a_failover() {
    let lab = crate::heavy_lab();
    lab.expect_carrier(Carrier::XdpAndTc("each node has a local backend"));
    let hosts = hosts(&lab);
    let cluster = Cluster::start_on(&lab, hosts.clone());
    let ([mut first, second, _third], vip) = start(&lab, &hosts);
    first.host.apilb(&["drain", &lab.node(6443).to_string()]).expect_success();
    let mut watch =
        lab.client.spawn(&mut cluster.kubectl_command(vip, "get configmaps --watch --output name"));
    let create = |name: &str| {
        cluster.kubectl(cluster.addresses()[1], &format!("create configmap {name}"));
        wait_until("the watch reports it", || watch.log().contains(&format!("configmap/{name}")));
        let sockets =
            lab.client.run(&format!("ss --no-header --tcp --numeric state established dst {vip}"));
        sockets
            .lines()
            .map(|line| line.split_whitespace().nth(2).unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let before = create("before");
    assert_eq!(before.len(), 1);
    second.agent.await_connections(1);

    first.power_off(&lab);
    assert_eq!(create("after"), before);
    watch.assert_running();
}
