//! Something that the agent needs is stuck, and it goes on judging backends and answering.

use std::{fs, process::Command, thread, time::Duration};

use nix::sys::signal::Signal;
use testbed::{Agent, Backend, Lab, Process, Stream, Subnet, wait_until};

use crate::{
    plumbing::{
        commands::{self, await_notice, await_success, begin, begin_apply, begin_reload, wrapped},
        fifo::{BlockedFile, LogPipe},
        interceptor::Interceptor,
        observe::{METRICS, assert_xdp_carries, get, mentions, metric, strings},
        ptrace::StoppedThread,
        resolver::Resolver,
        syscall::Syscall,
    },
    xdp_lab,
};

/// A balancer with three backends: `b1` stays healthy, `b2` will die, and `b3` will fall silent.
struct Site<'a> {
    lab: &'a Lab,
    config: String,
    agent: Agent,
    backends: [Backend; 3],
    to_healthy: Stream,
    to_silent: Stream,
}

impl<'a> Site<'a> {
    fn new(lab: &'a Lab) -> Self {
        Self::started_by(lab, |mut run| Agent::start_by(&lab.balancer, &mut run))
    }

    fn intercepted(lab: &'a Lab, interceptor: &Interceptor) -> Self {
        Self::started_by(lab, |mut run| {
            interceptor.around(|| Agent::start_by(&lab.balancer, &mut run))
        })
    }

    fn started_by(lab: &'a Lab, start: impl FnOnce(Command) -> Agent) -> Self {
        let backends = lab.add_backends();
        lab.sandbox.write("peer.key", "a key for the testbed alone");
        let config = lab.config(
            lab.frontend(),
            &backends.each_ref().map(|backend| backend.address),
            "algorithm: round-robin, health: {ca: pki/ca.crt, timeout: 2s, reset-after: 2s}",
        );
        let config = format!("{config}metrics: {METRICS}\npeer-key-file: peer.key\n");
        let agent = start(commands::run(lab, &config));
        agent.await_all_up();
        let [to_healthy, to_silent] =
            ["b1", "b3"].map(|name| lab.client.connect_to(lab.frontend(), name));
        Self { lab, config, agent, backends, to_healthy, to_silent }
    }

    /// Loses two backends, and asserts all that must not depend on a worker.
    fn assert_agent_works(&mut self) {
        let Self { lab, agent, backends: [_, dead, silent], .. } = self;
        dead.kill();
        lab.silence(&silent.host);
        self.to_silent.await_reset();
        agent.await_state(dead.address, "down");
        agent.await_state(silent.address, "down");

        // Were the dead backend still in the pool, the datapath would retry the SYNs that it refuses.
        let served = agent.each_backend("connections_total")[0];
        assert_eq!(lab.client.spread(lab.frontend(), 6), [("b1".to_owned(), 6)].into());
        wait_until("they are counted", || agent.each_backend("connections_total")[0] >= served + 6);
        assert_eq!(agent.counter("packets/retried"), 0);

        assert_xdp_carries(agent, &self.to_healthy);
        self.await_ready();
    }

    fn await_ready(&self) {
        wait_until("`ready` succeeds", || self.lab.balancer.apilb(&["ready"]).code == Some(0));
        for path in ["/readyz", "/livez"] {
            wait_until(&format!("{path} answers 200"), || get(self.lab, path).0 == 200);
        }
        wait_until("the metrics are fresh", || metric(self.lab, "apilb_status_stale") == 0);
        wait_until("the status is fresh", || self.agent.status()["stale"] == false);
    }

    fn assert_drain_works(&self) {
        let (lab, backend) = (self.lab, self.backends[1].address.to_string());
        await_success(begin(lab, &["drain", &backend]));
        assert!(!lab.client.spread(lab.frontend(), 6).contains_key("b2"));
        await_success(begin(lab, &["undrain", &backend]));
    }

    #[track_caller]
    fn await_waiting_for(&self, what: &str) {
        wait_until(&format!("the status says that it waits for {what}"), || {
            mentions(&self.agent.status(), "waiting_for", what)
        });
    }

