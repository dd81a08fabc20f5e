//! The programs that share a hook with ours.

use anyhow::Result;
use aya::programs::links::{FdLink, PinnedLink};

use super::{Hook, Pins, Point, filter, netlink, query};
use crate::model::status::OtherProgram;

impl Hook {
    /// All else that is attached to an interface, by hook, in the order in which it runs.
    pub(crate) fn others_on(interface: u32, pins: &Pins) -> Result<Vec<OtherProgram>> {
        let mut others = Vec::new();
        for (point, _) in Point::ALL {
            others.extend(Self { interface, point }.others(pins)?);
        }
        Ok(others)
    }

    fn others(self, pins: &Pins) -> Result<Vec<OtherProgram>> {
        let (ids, mut filters) = if self.point == Point::Xdp {
            (netlink::xdp_programs(self.interface)?, Vec::new())
        } else {
            // Where a kernel has both, TCX runs before the filters.
            let filters = netlink::filters(self.interface, self.point)?;
            (query::tcx_programs(self.interface, self.point)?, filters)
        };
        filters.retain(|filter| filter.handle != 0);
        // Other kinds list the parts of one filter, such as each table of a `u32`.
        filters.dedup_by(|one, other| one.kind != "bpf" && one.priority == other.priority);

        let own = self.linked_program(pins);
        let programs = ids.into_iter().map(|id| (Some(id) == own, name_of(id), Some(id), true));
        let filters = filters.iter().map(|it| {
            (own.is_none() && filter::is_ours(it), filter::name(it), it.program, it.chain == 0)
        });
        let (mut others, mut ahead) = (Vec::new(), true);
        for (is_ours, name, id, runs_unasked) in programs.chain(filters) {
            if is_ours {
                ahead = false;
            } else {
                let (hook, ahead) = (self.point.to_string(), ahead && runs_unasked);
                others.push(OtherProgram { hook, name, id, ahead });
            }
        }
        Ok(others)
    }

    /// The id of the program in our link, if the hook is one.
    pub(super) fn linked_program(self, pins: &Pins) -> Option<u32> {
        let link = PinnedLink::from_pin(pins.path(&self.pin_name("link"))).ok()?;
        Some(FdLink::from(link).info().ok()?.program_id())
    }
}

pub(super) fn name_of(program: u32) -> String {
    query::program_name(program).unwrap_or_else(|| "a program".to_owned())
}
