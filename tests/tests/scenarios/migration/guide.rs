//! The commands of the migration guide, taken from the page, on a host whose keepalived tracks `HAProxy`.

use std::{
    fs,
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use testbed::{Agent, Deadline, Lab, Process, TIMEOUT, wait_until};

use super::{findings, start_proxy};

const PAGE: &str = include_str!("../../../../docs/migration.md");
const OLD_CHECK: &str =
    "    script \"/bin/sh /etc/keepalived/check.sh\"\n    interval 1\n    timeout 20\n";
/// More than the page's `fall`, so that a failing script would have cost the VIP.
const SCRIPT_RUNS: usize = 6;

/// The contents of each block of code in this language.
fn blocks<'a>(text: &'a str, language: &str) -> impl Iterator<Item = &'a str> {
    let blocks = text.split("```").skip(1).step_by(2);
    blocks.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// The balancer, with its files in the sandbox and with this in place of systemd and an editor.
struct Machine<'a> {
    lab: &'a Lab,
    haproxy: Option<Process>,
    keepalived: Option<Process>,
    agent: Option<Agent>,
    /// What each run of `doctor` printed.
    reports: Vec<String>,
}

impl<'a> Machine<'a> {
    fn boot(lab: &'a Lab) -> Self {
        let mut this = Self { lab, haproxy: None, keepalived: None, agent: None, reports: vec![] };
        this.run("mkdir -p /etc/apilb /etc/haproxy /etc/keepalived");
        this.write("/etc/haproxy/haproxy.cfg", include_str!("samples/k3s.cfg"));
        this.write("/etc/keepalived/check.sh", "kill -0 $(cat /etc/haproxy/pid)\n");
        let config = format!(
            "global_defs {{\n vrrp_version 3\n script_user root\n}}\nvrrp_script proxy {{\n{OLD_CHECK}}}\n\
             vrrp_instance api {{\n interface eth0\n virtual_router_id 9\n advert_int 0.2\n\
             virtual_ipaddress {{\n {}/32\n }}\n track_script {{\n proxy\n }}\n}}\n",
            lab.address(100)
        );
        this.write("/etc/keepalived/keepalived.conf", &config);
        // What keepalived runs for apilb, so that its runs can be counted.
        let (binary, state) = (lab.balancer.binary(), lab.balancer.state_dir());
        let apilb = format!(
            "#!/bin/sh\n{} \"$@\" --state-dir {}\nstatus=$?\necho $status >> /etc/runs\nexit $status\n",
            binary.display(),
            state.display()
        );
        this.write("/etc/apilb-stand-in", &apilb);
        this.run("sudo systemctl enable --now haproxy");
        let config = this.relocate("/etc/keepalived/keepalived.conf");
        this.keepalived = Some(lab.balancer.keepalived(&config));
        wait_until("keepalived has the VIP", || lab.balancer.has_address(lab.address(100)));
        this
    }

    /// The same text, with this machine's paths.
    fn relocate(&self, text: &str) -> String {
        text.replace("/usr/bin/apilb", "/bin/sh /etc/apilb-stand-in")
            .replace("/etc/", &format!("{}/", self.lab.sandbox.path("etc").display()))
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.relocate(path), self.relocate(text)).unwrap();
    }

    fn follow(&mut self, part: &str) {
        for line in blocks(part, "sh").flat_map(str::lines) {
            self.run(line);
        }
    }

    fn run(&mut self, line: &str) {
        eprintln!("$ {line}");
        let lab = self.lab;
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["sudo", "systemctl", "enable", "--now", "haproxy"] => {
                let proxy = start_proxy(lab, &self.relocate("/etc/haproxy/haproxy.cfg"), 6443);
                self.write("/etc/haproxy/pid", &proxy.id().to_string());
                self.haproxy = Some(proxy);
            }
            ["sudo", "systemctl", "disable", "--now", "haproxy"] => {
                self.haproxy.take().unwrap().stop(Signal::SIGTERM);
            }
            ["sudo", "systemctl", "enable", "--now", "apilb"] => {
                let config = self.relocate("/etc/apilb/apilb.yaml");
                let agent = self.agent.insert(Agent::start(&lab.balancer, &["--config", &config]));
                agent.await_all_up();
            }
            ["sudo", "systemctl", "disable", "--now", "apilb"] => {
                self.agent.take().unwrap().process.stop(Signal::SIGTERM);
            }
            ["sudo", "systemctl", "reload", "keepalived"] => {
                let keepalived = self.keepalived.as_ref().unwrap();
                let reloads = || keepalived.log().matches("Reloading ...").count();
                let before = reloads();
                keepalived.signal(Signal::SIGHUP);
                wait_until("keepalived reloads", || reloads() > before);
            }
            ["sudoedit", file] => {
                let text = fs::read_to_string(self.relocate(file)).unwrap();
                let new = self.relocate(blocks(PAGE, "text").next().unwrap());
                let edited = text.replace(&self.relocate(OLD_CHECK), &new);
                fs::write(self.relocate(file), edited).unwrap();
            }
            _ => {
                let mut shell = lab.balancer.command_with_apilb("sh");
                shell.args(["-ec", &format!("sudo() {{ \"$@\"; }}; {}", self.relocate(line))]);
                shell.env("APILB_PIN_DIR", lab.sandbox.path("bpf/lb"));
                let output = lab.balancer.output(shell.current_dir(lab.sandbox.path("")));
                let printed = output.expect_success();
                self.reports.extend(line.contains("doctor").then_some(printed));
            }
        }
    }

    /// Waits until keepalived has had every chance to give up the VIP.
    fn await_script_runs(&self) {
        let runs = || fs::read_to_string(self.relocate("/etc/runs")).unwrap_or_default();
        let before = runs().lines().count();
        wait_until("keepalived has asked apilb", || runs().lines().count() >= before + SCRIPT_RUNS);
    }

    #[track_caller]
    fn assert_vip_never_left(&self) {
        let log = self.keepalived.as_ref().unwrap().log();
        let since_boot = log.split_once("Entering MASTER STATE").unwrap().1;
        assert!(
            !since_boot.contains("Entering FAULT") && !since_boot.contains("Entering BACKUP"),
            "{log}"
        );
        assert!(self.lab.balancer.has_address(self.lab.address(100)), "{log}");
    }
}