    /// `command` waits for `what`, which stays stuck for `stall` and longer, until `release`.
    fn ride_out(
        &mut self,
        mut command: Process,
        what: &str,
        stall: Duration,
        release: impl FnOnce(),
    ) {
        thread::sleep(stall);
        self.assert_agent_works();
        await_notice(&mut command, what);
        self.await_waiting_for(what);
        assert!(command.is_running(), "the command did not wait for {what}:\n{}", command.log());

        release();
        await_success(command);
        wait_until("nothing is stuck", || strings(&self.agent.status(), "waiting_for").is_empty());
        assert_xdp_carries(&self.agent, &self.to_healthy);
    }
}

fn stuck_dns(stall: Duration) {
    let lab = xdp_lab();
    let resolver = Resolver::new(&lab);
    let mut site =
        Site::started_by(&lab, |run| Agent::start_by(&lab.balancer, &mut resolver.around(&run)));
    let mut apply = begin_apply(&lab, "cp.test:6443");
    resolver.await_query();
    await_notice(&mut apply, "DNS");
    assert_eq!(apply.wait(), Some(0), "{}", apply.log());
    let is_warning = |line: &str| line.starts_with("warning: ") && line.contains("cp.test");
    assert!(apply.log().lines().any(is_warning), "{}", apply.log());

    thread::sleep(stall);
    site.assert_agent_works();
    site.await_waiting_for("DNS");
}

fn stuck_disk(stall: Duration) {
    let (lab, disk) = (xdp_lab(), Interceptor::new(&[Syscall::Fsync]));
    let mut site = Site::intercepted(&lab, &disk);
    disk.hold(|_| true);
    let apply = begin_apply(&lab, &site.backends[0].address.to_string());
    disk.await_held();
    site.ride_out(apply, "the disk", stall, || disk.release());
    assert!(
        fs::read_to_string(lab.sandbox.path("lb-state/applied.json")).unwrap().contains("extra")
    );
    lab.client.connect(lab.node(7000)).assert_echoes(1000);
}

fn stuck_verifier(stall: Duration) {
    let (lab, verifier) = (xdp_lab(), Interceptor::new(&[Syscall::ProgLoad]));
    let mut site = Site::intercepted(&lab, &verifier);
    verifier.hold(|_| true);
    let reload = begin_reload(&lab, &format!("{}max-connections: 1000\n", site.config));
    verifier.await_held();
    site.ride_out(reload, "the verifier", stall, || verifier.release());
    assert_eq!(site.agent.counter("max_connections"), 1000);
}

fn stuck_netlink(stall: Duration) {
    let (lab, rtnl) = (xdp_lab(), Interceptor::new(&Syscall::RTNL));
    let mut site = Site::intercepted(&lab, &rtnl);
    rtnl.hold(|_| true);
    // The agent hears of the address, and asks for the host's network.
    lab.add_vip();
    rtnl.await_held();
    site.assert_drain_works();
    site.ride_out(begin(&lab, &["reload"]), "netlink", stall, || rtnl.release());
}

#[test]
fn dns_is_stuck() {
    stuck_dns(Duration::ZERO);
}

#[test]
fn the_disk_is_stuck() {
    stuck_disk(Duration::ZERO);
}

#[test]
fn the_verifier_is_stuck() {
    stuck_verifier(Duration::ZERO);
}

#[test]
fn netlink_is_stuck() {
    stuck_netlink(Duration::ZERO);
}

#[test]
fn a_reload_ends_only_once_the_datapath_has_a_new_mtu() {
    let (lab, maps) = (xdp_lab(), Interceptor::new(&[Syscall::MapUpdate]));
    let _site = Site::intercepted(&lab, &maps);
    maps.hold(|call| call.object.contains("INTERFACES"));
    lab.balancer.run("ip link set eth0 mtu 1300");
    maps.await_held();
    let mut reload = begin(&lab, &["reload"]);
    await_notice(&mut reload, "netlink");
    maps.release();
    await_success(reload);
}

/// Long enough for a queue to fill, and for any timeout of a command to end.
#[test]
fn each_stays_stuck_for_half_a_minute() {
    thread::scope(|scope| {
        for story in [stuck_dns, stuck_disk, stuck_verifier, stuck_netlink] {
            scope.spawn(move || story(Duration::from_secs(30)));
        }
    });
}

