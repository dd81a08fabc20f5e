//! `profile: worker`: what it costs its node and the apiservers, and how soon a fleet resets.

use std::{
    net::SocketAddr,
    thread::sleep,
    time::{Duration, Instant},
};

use testbed::{Agent, Cluster, Family, Host, Lab, Subnet, TIMEOUT, Wire, wait_up_to};

use super::{
    estimate::Bound::AtMost,
    figures::{Findings, median, number},
    size::{memory, processor_shares},
};

const PORT: u16 = 7445;
/// The workers that run, and those that the result is scaled to.
const WORKERS: u8 = 200;
const FLEET: f64 = 5000.0;
/// Two of a worker's intervals between requests for readiness.
const WINDOW: Duration = Duration::from_mins(1);
/// The workers that lose a backend together. More would wait for this machine's processors.
const LOSERS: u8 = 20;
const LOSSES: usize = 3;

/// Adds the worker with this index, and starts its agent.
fn add_worker(lab: &Lab, index: u8, backends: &[SocketAddr], options: &str) -> (Host, Agent) {
    let number = 30 + index;
    let host = lab.add_host(&format!("w{number}"), Subnet::Near, number);
    // All namespaces share one limit on their neighbours, which leaves out permanent ones.
    host.sysctl("ipv6/conf/all/disable_ipv6", "1");
    for backend in 11..=13 {
        host.run(&format!(
            "ip neighbour add {} lladdr 02:00:00:00:00:{backend:02x} dev eth0",
            lab.address(backend)
        ));
    }
    let config = lab.config(lab.loopback(PORT), backends, &format!("guard: true, {options}"));
    let agent = lab.start_on(&host, &format!("profile: worker\n{config}"));
    (host, agent)
}

/// With real apiservers, which each worker probes and learns from its watch.
pub(super) fn cost(findings: &mut Findings) {
    let lab = Lab::new(Wire::TcOffloaded, Family::V4);
    let cluster = Cluster::start_apart(&lab, "");
    let kubeconfig =
        std::fs::read_to_string(lab.sandbox.path("pki/kubeconfig")).expect("no kubeconfig");
    lab.sandbox.write(
        "pki/worker",
        &kubeconfig.replace("192.0.2.1:6443", &lab.loopback(PORT).to_string()),
    );
    let add = |index| {
        add_worker(&lab, index, &cluster.addresses(), "endpoint-slices: {kubeconfig: pki/worker}")
    };
    let apiservers: Vec<_> = cluster.apiservers.iter().map(|(_, process)| process.id()).collect();
    // An apiserver that has just started is busier.
    sleep(WINDOW / 2);

    let first = add(0);
    first.1.await_all_up();
    let mut alone = processor_shares(&[&apiservers[..], &[first.1.process.id()]].concat(), WINDOW);
    let (share, [resident, maps]) = (alone.pop().expect("it was asked for"), memory(&first.1));
    findings.notes.push(format!(
        "A worker's agent has {} MiB, and its maps {} MiB.",
        number(resident),
        number(maps)
    ));
    findings.target("A worker's memory, MiB", AtMost(20.0), resident + maps);
    findings.target("A worker's processor time, % of a core", AtMost(0.1), share);

    let workers: Vec<_> = (1..=WORKERS).map(add).collect();
    wait_up_to(6 * TIMEOUT, "every worker watches through its own frontend", || {
        workers.iter().all(|(_, agent)| agent.counter("connections") == 1)
    });
    let loaded = processor_shares(&apiservers, WINDOW);
    for (_, agent) in &workers {
        let is_well =
            agent.backends().iter().all(|backend| backend["reason"] == "/readyz answers 200");
        assert!(is_well && !agent.warns_of("cannot look up"), "{}", agent.status());
    }
    let added = loaded.iter().zip(&alone).map(|(loaded, alone)| loaded - alone).fold(0.0, f64::max);
    findings.notes.push(format!(
        "An apiserver takes {}% of a core by itself, and {WORKERS} workers add at most {}%.",
        number(median(alone)),
        number(added)
    ));
    let cores = added / 100.0 * FLEET / f64::from(WORKERS);
    findings.target("An apiserver's cost for 5,000 workers, cores", AtMost(1.0), cores);
}

/// From a backend's silence to the reset of each worker's idle connection.
pub(super) fn resets(findings: &mut Findings) {
    let lab = Lab::new(Wire::TcOffloaded, Family::V4);
    let backends = lab.add_backends::<3>();
    let addresses = backends.each_ref().map(|backend| backend.address);
    let workers: Vec<_> =
        (0..LOSERS).map(|index| add_worker(&lab, index, &addresses, "")).collect();
    let mut times = Vec::new();
    for lost in &backends[..LOSSES] {
        let open = |(host, agent): &(Host, Agent)| {
            agent.await_all_up();
            host.connect_to(lab.loopback(PORT), &lost.host.name)
        };
        let mut watches: Vec<_> = workers.iter().map(open).collect();
        // The keep-alives of workers that have just started, or asked, are in step.
        sleep(Duration::from_secs(10));
        let silenced = Instant::now();
        lab.silence(&lost.host);
        while !watches.is_empty() {
            assert!(silenced.elapsed() < 2 * TIMEOUT, "{} watches were not reset", watches.len());
            sleep(Duration::from_millis(10));
            let reset = watches.extract_if(.., |watch| watch.is_reset());
            times.extend(reset.map(|_| silenced.elapsed().as_secs_f64()));
        }
        lab.end_silence(&lost.host);
    }
    times.sort_by(f64::total_cmp);
    let within =
        |start: &f64| times.iter().filter(|time| (*start..start + 0.1).contains(time)).count();
    let (densest, count) = (times.iter().map(within).max().unwrap_or_default(), times.len());
    findings.notes.push(format!(
        "Of {count} watches on {LOSERS} workers, the first was reset after {} s and half after {} s. No tenth of a second had more than {densest}.",
        number(times[0]),
        number(median(times.iter().copied()))
    ));
    findings.target(
        "From a silent backend to the last worker's reset, s",
        AtMost(3.0),
        times[count - 1],
    );
}
