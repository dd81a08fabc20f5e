//! On random networks that keep changing, apilb serves each client that a proxy on its host would.
//!
//! ```text
//!              +-- Near ----- r251 --+
//!  b1 -- balancer -- link1 -- r251   +-- Far -- c1, c2, b2
//!              +---- link2 -- r252   |
//!              +-- Near ----- r252 --+
//! ```
//!
//! The proxy is what a proxy is to the network: a connection from the client to a socket on the
//! frontend's address, and one from the host to the backend.

use std::{
    env,
    net::{IpAddr, SocketAddr, TcpListener},
    time::Duration,
};

use fastrand::Rng;
use testbed::{Cable, Carrier, Exchange, Family, Host, Lab, Medium, Subnet, TIMEOUT, stretched};

on_two_wires!(whoever_a_proxy_serves_is_served);

const ROUTERS: [u8; 2] = [251, 252];
/// The two clients, and the far backend.
const FAR_HOSTS: [u8; 3] = [21, 22, 23];
const ROUNDS: usize = 6;
/// A proxy that takes longer counts as not serving, which only leaves a case out.
const PROXY_TIMEOUT: Duration = Duration::from_millis(300);

/// A link from the balancer to one of the routers.
struct Way {
    router: usize,
    /// The interface, which has this name at both ends.
    interface: String,
    /// The balancer's address on it, and the router's.
    ends: [IpAddr; 2],
}

struct Network<'a> {
    lab: &'a Lab,
    random: Rng,
    routers: [Host; 2],
    far: [Host; 3],
    cables: [Cable; 2],
    ways: Vec<Way>,
    vip: IpAddr,
    /// The way whose router passes nothing on to the clients.
    dead_end: usize,
}

impl<'a> Network<'a> {
    fn new(lab: &'a Lab, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let routers = ROUTERS.map(|number| lab.add_numbered_router(number));
        let far = FAR_HOSTS.map(|number| lab.add_host(&format!("f{number}"), Subnet::Far, number));
        let cables = [1, 2].map(|number| {
            let medium = if random.bool() { Medium::Tunnel } else { Medium::Ethernet };
            eprintln!("link{number} is {medium:?}");
            lab.add_cable(number, &routers[usize::from(number - 1)], medium)
        });
        let ways = (0..2).flat_map(|router| {
            let Cable { name, near, far, .. } = &cables[router];
            let shared = [lab.address(1), lab.address(ROUTERS[router])];
            [("eth0", shared), (name, [*near, *far])].map(|(interface, ends)| Way {
                router,
                interface: interface.to_owned(),
                ends,
            })
        });
        let (ways, vip, dead_end) = (ways.collect(), lab.add_vip(), random.usize(..4));
        let mut this = Self { lab, random, routers, far, cables, ways, vip, dead_end };

        let [ip, match_ip] = if lab.family == Family::V4 { ["-4", "ip"] } else { ["-6", "ip6"] };
        let Way { router, interface, .. } = &this.ways[dead_end];
        let [c1, c2, _] = FAR_HOSTS.map(|number| Subnet::Far.address(lab.family, number));
        this.routers[*router].add_rules(&format!(
            "table inet t {{ chain c {{ type filter hook forward priority 0; \
             iifname {interface} {match_ip} daddr {{ {c1}, {c2} }} drop; }}; }}"
        ));
        if this.random.bool() {
            run(&lab.balancer, &format!("ip {ip} rule add from {vip} table 7"));
        }
        this.change(1);
        this
    }

    /// Chooses each route and MTU anew, with a chance of one in `odds`.
    fn change(&mut self, odds: u32) {
        let (lab, family) = (self.lab, self.lab.family);
        let own = [self.vip, lab.address(1), self.cables[0].near, self.cables[1].near];
        for (host, number) in self.far.clone().iter().zip(FAR_HOSTS) {
            for table in ["main", "7"] {
                if self.random.u32(..odds) == 0 {
                    let (address, hops) = (Subnet::Far.address(family, number), self.next_hops());
                    run(&lab.balancer, &format!("ip route replace {address} table {table} {hops}"));
                }
            }
            for subnet in [Subnet::Near, Subnet::Routed] {
                if self.random.u32(..odds) == 0 {
                    let gateway = Subnet::Far.address(family, ROUTERS[self.random.usize(..2)]);
                    let prefix = subnet.prefix(family, 0);
                    run(host, &format!("ip route replace {prefix} via {gateway}"));
                }
            }
        }
        for (index, router) in self.routers.iter().enumerate() {
            for address in own.into_iter().filter(|&address| address != self.cables[index].near) {
                if self.random.u32(..odds) == 0 {
                    let Way { interface, ends, .. } =
                        &self.ways[2 * index + self.random.usize(..2)];
                    let hop = format!("via {} dev {interface} onlink", ends[0]);
                    let hop = if ends[0] == address { format!("dev {interface}") } else { hop };
                    run(router, &format!("ip route replace {address} {hop}"));
                }
            }
            if self.random.u32(..odds) == 0 {
                let mtu = self.random.u16(1280..=1500);
                eprintln!("{} has the MTU {mtu}", self.cables[index].name);
                self.cables[index].set_mtu(mtu);
            }
        }
    }

