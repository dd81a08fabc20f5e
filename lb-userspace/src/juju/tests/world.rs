//! An application of several units, with the parts of Juju and hacluster that pass things between them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use serde_json::{Map, Value, json};

use super::{Case, HA_ID, PEERS_ID};
use crate::{
    config::Frontend,
    juju::{
        decision::Decision,
        facts::Server,
        hacluster,
        host::Host,
        ledger::Ledger,
        model::{Databag, HA, PEERS},
        options::Options,
        source,
    },
};

const CONSUMER_ID: u32 = 1;
/// hacluster's `cluster_count`.
const QUORUM: usize = 3;

pub(super) struct Member {
    pub case: Case,
    /// What its agent last put in the kernel.
    pub datapath: BTreeSet<SocketAddr>,
    /// Whether its hacluster has said so.
    clustered: bool,
}

#[derive(Default)]
pub(super) struct World {
    /// By their numbers.
    pub units: BTreeMap<u8, Member>,
    added: u8,
    pub leader: u8,
    pub config: Map<String, Value>,
    /// The port that the consumer asks for.
    pub port: u16,
    /// Whether each unit shares its machine with an apiserver.
    is_colocated: bool,
    pub has_hacluster: bool,
    /// Each VIP that Pacemaker has, and the unit that holds it.
    pub floating: BTreeMap<IpAddr, u8>,
    responses: Databag,
    leaders_entries: Databag,
}

pub(super) fn address_of(unit: u8) -> IpAddr {
    [192, 0, 2, 5 + unit].into()
}

impl World {
    pub(super) fn new(units: u8, is_colocated: bool) -> Self {
        let mut world = Self { port: 6443, is_colocated, ..Self::default() };
        (0..units).for_each(|_| world.add_unit());
        world
    }

    pub(super) fn add_unit(&mut self) {
        let (mut case, address) = (Case::new(), address_of(self.added).to_string());
        case.model.unit = format!("apilb/{}", self.added);
        (case.model.network.bind, case.model.network.public) = (vec![address.clone()], address);
        case.machine.listeners.extend(self.is_colocated.then(|| SocketAddr::from(([0; 4], 6443))));
        self.units.insert(self.added, Member { case, datapath: BTreeSet::new(), clustered: false });
        self.added += 1;
    }

    pub(super) fn remove_unit(&mut self, unit: u8) {
        self.units.remove(&unit);
        let heir = *self.units.keys().next().unwrap();
        let roles = self.floating.values_mut().chain([&mut self.leader]);
        roles.filter(|holder| **holder == unit).for_each(|holder| *holder = heir);
    }

    pub(super) fn case(&mut self, unit: u8) -> &mut Case {
        &mut self.units.get_mut(&unit).unwrap().case
    }

    pub(super) fn configure(&mut self, option: &str, value: &str) {
        self.config.insert(option.to_owned(), value.into());
    }

    pub(super) fn hook(&mut self, unit: u8) -> Decision {
        self.run(unit, None)
    }

    /// Runs the action `release-address` on the leader, unless it would refuse.
    pub(super) fn release(&mut self, address: IpAddr) -> bool {
        let (host, ledger) = (Host::from(address), self.hook(self.leader).ledger);
        let model = &self.units[&self.leader].case.model;
        let is_named = Options::read(&model.config).unwrap().shared(model).any(|it| *it == host);
        let is_free = !is_named && ledger.answers.iter().all(|(answer, _)| *answer != host);
        if is_free {
            self.run(self.leader, Some(&host));
        }
        is_free
    }

    fn run(&mut self, unit: u8, released: Option<&Host>) -> Decision {
        self.show(unit);
        let Member { case, datapath, .. } = self.units.get_mut(&unit).unwrap();
        let mut ledger = Ledger::read(&case.model, &case.memory);
        released.inspect(|host| ledger.release(host));
        let decision = case.decide_with(&ledger);
        if case.server == Server::Agent {
            let frontends = case.sources.of(&source()).iter().flat_map(|it| &it.frontends);
            let exact = |frontend: &Frontend| frontend.to_string().parse::<SocketAddr>().unwrap();
            *datapath = frontends.map(exact).collect();
        }
        if case.model.leader {
            self.responses = case.relation(CONSUMER_ID).own_application.clone();
            self.leaders_entries = case.relation(PEERS_ID).own_application.clone();
        }
        decision
    }

