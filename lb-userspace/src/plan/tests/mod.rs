mod direct_return;
mod loopback;

use serde_json::json;

use super::*;
use crate::{
    config::{Mode, Name},
    host::{FibEntry, Link, LinkKind, Neighbour, NextHop},
    model::health::State::{Down, Hung, Unknown, Unready, Up},
};

const FRONTEND: &str = "192.0.2.1:6443";
const BACKENDS: [&str; 3] = ["192.0.2.1:6443", "192.0.2.12:6443", "198.51.100.13:6443"];

/// A host with the frontend and two backends on eth0, a third behind veth1, and an idle eth2.
struct Case {
    settings: Settings,
    service: serde_json::Value,
    host: Host,
    health: [State; 3],
    paths: [ClientPath; 3],
    /// That of the first backend.
    recovered: Option<Duration>,
    installed: BTreeSet<BackendKey>,
    attached: Attached,
    peers: BTreeSet<IpAddr>,
    direct: direct::Knowledge,
    conflicts: Conflicts,
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

impl Case {
    fn new() -> Self {
        let mut host = Host { fib: Some([].into()), ..Host::default() };
        for (index, name, net) in [
            (2, "eth0", "192.0.2.1/24"),
            (3, "veth1", "198.51.100.1/24"),
            (4, "eth2", "203.0.113.1/24"),
        ] {
            let addresses = vec![net.parse().unwrap()];
            host.links.insert(
                index,
                Link {
                    name: name.into(),
                    mac: Some([2; 6]),
                    kind: if index == 3 { LinkKind::Veth } else { LinkKind::Other },
                    addresses,
                    ..Link::default()
                },
            );
        }
        host.routes.insert(address(FRONTEND).ip(), Some(Route::Local));
        for (interface, backend) in [(2, BACKENDS[1]), (3, BACKENDS[2])] {
            let next_hop = Neighbour { interface, address: address(backend).ip() };
            let source = host.links[&interface].addresses[0].addr();
            host.routes.insert(next_hop.address, Some(Route::Remote { next_hop, source }));
        }
        let service = json!({"name": "api", "frontends": [FRONTEND], "backends": BACKENDS});
        Self {
            settings: Settings::default(),
            service,
            host,
            health: [Up; 3],
            paths: [ClientPath::Open; 3],
            recovered: None,
            installed: [].into(),
            attached: Attached::default(),
            peers: [].into(),
            direct: direct::Knowledge::default(),
            conflicts: Conflicts::new(),
        }
    }

    fn plan(&self) -> Plan {
        let mut sources = Sources::default();
        sources
            .replace(
                &Name::fixed("test"),
                vec![serde_json::from_value(self.service.clone()).unwrap()],
            )
            .unwrap();
        let place =
            |key: BackendKey| BACKENDS.iter().position(|&b| address(b) == key.address).unwrap();
        let Self { settings, host, installed, attached, .. } = self;
        plan(&Inputs {
            settings,
            sources: &sources,
            host,
            health: &|key| self.health[place(key)],
            client_path: &|key| self.paths[place(key)],
            recovered: &|key| self.recovered.filter(|_| key.address == address(BACKENDS[0])),
            installed,
            attached,
            peers: &self.peers,
            has_key: true,
            drained: &[].into(),
            direct: &self.direct,
            conflicts: &self.conflicts,
        })
    }

    fn candidates(&self) -> Vec<String> {
        self.plan().frontends[&address(FRONTEND)]
            .candidates
            .iter()
            .map(|(backend, _)| backend.to_string())
            .collect()
    }

