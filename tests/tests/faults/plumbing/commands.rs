//! `apilb` commands on the balancer that may wait for ever, or that another binary runs.

use std::process::Command;

use testbed::{Host, Lab, Process, wait_until};

/// `apilb run` with this config.
pub(crate) fn run(lab: &Lab, config: &str) -> Command {
    run_on(&lab.balancer, lab, config)
}

/// The same with the binary of `host`, which is the balancer.
pub(crate) fn run_on(host: &Host, lab: &Lab, config: &str) -> Command {
    host.apilb_command(&["run", "--config", &lab.sandbox.write("apilb.yaml", config)])
}

/// Runs `command` through a program that executes its last arguments.
pub(crate) fn wrapped(wrapper: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(wrapper[0]);
    outer.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    outer
}

/// Leaves `command` only the capabilities that `deploy/apilb.service` grants.
pub(crate) fn as_service(command: &Command) -> Command {
    let set = "--bounding-set=-all,+bpf,+perfmon,+net_admin,+net_raw";
    wrapped(&["setpriv", set, "--inh-caps=-all", "--no-new-privs"], command)
}

/// Starts a command, and does not wait for it.
pub(crate) fn begin(lab: &Lab, arguments: &[&str]) -> Process {
    lab.balancer.spawn(&mut lab.balancer.apilb_command(arguments))
}

/// Starts a reload with this config.
pub(crate) fn begin_reload(lab: &Lab, config: &str) -> Process {
    lab.sandbox.write("apilb.yaml", config);
    begin(lab, &["reload"])
}

/// Starts to apply the service `extra`, on port 7000, with this backend.
pub(crate) fn begin_apply(lab: &Lab, backend: &str) -> Process {
    let frontend = lab.node(7000);
    let text =
        format!("services: [{{name: extra, frontends: ['{frontend}'], backends: ['{backend}']}}]");
    begin(lab, &["apply", "--source", "other", &lab.sandbox.write("extra.yaml", &text)])
}

/// Waits until the command says that it is waiting for `what`.
#[track_caller]
pub(crate) fn await_notice(command: &mut Process, what: &str) {
    wait_until(&format!("the command says that it is waiting for {what}"), || {
        let (is_running, output) = (command.is_running(), command.log());
        let has_said =
            output.lines().any(|line| line.contains("waiting for ") && line.contains(what));
        assert!(
            has_said || is_running,
            "the command ended without `waiting for {what}`:\n{output}"
        );
        has_said
    });
}

#[track_caller]
pub(crate) fn await_success(mut command: Process) {
    assert_eq!(command.wait(), Some(0), "{}", command.log());
}

/// Asserts that this `apilb run` fails with an error that contains `text`.
#[track_caller]
pub(crate) fn assert_start_fails(lab: &Lab, run: &mut Command, text: &str) {
    let mut agent = lab.balancer.spawn(run);
    wait_until("the agent gives up", || {
        let has_started = lab.balancer.apilb(&["status"]).code == Some(0);
        assert!(!has_started, "the agent started, and should have refused {text}");
        !agent.is_running()
    });
    let (code, output) = (agent.wait(), agent.log());
    let is_it = |line: &str| line.starts_with("error: ") && line.contains(text);
    assert!(
        code == Some(1) && output.lines().any(is_it),
        "expected {text:?}, got {code:?}:\n{output}"
    );
}
