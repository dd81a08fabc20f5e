//! The guest's counters, as the benchmark reads them from outside. It sends one byte, and gets a line.

use std::{
    io::{BufRead as _, BufReader, Write as _},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use testbed::{Host, Process, TIMEOUT, stretched, wait_up_to};

const BOOT_TIMEOUT: Duration = Duration::from_mins(5);

/// Asks for the kernel's release.
pub(super) const KERNEL: u8 = b'k';
/// Asks for the instructions that the guest has executed.
pub(super) const INSTRUCTIONS: u8 = b'i';
/// Ask for the packets that the agents have forwarded at each hook.
pub(super) const XDP_PACKETS: u8 = b'x';
pub(super) const TC_PACKETS: u8 = b't';

/// What the guest has done during a turn.
pub(super) struct Reading {
    pub instructions: f64,
    pub xdp: f64,
    pub tc: f64,
}

pub(super) struct Meter {
    pub kernel: String,
    stream: BufReader<TcpStream>,
    qemu: Process,
}

impl Meter {
    /// Waits until the guest has started its balancers.
    pub(super) fn connect(client: &Host, address: SocketAddr, mut qemu: Process) -> Self {
        let mut stream = None;
        wait_up_to(BOOT_TIMEOUT, "the guest has started its balancers", || {
            qemu.assert_running();
            stream = client.inside(|| TcpStream::connect_timeout(&address, TIMEOUT)).ok();
            stream.is_some()
        });
        let stream = stream.expect("it is connected");
        stream.set_read_timeout(Some(stretched(TIMEOUT))).expect("cannot set a timeout");
        let mut this = Self { kernel: String::new(), stream: BufReader::new(stream), qemu };
        this.kernel = this.ask(KERNEL);
        this
    }

    pub(super) fn during(&mut self, turn: impl FnOnce()) -> Reading {
        let [xdp, tc, idle_start, start] =
            [XDP_PACKETS, TC_PACKETS, INSTRUCTIONS, INSTRUCTIONS].map(|what| self.count(what));
        turn();
        // Two readings with nothing between them show what a reading itself costs.
        let instructions = self.count(INSTRUCTIONS) - start - (start - idle_start);
        Reading {
            instructions,
            xdp: self.count(XDP_PACKETS) - xdp,
            tc: self.count(TC_PACKETS) - tc,
        }
    }

    fn count(&mut self, what: u8) -> f64 {
        self.ask(what).parse().expect("the guest's answer is no number")
    }

    fn ask(&mut self, what: u8) -> String {
        let mut line = String::new();
        let sent = self.stream.get_mut().write_all(&[what]);
        let length = sent.and_then(|()| self.stream.read_line(&mut line)).unwrap_or_default();
        assert!(length > 0, "the guest does not answer:\n{}", self.qemu.log());
        line.trim_end().to_owned()
    }
}
