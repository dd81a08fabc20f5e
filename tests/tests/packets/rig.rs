//! An agent whose backends exist only as neighbour entries, and ways to feed its programs.

use std::{fmt::Debug, net::SocketAddr};

use aya::maps::{Array, HashMap, Map, MapData};
use lb_common::{
    layout::{ConntrackEntry, IndexValue},
    net::Tuple,
    time::Ticks,
};
use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngSeed, TestRunner},
};
use testbed::{Agent, CHECKSUM_COMPLETE, Family, Lab, Program, Subnet, Wire};

use crate::frame::{ACK, FIN, Frame, RST, SYN};

/// What became of a frame.
#[derive(Debug, PartialEq)]
pub(crate) enum Fate {
    /// It went on to the stack or the wire, as these bytes.
    Passed(Vec<u8>),
    /// It left again.
    Sent(Vec<u8>),
    Dropped,
}

pub(crate) struct Rig {
    pub agent: Agent,
    pub lab: Lab,
    interface: u32,
    xdp: Program,
    ingress: Program,
    egress: Program,
    tc_flags: u32,
    /// The same for a frame that the program resizes.
    resizing_tc_flags: u32,
}

/// An established connection, by the client's last ACK as it reached us and the backend.
pub(crate) struct Flow {
    pub sent: Frame,
    pub received: Frame,
}

impl Rig {
    /// Port 6443 leads to host 11, port 443 to the balancer's own port 7443, and a routed address to host 11.
    pub(crate) fn new(wire: Wire, family: Family, settings: &str) -> Self {
        let lab = Lab::new(wire, family);
        lab.balancer.run(&format!(
            "ip neighbour add {} lladdr 02:00:00:00:00:0b dev eth0",
            lab.address(11)
        ));
        let service = |name, frontends: &[SocketAddr], backend: SocketAddr| {
            let frontends: Vec<_> = frontends.iter().map(ToString::to_string).collect();
            format!(
                "{{name: {name}, frontends: {frontends:?}, backends: [\"{backend}\"], health: {{kind: none}}}}"
            )
        };
        let routed = SocketAddr::new(Subnet::Routed.address(family, 100), 6443);
        let remote =
            service("remote", &[lab.frontend(), routed], SocketAddr::new(lab.address(11), 6443));
        let local = service("local", &[lab.node(443)], lab.node(7443));
        let agent =
            lab.start(&format!("{settings}\n{}", lab.config_of(&format!("{remote}, {local}"))));

        // A test run finds the interface, and sockets, in the caller's namespace.
        lab.balancer.enter();
        let interface = lab
            .balancer
            .run("ip -oneline link show eth0")
            .split(':')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        let [xdp, ingress, egress] = ["xdp", "ingress", "egress"]
            .map(|name| Program::by_id(agent.counter(&format!("programs/apilb_{name}"))));
        // Linux 6.11 added this further check. A resize discards the sum, but some kernels, 6.18.44
        // among them, compare it all the same and fail the run.
        let [tc_flags, resizing_tc_flags] = [&egress, &Program::trimming(40)].map(|program| {
            program.run(&[1; 64], &[0; 48], CHECKSUM_COMPLETE).map_or(0, |_| CHECKSUM_COMPLETE)
        });
        Self { agent, lab, interface, xdp, ingress, egress, tc_flags, resizing_tc_flags }
    }

    pub(crate) fn backend(&self) -> SocketAddr {
        SocketAddr::new(self.lab.address(11), 6443)
    }

    pub(crate) fn routed_frontend(&self) -> SocketAddr {
        SocketAddr::new(Subnet::Routed.address(self.lab.family, 100), 6443)
    }

    /// A SYN from this port of the client to the remote backend's frontend.
    pub(crate) fn syn(&self, port: u16) -> Frame {
        Frame::syn(SocketAddr::new(self.lab.client_address(), port), self.lab.frontend())
    }

    /// Runs the XDP program alone.
    pub(crate) fn at_xdp(&self, bytes: &[u8]) -> Fate {
        let context = [0, bytes.len().try_into().unwrap(), 0, self.interface, 0, 0];
        match self.xdp.run(bytes, &context, 0).unwrap() {
            (1, _) => Fate::Dropped,
            (2, bytes) => Fate::Passed(bytes),
            (3, bytes) => Fate::Sent(bytes),
            (action, _) => panic!("XDP returned {action}"),
        }
    }

    fn at_tc(&self, program: &Program, bytes: &[u8], came_in: bool, flags: u32) -> Fate {
        let mut context = [0; 48];
        // `ingress_ifindex` and `ifindex` of `struct __sk_buff`.
        (context[9], context[10]) = (if came_in { self.interface } else { 0 }, self.interface);
        match program.run(bytes, &context, flags) {
            Ok((-1 | 0, bytes)) => Fate::Passed(bytes),
            Ok((2, _)) => Fate::Dropped,
            Ok((7, bytes)) => Fate::Sent(bytes),
            other => panic!("tc returned {other:?}"),
        }
    }

    /// Takes a frame along the hooks that the interface has.
    pub(crate) fn receive(&self, bytes: &[u8]) -> Fate {
        self.receive_with(bytes, self.tc_flags)
    }

    fn receive_with(&self, bytes: &[u8], tc_flags: u32) -> Fate {
        if self.lab.wire == Wire::Xdp {
            match self.at_xdp(bytes) {
                Fate::Passed(passed) => {
                    assert_eq!(passed, bytes, "XDP changed a frame that it passed");
                }
                fate => return fate,
            }
        }
        self.at_tc(&self.ingress, bytes, true, tc_flags)
    }

