//! TCP conntrack: what one segment means for a connection.
//!
//! The tracker only watches, and the endpoints judge each segment for themselves. So the rules guard
//! the conntrack entry: an off-path sender must not be able to establish it, nor to end it unless
//! both endpoints then stay silent for minutes.

mod mode;
mod segment;
mod state;
#[cfg(test)]
mod tests;
mod tracker;

pub use mode::Mode;
pub use segment::{Side, SynReply, TcpFields, TcpFlags};
pub use state::{Phase, State, StateFlags};
pub use tracker::{SeqState, Tracker};

#[expect(deprecated, reason = "their released paths")]
pub use crate::released::{Answer, Control, Flags, Marks, Track};
