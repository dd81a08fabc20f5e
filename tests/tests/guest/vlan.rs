//! The far subnet is a VLAN on the near subnet's link.

use std::net::SocketAddr;

use testbed::{Family, Host, Lab, Subnet, Wire};

use crate::{assert_balances, configure, interface};

fn join(host: &Host, number: u8) {
    host.run("ip link add link eth0 name eth0.7 type vlan id 7");
    configure(host, "eth0.7", Subnet::Far, number);
}

/// One service on the VLAN, and with `parent_too` another on the untagged link.
fn balances(wire: Wire, family: Family, parent_too: bool) {
    let lab = Lab::new(wire, family);
    let [remote] = lab.add_backends();
    lab.serve(&lab.balancer, lab.node(7443));
    for (host, number) in [(&lab.balancer, 1), (&lab.client, 10), (&remote.host, 11)] {
        join(host, number);
    }
    let subnets: &[_] = if parent_too { &[Subnet::Far, Subnet::Near] } else { &[Subnet::Far] };
    let at = |subnet: Subnet, number, port| SocketAddr::new(subnet.address(family, number), port);
    // The untagged service's remote backend is on the VLAN too, so its packets change sides.
    let service = |&subnet: &Subnet| {
        let (frontend, local) = (at(subnet, 1, 443), at(subnet, 1, 7443));
        let (name, remote) = (subnet as u8, at(Subnet::Far, 11, 6443));
        format!(
            "{{name: s{name}, frontends: [\"{frontend}\"], backends: [\"{local}\", \"{remote}\"]}}"
        )
    };
    let services: Vec<_> = subnets.iter().map(service).collect();
    let agent = lab.start(&lab.config_of(&services.join(", ")));
    agent.await_all_up();

    assert_eq!(interface(&agent, "eth0.7")["datapath"], "tc");
    if parent_too {
        assert_eq!(interface(&agent, "eth0")["datapath"], "tc");
    }
    for &subnet in subnets {
        assert_balances(&lab.client, at(subnet, 1, 443));
    }
    let totals = agent.each_backend("connections_total");
    assert!(totals.iter().all(|&total| total == 1), "a connection was balanced twice: {totals:?}");
}

#[test]
fn a_vlan_device_carries_ipv4() {
    balances(Wire::TcOffloaded, Family::V4, false);
}

#[test]
fn a_vlan_device_carries_ipv6() {
    balances(Wire::Tc, Family::V6, false);
}

#[test]
fn a_vlan_and_its_parent_carry_ipv4() {
    balances(Wire::Tc, Family::V4, true);
}

#[test]
fn a_vlan_and_its_parent_carry_ipv6() {
    balances(Wire::TcOffloaded, Family::V6, true);
}
