use lb_common::layout::{BackendFlags, DIRECT_PORTS, MAX_DIRECT_PORTS};

use super::*;
use crate::model::direct::{EntryNode, Handover, Offer, PathTest};

const PORT: u16 = 61_010;
const NODE: EntryNode = EntryNode { token: [1, 2], mtu: 1500 };

/// To the second backend, whose node is a peer.
fn handover() -> Handover {
    let frontend = address(FRONTEND);
    Handover { entry_node: frontend.ip(), frontend, backend: address(BACKENDS[1]) }
}

fn case() -> Case {
    let mut case = Case { peers: [handover().backend.ip()].into(), ..Case::new() };
    case.service["forwarding"] = "direct".into();
    case
}

/// Why the backend with this index gets NAT, or that it does not.
fn outcome(case: &Case, index: usize) -> String {
    let plan = case.plan();
    let (key, backend) =
        plan.backends.iter().find(|(key, _)| key.address == address(BACKENDS[index])).unwrap();
    let obstacle = plan.direct.obstacles.get(key);
    assert_eq!(backend.flags.contains(BackendFlags::DIRECT), obstacle.is_none());
    obstacle.map_or("direct".into(), Clone::clone)
}

#[test]
fn a_backend_gets_nat_until_its_node_offers_a_port_that_passes_the_test() {
    let (mut case, peer) = (case(), handover().backend.ip());
    let expect = |case: &Case, text: &str, is_warned: bool| {
        assert!(outcome(case, 1).contains(text), "{}", outcome(case, 1));
        let warning = format!("backend {} gets NAT", BACKENDS[1]);
        assert_eq!(
            case.plan().warnings.iter().any(|it| it.contains(&warning)),
            is_warned,
            "{text}"
        );
    };
    expect(&case, "has not been heard from", false);
    case.direct.heard.insert(peer, None);
    expect(&case, "older apilb", true);
    assert!(case.plan().warnings.iter().any(|it| it.contains("would reset a direct connection")));
    case.direct.heard.insert(peer, Some([].into()));
    expect(&case, "has not heard from this one", false);
    case.direct.heard.insert(peer, Some([handover().entry_node].into()));
    expect(&case, "does not list it", true);
    case.direct.offers.insert(handover(), Offer { port: PORT, is_open: true });
    expect(&case, "being tested", false);
    case.direct.tests.insert((handover(), PORT), PathTest::ClientSourceDropped);
    expect(&case, "anti-spoofing", true);
    case.direct.tests.insert((handover(), PORT), PathTest::Passed { mtu: 1400 });
    expect(&case, "direct", false);
    assert!(outcome(&case, 2).contains("no peer offers it"));

    // The port's open connections still need their route.
    case.direct.offers.insert(handover(), Offer { port: PORT, is_open: false });
    expect(&case, "does not list it", true);
    let routes: Vec<_> = case.plan().direct.routes.into_values().collect();
    assert!(matches!(routes[..], [direct::Route { is_usable: false, .. }]), "{routes:?}");
}

#[test]
fn an_offer_for_another_entry_node_is_not_taken() {
    let mut case = case();
    let other = Handover { entry_node: address(BACKENDS[2]).ip(), ..handover() };
    case.direct.offers.insert(other, Offer { port: PORT, is_open: true });
    assert!(case.plan().direct.routes.is_empty());
}

#[test]
fn a_local_backend_with_a_detour_does_not_count_as_direct() {
    let mut case = case();
    assert_eq!(outcome(&case, 0), "direct");
    case.paths[0] = ClientPath::Detour;
    assert!(outcome(&case, 0).contains("only from this node's address"));
}

#[test]
fn without_peers_every_backend_gets_nat_and_no_port_opens() {
    let mut case = Case { peers: [].into(), ..case() };
    case.direct.entry_nodes.insert(handover().backend.ip(), NODE);
    assert!((0..3).all(|index| outcome(&case, index).contains("needs `peers`")));
    assert!(case.plan().direct.ports.is_empty());
}

#[test]
fn a_port_is_open_only_for_a_listed_local_backend_and_keeps_its_number() {
    let mut case = case();
    case.direct.entry_nodes.insert(handover().backend.ip(), NODE);
    let ports = |case: &Case| -> Vec<_> {
        let ports = case.plan().direct.ports.into_iter();
        ports.map(|(number, port)| (number, port.handover.backend, port.is_open)).collect()
    };
    let [(number, backend, true)] = ports(&case)[..] else { panic!("{:?}", ports(&case)) };
    assert_eq!(backend, address(BACKENDS[0]));
    assert!(DIRECT_PORTS.contains(lb_common::net::Port::new(number)) && number % 2 == 0);

    case.direct.ports = case.plan().direct.ports.into_values().map(|port| (PORT, port)).collect();
    assert_eq!(ports(&case), [(PORT, backend, true)]);
    case.service["forwarding"] = "nat".into();
    assert_eq!(ports(&case), [(PORT, backend, false)]);
}

#[test]
fn entry_nodes_beyond_the_ports_are_warned_of() {
    let mut case = case();
    let node = |number: u32| (IpAddr::from((0x0a00_0000 + number).to_be_bytes()), NODE);
    case.direct.entry_nodes = (0..=MAX_DIRECT_PORTS).map(node).collect();
    let plan = case.plan();
    assert_eq!(plan.direct.ports.len(), MAX_DIRECT_PORTS as usize);
    assert!(plan.warnings.iter().any(|warning| warning.contains("direct ports are taken")));
}
