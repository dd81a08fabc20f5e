//! One program on one interface, and the pin that outlives us.
//!
//! A hook is a pinned link, named `link_INDEX_POINT`. Before Linux 6.6, tc has no links but filters,
//! which last without a pin. The program is then pinned as `filter_INDEX_POINT`, as the record.

use anyhow::{Context as _, Result, anyhow};
use aya::programs::{
    Link as _, LinkOrder, ProgramError, SchedClassifier, TcAttachType, XdpMode,
    links::{FdLink, PinnedLink},
    tc::{self, NlOptions, SchedClassifierLink, SchedClassifierLinkId, TcAttachOptions, TcHandle},
};

use super::{
    pins::Pins,
    programs::{EGRESS, INGRESS, Programs},
    sys,
};

/// The lowest number runs first.
const FILTER_PRIORITY: u16 = 1;
/// Tells our filter from others of that priority.
const FILTER_HANDLE: TcHandle = TcHandle::new(0, 6443);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Point {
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

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Hook {
    pub interface: u32,
    pub point: Point,
}

impl Hook {
    /// The hooks that are on record, in the order of a packet's path.
    pub fn pinned(pins: &Pins) -> Result<Vec<Self>> {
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

    fn pin_name(self, kind: &str) -> String {
        format!("{kind}_{}_{}", self.interface, Point::ALL[self.point as usize].1)
    }

    /// Attaches our program, or swaps it for an earlier agent's with no packet missed.
    pub fn attach(self, pins: &Pins, programs: &mut Programs, name: &str) -> Result<()> {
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
        let link: FdLink = if let Some((program, direction)) = self.point.tc() {
            let program = programs.classifier(program)?;
            match program.attach_with_options(
                name,
                direction,
                TcAttachOptions::TcxOrder(LinkOrder::first()),
            ) {
                Err(error) if errno(&error) == Some(libc::EINVAL) => {
                    return self.attach_filter(pins, program, name, direction);
                }
                id => program.take_link(id?)?.try_into()?,
            }
        } else {
            let program = programs.xdp()?;
            let id =
                program.attach_to_if_index(self.interface, XdpMode::Driver).map_err(explain_xdp)?;
            program.take_link(id)?.try_into()?
        };
        link.pin(&pin).map(drop).with_context(|| format!("cannot pin {}", pin.display()))
    }

    /// Whether our program is still on the interface, after this process has attached it.
    pub fn is_in_place(self, pins: &Pins, programs: &mut Programs, name: &str) -> bool {
        if let Ok(link) = PinnedLink::from_pin(pins.path(&self.pin_name("link"))) {
            // Swapping a program for itself does nothing, but fails on a link that is detached.
            return self.update_link(link.into(), programs).is_ok();
        }
        // Likewise, a filter can be added only if it is gone.
        let Some((program, direction)) = self.point.tc() else { return false };
        pins.path(&self.pin_name("filter")).exists()
            && programs
                .classifier(program)
                .is_ok_and(|program| add_filter(program, name, direction).is_err())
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

    fn attach_filter(
        self,
        pins: &Pins,
        program: &mut SchedClassifier,
        name: &str,
        direction: TcAttachType,
    ) -> Result<()> {
        let record = self.pin_name("filter");
        let replacing = pins.path(&record).exists();
        if replacing {
            pins.unpin(&record)?;
        }
        program.pin(pins.path(&record))?;
        match add_filter(program, name, direction) {
            Ok(()) => Ok(()),
            Err(_) if replacing => {
                let id = program.attach_to_link(filter(name, direction)?)?;
                Ok(leave_attached(program, id)?)
            }
            Err(error) => {
                // Without the record, the clean-up leaves alone a filter that is someone else's.
                pins.unpin(&record)?;
                Err(error).context("another apilb or an `ingress` qdisc may be in the way")
            }
        }
    }

    pub fn detach(self, pins: &Pins) -> Result<()> {
        let link = self.pin_name("link");
        if pins.path(&link).exists() {
            sys::detach_link(&pins.path(&link))
                .with_context(|| format!("cannot detach {}", pins.path(&link).display()))?;
            return pins.unpin(&link);
        }
        if let (Some((_, direction)), Ok(name)) =
            (self.point.tc(), nix::net::if_::if_indextoname(self.interface))
        {
            // Fails if someone removed the filter or the interface, which is as good.
            let _ = filter(&name.to_string_lossy(), direction).map(SchedClassifierLink::detach);
        }
        pins.unpin(&self.pin_name("filter"))
    }
}

fn add_filter(
    program: &mut SchedClassifier,
    interface: &str,
    direction: TcAttachType,
) -> Result<(), ProgramError> {
    // Fails if the qdisc is there. If it fails otherwise, so does the filter.
    let _ = tc::qdisc_add_clsact(interface);
    let options = NlOptions { priority: FILTER_PRIORITY, handle: FILTER_HANDLE, classid: None };
    let id =
        program.attach_with_options(interface, direction, TcAttachOptions::Netlink(options))?;
    leave_attached(program, id)
}

/// Dropping a filter's handle would remove the filter.
fn leave_attached(
    program: &mut SchedClassifier,
    id: SchedClassifierLinkId,
) -> Result<(), ProgramError> {
    program.take_link(id).map(std::mem::forget)
}

fn filter(interface: &str, direction: TcAttachType) -> std::io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(interface, direction, FILTER_PRIORITY, FILTER_HANDLE, None)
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
