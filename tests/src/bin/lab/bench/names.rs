//! The names of the paths, as the JSON and `--path` have them.

/// Straight to the server. It has nothing to do with direct return, so [`label`] calls it otherwise.
pub(super) const NO_BALANCER: &str = "direct";

pub(super) const XDP: &str = "apilb, XDP";
pub(super) const TC: &str = "apilb, tc";
pub(super) const XDP_DIRECT: &str = "apilb, XDP, direct return";
pub(super) const TC_DIRECT: &str = "apilb, tc, direct return";

pub(super) const BARE_XDP: &str = "XDP detour alone";
pub(super) const BARE_TC: &str = "tc detour alone";
pub(super) const BARE_XDP_DIRECT: &str = "XDP direct return alone";
pub(super) const BARE_TC_DIRECT: &str = "tc direct return alone";

pub(super) const HAPROXY: &str = "HAProxy";
pub(super) const NGINX: &str = "nginx stream";
pub(super) const NFTABLES: &str = "nftables NAT";
pub(super) const IPVS: &str = "IPVS";

/// Each mode and hook of apilb, with the bare program that steers the same way.
pub(super) const APILB_AND_BARE: [(&str, &str); 4] =
    [(XDP, BARE_XDP), (TC, BARE_TC), (XDP_DIRECT, BARE_XDP_DIRECT), (TC_DIRECT, BARE_TC_DIRECT)];

/// What the tables and the chart call a row.
pub(super) fn label(name: &str) -> &str {
    if name == NO_BALANCER { "no balancer" } else { name }
}
