//! The thread that clears what a displaced handshake leaves at its backend.
//!
//! A half-open socket answers the next SYN from its SNAT port with a challenge ACK, or with nothing.
//! And a second after a flood, thousands of them repeat their SYN-ACKs at once, which overflows
//! receive queues. XDP cannot send a second packet, so the agent sends the RST.

use std::{iter, sync::Arc, thread::sleep, time::Duration};

use lb_common::layout::HalfOpen;

use super::context::Contexts;
use crate::{
    datapath::{Conntrack, HalfOpenReports, Sender, segments::Segment},
    worker,
};

/// Reports are gathered for this long, so that one does not cost a wake-up.
const BATCH_TIME: Duration = Duration::from_millis(2);
/// Upper bound on the RSTs between two pauses.
const BATCH_SIZE: usize = 1024;
/// How long nothing is cleared after the interface had no room, which clients' packets need more.
const CONGESTION_PAUSE: Duration = Duration::from_secs(1);

pub(super) fn start(
    mut reports: HalfOpenReports,
    conntrack: Conntrack,
    contexts: Contexts,
    sender: Arc<Sender>,
) {
    worker::spawn("half-open", move || {
        loop {
            reports.wait();
            sleep(BATCH_TIME);
            let (Some(context), table) = (contexts.latest(), conntrack.read()) else { continue };
            // A real client may have repeated its SYN since, and got the same tuple.
            let is_unused = |socket: &HalfOpen| match context.handed_over_as(&socket.reply) {
                Some(original) => (table.find(&original))
                    .is_ok_and(|found| found.is_none_or(|(_, entry)| !entry.state.hands_over())),
                None => table.find(&socket.reply).is_ok_and(|found| found.is_none()),
            };
            let is_congested = |socket: HalfOpen| {
                let reach = context.reach(socket.backend.try_into().unwrap_or(u16::MAX));
                let outcome = sender.try_send(&Segment::clearing(&socket, reach));
                outcome.is_err_and(|error| {
                    matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EAGAIN))
                })
            };
            if iter::from_fn(|| reports.take()).take(BATCH_SIZE).filter(is_unused).any(is_congested)
            {
                sleep(CONGESTION_PAUSE);
                while reports.take().is_some() {}
            }
        }
    });
}
