//! The charm, with stand-in hook tools and the real `loadbalancer-interface` library as its consumer.

mod actions;
mod answers;
mod hooks;
mod nginx;
mod observability;
mod relations;
mod sharing;
mod vips;

use std::net::SocketAddr;

use testbed::{Agent, Host, Juju, Lab, Subnet, wait_until};

const LB: &str = "apilb/0";
const LEADER: &str = "control-plane/0";
/// The internal and the external relation.
const BOTH: [u32; 2] = [7, 8];
const PEERS: u32 = 1;
const HA: u32 = 9;
const SERVING: &str = "active: 2/2 backends up; serving 192.0.2.1:443, 192.0.2.1:6443";
const UNKNOWN: &str = "readiness unknown without a certificate that they accept";
const CHANGED: &str = "lb-consumers-relation-changed";

/// Installs apilb on the host with this number, and relates it to a control plane with no unit yet.
fn deploy(lab: &Lab, host: &Host, number: u8) -> (Juju, Agent) {
    let mut juju = Juju::new(lab);
    juju.add_unit(LB, host, lab.address(number));
    juju.hook(LB, "install");
    let agent = juju.start_service(LB);
    assert_eq!(juju.hook(LB, "start"), "waiting: waiting for a relation that supplies endpoints");
    relate_control_plane(&mut juju);
    (juju, agent)
}

fn relate_control_plane(juju: &mut Juju) {
    juju.relate(7, ["apilb:lb-consumers", "control-plane:loadbalancer-internal"]);
    juju.relate(8, ["apilb:lb-consumers", "control-plane:loadbalancer-external"]);
    juju.join(LB, &BOTH);
}

/// Lets the two sides exchange versions, requests and responses, and returns what the consumer sees.
fn negotiate(juju: &mut Juju) -> String {
    for _ in 0..2 {
        juju.hook(LEADER, "update-status");
        juju.hook(LB, CHANGED);
    }
    juju.hook(LEADER, "update-status")
}

/// Adds a control-plane unit for each backend's address, as a member of both relations.
fn add_control_plane(juju: &mut Juju, members: impl IntoIterator<Item = (Host, SocketAddr)>) {
    for (number, (host, address)) in members.into_iter().enumerate() {
        juju.add_unit(&format!("control-plane/{number}"), &host, address.ip());
        juju.join(&format!("control-plane/{number}"), &BOTH);
    }
}

fn frontends(agent: &Agent) -> Vec<String> {
    let services = agent.status()["services"].as_array().unwrap().clone();
    services
        .iter()
        .flat_map(|service| service["frontends"].as_array().unwrap())
        .map(|frontend| frontend.as_str().unwrap().to_owned())
        .collect()
}

/// A real apiserver may miss a probe on a busy machine, and a peer that has just got its key may not
/// be reached yet. The status stands until the next hook.
#[track_caller]
fn await_status(juju: &mut Juju, status: &str) {
    wait_until(&format!("the status is {status:?}"), || juju.hook(LB, "update-status") == status);
}

/// A negotiated deployment on a machine of its own, with two built-in backends.
fn with_two_backends(lab: &Lab) -> (Juju, Agent) {
    let backends = lab.add_backends::<2>();
    let (mut juju, agent) = deploy(lab, &lab.balancer, 1);
    add_control_plane(&mut juju, backends.map(|backend| (backend.host, backend.address)));
    assert_eq!(negotiate(&mut juju), "active: 192.0.2.1 192.0.2.1");
    (juju, agent)
}

/// Adds the unit `apilb/NUMBER` on a host of its own, whose address ends in the next number.
fn add_follower(lab: &Lab, juju: &mut Juju, number: u8) -> (Host, Agent) {
    let (unit, next) = (&format!("apilb/{number}"), number + 1);
    let host = lab.add_host(&format!("lb{next}"), Subnet::Near, next);
    juju.add_unit(unit, &host, lab.address(next));
    if number == 1 {
        juju.relate(PEERS, ["apilb:peers", "apilb:peers"]);
        juju.join(LB, &[PEERS]);
    }
    juju.join(unit, &[PEERS, 7, 8]);
    juju.hook(unit, "install");
    (host, juju.start_service(unit))
}

/// Runs hooks on the first `count` units until none writes any more, and returns what the consumer sees.
fn settle(juju: &mut Juju, count: u8) -> String {
    for _ in 0..6 {
        let before = juju.model["relations"].clone();
        (0..count).for_each(|number| {
            drop(juju.hook(&format!("apilb/{number}"), "peers-relation-changed"));
        });
        if juju.model["relations"] == before {
            return juju.hook(LEADER, "update-status");
        }
    }
    panic!("the hooks go on changing their databags");
}

fn status(juju: &Juju, unit: &str) -> String {
    juju.model["units"][unit]["status"].as_str().unwrap().to_owned()
}
