//! Which of this machine's addresses a service gets, and which ports it must leave to others.

use std::net::{IpAddr, SocketAddr};

use super::{
    machine::Machine,
    model::Model,
    options::{Host, Options},
    translate::APISERVER_PORT,
};
use crate::config::{Frontend, Service};

pub struct Site<'a> {
    machine: &'a Machine,
    /// Where frontends go.
    addresses: Vec<IpAddr>,
    /// The unit's own addresses, as against floating ones.
    own: Vec<IpAddr>,
    /// What we serve now.
    current: &'a [Service],
}

impl<'a> Site<'a> {
    pub fn new(
        model: &Model,
        options: &Options,
        machine: &'a Machine,
        current: &'a [Service],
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

        let mut addresses = [ips(&options.frontend_addresses), vips, own.clone()]
            .into_iter()
            .find(|list| !list.is_empty())
            .unwrap_or_default();
        addresses.sort_unstable();
        addresses.dedup();
        Self { machine, addresses, own, current }
    }

    /// The frontends for a service that [`translate`](super::translate) made, perhaps none.
    ///
    /// `answered` is the address that its consumer is given, if this unit knows it.
    pub fn frontends(
        &self,
        service: &Service,
        answered: Option<&str>,
    ) -> Result<Vec<Frontend>, String> {
        if self.addresses.is_empty() {
            return Err(
                "the unit has no IP address to balance on; set frontend-addresses".to_owned()
            );
        }
        let port = service.frontends[0].port();
        let is_here = |ip| self.own.contains(&ip) || self.machine.addresses.contains(&ip);
        let on_same_port = || service.addresses().filter(|backend| backend.port() == port);
        let colocated: Vec<_> =
            on_same_port().map(|backend| backend.ip()).filter(|&ip| is_here(ip)).collect();

        let mut frontends = Vec::new();
        for &address in &self.addresses {
            let frontend = SocketAddr::new(address, port);
            let is_own = self.own.contains(&address) || colocated.contains(&address);
            if colocated.is_empty() {
                // A server that turns up on the apiservers' own port is one that joins or leaves,
                // and refusing would cut the cluster off until the next hook.
                let is_backend_in_passing = port == APISERVER_PORT
                    && on_same_port().next().is_some()
                    && self.is_serving(frontend);
                if let Some(user) =
                    self.machine.user_of(frontend, is_own).filter(|_| !is_backend_in_passing)
                {
                    return Err(format!(
                        "port {port} of {address} is used by {user}; a VIP (ha-cluster-vip) solves that"
                    ));
                }
            } else if is_own && answered.and_then(|answered| answered.parse().ok()) != Some(address)
            {
                // Its clients would reach other backends, whose certificates lack this address.
                continue;
            }
            frontends.push(Frontend::Exact(frontend));
        }
        Ok(frontends)
    }

    fn is_serving(&self, frontend: SocketAddr) -> bool {
        self.current.iter().any(|service| service.frontends.contains(&Frontend::Exact(frontend)))
    }
}
