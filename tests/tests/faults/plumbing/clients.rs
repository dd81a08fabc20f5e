//! Connections over every hook: from a remote and a local client, to a remote and a local backend.

use std::collections::VecDeque;

use testbed::{Agent, Backend, Lab, Stream, wait_until};

use super::observe::assert_xdp_carries;

/// Enough for both clients to reach both backends by round robin.
const BATCH: usize = 4;

pub(crate) struct Clients<'a> {
    lab: &'a Lab,
    pub backends: [Backend; 2],
    /// Never closed, so it sees every migration.
    oldest: Option<Stream>,
    streams: VecDeque<Stream>,
}

impl<'a> Clients<'a> {
    /// Starts the backends. Nobody connects yet.
    pub(crate) fn new(lab: &'a Lab) -> Self {
        let [remote] = lab.add_backends();
        let backends = [remote, lab.serve(&lab.balancer, lab.node(7443))];
        Self { lab, backends, oldest: None, streams: VecDeque::new() }
    }

    /// A config that balances over the backends.
    pub(crate) fn config(&self, max_connections: u64) -> String {
        let addresses = self.backends.each_ref().map(|backend| backend.address);
        let options = "algorithm: round-robin, health: {timeout: 5s, reset-after: 10s}";
        let config = self.lab.config(self.lab.frontend(), &addresses, options);
        format!("{config}max-connections: {max_connections}\n")
    }

    /// Makes the first connections.
    pub(crate) fn connect(&mut self, agent: &Agent) {
        agent.await_all_up();
        self.oldest = Some(self.lab.client.connect_to(self.lab.frontend(), "b1"));
        self.open_batch();
        self.open_batch();
        self.assert_intact(agent);
    }

    fn open_batch(&mut self) {
        for host in [&self.lab.client, &self.lab.balancer] {
            self.streams.extend((0..BATCH / 2).map(|_| host.connect(self.lab.frontend())));
        }
    }

    /// Opens new connections, uses all, and closes some old ones. If the table is frozen, TCP
    /// retransmits until the lease has ended.
    pub(crate) fn churn(&mut self) {
        self.open_batch();
        self.assert_all_echo();
        self.streams.drain(..BATCH).for_each(Stream::close);
    }

    fn all(&self) -> impl Iterator<Item = &Stream> {
        self.oldest.iter().chain(&self.streams)
    }

    fn assert_all_echo(&self) {
        self.all().for_each(|stream| stream.assert_echoes(1000));
    }

    /// Asserts that every connection works, and that the agent counts these and no others.
    #[track_caller]
    pub(crate) fn assert_intact(&self, agent: &Agent) {
        self.assert_all_echo();
        let open = self.backends.each_ref().map(|backend| {
            self.all().filter(|stream| stream.backend == backend.host.name).count() as u64
        });
        wait_until(&format!("the backends have {open:?} connections"), || {
            agent.each_backend("connections")[..open.len()] == open
        });
        agent.await_connections(open.iter().sum());
        assert_xdp_carries(agent, self.oldest.as_ref().expect("nobody has connected"));
    }
}
