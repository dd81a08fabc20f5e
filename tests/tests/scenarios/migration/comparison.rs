//! Runs a proxy with a sample and then apilb with its import, and compares what the two do.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Write as _},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::net::UnixStream,
    time::Duration,
};

use nix::sys::signal::Signal;
use testbed::{
    Agent, Backend, Family, Host, Lab, Medium, Stream, Subnet, TIMEOUT, stretched, wait_until,
};

use super::{is_haproxy, start_proxy};

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios/migration/samples");
/// Enough to reach each of three backends by least connections, even while earlier ones still count.
const CONNECTIONS: usize = 12;
/// How long a client that the proxy did not serve waits for apilb, whose `allow` gives no answer.
const SILENCE: Duration = Duration::from_millis(200);

/// A config, and what there is to know about it. Its backends are `b1` to `b3`, at 192.0.2.11 to 13.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub file: &'static str,
    pub ports: &'static [u16],
    pub backend_ports: &'static [u16],
    /// The hosts whose servers die for the second comparison.
    pub dead: &'static [&'static str],
    /// The hosts whose `/readyz` then fails.
    pub unready: &'static [&'static str],
    /// A port that hashes its clients. The two hashes differ, so only the number of backends counts.
    pub sticky_port: Option<u16>,
    /// Whether the balancer has a backend too.
    pub has_own_backend: bool,
    /// The error that `import` must give first, and the text that the operator then replaces.
    pub refusal: Option<(&'static str, [&'static str; 2])>,
    /// What `import` must print exactly once.
    pub says: &'static [&'static str],
    /// What it prints to name the IPv6 clients that only the proxy serves, if there are any.
    pub loses_ipv6: Option<&'static str>,
}

#[derive(Debug, PartialEq)]
struct Observation {
    /// The backends that each client reaches at each address. Those who reach none are missing.
    served: BTreeMap<(String, SocketAddr), BTreeSet<String>>,
    /// `None` for nginx, which has no checks.
    up: Option<BTreeSet<String>>,
}

struct Comparison<'a> {
    lab: &'a Lab,
    sample: Sample,
    /// Each client, and an address that it tries.
    clients: Vec<(Host, IpAddr)>,
    /// Each with its host's name.
    backends: Vec<(String, Backend)>,
}

pub(super) fn compare(sample: Sample) {
    let lab = crate::default_lab();
    let (vip, remote) = (lab.add_vip(), lab.add_bare_host("remote"));
    let tunnel = lab.add_cable(1, &remote, Medium::Tunnel);
    let (own, own_v6) = (lab.address(1), Subnet::Near.address(Family::V6, 1));
    let clients = [
        (&lab.client, &[own, vip, own_v6][..]),
        (&lab.balancer, &[vip, Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]),
        (&remote, &[tunnel.near]),
    ];
    let clients = clients.iter().flat_map(|(host, to)| to.iter().map(|&to| ((*host).clone(), to)));
    let mut this = Comparison {
        lab: &lab,
        sample,
        clients: clients.collect(),
        backends: backends(&lab, sample),
    };

    let file = format!("{SAMPLES}/{}", sample.file);
    let config = import(&lab, sample, &file);
    let sound = this.observe_proxy(&file);
    this.set_faults(true);
    let faulty = this.observe_proxy(&file);
    this.set_faults(false);
    assert_ne!(sound, faulty, "the faults made no difference");

    let config = lab.sandbox.write("apilb.yaml", &config);
    let agent = Agent::start_with_hosts_file(&lab.balancer, &["--config", &config]);
    this.await_same(&agent, sound);
    this.set_faults(true);
    this.await_same(&agent, faulty);
}

fn backends(lab: &Lab, sample: Sample) -> Vec<(String, Backend)> {
    let others = (1..=3).map(|n| (lab.add_host(&format!("b{n}"), Subnet::Near, 10 + n), 10 + n));
    let own = sample.has_own_backend.then(|| (lab.balancer.clone(), 1));
    let mut backends = Vec::new();
    for (host, number) in others.chain(own) {
        for &port in sample.backend_ports {
            // A backend greets with this name, which so shows the port that a client reached.
            let mut named = host.clone();
            named.name = format!("{}-{port}", host.name);
            let backend = lab.serve(&named, SocketAddr::new(lab.address(number), port));
            backends.push((host.name.clone(), backend));
        }
    }
    backends
}

fn import(lab: &Lab, sample: Sample, file: &str) -> String {
    let mut output = lab.balancer.apilb(&["import", file]);
    if let Some((error, [old, new])) = sample.refusal {
        output.expect_error(error);
        let edited = fs::read_to_string(file).unwrap().replace(old, new);
        output = lab.balancer.apilb(&["import", &lab.sandbox.write("edited", &edited)]);
    }
    assert!(!format!("{output:?}").contains("hunter2"), "{output:?}");
    let config = output.expect_success();
    for text in sample.says.iter().chain(&sample.loses_ipv6) {
        assert_eq!(config.matches(text).count(), 1, "{text:?} in\n{config}");
    }
    config
}

