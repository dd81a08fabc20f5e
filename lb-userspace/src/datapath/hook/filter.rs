//! tc before Linux 6.6: a filter in a `clsact` qdisc. It lasts without a pin, so ours are only records.

use anyhow::{Context as _, Result, bail};
use aya::{
    maps::Array,
    programs::{
        Link as _, SchedClassifier,
        tc::{self, NlOptions, SchedClassifierLink, SchedClassifierLinkId, TcAttachOptions},
    },
};

use super::{
    Pins, Point, Tc,
    netlink::{self, Filter},
    query,
};
use crate::error;

/// Tell our filter from others. There are two, so that a new one can go in before the old one leaves.
const HANDLES: [u32; 2] = [6443, 6444];
/// The pin of a record that is about to replace another.
const DRAFT: &str = "draft";

pub(super) fn is_ours(filter: &Filter) -> bool {
    HANDLES.contains(&filter.handle)
        && filter.name.as_ref().is_some_and(|name| name.starts_with("apilb_"))
}

pub(super) fn name(filter: &Filter) -> String {
    let name = filter.program.and_then(query::program_name).or_else(|| filter.name.clone());
    name.unwrap_or_else(|| format!("{} filter", filter.kind))
}

impl Tc<'_> {
    /// Adds our filter, or swaps the program of an earlier agent's.
    pub(super) fn attach_filter(&self, program: &mut SchedClassifier) -> Result<()> {
        let record = self.pin("filter");
        let filters = self.filters()?;
        let ours = filters.iter().find(|filter| is_ours(filter));
        if !record.exists() && ours.is_some() {
            bail!("another apilb is attached, and this kernel has room for only one");
        }
        // From here on, `detach` finds what we have done. A kill must not leave our filter without a
        // record, so the new record takes the old one's place in one step.
        let _ = self.pins.unpin(DRAFT);
        program.pin(self.pins.path(DRAFT))?;
        self.pins.rename(DRAFT, &self.hook.pin_name("filter"))?;
        if let Some(ours) = ours {
            let id = program.attach_to_link(self.handle_of(ours)?)?;
            return leave_attached(program, id);
        }
        self.ensure_qdisc()?;
        self.add_filter(program, best_priority(&filters), HANDLES[0])
    }

    pub(super) fn has_filter(&self) -> Result<bool> {
        Ok(self.pin("filter").exists() && self.filters()?.iter().any(is_ours))
    }

    /// Gets in front of the filters that run before ours, where that can be done, and returns their names.
    pub(super) fn overtake_filters(&self, program: &mut SchedClassifier) -> Result<Vec<String>> {
        let filters = self.filters()?;
        let position = filters.iter().position(is_ours).context("our filter is gone")?;
        let (before, ours) = (&filters[..position], &filters[position]);
        // An agent that crashed in a move has left two.
        self.remove_filters(&filters[position + 1..])?;
        let priority = best_priority(&filters);
        let ahead =
            before.iter().filter(|filter| filter.handle != 0 && filter.priority >= priority);
        let ahead: Vec<_> = ahead.map(name).collect();
        if !ahead.is_empty() {
            // Within a priority, the newest filter runs first.
            self.add_filter(program, priority, HANDLES[usize::from(ours.handle == HANDLES[0])])?;
            self.handle_of(ours)?.detach()?;
        }
        Ok(ahead)
    }

    pub(super) fn detach_filter(&self) -> Result<()> {
        self.remove_filters(&self.filters()?)
    }

    fn filters(&self) -> Result<Vec<Filter>> {
        let mut filters = netlink::filters(self.hook.interface, self.hook.point)?;
        filters.retain(|filter| filter.chain == 0);
        Ok(filters)
    }

    fn add_filter(&self, program: &mut SchedClassifier, priority: u16, handle: u32) -> Result<()> {
        let options = NlOptions { priority, handle: handle.into(), classid: None };
        let options = TcAttachOptions::Netlink(options);
        let id = program.attach_with_options(self.name, self.direction, options)?;
        leave_attached(program, id)
    }

    fn remove_filters(&self, among: &[Filter]) -> Result<()> {
        let mut ours = among.iter().filter(|filter| is_ours(filter));
        ours.try_for_each(|filter| Ok(self.handle_of(filter)?.detach()?))
    }

    fn handle_of(&self, filter: &Filter) -> Result<SchedClassifierLink> {
        let (priority, handle) = (filter.priority, filter.handle.into());
        Ok(SchedClassifierLink::attached(self.name, self.direction, priority, handle, None)?)
    }

    fn ensure_qdisc(&self) -> Result<()> {
        match netlink::qdisc(self.hook.interface)?.as_deref() {
            Some("clsact") => Ok(()),
            // It would take our egress filter too, and run it on incoming packets.
            Some(kind) => Err(error::with_help(
                format!(
                    "it has an `{kind}` qdisc, which before Linux 6.6 leaves no hook for egress"
                ),
                "move its filters to a `clsact` qdisc, which has both directions",
            )),
            None => {
                let record = self.pins.path(&qdisc_record(self.hook.interface));
                if !record.exists() {
                    // Only the name matters, but a BPF filesystem holds no plain files.
                    Array::<_, u8>::create(1, 0)?.pin(record)?;
                }
                tc::qdisc_add_clsact(self.name).context("cannot add a clsact qdisc")
            }
        }
    }
}

/// Removes the interface's qdisc if we added it and nobody uses it. Our filters must be gone.
pub(super) fn release_qdisc(interface: u32, pins: &Pins) -> Result<()> {
    let record = qdisc_record(interface);
    if !pins.path(&record).exists() {
        return Ok(());
    }
    if netlink::qdisc(interface)?.as_deref() == Some("clsact")
        && netlink::filters(interface, Point::Ingress)?.is_empty()
        && netlink::filters(interface, Point::Egress)?.is_empty()
    {
        netlink::remove_qdisc(interface)?;
    }
    pins.unpin(&record)
}

fn qdisc_record(interface: u32) -> String {
    format!("qdisc_{interface}")
}

/// The lowest number runs first. But all filters of a priority must have one kind and one protocol.
fn best_priority(filters: &[Filter]) -> u16 {
    let is_alike =
        |filter: &Filter| filter.kind == "bpf" && i32::from(filter.protocol) == libc::ETH_P_ALL;
    let is_open =
        |&priority: &u16| filters.iter().all(|it| it.priority != priority || is_alike(it));
    (1..u16::MAX).find(is_open).unwrap_or(u16::MAX)
}

/// Dropping a filter's handle would remove the filter.
fn leave_attached(program: &mut SchedClassifier, id: SchedClassifierLinkId) -> Result<()> {
    Ok(program.take_link(id).map(std::mem::forget)?)
}
