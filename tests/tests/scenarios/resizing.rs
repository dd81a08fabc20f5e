//! Another `max-connections`, with connections open.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use nix::sys::signal::Signal;
use testbed::{Carrier, MIB};

use crate::any_lab;

#[test]
fn connections_are_carried_into_a_table_of_another_size() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::XdpAndTc("one backend is local"));
    let [b1] = lab.add_backends();
    let backends = [b1.address, lab.serve(&lab.balancer, lab.node(7443)).address];
    let config = |limit: u32| {
        format!("max-connections: {limit}\n{}", lab.config(lab.frontend(), &backends, ""))
    };
    let mut agent = lab.start(&config(20));
    agent.await_all_up();
    let mut held: Vec<_> = (0..10).map(|_| lab.client.connect(lab.frontend())).collect();

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let load = scope.spawn(|| {
            for _ in (0..30_000).take_while(|_| !done.load(Ordering::Relaxed)) {
                let stream = lab.client.connect(lab.frontend());
                stream.assert_echoes(10_000);
                stream.close();
                thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        for limit in [100_000, 30] {
            agent.process.stop(Signal::SIGKILL);
            agent = lab.start(&config(limit));
            agent.await_log(&format!("room for {limit} connections"));
        }
        agent.reload(&config(40)).expect_success();
        done.store(true, Ordering::Relaxed);
        load.join().unwrap();
    });
    agent.await_connections(10);
    held.extend((10..40).map(|_| lab.client.connect(lab.frontend())));
    lab.client.assert_refused(lab.frontend());

    // A limit below what is open ends nothing, and the table that was made last is the one that is pinned.
    agent.process.stop(Signal::SIGKILL);
    let agent = lab.start(&config(5));
    assert_eq!((agent.counter("connections"), agent.counter("max_connections")), (40, 5));
    for stream in held {
        stream.assert_echoes(MIB / 8);
        stream.close();
    }
    agent.await_connections(0);
}
