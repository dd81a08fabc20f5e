//! Loopback frontends, `prefer-local` and `guard`.

use super::*;

const LOOPBACK: &str = "127.0.0.1:7445";

/// The usual host with its loopback interface, a pod, and a route through the idle interface.
fn case(frontends: &[&str]) -> Case {
    let mut case = Case::new();
    case.host.links.insert(1, Link { name: "lo".into(), ..Link::default() });
    let pod =
        Link { name: "pod".into(), mac: Some([2; 6]), kind: LinkKind::Veth, ..Link::default() };
    case.host.links.insert(5, pod);
    case.host.routed_links.insert(4);
    case.host.routes.insert(address(LOOPBACK).ip(), Some(Route::Local));
    case.service["frontends"] = json!(frontends);
    case
}

fn attached(case: &Case) -> Vec<(String, Mode)> {
    case.plan().interfaces.iter().map(|it| (it.name.clone(), it.mode)).collect()
}

#[test]
fn a_node_with_no_other_clients_attaches_only_where_its_own_packets_pass() {
    let tc = |name: &str| (name.to_owned(), Mode::Tc);
    let mut alone = case(&[LOOPBACK]);
    (alone.settings.datapath, alone.settings.local_clients) = (Mode::Xdp, false);
    assert_eq!(attached(&alone), ["lo", "eth0", "veth1"].map(tc));

    let mut guard = case(&[]);
    guard.service["guard"] = json!(true);
    assert_eq!(attached(&guard), ["eth0", "veth1"].map(tc));

    let eth0 = ("eth0".to_owned(), Mode::Auto);
    let all = [tc("lo"), tc("pod"), tc("eth2"), eth0, tc("veth1")];
    assert_eq!(attached(&case(&[LOOPBACK, FRONTEND])), all);
}

#[test]
fn a_loopback_frontend_follows_no_vip_and_is_unready_without_its_hook() {
    let mut case = case(&[LOOPBACK]);
    (case.service["nat-source"], case.service["forwarding"]) = (json!("frontend"), json!("direct"));
    let plan = case.plan();
    assert!(plan.replicated_frontends().is_empty() && plan.direct.obstacles.is_empty());
    assert_eq!(plan.unattached, [address(LOOPBACK)].into());
    case.attached.local.insert(1);
    assert!(case.plan().unattached.is_empty());
}

#[test]
fn one_on_a_local_backends_port_is_left_out() {
    let plan = case(&["127.0.0.1:6443", "[::1]:6443", LOOPBACK]).plan();
    assert_eq!(plan.frontends.keys().collect::<Vec<_>>(), [&address(LOOPBACK)]);
    assert_eq!(plan.warnings.iter().filter(|it| it.contains("must reach only itself")).count(), 2);
}

#[test]
fn it_stays_out_while_that_backend_restarts() {
    let mut case = case(&["127.0.0.1:6443"]);
    case.conflicts = case.plan().conflicts;
    case.service["backends"] = json!(BACKENDS[1..]);
    assert!(case.plan().frontends.is_empty());
    case.conflicts.clear();
    assert_eq!(case.plan().frontends.len(), 1);
}

#[test]
fn the_local_backend_is_preferred_only_while_it_is_up() {
    let preferred = |is_asked: bool, health| {
        let mut case = Case { health, ..case(&[LOOPBACK]) };
        case.service["prefer-local"] = json!(is_asked);
        case.plan().frontends[&address(LOOPBACK)].preferred
    };
    assert_eq!(preferred(true, [Up; 3]), Some(address(BACKENDS[0])));
    assert_eq!(preferred(true, [Unready; 3]), None);
    assert_eq!(preferred(false, [Up; 3]), None);
}

#[test]
fn guard_covers_the_remote_backends_and_knows_their_alternatives() {
    let mut case = Case { health: [Down, Hung, Up], ..case(&[]) };
    case.service["guard"] = json!(true);
    let plan = case.plan();
    let [_, hung, up] = BACKENDS.map(address);
    assert_eq!(plan.guarded.keys().collect::<Vec<_>>(), [&hung, &up]);
    assert!(plan.has_alternative_to(plan.guarded[&hung]));
    assert!(!plan.has_alternative_to(plan.guarded[&up]));
}
