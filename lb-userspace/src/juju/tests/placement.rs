//! Which addresses are answered, and which are balanced on.

use serde_json::json;

use super::Case;
use crate::host::machine::Redirect;

/// The control plane's internal request, with an apiserver on our own machine.
fn colocated() -> Case {
    let mut case = Case::new();
    case.model.network.bind.push("203.0.113.5".to_owned());
    case.machine.listeners.push("[::]:6443".parse().unwrap());
    case.ask(1, &json!({"port_mapping": {"6443": 6443}}), &["192.0.2.5", "192.0.2.12"]);
    case
}

#[test]
fn options_decide_the_answer_and_the_frontends() {
    let mut case = Case::new();
    case.ask(1, &json!({"public": true}), &["192.0.2.11"]);
    let mut expect = |change: &dyn Fn(&mut Case), answer: &str, frontends: &[&str]| {
        change(&mut case);
        assert_eq!(case.response(1)["address"], answer);
        assert_eq!(case.frontends(), frontends);
    };
    expect(
        &|case| case.configure("ha-cluster-dns", "k8s.test"),
        "198.51.100.5",
        &["192.0.2.5:443"],
    );
    expect(
        &|case| case.machine.addresses.push([198, 51, 100, 5].into()),
        "198.51.100.5",
        &["192.0.2.5:443", "198.51.100.5:443"],
    );
    expect(&Case::add_hacluster, "k8s.test", &["192.0.2.5:443", "198.51.100.5:443"]);
    expect(
        &|case| case.configure("loadbalancer-ips", "203.0.113.1"),
        "203.0.113.1",
        &["192.0.2.5:443", "198.51.100.5:443", "203.0.113.1:443"],
    );
}

#[test]
fn the_answer_is_one_of_the_chosen_frontend_addresses() {
    let mut case = Case::new();
    case.configure("frontend-addresses", "203.0.113.9");
    case.ask(1, &json!({}), &["192.0.2.11"]);
    assert_eq!(case.response(1)["address"], "203.0.113.9");
    assert_eq!(case.frontends(), ["203.0.113.9:443"]);
}

#[test]
fn an_apiservers_own_address_is_taken_only_if_it_is_the_answer() {
    assert_eq!(colocated().frontends(), ["192.0.2.5:6443"]);

    let mut follower = colocated();
    follower.model.leader = false;
    assert!(follower.frontends().is_empty() && follower.decide().problems.is_empty());

    let mut behind_appliance = colocated();
    behind_appliance.configure("loadbalancer-ips", "203.0.113.1");
    assert_eq!(behind_appliance.frontends(), ["203.0.113.1:6443"]);
    assert_eq!(behind_appliance.response(1)["address"], "203.0.113.1");

    follower.configure("ha-cluster-vip", "192.0.2.100");
    follower.add_hacluster();
    assert_eq!(follower.frontends(), ["192.0.2.100:6443"]);
}

#[test]
fn an_apiservers_own_address_is_strict_only_behind_a_vip() {
    let choices = |case: &mut Case| {
        let services = case.decide().services;
        let choice =
            |it: &crate::config::Service| format!("{} {}", it.frontends[0], it.own_address);
        services.iter().map(choice).collect::<Vec<_>>()
    };
    let mut case = colocated();
    assert_eq!(choices(&mut case), ["192.0.2.5:6443 fallback"]);
    case.configure("ha-cluster-vip", "192.0.2.100");
    case.add_hacluster();
    assert_eq!(choices(&mut case), ["192.0.2.100:6443 fallback", "192.0.2.5:6443 strict"]);
    case.configure("strict-own-address", "false");
    assert_eq!(choices(&mut case)[1], "192.0.2.5:6443 fallback");
}

#[test]
fn direct_return_goes_to_every_service_and_has_the_units_share_a_key() {
    let mut case = colocated();
    let needs_key = |case: &mut Case| crate::juju::replication::is_needed(&case.decide().services);
    assert!(!needs_key(&mut case));
    case.configure("forwarding", "direct");
    assert!(needs_key(&mut case));
    case.configure("ha-cluster-vip", "192.0.2.100");
    case.add_hacluster();
    let modes: Vec<_> = case.decide().services.iter().map(|it| it.forwarding.to_string()).collect();
    assert_eq!(modes, ["direct", "direct"]);
}

