//! Pins of another layout: the way there, the way back, and pins that fit no layout.

use std::{fs, path::Path, process::Command, slice};

use aya::maps::{MapData, MapInfo, MapType};
use nix::sys::signal::Signal;
use serde_json::Value;
use testbed::{Agent, Lab, next_layout_binary, released_binary, sibling, wait_until};

use crate::{
    plumbing::{
        clients::Clients,
        commands::{self, as_service, assert_start_fails, await_success},
        interceptor::Interceptor,
        observe::await_settled_pins,
        steps::{self, Step},
        syscall::Syscall,
    },
    xdp_lab,
};

fn run(lab: &Lab, binary: &Path, config: &str) -> Command {
    as_service(&commands::run_on(&lab.balancer.with_binary(binary.to_owned()), lab, config))
}

fn start(lab: &Lab, binary: &Path, config: &str) -> Agent {
    Agent::start_by(&lab.balancer, &mut run(lab, binary, config))
}

fn downgrade(lab: &Lab) {
    let host = lab.balancer.with_binary(next_layout_binary());
    let mut command = host.apilb_command(&["downgrade", "--layout", "1"]);
    await_success(lab.balancer.spawn(command.arg("--pin-dir").arg(lab.sandbox.path("bpf/lb"))));
    await_settled_pins(lab);
}

/// What a migration must carry over, other than the connections.
fn history(agent: &Agent) -> Vec<Value> {
    let fields = ["address", "state", "draining"];
    let backends = agent.backends();
    let of_backends =
        backends.iter().flat_map(|backend| fields.map(|field| backend[field].clone()));
    of_backends.chain([agent.counter("refused/no_backend").into()]).collect()
}

fn connections_total(agent: &Agent) -> u64 {
    agent.each_backend("connections_total").iter().sum()
}

#[test]
fn an_upgrade_to_the_next_layout_keeps_everything() {
    let (release, next) = (released_binary(), next_layout_binary());
    let lab = xdp_lab();
    let mut clients = Clients::new(&lab);
    let config = clients.config(1000);
    let mut agent = start(&lab, &release, &config);
    clients.connect(&agent);

    // This backend will be down, and stay so until a second probe an hour later, unless the next
    // agent has lost its state: a new backend's first probe decides at once.
    let mut flaky = lab.serve(&clients.backends[0].host, (lab.address(11), 6444).into());
    let [busy, other] = [7000, 7001].map(|port| lab.node(port));
    let services = format!(
        "services: [{{name: busy, frontends: ['{busy}'], backends: ['{}']}},
            {{name: other, frontends: ['{other}'], backends: ['{}'], health: {{interval: 1h, fall: 1, rise: 2}}}}]",
        clients.backends[0].address, flaky.address
    );
    agent.apply("team", &services).expect_success();
    agent.await_all_up();
    flaky.kill();
    agent.await_state(flaky.address, "down");
    lab.client.assert_refused(other);
    lab.balancer.apilb(&["drain", &clients.backends[1].address.to_string()]).expect_success();
    let stream = lab.client.connect(busy);
    let (before, total, packets) =
        (history(&agent), connections_total(&agent), agent.counter("packets/xdp"));

    agent.process.stop(Signal::SIGTERM);
    flaky.restart();
    let (agent, short) =
        lab.client.under_traffic(busy, slice::from_ref(&stream), || start(&lab, &next, &config));
    assert_eq!(history(&agent), before);
    wait_until("every connection is counted once", || {
        connections_total(&agent) == total + short["b1"]
    });
    assert!(agent.counter("packets/xdp") > packets);
    stream.close();
    clients.assert_intact(&agent);
    await_settled_pins(&lab);
    assert_eq!(lab.client.spread(lab.frontend(), 4), [("b1".to_owned(), 4)].into());
    clients.churn();
    clients.assert_intact(&agent);
}

