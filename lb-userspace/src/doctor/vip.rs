//! Whether `apilb vip` can run here, and who holds the VIP.

use super::{Finding, Survey, list};
use crate::vip::{self, Instance};

const CHECK: &str = "vip";

pub(super) fn check(Survey { settings, host, status, .. }: &Survey) -> Vec<Finding> {
    let Some(wanted) = &settings.vip else { return Vec::new() };
    let mut findings = vec![match Instance::new(wanted, &settings.peers, host) {
        Ok(Instance { addresses, .. }) => {
            let places = addresses.iter().map(|(address, name)| format!("{address} on {name}"));
            Finding::ok(CHECK, format!("as the holder, this node has {}", list(places)))
        }
        Err(error) => Finding::failure(CHECK, &error, "correct `vip`"),
    }];
    let seen = status.as_ref().and_then(|status| status.vip.as_ref());
    findings.extend(vip::keepalived_program().err().map(|error| {
        let (cause, advice) = crate::error::split(&error);
        // The static pod brings its own.
        Finding::warning(
            CHECK,
            cause,
            format!("unless apilb runs as a pod, {}", advice.unwrap_or_default()),
        )
    }));
    findings.extend(seen.map(|seen| match seen.warning() {
        None => Finding::ok(CHECK, format!("{} holds the VIP", seen.holders().concat())),
        Some(warning) => Finding::warning(
            CHECK,
            warning,
            "run `journalctl --unit apilb-vip` on each node, which says why",
        ),
    }));
    findings
}
