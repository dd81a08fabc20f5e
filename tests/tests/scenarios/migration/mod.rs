//! From the real `HAProxy` and nginx to apilb.

mod comparison;
mod doctor;
mod guide;
mod samples;

use std::{env, process::Command};

use serde_json::Value;
use testbed::{Lab, Process, wait_until};

/// The names that the balancer can resolve.
const HOSTS: &str = "127.0.0.1 localhost\n192.0.2.100 vip.test\n\
    192.0.2.11 cp1.test\n192.0.2.12 cp2.test\n192.0.2.13 cp3.test\n";

/// Starts the proxy that reads this kind of file, and waits until it listens on `port`.
fn start_proxy(lab: &Lab, file: &str, port: u16) -> Process {
    let path = |name| lab.sandbox.path(name).display().to_string();
    let mut command = Command::new("unshare");
    // It gets the lab's names, and directories of its own for what nginx writes.
    let script = format!(
        "set -e; mount -B {} /etc/hosts; mount -B {} /etc/nsswitch.conf
         for it in /var/lib /var/log; do mount -t tmpfs none $it; mkdir $it/nginx; done; exec \"$@\"",
        lab.sandbox.write("hosts", HOSTS),
        lab.sandbox.write("proxy-nsswitch", "hosts: files\npasswd: files\ngroup: files\n"),
    );
    command.args(["--mount", "sh", "-c", &script, "sh"]);
    if is_haproxy(file) {
        // The first checks come at once, so that no test waits for an interval.
        let global = format!(
            "global\n nbthread 1\n maxconn 500\n max-spread-checks 1\n stats socket {}\n",
            path("stats")
        );
        let global = lab.sandbox.write("global.cfg", &global);
        command.args(["haproxy", "-db", "-f", &global, "-f", file]);
    } else {
        // An nginx with the module built in has no such file.
        let module = env::split_paths(&env::var_os("PATH").unwrap())
            .map(|directory| directory.join("../lib/nginx/modules/ngx_stream_module.so"))
            .find(|module| module.exists());
        let load = module.map(|it| format!("load_module {};", it.display())).unwrap_or_default();
        let main = format!("{load} daemon off; pid {}; include {file};", path("nginx.pid"));
        command.args(["nginx", "-e", "stderr", "-c", &lab.sandbox.write("main.conf", &main)]);
    }
    let mut proxy = lab.balancer.spawn(&mut command);
    wait_until("the proxy listens", || {
        proxy.assert_running();
        // nginx writes that file once it listens on all its ports.
        (is_haproxy(file) || lab.sandbox.path("nginx.pid").exists())
            && !lab.balancer.run(&format!("ss -Hltn sport = :{port}")).is_empty()
    });
    proxy
}

fn is_haproxy(file: &str) -> bool {
    file.rsplit('.').next() == Some("cfg")
}

/// The doctor's findings of one check and level, each as its message and its fix.
fn findings(lab: &Lab, arguments: &[&str], check: &str, level: &str) -> Vec<String> {
    let mut command = lab.balancer.apilb_command(&[&["doctor", "--json"], arguments].concat());
    let output = lab.balancer.output(command.env("APILB_PIN_DIR", lab.sandbox.path("bpf/lb")));
    let report: Value =
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let all = report["findings"].as_array().unwrap().iter();
    let wanted = all.filter(|finding| finding["check"] == check && finding["level"] == level);
    let text = |finding: &Value| {
        ["message", "fix"].map(|it| finding[it].as_str().unwrap_or("")).join("; ")
    };
    wanted.map(text).collect()
}