#[test]
fn older_binaries_refuse_the_next_layout_until_a_downgrade() {
    let (release, next) = (released_binary(), next_layout_binary());
    let lab = xdp_lab();
    let mut clients = Clients::new(&lab);
    let config = clients.config(1000);
    let mut agent = start(&lab, &release, &config);
    clients.connect(&agent);
    agent.process.stop(Signal::SIGTERM);
    let mut agent = start(&lab, &next, &config);
    let stream = lab.client.connect_to(lab.frontend(), "b1");
    agent.process.stop(Signal::SIGTERM);

    for older in [&release, &sibling("apilb")] {
        assert_start_fails(&lab, &mut run(&lab, older, &config), "layout version 2");
        clients.churn();
    }

    let open = slice::from_ref(&stream);
    lab.client.under_traffic(lab.frontend(), open, || downgrade(&lab));
    clients.churn();
    let (agent, _) =
        lab.client.under_traffic(lab.frontend(), open, || start(&lab, &release, &config));
    stream.close();
    clients.assert_intact(&agent);
    clients.churn();
    clients.assert_intact(&agent);
}

/// The second and the last step of each kind that changes a pin or a hook, and the grace period.
fn sample(steps: &[Step]) -> Vec<Step> {
    use Syscall::{LinkUpdate, Membarrier, ObjPin, Rename, Unlink};
    let mut places = Vec::new();
    for syscall in [ObjPin, LinkUpdate, Membarrier, Rename, Unlink] {
        let first = steps::position(steps, syscall);
        let mut later = (first + 1..steps.len()).filter(|&place| steps[place].syscall == syscall);
        places.push(later.next().unwrap_or(first));
        places.extend(later.next_back());
    }
    places.sort_unstable();
    places.into_iter().map(|place| steps[place].clone()).collect()
}

#[test]
fn a_kill_during_a_change_of_layout_loses_nothing() {
    let (release, next) = (released_binary(), next_layout_binary());
    let (lab, interceptor) = (xdp_lab(), Interceptor::new(&steps::SYSCALLS));
    let mut clients = Clients::new(&lab);
    let config = clients.config(1000);
    let mut agent = start(&lab, &release, &config);
    clients.connect(&agent);
    agent.process.stop(Signal::SIGTERM);
    // The dry run starts where each round does, since maps that the release lacks are pinned only once.
    start(&lab, &next, &config).process.stop(Signal::SIGTERM);
    downgrade(&lab);
    let steps = interceptor.record(|| {
        agent = interceptor.around(|| start(&lab, &next, &config));
        await_settled_pins(&lab);
    });

    for step in sample(&steps) {
        eprintln!("at {step}");
        agent.process.stop(Signal::SIGTERM);
        downgrade(&lab);
        interceptor.hold_at(&step);
        let mut victim = interceptor.around(|| lab.balancer.spawn(&mut run(&lab, &next, &config)));
        step.await_held(&interceptor, &mut victim);
        victim.stop(Signal::SIGKILL);
        interceptor.release();
        clients.churn();

        agent = start(&lab, &next, &config);
        clients.assert_intact(&agent);
        await_settled_pins(&lab);
    }
}

/// Pins a map in the place of the array `name`, of this type and with its sizes changed by `resize`.
fn a_wrong_shape_is_refused(name: &str, kind: MapType, resize: fn(u32, u32) -> (u32, u32)) {
    let lab = xdp_lab();
    let mut clients = Clients::new(&lab);
    let config = clients.config(1000);
    let mut agent = lab.start(&config);
    clients.connect(&agent);
    agent.process.stop(Signal::SIGTERM);

    let (pin, aside) =
        (lab.sandbox.path(&format!("bpf/lb/apilb_{name}")), lab.sandbox.path("bpf/aside"));
    let real = MapInfo::from_pin(&pin).unwrap();
    let (value_size, entries) = resize(real.value_size(), real.max_entries());
    let shape = aya_obj::Map::new_from_params(kind as u32, real.key_size(), value_size, entries, 0);
    fs::rename(&pin, &aside).unwrap();
    MapData::create(shape, "impostor", None).unwrap().pin(&pin).unwrap();
    assert_start_fails(&lab, &mut commands::run(&lab, &config), name);
    clients.churn();

    fs::rename(&aside, &pin).unwrap();
    clients.assert_intact(&lab.start(&config));
}

#[test]
fn a_map_of_another_type_is_refused_by_name() {
    a_wrong_shape_is_refused("BACKENDS", MapType::Hash, |size, entries| (size, entries));
}

#[test]
fn a_map_with_other_values_is_refused_by_name() {
    a_wrong_shape_is_refused("PORT_CURSORS", MapType::Array, |size, entries| (size + 8, entries));
}

#[test]
fn a_map_of_another_length_is_refused_by_name() {
    a_wrong_shape_is_refused("LOADS", MapType::Array, |size, entries| (size, entries / 2));
}
