//! Each interface's driver, the hook that it gets, and who else is attached to it.

use super::{Finding, Survey, list};
use crate::{
    config::Mode,
    datapath::inspect::{self, Foreign},
    host::{cni, driver},
    plan::{self, Interface},
};

const CHECK: &str = "interface";
const USE_AUTO: &str = "set `datapath: auto`, which uses tc where XDP does not attach";

pub(super) fn check(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Err(error) = plan::check_names(&survey.settings, &survey.host) {
        findings.push(Finding::failure(CHECK, &error, "correct `interfaces`"));
    } else if survey.plan.interfaces.uplinks.is_empty() && survey.sources.iter().next().is_some() {
        findings.push(Finding::error(
            CHECK,
            "no interface holds a frontend, leads to a backend or has a default route",
            "name one in `interfaces`",
        ));
    }
    for interface in &survey.plan.interfaces.uplinks {
        let others = inspect::foreign_programs(interface.index);
        let is_xdp_taken = others.iter().flatten().any(|other| other.is_xdp);
        findings.push(hook(survey, interface, is_xdp_taken));
        findings.push(programs(&interface.name, others));
    }
    let links = survey.plan.interfaces.transit.iter().map(|it| &survey.host.links[&it.index]);
    let closed: Vec<_> =
        links.filter(|link| !cni::is_overlay(link)).map(|link| &link.name).collect();
    if !closed.is_empty() {
        findings.push(Finding::note(
            CHECK,
            format!("other hosts' clients are not served if they come in by {}", list(closed)),
            "to serve them, add those to `interfaces`, or set it to ['*']",
        ));
    }
    findings
}

fn hook(
    survey: &Survey,
    Interface { index, name, mode, note, .. }: &Interface,
    is_xdp_taken: bool,
) -> Finding {
    let driver = driver::of(name).unwrap_or_else(|| "unknown".to_owned());
    let about = |text: &str| format!("{name} (driver {driver}) {text}");
    if survey.host.links.get(index).is_some_and(|link| !link.is_running) {
        let fix = format!("run `ip link set {name} up`, and check its cable or peer");
        return Finding::error(CHECK, about("is down or has no carrier"), fix);
    }
    let mut attached = survey.status.iter().flat_map(|status| &status.interfaces);
    let attached = attached.find(|attached| attached.name == *name);
    match (attached.map(|attached| (attached.datapath, &attached.note)), mode) {
        (Some((_, Some(note))), _) => Finding::note(
            CHECK,
            about(&format!("uses tc; {note}")),
            "tc does the same work a little later; `datapath: tc` makes that the choice",
        ),
        (None, Mode::Xdp) if is_xdp_taken => {
            Finding::error(CHECK, about("has another XDP program, so ours cannot attach"), USE_AUTO)
        }
        (_, Mode::Xdp) if survey.host.has_calico => Finding::warning(
            CHECK,
            about("gets native XDP, which Calico's Felix tries to remove, and then stalls"),
            "set `datapath: auto`, or `xdpEnabled: false` in the FelixConfiguration",
        ),
        (_, Mode::Xdp) if driver == "veth" => Finding::warning(
            CHECK,
            about("gets native XDP, whose frames are lost unless its peer has GRO on"),
            "run `ethtool -K PEER gro on` at the other end, or set `datapath: auto`",
        ),
        (Some((Mode::Xdp, _)), _) => Finding::ok(CHECK, about("uses native XDP")),
        (Some(_), _) => Finding::ok(CHECK, about("uses tc")),
        (None, Mode::Tc) => {
            let cause = note.map(|note| format!(", since {note}")).unwrap_or_default();
            Finding::ok(CHECK, about(&format!("will use tc{cause}")))
        }
        (None, _) if is_xdp_taken => {
            Finding::ok(CHECK, about("will use tc, since it has another XDP program"))
        }
        (None, _) if driver::is_known_for_xdp(&driver) => {
            Finding::ok(CHECK, about("will use native XDP, if its MTU and queues allow"))
        }
        (None, Mode::Xdp) => Finding::warning(
            CHECK,
            about("is not known to have native XDP, without which the agent does not start"),
            USE_AUTO,
        ),
        (None, _) => Finding::ok(CHECK, about("will use tc, unless native XDP attaches")),
    }
}

fn programs(interface: &str, others: anyhow::Result<Vec<Foreign>>) -> Finding {
    const CHECK: &str = "programs";
    match others {
        Ok(others) if others.is_empty() => {
            Finding::ok(CHECK, format!("no other program is attached to {interface}"))
        }
        Ok(others) => Finding::note(
            CHECK,
            format!(
                "{interface} is shared with {}",
                list(others.iter().map(|other| &other.description))
            ),
            "they stay in place; one at XDP must pass the frontends' packets, and a policy at tc does not see them, so repeat it in `allow`",
        ),
        Err(error) => Finding::warning(
            CHECK,
            format!("cannot list the programs on {interface}: {error:#}"),
            "run it as root",
        ),
    }
}
