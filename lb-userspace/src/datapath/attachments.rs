//! Which interface has which of our programs. The pins are the record; `hook` does the attaching.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use lb_common::net::Hop;

use super::{
    hook::{Hook, Point, interface_name, lookup, would_add_qdisc},
    pins::Pins,
    programs::Programs,
};
use crate::{
    config::Mode,
    error,
    plan::{Attached, Interface, Interfaces, Role},
};

/// How long a pod's veth is left to the CNI's plugins where we would add a qdisc to it. `bandwidth`
/// fails if it finds one, and nothing tells when the last plugin has run.
const CNI_SETUP_TIME: Duration = Duration::from_secs(3);

/// An interface with our programs on it.
#[derive(Clone, PartialEq)]
pub(crate) struct Attachment {
    pub interface: Interface,
    /// Whether it has XDP as well as tc.
    pub xdp: bool,
    /// Why XDP, though wanted, is missing.
    pub note: Option<String>,
}

/// What to do when an interface cannot be attached to as planned.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effort {
    /// Change nothing, if the operator asked for that interface or hook, and so will want to hear.
    AllOrNothing,
    /// Use tc, or do without the interface, so that it does not delay the removal of a dead backend.
    Best,
}

pub(super) struct Attachments {
    list: Vec<Attachment>,
    indices: Attached,
    /// The role of each interface that could not be attached to, and why not.
    left_out: BTreeMap<u32, (Role, String)>,
    /// When each pod's veth that is left to the CNI for now was first seen.
    postponed: BTreeMap<u32, Instant>,
}

