//! tc from Linux 6.6 on: a link, at the head of the interface's list.

use std::fs;

use anyhow::{Context as _, Result};
use aya::programs::{LinkOrder, SchedClassifier, links::FdLink, tc::TcAttachOptions};

use super::{Tc, errno, others::name_of, query, sys};
use crate::worker;

impl Tc<'_> {
    /// Returns `None` on a kernel without TCX.
    pub(super) fn link_first(&self, program: &mut SchedClassifier) -> Result<Option<FdLink>> {
        let first = TcAttachOptions::TcxOrder(LinkOrder::first());
        match program.attach_with_options(self.name, self.direction, first) {
            Err(error) if errno(&error) == Some(libc::EINVAL) => Ok(None),
            id => Ok(Some(program.take_link(id?)?.try_into()?)),
        }
    }

    /// Gets in front of the programs that run before our link, and returns their names.
    pub(super) fn overtake_links(&self, program: &mut SchedClassifier) -> Result<Vec<String>> {
        self.remove_retired_link()?;
        let own = self.hook.linked_program(self.pins).context("our link is gone")?;
        let chain = query::tcx_programs(self.hook.interface, self.hook.point)?;
        let ahead = chain.into_iter().take_while(|&id| id != own).map(name_of);
        // Another apilb passes on what is not its own, and the two would take turns for ever.
        let ahead: Vec<_> = ahead.filter(|name| !name.starts_with("apilb_")).collect();
        if ahead.is_empty() {
            return Ok(ahead);
        }
        // A link cannot move, and a list takes no program twice. So a second copy goes to the head
        // before the first leaves. Unloading only closes our descriptor.
        if program.info().is_ok_and(|info| info.id() == own) {
            program.unload()?;
        }
        if program.fd().is_err() {
            let _waiting = worker::waiting_for("the verifier, to get ahead of another program");
            program.load()?;
        }
        let link = self.link_first(program)?.context("the kernel refuses a second link")?;
        let [current, retired] = ["link", "retired"].map(|kind| self.pin(kind));
        fs::rename(&current, retired)?;
        link.pin(current)?;
        self.remove_retired_link()?;
        Ok(ahead)
    }

    /// Also finishes the move of an agent that crashed.
    pub(super) fn remove_retired_link(&self) -> Result<()> {
        let retired = self.pin("retired");
        if retired.exists() {
            sys::detach_link(&retired).context("cannot detach our earlier link")?;
            fs::remove_file(retired)?;
        }
        Ok(())
    }
}
