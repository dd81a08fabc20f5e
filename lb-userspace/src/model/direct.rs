//! What nodes tell each other about direct return, and what tests find out about it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use lb_common::layout::Token;

/// The connections that one entry node hands over, from one frontend to one backend.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Handover {
    /// The address from which the entry node reaches the backend.
    pub entry_node: IpAddr,
    pub frontend: SocketAddr,
    pub backend: SocketAddr,
}

/// What a backend's node must know of an entry node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct EntryNode {
    pub token: Token,
    /// The smallest MTU of its uplinks.
    pub mtu: u16,
}

/// The direct port at which a backend's node takes a [`Handover`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Offer {
    pub port: u16,
    /// Whether it takes new connections. If not, it stays for those that are open.
    pub is_open: bool,
}

/// All that one node tells its peers. Each replaces the last.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Announcement {
    /// Its addresses as an entry node.
    pub entry_nodes: BTreeMap<IpAddr, EntryNode>,
    /// The other entry nodes that it has heard from, and so has made all its offers to.
    pub heard: BTreeSet<IpAddr>,
    pub offers: BTreeMap<Handover, Offer>,
}

/// What the tests of a direct port have found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PathTest {
    /// Packets of up to this length get there, and so do those that must come back.
    Passed { mtu: u16 },
    /// Nothing comes back.
    Unanswered,
    /// The tests fail, but the backend has been in trouble meanwhile, or the port has only just closed.
    Inconclusive,
    /// The backend's host answers as for a closed port, and has done so for some time.
    Closed,
    /// The network drops what this node sends with another's address.
    ClientSourceDropped,
    /// The network drops what the backend's node sends with the frontend's address.
    FrontendSourceDropped,
    /// The tests pass, and yet real clients' handshakes fail.
    ClientsFail,
}

/// The last finding for each handover, and the port that it is about.
pub(crate) type PathTests = BTreeMap<(Handover, u16), PathTest>;
