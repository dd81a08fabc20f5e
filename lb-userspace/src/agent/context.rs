//! What the threads that judge, survey and reset go by. The loop gives them the latest.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread::{self, Thread},
    time::Duration,
};

use lb_common::{
    layout::ConntrackEntry,
    net::{Port, Tuple},
    tcp::Side,
};

use super::{probes::Probed, view::View};
use crate::{
    datapath::{Installed, Table, segments::End},
    model::BackendKey,
    plan::Reach,
    worker::lock,
};

pub(super) struct Context {
    /// What the maps hold.
    pub view: Arc<View>,
    pub installed: Arc<Installed>,
    pub probes: BTreeMap<BackendKey, Probed>,
    /// Each backend by the index that its connections have.
    keys: BTreeMap<u16, BackendKey>,
}

impl Context {
    pub(super) fn new(
        view: Arc<View>,
        installed: Arc<Installed>,
        probes: BTreeMap<BackendKey, Probed>,
    ) -> Self {
        let keys = installed.iter().map(|(&key, backend)| (backend.index, key)).collect();
        Self { view, installed, probes, keys }
    }

    pub(super) fn index(&self, key: BackendKey) -> Option<u16> {
        self.installed.get(&key).map(|backend| backend.index)
    }

    pub(super) fn key(&self, index: u16) -> Option<BackendKey> {
        self.keys.get(&index).copied()
    }

    /// How the backend with this index is reached.
    pub(super) fn reach(&self, index: u16) -> Reach {
        let backend = self.key(index).and_then(|key| self.view.plan.backends.get(&key));
        backend.map_or(Reach::Unreachable, |backend| backend.reach)
    }

    /// The backend's end of a connection.
    pub(super) fn backend_end(&self, entry: &ConntrackEntry) -> End {
        let mut entry = *entry;
        // A replica has no direct port yet, and a node that has booted may have changed it.
        if entry.state.hands_over()
            && let Some(key) = self.key(entry.backend)
            && let Some(route) = self.view.plan.direct.routes.get(&(key, entry.frontend()))
        {
            entry.tuples[Side::Backend as usize].destination_port = Port::new(route.offer.port);
        }
        End::backend(&entry, self.reach(entry.backend))
    }

    /// The tuple that the client sends, if `reply` is one from another node's direct port.
    pub(super) fn handed_over_as(&self, reply: &Tuple) -> Option<Tuple> {
        let port = SocketAddr::from(reply.sender());
        let mut routes = self.view.plan.direct.routes.values();
        let route =
            routes.find(|it| SocketAddr::new(it.handover.backend.ip(), it.offer.port) == port)?;
        Some(Tuple::new(&reply.receiver(), &route.handover.frontend.into()))
    }

    /// The backend's established connections, a peer's and guarded ones included.
    pub(super) fn connections(&self, table: &Table, key: BackendKey) -> u32 {
        self.index(key).and_then(|index| table.load(index).ok()).map_or(0, |load| load.established)
    }
}

/// Holds the latest context for any number of threads.
#[derive(Clone, Default)]
pub(super) struct Contexts(Arc<Shared>);

#[derive(Default)]
struct Shared {
    latest: Mutex<Option<Arc<Context>>>,
    changed: Condvar,
    /// The threads that are in [`Contexts::rest`].
    resting: Mutex<Vec<Thread>>,
}

impl Contexts {
    pub(super) fn publish(&self, context: Context) {
        let _before = lock(&self.0.latest).replace(Arc::new(context));
        self.0.changed.notify_all();
        lock(&self.0.resting).iter().for_each(Thread::unpark);
    }

    /// `None` until the maps have been written.
    pub(super) fn latest(&self) -> Option<Arc<Context>> {
        lock(&self.0.latest).clone()
    }

    /// Waits up to `timeout` for another context than `known`, and returns the latest.
    pub(super) fn next(
        &self,
        known: Option<&Arc<Context>>,
        timeout: Duration,
    ) -> Option<Arc<Context>> {
        let is_known =
            |latest: &mut Option<_>| latest.as_ref().map(Arc::as_ptr) == known.map(Arc::as_ptr);
        let waited = self.0.changed.wait_timeout_while(lock(&self.0.latest), timeout, is_known);
        waited.unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    /// As [`next`](Self::next), but an [`Alarm`](crate::worker::Alarm) ends the wait too.
    pub(super) fn rest(
        &self,
        known: Option<&Arc<Context>>,
        timeout: Duration,
    ) -> Option<Arc<Context>> {
        let this = thread::current();
        lock(&self.0.resting).push(this.clone());
        if self.latest().as_ref().map(Arc::as_ptr) == known.map(Arc::as_ptr) {
            thread::park_timeout(timeout);
        }
        lock(&self.0.resting).retain(|other| other.id() != this.id());
        self.latest()
    }
}