    /// One way, or two. A dead end is never one of two, where luck would decide who is served.
    fn next_hops(&mut self) -> String {
        let mut chosen = self.random.choose_multiple(0..self.ways.len(), 2);
        self.random.shuffle(&mut chosen);
        if chosen.contains(&self.dead_end) || self.random.bool() {
            chosen.pop();
        }
        let hop = |&way: &usize| {
            format!("nexthop via {} dev {} ", self.ways[way].ends[1], self.ways[way].interface)
        };
        chosen.iter().map(hop).collect()
    }
}

/// Also prints the command, so that a failure shows how the network came about.
fn run(host: &Host, command: &str) {
    eprintln!("{}: {command}", host.name);
    host.run(command);
}

/// A backend, and the port of its frontends.
struct Service {
    port: u16,
    host: Host,
    listener: TcpListener,
}

/// One client's connections, through the proxy and through apilb.
struct Pair {
    what: String,
    proxied: [Exchange; 2],
    balanced: Exchange,
}

fn through_a_proxy(
    lab: &Lab,
    client: &Host,
    address: IpAddr,
    service: &Service,
) -> Option<[Exchange; 2]> {
    let leg = |from: &Host, to: &Host, address| {
        let listener = to.listen(SocketAddr::new(address, 0));
        Exchange::open(from, listener.local_addr().unwrap(), &listener, PROXY_TIMEOUT).ok()
    };
    let backend = service.listener.local_addr().unwrap().ip();
    Some([leg(client, &lab.balancer, address)?, leg(&lab.balancer, &service.host, backend)?])
}

/// `APILB_SEED` plays another network than the wire's and family's own.
fn whoever_a_proxy_serves_is_served(lab: &Lab) {
    lab.expect_carrier(Carrier::Anyhow("the seed decides which links have XDP"));
    let own_seed = 2 * lab.wire as u64 + lab.family as u64;
    let seed = env::var("APILB_SEED").map_or(own_seed, |seed| seed.parse().unwrap());
    eprintln!("APILB_SEED={seed}");
    let mut network = Network::new(lab, seed);
    let services = [
        (1001, lab.add_host("b1", Subnet::Near, 11), lab.address(11)),
        (1002, network.far[2].clone(), Subnet::Far.address(lab.family, FAR_HOSTS[2])),
        (1003, lab.balancer.clone(), lab.address(1)),
    ]
    .map(|(port, host, address)| Service {
        port,
        listener: host.listen(SocketAddr::new(address, 6443)),
        host,
    });
    let described = services.each_ref().map(|Service { port, listener, .. }| {
        let backend = listener.local_addr().unwrap();
        format!("{{name: s{port}, frontends: [':{port}'], backends: ['{backend}'], health: {{kind: none}}}}")
    });
    let _agent = lab.start(&format!("interfaces: ['*']\n{}", lab.config_of(&described.join(", "))));

    let (mut held, mut compared) = (Vec::<Pair>::new(), 0);
    for round in 0..ROUNDS {
        eprintln!("round {round}");
        held.retain(|Pair { what, proxied, balanced }| {
            let goes_on = proxied.iter().all(|leg| leg.converse(PROXY_TIMEOUT).is_ok());
            if goes_on && let Err(error) = balanced.converse(stretched(TIMEOUT)) {
                panic!("in round {round}, only the proxy goes on serving {what}: {error}");
            }
            compared += usize::from(goes_on);
            goes_on
        });
        for client in &network.far[..2] {
            let service = &services[network.random.usize(..services.len())];
            let addresses = [network.vip, lab.address(1), network.cables[0].near];
            let address = addresses[network.random.usize(..addresses.len())];
            if let Some(proxied) = through_a_proxy(lab, client, address, service) {
                let frontend = SocketAddr::new(address, service.port);
                let what = format!("{} at {frontend}", client.name);
                held.push(Pair {
                    what,
                    proxied,
                    balanced: client.exchange(frontend, &service.listener),
                });
                compared += 1;
            }
        }
        network.change(3);
    }
    assert!(compared > 0, "the proxy served nobody");
}
