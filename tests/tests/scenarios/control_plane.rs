//! Real apiservers that restart, or lose etcd, under load.

use std::{
    net::TcpStream,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use testbed::{Agent, Cluster, Lab, Load, Outcome, REQUEST_TIMEOUT, stretched, wait_until};

/// New connections a second.
const RATE: u32 = 20;

fn balance(lab: &Lab, cluster: &Cluster) -> Agent {
    let agent = lab.start(&lab.config(lab.frontend(), &cluster.addresses(), &cluster.health()));
    agent.await_all_up();
    agent
}

fn start_load(lab: &Lab, cluster: &Cluster) -> Load {
    cluster.api.load_with_timeout(lab.frontend(), RATE, stretched(REQUEST_TIMEOUT))
}

#[track_caller]
fn assert_none_failed(load: Load, cluster: &Cluster) {
    let attempts = load.finish(&cluster.api);
    let failed: Vec<_> =
        attempts.iter().filter(|one| !matches!(one.outcome, Outcome::Served(_))).collect();
    assert!(!attempts.is_empty() && failed.is_empty(), "of {}: {failed:#?}", attempts.len());
}

#[test]
fn a_rolling_restart_fails_no_request() {
    let lab = crate::heavy_lab();
    let mut cluster =
        Cluster::start_apart(&lab, "--anonymous-auth=false --shutdown-delay-duration=3s");
    let agent = balance(&lab, &cluster);
    let load = start_load(&lab, &cluster);

    for (index, address) in cluster.addresses().into_iter().enumerate() {
        let watch = cluster.api.watch_each(lab.frontend(), 3).swap_remove(index);
        cluster.apiservers[index].1.signal(Signal::SIGTERM);
        wait_until("the listener has closed", || {
            lab.client.inside(|| TcpStream::connect(address).is_err())
        });
        agent.await_state(address, "down");
        let name = format!("after-{index}");
        cluster.kubectl(lab.frontend(), &format!("create configmap {name}"));
        watch.await_event(&name);

        // The apiserver waits for its last client.
        drop(watch);
        assert_eq!(cluster.apiservers[index].1.wait(), Some(0));
        let ended = Instant::now();
        cluster.restart(index);
        agent.await_all_up();
        wait_until("it is refilled", || load.first_answer(address, ended).is_some());
    }
    assert_none_failed(load, &cluster);
}

#[test]
fn while_etcd_stalls_cached_reads_flow_and_no_watch_is_cut() {
    /// Longer than a hung backend keeps its connections.
    const STALL: Duration = Duration::from_secs(12);

    let lab = crate::heavy_lab();
    let cluster = Cluster::start_apart(&lab, "--anonymous-auth=false");
    let agent = balance(&lab, &cluster);
    let watches = cluster.api.watch_each(lab.frontend(), 3);
    let load = start_load(&lab, &cluster);

    cluster.etcd.signal(Signal::SIGSTOP);
    for address in cluster.addresses() {
        agent.await_state(address, "unready");
    }
    let stalled = Instant::now();
    wait_until("the stall has lasted", || {
        let cached = cluster.api.get(lab.frontend(), "/api/v1/namespaces?resourceVersion=0");
        assert!(cached.unwrap().contains("kube-system"));
        stalled.elapsed() > STALL
    });

    cluster.etcd.signal(Signal::SIGCONT);
    agent.await_all_up();
    cluster.kubectl(lab.frontend(), "create configmap afterwards");
    for watch in watches {
        watch.await_event("afterwards");
    }
    assert_none_failed(load, &cluster);
}