    fn interfaces(&self) -> Vec<(u32, Mode)> {
        self.plan()
            .interfaces
            .uplinks
            .iter()
            .map(|interface| (interface.index, interface.mode))
            .collect()
    }
}

#[test]
fn health_decides_the_candidates() {
    let with = |health| Case { health, ..Case::new() }.candidates();
    assert_eq!(with([Up, Unready, Hung]), BACKENDS[..1]);
    assert_eq!(with([Unknown, Unready, Hung]), BACKENDS[1..2]);
    assert_eq!(with([Down, Unready, Down]), BACKENDS[1..2]);
    assert!(with([Down; 3]).is_empty());
}

#[test]
fn a_returning_backend_gains_its_weight_in_steps() {
    let weights = |algorithm: &str, seconds| {
        let mut case = Case { recovered: Some(Duration::from_secs(seconds)), ..Case::new() };
        case.service["algorithm"] = algorithm.into();
        let frontend = case.plan().frontends.into_values().next().unwrap();
        frontend.candidates.into_iter().map(|(_, weight)| weight).collect::<Vec<_>>()
    };
    assert_eq!(weights("least-connections", 0), [1, 10, 10]);
    assert_eq!(weights("least-connections", 5), [5, 10, 10]);
    assert_eq!(weights("least-connections", 10), [1, 1, 1]);
    assert_eq!(weights("maglev", 0), [1, 1, 1]);
}

#[test]
fn weight_zero_gets_nothing() {
    let mut case = Case::new();
    case.service["backends"][0] = json!({"address": BACKENDS[0], "weight": "0"});
    assert_eq!(case.candidates(), BACKENDS[1..]);
}

#[test]
fn default_interfaces_are_those_in_use_and_a_veth_gets_tc() {
    let mut case = Case::new();
    assert_eq!(case.interfaces(), [(2, Mode::Auto), (3, Mode::Tc)]);
    case.host.default_links.insert(4);
    assert_eq!(case.interfaces().len(), 3);
    (case.host.default_links, case.attached.uplinks) = ([].into(), [4, 99].into());
    assert_eq!(case.interfaces().len(), 3, "an attached interface stays while it exists");
}

#[test]
fn auto_says_why_it_takes_tc_and_xdp_is_not_overruled() {
    let first = |case: &Case| {
        let Interface { mode, note, can_redirect, .. } = case.plan().interfaces.uplinks[0].clone();
        (mode, note.unwrap_or_default(), can_redirect)
    };
    let mut case = Case::new();
    case.host.links.get_mut(&2).unwrap().lacks_redirect = true;
    assert!(matches!(first(&case), (Mode::Tc, note, _) if note.contains("redirect")));
    case.settings.interfaces = Some(vec!["eth0".into()]);
    assert_eq!(first(&case), (Mode::Auto, "", false), "a single uplink needs no redirect");
    case.host.has_calico = true;
    assert!(matches!(first(&case), (Mode::Tc, note, _) if note.contains("Felix")));
    case.settings.datapath = Mode::Xdp;
    assert_eq!(first(&case), (Mode::Xdp, "", false));
}

#[test]
fn a_tunnel_exposes_nothing_unasked() {
    let mut case = Case::new();
    case.service["frontends"] = json!([":443"]);
    let link = case.host.links.get_mut(&3).unwrap();
    (link.mac, link.is_tunnel, link.is_running, link.kind) = (None, true, true, LinkKind::Other);
    (case.host.default_links, case.host.routed_links) = ([3].into(), [2, 3].into());
    let plan = case.plan();
    assert!(plan.frontends.keys().eq(&[address("192.0.2.1:443")]));
    assert_eq!(plan.interfaces.transit[0].index, 3);
    assert_eq!(plan.frontends[&address("192.0.2.1:443")].candidates.len(), 3);

    case.service["frontends"] = json!(["198.51.100.1:443"]);
    assert_eq!(case.interfaces(), [(2, Mode::Auto)]);
    assert!(case.plan().warnings.first().unwrap().contains("not served on veth1"));

    case.service["frontends"] = json!([":443"]);
    case.settings.interfaces = Some(vec!["eth0".into(), "v*".into()]);
    assert_eq!(case.interfaces(), [(2, Mode::Auto), (3, Mode::Tc)]);
    assert!(case.plan().frontends.contains_key(&address("198.51.100.1:443")));
}

#[test]
fn only_the_routes_that_change_a_replys_way_are_kept() {
    let mut case = Case::new();
    let gateway = Some("192.0.2.254".parse().unwrap());
    let entry = |source: &str, destination: &str, hop: Option<(u32, Option<IpAddr>)>| FibEntry {
        source: source.parse().ok(),
        destination: destination.parse().unwrap(),
        next_hop: hop.map(|(interface, gateway)| NextHop { interface, gateway }),
    };
    let entries = [
        entry("", "0.0.0.0/0", Some((2, gateway))),
        entry("", "10.0.0.0/8", Some((2, gateway))),
        entry("", "10.1.0.0/16", None),
        entry("", "10.1.1.0/24", Some((2, gateway))),
        // A pod, and a network behind a device that has no programs.
        entry("", "10.2.0.7/32", Some((9, None))),
        entry("", "10.3.0.0/16", Some((9, None))),
        entry("", "::/0", None),
        entry("192.0.2.1", "0.0.0.0/0", Some((3, None))),
        entry("192.0.2.77", "0.0.0.0/0", Some((3, None))),
    ];
    case.host.fib = Some(entries.into());
    let describe =
        |((source, destination), route): ((Option<IpAddr>, _), lb_common::layout::Route)| {
            let source = source.map(|source| format!(" from {source}")).unwrap_or_default();
            format!("{destination}{source} on {}", route.hop.interface)
        };
    assert_eq!(
        case.plan().routes.into_iter().map(describe).collect::<Vec<_>>().join(", "),
        "0.0.0.0/0 on 2, 10.1.0.0/16 on 0, 10.1.1.0/24 on 2, 10.3.0.0/16 on 0, ::/0 on 0, \
         0.0.0.0/0 from 192.0.2.1 on 3"
    );
    case.host.fib = None;
    assert!(case.plan().warnings.iter().any(|warning| warning.contains("routes")));
}

#[test]
fn a_backend_behind_an_unlisted_interface_is_left_out_and_named() {
    let mut case = Case::new();
    case.settings.interfaces = Some(vec!["eth0".into()]);
    assert_eq!(case.candidates(), BACKENDS[..2]);
    let warning = "backend 198.51.100.13:6443 gets no connections: it is behind veth1, which is not in `interfaces`";
    assert_eq!(case.plan().warnings, [warning.to_owned()].into());
}

#[test]
fn a_bare_port_means_each_address_of_the_interfaces() {
    let mut case = Case::new();
    case.service["frontends"] = json!([":443"]);
    assert!(
        case.plan().frontends.into_keys().eq(["192.0.2.1:443", "198.51.100.1:443"].map(address))
    );
}

#[test]
fn a_frontend_uses_only_its_own_family() {
    let mut case = Case::new();
    case.service["frontends"] = json!(["[2001:db8::1]:443"]);
    case.service["allow"] = json!(["0.0.0.0/0"]);
    let frontend = case.plan().frontends.into_values().next().unwrap();
    assert_eq!(
        (frontend.candidates, frontend.allow, frontend.local),
        (vec![], Some(vec![]), false)
    );
}

#[test]
fn a_removed_backend_keeps_its_route() {
    let mut case = Case::new();
    case.installed = case.plan().backends.into_keys().collect();
    case.service["backends"] = json!([]);
    let removed = case.plan().backends.into_values().nth(1).unwrap();
    assert!(matches!(
        removed,
        Backend { reach: Reach::Remote { .. }, listed: false, eligible: false, .. }
    ));
}

#[test]
fn overlapping_port_ranges_are_named() {
    let mut case = Case::new();
    case.host.ephemeral_ports = Some("32768-60999".parse().unwrap());
    assert!(case.plan().warnings.is_empty());
    case.host.ephemeral_ports = Some("1024-65535".parse().unwrap());
    assert!(
        case.plan().warnings.first().unwrap().contains("overlaps net.ipv4.ip_local_port_range")
    );
}

#[test]
fn peers_take_disjoint_slices_whether_or_not_they_list_themselves() {
    let nodes: [IpAddr; 3] = [1, 2, 3].map(|number| [192, 0, 2, number].into());
    for lists_itself in [true, false] {
        let slices = nodes.map(|own| {
            let mut case = Case::new();
            case.peers = nodes.into_iter().filter(|&node| lists_itself || node != own).collect();
            for address in nodes {
                let remote =
                    Route::Remote { next_hop: Neighbour { interface: 2, address }, source: own };
                case.host
                    .routes
                    .insert(address, Some(if address == own { Route::Local } else { remote }));
            }
            let plan = case.plan();
            assert!(plan.peers.len() == 2 && !plan.peers.contains_key(&own));
            (plan.nat.vip_ports.first, plan.nat.vip_ports.count)
        });
        assert_eq!(slices, [(1024, 9637), (10_661, 9637), (20_298, 9637)]);
    }
}

#[test]
fn only_a_veth_without_a_subnet_leads_to_a_pod() {
    let mut case = Case::new();
    for (index, name, master) in [(1, "lo", None), (5, "pod", None), (6, "container", Some(2))] {
        let kind = if index == 1 { LinkKind::Other } else { LinkKind::Veth };
        case.host.links.insert(index, Link { name: name.into(), kind, master, ..Link::default() });
    }
    case.settings.interfaces = Some(vec!["eth0".into()]);
    let local = |case: &Case| {
        case.plan().interfaces.local.into_iter().map(|found| found.name).collect::<Vec<_>>()
    };
    assert_eq!(local(&case), ["lo", "pod"]);
    case.settings.local_clients = false;
    assert!(local(&case).is_empty());
}

#[test]
fn the_fallback_is_ranked_and_a_backup_waits_until_no_other_is_up() {
    use ClientPath::{Blocked, Detour, Open};
    let mut case = Case::new();
    case.service["backends"][2] = json!({"address": BACKENDS[2], "backup": true});
    for (health, paths, expected) in [
        ([Up, Unready, Up], [Open; 3], &[0][..]),
        ([Unready, Down, Up], [Open; 3], &[2]),
        ([Unready, Unready, Unready], [Open; 3], &[0, 1]),
        ([Hung, Unknown, Unready], [Open; 3], &[2]),
        ([Hung, Unknown, Down], [Open; 3], &[1]),
        ([Hung, Down, Down], [Open; 3], &[0]),
        ([Up, Up, Up], [Detour, Blocked, Open], &[0]),
        ([Up, Unready, Down], [Blocked, Open, Open], &[1]),
        ([Up, Up, Down], [Blocked, Blocked, Open], &[0, 1]),
    ] {
        (case.health, case.paths) = (health, paths);
        let expected: Vec<_> = expected.iter().map(|&index| BACKENDS[index]).collect();
        assert_eq!(case.candidates(), expected, "{health:?} {paths:?}");
    }
}

#[test]
fn probes_leave_from_an_address_that_the_other_nodes_know() {
    let mut case = Case::new();
    let (temporary, next_hop) = (
        address("192.0.2.77:0").ip(),
        Neighbour { interface: 2, address: address(BACKENDS[1]).ip() },
    );
    case.host.links.get_mut(&2).unwrap().addresses.insert(0, "192.0.2.77/24".parse().unwrap());
    case.host.routes.insert(next_hop.address, Some(Route::Remote { next_hop, source: temporary }));
    let mut sources = Sources::default();
    sources
        .replace(&Name::fixed("test"), vec![serde_json::from_value(case.service).unwrap()])
        .unwrap();
    let chosen = probe_sources(&sources, &case.peers, &case.host);
    assert_eq!(chosen[&next_hop.address], address(BACKENDS[0]).ip());
    assert_eq!(chosen[&address(BACKENDS[2]).ip()], address("198.51.100.1:0").ip());
}
