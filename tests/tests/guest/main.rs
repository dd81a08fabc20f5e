//! What needs the kernels and the hardware of `cargo xtask test --kernel`. Only its guests run these.

mod bond;
mod ipvs;
mod tunnels;
mod verifier;
mod virtio;
mod vlan;

use std::collections::BTreeSet;

use serde_json::Value;
use testbed::{Agent, Family, Host, MIB, Subnet, wait_until};

/// Brings an interface up with both addresses that end in `number`.
fn configure(host: &Host, interface: &str, subnet: Subnet, number: u8) {
    host.run(&format!("ip link set {interface} up"));
    for family in [Family::V4, Family::V6] {
        host.run(&format!("ip address add {} dev {interface}", subnet.prefix(family, number)));
    }
    wait_until("the link is up", || {
        let addresses = host.run(&format!("ip address show dev {interface}"));
        addresses.contains("state UP") && !addresses.contains("tentative")
    });
}

/// What `status` says of an interface.
#[track_caller]
fn interface(agent: &Agent, name: &str) -> Value {
    let status = agent.status();
    let found = status["interfaces"].as_array().unwrap().iter().find(|each| each["name"] == name);
    found.unwrap_or_else(|| panic!("{name} is not attached to")).clone()
}

/// Asserts that two connections reach two backends, and carry data.
#[track_caller]
fn assert_balances(client: &Host, frontend: std::net::SocketAddr) {
    let streams = [(); 2].map(|()| client.connect(frontend));
    assert_eq!(streams.iter().map(|stream| &stream.backend).collect::<BTreeSet<_>>().len(), 2);
    for stream in streams {
        stream.assert_echoes(MIB);
        stream.close();
    }
}
