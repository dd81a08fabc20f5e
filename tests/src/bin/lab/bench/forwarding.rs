//! Small packets that one core forwards. trafgen and a sink share one end of a veth, and the
//! balancer has the other. All three run on one core, and trafgen's own time is measured apart.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    os::fd::{AsRawFd as _, OwnedFd},
    time::Instant,
};

use nix::{ifaddrs::getifaddrs, net::if_::if_nametoindex, sys::socket::bind};
use socket2::{Domain, Socket, Type};
use testbed::{Family, Host, Lab, Program, Wire, XDP_DROP};

use super::{
    Options,
    capture::Capture,
    estimate::Bound::AtMost,
    figures::{Findings, Series, Table, interleave},
    names::{NFTABLES, TC, XDP},
    path::{HTTP, SERVER},
    rig, rivals,
    segment::{Segment, client},
};

const FLOWS: u32 = 64;
const PACKETS: u32 = 200_000;
const BALANCER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const BACKEND: Ipv4Addr = Ipv4Addr::new(192, 0, 2, SERVER);

struct Cable {
    name: &'static str,
    generator: Host,
    /// trafgen's list of frames.
    frames: String,
    /// The host whose driver counts the packets that arrive.
    counter: Host,
    _sink: OwnedFd,
}

impl fmt::Display for Cable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)
    }
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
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
        Cable::new(&lab, XDP, "xdp", Some(&|host| apilb(host, "xdp"))),
        Cable::new(&lab, TC, "tc", Some(&|host| apilb(host, "tc"))),
        Cable::new(&lab, NFTABLES, "nft", Some(&|host| rivals::nftables(host, BACKEND.into()))),
        Cable::new(&lab, "trafgen alone", "none", None),
    ];
    let [times] = interleave(options.rounds_over(4), &cables, |cable| [cable.measure()]);
    let rate = |time: &Series| Series {
        name: time.name.clone(),
        samples: time.samples.iter().map(|nanoseconds| 1e9 / nanoseconds).collect(),
    };
    let gross: Vec<_> = times.iter().map(rate).collect();
    // As a time, since noise can take the difference below zero, where a rate would lose its order.
    let net: Vec<_> = times[..3].iter().map(|time| time.less(&times[3])).collect();
    findings.target(
        "Time for a small packet, less trafgen's: apilb, XDP, of nftables NAT",
        AtMost(1.0 / 3.0),
        net[0].over(&net[2]),
    );
    for (title, unit, rows) in [
        ("Small packets on one core", "packets/s", gross),
        ("Time for one, less trafgen's", "ns", net),
    ] {
        findings.tables.push(Table::new(title, unit, rows.clone()).against([&rows[2]]));
    }
}

impl Cable {
    /// With no balancer to `start`, the far end drops each frame at XDP.
    fn new(lab: &Lab, name: &'static str, host: &str, start: Option<&dyn Fn(&Host)>) -> Self {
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
        let (frames, counter, program) = if let Some(start) = start {
            start(&balancer);
            (generator.inside(open_flows), generator.clone(), Program::sink(BALANCER, BACKEND))
        } else {
            (vec![syn(0).bytes()], balancer, Program::bare(XDP_DROP))
        };
        let frames: String = frames
            .iter()
            .map(|frame| format!("{frame:?}\n").replace('[', "{").replace(']', "}"))
            .collect();
        let sink =
            counter.inside(|| program.attach(if_nametoindex("eth0").expect("it has no eth0")));
        Self {
            name,
            generator,
            frames: lab.sandbox.write(&format!("{host}.frames"), &frames),
            counter,
            _sink: sink,
        }
    }

    /// Nanoseconds for each packet that came back with both addresses translated.
    fn measure(&self) -> f64 {
        let arrived = || -> f64 {
            let statistics = self.counter.run("ethtool --statistics eth0");
            statistics
                .lines()
                .filter_map(|line| line.split_once("_xdp_drops: ")?.1.parse::<f64>().ok())
                .sum()
        };
        let (before, start) = (arrived(), Instant::now());
        // Without the last two options it would tune this machine.
        self.generator.run(&format!(
            "trafgen --dev eth0 --conf {} --cpus 1 --num {PACKETS} --no-sock-mem --notouch-irq",
            self.frames
        ));
        let (time, count) = (start.elapsed(), arrived() - before);
        assert!(count > 0.0, "{self} translated nothing");
        time.as_secs_f64() * 1e9 / count
    }
}

fn syn(number: u32) -> Segment {
    Segment::syn(client(Family::V4, number), SocketAddr::from((BALANCER, HTTP)), 1)
}

/// Shakes hands through the balancer as both ends, and returns each client's ACK.
fn open_flows() -> Vec<Vec<u8>> {
    let capture = Capture::start();
    let sender = Socket::new(Domain::PACKET, Type::RAW, None).expect("no packet socket");
    let mut links = getifaddrs()
        .expect("cannot list the interfaces")
        .filter(|found| found.interface_name == "eth0");
    let link =
        links.find_map(|found| found.address?.as_link_addr().copied()).expect("it has no eth0");
    bind(sender.as_raw_fd(), &link).expect("cannot bind to eth0");
    let forward = |segment: &Segment| {
        sender.send(&segment.bytes()).expect("cannot send a frame");
        capture.read().expect("the balancer sent no TCP segment")
    };
    (0..FLOWS).map(|number| syn(number).connect(forward)[0].bytes()).collect()
}
