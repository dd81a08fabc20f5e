//! The balancer has two links to the switch, in an active-backup bond.

use testbed::{Family, Lab, MIB, Subnet, Wire, wait_until};

use crate::{assert_balances, configure};

fn outlives_the_active_link(wire: Wire, family: Family) {
    let lab = Lab::new(wire, family);
    lab.add_second_interface();
    lab.switch().run("ip link set lb-eth1 master Near");
    lab.balancer.run("ip link add bond0 type bond mode active-backup miimon 100");
    for link in ["eth0", "eth1"] {
        lab.balancer.run(&format!("ip address flush dev {link}"));
        lab.balancer.run(&format!("ip link set {link} down"));
        lab.balancer.run(&format!("ip link set {link} master bond0"));
    }
    configure(&lab.balancer, "bond0", Subnet::Near, 1);
    let await_active = |link: &str| {
        wait_until(&format!("{link} is active"), || {
            lab.balancer
                .run("ip -details link show bond0")
                .contains(&format!("active_slave {link}"))
        });
    };
    await_active("eth0");

    let agent = lab.balance(&lab.add_backends::<2>(), "");
    assert_balances(&lab.client, lab.frontend());
    let watch = lab.client.connect(lab.frontend());

    lab.switch().run("ip link set lb-eth0 down");
    await_active("eth1");
    watch.assert_echoes(MIB);
    watch.close();
    agent.await_connections(0);
    agent.await_all_up();
    assert_balances(&lab.client, lab.frontend());
    lab.assert_hook_carried(&agent);
}

#[test]
fn default_settings_carry_ipv4() {
    outlives_the_active_link(Wire::TcOffloaded, Family::V4);
}

#[test]
fn tc_carries_ipv6() {
    outlives_the_active_link(Wire::Tc, Family::V6);
}
