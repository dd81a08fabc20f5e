//! How the answer moves, or does not, in an application of several units.

use std::net::SocketAddr;

use super::world::{World, address_of};
use crate::juju::facts::Server;

fn own(unit: u8) -> SocketAddr {
    SocketAddr::new(address_of(unit), 6443)
}

fn at(address: &str) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), 6443)
}

fn settled(units: u8, is_colocated: bool) -> World {
    let mut world = World::new(units, is_colocated);
    world.settle();
    assert_eq!(world.answer(), Some(own(0)));
    world
}

fn float(world: &mut World, vip: &str) {
    world.has_hacluster = true;
    world.configure("ha-cluster-vip", vip);
    world.settle();
    world.run_hacluster(0);
    world.settle();
}

#[test]
fn the_answer_stays_while_its_unit_lives() {
    let mut world = settled(3, true);
    world.leader = 1;
    world.settle();
    assert_eq!(world.answer(), Some(own(0)));
    assert!(world.serves(0, own(0)) && !world.serves(1, own(1)));

    world.remove_unit(0);
    world.settle();
    assert_eq!(world.answer(), Some(own(1)));
    assert!(world.serves(1, own(1)));
}

#[test]
fn the_answer_leaves_a_machine_that_is_silent() {
    let mut world = settled(2, false);
    world.leader = 1;
    world.case(1).sightings.silent.insert("apilb/0".to_owned());
    world.hook(1);
    assert_eq!(world.answer(), Some(own(1)));
}

#[test]
fn a_vip_is_answered_once_hacluster_has_enough_units() {
    let mut world = settled(2, true);
    float(&mut world, "192.0.2.100");
    assert_eq!(world.answer(), Some(own(0)));
    assert!(world.hook(0).awaited.first().unwrap().contains("cluster_count"));

    world.add_unit();
    float(&mut world, "192.0.2.100");
    assert_eq!(world.answer(), Some(at("192.0.2.100")));
    assert!(world.serves(0, own(0)) && world.hook(0).awaited.is_empty());
}

#[test]
fn a_changed_vip_is_answered_once_it_is_held_and_the_old_one_floats_until_it_is_released() {
    let (mut world, old, new) = (settled(3, false), at("192.0.2.100"), at("192.0.2.101"));
    float(&mut world, "192.0.2.100");
    world.configure("ha-cluster-vip", "192.0.2.101");
    world.settle();
    assert_eq!(world.answer(), Some(old));
    assert_eq!(world.hook(1).awaited.first().unwrap(), "waiting for a unit to hold 192.0.2.101");
    assert!(!world.release(old.ip()));

    float(&mut world, "192.0.2.101");
    assert_eq!(world.answer(), Some(new));
    assert!(world.floating.contains_key(&old.ip()) && world.serves(2, old));

    assert!(world.release(old.ip()));
    float(&mut world, "192.0.2.101");
    assert!(!world.floating.contains_key(&old.ip()) && !world.serves(2, old));
}

#[test]
fn no_new_answer_is_given_without_an_agent() {
    let mut world = World::new(1, false);
    world.case(0).server = Server::Nobody;
    world.settle();
    assert_eq!(world.answer(), None);

    world.case(0).server = Server::Agent;
    world.settle();
    world.case(0).server = Server::Nobody;
    world.configure("loadbalancer-ips", "192.0.2.150");
    world.settle();
    assert_eq!(world.answer(), Some(own(0)));
}

#[test]
fn a_follower_that_cannot_serve_a_granted_port_says_so() {
    let mut world = World::new(3, false);
    world.port = 443;
    world.case(2).machine.listeners.push("192.0.2.100:443".parse().unwrap());
    float(&mut world, "192.0.2.100");
    assert_eq!(world.answer(), "192.0.2.100:443".parse().ok());
    assert_eq!(world.hook(2).memory.lacks, ["port 443 of 192.0.2.100 is used by a local server"]);
    assert!(world.hook(1).memory.lacks.is_empty());
}
