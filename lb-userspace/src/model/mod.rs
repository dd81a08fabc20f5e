//! The plain data that the layers above exchange: services, backends, connections and the status.

pub mod applied;
pub mod connection;
pub mod health;
pub mod sources;
pub mod status;

use std::{collections::BTreeMap, net::SocketAddr};

/// A backend is counted apart for each service that lists it.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct BackendKey {
    pub service: u64,
    pub address: SocketAddr,
}

/// The addresses that each DNS or `EndpointSlice` look-up last found.
pub type Answers = BTreeMap<String, Vec<SocketAddr>>;
