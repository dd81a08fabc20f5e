//! Whether the services that ask for direct return have it. Only a running agent can test that.

use super::{Finding, Survey};
use crate::{config::Forwarding, model::status::Backend};

const CHECK: &str = "direct";

pub(super) fn check(survey: &Survey) -> Vec<Finding> {
    let Some(status) = &survey.status else {
        let services = survey.sources.iter().map(|owned| owned.service);
        let direct = services.filter(|service| service.forwarding == Forwarding::Direct);
        let untested = direct.map(|service| {
            Finding::note(
                CHECK,
                format!("the direct paths of service `{}` are not tested", service.name),
                "start the agents, and run `apilb doctor` without `--config`",
            )
        });
        return untested.collect();
    };
    status.services.iter().flat_map(|service| &service.backends).filter_map(backend).collect()
}

fn backend(Backend { address, forwarding, forwarding_reason, .. }: &Backend) -> Option<Finding> {
    match forwarding_reason {
        Some(reason) => Some(Finding::warning(
            CHECK,
            format!("backend {address} gets NAT: {reason}"),
            "remove that cause, or set `forwarding: nat`; clients are served either way",
        )),
        None => (*forwarding == Forwarding::Direct)
            .then(|| Finding::ok(CHECK, format!("backend {address} has direct return"))),
    }
}
