//! Other programs on our interface. These take TCX on Linux 6.6 and later, and filters before.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use testbed::{
    Agent, Backend, Carrier, Deadline, Family, Lab, MIB, TIMEOUT, Verdict, Wire, wait_until,
};

use crate::foreign::{Foreign, has_tcx};

const DIRECTIONS: [&str; 2] = ["ingress", "egress"];

/// A remote backend needs our ingress program. A local one on another port needs egress too.
struct Site {
    agent: Agent,
    frontends: [SocketAddr; 2],
    local: Backend,
    config: String,
}

impl Site {
    fn start(lab: &Lab) -> Self {
        let ([remote], local) = (lab.add_backends(), lab.serve(&lab.balancer, lab.node(7443)));
        let frontends = [lab.frontend(), lab.node(443)];
        let service = |name, frontend, Backend { address, .. }: &Backend| {
            format!(
                "{{name: {name}, frontends: [\"{frontend}\"], backends: [\"{address}\"], health: {{kind: none}}}}"
            )
        };
        let services =
            [service("remote", frontends[0], &remote), service("local", frontends[1], &local)];
        let config = lab.config_of(&services.join(", "));
        Self { agent: lab.start(&config), frontends, local, config }
    }

    #[track_caller]
    fn assert_balances(&self, lab: &Lab) {
        for frontend in self.frontends {
            lab.client.connect(frontend).assert_echoes(MIB / 4);
        }
    }

    /// Asserts that the programs see traffic that is none of our business.
    #[track_caller]
    fn assert_working(&self, lab: &Lab, programs: &[Foreign]) {
        let before: Vec<_> = programs.iter().map(Foreign::packets).collect();
        lab.client.connect(self.local.address).assert_echoes(1000);
        for (program, before) in programs.iter().zip(before) {
            assert!(program.packets() > before, "program {} saw nothing", program.id());
        }
    }

    fn others(&self) -> Value {
        let status = self.agent.status();
        let mut interfaces = status["interfaces"].as_array().unwrap().iter();
        interfaces.find(|interface| interface["name"] == "eth0").unwrap()["other_programs"].clone()
    }

    /// The log tells of each move at once, and the status only when the worker has checked every hook.
    fn await_overtaking(&self, name: &str) {
        for program in DIRECTIONS.map(|direction| format!("{name}_{direction}")) {
            self.agent.await_log(&format!("moved ahead of {program}"));
            wait_until(&format!("the status has {program} behind us"), || {
                let is_behind = |other: &Value| other["name"] == program && other["ahead"] == false;
                self.others().as_array().unwrap().iter().any(is_behind)
            });
        }
    }

    fn detach(&mut self, lab: &Lab) {
        self.agent.process.stop(Signal::SIGTERM);
        lab.balancer.apilb(&["detach"]).expect_success();
        assert!(!lab.sandbox.path("bpf/lb").exists(), "pins are left");
    }
}

/// A program for each direction, named `NAME_DIRECTION`.
fn pair(lab: &Lab, name: &str, verdict: Verdict, attach: fn(&Foreign, &str)) -> [Foreign; 2] {
    DIRECTIONS.map(|direction| {
        let program = Foreign::load(lab, &format!("{name}_{direction}"), verdict);
        attach(&program, direction);
        program
    })
}

/// What `status` says of a [`pair`] that runs after us.
fn behind_us(name: &str, [ingress, egress]: &[Foreign; 2]) -> Value {
    json!([
        {"hook": "ingress", "name": format!("{name}_ingress"), "id": ingress.id(), "ahead": false},
        {"hook": "egress", "name": format!("{name}_egress"), "id": egress.id(), "ahead": false},
    ])
}

