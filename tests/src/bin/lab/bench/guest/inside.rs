//! What runs in the guest: each balancer on a NIC of its own, and the meter's far end.

use std::{
    fs,
    io::{Read as _, Write as _},
    net::SocketAddr,
    process::Command,
};

use serde_json::Value;
use testbed::{Agent, Family, Host, Lab, Output, Subnet, Wire};

use super::{
    BALANCERS, METER, METER_PORT, mac,
    meter::{INSTRUCTIONS, KERNEL, TC_PACKETS, XDP_PACKETS},
};
use crate::{
    bench::{
        balancer::services,
        names::{HAPROXY, IPVS, NFTABLES, TC, XDP},
        path::{HTTP, SERVER},
        rivals,
    },
    peers::Peer,
};

/// Serves until the benchmark hangs up.
pub(crate) fn run() {
    let lab = Lab::new(Wire::TcOffloaded, Family::V4);
    let agents: Vec<_> =
        BALANCERS.into_iter().filter_map(|(name, number)| start(&lab, name, number)).collect();
    let listener = add_host(&lab, METER).listen(SocketAddr::new(lab.address(METER), METER_PORT));
    let (mut stream, _) = listener.accept().expect("cannot accept the benchmark's connection");
    let packets = |path| agents.iter().map(|agent| agent.counter(path)).sum::<u64>().to_string();
    let mut question = [0];
    while stream.read_exact(&mut question).is_ok() {
        let answer = match question[0] {
            KERNEL => read("/proc/sys/kernel/osrelease").trim().to_owned(),
            INSTRUCTIONS => busy_nanoseconds(&read("/proc/timer_list")).to_string(),
            XDP_PACKETS => packets("packets/xdp"),
            TC_PACKETS => packets("packets/tc"),
            other => panic!("the benchmark asks for {other}, which is no reading"),
        };
        stream.write_all(format!("{answer}\n").as_bytes()).expect("cannot answer the benchmark");
    }
}

/// Returns the agent, if the balancer is apilb.
fn start(lab: &Lab, name: &str, number: u8) -> Option<Agent> {
    let (host, own, server) = (add_host(lab, number), lab.address(number), lab.address(SERVER));
    let apilb = |hook| {
        lab.start_on(&host, &format!("datapath: {hook}\n{}", services(own, server, &[HTTP], "")))
    };
    match name {
        XDP => return Some(apilb("xdp")),
        TC => return Some(apilb("tc")),
        NFTABLES => rivals::nftables(&host, server),
        IPVS => rivals::ipvs(&host, (own, HTTP).into(), (server, HTTP).into()),
        HAPROXY => {
            Peer::haproxy_on(lab, host, number, &rivals::haproxy(&[(HTTP, server)]));
            return None;
        }
        _ => unreachable!("the guest has no balancer named {name}"),
    }
    // A NIC would have verified the checksums, which this one leaves to conntrack.
    host.sysctl("netfilter/nf_conntrack_checksum", "0");
    None
}

/// Adds the host with this number, and gives it its NIC.
fn add_host(lab: &Lab, number: u8) -> Host {
    let ip = |arguments: &[&str]| Output::of(Command::new("ip").args(arguments)).expect_success();
    let links: Vec<Value> =
        serde_json::from_str(&ip(&["-json", "link"])).expect("ip wrote no JSON");
    let link = links.iter().find(|link| link["address"] == mac(number));
    let name = link.and_then(|link| link["ifname"].as_str());
    let name = name.expect("a NIC is missing; this runs only in the guest of `cargo xtask bench`");
    let host = lab.add_bare_host(&format!("nic{number}"));
    ip(&["link", "set", name, "netns", &host.namespace, "name", "eth0", "up"]);
    host.run(&format!("ip address add {} dev eth0", Subnet::Near.prefix(Family::V4, number)));
    host
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
}

/// The time since the boot for which the only core has not idled. QEMU advances the guest's clock
/// by a nanosecond for each instruction. `/proc/stat` would round to ten million of them.
fn busy_nanoseconds(timer_list: &str) -> u64 {
    let field = |label: &str| -> u64 {
        let line = timer_list.lines().find(|line| line.trim_start().starts_with(label));
        let value = line.and_then(|line| line.split_whitespace().nth_back(1)?.parse().ok());
        value.unwrap_or_else(|| panic!("/proc/timer_list has no {label}"))
    };
    field("now at") - field(".idle_sleeptime") - field(".iowait_sleeptime")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_time_is_what_the_idle_times_leave() {
        let list = "Timer List Version: v0.9\nnow at 9000 nsecs\n\ncpu: 0\n  \
                    .idle_sleeptime : 5000 nsecs\n  .iowait_sleeptime: 300 nsecs\n";
        assert_eq!(busy_nanoseconds(list), 3700);
    }
}
