//! Which tests the guests run.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::binaries::SUITES;
use crate::{arch::Arch, cross, shell::Run as _};

/// What runs without a filter: the tests that start with one of these. Each takes about 25 seconds.
const CORE: [&str; 25] = [
    "guest::",
    "packets::",
    "scenarios::cnis::",
    "scenarios::coexistence::",
    "scenarios::colocation::a_mapped_port_under_a_strict_firewall",
    "scenarios::colocation::on_the_local_backends_own_address_and_port",
    "scenarios::direct::forwarding::",
    "scenarios::direct::promises::a_refusal_is_retried",
    "scenarios::forwarding::a_backend_on_another_interface",
    "scenarios::forwarding::backends_on_the_same_link",
    "scenarios::forwarding::neighbours_may_be_unknown_or_change",
    "scenarios::guard::a_lost_backends_clients_are_reset_and_no_others",
    "scenarios::lifecycle::the_next_agent_adopts",
    "scenarios::loopback::the_host_is_balanced_with_little_attached",
    "scenarios::workers::a_silent_host_is_found_with_no_request_for_readiness",
    "scenarios::local_clients::kube_proxys_connections_share_the_nat_ports",
    "scenarios::local_clients::the_host_and_its_pods_are_balanced",
    "scenarios::mtu::a_narrow_link_towards_the_client",
    "scenarios::mtu::one_of_our_interfaces_narrows_later",
    "scenarios::interfaces::",
    "scenarios::network_policy::",
    "scenarios::observing::connections_and_their_log",
    "scenarios::replication::connections_follow_the_vip_there_and_back",
    "scenarios::repair::removed_programs_are_put_back",
    "scenarios::routing::",
];

/// The tests that differ most from each other, for when time is short.
const BRIEF: [&str; 20] = [
    "guest::bond::default_settings_carry_ipv4",
    "guest::ipvs::",
    "guest::tunnels::direct_return_hands_over_through_wireguard",
    "guest::tunnels::wireguard_carries_ipv4",
    "guest::verifier::",
    "guest::virtio::native_xdp_carries_ipv4",
    "guest::vlan::a_vlan_and_its_parent_carry_ipv6",
    "packets::bad_input::each_defect_is_dropped_by_name",
    "packets::table::ports_are_unique_and_reused_last",
    "packets::translation::full_nat_changes_only_what_it_must",
    "scenarios::coexistence::a_program_that_ends_the_chain_gets_in_front_later",
    "scenarios::colocation::a_mapped_port_under_a_strict_firewall",
    "scenarios::guard::a_lost_backends_clients_are_reset_and_no_others",
    "scenarios::lifecycle::the_next_agent_adopts",
    "scenarios::local_clients::a_vip_that_another_host_has",
    "scenarios::loopback::the_host_is_balanced_with_little_attached",
    "scenarios::mtu::a_narrow_link_towards_the_client",
    "scenarios::network_policy::the_bandwidth_plugin",
    "scenarios::resizing::connections_are_carried_into_a_table_of_another_size",
    "scenarios::retry::a_refused_syn_goes_elsewhere_unseen",
];

/// Takes the place of [`CORE`] on another architecture: what the JIT, the ABI or the page size could break.
const FOREIGN: [&str; 10] = [
    "guest::verifier::",
    "guest::virtio::",
    "packets::",
    "scenarios::forwarding::backends_on_the_same_link::tc_offloaded_v4",
    "scenarios::forwarding::backends_on_the_same_link::tc_v6",
    "scenarios::forwarding::backends_on_the_same_link::xdp_v",
    "scenarios::lifecycle::the_next_agent_adopts",
    "scenarios::observing::a_trace_shows_both_forms_and_the_verdict",
    "scenarios::observing::connections_and_their_log",
    "scenarios::resizing::connections_are_carried_into_a_table_of_another_size",
];

/// A core test that is repeated for each hook and address family runs as one of these, in turn.
const VARIANTS: [&str; 4] = ["xdp_v4", "tc_v6", "xdp_v6", "tc_v4"];

pub(super) struct Test {
    pub binary: PathBuf,
    pub name: String,
}

/// Picks at least one test of the suites in `directory`.
pub(super) fn choose(
    arch: Arch,
    filter: Option<&str>,
    is_brief: bool,
    directory: &Path,
) -> Result<Vec<Test>> {
    let mut all = Vec::new();
    for suite in SUITES {
        let list = cross::program(arch, &directory.join(suite))
            .args(["--list", "--format", "terse"])
            .read()?;
        let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
        all.extend(names.map(|name| format!("{suite}::{name}")));
    }
    let chosen = match filter {
        Some(filter) => all.iter().filter(|path| path.contains(filter)).collect(),
        None if is_brief => core(&all, &BRIEF)?,
        None => core(&all, if arch.is_host() { &CORE } else { &FOREIGN })?,
    };
    ensure!(!chosen.is_empty(), "no test has {:?} in its name", filter.unwrap_or_default());
    let test = |(suite, name): (_, &str)| Test { binary: directory.join(suite), name: name.into() };
    Ok(chosen.into_iter().filter_map(|path| path.split_once("::")).map(test).collect())
}

fn core<'a>(all: &'a [String], starts: &[&str]) -> Result<Vec<&'a String>> {
    for start in starts {
        let exists = all.iter().any(|path| path.starts_with(start));
        ensure!(exists, "{} names the test `{start}`, which is gone", file!());
    }
    let listed: Vec<_> =
        all.iter().filter(|path| starts.iter().any(|start| path.starts_with(start))).collect();
    let parent = |path: &str| path.rsplit_once("::").map(|(parent, _)| parent.to_owned());
    let mut turns = VARIANTS.iter().cycle();
    let mut chosen = Vec::new();
    for siblings in listed.chunk_by(|one, other| parent(one) == parent(other)) {
        let variant = |name| siblings.iter().find(|path| path.ends_with(&format!("::{name}")));
        if VARIANTS.iter().all(|name| variant(name).is_some()) {
            chosen.extend(turns.next().and_then(variant));
        } else {
            chosen.extend(siblings);
        }
    }
    Ok(chosen)
}
