//! The plain data that the layers above exchange: services, backends, connections and the status.

pub(crate) mod applied;
pub(crate) mod connection;
pub(crate) mod direct;
pub(crate) mod health;
pub(crate) mod sources;
pub(crate) mod status;
pub(crate) mod vip;

use std::{collections::BTreeMap, net::SocketAddr};

/// A backend is counted apart for each service that lists it.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct BackendKey {
    pub service: u64,
    pub address: SocketAddr,
}

/// The addresses that each DNS or `EndpointSlice` look-up last found.
pub(crate) type Answers = BTreeMap<String, Vec<SocketAddr>>;