impl Comparison<'_> {
    fn set_faults(&mut self, are_on: bool) {
        for (host, backend) in &mut self.backends {
            if self.sample.unready.contains(&&**host) {
                backend.answer_probes_with(if are_on { 503 } else { 200 });
            }
            match self.sample.dead.contains(&&**host) {
                true if are_on => backend.kill(),
                true => backend.restart(),
                false => {}
            }
        }
    }

    /// A new proxy goes by its first checks, where a running one would take several slow ones.
    fn observe_proxy(&self, file: &str) -> Observation {
        let mut proxy = start_proxy(self.lab, file, self.sample.ports[0]);
        let up = || if is_haproxy(file) { self.up_for_haproxy().map(Some) } else { Some(None) };
        let mut observation = None;
        wait_until("the proxy's checks have settled", || {
            let Some(before) = up() else { return false };
            let served = self.served(|_| TIMEOUT);
            observation = Some(Observation { served, up: before.clone() });
            up() == Some(before)
        });
        proxy.stop(Signal::SIGTERM);
        let observation = observation.unwrap();
        assert!(!observation.served.is_empty(), "the proxy served nobody");
        observation
    }

    /// `None` while a check is yet to come, or has timed out on a busy machine.
    fn up_for_haproxy(&self) -> Option<BTreeSet<String>> {
        let mut socket = UnixStream::connect(self.lab.sandbox.path("stats")).ok()?;
        socket.set_read_timeout(Some(stretched(TIMEOUT))).unwrap();
        socket.write_all(b"show stat -1 4 -1\n").ok()?;
        let table = io::read_to_string(socket).ok()?;
        let mut rows = table.trim().lines().map(|line| line.split(',').collect::<Vec<_>>());
        let (heading, mut up) = (rows.next()?, BTreeSet::new());
        for row in rows {
            let field = |name| row[heading.iter().position(|it| *it == name).unwrap()];
            match (field("status"), field("check_status").trim_start_matches("* ")) {
                ("no check", _) | ("DOWN", "L4CON" | "L7STS") => {}
                ("UP" | "DRAIN", "L4OK" | "L6OK" | "L7OK") => {
                    up.insert(self.host_at(field("addr")));
                }
                unsettled => {
                    eprintln!("{} is {unsettled:?}", field("addr"));
                    return None;
                }
            }
        }
        Some(up)
    }

    /// The faults are those of whole hosts, and `HAProxy` shows no port for a server that has none.
    fn host_at(&self, address: &str) -> String {
        match address.rsplit_once(':').unwrap().0 {
            "127.0.0.1" => self.lab.address(1).to_string(),
            host => host.to_owned(),
        }
    }

    fn served(
        &self,
        timeout: impl Fn(&(String, SocketAddr)) -> Duration + Sync,
    ) -> BTreeMap<(String, SocketAddr), BTreeSet<String>> {
        let mut served = BTreeMap::new();
        for (client, address) in &self.clients {
            for &port in self.sample.ports {
                let key = (client.name.clone(), SocketAddr::new(*address, port));
                let open = |_| Stream::open(None, key.1, timeout(&key));
                let streams: io::Result<Vec<_>> =
                    client.inside(|| (0..CONNECTIONS).map(open).collect());
                let Ok(streams) = streams else { continue };
                let mut names: BTreeSet<_> = streams.iter().map(|it| it.backend.clone()).collect();
                if self.sample.sticky_port == Some(port) {
                    names = [format!("{} of them", names.len())].into();
                }
                // Least connections would count those that are still closing.
                streams.into_iter().for_each(Stream::abort);
                served.insert(key, names);
            }
        }
        served
    }

    #[track_caller]
    fn await_same(&self, agent: &Agent, mut expected: Observation) {
        if self.sample.loses_ipv6.is_some() {
            let before = expected.served.len();
            expected.served.retain(|(_, address), _| address.is_ipv4());
            assert!(expected.served.len() < before, "the proxy served no IPv6 client either");
        }
        eprintln!("the proxy: {expected:?}");
        let timeout = |key: &_| if expected.served.contains_key(key) { TIMEOUT } else { SILENCE };
        wait_until("apilb does what the proxy did", || {
            let up = agent.backends().into_iter().filter(|backend| backend["state"] == "up");
            let up = up.map(|backend| self.host_at(backend["address"].as_str().unwrap()));
            let up = expected.up.as_ref().map(|_| up.collect());
            let observed = Observation { served: self.served(timeout), up };
            eprintln!("apilb: {observed:?}");
            observed == expected
        });
    }
}
