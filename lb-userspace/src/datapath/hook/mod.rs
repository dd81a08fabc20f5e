//! One program on one interface, and the pin that outlives us.
//!
//! A hook is a pinned link, named `link_INDEX_POINT`. Before Linux 6.6, tc has no links but filters,
//! which last without a pin. The program is then pinned as `filter_INDEX_POINT`, as the record,
//! and `qdisc_INDEX` says that we added the filters' qdisc.

mod filter;
pub(crate) mod inspect;
pub(super) mod lookup;
mod netlink;
mod others;
mod query;
mod tcx;

use std::{fmt, path::PathBuf};

use anyhow::{Context as _, Result, anyhow};
use aya::programs::{
    ProgramError, TcAttachType, XdpMode,
    links::{FdLink, PinnedLink},
};

use super::{
    pins::Pins,
    programs::{EGRESS, INGRESS, Programs},
    sys,
};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Point {
    Xdp,
    Ingress,
    Egress,
}

impl Point {
    const ALL: [(Self, &str); 3] =
        [(Self::Xdp, "xdp"), (Self::Ingress, "ingress"), (Self::Egress, "egress")];

    fn tc(self) -> Option<(&'static str, TcAttachType)> {
        match self {
            Self::Xdp => None,
            Self::Ingress => Some((INGRESS, TcAttachType::Ingress)),
            Self::Egress => Some((EGRESS, TcAttachType::Egress)),
        }
    }
}

impl fmt::Display for Point {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(Self::ALL[*self as usize].1)
    }
}

/// A hook at tc, with all that `tcx` and `filter` need to work on it.
struct Tc<'a> {
    hook: Hook,
    pins: &'a Pins,
    /// The interface's.
    name: &'a str,
    direction: TcAttachType,
    program: &'static str,
}

impl Tc<'_> {
    fn pin(&self, kind: &str) -> PathBuf {
        self.pins.path(&self.hook.pin_name(kind))
    }
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Hook {
    pub interface: u32,
    pub point: Point,
}

impl Hook {
    /// The hooks that are on record, in the order of a packet's path.
    pub(super) fn pinned(pins: &Pins) -> Result<Vec<Self>> {
        let parse = |name: &String| {
            let (index, point) =
                name.strip_prefix("link_").or(name.strip_prefix("filter_"))?.split_once('_')?;
            Some(Self {
                interface: index.parse().ok()?,
                point: Point::ALL.iter().find(|(_, word)| *word == point)?.0,
            })
        };
        let mut hooks: Vec<_> = pins.names()?.iter().filter_map(parse).collect();
        hooks.sort();
        Ok(hooks)
    }

    /// Swaps `programs` in at every hook that is on record, unless its interface is gone.
    pub(super) fn attach_all(pins: &Pins, programs: &mut Programs) -> Result<()> {
        for hook in Self::pinned(pins)? {
            let name = interface_name(hook.interface);
            let attached = name.as_ref().map_or(Ok(()), |name| hook.attach(pins, programs, name));
            // A pod may go at any moment.
            if attached.is_err() && interface_name(hook.interface).is_some() {
                return attached
                    .with_context(|| format!("cannot attach to {}", name.unwrap_or_default()));
            }
        }
        Ok(())
    }

    fn pin_name(self, kind: &str) -> String {
        format!("{kind}_{}_{}", self.interface, self.point)
    }

    fn tc<'a>(self, pins: &'a Pins, name: &'a str) -> Option<Tc<'a>> {
        let (program, direction) = self.point.tc()?;
        Some(Tc { hook: self, pins, name, direction, program })
    }

    /// Attaches our program, or swaps it for an earlier agent's with no packet missed.
    pub(super) fn attach(self, pins: &Pins, programs: &mut Programs, name: &str) -> Result<()> {
        self.put_in_place(pins, programs, name)?;
        self.stay_first(pins, programs, name);
        Ok(())
    }

    fn put_in_place(self, pins: &Pins, programs: &mut Programs, name: &str) -> Result<()> {
        let pin = pins.path(&self.pin_name("link"));
        if pin.exists() {
            match self.update_link(PinnedLink::from_pin(&pin)?.into(), programs) {
                // Someone detached it, or the interface was removed.
                Err(error) if error.downcast_ref().and_then(errno) == Some(libc::ENOLINK) => {
                    self.detach(pins)?;
                }
                result => return result,
            }
        }
        let link: FdLink = if let Some(tc) = self.tc(pins, name) {
            let program = programs.classifier(tc.program)?;
            let Some(link) = tc.link_first(program)? else { return tc.attach_filter(program) };
            link
        } else {
            let program = programs.xdp()?;
            let id =
                program.attach_to_if_index(self.interface, XdpMode::Driver).map_err(explain_xdp)?;
            program.take_link(id)?.try_into()?
        };
        link.pin(&pin).map(drop).with_context(|| format!("cannot pin {}", pin.display()))
    }

