//! What to serve, and what to answer. Pure.

use std::{collections::BTreeSet, mem, slice};

use super::{
    answer::{self, Answerer, Question, Reply},
    claims::{Claim, Claims, Owners},
    decision::Decision,
    facts::{Facts, Server},
    fleet::{Fleet, Report, UnitState},
    hacluster,
    host::{Endpoint, Host},
    ledger::Ledger,
    legacy,
    model::{APISERVER, LOADBALANCER, WEBSITE},
    placement::Site,
    response::Refusal,
    source,
    translate::{self, front_port},
};
use crate::config::Service;

/// A decision in the making.
struct Provider<'a> {
    facts: Facts<'a>,
    ledger: Ledger,
    fleet: Fleet,
    site: Site<'a>,
    owners: Owners,
    /// The services that have their ports, not yet placed on addresses.
    granted: Vec<Service>,
    /// Services that stay as they were last placed.
    kept: Vec<Service>,
    /// What this unit's databags tell consumers after the hook.
    given: BTreeSet<Endpoint>,
    awaited: BTreeSet<String>,
    problems: Vec<String>,
}

pub(super) fn decide(facts: Facts) -> Decision {
    let Facts { model, options, sightings, .. } = facts;
    let ledger = facts.ledger.clone();
    let mut memory = facts.memory.clone();
    memory.network = model.network.clone();
    memory.asked_early = hacluster::asked_early(facts);
    let fleet = Fleet::new(model, &sightings.silent, observe(facts, &ledger, &memory.asked_early));
    let site = Site::new(facts, &ledger, &fleet);
    let Claims { requests: mut claims, legacy, kept, owners, problems } = Claims::read(facts);
    let (granted, given, awaited) = Default::default();
    let mut provider =
        Provider { facts, ledger, fleet, site, owners, granted, kept, given, awaited, problems };

    for claim in &mut claims {
        provider.settle(claim);
    }
    if let Some(service) = legacy
        && let Err(obstacle) = provider.grant(&[service], APISERVER)
    {
        provider.problems.push(format!("refused {APISERVER}: {obstacle}"));
    }
    let announcements = provider.announce(&claims);
    if let Some(wanted) = options.shared(model).next() {
        let awaited = provider.answerer().awaited_of_hacluster(wanted);
        provider.awaited.extend(awaited);
    }
    if model.leader {
        provider.record();
    }
    provider.await_holders();
    provider.granted.iter().for_each(|service| provider.site.inherit(service));
    provider.site.promises.retain(|(_, frontend)| provider.owners.has(frontend.port()));

    let mut notes = Vec::new();
    let services = provider.place(&[], &mut notes);
    memory.lacks = provider.report(&services);
    notes.retain(|note| !memory.lacks.contains(note));
    let Provider { ledger, fleet, site, owners, granted, kept, given, awaited, problems, .. } =
        provider;
    let base = site.base();
    memory.promises = site.promises;
    memory.ledger = (!ledger.is_guess).then(|| ledger.clone());
    Decision {
        has_endpoints: granted.iter().chain(&kept).any(|service| !service.backends.is_empty()),
        in_use: ledger.answers.union(&given).cloned().collect(),
        services,
        base,
        claims,
        announcements,
        owners,
        ledger,
        fleet,
        memory,
        awaited,
        problems,
        notes,
    }
}

/// The part of this unit's report that no decision changes.
fn observe(facts: Facts, ledger: &Ledger, asked_early: &BTreeSet<Host>) -> Report {
    let Facts { model, options, machine, sightings, .. } = facts;
    let is_held = |host: &&Host| {
        host.ip().map_or(sightings.names_here.contains(host), |ip| machine.addresses.contains(&ip))
    };
    let clustered = hacluster::is_clustered(model);
    // Pacemaker finds no interface for a VIP that is on no subnet of the machine.
    let can_float = |host: &&Host| clustered && host.ip().is_none_or(|ip| machine.is_on_link(ip));
    Report {
        holds: options.shared(model).chain(ledger.shared()).filter(is_held).cloned().collect(),
        clustered,
        vouches: asked_early.iter().filter(can_float).cloned().collect(),
        ..Report::default()
    }
}

