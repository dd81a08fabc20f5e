//! The state directory holds what this agent cannot understand, as after a rollback.

use std::{fs, time::Duration};

use nix::sys::signal::Signal;
use serde_json::Value;
use testbed::{Agent, Backend, Host, Lab, Stream, Subnet, wait_until};

use crate::{
    plumbing::{
        commands::{self, await_success, begin_apply},
        observe::{METRICS, assert_xdp_carries, mentions, metric, strings},
        resolver::Resolver,
    },
    xdp_lab,
};

const APPLIED: &str = "lb-state/applied.json";
const ANSWERS: &str = "lb-state/answers.json";
const UNKNOWN_KEY: &str = "key-of-the-future";

/// A balancer that serves the applied source `team` to the lab's client alone.
struct Site<'a> {
    lab: &'a Lab,
    agent: Agent,
    backends: [Backend; 2],
    stranger: Host,
    stream: Stream,
}

fn start(lab: &Lab) -> Agent {
    lab.start(&format!("{}metrics: {METRICS}\n", lab.config_of("")))
}

fn apply(lab: &Lab, agent: &Agent, backends: &[Backend; 2]) {
    let options = format!("allow: ['{}'], algorithm: round-robin", lab.client_address());
    let addresses = backends.each_ref().map(|backend| backend.address);
    agent.apply("team", &lab.config(lab.frontend(), &addresses, &options)).expect_success();
}

fn read(lab: &Lab, file: &str) -> String {
    fs::read_to_string(lab.sandbox.path(file)).unwrap_or_default()
}

fn edit_applied(lab: &Lab, edit: impl FnOnce(&mut Value)) {
    let mut stored = serde_json::from_str(&read(lab, APPLIED)).unwrap();
    edit(&mut stored);
    lab.sandbox.write(APPLIED, &stored.to_string());
}

fn truncate(lab: &Lab, file: &str) {
    let text = read(lab, file);
    lab.sandbox.write(file, &text[..text.len() / 2]);
}

impl<'a> Site<'a> {
    /// Stops the agent, has `damage` change its files, and starts the next one.
    fn after(lab: &'a Lab, damage: impl FnOnce()) -> Self {
        let (backends, stranger) = (lab.add_backends(), lab.add_host("stranger", Subnet::Near, 66));
        let mut agent = start(lab);
        apply(lab, &agent, &backends);
        agent.await_all_up();
        let stream = lab.client.connect_to(lab.frontend(), "b1");
        agent.process.stop(Signal::SIGTERM);
        assert_eq!(serde_json::from_str::<Value>(&read(lab, APPLIED)).unwrap()["version"], 1);
        damage();
        Self { lab, agent: start(lab), backends, stranger, stream }
    }

    fn restart(&mut self) {
        self.agent.process.stop(Signal::SIGTERM);
        self.agent = start(self.lab);
    }

    fn reboot(&mut self) {
        self.agent.process.stop(Signal::SIGTERM);
        self.lab.balancer.apilb(&["detach"]).expect_success();
        self.agent = start(self.lab);
        self.agent.await_all_up();
        self.stream = self.lab.client.connect(self.lab.frontend());
    }

    /// Asserts that `source` alone has the frontend, which serves the client and not the stranger.
    #[track_caller]
    fn assert_served_by(&self, source: &str) {
        let Self { lab, agent, .. } = self;
        lab.client.connect(lab.frontend()).assert_echoes(1000);
        assert_xdp_carries(agent, &self.stream);

        let dropped = agent.counter("dropped/not_allowed");
        wait_until("the stranger's SYN is dropped", || {
            let attempt = || Stream::open(None, lab.frontend(), Duration::from_millis(100));
            assert!(self.stranger.inside(attempt).is_err(), "the `allow` list is gone");
            agent.counter("dropped/not_allowed") > dropped
        });

        let (status, frontend) = (agent.status(), lab.frontend().to_string());
        let services = status["services"].as_array().unwrap().iter();
        let owners = services.filter(|service| strings(service, "frontends").contains(&frontend));
        assert_eq!(owners.map(|service| &service["source"]).collect::<Vec<_>>(), [source]);
    }

    #[track_caller]
    fn assert_not_understood(&self, what: &str) {
        let status = self.agent.status();
        for field in ["not_understood", "warnings"] {
            assert!(
                mentions(&status, field, what),
                "`{field}` does not name {what}: {}",
                status[field]
            );
        }
        assert!(metric(self.lab, "apilb_state_not_understood") > 0);
    }

    #[track_caller]
    fn assert_all_understood(&self) {
        let status = self.agent.status();
        assert_eq!(strings(&status, "not_understood"), [""; 0]);
        for text in ["applied.json", "recovered"] {
            assert!(!mentions(&status, "warnings", text), "{}", status["warnings"]);
        }
        assert_eq!(metric(self.lab, "apilb_state_not_understood"), 0);
    }
}

fn an_unknown_key_is_named_and_kept(add_key: fn(&mut Value)) {
    let lab = xdp_lab();
    let mut site = Site::after(&lab, || edit_applied(&lab, add_key));
    site.assert_served_by("team");
    site.assert_not_understood(UNKNOWN_KEY);

    // The newer agent will want its key back.
    let backend = site.backends[1].address.to_string();
    lab.balancer.apilb(&["drain", &backend]).expect_success();
    assert!(read(&lab, APPLIED).contains(UNKNOWN_KEY), "a drain lost the key");
    await_success(begin_apply(&lab, &backend));
    assert!(read(&lab, APPLIED).contains(UNKNOWN_KEY), "an apply of another source lost the key");

    site.reboot();
    site.assert_served_by("team");
    site.assert_not_understood(UNKNOWN_KEY);
    assert!(site.agent.backends().iter().any(|backend| backend["draining"] == true));
}

