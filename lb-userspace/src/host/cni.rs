//! What the host's devices tell of its CNI.

use std::path::Path;

use super::Link;

/// Where calico-node keeps its state on the host, also while the node has no pod.
const CALICO_DIR: &str = "/run/calico";

/// Where kube-proxy, in IPVS mode, puts each Service's addresses, on every node.
pub(super) const IPVS_DEVICE: &str = "kube-ipvs0";

/// Whether Calico's Felix runs here.
pub(super) fn has_calico<'a>(mut links: impl Iterator<Item = &'a Link>) -> bool {
    links.any(is_calicos) || Path::new(CALICO_DIR).is_dir()
}

fn is_calicos(Link { name, addresses, .. }: &Link) -> bool {
    name.starts_with("cali")
        || name.contains(".cali")
        // Every host that has loaded the IPIP module has this device, but with no address.
        || (name == "tunl0" && !addresses.is_empty())
}

/// Whether the device belongs to a cluster's own network, where nobody looks for a frontend.
pub(crate) fn is_overlay(link: &Link) -> bool {
    const STARTS: [&str; 7] =
        ["antrea-", "cilium_", "flannel", "kube-", "nodelocaldns", "ovn", "weave"];
    is_calicos(link) || STARTS.iter().any(|start| link.name.starts_with(start))
}
