//! Turns the frames that the programs copied into lines of text.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TcpHeaderSlice};
use lb_common::{
    counters::{DropReason, Hook, Path},
    layout::Capture,
};
use nix::time::{ClockId, clock_gettime};

use crate::{
    datapath::observe::{Frame, Passage},
    error::printable,
};

/// A packet's headers, as far as they can be read.
#[derive(PartialEq)]
pub(super) struct Summary {
    pub from: SocketAddr,
    pub to: SocketAddr,
    detail: String,
}

impl Summary {
    fn of(frame: &Frame) -> Option<Self> {
        let (from, to, payload): (IpAddr, IpAddr, _) =
            match LaxSlicedPacket::from_ethernet(&frame.bytes).ok()?.net? {
                LaxNetSlice::Ipv4(ip) => (
                    ip.header().source_addr().into(),
                    ip.header().destination_addr().into(),
                    ip.payload().clone(),
                ),
                LaxNetSlice::Ipv6(ip) => (
                    ip.header().source_addr().into(),
                    ip.header().destination_addr().into(),
                    ip.payload().clone(),
                ),
                LaxNetSlice::Arp(_) => return None,
            };
        let is_tcp = payload.ip_number == etherparse::IpNumber::TCP;
        let (ports, detail) = match (TcpHeaderSlice::from_slice(payload.payload), payload.payload) {
            (Ok(tcp), _) if is_tcp => {
                let flags = [
                    (tcp.syn(), 'S'),
                    (tcp.fin(), 'F'),
                    (tcp.rst(), 'R'),
                    (tcp.psh(), 'P'),
                    (tcp.ack(), '.'),
                ];
                let flags: String =
                    flags.iter().filter(|(is_set, _)| *is_set).map(|(_, letter)| letter).collect();
                (
                    [tcp.source_port(), tcp.destination_port()],
                    format!("[{flags}] seq {}", tcp.sequence_number()),
                )
            }
            (_, &[a, b, c, d, ..]) if is_tcp => {
                ([[a, b], [c, d]].map(u16::from_be_bytes), "[?]".to_owned())
            }
            (_, [kind, code, ..]) if !is_tcp => ([0; 2], format!("ICMP type {kind} code {code}")),
            _ => ([0; 2], "[?]".to_owned()),
        };
        Some(Self {
            from: SocketAddr::new(from, ports[0]),
            to: SocketAddr::new(to, ports[1]),
            detail,
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let end = |address: SocketAddr| {
            if address.port() == 0 { address.ip().to_string() } else { address.to_string() }
        };
        write!(out, "{} > {} {}", end(self.from), end(self.to), self.detail)
    }
}

/// One packet's passage through one program.
pub(super) struct Event {
    passage: Passage,
    pub time: SystemTime,
    pub before: Option<Summary>,
    /// `None` if the program left it as it was.
    pub after: Option<Summary>,
}

impl Event {
    pub(super) fn new(passage: Passage) -> Self {
        let uptime =
            clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
        let time = SystemTime::now()
            - uptime.saturating_sub(Duration::from_nanos(passage.before.about.time));
        let before = Summary::of(&passage.before);
        let after = Summary::of(&passage.after).filter(|after| Some(after) != before.as_ref());
        Self { passage, time, before, after }
    }

    fn verdict(&self) -> String {
        let number = self.passage.after.about.verdict;
        let reason = DropReason::ALL.iter().find(|(reason, _)| u32::from(*reason) == number);
        match (reason, name(Path::ALL, number)) {
            (Some((reason, name)), _) if reason.is_refusal() => format!("refused: {name}"),
            (Some((_, name)), _) => format!("dropped: {name}"),
            (None, "xdp" | "tc") => "forwarded".to_owned(),
            _ if number == Capture::PASSED => "passed".to_owned(),
            (None, path) => path.to_owned(),
        }
    }

    /// The frames for a capture file. One that a later program goes on with is left to that one.
    pub(super) fn frames(&self) -> impl Iterator<Item = &Frame> {
        let Passage { before, after } = &self.passage;
        let is_final = after.about.verdict != u32::from(Path::Deferred);
        [is_final.then_some(before), self.after.as_ref().map(|_| after)].into_iter().flatten()
    }
}

fn name<T: Copy + Into<u32>>(all: &[(T, &'static str)], number: u32) -> &'static str {
    all.iter().find(|(item, _)| (*item).into() == number).map_or("unknown", |(_, name)| name)
}

impl fmt::Display for Event {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Capture { interface, hook, length, .. } = self.passage.before.about;
        let interface = nix::net::if_::if_indextoname(interface).unwrap_or_default();
        let time = humantime::format_rfc3339_micros(self.time);
        write!(
            out,
            "{time} {} {} ",
            printable(&interface.to_string_lossy()),
            name(Hook::ALL, hook)
        )?;
        match &self.before {
            Some(before) => write!(out, "{before}, {length} bytes")?,
            None => write!(out, "{length} unreadable bytes")?,
        }
        write!(out, ": {}", self.verdict())?;
        self.after.iter().try_for_each(|after| write!(out, " => {after}"))
    }
}
