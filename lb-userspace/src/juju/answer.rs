//! Which address a consumer gets: only one that is served, and the same one for as long as it is.

use super::{
    facts::{Facts, Server},
    fleet::Fleet,
    host::Host,
    ledger::Ledger,
    placement::Site,
    response::Refusal,
    translate::front_port,
};
use crate::config::Service;

/// A consumer's need for an address.
pub(super) struct Question<'a> {
    pub services: &'a [Service],
    /// Juju's address of this unit for the purpose.
    pub jujus: &'a str,
    pub earlier: Option<&'a Earlier>,
}

/// The answer that the consumer has.
#[derive(Clone)]
pub(super) struct Earlier {
    pub host: Host,
    /// Whether the consumer has asked for nothing else since.
    pub is_current: bool,
}

#[derive(Clone)]
pub(super) enum Reply {
    Address(Host),
    Refused(Refusal),
    /// The consumer keeps what it has, if anything.
    Unchanged,
    /// The consumer has nothing, until an address is served.
    Withheld,
}

/// Why a shared address cannot be given yet.
enum Delay {
    /// It may take hacluster any time, so the unit's own address stands in.
    NotFloated(String),
    /// The other units are a hook behind.
    NotEverywhere(String),
    Obstacle(String),
}

pub(super) struct Answerer<'a> {
    pub facts: Facts<'a>,
    pub ledger: &'a Ledger,
    pub fleet: &'a Fleet,
    pub site: &'a Site<'a>,
}

impl Answerer<'_> {
    /// The reply, and what a better one waits for.
    pub(super) fn reply(&self, question: &Question) -> (Reply, Option<String>) {
        let Facts { model, options, server, .. } = self.facts;
        if server != Server::Agent {
            return (Reply::Unchanged, None);
        }
        let Some(wanted) = options.shared(model).next() else {
            return (self.fall_back(question, None), None);
        };
        let Some(delay) = self.delay(wanted, question) else {
            return (Reply::Address(wanted.clone()), None);
        };
        let has_it = question.earlier.is_some_and(|earlier| earlier.host == *wanted);
        let reply = match delay {
            Delay::NotEverywhere(_) | Delay::Obstacle(_) if has_it => Reply::Unchanged,
            _ => self.fall_back(question, Some(&delay)),
        };
        let awaited = match delay {
            Delay::NotFloated(awaited) | Delay::NotEverywhere(awaited) => Some(awaited),
            Delay::Obstacle(_) => None,
        };
        (reply, awaited)
    }

    /// What hacluster has yet to do for a host that it is asked to float.
    pub(super) fn awaited_of_hacluster(&self, host: &Host) -> Option<String> {
        let (Facts { model, options, .. }, fleet) = (self.facts, self.fleet);
        if !options.floated(model).contains(host) && !self.ledger.floated.contains(host) {
            return None;
        }
        if !model.has_hacluster() {
            // Whatever now floats an address in `loadbalancer-ips` is the operator's own.
            let is_external = options.loadbalancer_ips.contains(host);
            return (!is_external).then(|| format!("waiting for hacluster to float {host}"));
        }
        if !fleet.any(|report| report.clustered) {
            return Some(format!(
                "waiting for hacluster to float {host}, for which it needs cluster_count units"
            ));
        }
        // Only the word of hacluster's leader counts, and no unit knows which that is.
        let is_floated = self.ledger.floated.contains(host)
            || fleet.all(|report| report.vouches.contains(host))
            || fleet.any(|report| report.holds.contains(host));
        (!is_floated).then(|| format!("waiting for a unit to hold {host}"))
    }

    fn delay(&self, host: &Host, question: &Question) -> Option<Delay> {
        if let Some(awaited) = self.awaited_of_hacluster(host) {
            return Some(Delay::NotFloated(awaited));
        }
        let is_known = self.ledger.is_shared(host);
        if is_known && question.earlier.is_some_and(|it| it.is_current && it.host == *host) {
            return None;
        }
        if let Some(obstacle) = self.site.obstacle(host, question.services) {
            return Some(Delay::Obstacle(obstacle));
        }
        let behind = if is_known || self.facts.model.leader {
            self.fleet.behind(host, &ports(question.services)).join(", ")
        } else {
            "the leader".to_owned()
        };
        (!behind.is_empty())
            .then(|| Delay::NotEverywhere(format!("waiting for {behind} to serve {host}")))
    }

    /// The reply while there is no shared address to give.
    fn fall_back(&self, question: &Question, delay: Option<&Delay>) -> Reply {
        let earlier = question.earlier.map(|earlier| &earlier.host);
        let is_ours = earlier.is_some_and(|host| self.site.own_hosts().contains(host));
        // While one shared address gives way to another, the old one is the best that there is.
        let in_use = self.ledger.answers.iter().map(|(host, _)| host);
        let former = earlier.or_else(|| in_use.clone().find(|host| self.ledger.is_shared(host)));
        match former.filter(|_| !is_ours) {
            Some(host) if self.ledger.is_shared(host) => {
                match delay.map(|_| self.delay(host, question)) {
                    Some(None) => return Reply::Address(host.clone()),
                    Some(Some(Delay::NotEverywhere(_) | Delay::Obstacle(_))) => {
                        return Reply::Unchanged;
                    }
                    None | Some(Some(Delay::NotFloated(_))) => {}
                }
            }
            Some(host) => match self.peer_serves(host, question) {
                Some(true) => return Reply::Address(host.clone()),
                None => return Reply::Unchanged,
                Some(false) => {}
            },
            None => {}
        }

        let own = self.site.own_answer(question.jujus, question.services);
        let own = own.ok_or("no address configured".to_owned());
        let own =
            own.and_then(|own| self.site.obstacle(&own, question.services).map_or(Ok(own), Err));
        let refused = |obstacle: &String| Reply::Refused(Refusal::Obstacle(obstacle.clone()));
        match (own, delay) {
            (Ok(own), None | Some(Delay::NotFloated(_))) => Reply::Address(own),
            (Ok(own), _) if is_ours => Reply::Address(own),
            // Whatever is in the way may be what serves the consumer.
            (Err(_), _) if is_ours && question.earlier.is_some_and(|it| it.is_current) => {
                Reply::Unchanged
            }
            (Err(obstacle), None) => refused(&obstacle),
            (_, Some(Delay::Obstacle(obstacle))) => refused(obstacle),
            _ => Reply::Withheld,
        }
    }

    /// Whether another unit lives and serves this address as its own. `None` if it has yet to say.
    fn peer_serves(&self, host: &Host, question: &Question) -> Option<bool> {
        let (owner, recorded) = (self.fleet.owner(host), self.ledger.owners.get(host));
        match (owner, recorded) {
            (Some((unit, _)), _) if self.facts.sightings.silent.contains(unit) => Some(false),
            (Some((_, report)), _) => report.serves(host, &ports(question.services)),
            (None, Some(unit)) if !self.fleet.has(unit) => Some(false),
            // It may be the address of a unit that still runs an earlier charm.
            (None, _) => self.fleet.failing(|_| true).is_empty().then_some(false),
        }
    }
}

pub(super) fn ports(services: &[Service]) -> Vec<u16> {
    services.iter().map(front_port).collect()
}
