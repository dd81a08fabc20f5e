//! The conntrack table: an array of slots, a hash index over both tuples of each entry, and a queue
//! of the slots that may be used again.
//!
//! A slot's state word decides every race. The CPU that swaps it from one phase to another adjusts
//! the counts for that transition, and the CPU that makes it `Busy` owns the slot and its keys in the
//! index until it is done. [`Phase`](lb_common::tcp::Phase) lists the transitions.

pub(crate) mod clients;
mod entry;
pub(crate) mod flood;
pub(crate) mod flow_cache;
pub(crate) mod handshakes;
pub(crate) mod nat_ports;
pub(crate) mod table;
mod track;

pub(crate) use entry::Entry;
pub(crate) use track::track;