    /// Whether our program is still on the interface, after this process has attached it.
    pub(super) fn is_in_place(self, pins: &Pins, programs: &mut Programs, name: &str) -> bool {
        if let Ok(link) = PinnedLink::from_pin(pins.path(&self.pin_name("link"))) {
            // Swapping a program for itself does nothing, but fails on a link that is detached.
            return self.update_link(link.into(), programs).is_ok();
        }
        self.tc(pins, name).is_some_and(|tc| tc.has_filter().unwrap_or(false))
    }

    /// Gets ahead of tc programs that were put in front of ours, since they may end the chain.
    pub(super) fn stay_first(self, pins: &Pins, programs: &mut Programs, name: &str) {
        let Some(tc) = self.tc(pins, name) else { return };
        let overtaken = programs.classifier(tc.program).and_then(|program| {
            if tc.pin("link").exists() {
                tc.overtake_links(program)
            } else {
                tc.overtake_filters(program)
            }
        });
        let point = self.point;
        match overtaken {
            Ok(others) if others.is_empty() => {}
            Ok(others) => {
                log::warn!("moved ahead of {} at tc {point} on {name}", others.join(", "));
            }
            Err(error) => log::error!("cannot stay first at tc {point} on {name}: {error:#}"),
        }
    }

    fn update_link(self, link: FdLink, programs: &mut Programs) -> Result<()> {
        // The handle is closed again, since the pin alone should keep the link.
        if let Some((program, _)) = self.point.tc() {
            let program = programs.classifier(program)?;
            let id = program.attach_to_link(link.try_into()?)?;
            drop(program.take_link(id)?);
        } else {
            let program = programs.xdp()?;
            let id = program.attach_to_link(link.try_into()?)?;
            drop(program.take_link(id)?);
        }
        Ok(())
    }

    pub(super) fn detach(self, pins: &Pins) -> Result<()> {
        // Without a name the interface is gone, and our programs with it.
        let name = interface_name(self.interface).unwrap_or_default();
        let tc = self.tc(pins, &name);
        let link = self.pin_name("link");
        if pins.path(&link).exists() {
            tc.as_ref().map_or(Ok(()), Tc::remove_retired_link)?;
            sys::detach_link(&pins.path(&link))
                .with_context(|| format!("cannot detach {}", pins.path(&link).display()))?;
            return pins.unpin(&link);
        }
        if let Some(tc) = tc.filter(|_| !name.is_empty()) {
            tc.detach_filter().with_context(|| format!("cannot remove our filter from {name}"))?;
        }
        let opposite = if self.point == Point::Egress { Point::Ingress } else { Point::Egress };
        if !pins.path(&Self { point: opposite, ..self }.pin_name("filter")).exists() {
            filter::release_qdisc(self.interface, pins)?;
        }
        pins.unpin(&self.pin_name("filter"))
    }
}

/// Whether attaching to the interface would add a qdisc, where a CNI plugin may want to add its own.
pub(super) fn would_add_qdisc(interface: u32) -> bool {
    !query::has_tcx() && netlink::qdisc(interface).is_ok_and(|kind| kind.is_none())
}

/// The interface's name, unless it is gone.
pub(super) fn interface_name(index: u32) -> Option<String> {
    let name = nix::net::if_::if_indextoname(index).ok().filter(|name| !name.is_empty())?;
    Some(name.to_string_lossy().into_owned())
}

fn errno(error: &ProgramError) -> Option<i32> {
    if let ProgramError::SyscallError(error) = error { error.io_error.raw_os_error() } else { None }
}

fn explain_xdp(error: ProgramError) -> anyhow::Error {
    match errno(&error) {
        Some(libc::EOPNOTSUPP) => {
            anyhow!("its driver does not support it, at least with its present settings")
        }
        Some(libc::ERANGE) => anyhow!("its MTU is above the driver's limit"),
        Some(libc::EBUSY | libc::EEXIST) => anyhow!("another XDP program is attached"),
        _ => error.into(),
    }
}
