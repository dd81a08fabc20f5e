//! The view that tcpdump, `ss` and access logs cannot give.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::Value;
use testbed::{Agent, Carrier, Lab, Output, Process, wait_until};

use crate::any_lab;

on_two_wires!(a_trace_shows_both_forms_and_the_verdict);

fn connections(lab: &Lab, filter: &str) -> Vec<Value> {
    let arguments: Vec<_> =
        ["connections", "--json"].into_iter().chain(filter.split_whitespace()).collect();
    serde_json::from_str(&lab.balancer.apilb(&arguments).expect_success()).unwrap()
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn connections_and_their_log_say_who_is_behind_a_nat_port() {
    let lab = any_lab();
    let backends = lab.add_backends::<2>().map(|backend| backend.address);
    let config = lab.config(lab.frontend(), &backends, "algorithm: round-robin");
    let agent = lab.start(&format!("{config}connection-log: connections.log\n"));
    agent.await_all_up();
    let [stream, _other] = [(); 2].map(|()| lab.client.connect(lab.frontend()));
    let (client, nat) =
        (stream.socket.local_addr().unwrap().to_string(), stream.seen_as.to_string());
    let backend = backends[usize::from(stream.backend == "b2")];
    let is_it = |row: &Value| {
        row["client"] == client
            && row["nat"] == nat
            && row["backend"] == backend.to_string()
            && row["service"] == "api"
            && row["frontend"] == lab.frontend().to_string()
    };

    for filter in [format!("--nat {nat} --backend {}", backend.ip()), format!("--client {client}")]
    {
        assert!(matches!(&connections(&lab, &filter)[..], [row] if is_it(row)), "{filter}");
    }
    assert_eq!(connections(&lab, "--service api --client 192.0.2.0/24 --frontend :6443").len(), 2);
    assert_eq!(connections(&lab, "--client 198.51.100.0/24").len(), 0);
    lab.balancer
        .apilb(&["connections", "--service", "other"])
        .expect_error("there is no service `other`");
    let table = lab.balancer.apilb(&["connections"]).expect_success();
    assert!(table.lines().any(|line| line.contains(&client) && line.contains(&nat)), "{table}");

    let log = lab.sandbox.path("connections.log");
    let await_event = |event: &str| {
        wait_until(&format!("the log has the {event}"), || {
            let text = fs::read_to_string(&log).unwrap_or_default();
            text.ends_with('\n')
                && json_lines(&text).iter().any(|line| line["event"] == event && is_it(line))
        });
    };
    await_event("open");
    fs::rename(&log, lab.sandbox.path("rotated.log")).unwrap();
    stream.close();
    await_event("close");
    assert_eq!((connections(&lab, "").len(), connections(&lab, "--all").len()), (1, 2));
    agent
        .reload(&format!("{config}connection-log: missing/file\n"))
        .expect_error("cannot open the connection log");
}

fn start_trace(lab: &Lab, arguments: &[&str]) -> Process {
    let trace =
        lab.balancer.spawn(&mut lab.balancer.apilb_command(&[&["trace"], arguments].concat()));
    wait_until("it traces", || trace.log().contains("tracing"));
    trace
}

fn a_trace_shows_both_forms_and_the_verdict(lab: &Lab) {
    let (backends, stranger) =
        (lab.add_backends::<1>(), lab.add_host("stranger", testbed::Subnet::Near, 9));
    let _agent = lab.balance(&backends, &format!("allow: ['{}']", lab.client_address()));
    let knock = || {
        stranger
            .inside(|| {
                testbed::Stream::open(None, lab.frontend(), std::time::Duration::from_millis(100))
            })
            .unwrap_err()
    };
    let pcap = lab.sandbox.path("trace.pcap").display().to_string();
    let mut trace =
        start_trace(lab, &["--client", &lab.client_address().to_string(), "--pcap", &pcap]);
    lab.balancer.apilb(&["trace"]).expect_error("another `apilb trace` is running");
    knock();
    let stream = lab.client.connect(lab.frontend());
    let [client, frontend, nat, backend] =
        [stream.socket.local_addr().unwrap(), lab.frontend(), stream.seen_as, backends[0].address];
    for (before, after) in [
        (format!("{client} > {frontend} [S]"), format!("forwarded => {nat} > {backend} [S]")),
        (format!("{backend} > {nat} [S.]"), format!("forwarded => {frontend} > {client} [S.]")),
    ] {
        wait_until(&format!("it shows {before}"), || {
            trace.log().lines().any(|line| line.contains(&before) && line.contains(&after))
        });
    }
    assert_eq!(trace.stop(Signal::SIGINT), Some(0));
    assert!(!trace.log().contains("not_allowed"));
    let dump = Output::of(
        Command::new("tcpdump").args(["-n", "-r", "-"]).stdin(fs::File::open(&pcap).unwrap()),
    )
    .expect_success();
    for (from, to) in [(client, frontend), (nat, backend)] {
        let line = format!("{}.{} > {}.{}: Flags [S]", from.ip(), from.port(), to.ip(), to.port());
        assert_eq!(dump.matches(&line).count(), 1, "{line} in {dump}");
    }

    let mut trace = start_trace(lab, &["--count", "1", "--client", &lab.address(9).to_string()]);
    knock();
    assert_eq!(trace.wait(), Some(0));
    assert!(trace.log().contains("dropped: not_allowed"), "{}", trace.log());
}

#[test]
fn status_has_colour_only_on_a_terminal_and_rates_when_watched() {
    let lab = any_lab();
    let mut backends = lab.add_backends::<2>();
    let agent = lab.balance(&backends, "");
    let since = |index: usize| {
        humantime::parse_rfc3339(agent.backends()[index]["since"].as_str().unwrap()).unwrap()
    };
    let (first, before) = (since(0), std::time::SystemTime::now());
    backends[1].kill();
    agent.await_state(backends[1].address, "down");
    assert!(since(0) == first && since(1) + std::time::Duration::from_millis(1) >= before);

    let plain = lab.balancer.apilb(&["status"]).expect_success();
    assert!(
        plain.contains("SINCE") && plain.contains("connection refused") && !plain.contains('\x1b'),
        "{plain}"
    );
    let mut on_terminal = lab.balancer.command_with_apilb("python3");
    on_terminal
        .args(["-c", "import pty; pty.spawn(['apilb', 'status'])"])
        .env("TERM", "xterm")
        .env_remove("NO_COLOR");
    assert!(
        Output::of(on_terminal.stdin(std::process::Stdio::null()))
            .expect_success()
            .contains("\x1b[")
    );

    let watch = lab.balancer.spawn(&mut lab.balancer.apilb_command(&["status", "--watch"]));
    wait_until("a rate above 0 shows", || {
        lab.client.connect(lab.frontend());
        let log = watch.log();
        log.contains("NEW/S")
            && log.lines().any(|line| {
                line.contains("xdp ") && line.ends_with("/s)") && !line.ends_with("(0/s)")
            })
    });
}

#[test]
fn the_log_can_be_json() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let [backend] = lab.add_backends();
    let config =
        lab.sandbox.write("apilb.yaml", &lab.config(lab.frontend(), &[backend.address], ""));
    let agent = Agent::start(&lab.balancer, &["--config", &config, "--log-format", "json"]);
    agent.await_log("is up");
    agent.reload("").expect_error("it is empty");
    let lines = json_lines(&agent.await_log("it is empty"));
    assert!(
        lines
            .iter()
            .all(|line| ["time", "level", "message"].iter().all(|key| line[key].is_string()))
    );
    assert!(
        lines
            .iter()
            .any(|line| line["backend"] == backend.address.to_string() && line["state"] == "up")
    );
    assert!(lines.iter().any(|line| line["level"] == "error"));
}
