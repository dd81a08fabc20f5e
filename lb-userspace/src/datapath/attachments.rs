//! Which interface has which of our programs. The pins are the record; `hook` does the attaching.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use lb_common::net::Hop;

use super::{
    hook::{Hook, Point, interface_name},
    pins::Pins,
    programs::Programs,
};
use crate::{
    config::Mode,
    error,
    plan::{Attached, Interface, Interfaces},
};

/// An interface with our programs on it.
#[derive(Clone, PartialEq)]
pub(crate) struct Attachment {
    pub interface: Interface,
    /// Whether it leads to the host itself or to a pod.
    pub is_local: bool,
    /// Whether it has XDP as well as tc.
    pub xdp: bool,
    /// Why XDP, though wanted, is missing.
    pub note: Option<String>,
}

/// What to do when an interface cannot be attached to as planned.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effort {
    /// Change nothing. For a change that the operator asked for, and will hear about.
    AllOrNothing,
    /// Use tc, or do without the interface, so that it does not delay the removal of a dead backend.
    Best,
}

pub(super) struct Attachments {
    list: Vec<Attachment>,
    indices: Attached,
    /// Why each local interface that could not be attached to could not.
    left_out: BTreeMap<u32, String>,
}

impl Attachments {
    /// Notes where an earlier agent attached. Its programs run on until [`attach`](Self::attach).
    pub(super) fn adopt(pins: &Pins, is_local: impl Fn(u32) -> Option<bool>) -> Result<Self> {
        let hooks = Hook::pinned(pins)?;
        let known =
            hooks.iter().filter_map(|hook| Some((hook.interface, is_local(hook.interface)?)));
        Ok(Self { list: Vec::new(), indices: indices(known), left_out: BTreeMap::new() })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Attachment> {
        self.list.iter()
    }

    pub(super) fn indices(&self) -> &Attached {
        &self.indices
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = &String> {
        self.left_out.values()
    }

    /// Puts the programs on `wanted`. Returns the error of an uplink that it had to leave out.
    pub(super) fn attach(
        &mut self,
        pins: &Pins,
        programs: &mut Programs,
        wanted: &Interfaces,
        effort: Effort,
    ) -> Result<Option<anyhow::Error>> {
        let before = Hook::pinned(pins)?;
        let (mut attachments, mut left_out) = (Vec::new(), None);
        self.left_out.clear();
        let uplinks = wanted.uplinks.iter().map(|interface| (interface, false));
        // The local ones first, since egress on the others hands packets to the loopback interface.
        for (interface, is_local) in
            wanted.local.iter().map(|interface| (interface, true)).chain(uplinks)
        {
            let same = |known: &&Attachment| {
                (known.interface.index, known.interface.mode) == (interface.index, interface.mode)
            };
            let attached = match self.list.iter().find(same) {
                Some(known) => {
                    Ok(Attachment { interface: interface.clone(), is_local, ..known.clone() })
                }
                None => attach(pins, programs, interface, is_local, effort),
            };
            match attached {
                Ok(attachment) => attachments.push(attachment),
                // A pod may be gone by now, and must not hold up a reload.
                Err(error) if is_local => drop(self.left_out.insert(
                    interface.index,
                    format!("{error:#}, so its clients are not balanced here"),
                )),
                // Netlink is about to report that it is gone.
                Err(_) if effort == Effort::Best && interface_name(interface.index).is_none() => {}
                Err(error) if effort == Effort::Best => left_out = Some(error),
                Err(error) => {
                    return detach_unless(pins, |hook| before.contains(hook)).and(Err(error));
                }
            }
        }
        // The others keep their programs until the maps no longer send packets their way.
        let others = self.list.iter().filter(|known| !wanted.contains(known.interface.index));
        attachments.extend(others.cloned());
        self.set(attachments);
        Ok(left_out)
    }

    /// Forgets each interface that has lost a program, so that it is attached anew. Says whether any had.
    pub(super) fn forget_broken(&mut self, pins: &Pins, programs: &mut Programs) -> bool {
        let before = self.list.len();
        self.list.retain(|Attachment { interface, xdp, .. }| {
            let mut points =
                [Point::Egress, Point::Ingress].into_iter().chain(xdp.then_some(Point::Xdp));
            let is_whole = points.all(|point| {
                let hook = Hook { interface: interface.index, point };
                let is_in_place = hook.is_in_place(pins, programs, &interface.name);
                if is_in_place {
                    hook.stay_first(pins, programs, &interface.name);
                }
                is_in_place
            });
            if !is_whole && interface_name(interface.index).is_some() {
                log::warn!("a program was removed from {}; attaching it again", interface.name);
            }
            is_whole
        });
        self.list.len() < before
    }

    /// Detaches whatever `wanted`, which were given to the last [`attach`](Self::attach), do not need.
    pub(super) fn retain(&mut self, pins: &Pins, wanted: &Interfaces) -> Result<()> {
        let kept = self.iter().filter(|known| wanted.contains(known.interface.index));
        self.set(kept.cloned().collect());
        detach_unless(pins, |hook| {
            self.iter().any(|kept| {
                kept.interface.index == hook.interface && (kept.xdp || hook.point != Point::Xdp)
            })
        })
    }

    fn set(&mut self, attachments: Vec<Attachment>) {
        let kinds = attachments.iter().map(|known| (known.interface.index, known.is_local));
        (self.indices, self.list) = (indices(kinds), attachments);
    }
}

fn indices(interfaces: impl Iterator<Item = (u32, bool)>) -> Attached {
    let mut attached = Attached::default();
    for (index, is_local) in interfaces {
        if is_local { &mut attached.local } else { &mut attached.uplinks }.insert(index);
    }
    attached
}

pub(super) fn detach_all(pins: &Pins) -> Result<()> {
    detach_unless(pins, |_| false)
}

fn detach_unless(pins: &Pins, keep: impl Fn(&Hook) -> bool) -> Result<()> {
    Hook::pinned(pins)?.iter().filter(|hook| !keep(hook)).try_for_each(|hook| hook.detach(pins))
}

/// Goes backwards along a packet's path, so that each program finds the next one in place.
fn attach(
    pins: &Pins,
    programs: &mut Programs,
    interface: &Interface,
    is_local: bool,
    effort: Effort,
) -> Result<Attachment> {
    let name = &interface.name;
    let mut attach_at =
        |point| Hook { interface: interface.index, point }.attach(pins, programs, name);
    // On the loopback interface, a packet meets egress first.
    let mut points = [Point::Egress, Point::Ingress];
    points.rotate_left((interface.index == Hop::LOOPBACK.interface).into());
    for point in points {
        attach_at(point).with_context(|| format!("cannot attach to tc on {name}"))?;
    }
    let (xdp, note) =
        match (interface.mode, (interface.mode != Mode::Tc).then(|| attach_at(Point::Xdp))) {
            (_, None) => (false, None),
            (_, Some(Ok(()))) => (true, None),
            (Mode::Xdp, Some(Err(error))) if effort == Effort::AllOrNothing => {
                let cause = format!("cannot attach native XDP to {name}: {error:#}");
                return Err(error::with_help(
                    cause,
                    "set `datapath: auto` to use tc on this interface",
                ));
            }
            (_, Some(Err(error))) => (false, Some(format!("no native XDP: {error:#}"))),
        };
    let detail = note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
    // Pods come and go all day.
    let level = if is_local { log::Level::Debug } else { log::Level::Info };
    log::log!(level, "balancing on {name} with {}{detail}", if xdp { "native XDP" } else { "tc" });
    Ok(Attachment { interface: interface.clone(), is_local, xdp, note })
}