#[test]
fn an_unknown_key_in_a_service() {
    an_unknown_key_is_named_and_kept(|stored| stored["sources"]["team"][0][UNKNOWN_KEY] = 1.into());
}

#[test]
fn an_unknown_key_at_the_top() {
    an_unknown_key_is_named_and_kept(|stored| stored[UNKNOWN_KEY] = 1.into());
}

#[test]
fn an_unknown_key_in_a_later_version() {
    an_unknown_key_is_named_and_kept(|stored| {
        stored["version"] = 9.into();
        stored["sources"]["team"][0][UNKNOWN_KEY] = 1.into();
    });
}

fn the_service_is_recovered_from_the_datapath(damage: fn(&Lab), named: &str) {
    let lab = xdp_lab();
    let mut site = Site::after(&lab, || damage(&lab));
    site.assert_served_by("recovered");
    site.assert_not_understood(named);
    assert!(site.agent.each_backend("connections")[0] > 0, "the counts were lost");
    lab.balancer.apilb(&["ready", "--service", "api"]).expect_success();

    site.restart();
    site.assert_served_by("recovered");
    site.assert_not_understood(named);
    assert_eq!(lab.client.spread(lab.frontend(), 4).len(), 2, "a backend is missing");

    site.backends[1].kill();
    site.agent.await_state(site.backends[1].address, "down");
    assert_eq!(lab.client.spread(lab.frontend(), 4), [("b1".to_owned(), 4)].into());

    apply(&lab, &site.agent, &site.backends);
    site.assert_served_by("team");
    for copy in fs::read_dir(lab.sandbox.path("lb-state")).unwrap().flatten() {
        if copy.file_name().to_string_lossy().contains("damaged") {
            site.assert_not_understood("remove that copy");
            fs::remove_file(copy.path()).unwrap();
            lab.balancer.apilb(&["reload"]).expect_success();
        }
    }
    site.assert_all_understood();
    site.restart();
    site.assert_served_by("team");
    site.assert_all_understood();
    assert_eq!(serde_json::from_str::<Value>(&read(&lab, APPLIED)).unwrap()["version"], 1);
}

#[test]
fn an_unknown_value() {
    let damage = |lab: &Lab| {
        edit_applied(lab, |stored| stored["sources"]["team"][0]["algorithm"] = "future".into());
    };
    the_service_is_recovered_from_the_datapath(damage, "future");
}

#[test]
fn a_truncated_file() {
    the_service_is_recovered_from_the_datapath(|lab| truncate(lab, APPLIED), "applied.json");
}

#[test]
fn a_drain_outlasts_the_damage_and_the_next_apply() {
    let lab = xdp_lab();
    let mut site = Site::after(&lab, || ());
    lab.balancer.apilb(&["drain", &site.backends[1].address.to_string()]).expect_success();
    truncate(&lab, APPLIED);
    site.restart();
    apply(&lab, &site.agent, &site.backends);
    site.agent.await_all_up();
    assert_eq!(lab.client.spread(lab.frontend(), 4), [("b1".to_owned(), 4)].into());
}

#[test]
fn a_backend_that_left_the_config_stays_out_while_a_name_is_unanswered() {
    let lab = xdp_lab();
    let ([kept, removed], resolver) = (lab.add_backends(), Resolver::new(&lab));
    let start = |backends: &str| {
        let service =
            format!("{{name: api, frontends: ['{}'], backends: [{backends}]}}", lab.frontend());
        let run = commands::run(&lab, &lab.config_of(&service));
        Agent::start_by(&lab.balancer, &mut resolver.around(&run))
    };
    start(&format!("'{}', '{}'", kept.address, removed.address)).process.stop(Signal::SIGTERM);
    let agent = start(&format!("'{}', 'cp.test:6443'", kept.address));
    assert_eq!(agent.backends().len(), 1);
}

#[test]
fn damaged_answers() {
    lost_answers_while_dns_is_down_empty_no_service(|lab| truncate(lab, ANSWERS));
}

#[test]
fn unreadable_answers() {
    lost_answers_while_dns_is_down_empty_no_service(|lab| {
        let path = lab.sandbox.path(ANSWERS);
        fs::remove_file(&path).unwrap();
        fs::create_dir(&path).unwrap();
    });
}

fn lost_answers_while_dns_is_down_empty_no_service(lose: fn(&Lab)) {
    let lab = xdp_lab();
    let (_backends, resolver) = (lab.add_backends::<2>(), Resolver::new(&lab));
    let service = format!(
        "{{name: api, frontends: ['{}'], backends: ['cp.test:6443'], algorithm: round-robin}}",
        lab.frontend()
    );
    let run = commands::run(&lab, &lab.config_of(&service));
    let start = || Agent::start_by(&lab.balancer, &mut resolver.around(&run));
    resolver.set_hosts(&format!("{} cp.test\n{} cp.test\n", lab.address(11), lab.address(12)));
    let mut agent = start();
    wait_until("the answer is stored", || read(&lab, ANSWERS).contains("cp.test"));
    agent.await_all_up();
    let stream = lab.client.connect(lab.frontend());
    assert_eq!(agent.backends().len(), 2);

    agent.process.stop(Signal::SIGTERM);
    lose(&lab);
    resolver.set_hosts("");
    let agent = start();
    resolver.await_query();
    assert_eq!(agent.backends().len(), 2, "the service lost backends");
    assert!(mentions(&agent.status(), "not_understood", "answers.json"));
    agent.await_all_up();
    assert_eq!(lab.client.spread(lab.frontend(), 4).len(), 2);
    assert_xdp_carries(&agent, &stream);
}
