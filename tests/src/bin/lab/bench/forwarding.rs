//! Small packets that one core forwards. A generator and a sink share one end of a veth, and the
//! balancer has the other. All three run on one core, so the figure errs on the low side.

use std::{
    fmt,
    io::Read as _,
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsRawFd as _, OwnedFd},
    time::Instant,
};

use nix::{
    ifaddrs::getifaddrs,
    net::if_::if_nametoindex,
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    sys::socket::bind,
    unistd::Pid,
};
use socket2::{Domain, Socket, Type};
use testbed::{Family, Host, Lab, PATIENCE, Program, Replay, Wire};

use super::{
    Options,
    figures::{Bound::AtLeast, Findings, Table, interleave},
    paths::{self, HTTP, NFTABLES, SERVER, TC, XDP},
    rig::{self, XDP_TX},
    segment::{Segment, client},
};

const FLOWS: u32 = 64;
const PACKETS: u32 = 1_000_000;
const BALANCER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const BACKEND: Ipv4Addr = Ipv4Addr::new(192, 0, 2, SERVER);

struct Cable {
    name: &'static str,
    generator: Host,
    interface: u32,
    frames: Replay,
    _sink: OwnedFd,
}

impl fmt::Display for Cable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)
    }
}

pub fn run(options: &Options, findings: &mut Findings) {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let apilb = |host: &Host, hook| {
        drop(lab.start_on(
            host,
            &format!(
                "datapath: {hook}\nservices: [{}]",
                rig::service(Family::V4, HTTP, HTTP..HTTP + 1)
            ),
        ));
    };
    let cables = [
        Cable::new(&lab, XDP, "xdp", |host| apilb(host, "xdp")),
        Cable::new(&lab, TC, "tc", |host| apilb(host, "tc")),
        Cable::new(&lab, NFTABLES, "nft", |host| paths::nftables(host, BACKEND.into())),
    ];
    let [rows] = interleave(options.rounds, &cables, |cable| [cable.measure()]);
    findings.target(
        "Small packets on one core: apilb, XDP, of nftables NAT",
        AtLeast(3.0),
        rows[0].over(&rows[2]),
    );
    findings.tables.push(
        Table::new("Small packets on one core", "packets/s", rows.clone()).against([&rows[2]]),
    );
}

impl Cable {
    fn new(lab: &Lab, name: &'static str, host: &str, start: impl Fn(&Host)) -> Self {
        let (generator, balancer) =
            (lab.add_bare_host(&format!("to-{host}")), lab.add_bare_host(host));
        generator.run(&format!(
            "ip link add eth0 up type veth peer name eth0 address 02:00:00:00:00:01 netns {}",
            balancer.namespace
        ));
        for end in [&generator, &balancer] {
            // With GRO a veth polls, without which it loses what XDP sends to it.
            end.run("ethtool -K eth0 tx off tso off gso off gro on");
        }
        balancer.run("ip link set eth0 up");
        balancer.run(&format!("ip address add {BALANCER}/24 dev eth0"));
        balancer.run("ip route add 203.0.113.0/24 via 192.0.2.10");
        for number in [10, SERVER] {
            balancer.run(&format!(
                "ip neighbour add 192.0.2.{number} lladdr 02:00:00:00:00:{number:02x} dev eth0"
            ));
        }
        start(&balancer);
        let (interface, frames, sink) = generator.inside(|| {
            let interface = if_nametoindex("eth0").expect("it has no eth0");
            (
                interface,
                Replay::new(&Program::bare(XDP_TX), &open_flows()),
                Program::sink(BALANCER, BACKEND).attach(interface),
            )
        });
        Self { name, generator, interface, frames, _sink: sink }
    }

    /// Counts only what came back with both addresses translated.
    fn measure(&self) -> f64 {
        let arrived = || -> f64 {
            let statistics = self.generator.run("ethtool --statistics eth0");
            statistics
                .lines()
                .filter_map(|line| line.split_once("_xdp_drops: ")?.1.parse::<f64>().ok())
                .sum()
        };
        let before = arrived();
        let time = self.generator.inside(|| {
            let mut core = CpuSet::new();
            sched_getcpu()
                .and_then(|own| core.set(own))
                .and_then(|()| sched_setaffinity(Pid::from_raw(0), &core))
                .expect("cannot keep to one core");
            let start = Instant::now();
            self.frames.transmit(self.interface, PACKETS);
            start.elapsed()
        });
        let count = arrived() - before;
        assert!(count > 0.0, "{self} translated nothing");
        count / time.as_secs_f64()
    }
}

/// Shakes hands through the balancer as both ends, and returns each client's ACK.
fn open_flows() -> Vec<Vec<u8>> {
    let ipv4 = i32::from(etherparse::EtherType::IPV4.0.to_be());
    let listener =
        Socket::new(Domain::PACKET, Type::RAW, Some(ipv4.into())).expect("no packet socket");
    listener.set_read_timeout(Some(PATIENCE)).expect("cannot set a timeout");
    let sender = Socket::new(Domain::PACKET, Type::RAW, None).expect("no packet socket");
    let mut links = getifaddrs()
        .expect("cannot list the interfaces")
        .filter(|found| found.interface_name == "eth0");
    let link =
        links.find_map(|found| found.address?.as_link_addr().copied()).expect("it has no eth0");
    bind(sender.as_raw_fd(), &link).expect("cannot bind to eth0");
    let forward = |segment: &Segment| {
        sender.send(&segment.bytes()).expect("cannot send a frame");
        let mut frame = [0; 256];
        let length = (&listener).read(&mut frame).expect("the balancer forwards nothing");
        Segment::read(&frame[..length]).expect("the balancer sent no TCP segment")
    };
    let open = |number| {
        Segment::syn(client(Family::V4, number), SocketAddr::from((BALANCER, HTTP)), 1)
            .connect(forward)[0]
            .bytes()
    };
    (0..FLOWS).map(open).collect()
}
