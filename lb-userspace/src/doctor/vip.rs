//! Whether `apilb vip` can run here, and who holds the VIP.

use super::{Finding, Survey, list};
use crate::vip::{self, Instance};

const CHECK: &str = "vip";

pub(super) fn check(Survey { settings, host, status, .. }: &Survey) -> Vec<Finding> {
    let Some(wanted) = &settings.vip else { return Vec::new() };
    let mut findings = vec![match Instance::new(wanted, &settings.peers, host) {
        Ok(Instance { addresses, .. }) => {
            let places = addresses.iter().map(|(address, name)| format!("{address} on {name}"));
            Finding::ok(CHECK, format!("whenever this node is the holder, it has {}", list(places)))
        }
        Err(error) => Finding::failure(CHECK, &error, "correct `vip`"),
    }];
    findings.extend(vip::keepalived_program().err().map(|error| {
        let (cause, advice) = crate::error::split(&error);
        // The static pod brings its own.
        Finding::warning(
            CHECK,
            cause,
            format!("unless apilb runs as a pod, {}", advice.unwrap_or_default()),
        )
    }));
    if let Some(status) = status
        && let Some(seen) = &status.vip
    {
        let fix = "run `journalctl --unit apilb-vip` on each node, which says more";
        findings.push(match seen.warning(status.replication.is_some()) {
            None => Finding::ok(CHECK, format!("{} holds the VIP", seen.holders().concat())),
            Some(warning) if seen.is_split() => Finding::error(CHECK, warning, fix),
            Some(warning) => Finding::warning(CHECK, warning, fix),
        });
    }
    findings
}
