//! Connections keep their backend, and give their entries back.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use testbed::{Carrier, Lab, MIB};

use crate::{any_lab, shares};

on_every_wire!(
    backend_changes_move_and_break_nothing,
    a_full_table_refuses_and_counts,
    closed_entries_and_ports_are_reclaimed,
    no_backend_means_an_immediate_reset,
);

fn backend_changes_move_and_break_nothing(lab: &Lab) {
    let backends = lab.add_backends::<3>();
    let agent = lab.balance(&backends[..2], "");
    let held = [(); 2].map(|()| lab.client.connect(lab.frontend()));

    agent
        .reload(&lab.config(lab.frontend(), &[backends[2].address], "algorithm: maglev"))
        .expect_success();
    assert_eq!(lab.client.spread(lab.frontend(), 5), shares([("b3", 5)]));
    assert_eq!(agent.counter("services/0/removed_backends/1/connections"), 1);
    for stream in &held {
        stream.assert_echoes(MIB);
    }

    agent.reload(&lab.config_of("")).expect_success();
    lab.client.assert_refused(lab.frontend());
    for stream in held {
        stream.assert_echoes(MIB);
        stream.close();
    }
    agent.await_connections(0);
}

fn a_full_table_refuses_and_counts(lab: &Lab) {
    let [backend] = lab.add_backends();
    let agent = lab.start(&format!(
        "max-connections: 8\n{}",
        lab.config(lab.frontend(), &[backend.address], "")
    ));
    let mut held: Vec<_> = (0..8).map(|_| lab.client.connect(lab.frontend())).collect();
    lab.client.assert_refused(lab.frontend());
    assert_eq!(agent.counter("refused/table_full"), 1);
    agent.await_log("the table is full");
    for stream in &held {
        stream.assert_echoes(1000);
    }

    held.pop().unwrap().close();
    held.pop().unwrap().abort();
    agent.await_connections(6);
    held.extend([(); 2].map(|()| lab.client.connect(lab.frontend())));
    lab.client.assert_refused(lab.frontend());
}

fn closed_entries_and_ports_are_reclaimed(lab: &Lab) {
    let [backend] = lab.add_backends();
    let limits = "max-connections: 16\nnat-ports: 2000-2031";
    let agent =
        lab.start(&format!("{limits}\n{}", lab.config(lab.frontend(), &[backend.address], "")));
    let watch = lab.client.connect(lab.frontend());
    for _ in 0..300 {
        assert_eq!(lab.client.spread(lab.frontend(), 1), shares([("b1", 1)]));
    }
    for _ in 0..100 {
        lab.client.connect(lab.frontend()).abort();
    }
    watch.assert_echoes(1000);
    agent.await_connections(1);
    assert_eq!(agent.each_backend("connections_total"), [401]);
}

fn no_backend_means_an_immediate_reset(lab: &Lab) {
    lab.expect_carrier(Carrier::Nothing("the only SYN is refused"));
    // It would take any connection that we merely let pass.
    let _listener = lab.serve(&lab.balancer, lab.frontend());
    let agent = lab.balance(&[], "");
    lab.client.assert_refused(lab.frontend());
    assert_eq!(agent.counter("refused/no_backend"), 1, "the first RST did not count");
}

#[test]
fn no_connect_fails_while_the_backends_change() {
    let lab = any_lab();
    let backends = lab.add_backends::<3>().map(|backend| backend.address);
    let config = |turn: usize| {
        let config = lab.config(
            lab.frontend(),
            &backends[turn % 3..],
            &format!("allow: ['192.0.2.0/{}']", 24 + turn % 4),
        );
        config.replace("name: api", &format!("name: api{}", turn % 2))
    };
    let agent = lab.start(&config(0));
    let changing = AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(|| {
            for turn in 1..40 {
                agent.reload(&config(turn)).expect_success();
            }
            changing.store(false, Ordering::Relaxed);
        });
        for _ in (0..2000).take_while(|_| changing.load(Ordering::Relaxed)) {
            lab.client.spread(lab.frontend(), 10);
        }
    });
    let status = agent.status();
    assert!(status["dropped"].as_object().unwrap().values().all(|count| count == 0), "{status}");
}
