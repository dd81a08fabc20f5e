//! Operators' stories, with the real binary, the real kernel and real TCP.

/// Runs each function on a lab of its own, on every wire and in both address families.
macro_rules! on_every_wire {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use testbed::{Family::{V4, V6}, Wire};

            #[test] fn xdp_v4() { super::$test(&crate::lab_on(Wire::Xdp, V4)) }
            #[test] fn xdp_v6() { super::$test(&crate::lab_on(Wire::Xdp, V6)) }
            #[test] fn xdp_offloaded_v4() { super::$test(&crate::lab_on(Wire::XdpOffloaded, V4)) }
            #[test] fn xdp_offloaded_v6() { super::$test(&crate::lab_on(Wire::XdpOffloaded, V6)) }
            #[test] fn tc_v4() { super::$test(&crate::lab_on(Wire::Tc, V4)) }
            #[test] fn tc_v6() { super::$test(&crate::lab_on(Wire::Tc, V6)) }
            #[test] fn tc_offloaded_v4() { super::$test(&crate::lab_on(Wire::TcOffloaded, V4)) }
            #[test] fn tc_offloaded_v6() { super::$test(&crate::lab_on(Wire::TcOffloaded, V6)) }
        }
    )*};
}

/// The same on the two wires that are most unlike: native XDP as on a cable, and tc as in a container.
macro_rules! on_two_wires {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use testbed::{Family::{V4, V6}, Wire};

            #[test] fn xdp_v4() { super::$test(&crate::lab_on(Wire::Xdp, V4)) }
            #[test] fn xdp_v6() { super::$test(&crate::lab_on(Wire::Xdp, V6)) }
            #[test] fn tc_v4() { super::$test(&crate::lab_on(Wire::TcOffloaded, V4)) }
            #[test] fn tc_v6() { super::$test(&crate::lab_on(Wire::TcOffloaded, V6)) }
        }
    )*};
}

mod algorithms;
mod client_limit;
mod client_paths;
mod cnis;
mod coexistence;
mod colocation;
mod compatibility;
mod control_plane;
mod credentials;
mod demo;
mod differential;
mod direct;
mod discovery;
mod doctor;
mod drain;
mod ecmp;
mod evictions;
mod foreign;
mod forwarding;
mod guard;
mod health;
mod interfaces;
mod juju;
mod keepalived;
mod kubernetes;
mod lifecycle;
mod local_clients;
mod loopback;
mod metrics;
mod migration;
mod mtu;
mod network_policy;
mod networks;
mod nodes;
mod observing;
mod overload;
mod overloaded;
mod packages;
mod paths;
mod peer_commands;
mod pins;
mod repair;
mod replication;
mod resets;
mod resizing;
mod retry;
mod routing;
mod schema;
mod soak;
mod sources;
mod stale_entries;
mod tracking;
mod tunnels;
mod upgrade;
mod vip;
mod witnesses;
mod workers;

use std::collections::BTreeMap;

use testbed::{Carrier, Family, Lab, Wire};

/// A lab that fails its scenario unless the wire's hook carried the packets.
///
/// A scenario in which XDP cannot carry them says why with `Lab::expect_carrier`.
fn lab_on(wire: Wire, family: Family) -> Lab {
    checked(Lab::new(wire, family))
}

/// For stories in which the wire plays no part.
fn any_lab() -> Lab {
    lab_on(Wire::Xdp, Family::V4)
}

/// For stories that leave `datapath` at `auto`, which means tc on a veth.
fn default_lab() -> Lab {
    lab_on(Wire::TcOffloaded, Family::V4)
}

/// For heavy stories, which have the machine to themselves.
fn heavy_lab() -> Lab {
    checked(Lab::alone(Wire::Xdp, Family::V4))
}

fn checked(lab: Lab) -> Lab {
    lab.expect_carrier(Carrier::Xdp);
    lab
}

/// What `Host::spread` returns for these counts.
fn shares<const N: usize>(counts: [(&str, usize); N]) -> BTreeMap<String, usize> {
    counts.map(|(name, count)| (name.to_owned(), count)).into()
}