    /// Gives a unit the view that its hook would have now.
    fn show(&mut self, unit: u8) {
        let mut peers = Map::new();
        for (&number, member) in self.units.iter().filter(|(number, _)| **number != unit) {
            // A unit joins the peer relation with its first hook.
            if let Some(relation) = member.case.model.relations(PEERS).next() {
                peers.insert(format!("apilb/{number}"), json!(relation.own));
            }
        }
        let living = self.units.values().map(|member| member.case.model.unit.clone()).collect();
        let colocated =
            self.units.keys().filter(|_| self.is_colocated).map(|&it| address_of(it).to_string());
        let backends: Vec<_> = colocated.chain(["192.0.2.201".to_owned()]).collect();
        let held = self.floating.iter().filter(|(_, holder)| **holder == unit).map(|(&vip, _)| vip);

        let Member { case, clustered, .. } = self.units.get_mut(&unit).unwrap();
        case.machine.addresses = held.chain([address_of(unit)]).collect();
        (case.model.leader, case.model.living) = (self.leader == unit, Some(living));
        case.model.config = self.config.clone();
        case.relate(PEERS, PEERS_ID, json!({}), peers.into()).own_application =
            self.leaders_entries.clone();
        if self.has_hacluster {
            let words = if *clustered { json!({"clustered": "yes"}) } else { json!({}) };
            case.relate(HA, HA_ID, json!({}), json!({"hacluster/0": words}));
        }
        let fields = json!({"port_mapping": {self.port.to_string(): 6443}, "sent_hash": self.port.to_string()});
        case.ask(CONSUMER_ID, &fields, &backends.iter().map(String::as_str).collect::<Vec<_>>());
        let readable = if case.model.leader { self.responses.clone() } else { Databag::new() };
        case.model.relations[0].own_application = readable;
    }

    /// hacluster applies the databag of the unit beside its own leader, once enough units have asked.
    pub(super) fn run_hacluster(&mut self, beside: u8) {
        let has_asked = |member: &&mut Member| member.case.model.has_hacluster();
        let asked = hacluster::names(&self.units[&beside].case.model);
        let mut members: Vec<_> = self.units.values_mut().filter(has_asked).collect();
        if members.len() < QUORUM || asked.is_empty() {
            return;
        }
        for member in &mut members {
            member.clustered = true;
        }
        let asked: Vec<_> = asked.keys().filter_map(Host::ip).collect();
        // It deletes only what it is told to.
        let deleted = self.units[&beside].case.relation(HA_ID).own.get("json_delete_resources");
        let is_deleted = |vip: &IpAddr| {
            deleted.is_some_and(|names| names.contains(&hacluster::short_hash(&vip.to_string())))
        };
        self.floating.retain(|vip, _| !is_deleted(vip));
        let holder = self.floating.values().next().copied().unwrap_or(beside);
        self.floating.extend(asked.into_iter().map(|vip| (vip, holder)));
    }

    /// Runs hooks until no databag changes.
    pub(super) fn settle(&mut self) {
        for _ in 0..8 {
            let before = self.databags();
            for unit in self.units.keys().copied().collect::<Vec<_>>() {
                self.hook(unit);
            }
            if self.databags() == before {
                return;
            }
        }
        panic!("the hooks go on changing their databags");
    }

    fn databags(&self) -> Vec<Databag> {
        let relations = self.units.values().flat_map(|member| &member.case.model.relations);
        let own = relations.map(|relation| relation.own.clone());
        own.chain([self.responses.clone(), self.leaders_entries.clone()]).collect()
    }

    /// Where the consumer connects, if its current request has an answer.
    pub(super) fn answer(&self) -> Option<SocketAddr> {
        let response: Value = serde_json::from_str(self.responses.get("response_api")?).unwrap();
        let address = response["address"].as_str()?.parse().unwrap();
        (response["received_hash"].as_str() == Some(&self.port.to_string()))
            .then(|| SocketAddr::new(address, self.port))
    }

    pub(super) fn serves(&self, unit: u8, frontend: SocketAddr) -> bool {
        self.units[&unit].datapath.contains(&frontend)
    }
}