/// All that is attached to the balancer's `eth0`, by the kernel's account.
fn attachments(lab: &Lab) -> String {
    let tcx = [TcAttachType::Ingress, TcAttachType::Egress].map(|point| {
        let found = lab.balancer.inside(|| SchedClassifier::query_tcx("eth0", point).ok());
        found.iter().flat_map(|(_, programs)| programs).map(ProgramInfo::id).collect::<Vec<_>>()
    });
    let listings = [
        "ip link show eth0",
        "tc qdisc show",
        "tc filter show dev eth0 ingress",
        "tc filter show dev eth0 egress",
    ];
    format!("{}TCX: {tcx:?}", listings.map(|line| lab.balancer.run(line)).concat())
}

fn was_there_first(lab: &Lab, attach: fn(&Foreign, &str)) {
    let theirs = pair(lab, "cni", Verdict::EndsTheChain, attach);
    let found = attachments(lab);
    let mut site = Site::start(lab);
    site.assert_balances(lab);
    site.assert_working(lab, &theirs);
    assert_eq!(site.others(), behind_us("cni", &theirs));
    let text = lab.balancer.apilb(&["status"]).expect_success();
    assert!(text.contains(&format!("cni_egress (id {}) at egress", theirs[1].id())), "{text}");

    site.detach(lab);
    assert_eq!(attachments(lab), found);
    site.assert_working(lab, &theirs);
}

#[test]
fn a_program_that_ends_the_chain_was_there_first() {
    was_there_first(&crate::lab_on(Wire::TcOffloaded, Family::V4), Foreign::attach_first);
}

#[test]
fn a_filter_that_ends_the_chain_was_there_first() {
    was_there_first(&crate::lab_on(Wire::XdpOffloaded, Family::V6), Foreign::attach_filter);
}

#[test]
fn a_program_that_ends_the_chain_gets_in_front_later() {
    let lab = &crate::lab_on(Wire::TcOffloaded, Family::V6);
    let mut site = Site::start(lab);
    assert_eq!(site.others(), json!([]));
    // The copy that goes in front must use the maps of the new table.
    site.agent.reload(&format!("{}max-connections: 100000", site.config)).expect_success();
    let theirs = pair(lab, "cni", Verdict::EndsTheChain, Foreign::attach_first);
    site.await_overtaking("cni");
    site.assert_balances(lab);
    site.assert_working(lab, &theirs);
    assert_eq!(site.others(), behind_us("cni", &theirs));

    // And another, while no agent runs.
    site.agent.process.stop(Signal::SIGKILL);
    let later = pair(lab, "next", Verdict::EndsTheChain, Foreign::attach_first);
    site.agent = lab.start(&site.config);
    site.assert_balances(lab);

    // Before Linux 6.6 the qdisc is ours, and must stay for their sake.
    site.detach(lab);
    site.assert_working(lab, &later);
    assert!(!attachments(lab).contains("apilb_"), "{}", attachments(lab));
}

#[test]
fn getting_ahead_again_misses_no_packet() {
    let lab = &crate::lab_on(Wire::Tc, Family::V4);
    let site = Site::start(lab);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        // A segment that we miss reaches the stack, which resets its connection.
        for stream in site.frontends.map(|frontend| lab.client.connect(frontend)) {
            let is_over = &is_over;
            scope.spawn(move || {
                let deadline = Deadline::after(TIMEOUT);
                while !is_over.load(Ordering::Relaxed) {
                    assert!(!deadline.has_passed(), "the rounds did not end");
                    stream.assert_echoes(100);
                }
            });
        }
        for name in ["one", "two", "three"] {
            pair(lab, name, Verdict::PassesOn, Foreign::attach_first);
            site.await_overtaking(name);
        }
        is_over.store(true, Ordering::Relaxed);
    });
    let resets = lab.balancer.run("nstat -asz TcpOutRsts");
    assert_eq!(resets.split_whitespace().nth(2), Some("0"), "{resets}");
    let others = site.others();
    assert_eq!(others.as_array().unwrap().len(), 6, "an old copy of ours is left: {others:#}");
}

