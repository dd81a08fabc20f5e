//! Keeps the XDP program from one agent to the next while it is unchanged, since some NICs reset
//! whenever theirs is replaced.
//!
//! It is pinned as `kept_xdp_DIGEST`. Its maps that hold no lasting state are pinned as `kept_NAME`,
//! so that the next agent's tc programs share them with it. These pins belong to no layout: an agent
//! that cannot use them removes them.

use anyhow::{Context as _, Result};
use aya::{
    maps::MapInfo,
    programs::{ProgramInfo, Xdp},
};
use aya_obj::programs::XdpAttachType;

use super::{layouts::Layout, pins::Pins, programs::Programs};

const PREFIX: &str = "kept_";
const PROGRAM: &str = "kept_xdp_";
/// Each map's name, and its pin.
pub(super) const MAPS: [(&str, &str); 4] = [
    ("AYA_LOGS", "kept_AYA_LOGS"),
    ("FLOOD", "kept_FLOOD"),
    ("FLOW_CACHE", "kept_FLOW_CACHE"),
    ("NAT_CLIENTS", "kept_NAT_CLIENTS"),
];

/// The program that an earlier agent loaded from the same object, for the table that is in service.
/// If there is none, removes what was kept.
pub(super) fn take(pins: &Pins, layout: &Layout) -> Result<Option<Xdp>> {
    let pin = pins.path(&pin_name(layout));
    let open = || {
        let used = ProgramInfo::from_pin(&pin).ok()?.map_ids().ok()??;
        let is_used =
            |name| MapInfo::from_pin(pins.path(name)).is_ok_and(|it| used.contains(&it.id()));
        let mut maps = MAPS.into_iter().map(|(_, pin)| pin).chain(["CONNECTIONS"]);
        maps.all(is_used).then(|| Xdp::from_pin(&pin, XdpAttachType::Interface).ok())?
    };
    let program = open();
    if program.is_none() {
        unpin_all(pins, PREFIX)?;
    }
    Ok(program)
}

/// Pins the XDP program of `programs`, in place of any other.
pub(super) fn keep(pins: &Pins, programs: &mut Programs) -> Result<()> {
    let (pin, program) = (pins.path(&pin_name(pins.layout()?)), programs.xdp()?);
    if ProgramInfo::from_pin(&pin).ok().map(|kept| kept.id()) != Some(program.info()?.id()) {
        unpin_all(pins, PROGRAM)?;
        program.pin(&pin).with_context(|| format!("cannot pin {}", pin.display()))?;
    }
    Ok(())
}

fn pin_name(layout: &Layout) -> String {
    format!("{PROGRAM}{}", layout.digest)
}

fn unpin_all(pins: &Pins, prefix: &str) -> Result<()> {
    pins.names()?
        .iter()
        .filter(|name| name.starts_with(prefix))
        .try_for_each(|name| pins.unpin(name))
}
