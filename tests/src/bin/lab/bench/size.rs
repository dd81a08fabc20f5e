//! Memory and processor time: at the defaults, and at the limits beside a tenth of them.

use std::{
    collections::BTreeSet,
    fs,
    os::fd::{AsFd as _, AsRawFd as _},
    thread::sleep,
    time::{Duration, Instant},
};

use aya::{maps::MapData, programs::loaded_programs};
use nix::{
    time::{ClockId, clock_getcpuclockid},
    unistd::Pid,
};
use testbed::{Agent, Family, Lab, Wire};

use super::{
    estimate::Bound::AtMost,
    figures::{Findings, number},
    rig::{self, Rig},
};

const MIB: f64 = 1_048_576.0;
const IDLE: Duration = Duration::from_secs(10);
/// What still counts as linear, for ten times the work, since a larger table misses the caches more.
const LINEAR: f64 = 15.0;

fn field(path: &str, label: &str) -> f64 {
    let text =
        fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"));
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok());
    value.unwrap_or_else(|| panic!("{path} has no {label}"))
}

/// In mebibytes: the agent's resident memory, and what the kernel charges for its maps.
pub(super) fn memory(agent: &Agent) -> [f64; 2] {
    let status = agent.status();
    let ours = status["programs"].as_object().expect("the status names no programs");
    let programs =
        loaded_programs().flatten().filter(|info| ours.values().any(|id| *id == info.id()));
    let maps: BTreeSet<_> =
        programs.flat_map(|info| info.map_ids().ok().flatten().unwrap_or_default()).collect();
    let size = |id| {
        let map = MapData::from_id(id).expect("cannot open a map");
        field(&format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd()), "memlock:")
    };
    [resident(agent) / 1024.0, maps.into_iter().map(size).sum::<f64>() / MIB]
}

/// In kibibytes, without the agent's mappings of the maps. A ring's pages would otherwise count three times.
fn resident(agent: &Agent) -> f64 {
    let path = format!("/proc/{}/smaps", agent.process.id());
    let (mappings, mut is_map) = (fs::read_to_string(path).expect("the agent is gone"), false);
    let size = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["Rss:", size, _] if !is_map => size.parse::<f64>().ok(),
        [first, .., last] if !first.ends_with(':') => {
            is_map = last == "anon_inode:bpf-map";
            None
        }
        _ => None,
    };
    mappings.lines().filter_map(size).sum()
}

/// In percent of a core, while no packet comes.
fn processor_share(agent: &Agent) -> f64 {
    processor_shares(&[agent.process.id()], IDLE)[0]
}

/// What each process takes in the next `window`, in percent of a core. Threads that end count too.
pub(super) fn processor_shares(processes: &[u32], window: Duration) -> Vec<f64> {
    let spent = |&id: &u32| {
        let clock = clock_getcpuclockid(Pid::from_raw(id.cast_signed())).and_then(ClockId::now);
        Duration::from(clock.expect("the process is gone")).as_secs_f64()
    };
    let before: Vec<_> = processes.iter().map(spent).collect();
    sleep(window);
    let share = |(after, before): (f64, f64)| (after - before) * 100.0 / window.as_secs_f64();
    processes.iter().map(spent).zip(before).map(share).collect()
}

/// Opens connections to a port of the balancer, and returns the program's time for that.
fn fill(lab: &Lab, agent: &Agent, port: u16, count: u32) -> f64 {
    let spent = lab.balancer.inside(|| {
        let rig = Rig::new(agent);
        for _ in 0..count {
            rig.connect(Family::V4, port);
        }
        rig.spent()
    });
    agent.await_connections(count.into());
    spent.as_secs_f64()
}

pub(super) fn footprint(findings: &mut Findings) {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let agent = lab.balance(&lab.add_backends::<3>(), "");
    fill(&lab, &agent, 6443, 50_000);
    let (share, [resident, maps]) = (processor_share(&agent), memory(&agent));
    findings.notes.push(format!(
        "With 50,000 connections the agent has {} MiB, and its maps {} MiB.",
        number(resident),
        number(maps)
    ));
    findings.target("Memory with 50,000 connections, MiB", AtMost(50.0), resident + maps);
    findings.target("Processor time with those and three probes, % of a core", AtMost(1.0), share);
}

pub(super) fn scale(findings: &mut Findings) {
    let [tenth, whole] = [(100_000, 26), (1_000_000, 256)].map(|(connections, count): (u32, u16)| {
        eprintln!("  {connections} connections, {count} services");
        let lab = Lab::new(Wire::Xdp, Family::V4);
        rig::invent_backends(&lab);
        let agent = lab.start(&format!("max-connections: {connections}\n{}", lab.config_of("")));
        let service = |port| rig::service(Family::V4, port, 7000..7000 + if port == 1 { count } else { 32 });
        let services = format!("services: [{}]", (1..=count).map(service).collect::<Vec<_>>().join(", "));
        let apply = |_| {
            agent.apply("bench", "services: []").expect_success();
            let start = Instant::now();
            agent.apply("bench", &services).expect_success();
            start.elapsed().as_secs_f64()
        };
        let applying = super::figures::median((0..5).map(apply));
        let opening = fill(&lab, &agent, 1, connections);
        let is_refused = lab.balancer.inside(|| {
            let rig = Rig::new(&agent);
            rig.forward(&rig.syn(Family::V4, 2)).is_reset
        });
        assert!(is_refused && agent.counter("refused/table_full") == 1, "a connection past the limit was not refused");
        let (memory, share) = (memory(&agent).iter().sum(), processor_share(&agent));
        findings.notes.push(format!(
            "{} connections and {count} services, one with {count} backends and the others with 32: `apply` takes {} ms, opening {} s of the program's time, and holding {} MiB and {}% of a core.",
            number(connections.into()), number(applying * 1e3), number(opening), number(memory), number(share)
        ));
        [applying, opening, memory]
    });
    for (index, what) in ["`apply`", "opening", "memory"].iter().enumerate() {
        findings.target(
            format!("Ten times the scale: {what}"),
            AtMost(LINEAR),
            whole[index] / tenth[index],
        );
    }
}
