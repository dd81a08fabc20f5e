//! How soon new connections follow a change of the endpoints.

use std::{
    cell::Cell,
    fmt,
    net::{IpAddr, SocketAddr},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use testbed::{Family, Lab, Stream, TIMEOUT, Wire};

use super::{
    Options,
    estimate::Bound::AtMost,
    figures::{Findings, Table, interleave},
    names::{HAPROXY, NGINX, XDP},
    path::HTTP,
    rivals,
};
use crate::peers::Peer;

struct Subject<'a> {
    name: &'static str,
    frontend: SocketAddr,
    /// Writes the new config.
    prepare: &'a dyn Fn(IpAddr),
    /// Starts the change.
    trigger: &'a (dyn Fn() + Sync),
    uses_second: Cell<bool>,
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name)
    }
}

pub(super) fn run(options: &Options, findings: &mut Findings) {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let backends = lab.add_backends::<2>();
    let first = backends[0].address.ip();
    let file = lab.sandbox.path("applied.yaml").display().to_string();
    let write = |to| {
        drop(lab.sandbox.write(
            "applied.yaml",
            &format!(
                "services: [{{name: api, frontends: ['{}'], backends: ['{to}:{HTTP}']}}]",
                lab.frontend()
            ),
        ));
    };
    let balancer = &lab.balancer;
    let apply = || drop(balancer.apilb(&["apply", "--source", "bench", &file]).expect_success());
    let _agent = lab.start(&lab.config_of(""));
    write(first);
    apply();
    let haproxy = Peer::haproxy(&lab, "haproxy", 3, &rivals::haproxy(&[(HTTP, first)]));
    let nginx = Peer::nginx(&lab, "nginx", 4, &rivals::nginx(&[(HTTP, first)]));
    let subject = |name, frontend, prepare, trigger| Subject {
        name,
        frontend,
        prepare,
        trigger,
        uses_second: Cell::new(false),
    };
    let (to_haproxy, to_nginx) = (
        |to| haproxy.rewrite(&rivals::haproxy(&[(HTTP, to)])),
        |to| nginx.rewrite(&rivals::nginx(&[(HTTP, to)])),
    );
    let (reload_haproxy, reload_nginx) =
        (|| haproxy.process.signal(Signal::SIGUSR2), || nginx.process.signal(Signal::SIGHUP));
    let subjects = [
        subject(XDP, lab.frontend(), &write, &apply),
        subject(HAPROXY, haproxy.address, &to_haproxy, &reload_haproxy),
        subject(NGINX, nginx.address, &to_nginx, &reload_nginx),
    ];

    let [rows] = interleave(options.rounds_over(2), &subjects, |subject| {
        let next = &backends[usize::from(!subject.uses_second.replace(!subject.uses_second.get()))];
        (subject.prepare)(next.address.ip());
        thread::sleep(Duration::from_millis(300));
        let (frontend, name, start) = (subject.frontend, &next.host.name, Instant::now());
        thread::scope(|scope| {
            scope.spawn(subject.trigger);
            lab.client.inside(|| {
                while !Stream::open(None, frontend, TIMEOUT)
                    .is_ok_and(|stream| stream.backend == *name)
                {
                    assert!(start.elapsed() < TIMEOUT, "{frontend} never reached {name}");
                    thread::sleep(Duration::from_micros(200));
                }
                [start.elapsed().as_secs_f64() * 1e3]
            })
        })
    });
    findings.target(
        "From `apply` to the new backend's first answer, ms",
        AtMost(10.0),
        rows[0].estimate(),
    );
    findings.tables.push(Table::new("Endpoint change", "ms", rows));
}
