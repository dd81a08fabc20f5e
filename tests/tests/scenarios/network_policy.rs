//! A pod reaches a frontend only if the node's policy lets it.

use std::{net::SocketAddr, time::Duration};

use nix::sys::signal::Signal;
use testbed::{Carrier, Family, Host, Lab, MIB, Stream, Subnet, TIMEOUT, stretched, wait_until};

use crate::{default_lab, foreign::has_tcx, local_clients::clients};

on_two_wires!(only_the_pods_that_the_policy_admits_are_served);

/// Rules in the shape of Calico's: one chain judges each new connection of a pod, to the node or
/// through it. The pod with the number `admitted` may connect, and any other gets `verdict`.
///
/// Before that a rule looks for a socket, as one does for a transparent proxy.
fn set_policy(lab: &Lab, admitted: u8, verdict: &str) {
    let ip = if lab.family == Family::V4 { "ip" } else { "ip6" };
    let (pods, admitted) =
        (Subnet::Routed.prefix(lab.family, 0), Subnet::Routed.address(lab.family, admitted));
    let hook = |hook| {
        format!(
            "chain {hook} {{ type filter hook {hook} priority 0; {ip} saddr {pods} meta l4proto tcp jump from-workload; }}"
        )
    };
    lab.balancer.add_rules(&format!(
        "table {ip} calico
        flush table {ip} calico
        table {ip} calico {{
            chain from-workload {{
                ct state established,related accept
                ct state invalid drop
                {ip} saddr {admitted} accept
                meta l4proto tcp {verdict}
            }}
            chain proxy {{ type filter hook prerouting priority -150; socket transparent 1 counter; }}
            chain nat-outgoing {{
                type nat hook postrouting priority 100
                {ip} saddr {pods} oifname eth0 masquerade fully-random
            }}
            {}\n{}
        }}",
        hook("input"),
        hook("forward"),
    ));
}

/// A denied connect can only be given up on. That is no race, since a reply would come at once.
#[track_caller]
fn assert_kept_out(pod: &Host, frontend: SocketAddr) {
    let attempt = pod.inside(|| Stream::open(None, frontend, Duration::from_millis(200)));
    assert!(attempt.is_err(), "{} got through to {frontend}", pod.name);
}

fn only_the_pods_that_the_policy_admits_are_served(lab: &Lab) {
    lab.expect_carrier(Carrier::Deferred("every client is local"));
    let ([backend], holder) = (lab.add_backends(), lab.add_host("holder", Subnet::Near, 100));
    // It has the second frontend's port, as an apiserver beside a VIP does.
    let _bystander = lab.serve(&lab.balancer, lab.node(6443));
    let frontends = [lab.node(443), lab.node(6443), SocketAddr::new(lab.address(100), 6443)];
    let config = |options: &str| {
        let frontends = frontends.map(|frontend| frontend.to_string());
        let backend = backend.address;
        lab.config_of(&format!(
            "{{name: api, frontends: {frontends:?}, backends: ['{backend}'], {options}}}"
        ))
    };
    let mut agent = lab.start(&config(""));
    agent.await_all_up();
    let [_, routed, bridged] = clients(lab, &agent);
    let assert_serves = |pod: &Host| {
        for frontend in frontends {
            let stream = pod.connect(frontend);
            assert_eq!(stream.backend, "b1");
            stream.assert_echoes(MIB / 16);
        }
    };

    for verdict in ["drop", "reject", "reject with tcp reset"] {
        for (number, admitted, denied) in [(2, &routed, &bridged), (3, &bridged, &routed)] {
            set_policy(lab, number, verdict);
            assert_serves(admitted);
            for frontend in frontends {
                assert_kept_out(denied, frontend);
            }
        }
    }
    assert_eq!(agent.each_backend("connections_total"), [18]);
    assert!(agent.counter("packets/policy_asked") >= 36);
    // The SYNs that asked have reached nobody.
    assert_eq!((holder.statistic("TcpInSegs"), lab.balancer.statistic("TcpPassiveOpens")), (0, 0));
    assert_eq!(lab.balancer.run("ss -Htn state syn-recv"), "");

    // The masquerade gives both pods the node's address, which `allow` does not take for theirs.
    let only = |number| format!("allow: ['{}']", Subnet::Routed.address(lab.family, number));
    agent.reload(&config(&format!("allow: ['{}']", lab.address(1)))).expect_success();
    assert_kept_out(&bridged, frontends[2]);
    agent.reload(&config(&only(3))).expect_success();

    // Whoever removes our programs does not lock the pods out for good.
    testbed::detach_link(&lab.sandbox.path("bpf/lb/apilb_link_lookup"));
    wait_until("the look-up program is back", || {
        bridged.inside(|| Stream::open(None, frontends[0], stretched(TIMEOUT))).is_ok()
    });
    agent.process.stop(Signal::SIGKILL);
    assert_serves(&bridged);
    assert_kept_out(&routed, frontends[0]);
    // The address arrives, and no agent tells the datapath.
    lab.add_vip();
    assert_serves(&bridged);
}

/// Looking for the local apiserver's socket must not pass for the policy's consent.
#[test]
fn a_denied_pod_gains_nothing_by_repeating_its_syn_to_a_dead_apiserver() {
    let lab = default_lab();
    let [remote] = lab.add_backends();
    let agent = lab.start(&lab.config(lab.frontend(), &[lab.frontend(), remote.address], ""));
    agent.await_state(remote.address, "up");
    let [_, admitted, denied] = clients(&lab, &agent);
    // The first SYN is dropped, and the second is rejected.
    set_policy(&lab, 2, "numgen inc mod 2 0 drop; meta l4proto tcp reject with tcp reset");
    denied.assert_refused(lab.frontend());
    assert_eq!(admitted.connect(lab.frontend()).backend, "b1");
}

/// The `bandwidth` plugin adds an `ingress` qdisc to a new pod's veth, and fails if the place is taken.
#[test]
fn the_bandwidth_plugin_finds_room_on_a_new_pod() {
    let lab = default_lab();
    let agent = lab.balance(&lab.add_backends::<1>(), "");
    lab.balancer.run("ip link add limited up type veth peer name other");
    // A reload waits until the agent has acted on the host's network.
    lab.balancer.apilb(&["reload"]).expect_success();
    lab.balancer.run("tc qdisc add dev limited ingress");
    let pod = lab.add_pod(2, false);
    let is_served = |name| agent.status()["local_interfaces"].to_string().contains(name);
    wait_until("the other pod is served", || is_served("pod2"));
    pod.connect(lab.frontend()).assert_echoes(1000);
    if has_tcx(&lab.balancer) {
        assert!(is_served("limited"));
    } else {
        assert!(agent.warns_of("cannot attach to tc on limited"));
    }
}