    /// Runs tc egress on a frame from the host itself, or on one that was redirected.
    pub(crate) fn transmit(&self, frame: &Frame, from_host: bool) -> Frame {
        let Fate::Passed(bytes) =
            self.at_tc(&self.egress, &frame.bytes(), !from_host, self.tc_flags)
        else {
            panic!("egress took {frame:?}")
        };
        Frame::read_exactly(&bytes)
    }

    /// The frame that leaves for one that must be forwarded.
    #[track_caller]
    pub(crate) fn forward(&self, frame: &Frame) -> Frame {
        self.sent_for(frame, self.tc_flags)
    }

    /// The frame that the datapath composes in place of this one, such as a reset.
    #[track_caller]
    pub(crate) fn replace(&self, frame: &Frame) -> Frame {
        self.sent_for(frame, self.resizing_tc_flags)
    }

    #[track_caller]
    fn sent_for(&self, frame: &Frame, tc_flags: u32) -> Frame {
        match self.receive_with(&frame.bytes(), tc_flags) {
            Fate::Sent(bytes) => Frame::read_exactly(&bytes),
            fate => panic!("{frame:?} was not sent on: {fate:?}"),
        }
    }

    /// The frame that the host's stack gets.
    #[track_caller]
    pub(crate) fn deliver(&self, frame: &Frame) -> Frame {
        match self.receive(&frame.bytes()) {
            Fate::Passed(bytes) => Frame::read_exactly(&bytes),
            fate => panic!("{frame:?} was not delivered: {fate:?}"),
        }
    }

    /// Takes a SYN through its handshake.
    #[track_caller]
    pub(crate) fn connect(&self, syn: &Frame) -> Flow {
        let forwarded = self.forward(syn);
        assert_eq!(forwarded.flags, SYN, "the SYN was refused");
        let sent = self.forward(&forwarded.answer(SYN | ACK)).answer(ACK);
        let received = self.forward(&sent);
        assert_eq!(received.flags, ACK, "the ACK was refused");
        Flow { sent, received }
    }

    /// Closes a connection from the client's side.
    pub(crate) fn close(&self, flow: &Flow) {
        let fin = self.forward(&flow.sent.with(FIN | ACK));
        self.forward(&self.forward(&fin.answer(FIN | ACK)).answer(ACK));
    }

    /// Asserts that both directions are still translated as before.
    #[track_caller]
    pub(crate) fn assert_alive(&self, flow: &Flow) {
        assert_eq!(self.forward(&flow.sent), flow.received);
        assert_eq!(self.forward(&flow.received.answer(ACK)).to, flow.sent.from);
    }

    /// Asserts that the frame is answered as by a closed port, and that this is counted once.
    #[track_caller]
    pub(crate) fn assert_refuses(&self, frame: &Frame, reason: &str) {
        let before = self.agent.counter(&format!("refused/{reason}"));
        let expected = if frame.flags & ACK == 0 {
            frame.answer(RST | ACK)
        } else {
            Frame { ack: 0, ..frame.answer(RST) }
        };
        assert_eq!(self.replace(frame), expected);
        assert_eq!(self.agent.counter(&format!("refused/{reason}")), before + 1);
    }

    /// Asserts that the frame is dropped, and that this is counted once.
    #[track_caller]
    pub(crate) fn assert_drops(&self, bytes: &[u8], reason: &str) {
        let before = self.agent.counter(&format!("dropped/{reason}"));
        assert_eq!(self.receive(bytes), Fate::Dropped, "expected {reason}");
        assert_eq!(self.agent.counter(&format!("dropped/{reason}")), before + 1, "{reason}");
    }

    /// The pinned map with this name.
    pub(crate) fn map(&self, name: &str) -> Map {
        Map::from_map_data(
            MapData::from_pin(self.lab.sandbox.path(&format!("bpf/lb/apilb_{name}"))).unwrap(),
        )
        .unwrap()
    }

    fn index(&self) -> HashMap<MapData, Tuple, IndexValue> {
        self.map("INDEX").try_into().unwrap()
    }

    /// The connections in the table, in any phase.
    pub(crate) fn entries(&self) -> usize {
        let keys = self.index().keys().count();
        keys.div_ceil(2)
    }

    fn table(&self) -> Array<MapData, ConntrackEntry> {
        self.map("CONNECTIONS").try_into().unwrap()
    }

    /// The conntrack entry that a client's frame belongs to, and its slot.
    pub(crate) fn entry(&self, frame: &Frame) -> (u32, ConntrackEntry) {
        let tuple = Tuple::new(&frame.from.into(), &frame.to.into());
        let slot = self.index().get(&tuple, 0).unwrap().slot();
        (slot, self.table().get(&slot, 0).unwrap())
    }

    /// Makes the connection of a client's frame look as if it had been idle for this much longer.
    pub(crate) fn age(&self, frame: &Frame, seconds: u32) {
        let (slot, mut entry) = self.entry(frame);
        for seq in &mut entry.seq {
            seq.last_seen = seq.last_seen.before(Ticks::seconds(seconds));
        }
        self.table().set(slot, entry, 0).unwrap();
    }
}

/// Checks a property on the same `cases` values in every run.
pub(crate) fn for_all<T: Debug>(cases: u32, values: impl Strategy<Value = T>, check: impl Fn(T)) {
    // The table remembers earlier cases, so a failure cannot be shrunk by running it again.
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(6443),
        max_shrink_iters: 0,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&values, |value| {
        check(value);
        Ok(())
    });
    outcome.unwrap();
}
