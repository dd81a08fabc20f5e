//! Changes single connections. The kernel does it for us, since only the programs may change a state.

use anyhow::Result;
use aya::maps::{HashMap, MapError};
use lb_common::{
    layout::{Command, Connection},
    net::Tuple,
};

use super::Datapath;
use crate::plan::BackendKey;

impl Datapath {
    /// The slot that has `tuple`, if any.
    pub fn slot_of(&self, tuple: &Tuple) -> Result<Option<u32>> {
        let index: HashMap<_, Tuple, u32> = self.programs.map("INDEX")?.try_into()?;
        match index.get(tuple, 0) {
            Ok(link) => Ok(Some(link >> 1)),
            Err(MapError::KeyNotFound) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Ends the connection that was found in `slot`, and says whether it was still established.
    pub fn abort(&mut self, slot: u32, connection: Connection) -> Result<bool> {
        self.programs.command(&Command { verb: Command::ABORT, slot, connection })
    }

    /// Forgets it, and says whether it was still there.
    pub fn release(&mut self, slot: u32, connection: Connection) -> Result<bool> {
        self.programs.command(&Command { verb: Command::RELEASE, slot, connection })
    }

    /// Notes that a peer carries it, and stores its client's hop.
    pub fn refresh(&mut self, slot: u32, connection: Connection) -> Result<bool> {
        self.programs.command(&Command { verb: Command::REFRESH, slot, connection })
    }

    /// Enters an established connection, and says whether there was room. Its state has only flags.
    pub fn insert(&mut self, backend: BackendKey, connection: Connection) -> Result<bool> {
        let connection = Connection { backend: self.backends.reserve(backend)?, ..connection };
        self.programs.command(&Command { verb: Command::INSERT, slot: 0, connection })
    }
}