#[test]
fn another_xdp_program_keeps_its_place() {
    let lab = &crate::lab_on(Wire::TcOffloaded, Family::V4);
    let theirs = [Foreign::load(lab, "cni_xdp", Verdict::XdpPass)];
    theirs[0].attach_xdp("xdpdrv");
    let found = attachments(lab);
    let insists = lab.sandbox.write("xdp.yaml", "datapath: xdp\ninterfaces: [eth0]");
    lab.balancer.apilb(&["run", "--config", &insists]).expect_error("another XDP program");
    assert_eq!(attachments(lab), found);

    let mut site = Site::start(lab);
    site.assert_balances(lab);
    site.assert_working(lab, &theirs);
    let expected = json!([{"hook": "xdp", "name": "cni_xdp", "id": theirs[0].id(), "ahead": true}]);
    assert_eq!(site.others(), expected);
    site.detach(lab);
    assert_eq!(attachments(lab), found);
}

#[test]
fn detach_removes_our_qdisc_and_no_other() {
    let lab = &crate::lab_on(Wire::Xdp, Family::V4);
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let bare = attachments(lab);
    let mut site = Site::start(lab);
    // The record of who added it outlives the agent.
    site.agent.process.stop(Signal::SIGKILL);
    site.agent = lab.start(&site.config);
    site.assert_balances(lab);
    site.detach(lab);
    assert_eq!(attachments(lab), bare);

    lab.balancer.run("tc qdisc add dev eth0 clsact");
    let with_theirs = attachments(lab);
    site.agent = lab.start(&site.config);
    site.assert_balances(lab);
    site.detach(lab);
    assert_eq!(attachments(lab), with_theirs);
}

#[test]
fn a_plain_ingress_qdisc_works_with_tcx_and_is_named_without() {
    let lab = &crate::lab_on(Wire::TcOffloaded, Family::V4);
    lab.balancer.run("tc qdisc add dev eth0 ingress");
    let found = attachments(lab);
    if has_tcx(&lab.balancer) {
        let mut site = Site::start(lab);
        site.assert_balances(lab);
        site.detach(lab);
    } else {
        let config = lab.sandbox.write("apilb.yaml", "interfaces: [eth0]");
        let mut agent =
            lab.balancer.spawn(&mut lab.balancer.apilb_command(&["run", "--config", &config]));
        assert_eq!(agent.wait(), Some(1));
        assert!(agent.log().contains("on eth0: it has an `ingress` qdisc"), "{}", agent.log());
    }
    assert_eq!(attachments(lab), found);
}

#[test]
fn a_filter_of_another_kind_holds_the_first_priority() {
    let lab = &crate::lab_on(Wire::TcOffloaded, Family::V4);
    lab.balancer.run("tc qdisc add dev eth0 clsact");
    lab.balancer.run(
        "tc filter add dev eth0 ingress pref 1 protocol ip u32 match ip protocol 17 0xff flowid 1:1",
    );
    let found = attachments(lab);
    let mut site = Site::start(lab);
    site.assert_balances(lab);
    // No filter can get in front of that one, and TCX runs before all filters.
    let ahead = !has_tcx(&lab.balancer);
    let expected = json!([{"hook": "ingress", "name": "u32 filter", "id": null, "ahead": ahead}]);
    assert_eq!(site.others(), expected);

    // We still get ahead of those that we can.
    let theirs = Foreign::load(lab, "cni", Verdict::EndsTheChain);
    theirs.attach_first("egress");
    site.agent.await_log("moved ahead of cni");
    wait_until("both are listed", || site.others().as_array().unwrap().len() == 2);
    site.agent.await_log_exactly("moved ahead", 1);
    site.detach(lab);
    let ingress = lab.balancer.run("tc filter show dev eth0 ingress");
    assert!(ingress.contains("u32") && found.contains(&ingress), "{ingress}");
}
