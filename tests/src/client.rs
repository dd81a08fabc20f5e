//! Real TCP connections to the built-in backend.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    sync::LazyLock,
    thread,
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, Type};

use crate::{Deadline, Host, MIB, TIMEOUT, stretched, wait_until};

/// What an echo sends, as often as it needs. No buffer's size is a multiple of its length.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut pattern = vec![0; MIB + 7];
    fastrand::Rng::with_seed(1).fill(&mut pattern);
    pattern
});

/// A connection that a backend has greeted.
#[derive(Debug)]
pub struct Stream {
    /// The name of the backend's host.
    pub backend: String,
    /// Where the backend thinks that it comes from.
    pub seen_as: SocketAddr,
    /// The socket.
    pub socket: TcpStream,
}

impl Stream {
    /// Connects from the calling thread's host.
    ///
    /// # Errors
    ///
    /// If the connection is refused, reset or not answered within `timeout`.
    pub fn open(from: Option<SocketAddr>, to: SocketAddr, timeout: Duration) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        if let Some(from) = from {
            socket.set_reuse_address(true)?;
            socket.bind(&from.into())?;
        }
        socket.connect_timeout(&to.into(), timeout)?;
        let socket = TcpStream::from(socket);
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        DeadlineSocket(&socket).write_all(b"E")?;

        let mut greeting = [0; 64];
        DeadlineSocket(&socket).read_exact(&mut greeting)?;
        let greeting = String::from_utf8_lossy(&greeting);
        let (backend, seen_as) = greeting.trim().split_once(' ').expect("the greeting is garbled");
        Ok(Self {
            backend: backend.to_owned(),
            seen_as: seen_as.parse().expect("the greeting is garbled"),
            socket,
        })
    }

    /// Its socket, for reads and writes whose timeouts allow for the machine's load.
    pub fn io(&self) -> impl Read + Write {
        DeadlineSocket(&self.socket)
    }

    /// Sends `length` random bytes, and asserts that the same come back.
    #[track_caller]
    pub fn assert_echoes(&self, length: usize) {
        let mut sent = Vec::with_capacity(length);
        while sent.len() < length {
            sent.extend_from_slice(&PATTERN[..PATTERN.len().min(length - sent.len())]);
        }
        let mut received = vec![0; length];
        let (written, read) = thread::scope(|scope| {
            let writer = scope.spawn(|| self.io().write_all(&sent));
            let read = self.io().read_exact(&mut received);
            (writer.join().expect("the writer panicked"), read)
        });
        written
            .and(read)
            .unwrap_or_else(|error| panic!("the connection to {} broke: {error}", self.backend));
        assert!(sent == received, "the echo differs");
    }

    /// Closes it, and waits until the backend has closed too.
    pub fn close(self) {
        self.socket.shutdown(Shutdown::Write).expect("cannot close");
        // Unlike `read`, this goes on after a signal, such as the end of another test's child.
        assert_eq!(self.io().read_to_end(&mut Vec::new()).expect("the backend did not close"), 0);
    }

    /// Waits, without sending anything, until it is reset.
    #[track_caller]
    pub fn await_reset(&self) {
        let outcome = self.io().read_to_end(&mut Vec::new());
        assert!(
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionReset),
            "{outcome:?}"
        );
    }

    /// Whether it has been reset by now. It says so only once.
    pub fn is_reset(&self) -> bool {
        self.socket.take_error().expect("cannot read SO_ERROR").is_some()
    }

    /// Ends it with a RST.
    pub fn abort(self) {
        SockRef::from(&self.socket).set_linger(Some(Duration::ZERO)).expect("cannot set SO_LINGER");
    }
}

/// A socket whose own timeouts are taken as [`Deadline`]s.
struct DeadlineSocket<'a>(&'a TcpStream);

impl DeadlineSocket<'_> {
    fn retry<T>(
        timeout: Option<Duration>,
        mut call: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        // A little less, or an idle machine would wait twice for want of the clock's last tick.
        let deadline = Deadline::after(timeout.unwrap_or_default().mul_f64(0.9));
        loop {
            match call() {
                Err(error) if error.kind() == ErrorKind::WouldBlock && !deadline.has_passed() => {}
                result => return result,
            }
        }
    }
}

