//! The agent is killed, or stalls, at each step of a change of `max-connections`.

use std::{thread, time::Duration};

use nix::sys::signal::Signal;
use testbed::{Agent, Lab, Process};

use crate::{
    plumbing::{
        clients::Clients,
        commands::{await_success, begin_reload},
        interceptor::Interceptor,
        observe::await_settled_pins,
        steps::{self, Step, position},
        syscall::Syscall,
    },
    xdp_lab,
};

/// Longer than the lease of a frozen table.
const STALL: Duration = Duration::from_millis(3200);

struct Site<'a> {
    lab: &'a Lab,
    interceptor: Interceptor,
    agent: Agent,
    clients: Clients<'a>,
    max_connections: u64,
}

impl<'a> Site<'a> {
    /// Also returns the distinct steps of a resize.
    fn new(lab: &'a Lab) -> (Self, Vec<Step>) {
        let (interceptor, mut clients) = (Interceptor::new(&steps::SYSCALLS), Clients::new(lab));
        let agent = interceptor.around(|| lab.start(&clients.config(500)));
        clients.connect(&agent);
        let steps = interceptor.record(|| {
            agent.reload(&clients.config(1000)).expect_success();
            await_settled_pins(lab);
        });
        let site = Self { lab, interceptor, agent, clients, max_connections: 1000 };
        site.assert_resized();
        (site, steps::distinct(&steps))
    }

    /// Starts a reload that grows or shrinks the table, by turns, and returns it once it is held.
    fn resize_up_to(&mut self, step: &Step) -> Process {
        eprintln!("at {step}");
        self.max_connections = if self.max_connections == 1000 { 2000 } else { 1000 };
        self.interceptor.hold_at(step);
        let mut reload = begin_reload(self.lab, &self.clients.config(self.max_connections));
        step.await_held(&self.interceptor, &mut reload);
        reload
    }

    fn kill_at(&mut self, step: &Step) {
        let mut reload = self.resize_up_to(step);
        self.agent.process.stop(Signal::SIGKILL);
        self.interceptor.release();
        reload.wait();
        self.clients.churn();

        let config = self.clients.config(self.max_connections);
        self.agent = self.interceptor.around(|| self.lab.start(&config));
        self.assert_resized();
    }

    fn stall_at(&mut self, step: &Step) {
        let reload = self.resize_up_to(step);
        thread::sleep(STALL);
        self.clients.churn();
        self.interceptor.release();
        await_success(reload);
        self.assert_resized();
    }

    fn assert_resized(&self) {
        self.clients.assert_intact(&self.agent);
        assert_eq!(self.agent.counter("max_connections"), self.max_connections);
        await_settled_pins(self.lab);
    }
}

#[test]
fn a_kill_at_any_step_before_the_copy_loses_nothing() {
    let lab = xdp_lab();
    let (mut site, steps) = Site::new(&lab);
    for step in &steps[..position(&steps, Syscall::Membarrier)] {
        site.kill_at(step);
    }
}

#[test]
fn a_kill_at_any_step_from_the_copy_on_loses_nothing() {
    let lab = xdp_lab();
    let (mut site, steps) = Site::new(&lab);
    for step in &steps[position(&steps, Syscall::Membarrier)..] {
        site.kill_at(step);
    }
}

#[test]
fn a_stall_that_outlasts_the_lease_loses_nothing() {
    let lab = xdp_lab();
    let (mut site, steps) = Site::new(&lab);
    // The freeze comes just before the grace period, and the commit before the first rename.
    for step in &steps[position(&steps, Syscall::Membarrier) - 1..position(&steps, Syscall::Rename)]
    {
        site.stall_at(step);
    }
}
