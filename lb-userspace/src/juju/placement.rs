//! Which of this machine's addresses a service gets, and which ports it must leave to others.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    slice,
};

use super::{
    facts::Facts,
    fleet::Fleet,
    host::Host,
    ledger::Ledger,
    memory::Promise,
    source,
    translate::{self, front_port},
};
use crate::config::{APISERVER_PORT, Frontend, NatSource, OwnAddress, Service};

pub(super) struct Site<'a> {
    facts: Facts<'a>,
    /// The unit's addresses as Juju knows them.
    own: Vec<IpAddr>,
    /// The addresses in front of all units, past answers included.
    shared: BTreeSet<IpAddr>,
    /// Those of them that are known to move between the units. Any other may be an appliance's, to
    /// which the backends' replies must not go.
    vips: BTreeSet<IpAddr>,
    /// Whether clients of a shared address may have been led to the unit's own.
    is_led_to: bool,
    is_apiserver_port_answered: bool,
    pub promises: BTreeSet<Promise>,
}

impl<'a> Site<'a> {
    pub(super) fn new(facts: Facts<'a>, ledger: &Ledger, fleet: &Fleet) -> Self {
        let Facts { model, options, machine, .. } = facts;
        let hosts = || options.shared(model).chain(ledger.shared());
        let shared: BTreeSet<_> = hosts().filter_map(Host::ip).collect();
        let moves = |host: &&Host| {
            let was_vip = facts.sources.of(&source()).iter().any(|service| {
                service.nat_source == NatSource::Frontend
                    && addresses(service).any(|address| Some(address) == host.ip())
            });
            options.floated(model).contains(host)
                || ledger.floated.contains(host)
                || was_vip
                || fleet.any(|report| report.holds.contains(host))
        };

        let parse = |text: &String| text.parse::<Host>().ok()?.ip();
        // A cloud's public address is translated before it reaches the machine.
        let further = model.network.ingress.iter().chain([&model.network.public]).filter_map(parse);
        let mut own: Vec<_> = model.network.bind.iter().filter_map(parse).collect();
        own.extend(further.filter(|address| machine.addresses.contains(address)));
        // Juju lists a VIP among the addresses of the machine that holds it.
        let is_steady = |address: &IpAddr| {
            !shared.contains(address) && !options.vips.contains(&(*address).into())
        };
        if own.iter().any(is_steady) {
            own.retain(is_steady);
        }
        let vips = hosts().filter(moves).filter_map(Host::ip).filter(|ip| !own.contains(ip));

        let mut site = Self {
            facts,
            vips: vips.collect(),
            own,
            shared,
            is_led_to: ledger.leads_to_units(),
            is_apiserver_port_answered: ledger.answers.iter().any(|it| it.1 == APISERVER_PORT),
            promises: facts.memory.promises.clone(),
        };
        for (host, port) in &ledger.answers {
            site.promise(host, &[*port]);
        }
        site
    }

    /// The addresses that the unit balances on when nothing is in front of it.
    pub(super) fn base(&self) -> Vec<IpAddr> {
        let listed = &self.facts.options.frontend_addresses;
        if listed.is_empty() {
            self.own.clone()
        } else {
            listed.iter().filter_map(Host::ip).collect()
        }
    }

    /// The own address to give for these services: another, if the usual one is of the wrong family.
    pub(super) fn own_answer(&self, jujus: &str, services: &[Service]) -> Option<Host> {
        let usual = self.in_place_of(jujus);
        let fits = |host: &Host| self.landing(host).is_some_and(|ip| has_family(services, ip));
        let others = self.base().into_iter().map(Host::from);
        usual.clone().into_iter().chain(others).find(fits).or(usual)
    }

    /// The own address to give in place of the one that Juju has for a purpose.
    fn in_place_of(&self, jujus: &str) -> Option<Host> {
        let (base, machine) = (self.base(), self.facts.machine);
        let leads_to_base = |host: &Host| match host.ip() {
            Some(address) if self.own.contains(&address) => base.contains(&address),
            Some(address) if self.shared.contains(&address) => false,
            _ => self.own.first().is_none_or(|first| base.contains(first)),
        };
        let here = base.iter().find(|address| machine.addresses.contains(address));
        let instead = here.or(base.first()).map(|&address| address.into());
        jujus.parse().ok().filter(leads_to_base).or(instead)
    }

    /// All that now means this unit, and no other.
    pub(super) fn current_hosts(&self) -> BTreeSet<Host> {
        let model = self.facts.model;
        let jujus = [model.bind_address(), model.ingress_address(), model.public_address()];
        (jujus.into_iter().filter_map(|address| self.in_place_of(address)))
            .chain(self.own.iter().copied().chain(self.base()).map(Host::from))
            .collect()
    }

