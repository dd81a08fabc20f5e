//! The one rule, over random histories: consumers get an address only once it is served, and it is
//! served for as long as they may use it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    panic::{self, AssertUnwindSafe},
};

use fastrand::Rng;

use super::world::{World, address_of};
use crate::juju::facts::Server;

const HISTORIES: u64 = 300;
const EVENTS: usize = 80;
const VIPS: [&str; 2] = ["192.0.2.100", "192.0.2.101"];
const EXTERNAL: &str = "192.0.2.150";

struct History {
    world: World,
    rng: Rng,
    events: Vec<String>,
    /// Every answer to the current request that has not been released.
    given: BTreeSet<SocketAddr>,
}

#[test]
fn consumers_have_only_addresses_that_are_served() {
    let mut answers = BTreeMap::<IpAddr, u32>::new();
    for seed in 0..HISTORIES {
        let mut rng = Rng::with_seed(seed);
        let world = World::new(rng.u8(1..=3), rng.bool());
        let mut history = History { world, rng, events: Vec::new(), given: BTreeSet::new() };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| history.play()));
        assert!(outcome.is_ok(), "seed {seed}:\n{}", history.events.join("\n"));
        history.given.iter().for_each(|answer| *answers.entry(answer.ip()).or_default() += 1);
    }
    for address in VIPS.into_iter().chain([EXTERNAL, "192.0.2.5", "192.0.2.6"]) {
        assert!(
            answers.get(&address.parse().unwrap()) > Some(&10),
            "few histories answer {address}"
        );
    }
}

/// The unit whose own address this is.
fn owner(answer: SocketAddr) -> Option<u8> {
    (0..50).find(|&unit| address_of(unit) == answer.ip())
}

impl History {
    fn play(&mut self) {
        for _ in 0..EVENTS {
            let (answer, port) = (self.world.answer(), self.world.port);
            let before: BTreeMap<_, _> = self
                .world
                .units
                .iter()
                .map(|(&unit, member)| (unit, member.datapath.clone()))
                .collect();
            let floating = self.world.floating.clone();
            let event = self.step();
            self.events.push(format!("{event}: {:?}", self.world.answer()));

            for (unit, member) in &self.world.units {
                let lost =
                    before.get(unit).into_iter().flat_map(|it| it.difference(&member.datapath));
                let lost: Vec<_> = lost.filter(|frontend| self.given.contains(frontend)).collect();
                assert!(lost.is_empty(), "unit {unit} stopped serving {lost:?}");
            }
            for vip in floating.keys().filter(|vip| !self.world.floating.contains_key(vip)) {
                assert!(self.given.iter().all(|it| it.ip() != *vip), "{vip} is no longer floated");
            }
            // A consumer that goes back to an earlier request finds that one's response, until the leader's next hook.
            let is_new = |new: &SocketAddr| Some(*new) != answer && self.world.port == port;
            if let Some(new) = self.world.answer().filter(is_new) {
                self.check_new(new);
                self.given.insert(new);
            }
        }
        self.events.push("all is well again".to_owned());
        self.world.units.values_mut().for_each(|member| member.case.server = Server::Agent);
        self.world.settle();
        self.check_settled();
    }

    fn step(&mut self) -> String {
        let Self { world, rng, given, .. } = self;
        let unit = *rng.choice(world.units.keys()).unwrap();
        match rng.u8(..40) {
            0 | 1 => {
                let (option, value) = *rng
                    .choice(&[
                        ("ha-cluster-vip", VIPS[0]),
                        ("ha-cluster-vip", VIPS[0]),
                        ("ha-cluster-vip", VIPS[1]),
                        ("ha-cluster-vip", VIPS[1]),
                        ("ha-cluster-vip", ""),
                        ("loadbalancer-ips", EXTERNAL),
                        ("loadbalancer-ips", ""),
                    ])
                    .unwrap();
                world.configure(option, value);
                format!("{option}={value}")
            }
            2 | 3 => {
                world.leader = unit;
                format!("{unit} leads")
            }
            4 | 5 if world.units.len() < 4 => {
                world.add_unit();
                "a unit is added".to_owned()
            }
            6 if world.units.len() > 1 && rng.bool() => {
                world.remove_unit(unit);
                format!("{unit} is removed")
            }
            7 | 8 => {
                let is_up = rng.u8(..3) > 0;
                world.case(unit).server = if is_up { Server::Agent } else { Server::Nobody };
                format!("the agent of {unit} runs: {is_up}")
            }
            9 | 10 if !world.has_hacluster => {
                world.has_hacluster = true;
                "hacluster is related".to_owned()
            }
            9..=13 => {
                world.run_hacluster(unit);
                format!("hacluster runs beside {unit}, and floats {:?}", world.floating)
            }
            14 if rng.u8(..3) == 0 => {
                world.port = if world.port == 443 { 6443 } else { 443 };
                given.clear();
                format!("the consumer asks for port {}", world.port)
            }
            15 if rng.u8(..3) == 0 => {
                world.case(unit).machine.listeners.push(([0; 4], 443).into());
                format!("a server takes port 443 beside {unit}")
            }
            16 => {
                let address = rng.choice([VIPS[0], VIPS[1], EXTERNAL]).unwrap().parse().unwrap();
                let is_released = world.release(address);
                given.retain(|answer| !is_released || answer.ip() != address);
                format!("{address} is released: {is_released}")
            }
            _ => {
                world.hook(unit);
                format!("a hook on {unit}")
            }
        }
    }

    fn check_new(&self, answer: SocketAddr) {
        let world = &self.world;
        let server = owner(answer).unwrap_or(world.leader);
        assert!(
            world.serves(server, answer),
            "{answer} is answered, and unit {server} does not serve it"
        );
        if VIPS.contains(&&*answer.ip().to_string()) {
            assert!(
                world.floating.contains_key(&answer.ip()),
                "{answer} is answered, and not floated"
            );
        }
    }

    fn check_settled(&self) {
        let world = &self.world;
        let has_rival =
            |unit: &u8| world.units[unit].case.machine.listeners.iter().any(|it| it.port() == 443);
        assert!(world.answer().is_some() || has_rival(&world.leader), "there is no answer");
        if let Some(owner) = world.answer().and_then(owner) {
            assert!(world.units.contains_key(&owner), "the answer's unit is gone");
        }
        for &answer in self.given.iter().chain(&world.answer()) {
            let servers =
                world.units.keys().filter(|&&unit| owner(answer).is_none_or(|it| it == unit));
            for &unit in servers {
                assert!(world.serves(unit, answer), "unit {unit} does not serve {answer}");
            }
        }
    }
}
