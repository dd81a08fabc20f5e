//! Checks each client's count against the table.
//!
//! The counts lack the connections that are older than their limit, and an older apilb keeps none.

use std::collections::HashMap;

use anyhow::Result;
use lb_common::layout::ConntrackEntry;

use crate::{
    agent::context::Context,
    datapath::{Client, Table},
};

type Counts = HashMap<Client, i64>;

#[derive(Default)]
pub(super) struct Recount {
    /// By how much each count was found wrong in the last scan.
    errors: Counts,
    /// Whether the last scan was the first to find one.
    is_news: bool,
    /// Whether the map was empty when it was last read.
    is_empty: bool,
}

/// One scan's count.
pub(super) struct Tally {
    /// By its index, the service of each backend that has a limit.
    services: HashMap<u16, u64>,
    /// The map before the scan. `None` if there is nothing to check.
    before: Option<Counts>,
    found: Counts,
}

impl Tally {
    /// Takes in an established connection.
    pub(super) fn add(&mut self, entry: &ConntrackEntry) {
        if let Some(&service) = self.services.get(&entry.backend)
            && !entry.state.is_guarded()
        {
            *self.found.entry(Client::new(service, entry.client().ip())).or_default() += 1;
        }
    }
}

impl Recount {
    pub(super) fn wants_second_look(&self) -> bool {
        self.is_news
    }

    pub(super) fn begin(&self, context: &Context, table: &Table) -> Result<Tally> {
        let limited =
            context.view.plan.backends.iter().filter(|(_, backend)| backend.client_limit != 0);
        let services: HashMap<_, _> =
            limited.filter_map(|(&key, _)| Some((context.index(key)?, key.service))).collect();
        let before =
            (!services.is_empty() || !self.is_empty).then(|| table.client_counts()).transpose()?;
        Ok(Tally { services, before, found: Counts::new() })
    }

    pub(super) fn finish(&mut self, tally: Tally, table: &Table) -> Result<()> {
        let Some(before) = tally.before else { return Ok(()) };
        let after = table.client_counts()?;
        let (mut errors, was_right) =
            (errors(&before, &tally.found, &after), self.errors.is_empty());
        self.is_news = was_right && !errors.is_empty() && !self.is_news;
        errors.retain(|client, error| {
            // Connections come and go during a scan, so only what two scans agree on is corrected.
            let agreed =
                self.errors.get(client).map_or(0, |&last| (*error).clamp(last.min(0), last.max(0)));
            // A client for which the map has no room has no limit.
            agreed == 0 || table.correct_client_count(*client, agreed).is_err()
        });
        (self.errors, self.is_empty) = (errors, after.is_empty() && tally.found.is_empty());
        Ok(())
    }
}

/// By how much each count that a scan `found` lies outside the map's values `before` and `after` it.
fn errors(before: &Counts, found: &Counts, after: &Counts) -> Counts {
    let error = |client: &Client| {
        let [before, found, after] =
            [before, found, after].map(|counts| counts.get(client).copied().unwrap_or(0));
        (*client, found - found.clamp(before.min(after), before.max(after)))
    };
    found.keys().chain(after.keys()).map(error).filter(|&(_, error)| error != 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_moved_during_the_scan_is_no_error() {
        let client = Client::new(1, [192, 0, 2, 10].into());
        let error = |counts: [i64; 3]| {
            let [before, found, after] =
                counts.map(|count| Counts::from_iter((count != 0).then_some((client, count))));
            errors(&before, &found, &after).get(&client).copied()
        };
        assert_eq!([[5, 6, 7], [0, 4, 0], [3, 0, 2]].map(error), [None, Some(4), Some(-2)]);
    }
}