#[test]
fn an_apply_waits_until_the_directory_is_synced_too() {
    let (lab, disk) = (xdp_lab(), Interceptor::new(&[Syscall::Fsync]));
    let mut site = Site::intercepted(&lab, &disk);
    disk.hold(|call| call.object == "lb-state");
    let apply = begin_apply(&lab, &site.backends[0].address.to_string());
    disk.await_held();
    site.ride_out(apply, "the disk", Duration::ZERO, || disk.release());
}

#[test]
fn an_apply_of_a_new_address_waits_for_its_route() {
    let (lab, rtnl) = (xdp_lab(), Interceptor::new(&Syscall::RTNL));
    let mut site = Site::intercepted(&lab, &rtnl);
    let host = lab.add_host("b4", Subnet::Near, 14);
    let backend = lab.serve(&host, (lab.address(14), 6443).into());
    rtnl.hold(|_| true);
    let apply = begin_apply(&lab, &backend.address.to_string());
    rtnl.await_held();
    site.ride_out(apply, "netlink", Duration::ZERO, || rtnl.release());
    assert_eq!(lab.client.connect(lab.node(7000)).backend, "b4");
}

fn a_reload_blocks_on(file: &str) {
    let lab = xdp_lab();
    let mut site = Site::new(&lab);
    let blocked = BlockedFile::new(lab.sandbox.path(file));
    let reload = begin(&lab, &["reload"]);
    blocked.await_reader(&site.agent.process);
    site.assert_drain_works();
    let config = lab.sandbox.path("apilb.yaml").display().to_string();
    site.ride_out(reload, &config, Duration::ZERO, || blocked.release());
}

#[test]
fn the_config_file_blocks() {
    a_reload_blocks_on("apilb.yaml");
}

#[test]
fn the_peer_key_blocks() {
    a_reload_blocks_on("peer.key");
}

#[test]
fn probes_keep_the_last_good_credentials_while_their_file_blocks() {
    let lab = xdp_lab();
    let mut site = Site::new(&lab);
    let blocked = BlockedFile::new(lab.sandbox.path("pki/ca.crt"));
    // A backend is up again only after a new TLS handshake, which needs the CA.
    site.backends[1].kill();
    site.agent.await_state(site.backends[1].address, "down");
    site.backends[1].restart();
    blocked.await_reader(&site.agent.process);
    site.agent.await_all_up();
    site.assert_agent_works();

    blocked.release();
    site.backends[1].restart();
    site.agent.await_state(site.backends[1].address, "up");
}

#[test]
fn a_signal_ends_a_start_whose_files_block() {
    let lab = xdp_lab();
    let mut site = Site::new(&lab);
    site.agent.process.stop(Signal::SIGTERM);
    let blocked = BlockedFile::new(lab.sandbox.path("peer.key"));
    let mut starting = lab.balancer.spawn(&mut commands::run(&lab, &site.config));
    blocked.await_reader(&starting);
    starting.stop(Signal::SIGTERM);
    site.to_healthy.assert_echoes(1000);
}

#[test]
fn nobody_reads_the_log() {
    let lab = xdp_lab();
    let path = lab.sandbox.path("log");
    let mut log = LogPipe::new(&path);
    let script = format!(r#"exec "$0" "$@" 2> {}"#, path.display());
    let mut site = Site::started_by(&lab, |run| {
        Agent::start_by(&lab.balancer, &mut wrapped(&["sh", "-c", &script], &run))
    });
    log.fill();
    site.assert_agent_works();
    log.await_text("connections reset");
}

#[test]
fn a_stopped_loop_is_reported_as_stale() {
    let lab = xdp_lab();
    let mut site = Site::new(&lab);
    site.await_ready();

    let stopped = StoppedThread::new(&site.agent, "loop");
    wait_until("the status is stale", || site.agent.status()["stale"] == true);
    assert!(mentions(&site.agent.status(), "warnings", "stale"));
    lab.balancer.apilb(&["ready"]).expect_error("stale");
    for path in ["/readyz", "/livez"] {
        let (code, body) = get(&lab, path);
        assert!(code == 503 && body.contains("stale"), "{path} answers {code}: {body}");
    }
    assert_eq!(metric(&lab, "apilb_status_stale"), 1);
    site.to_healthy.assert_echoes(1000);

    drop(stopped);
    site.await_ready();
    assert!(!mentions(&site.agent.status(), "warnings", "stale"));
    site.to_silent.assert_echoes(1000);
    site.assert_agent_works();
}