impl Provider<'_> {
    fn answerer(&self) -> Answerer<'_> {
        Answerer { facts: self.facts, ledger: &self.ledger, fleet: &self.fleet, site: &self.site }
    }

    /// Finds the reply, and binds the unit to the address that the consumer has after it.
    fn ask(&mut self, question: &Question) -> Reply {
        let ports = answer::ports(question.services);
        if let Some(earlier) = question.earlier.filter(|earlier| earlier.is_current) {
            self.site.promise(&earlier.host, &ports);
        }
        let (reply, awaited) = self.answerer().reply(question);
        self.awaited.extend(awaited);
        let host = match &reply {
            Reply::Address(host) => Some(host),
            Reply::Unchanged => question.earlier.map(|earlier| &earlier.host),
            Reply::Refused(_) | Reply::Withheld => None,
        };
        if let Some(host) = host {
            self.site.promise(host, &ports);
            self.given.extend(ports.iter().map(|&port| (host.clone(), port)));
        }
        reply
    }

    /// Grants a request whole or not at all. Only the leader answers it, and so only the leader
    /// refuses it for an obstacle on its own machine.
    fn settle(&mut self, claim: &mut Claim) {
        let (model, origin) = (self.facts.model, claim.origin());
        let before = (self.site.promises.clone(), self.given.clone());
        let mut settle = |services: &Vec<Service>| {
            self.owners.check(services, &origin).map_err(Refusal::Obstacle)?;
            let jujus = if claim.public { model.public_address() } else { model.bind_address() };
            let question = Question { services, jujus, earlier: claim.earlier.as_ref() };
            let reply = if model.leader { self.ask(&question) } else { Reply::Unchanged };
            if let Reply::Refused(refusal) = reply {
                return Err(refusal);
            }
            let is_placed = self.grant(services, &origin).map_err(Refusal::Obstacle)?;
            Ok(if is_placed { reply } else { Reply::Unchanged })
        };
        match claim.outcome.as_ref().map_err(Refusal::clone).and_then(&mut settle) {
            Ok(reply) => claim.reply = reply,
            Err(refusal) => {
                (self.site.promises, self.given) = before;
                self.owners.give_up(&origin);
                self.problems.push(format!("refused {origin}: {}", refusal.message()));
                if self.facts.server == Server::Agent {
                    claim.reply = Reply::Refused(refusal.clone());
                }
                claim.outcome = Err(refusal);
            }
        }
    }

    /// Gives the services their ports. Returns `false` if they exceed a limit now, and stay as they were.
    fn grant(&mut self, services: &[Service], origin: &str) -> Result<bool, String> {
        self.owners.check(services, origin)?;
        // The agent would refuse all requests together.
        let trial =
            self.facts.sources.clone().replace(&source(), self.place(services, &mut Vec::new()));
        let Err(error) = trial else {
            self.owners.take(services, origin);
            self.granted.extend_from_slice(services);
            return Ok(true);
        };
        let mut earlier = self.facts.sources.of(&source()).to_vec();
        earlier.retain(|part| services.iter().any(|it| it.name == translate::plain_name(part)));
        if earlier.is_empty() {
            return Err(format!("{error:#}"));
        }
        self.problems.push(format!("{origin} stays as it was: {error:#}"));
        self.owners.take(&earlier, origin);
        self.kept.extend(earlier);
        Ok(false)
    }

    /// All services on their addresses, with `more` as if they were granted.
    fn place(&self, more: &[Service], notes: &mut Vec<String>) -> Vec<Service> {
        let Facts { model, options, .. } = self.facts;
        let is_vip = |host: &Host| host.ip().is_some() && options.floated(model).contains(host);
        let is_behind_vip = options.shared(model).next().is_some_and(is_vip)
            && self.fleet.any(|report| report.clustered)
            && !self.ledger.floated.is_empty()
            && !self.ledger.leads_to_units();
        let granted = self.granted.iter().chain(more);
        let placed = granted.flat_map(|service| self.site.place(service, !is_behind_vip, notes));
        self.kept.iter().cloned().chain(placed).collect()
    }

    /// What each `website` and `loadbalancer` relation is to be told anew, by its id.
    fn announce(&mut self, claims: &[Claim]) -> Vec<(u32, Endpoint)> {
        let (Facts { model, options, .. }, mut announcements) = (self.facts, Vec::new());
        for relation in model.relations(WEBSITE).chain(model.relations(LOADBALANCER)) {
            let port = legacy::port(relation, options, claims);
            let service = self.granted.iter().find(|service| front_port(service) == port).cloned();
            let Some(service) = service else { continue };
            let earlier = legacy::earlier(relation, port);
            let question = Question {
                services: slice::from_ref(&service),
                jujus: legacy::jujus_address(relation, model),
                earlier: earlier.as_ref(),
            };
            if let Reply::Address(host) = self.ask(&question) {
                announcements.push((relation.id, (host, port)));
            }
        }
        announcements
    }

    /// Notes each answer that is on no machine. Consumers keep it, since it may come back at any time.
    fn await_holders(&mut self) {
        for (host, _) in self.ledger.answers.union(&self.given) {
            let is_held = self.fleet.any(|report| report.holds.contains(host));
            if self.facts.sightings.unheld.contains(host) && !is_held {
                self.awaited.insert(format!("waiting for a unit to hold {host}"));
            }
        }
    }

    /// The leader's part: writes what consumers have now into the ledger.
    fn record(&mut self) {
        let (Facts { model, options, .. }, own) = (self.facts, self.site.own_hosts());
        let is_kept = |(_, port): &&Endpoint| self.kept.iter().any(|it| front_port(it) == *port);
        let answers: BTreeSet<_> =
            self.ledger.answers.iter().filter(is_kept).chain(&self.given).cloned().collect();
        let hosts: BTreeSet<_> = answers.iter().map(|(host, _)| host).collect();
        let is_floated = |host: &Host| {
            options.floated(model).contains(host)
                && self.answerer().awaited_of_hacluster(host).is_none()
        };
        let floated: Vec<_> =
            hosts.iter().filter(|host| is_floated(host)).map(|&it| it.clone()).collect();
        let owner = |host: &Host| {
            let peer = self.fleet.owner(host).map(|(unit, _)| unit.to_owned());
            let ours = own.contains(host).then(|| model.unit.clone());
            ours.or(peer).or_else(|| self.ledger.owners.get(host).cloned())
        };
        let owners = hosts.iter().filter_map(|&host| Some((host.clone(), owner(host)?))).collect();

        let ledger = &mut self.ledger;
        if mem::take(&mut ledger.is_guess) {
            ledger.floated.retain(|host| hosts.contains(host));
        }
        ledger.floated.extend(floated);
        let external = options.loadbalancer_ips.iter().filter(|host| hosts.contains(host));
        ledger
            .external
            .extend(external.filter(|host| !options.floated(model).contains(host)).cloned());
        ledger.resources = hacluster::names(model);
        (ledger.owners, ledger.answers) = (owners, answers);
    }

    /// Completes this unit's report. Returns why it does not serve what consumers may use.
    fn report(&mut self, placed: &[Service]) -> Vec<String> {
        let (Facts { model, options, server, sightings, .. }, site) = (self.facts, &self.site);
        let (report, mut lacks) = (&mut self.fleet.report, BTreeSet::new());
        report.own = site.current_hosts();
        // Without its agent, the datapath goes on with what it had.
        let previous = Report::previous(model).filter(|_| sightings.is_forwarding);
        for service in self.granted.iter().filter(|_| server != Server::Nginx) {
            let port = front_port(service);
            let own = site.own_answer(model.bind_address(), slice::from_ref(service));
            let wanted = options.shared(model).next().cloned().or(own);
            let needed: BTreeSet<_> = wanted.iter().chain(self.ledger.shared()).cloned().collect();
            for host in needed.union(&site.own_hosts()) {
                let endpoint = (host.clone(), port);
                let serves = if server == Server::Agent {
                    site.serves(host, service, placed)
                } else {
                    Some(previous.as_ref().is_some_and(|it| it.serves.contains(&endpoint)))
                };
                match serves {
                    Some(true) => report.serves.insert(endpoint),
                    Some(false) => report.lacks.insert(endpoint),
                    None => false,
                };
                let is_promised =
                    site.promises.iter().any(|(to, it)| to == host && it.port() == port);
                if is_promised || needed.contains(host) {
                    lacks.extend(site.obstacle(host, slice::from_ref(service)));
                }
            }
        }
        report.state = match server {
            Server::Agent if lacks.is_empty() => UnitState::Serving,
            Server::Nginx => UnitState::Nginx,
            _ => UnitState::Lacking,
        };
        lacks.into_iter().collect()
    }
}
