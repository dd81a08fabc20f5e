//! All that a hook has found out, from which it decides.

use std::{collections::BTreeSet, path::Path};

use super::{host::Host, ledger::Ledger, memory::Memory, model::Model, options::Options};
use crate::{host::machine::Machine, model::sources::Sources};

#[derive(Clone, Copy)]
pub(super) struct Facts<'a> {
    pub model: &'a Model,
    pub options: &'a Options,
    pub machine: &'a Machine,
    /// The services that the agent has, or that are stored for the next one.
    pub sources: &'a Sources,
    pub memory: &'a Memory,
    pub ledger: &'a Ledger,
    pub sightings: &'a Sightings,
    /// A file with a client certificate and its key, for probing apiservers.
    pub certificate: Option<&'a Path>,
    pub server: Server,
}

/// What becomes of the services that the hook decides on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Server {
    /// The agent puts them in the datapath. Only then does any answer change.
    Agent,
    /// They wait for an agent.
    Nobody,
    /// Nothing: the old charm's nginx goes on serving.
    Nginx,
}

/// What the network and the machine show, and Juju does not tell.
#[derive(Default)]
pub(super) struct Sightings {
    /// The other units whose machine is silent. Juju keeps them until the operator removes them.
    pub silent: BTreeSet<String>,
    /// The VIPs and `frontend-addresses` at which no machine answers.
    pub unheld: BTreeSet<Host>,
    /// The shared names that resolve to this machine.
    pub names_here: BTreeSet<Host>,
    /// Whether a datapath is attached here, with or without its agent.
    pub is_forwarding: bool,
    /// The ports on which the old charm's nginx serves every address, until apilb first does.
    pub nginx_ports: BTreeSet<u16>,
}
