//! The maps that decide about a SYN: frontends, their pools, and who is allowed.
//!
//! The pools are never edited. A change builds a new array of all of them and swaps it in, so that
//! a packet sees the old pools or the new ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context as _, Result};
use aya::maps::{Array, ArrayOfMaps, HashMap, LpmTrie, MapData, lpm_trie::Key};
use aya_obj::generated::BPF_F_INNER_MAP;
use bytemuck::Zeroable as _;
use ipnet::IpNet;
use lb_common::{
    layout::{Candidate, MAX_FRONTENDS, Pool, ScopedAddress},
    net::Endpoint,
};

use super::{backends::Backends, pins::Pins};
use crate::{
    model::BackendKey,
    plan::{Frontend, Plan, schedule::schedule},
};

/// The value of an address's key with port 0, which the programs only test for presence.
const ADDRESS_ONLY: u32 = u32::MAX;

pub(super) struct Frontends {
    index: HashMap<MapData, Endpoint, u32>,
    pools: ArrayOfMaps<MapData, Array<MapData, Pool>>,
    allowed: LpmTrie<MapData, ScopedAddress, u8>,
    /// What `index` holds.
    numbers: BTreeMap<SocketAddr, u32>,
    /// What `allowed` holds.
    prefixes: BTreeSet<(u32, IpNet)>,
    /// What the pools were last built from, once a write has gone through.
    written: Option<BTreeMap<SocketAddr, Frontend>>,
}

impl Frontends {
    pub(super) fn adopt(pins: &Pins) -> Result<Self> {
        let index: HashMap<_, Endpoint, u32> = pins.open("FRONTENDS")?;
        let allowed: LpmTrie<_, ScopedAddress, u8> = pins.open("ALLOWED")?;
        Ok(Self {
            numbers: index
                .iter()
                .map(|entry| entry.map(|(key, number)| (key.into(), number)))
                .collect::<Result<_, _>>()?,
            prefixes: allowed.keys().map(|key| decode_prefix(&key?)).collect::<Result<_>>()?,
            pools: pins.open("POOLS")?,
            written: None,
            index,
            allowed,
        })
    }

    /// Each frontend in the maps, and its number.
    pub(super) fn numbers(&self) -> impl Iterator<Item = (SocketAddr, u32)> {
        let all = self.numbers.iter().map(|(&address, &number)| (address, number));
        all.filter(|&(_, number)| number != ADDRESS_ONLY)
    }

    /// The `allow` list of the frontend with this number.
    pub(super) fn allowed(&self, number: u32) -> impl Iterator<Item = IpNet> {
        self.prefixes.iter().filter(move |(scope, _)| *scope == number).map(|&(_, prefix)| prefix)
    }

    /// Writes the plan's frontends in an order in which a frontend that stays is whole at every step.
    pub(super) fn write(&mut self, plan: &Plan, backends: &Backends) -> Result<()> {
        if self.written.as_ref() == Some(&plan.frontends) {
            return Ok(());
        }
        self.written = None;
        let numbers = self.number(plan);
        let prefixes: BTreeSet<_> = (plan.frontends.iter())
            .flat_map(|(address, frontend)| {
                frontend.allow.iter().flatten().map(|&prefix| (numbers[address], prefix))
            })
            .collect();

        for gone in self
            .numbers
            .keys()
            .filter(|key| !numbers.contains_key(key))
            .copied()
            .collect::<Vec<_>>()
        {
            self.index.remove(&gone.into())?;
            self.numbers.remove(&gone);
        }
        for added in &prefixes - &self.prefixes {
            self.allowed.insert(&encode_prefix(added), 1, 0)?;
            self.prefixes.insert(added);
        }
        let length = plan.frontends.keys().map(|address| numbers[address] + 1).max().unwrap_or(1);
        // That flag lets the arrays that are swapped in differ in length.
        let mut pools = Array::create(length, BPF_F_INNER_MAP)?;
        for (address, frontend) in &plan.frontends {
            pools.set(numbers[address], pool(frontend, backends)?, 0)?;
        }
        // Returns once no program uses the old array.
        self.pools.set(0, &pools, 0)?;
        for gone in &self.prefixes - &prefixes {
            self.allowed.remove(&encode_prefix(gone))?;
            self.prefixes.remove(&gone);
        }
        for (address, number) in numbers {
            if !self.numbers.contains_key(&address) {
                self.index.insert(Endpoint::from(address), number, 0)?;
                self.numbers.insert(address, number);
            }
        }
        self.written = Some(plan.frontends.clone());
        Ok(())
    }

    /// The keys and values that `index` should hold. A frontend keeps its number.
    fn number(&self, plan: &Plan) -> BTreeMap<SocketAddr, u32> {
        let taken: BTreeSet<_> = self.numbers.values().copied().collect();
        let leaving = self
            .numbers
            .iter()
            .filter(|(address, _)| address.port() != 0 && !plan.frontends.contains_key(address));
        // A number that is only now given up comes last, since a packet may just have read it.
        let mut spare = (0..MAX_FRONTENDS)
            .filter(|number| !taken.contains(number))
            .chain(leaving.map(|(_, &number)| number));
        let mut numbers = BTreeMap::new();
        for address in plan.frontends.keys() {
            let number = self.numbers.get(address).copied().or_else(|| spare.next());
            numbers.insert(*address, number.expect("`Plan::check_limits` limits the frontends"));
            numbers.insert(SocketAddr::new(address.ip(), 0), ADDRESS_ONLY);
        }
        numbers
    }
}

/// The half of a service's id that its pools have.
#[expect(clippy::cast_possible_truncation, reason = "that is the point")]
pub(super) fn pool_id(service: u64) -> u32 {
    service as u32
}

fn pool(frontend: &Frontend, backends: &Backends) -> Result<Pool> {
    let schedule = schedule(frontend.policy, &frontend.candidates);
    let mut pool = Pool {
        service: pool_id(frontend.service),
        candidate_count: frontend.candidates.len().try_into()?,
        schedule_length: schedule.len().try_into()?,
        policy: frontend.policy,
        restricted: frontend.allow.is_some().into(),
        local: frontend.local.into(),
        ..Pool::zeroed()
    };
    pool.schedule[..schedule.len()].copy_from_slice(&schedule);
    for (slot, &(address, weight)) in pool.candidates.iter_mut().zip(&frontend.candidates) {
        let backend = backends.index(BackendKey { service: frontend.service, address });
        let backend = backend.with_context(|| format!("{address} is not in the backend table"))?;
        *slot = Candidate { backend, weight };
        if frontend.preferred == Some(address) {
            pool.padding = backend + 1;
        }
    }
    Ok(pool)
}

/// Counted from the end, a prefix's length is the same for an IPv4 address and its mapped form.
fn encode_prefix((scope, prefix): (u32, IpNet)) -> Key<ScopedAddress> {
    let host_bits = u32::from(prefix.max_prefix_len() - prefix.prefix_len());
    Key::new(
        ScopedAddress::BITS - host_bits,
        ScopedAddress { scope, address: prefix.addr().into() },
    )
}

fn decode_prefix(key: &Key<ScopedAddress>) -> Result<(u32, IpNet)> {
    let ScopedAddress { scope, address } = key.data();
    let address = IpAddr::from(address);
    let host_bits = u8::try_from(ScopedAddress::BITS - key.prefix_len())?;
    Ok((
        scope,
        IpNet::new(address, IpNet::from(address).max_prefix_len().saturating_sub(host_bits))?,
    ))
}
