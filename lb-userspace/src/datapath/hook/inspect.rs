//! Questions to the kernel that need no datapath, and leave nothing behind.

use std::path::Path;

use anyhow::{Context as _, Result};
use aya::maps::Array;

use super::{Pins, Point, filter, netlink, others::name_of, query};

/// Fails where eBPF is forbidden despite the capabilities, as in a user namespace.
pub(crate) fn try_bpf() -> Result<()> {
    Array::<_, u32>::create(1, 0).map(drop).context("the kernel refuses eBPF to this process")
}

/// Whether `pin_dir` holds a datapath. That of another state directory is an error.
pub(crate) fn has_pins(pin_dir: &Path, state_dir: &Path) -> Result<bool> {
    Ok(Pins::find(pin_dir, &crate::datapath::resolve(state_dir)?)?.is_some())
}

/// A program or tc filter that is not apilb's.
pub(crate) struct Foreign {
    pub description: String,
    pub is_xdp: bool,
}

/// All that others have attached to an interface.
pub(crate) fn foreign_programs(interface: u32) -> Result<Vec<Foreign>> {
    let mut found = Vec::new();
    for (point, _) in Point::ALL {
        let is_xdp = point == Point::Xdp;
        let (ids, filters) = if is_xdp {
            (netlink::xdp_programs(interface)?, Vec::new())
        } else {
            (query::tcx_programs(interface, point)?, netlink::filters(interface, point)?)
        };
        let filters = filters.iter().filter(|filter| filter.handle != 0).map(filter::name);
        let mut names: Vec<_> = ids.into_iter().map(name_of).chain(filters).collect();
        names.retain(|name| !name.starts_with("apilb_"));
        names.dedup();
        found.extend(
            names.iter().map(|name| Foreign { description: format!("{name} at {point}"), is_xdp }),
        );
    }
    Ok(found)
}