    /// The same, and what consumers were given while it did.
    pub(super) fn own_hosts(&self) -> BTreeSet<Host> {
        let promised = self.promises.iter().map(|(host, _)| host.clone());
        self.current_hosts().into_iter().chain(promised).collect()
    }

    /// The address at which a host's clients arrive here. A name, or a cloud's public address, leads
    /// to the unit's main one.
    pub(super) fn landing(&self, host: &Host) -> Option<IpAddr> {
        let base = self.base();
        let is_known = |ip: &IpAddr| [&base, &self.own].iter().any(|list| list.contains(ip));
        let promised = self.promises.iter().find(|(promised, _)| promised == host);
        (host.ip().filter(|address| is_known(address) || self.shared.contains(address)))
            .or(promised.map(|(_, frontend)| frontend.ip()))
            .or_else(|| self.main_address())
    }

    fn main_address(&self) -> Option<IpAddr> {
        let (base, ingress) = (self.base(), self.facts.model.ingress_address().parse().ok());
        ingress.filter(|address| base.contains(address)).or(base.first().copied())
    }

    /// Notes that consumers have `host`, if it is one of the unit's own.
    pub(super) fn promise(&mut self, host: &Host, ports: &[u16]) {
        if let Some(address) = self.landing(host).filter(|_| self.own_hosts().contains(host)) {
            self.promises.extend(ports.iter().map(|&port| (host.clone(), (address, port).into())));
        }
    }

    /// Goes on serving the unit's own addresses where nginx did, whatever consumers were given.
    pub(super) fn inherit(&mut self, service: &Service) {
        let port = front_port(service);
        if self.facts.sightings.nginx_ports.contains(&port) {
            let own = self.own.iter().filter(|&&ip| has_family(slice::from_ref(service), ip));
            self.promises.extend(own.map(|&ip| (ip.into(), (ip, port).into())));
        }
    }

    /// Why the clients of `host` cannot be served here, for services that [`translate`] made.
    pub(super) fn obstacle(&self, host: &Host, services: &[Service]) -> Option<String> {
        let Some(address) = self.landing(host) else {
            return Some("the unit has no IP address to balance on; set frontend-addresses".into());
        };
        if !has_family(services, address) {
            return Some(format!("no backend has the address family of {address}"));
        }
        // An appliance forwards to the unit's own address.
        let may_be_appliance = self.shared.contains(&address) && !self.vips.contains(&address);
        let behind = self.main_address().filter(|_| may_be_appliance);
        let mut addresses = behind.into_iter().chain([address]);
        addresses.find_map(|ip| services.iter().find_map(|service| self.obstacle_at(service, ip)))
    }

    fn obstacle_at(&self, service: &Service, address: IpAddr) -> Option<String> {
        let port = front_port(service);
        let frontend = SocketAddr::new(address, port);
        let alone = Service::new(service.name.clone(), vec![Frontend::Exact(frontend)], Vec::new());
        if let Err(error) = self.facts.sources.check_frontends(&source(), &alone) {
            return Some(format!("{error:#}"));
        }
        let served = self.facts.sources.of(&source());
        let is_in_use = (self.is_bound(frontend) || self.is_led_to)
            && served.iter().any(|service| service.claims(Frontend::Exact(frontend)));
        // A server that turns up on the apiservers' own port is one that joins or leaves.
        let is_tolerated = port == APISERVER_PORT && self.is_apiserver_port_answered;
        let user = self.other_user(service, address, self.own.contains(&address));
        let advice =
            if self.vips.contains(&address) { "" } else { "; a VIP (ha-cluster-vip) solves that" };
        user.filter(|_| !is_in_use && !is_tolerated)
            .map(|user| format!("port {port} of {address} is used by {user}{advice}"))
    }

    /// Whether consumers may have been given this very frontend.
    fn is_bound(&self, frontend: SocketAddr) -> bool {
        self.shared.contains(&frontend.ip()) || self.promises.iter().any(|(_, it)| *it == frontend)
    }

    /// The backends on this machine that have the front port.
    fn colocated(&self, service: &Service) -> Vec<IpAddr> {
        let same_port = service.addresses().filter(|backend| backend.port() == front_port(service));
        let is_here =
            |ip: &IpAddr| self.own.contains(ip) || self.facts.machine.addresses.contains(ip);
        same_port.map(|backend| backend.ip()).filter(is_here).collect()
    }