impl Attachments {
    /// Notes where an earlier agent attached. Its programs run on until [`attach`](Self::attach).
    pub(super) fn adopt(pins: &Pins, role: impl Fn(u32) -> Option<Role>) -> Result<Self> {
        let hooks = Hook::pinned(pins)?;
        let known = hooks.iter().filter_map(|hook| Some((hook.interface, role(hook.interface)?)));
        let (left_out, postponed) = Default::default();
        Ok(Self { list: Vec::new(), indices: indices(known), left_out, postponed })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Attachment> {
        self.list.iter()
    }

    pub(super) fn indices(&self) -> &Attached {
        &self.indices
    }

    pub(super) fn warnings(&self) -> impl Iterator<Item = &String> {
        self.left_out.values().map(|(_, why)| why)
    }

    /// Whether another [`attach`](Self::attach) to the same interfaces might get further.
    pub(super) fn is_unfinished(&self) -> bool {
        !self.indices.failed.is_empty() || !self.postponed.is_empty()
    }

    /// Puts the programs on `wanted`, and notes the interfaces that it has to leave out.
    pub(super) fn attach(
        &mut self,
        pins: &Pins,
        programs: &mut Programs,
        wanted: &Interfaces,
        effort: Effort,
    ) -> Result<()> {
        let before = Hook::pinned(pins)?;
        let undo = |error| detach_unless(pins, |hook| before.contains(hook)).and(Err(error));
        let (mut attachments, mut left_out) = (Vec::new(), BTreeMap::new());
        let mut postponed = BTreeMap::new();
        for interface @ &Interface { index, role, .. } in wanted.iter() {
            let same = |known: &&Attachment| {
                let Interface { mode, note, .. } = known.interface;
                (known.interface.index, mode, note) == (index, interface.mode, interface.note)
            };
            if let Some(known) = self.list.iter().find(same) {
                attachments.push(Attachment { interface: interface.clone(), ..known.clone() });
                continue;
            }
            let since = self.postponed.get(&index).copied().unwrap_or_else(Instant::now);
            if interface.leads_to_pod()
                && since.elapsed() < CNI_SETUP_TIME
                && would_add_qdisc(index)
            {
                postponed.insert(index, since);
                continue;
            }
            // An earlier agent's programs are better than none.
            let is_needed = (interface.is_named || self.indices.uplinks.contains(&index))
                && !self.left_out.contains_key(&index);
            match attach_tc(pins, programs, interface) {
                Ok(()) => match add_xdp(pins, programs, interface, effort) {
                    Ok(attachment) => attachments.push(attachment),
                    Err(error) => return undo(error),
                },
                Err(error) if is_needed && effort == Effort::AllOrNothing => return undo(error),
                // Netlink is about to report that it is gone.
                Err(_) if interface_name(index).is_none() => {}
                Err(error) => {
                    let loss = match role {
                        Role::Transit => "replies that pass it are not translated",
                        Role::Uplink | Role::Local => "its clients are not balanced here",
                    };
                    let (cause, advice) = error::split(&error);
                    let advice = advice.map(|advice| format!("; {advice}")).unwrap_or_default();
                    left_out.insert(index, (role, format!("{cause}, so {loss}{advice}")));
                }
            }
        }
        // The others keep their programs until the maps no longer send packets their way.
        let others = self.list.iter().filter(|known| !wanted.contains(known.interface.index));
        attachments.extend(others.cloned());
        (self.left_out, self.postponed) = (left_out, postponed);
        self.set(attachments);
        Ok(())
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
        if self.has_pods() {
            lookup::attach(pins, programs).unwrap_or_else(|error| log::error!("{error:#}"));
        }
        self.list.len() < before
    }

    /// Detaches whatever `wanted`, which were given to the last [`attach`](Self::attach), do not need.
    pub(super) fn retain(&mut self, pins: &Pins, wanted: &Interfaces) -> Result<()> {
        let kept = self.iter().filter(|known| wanted.contains(known.interface.index));
        self.set(kept.cloned().collect());
        if !self.has_pods() {
            lookup::detach(pins)?;
        }
        detach_unless(pins, |hook| {
            self.iter().any(|kept| {
                kept.interface.index == hook.interface && (kept.xdp || hook.point != Point::Xdp)
            })
        })
    }

    fn has_pods(&self) -> bool {
        self.iter().any(|known| known.interface.leads_to_pod())
    }

    fn set(&mut self, attachments: Vec<Attachment>) {
        let roles = attachments.iter().map(|known| (known.interface.index, known.interface.role));
        let failed = self.left_out.iter().filter(|(_, (role, _))| *role != Role::Local);
        let failed = failed.map(|(&index, _)| index).collect();
        (self.indices, self.list) = (Attached { failed, ..indices(roles) }, attachments);
    }
}

fn indices(interfaces: impl Iterator<Item = (u32, Role)>) -> Attached {
    let mut attached = Attached::default();
    for (index, role) in interfaces {
        match role {
            Role::Uplink => attached.uplinks.insert(index),
            Role::Local => attached.local.insert(index),
            Role::Transit => attached.transit.insert(index),
        };
    }
    attached
}

pub(super) fn detach_all(pins: &Pins) -> Result<()> {
    detach_unless(pins, |_| false).and(lookup::detach(pins))
}

fn detach_unless(pins: &Pins, keep: impl Fn(&Hook) -> bool) -> Result<()> {
    Hook::pinned(pins)?.iter().filter(|hook| !keep(hook)).try_for_each(|hook| hook.detach(pins))
}

/// Goes backwards along a packet's path, so that each program finds the next one in place.
fn attach_tc(pins: &Pins, programs: &mut Programs, interface: &Interface) -> Result<()> {
    let Interface { index, ref name, .. } = *interface;
    if interface.leads_to_pod() {
        lookup::attach(pins, programs)?;
    }
    // On the loopback interface, a packet meets egress first.
    let mut points = [Point::Egress, Point::Ingress];
    points.rotate_left((index == Hop::LOOPBACK.interface).into());
    let mut hooks = points.into_iter().map(|point| Hook { interface: index, point });
    hooks
        .try_for_each(|hook| hook.attach(pins, programs, name))
        .with_context(|| format!("cannot attach to tc on {name}"))
}

/// Completes the attachment of an interface that has tc.
fn add_xdp(
    pins: &Pins,
    programs: &mut Programs,
    interface: &Interface,
    effort: Effort,
) -> Result<Attachment> {
    let Interface { index, ref name, mode, role, .. } = *interface;
    let hook = Hook { interface: index, point: Point::Xdp };
    let (xdp, why_not) = match (mode != Mode::Tc).then(|| hook.attach(pins, programs, name)) {
        None => (false, interface.note.map(str::to_owned)),
        Some(Ok(())) => (true, None),
        Some(Err(error)) if mode == Mode::Xdp && effort == Effort::AllOrNothing => {
            let cause = format!("cannot attach native XDP to {name}: {error:#}");
            return Err(error::with_help(
                cause,
                "set `datapath: auto` to use tc on this interface",
            ));
        }
        Some(Err(error)) => (false, Some(format!("{error:#}"))),
    };
    let note = why_not.map(|cause| format!("no native XDP: {cause}"));
    let detail = note.as_ref().map(|note| format!(" ({note})")).unwrap_or_default();
    // Pods come and go all day.
    let level = if role == Role::Uplink { log::Level::Info } else { log::Level::Debug };
    log::log!(level, "balancing on {name} with {}{detail}", if xdp { "native XDP" } else { "tc" });
    Ok(Attachment { interface: interface.clone(), xdp, note })
}
