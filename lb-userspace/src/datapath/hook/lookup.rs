//! The program that runs when the host's stack looks for a listener. It is attached to the network
//! namespace while there are pods.

use std::{fs::File, os::fd::AsFd as _};

use anyhow::{Context as _, Result};
use aya::programs::links::FdLink;

use super::{Pins, Programs, sys};

const PIN: &str = "link_lookup";

/// Attaches the program, or swaps it for an earlier one. Does nothing if it is in place.
pub(in crate::datapath) fn attach(pins: &Pins, programs: &mut Programs) -> Result<()> {
    let (pin, program) = (pins.path(PIN), programs.lookup()?);
    match sys::update_link(&pin, program.fd()?.as_fd()) {
        // Someone detached it.
        Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => pins.unpin(PIN)?,
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => {}
        result => return result.context("cannot replace the program for socket look-ups"),
    }
    let mut link = || {
        let id = program.attach(File::open("/proc/thread-self/ns/net")?)?;
        FdLink::from(program.take_link(id)?).pin(&pin)?;
        anyhow::Ok(())
    };
    link().context("cannot attach to socket look-ups")
}

pub(in crate::datapath) fn detach(pins: &Pins) -> Result<()> {
    if pins.path(PIN).exists() {
        sys::detach_link(&pins.path(PIN)).context("cannot detach from socket look-ups")?;
        pins.unpin(PIN)?;
    }
    Ok(())
}