    /// What else has the port, unless that is a backend.
    fn other_user(&self, service: &Service, address: IpAddr, is_own: bool) -> Option<&'static str> {
        let user = self.facts.machine.user_of((address, front_port(service)).into(), is_own);
        user.filter(|_| self.colocated(service).is_empty())
    }

    /// Whether the address is left to a local apiserver. Its own clients would otherwise reach
    /// backends whose certificates lack that address.
    pub(super) fn is_left_to_apiserver(&self, service: &Service, address: IpAddr) -> bool {
        let (port, colocated) = (front_port(service), self.colocated(service));
        let is_own = self.own.contains(&address) || colocated.contains(&address);
        let has_server = !colocated.is_empty()
            || (port == APISERVER_PORT && self.other_user(service, address, is_own).is_some());
        is_own && has_server && !self.is_bound((address, port).into())
    }

    /// The service on its addresses: one for the VIPs, whose connections move with them, and one for
    /// the rest. `notes` gets each other user of a port.
    pub(super) fn place(
        &self,
        service: &Service,
        with_base: bool,
        notes: &mut Vec<String>,
    ) -> Vec<Service> {
        let (port, Facts { options, machine, .. }) = (front_port(service), self.facts);
        let promised = self.promises.iter().map(|(_, frontend)| frontend);
        let mut wanted = self.shared.clone();
        wanted.extend(promised.filter(|it| it.port() == port).map(SocketAddr::ip));
        if with_base || !options.frontend_addresses.is_empty() {
            wanted.extend(self.base());
        }
        wanted.retain(|&address| {
            if let Some(obstacle) = self.obstacle_at(service, address) {
                notes.push(obstacle);
                return false;
            }
            // An address from `frontend-addresses` may be the machine's own, or floated to it.
            let may_be_own = self.own.contains(&address)
                || (machine.addresses.contains(&address) && !self.shared.contains(&address));
            let user = self.other_user(service, address, may_be_own);
            notes.extend(
                user.map(|user| format!("port {port} of {address} is also used by {user}")),
            );
            !self.is_left_to_apiserver(service, address)
        });

        let (vips, fixed) = wanted.into_iter().partition(|address| self.vips.contains(address));
        let mut placed = Vec::<Service>::new();
        let groups: [(_, Vec<_>); 2] = [(NatSource::Frontend, vips), (NatSource::Node, fixed)];
        for (nat_source, addresses) in groups.into_iter().filter(|(_, list)| !list.is_empty()) {
            let served = self.facts.sources.of(&source());
            let exact = |address| Frontend::Exact(SocketAddr::new(address, port));
            // Behind a VIP, the kubelet does not need its own apiserver's address to fail over.
            let is_strict = options.strict_own_address
                && !with_base
                && self.colocated(service).iter().any(|it| addresses.contains(it));
            placed.push(Service {
                own_address: if is_strict { OwnAddress::Strict } else { OwnAddress::Fallback },
                name: translate::placed_name(&service.name, nat_source, served, &placed),
                frontends: addresses.into_iter().map(exact).collect(),
                nat_source,
                forwarding: options.forwarding,
                allow: (!options.allow.is_empty()).then(|| options.allow.clone()),
                ..service.clone()
            });
        }
        placed
    }

    /// Whether the clients of `host` are served by `placed`. `None` if they could be, and are not.
    pub(super) fn serves(
        &self,
        host: &Host,
        service: &Service,
        placed: &[Service],
    ) -> Option<bool> {
        if self.obstacle(host, slice::from_ref(service)).is_some() {
            return Some(false);
        }
        let address = self.landing(host)?;
        let frontend = Frontend::Exact(SocketAddr::new(address, front_port(service)));
        // A shared name leads to one unit, whose own apiserver then serves it.
        let is_apiservers =
            !self.own_hosts().contains(host) && self.is_left_to_apiserver(service, address);
        (is_apiservers || placed.iter().any(|service| service.claims(frontend))).then_some(true)
    }
}

/// Whether each service may have a backend for the clients of `address`.
fn has_family(services: &[Service], address: IpAddr) -> bool {
    services.iter().all(|service| {
        service.backends.is_empty()
            || service.has_look_ups()
            || service.addresses().any(|backend| backend.is_ipv4() == address.is_ipv4())
    })
}

/// The addresses of a placed service.
pub(super) fn addresses(service: &Service) -> impl Iterator<Item = IpAddr> {
    service.frontends.iter().filter_map(|frontend| match frontend {
        Frontend::Exact(frontend) => Some(frontend.ip()),
        Frontend::Everywhere(_) => None,
    })
}
