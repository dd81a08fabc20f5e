//! Operators' stories, with the real binary, the real kernel and real TCP.

/// Runs each function on a lab of its own, on every wire and in both address families.
macro_rules! on_every_wire {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use testbed::{Family::{V4, V6}, Lab, Wire};

            #[test] fn xdp_v4() { super::$test(&Lab::new(Wire::Xdp, V4)) }
            #[test] fn xdp_v6() { super::$test(&Lab::new(Wire::Xdp, V6)) }
            #[test] fn xdp_offloaded_v4() { super::$test(&Lab::new(Wire::XdpOffloaded, V4)) }
            #[test] fn xdp_offloaded_v6() { super::$test(&Lab::new(Wire::XdpOffloaded, V6)) }
            #[test] fn tc_v4() { super::$test(&Lab::new(Wire::Tc, V4)) }
            #[test] fn tc_v6() { super::$test(&Lab::new(Wire::Tc, V6)) }
            #[test] fn tc_offloaded_v4() { super::$test(&Lab::new(Wire::TcOffloaded, V4)) }
            #[test] fn tc_offloaded_v6() { super::$test(&Lab::new(Wire::TcOffloaded, V6)) }
        }
    )*};
}

/// The same on the two wires that are most unlike: native XDP as on a cable, and tc as in a container.
macro_rules! on_two_wires {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use testbed::{Family::{V4, V6}, Lab, Wire};

            #[test] fn xdp_v4() { super::$test(&Lab::new(Wire::Xdp, V4)) }
            #[test] fn xdp_v6() { super::$test(&Lab::new(Wire::Xdp, V6)) }
            #[test] fn tc_v4() { super::$test(&Lab::new(Wire::TcOffloaded, V4)) }
            #[test] fn tc_v6() { super::$test(&Lab::new(Wire::TcOffloaded, V6)) }
        }
    )*};
}

/// The same once at each hook, one in each family. Every start of an agent costs the verifier a second.
macro_rules! at_each_hook {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use testbed::{Family::{V4, V6}, Lab, Wire};

            #[test] fn xdp_v4() { super::$test(&Lab::new(Wire::Xdp, V4)) }
            #[test] fn tc_v6() { super::$test(&Lab::new(Wire::TcOffloaded, V6)) }
        }
    )*};
}

mod algorithms;
mod coexistence;
mod colocation;
mod compatibility;
mod control_plane;
mod demo;
mod discovery;
mod doctor;
mod drain;
mod ecmp;
mod foreign;
mod forwarding;
mod health;
mod juju;
mod keepalived;
mod kubernetes;
mod lifecycle;
mod local_clients;
mod metrics;
mod mtu;
mod networks;
mod nodes;
mod observing;
mod overload;
mod packages;
mod pins;
mod repair;
mod replication;
mod resets;
mod resizing;
mod retry;
mod soak;
mod sources;
mod tracking;
mod upgrade;

use std::collections::BTreeMap;

use testbed::{Family, Lab, Wire};

/// For stories in which the wire plays no part.
fn any_lab() -> Lab {
    Lab::new(Wire::Xdp, Family::V4)
}

/// What `Host::spread` returns for these counts.
fn shares<const N: usize>(counts: [(&str, usize); N]) -> BTreeMap<String, usize> {
    counts.map(|(name, count)| (name.to_owned(), count)).into()
}