#[test]
fn following_it_loses_neither_the_vip_nor_a_client_and_there_is_a_way_back() {
    let lab = crate::default_lab();
    let _backends = lab.add_backends::<3>();
    let mut machine = Machine::boot(&lab);
    let vip = SocketAddr::new(lab.address(100), 6443);
    let ways = [(&lab.client, vip), (&lab.balancer, vip), (&lab.balancer, lab.loopback(6443))];
    let (steps, way_back) = PAGE.split_once("## Going back").unwrap();
    let (steps, last_step) = steps.split_once("## 5.").unwrap();
    let old = ways.map(|(client, to)| client.connect(to));

    machine.follow(steps);
    let new = ways.map(|(client, to)| client.connect(to));
    for stream in &old {
        stream.assert_echoes(1000);
    }
    let (is_done, deadline) = (AtomicBool::new(false), Deadline::after(2 * TIMEOUT));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) && !deadline.has_passed() {
                for (client, to) in ways {
                    client.connect(to).close();
                }
                thread::sleep(Duration::from_millis(50));
            }
        });
        machine.follow(last_step);
        machine.await_script_runs();
        is_done.store(true, Ordering::Relaxed);
    });
    assert!(machine.haproxy.is_none());
    machine.assert_vip_never_left();
    for stream in &new {
        stream.assert_echoes(1000);
    }
    let warns = |check: &str| {
        let start = format!("warning  {check}");
        machine.reports.iter().map(|report| report.contains(&start)).collect::<Vec<_>>()
    };
    assert_eq!(
        [warns("keepalived"), warns("clients")],
        [[true, false], [false, false]],
        "{:#?}",
        machine.reports
    );

    machine.follow(way_back);
    assert!(machine.agent.is_none());
    for (client, to) in ways {
        client.connect(to).assert_echoes(1000);
    }
    machine.assert_vip_never_left();
}

#[test]
fn without_its_fourth_step_the_vip_is_lost_as_doctor_says() {
    let lab = crate::default_lab();
    let mut machine = Machine::boot(&lab);
    let [warning] = &findings(&lab, &[], "keepalived", "warning")[..] else {
        panic!("not one warning")
    };
    let place = machine.relocate("/etc/keepalived/keepalived.conf:6");
    assert!(warning.contains(&place) && warning.contains("apilb ready"), "{warning}");

    machine.run("sudo systemctl disable --now haproxy");
    wait_until("the VIP is gone", || !lab.balancer.has_address(lab.address(100)));

    // With no keepalived running, it reads the usual file.
    machine.keepalived.take().unwrap().stop(Signal::SIGTERM);
    machine.write("/etc/doctor.sh", "mount -B /etc/. /etc\napilb doctor\n");
    machine.run("unshare --mount sh /etc/doctor.sh");
    assert!(machine.reports[0].contains("at /etc/keepalived/keepalived.conf:6 looks for haproxy"));
}
