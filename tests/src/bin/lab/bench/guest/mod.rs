//! Instructions for each forwarded packet, in a virtual machine with virtio-net.
//!
//! The guest holds only the balancers. The client and the server stay outside, so all that the guest
//! executes is the price of forwarding: the interrupt, the driver, the stack and the balancer.

pub(crate) mod inside;
mod meter;

use std::{net::SocketAddr, process::Command, thread::sleep, time::Duration};

use testbed::{Family, Lab, Wire};

use self::meter::{Meter, Reading};
use super::{
    Options,
    estimate::Bound::AtMost,
    figures::{Findings, Table, interleave, named, number},
    names::{HAPROXY, IPVS, NFTABLES, TC, XDP},
    path::{Path, SERVER, packet_counts},
    tools::wrk,
    traffic::web_server,
};

/// Each balancer's name, and the number of its host in the guest.
const BALANCERS: [(&str, u8); 5] = [(XDP, 21), (TC, 22), (NFTABLES, 23), (IPVS, 24), (HAPROXY, 25)];
/// The number of the guest's host that answers with readings.
const METER: u8 = 26;
const METER_PORT: u16 = 7000;
/// The emulated core is slow, and wrk's 64 handshakes must weigh little.
const MIN_TURN: Duration = Duration::from_secs(2);

/// The numbers of the guest's hosts. Each has a NIC whose MAC address ends in its number.
fn hosts() -> impl Iterator<Item = u8> {
    BALANCERS.into_iter().map(|(_, number)| number).chain([METER])
}

fn mac(number: u8) -> String {
    format!("02:00:00:00:00:{number:02x}")
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    let Some(boot) = &options.guest else {
        let why = "Instructions were not counted: that needs the guest which `cargo xtask bench` prepares on x86-64.";
        assert!(options.only.is_empty(), "{why}");
        return findings.notes.push(why.to_owned());
    };
    let lab = Lab::new(Wire::Tc, Family::V4);
    web_server(&lab, SERVER);
    let mut qemu = Command::new(boot);
    for number in hosts() {
        let tap = format!("tap{number}");
        lab.switch().run(&format!("ip tuntap add {tap} mode tap"));
        lab.switch().run(&format!("ip link set {tap} up master Near"));
        qemu.args(["-netdev", &format!("tap,id={tap},ifname={tap},script=no,downscript=no")]);
        qemu.args([
            "-device",
            &format!("virtio-net-pci,netdev={tap},mac={},romfile=", mac(number)),
        ]);
    }
    eprintln!("  booting the guest");
    let address = SocketAddr::new(lab.address(METER), METER_PORT);
    let mut meter = Meter::connect(&lab.client, address, lab.switch().spawn(&mut qemu));

    let paths = BALANCERS.map(|(name, number)| Path::new(name, &lab.client, lab.address(number)));
    let turn = options.seconds.max(MIN_TURN);
    // The first turn resolves the neighbours, and pages the code in.
    for path in &paths {
        wrk::requests(path, turn);
    }
    let [rows] = interleave(options.rounds_over(4), &paths, |path| {
        let client_packets = || packet_counts(&lab.client, "eth0").iter().sum::<f64>();
        let (mut packets, mut requests) = (0.0, 0.0);
        let reading = meter.during(|| {
            let before = client_packets();
            requests = wrk::requests(path, turn).amount;
            packets = client_packets() - before;
        });
        assert_carried(path, &reading, requests);
        [reading.instructions / packets]
    });

    findings.notes.push(format!(
        "With no traffic, the guest executes {} instructions a second, which are not subtracted.",
        number(meter.during(|| sleep(turn)).instructions / turn.as_secs_f64())
    ));
    let row = |name| named(&rows, name).expect("there is a row for each balancer");
    let rivals = [NFTABLES, IPVS, HAPROXY].map(row).into_iter();
    let best = rivals.min_by(|one, other| one.median().total_cmp(&other.median()));
    let best = best.expect("there are three");
    findings.target(
        format!("Instructions per packet: {XDP}, of the best of nftables, IPVS and HAProxy"),
        AtMost(1.0 / 3.0),
        row(XDP).over(best),
    );
    let title = format!("A packet on virtio-net, Linux {}", meter.kernel);
    findings.tables.push(Table::new(title, "instructions", rows.clone()).against([best]));
}

/// Voids the measure unless the path's hook, if it has one, forwarded each request and each answer.
fn assert_carried(path: &Path, &Reading { xdp, tc, .. }: &Reading, requests: f64) {
    let is_right = match path.name.as_str() {
        XDP => xdp >= 2.0 * requests && xdp > 100.0 * tc,
        TC => tc >= 2.0 * requests && tc > 100.0 * xdp,
        _ => requests > 10.0 * (xdp + tc),
    };
    assert!(is_right, "for {requests} requests through {path}, XDP forwarded {xdp} and tc {tc}");
}
