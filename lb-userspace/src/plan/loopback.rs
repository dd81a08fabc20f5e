//! The loopback frontends that would take an apiserver's connections to itself.

use std::{collections::BTreeMap, fmt, net::SocketAddr};

use super::exact_frontends;
use crate::{
    config::Name,
    host::{Host, Route},
    model::sources::Sources,
};

/// By their frontends.
pub(crate) type Conflicts = BTreeMap<SocketAddr, Conflict>;

/// A loopback frontend on the port of a backend on this host.
///
/// An apiserver calls itself there, with a token and a certificate that no other one knows.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Conflict {
    pub source: Name,
    frontend: SocketAddr,
    backend: SocketAddr,
}

impl Conflict {
    pub(crate) const HELP: &str = "give the frontend another port, such as 7445";

    /// Each such frontend of these services.
    ///
    /// Those that are `known` hold while the host has the backend's address. An apiserver leaves the
    /// `EndpointSlices` when it restarts, and could not come back without its own port.
    pub(crate) fn find(sources: &Sources, host: &Host, known: &Conflicts) -> Conflicts {
        let is_local =
            |address| host.has_address(address) || host.route(address) == Some(Route::Local);
        let mut conflicts = BTreeMap::new();
        for owned in sources.iter() {
            for frontend in exact_frontends(owned.service).filter(|it| it.ip().is_loopback()) {
                let listed = sources.iter().flat_map(|other| other.service.addresses());
                let mut backends = listed.chain(known.get(&frontend).map(|it| it.backend));
                let backend = backends.find(|it| it.port() == frontend.port() && is_local(it.ip()));
                let source = owned.source.clone();
                conflicts
                    .extend(backend.map(|backend| (frontend, Self { source, frontend, backend })));
            }
        }
        conflicts
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { frontend, backend, .. } = self;
        write!(
            out,
            "the frontend {frontend} has the port of the backend {backend} on this host, whose own loopback client must reach only itself"
        )
    }
}
