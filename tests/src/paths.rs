//! Proof, by the datapath's counters, of which hook carried a lab's packets.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use aya::{
    maps::{Map, MapData, MapInfo, PerCpuArray},
    programs::loaded_programs,
};
use lb_common::counters::Path;

use crate::{Agent, Lab, Wire};

/// Packets that tc may forward on the XDP wire while a neighbour is resolved, beside a tenth of XDP's.
const UNRESOLVED: u64 = 4;

/// Which hook carries a scenario's packets on [`Wire::Xdp`]. Each exception holds its reason.
#[derive(Clone, Copy, Debug)]
pub enum Carrier {
    /// XDP forwards nearly all of them.
    Xdp,
    /// XDP forwards some, and must defer others to tc, such as those of a local backend or client.
    XdpAndTc(&'static str),
    /// XDP forwards some, and chance decides how many it must defer.
    SomeXdp(&'static str),
    /// XDP sees them, and must defer them to tc.
    Deferred(&'static str),
    /// The agent uses tc instead of XDP, at least for a while.
    Tc(&'static str),
    /// Packets are forwarded, and chance decides at which hook.
    Anyhow(&'static str),
    /// No packet is forwarded at all.
    Nothing(&'static str),
}

/// How many packets took each path.
#[derive(Clone, Copy, Debug)]
struct Counts {
    xdp: u64,
    tc: u64,
    local: u64,
    deferred: u64,
}

impl Counts {
    fn read(count: impl Fn(Path) -> u64) -> Self {
        let [xdp, tc, local, deferred] =
            [Path::Xdp, Path::Tc, Path::Local, Path::Deferred].map(count);
        Self { xdp, tc, local, deferred }
    }

    fn fit(self, wire: Wire, carrier: Carrier) -> bool {
        let Self { xdp, tc, local, deferred } = self;
        match (wire, carrier) {
            (Wire::Tc | Wire::TcOffloaded, _) => xdp + deferred == 0,
            (_, Carrier::Nothing(_)) => xdp + tc + local == 0,
            (_, Carrier::Anyhow(_)) => xdp + tc + local > 0,
            (_, Carrier::Tc(_)) => tc + local > deferred,
            (Wire::XdpOffloaded, _) => deferred > 0 && tc + local > 0,
            (Wire::Xdp, Carrier::Xdp) => xdp > 0 && tc + local <= UNRESOLVED + xdp / 10,
            (Wire::Xdp, Carrier::XdpAndTc(_)) => xdp > 0 && deferred > 0,
            (Wire::Xdp, Carrier::SomeXdp(_)) => xdp > 0,
            (Wire::Xdp, Carrier::Deferred(_)) => deferred > 0,
        }
    }
}

/// What a lab must show at its end, and the evidence.
#[derive(Default)]
pub(crate) struct PathCheck(Mutex<State>);

#[derive(Default)]
struct State {
    /// `None` in a lab that is not checked.
    expected: Option<Carrier>,
    /// The `COUNTERS` map of each datapath that the lab has had, by id. Held open, it outlives a detach.
    counters: BTreeMap<u32, PerCpuArray<MapData, u64>>,
}

impl PathCheck {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Includes an agent's datapath in the check, if there is one.
    pub(crate) fn include(&self, agent: &Agent) {
        if self.state().expected.is_none() {
            return;
        }
        let status = agent.status();
        let ids = status["programs"].as_object().expect("the status lists no programs");
        let programs =
            loaded_programs().flatten().filter(|it| ids.values().any(|id| *id == it.id()));
        let id = programs
            .flat_map(|program| program.map_ids().ok().flatten().unwrap_or_default())
            .find(|&id| MapInfo::from_id(id).is_ok_and(|map| map.name() == b"COUNTERS"))
            .expect("the agent's programs have no map named COUNTERS");
        let map = MapData::from_id(id).and_then(Map::from_map_data).and_then(Map::try_into);
        self.state().counters.insert(id, map.expect("cannot open COUNTERS"));
    }

    pub(crate) fn assert_holds(&self, wire: Wire) {
        let state = self.state();
        let Some(expected) = state.expected else { return };
        let counts = Counts::read(|path| {
            let of_map = |map: &PerCpuArray<_, u64>| {
                map.get(&path.into(), 0).expect("cannot read COUNTERS").iter().sum::<u64>()
            };
            state.counters.values().map(of_map).sum()
        });
        assert!(
            counts.fit(wire, expected),
            "on the wire {wire:?}, {counts:?} do not fit the carrier {expected:?}\n  \
             help: if XDP cannot carry this scenario, give the reason to `Lab::expect_carrier`"
        );
    }
}

impl Lab {
    /// Makes the lab assert, when it is dropped, that this carried the packets of all its agents.
    pub fn expect_carrier(&self, carrier: Carrier) {
        self.sandbox.path_check.state().expected = Some(carrier);
    }

    /// Asserts that the hook which this wire should use has carried an agent's packets so far.
    #[track_caller]
    pub fn assert_hook_carried(&self, agent: &Agent) {
        let [xdp, tc, deferred] = agent.packets(["xdp", "tc", "deferred"]);
        self.assert_hook_fits(xdp, tc, deferred);
    }

    /// The same for only the packets of `transfer`, in a scenario of which XDP must defer others.
    #[track_caller]
    pub fn assert_hook_carries(&self, agent: &Agent, transfer: impl FnOnce()) {
        let [xdp, tc, deferred] = packets_of(agent, ["xdp", "tc", "deferred"], transfer);
        self.assert_hook_fits(xdp, tc, deferred);
    }

    /// Asserts that the fast path of this wire's hook forwards most packets of `transfer`.
    #[track_caller]
    pub fn assert_fast_path_carries(&self, agent: &Agent, transfer: impl FnOnce()) {
        let paths = ["xdp", "tc", "deferred", "fast_path", "flow_cache_misses"];
        let [xdp, tc, deferred, fast, misses] = packets_of(agent, paths, transfer);
        self.assert_hook_fits(xdp, tc, deferred);
        assert!(
            4 * fast > 3 * (xdp + tc) && 10 * misses < fast,
            "xdp {xdp}, tc {tc}, of which fast_path {fast} and flow_cache_misses {misses}"
        );
    }

    #[track_caller]
    fn assert_hook_fits(&self, xdp: u64, tc: u64, deferred: u64) {
        let fits = match self.wire {
            // A few go through tc while a neighbour is resolved.
            Wire::Xdp => xdp > 10 * tc,
            Wire::XdpOffloaded => deferred > 0 && tc > 0,
            Wire::Tc | Wire::TcOffloaded => tc > 0 && xdp + deferred == 0,
        };
        assert!(fits, "on {:?}: xdp {xdp}, tc {tc}, deferred {deferred}", self.wire);
    }
}

fn packets_of<const N: usize>(agent: &Agent, paths: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let before = agent.packets(paths);
    work();
    let after = agent.packets(paths);
    std::array::from_fn(|index| after[index] - before[index])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tc_alone_fits_no_other_carrier_on_an_xdp_wire() {
        let counts = Counts { xdp: 0, tc: 1000, local: 0, deferred: 0 };
        for carrier in
            [Carrier::Xdp, Carrier::XdpAndTc(""), Carrier::Deferred(""), Carrier::Nothing("")]
        {
            assert!(!counts.fit(Wire::Xdp, carrier) && !counts.fit(Wire::XdpOffloaded, carrier));
        }
    }
}
