//! `forwarding: direct`.

mod failover;
mod fallback;
mod forwarding;
mod guards;
mod promises;

use testbed::{Family, Fleet, Host, Lab, Subnet};

/// One node with a backend, behind a router.
fn routed(lab: &Lab) -> (Fleet<'_>, Host) {
    let fleet = Fleet::new(lab, 1, Subnet::Far);
    let router = lab.add_router(&[&fleet.hosts[1]]);
    (fleet, router)
}

/// Has the switch drop the frames from a host that match, until [`end_drops`].
fn drop_from(lab: &Lab, host: &Host, matches: &str) {
    let matches = matches.replace("IP", if lab.family == Family::V4 { "ip" } else { "ip6" });
    lab.switch().add_rules(&format!(
        "table bridge drops {{ chain c {{ type filter hook prerouting priority 0; iifname {}-eth0 {matches} counter drop; }}; }}",
        host.name
    ));
}

/// Asserts that the switch has dropped something, and has it stop.
fn end_drops(lab: &Lab) {
    let rules = lab.switch().run("nft list table bridge drops");
    assert!(!rules.contains("packets 0 "), "nothing was dropped");
    lab.switch().run("nft delete table bridge drops");
}
