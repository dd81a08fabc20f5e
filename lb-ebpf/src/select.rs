//! Selects a backend from a pool.

use lb_common::{
    hash,
    layout::{Backend, Candidate, Load, Policy, Pool, ScopedAddress},
    net::{Port, Tuple},
    time::{Instant, Ticks},
};

use crate::sys::{self, MapPtr, field, maps};

/// Least connections compares this many backends, so that a large pool costs no more than a small one.
const COMPARED: u32 = 8;

/// How long a backend that refused a SYN is passed over. By then a probe has usually noticed.
const REFUSAL_PENALTY: Ticks = Ticks::milliseconds(500);

/// Stands for `None` in place of a backend's index, since a global function returns only a scalar.
pub(crate) const NO_BACKEND: u32 = u32::MAX;

/// The index of the backend for a client of `frontend`, if it has any.
///
/// The backend `avoided`, and a penalized one, are selected only for want of another.
#[inline(always)]
pub(crate) fn backend(frontend: u32, client: &Tuple, is_local: bool, avoided: u32) -> Option<u32> {
    let chosen = select_by_policy(frontend, client, is_local);
    if chosen == NO_BACKEND {
        return None;
    }
    if chosen != avoided && !is_penalized(chosen, sys::now()) {
        return Some(chosen);
    }
    let other = select_first_available(frontend, sys::random(), avoided);
    Some(if other == NO_BACKEND { chosen } else { other })
}

/// Has SYNs avoid a backend that has just refused one, for [`REFUSAL_PENALTY`].
#[inline(always)]
pub(crate) fn penalize(backend: u32) {
    if let Some(load) = maps::load(backend) {
        field!(load, Load.refused).set(sys::now());
    }
}

/// Whether the backend has just refused a SYN.
#[inline(always)]
pub(crate) fn has_refused(backend: u32) -> bool {
    is_penalized(backend, sys::now())
}

/// Whether `frontend` has a backend that is not penalized.
#[inline(always)]
pub(crate) fn has_available(frontend: u32) -> bool {
    select_first_available(frontend, 0, NO_BACKEND) != NO_BACKEND
}

/// The first backend that is neither penalized nor `avoided`, going round the candidates from `start`.
#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn select_first_available(frontend: u32, start: u32, avoided: u32) -> u32 {
    let Some(pool) = maps::pool(frontend) else { return NO_BACKEND };
    let (count, now) = (u32::from(field!(pool, Pool.candidate_count).get()), sys::now());
    for step in 0..=u32::from(u8::MAX) {
        if step >= count {
            break;
        }
        let backend = candidate(pool, (start % count + step) % count).backend.into();
        if backend != avoided && !is_penalized(backend, now) {
            return backend;
        }
    }
    NO_BACKEND
}

#[inline(always)]
fn is_penalized(backend: u32, now: Instant) -> bool {
    maps::load(backend)
        .is_some_and(|load| field!(load, Load.refused).get().is_within(REFUSAL_PENALTY, now))
}

#[expect(unsafe_code, reason = "a global function")]
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn select_by_policy(frontend: u32, client: &Tuple, is_local: bool) -> u32 {
    let (Some(pool), Some(client)) = (maps::pool(frontend), sys::checked(client)) else {
        return NO_BACKEND;
    };
    if field!(pool, Pool.candidate_count).get() == 0 {
        return NO_BACKEND;
    }
    let preferred = field!(pool, Pool.padding).get();
    if is_local && preferred != 0 {
        return u32::from(preferred) - 1;
    }
    match field!(pool, Pool.policy).get() {
        Policy::STICKY => sticky(pool, client),
        Policy::MAGLEV => candidate(pool, hashed(pool, client, client.source_port)).backend.into(),
        Policy::ROUND_ROBIN => candidate(pool, next_turn(frontend, pool)).backend.into(),
        _ => least_loaded(pool, next_turn(frontend, pool)),
    }
}

#[inline(always)]
fn candidate(pool: MapPtr<Pool>, index: u32) -> Candidate {
    field!(pool, Pool.candidates).at(index as usize).get()
}

#[inline(always)]
fn scheduled(pool: MapPtr<Pool>, position: u32) -> u32 {
    let length = u32::from(field!(pool, Pool.schedule_length).get()).max(1);
    field!(pool, Pool.schedule).at((position % length) as usize).get().into()
}

#[inline(always)]
fn next_turn(frontend: u32, pool: MapPtr<Pool>) -> u32 {
    scheduled(pool, maps::turn(frontend).map_or(0, |turn| turn.fetch_add(1)))
}

#[inline(always)]
fn hashed(pool: MapPtr<Pool>, client: &Tuple, port: Port) -> u32 {
    scheduled(pool, (hash::endpoint(&client.source, port) >> 32) as u32)
}

/// The client's last backend if that is still eligible, or else the one at the hash of its address.
///
/// The hash alone would move some clients whenever any backend comes or goes.
#[inline(always)]
fn sticky(pool: MapPtr<Pool>, client: &Tuple) -> u32 {
    let key = ScopedAddress { scope: field!(pool, Pool.service).get(), address: client.source };
    if let Some(index) = maps::affinity(&key).map(MapPtr::get)
        && let Some(backend) = maps::backend(index)
        && field!(backend, Backend.eligible).get() != 0
        && field!(backend, Backend.service).get() & u64::from(u32::MAX) == u64::from(key.scope)
        && field!(backend, Backend.endpoint).get().address.is_ipv4() == client.source.is_ipv4()
    {
        return index;
    }
    let index = candidate(pool, hashed(pool, client, Port::ANY)).backend.into();
    maps::set_affinity(&key, index);
    index
}

/// The backend with the fewest connections for its weight, among the candidates from `first` on.
///
/// Ties go to `first`, so that connections too short to overlap still follow the weights.
#[inline(always)]
fn least_loaded(pool: MapPtr<Pool>, first: u32) -> u32 {
    let count = u32::from(field!(pool, Pool.candidate_count).get());
    let (mut best, now) = (candidate(pool, first), sys::now());
    let mut best_load = load(best, now);
    for step in 1..COMPARED {
        if step >= count {
            break;
        }
        let other = candidate(pool, (first + step) % count);
        let other_load = load(other, now);
        if other_load * u64::from(best.weight) < best_load * u64::from(other.weight) {
            (best, best_load) = (other, other_load);
        }
    }
    best.backend.into()
}

/// A candidate's balanced connections. Handshakes count, or a burst of SYNs would all see the same least-loaded backend.
#[inline(always)]
fn load(candidate: Candidate, now: Instant) -> u64 {
    let Some(load) = maps::load(candidate.backend.into()) else { return 0 };
    if field!(load, Load.refused).get().is_within(REFUSAL_PENALTY, now) {
        return u32::MAX.into();
    }
    // Two CPUs' steps can be counted out of order, which shows for a moment as -1.
    let sum = field!(load, Load.opening).get().wrapping_add(field!(load, Load.established).get());
    let sum = sum.wrapping_sub(field!(load, Load.padding).get());
    sum.cast_signed().max(0).cast_unsigned().into()
}
