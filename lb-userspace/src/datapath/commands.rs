//! Changes single connections. The kernel does it for us, since only the programs may change a state.

use anyhow::Result;
use aya::maps::{Array, HashMap, MapError};
use lb_common::{
    layout::{Command, Connection},
    net::Tuple,
};

use super::Datapath;
use crate::model::BackendKey;

impl Datapath {
    /// The connection that has `tuple`, in any phase, and its slot.
    pub fn find(&self, tuple: &Tuple) -> Result<Option<(u32, Connection)>> {
        let index: HashMap<_, Tuple, u32> = self.programs.map("INDEX")?.try_into()?;
        let slot = match index.get(tuple, 0) {
            Err(MapError::KeyNotFound) => return Ok(None),
            link => link? >> 1,
        };
        let table: Array<_, Connection> = self.programs.map("CONNECTIONS")?.try_into()?;
        let found = table.get(&slot, 0)?;
        Ok((found.state.is_occupied() && found.tuples.contains(tuple)).then_some((slot, found)))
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