impl Read for DeadlineSocket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Self::retry(self.0.read_timeout()?, || self.0.read(buffer))
    }
}

impl Write for DeadlineSocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Self::retry(self.0.write_timeout()?, || self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Host {
    /// Connects, which must succeed.
    #[track_caller]
    pub fn connect(&self, to: SocketAddr) -> Stream {
        self.inside(|| Stream::open(None, to, TIMEOUT)).expect("cannot connect")
    }

    /// Connects from this address and port, which must succeed.
    #[track_caller]
    pub fn connect_from(&self, from: SocketAddr, to: SocketAddr) -> Stream {
        self.inside(|| Stream::open(Some(from), to, TIMEOUT)).expect("cannot connect")
    }

    /// Makes `count` connections one after the other, and counts those of each backend.
    ///
    /// All stay open until the last is made. A closing connection may or may not still count
    /// when the next SYN comes, which would leave the shares of least connections to chance.
    #[track_caller]
    pub fn spread(&self, to: SocketAddr, count: usize) -> BTreeMap<String, usize> {
        let open = |_| Stream::open(None, to, TIMEOUT);
        let streams: io::Result<Vec<_>> = self.inside(|| (0..count).map(open).collect());
        let mut counts = BTreeMap::new();
        for stream in streams.expect("cannot connect") {
            *counts.entry(stream.backend.clone()).or_default() += 1;
            stream.close();
        }
        counts
    }

    /// Opens this many connections, one after the other.
    #[track_caller]
    pub fn connect_many(&self, to: SocketAddr, count: usize) -> Vec<Stream> {
        (0..count).map(|_| self.connect(to)).collect()
    }

    /// Connects until a connection reaches the backend with this name.
    #[track_caller]
    pub fn connect_to(&self, frontend: SocketAddr, backend: &str) -> Stream {
        let mut others = Vec::new();
        for _ in 0..100 {
            match self.connect(frontend) {
                stream if stream.backend == backend => return stream,
                stream => others.push(stream),
            }
        }
        panic!("no connection reached {backend}")
    }

    /// Connects to a server that accepts nothing, until its kernel drops SYNs. Returns the connections.
    pub fn fill_accept_queue(&self, server: &Self, address: SocketAddr) -> Vec<Socket> {
        let overflows = || server.statistic("TcpExtListenOverflows");
        let (before, mut storm) = (overflows(), Vec::new());
        let connect = |_| {
            let socket =
                Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
                    .expect("no socket");
            socket.set_linger(Some(Duration::ZERO)).expect("cannot set SO_LINGER");
            // It is still under way.
            let _ = socket.connect(&address.into());
            socket
        };
        wait_until("the accept queue is full", || {
            storm.extend(self.inside(|| (0..150).map(connect).collect::<Vec<_>>()));
            overflows() > before
        });
        storm
    }

    /// One of the kernel's counters, by its name in `nstat`, such as `TcpExtTCPSynRetrans`.
    #[track_caller]
    pub fn statistic(&self, name: &str) -> u64 {
        let report = self.run(&format!("nstat --ignore --noupdate --zeros {name}"));
        let mut words = report.split_whitespace().skip_while(|word| *word != name);
        words.nth(1).and_then(|count| count.parse().ok()).expect("the kernel has no such counter")
    }

    /// Makes an HTTP request with no body, and returns the whole response.
    #[track_caller]
    pub fn http(&self, to: SocketAddr, method: &str, path: &str) -> String {
        let exchange = || {
            let mut socket = TcpStream::connect(to)?;
            socket.set_read_timeout(Some(stretched(TIMEOUT)))?;
            let request =
                format!("{method} {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n");
            socket.write_all(request.as_bytes())?;
            io::read_to_string(socket)
        };
        self.inside(exchange).expect("the HTTP request failed")
    }

    /// Asserts that a connection is answered with a RST.
    #[track_caller]
    pub fn assert_refused(&self, to: SocketAddr) {
        let result = self.inside(|| Stream::open(None, to, TIMEOUT));
        assert!(
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused),
            "{result:?}"
        );
    }
}
