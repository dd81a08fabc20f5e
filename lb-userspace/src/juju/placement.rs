//! Which of this machine's addresses a service gets, and which ports it must leave to others.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use super::{
    model::Model,
    options::{Host, Options},
    translate::{APISERVER_PORT, front_port},
};
use crate::{
    config::{Frontend, Name, NatSource, Service},
    host::machine::Machine,
};

pub(super) struct Site<'a> {
    machine: &'a Machine,
    /// Where frontends go.
    addresses: Vec<IpAddr>,
    /// The unit's own addresses, as against floating ones.
    own: Vec<IpAddr>,
    vips: Vec<IpAddr>,
    /// The services that were granted before.
    incumbents: &'a BTreeSet<Name>,
}

impl<'a> Site<'a> {
    /// Only an address that floats can take its connections along.
    pub(super) fn nat_source(&self, frontends: &[Frontend]) -> NatSource {
        let floats = |frontend: &Frontend| matches!(frontend, Frontend::Exact(address) if self.vips.contains(&address.ip()));
        if frontends.iter().all(floats) { NatSource::Frontend } else { NatSource::Node }
    }

    pub(super) fn new(
        model: &Model,
        options: &Options,
        machine: &'a Machine,
        incumbents: &'a BTreeSet<Name>,
    ) -> Self {
        let ips = |hosts: &[Host]| hosts.iter().filter_map(Host::ip).collect::<Vec<_>>();
        let vips = if model.has_hacluster() { ips(&options.vips) } else { Vec::new() };
        let parse = |text: &String| text.parse::<Host>().ok()?.ip();
        // A cloud's public address is translated before it reaches the machine.
        let further =
            model.ingress_addresses.iter().chain([&model.public_address]).filter_map(parse);
        let mut own: Vec<_> = model
            .bind_addresses
            .iter()
            .filter_map(parse)
            .chain(further.filter(|ip| machine.addresses.contains(ip)))
            .collect();
        own.retain(|address| !vips.contains(address));

        let mut addresses = [ips(&options.frontend_addresses), vips.clone(), own.clone()]
            .into_iter()
            .find(|list| !list.is_empty())
            .unwrap_or_default();
        addresses.sort_unstable();
        addresses.dedup();
        Self { machine, addresses, own, vips, incumbents }
    }

    /// The frontends for a service that [`translate`](super::translate) made, perhaps none.
    ///
    /// `answered` is the address that its consumer is given, if this unit knows it. `notes` gets
    /// each other user of a port that is no reason to refuse.
    pub(super) fn frontends(
        &self,
        service: &Service,
        answered: Option<&str>,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Frontend>, String> {
        if self.addresses.is_empty() {
            return Err(
                "the unit has no IP address to balance on; set frontend-addresses".to_owned()
            );
        }
        let port = front_port(service);
        let is_here = |ip| self.own.contains(&ip) || self.machine.addresses.contains(&ip);
        let on_same_port = service.addresses().filter(|backend| backend.port() == port);
        let colocated: Vec<_> =
            on_same_port.map(|backend| backend.ip()).filter(|&ip| is_here(ip)).collect();
        // A server that turns up on the apiservers' own port is one that joins or leaves, and
        // refusing would cut the cluster off until the next hook.
        let tolerates = port == APISERVER_PORT && self.incumbents.contains(&service.name);

        let mut frontends = Vec::new();
        for &address in &self.addresses {
            let frontend = SocketAddr::new(address, port);
            let is_own = self.own.contains(&address) || colocated.contains(&address);
            let user =
                |is_own| self.machine.user_of(frontend, is_own).filter(|_| colocated.is_empty());
            if let Some(user) = user(is_own).filter(|_| !tolerates) {
                return Err(format!(
                    "port {port} of {address} is used by {user}; a VIP (ha-cluster-vip) solves that"
                ));
            }
            // An address from `frontend-addresses` may be the machine's own, or floated to it.
            let may_be_own = is_own || (is_here(address) && !self.vips.contains(&address));
            notes.extend(
                user(may_be_own)
                    .map(|user| format!("port {port} of {address} is also used by {user}")),
            );

            // Other clients of an apiserver's own address would reach backends whose certificates lack it.
            let is_apiservers = is_own && (!colocated.is_empty() || user(is_own).is_some());
            if !is_apiservers
                || answered.and_then(|answered| answered.parse().ok()) == Some(address)
            {
                frontends.push(Frontend::Exact(frontend));
            }
        }
        Ok(frontends)
    }
}
