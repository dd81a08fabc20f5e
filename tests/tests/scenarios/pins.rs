//! What the balancer has pinned, reached behind the agent's back.

use std::{
    fs,
    os::fd::{AsFd as _, AsRawFd as _},
    path::PathBuf,
    process::Command,
};

use aya::maps::{Array, HashMap, Map, MapData};
use lb_common::{
    layout::{ConntrackEntry, IndexValue},
    net::Tuple,
};
use testbed::{Lab, detach_link};

/// The pinned links, and the pinned maps.
fn links_and_maps(lab: &Lab) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let pins = fs::read_dir(lab.sandbox.path("bpf/lb")).unwrap().map(|pin| pin.unwrap().path());
    pins.partition(|pin| pin.file_name().unwrap().to_string_lossy().starts_with("apilb_link_"))
}

/// Takes all programs off the balancer's interface.
pub(crate) fn remove_programs(lab: &Lab) {
    for link in links_and_maps(lab).0 {
        detach_link(&link);
    }
    // Before Linux 6.6 the tc programs are no links. Later there is no such qdisc.
    lab.balancer.output(Command::new("tc").args(["qdisc", "delete", "dev", "eth0", "clsact"]));
}

/// For each key of the conntrack table's index, the connection that it leads to. A connection
/// has two, in any phase.
pub(crate) fn indexed(lab: &Lab) -> Vec<ConntrackEntry> {
    let map = |name| {
        let data = MapData::from_pin(lab.sandbox.path(&format!("bpf/lb/apilb_{name}")));
        Map::from_map_data(data.unwrap()).unwrap()
    };
    let index: HashMap<_, Tuple, u32> = map("INDEX").try_into().unwrap();
    let table: Array<_, ConntrackEntry> = map("CONNECTIONS").try_into().unwrap();
    index
        .iter()
        .flatten()
        .map(|(_, value)| table.get(&IndexValue(value).slot(), 0).unwrap())
        .collect()
}

/// The bytes that the kernel charges for all maps.
pub(crate) fn map_memory(lab: &Lab) -> u64 {
    let memory = |pin: &PathBuf| -> u64 {
        let map = MapData::from_pin(pin).unwrap();
        let info = format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd());
        let info = fs::read_to_string(info).unwrap();
        info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok()).unwrap()
    };
    let is_map = |pin: &&PathBuf| !pin.to_string_lossy().contains("apilb_kept_xdp");
    links_and_maps(lab).1.iter().filter(is_map).map(memory).sum()
}