const RIVALS: [fn(&mut Case); 2] = [
    |case| case.machine.listeners.push("0.0.0.0:443".parse().unwrap()),
    |case| case.machine.redirects.push(Redirect { destination: None, ports: vec![443..=443] }),
];

#[test]
fn another_servers_port_is_refused_until_there_is_a_vip() {
    for arrive in RIVALS {
        let mut case = Case::new();
        arrive(&mut case);
        case.ask(1, &json!({"port_mapping": {"443": 443}}), &["192.0.2.11"]);
        assert!(case.frontends().is_empty());
        assert!(case.response(1)["error_message"].as_str().unwrap().contains("a VIP"));

        case.configure("ha-cluster-vip", "192.0.2.100");
        case.add_hacluster();
        assert_eq!(case.frontends(), ["192.0.2.100:443"]);
        assert_eq!(case.response(1)["address"], "192.0.2.100");
    }
}

#[test]
fn a_granted_port_stays_when_another_server_turns_up_on_it() {
    for arrive in RIVALS {
        let mut case = Case::new();
        case.ask(1, &json!({"port_mapping": {"443": 443}}), &["192.0.2.11"]);
        let before = (case.response(1), case.frontends());
        arrive(&mut case);
        assert_eq!((case.response(1), case.frontends()), before);
        assert!(case.decide().notes[0].starts_with("port 443 of 192.0.2.5 is also used by"));
    }
}

#[test]
fn an_answer_from_an_earlier_charm_is_not_withdrawn_for_a_server_on_its_port() {
    let mut case = Case::new();
    case.ask(1, &json!({}), &["192.0.2.11"]);
    let before = case.response(1);
    (case.sources, case.memory) = Default::default();
    case.machine.listeners.push("0.0.0.0:443".parse().unwrap());
    assert_eq!(case.response(1), before);
    assert!(case.decide().memory.lacks[0].contains("is used by a local server"));
}

#[test]
fn an_appliance_is_not_answered_while_its_clients_would_reach_another_server() {
    for arrive in RIVALS {
        let mut case = Case::new();
        arrive(&mut case);
        case.configure("loadbalancer-ips", "203.0.113.1");
        case.ask(1, &json!({"port_mapping": {"443": 443}}), &["192.0.2.11"]);
        let refusal = &case.response(1)["error_message"];
        assert!(refusal.as_str().is_some_and(|it| it.contains("192.0.2.5")), "{refusal}");

        // An address that a unit holds is no appliance's.
        case.machine.addresses.push([203, 0, 113, 1].into());
        assert_eq!(case.response(1)["address"], "203.0.113.1");
    }
}

#[test]
fn a_unit_with_two_families_answers_with_that_of_the_backends() {
    let mut case = Case::new();
    case.model.network.bind.insert(0, "2001:db8::5".to_owned());
    case.ask(1, &json!({}), &["192.0.2.11"]);
    assert_eq!(case.response(1)["address"], "192.0.2.5");
    assert!(case.decide().memory.lacks.is_empty());
}

#[test]
fn a_server_on_another_address_is_in_nobodys_way() {
    let mut case = Case::new();
    case.machine.listeners.push("127.0.0.1:443".parse().unwrap());
    case.machine
        .redirects
        .push(Redirect { destination: "10.96.0.1/32".parse().ok(), ports: vec![443..=443] });
    case.ask(1, &json!({}), &["192.0.2.11"]);
    assert_eq!(case.frontends(), ["192.0.2.5:443"]);
}

#[test]
fn a_local_apiserver_that_leaves_does_not_revoke_the_answer() {
    for appliance in ["", "203.0.113.1"] {
        let mut case = colocated();
        case.configure("loadbalancer-ips", appliance);
        let (answer, frontends) = (case.response(1), case.frontends());

        case.ask(1, &json!({"port_mapping": {"6443": 6443}}), &["192.0.2.12"]);
        assert_eq!((case.response(1), case.frontends()), (answer, frontends));
        assert!(case.decide().notes[0].contains("also used by a local server"));
    }
}

#[test]
fn a_chosen_address_that_hides_a_server_is_named() {
    let mut case = Case::new();
    case.configure("frontend-addresses", "203.0.113.9");
    case.machine.addresses.push([203, 0, 113, 9].into());
    case.machine.listeners.push("0.0.0.0:443".parse().unwrap());
    case.ask(1, &json!({}), &["192.0.2.11"]);
    assert_eq!(case.decide().notes, ["port 443 of 203.0.113.9 is also used by a local server"]);
}
