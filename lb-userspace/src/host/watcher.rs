//! Follows the host's network on a thread of its own. The kernel answers a netlink request within the
//! call that sends it, which blocks for as long as anybody holds the RTNL lock.

use std::{
    collections::BTreeSet, collections::hash_map::Entry, net::IpAddr, sync::Arc, time::Duration,
};

use anyhow::Result;
use futures_util::{FutureExt as _, Stream, StreamExt as _};
use ipnet::IpNet;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{Host, Netlink, fib::Fib, netlink::Change};
use crate::worker;

/// How long changes of links and routes are gathered, since they come in bursts.
const TOPOLOGY_DELAY: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What the thread is asked for.
#[derive(Clone, Default)]
struct Request {
    addresses: BTreeSet<IpAddr>,
    refreshes: u64,
}

pub(crate) struct Watcher(watch::Sender<Request>);

impl Watcher {
    /// Calls `publish` with the host at first, and after each change that may matter.
    pub(crate) fn start(publish: impl Fn(Result<Arc<Host>>) + Send + 'static) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (netlink, changes) = {
            let _context = runtime.enter();
            Netlink::open()?
        };
        let (sender, requests) = watch::channel(Request::default());
        worker::spawn("netlink", move || {
            runtime.block_on(follow(netlink, changes, requests, publish));
        });
        Ok(Self(sender))
    }

    /// Has later hosts carry the routes to these addresses, and to no others.
    pub(crate) fn track_routes(&self, addresses: BTreeSet<IpAddr>) {
        self.0.send_if_modified(|request| {
            let is_new = request.addresses != addresses;
            request.addresses = addresses;
            is_new
        });
    }

    /// Has the host read anew. Returns the [`Host::refreshes`] of the first that is read after this call.
    pub(crate) fn refresh(&self) -> u64 {
        self.0.send_modify(|request| request.refreshes += 1);
        self.0.borrow().refreshes
    }
}

async fn follow(
    netlink: Netlink,
    mut changes: impl Stream<Item = Change> + Unpin,
    mut requests: watch::Receiver<Request>,
    publish: impl Fn(Result<Arc<Host>>),
) {
    let (mut host, mut fib, mut request) = (Host::default(), Fib::default(), Request::default());
    let mut reread_at = Some(Instant::now());
    loop {
        let mut matters = false;
        tokio::select! {
            outcome = requests.changed() => {
                if outcome.is_err() {
                    return;
                }
                (request, matters) = (requests.borrow_and_update().clone(), true);
            }
            Some(first) = changes.next() => {
                for change in std::iter::successors(Some(first), |_| changes.next().now_or_never().flatten()) {
                    match change {
                        Change::Neighbour(neighbour, state) => {
                            let was_known = host.neighbours.contains_key(&neighbour);
                            matters |= host.note_neighbour(neighbour, state);
                            if was_known != host.neighbours.contains_key(&neighbour) && host.is_one_of_several_gateways(neighbour) {
                                fib.forget_answers();
                                reread_at = reread_at.or(Some(Instant::now() + TOPOLOGY_DELAY));
                            }
                        }
                        Change::Address => reread_at = Some(Instant::now()),
                        Change::Topology => reread_at = reread_at.or(Some(Instant::now() + TOPOLOGY_DELAY)),
                    }
                }
            }
            () = sleep_until(reread_at.unwrap_or_else(Instant::now)), if reread_at.is_some() => {}
        }
        let reread = reread_at.take_if(|time| *time <= Instant::now()).is_some()
            || (matters && (host.links.is_empty() || host.refreshes != request.refreshes));
        if matters || reread {
            let updated = update(&netlink, &mut host, &mut fib, &request, reread).await;
            if updated.is_err() {
                reread_at = Some(Instant::now() + RETRY_INTERVAL);
            }
            publish(updated.map(|()| Arc::new(host.clone())));
        }
        // The datapath's packets pass the kernel by, which would so never notice a neighbour move.
        for neighbour in host.take_stale_next_hops() {
            let _waiting = worker::waiting_for(super::NETLINK_WAIT);
            netlink.use_neighbour(neighbour).await;
        }
    }
}

async fn update(
    netlink: &Netlink,
    host: &mut Host,
    fib: &mut Fib,
    request: &Request,
    reread: bool,
) -> Result<()> {
    let _waiting = worker::waiting_for(super::NETLINK_WAIT);
    if reread {
        let (mut latest, tables) = netlink.snapshot().await?;
        let running = latest.links.values().filter(|link| link.is_running);
        fib.replace(tables, &running.flat_map(|link| &link.addresses).map(IpNet::addr).collect());
        for question in fib.unanswered() {
            fib.answer(question, netlink.next_hop(question).await?);
        }
        latest.set_fib(fib.entries());
        let before = std::mem::replace(host, latest);
        host.note_changes_since(&before, std::time::Instant::now());
        host.refreshes = request.refreshes;
    }
    host.routes.retain(|address, _| request.addresses.contains(address));
    for &address in &request.addresses {
        if let Entry::Vacant(unknown) = host.routes.entry(address) {
            unknown.insert(netlink.route(address).await?);
        }
    }
    Ok(())
}
