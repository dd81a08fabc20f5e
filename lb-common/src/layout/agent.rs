//! What passes between the programs and userspace without being stored: commands and captures.

use bytemuck::{Pod, Zeroable};

use super::ConntrackEntry;

/// What an [`AgentCommand`] asks for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[repr(u32)]
pub enum Verb {
    /// Ends an established connection, so that whoever still sends gets a RST.
    Abort = 0,
    /// Deletes a conntrack entry.
    Release = 1,
    /// Creates an established entry, in any free slot. The given state has only flags.
    Insert = 2,
    /// Notes that a peer carries the connection now, and stores the given `client_hop`.
    Refresh = 3,
    /// Copies the pool of the frontend whose number is `slot` to the `POOL_COPY` map, and ignores
    /// `entry`. Without `CAP_SYS_ADMIN`, the agent cannot open an earlier agent's array of pools.
    CopyPool = 4,
    /// Aborts a connection to a local backend if this host has the backend's listener, but no socket
    /// for the connection. A backend behind DNAT or in a VRF has neither, which proves nothing.
    AbortIfNoSocket = 5,
}

/// The argument of the `apilb_command` program, which returns 1 if it did as asked.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct AgentCommand {
    verb: u32,
    /// The slot in which the agent found `entry`.
    pub slot: u32,
    /// The entry to act on. Its state shows whether the slot still has the same connection.
    pub entry: ConntrackEntry,
}

impl AgentCommand {
    /// A command about `entry`, which the agent found in `slot`.
    pub const fn new(verb: Verb, slot: u32, entry: ConntrackEntry) -> Self {
        Self { verb: verb as u32, slot, entry }
    }

    /// The [`Verb::CopyPool`] command for the frontend with this number.
    pub fn copy_pool(frontend: u32) -> Self {
        Self::new(Verb::CopyPool, frontend, ConntrackEntry::zeroed())
    }

    /// The command's verb, or `None` if its bytes name none.
    #[inline]
    pub const fn verb(&self) -> Option<Verb> {
        Some(match self.verb {
            0 => Verb::Abort,
            1 => Verb::Release,
            2 => Verb::Insert,
            3 => Verb::Refresh,
            4 => Verb::CopyPool,
            5 => Verb::AbortIfNoSocket,
            _ => return None,
        })
    }
}

/// The header of a frame that is copied to `apilb trace`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Capture {
    /// When the frame was copied, in nanoseconds of the monotonic clock.
    pub time: u64,
    /// The index of the interface that the frame is on.
    pub interface: u32,
    /// The frame's whole length.
    pub length: u32,
    /// The number of the [`Hook`](crate::counters::Hook) that copied the frame.
    pub hook: u32,
    /// The number of the counter that counts the frame, or [`Self::BEFORE`] or [`Self::PASSED`].
    pub verdict: u32,
}

impl Capture {
    /// The verdict of a frame as it arrived. A second copy with the real verdict follows.
    pub const BEFORE: u32 = 256;
    /// The verdict of a frame that is left to the host after all.
    pub const PASSED: u32 = 257;
    /// How much of a frame is copied: enough for an ICMP error with the headers that it quotes.
    pub const BYTES: usize = 128;
}
