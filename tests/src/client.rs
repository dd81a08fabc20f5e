//! Real TCP connections to the built-in backend.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind, Read as _, Write as _},
    net::{Shutdown, SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, Type};

use crate::{Host, PATIENCE};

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
    /// If the connection is refused, reset or not answered within `patience`.
    pub fn open(from: Option<SocketAddr>, to: SocketAddr, patience: Duration) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        if let Some(from) = from {
            socket.set_reuse_address(true)?;
            socket.bind(&from.into())?;
        }
        socket.connect_timeout(&to.into(), patience)?;
        let mut socket = TcpStream::from(socket);
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        socket.write_all(b"E")?;

        let mut greeting = [0; 64];
        socket.read_exact(&mut greeting)?;
        let greeting = String::from_utf8_lossy(&greeting);
        let (backend, seen_as) = greeting.trim().split_once(' ').expect("the greeting is garbled");
        Ok(Self {
            backend: backend.to_owned(),
            seen_as: seen_as.parse().expect("the greeting is garbled"),
            socket,
        })
    }

    /// Sends `length` bytes that do not repeat, and asserts that the same come back.
    #[track_caller]
    pub fn assert_echoes(&self, length: usize) {
        let words = std::iter::successors(Some(1_u64), |word| {
            Some(word.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1))
        });
        let sent: Vec<_> = words.flat_map(u64::to_le_bytes).take(length).collect();
        let mut received = vec![0; length];
        let (written, read) = thread::scope(|scope| {
            let writer = scope.spawn(|| (&self.socket).write_all(&sent));
            let read = (&self.socket).read_exact(&mut received);
            (writer.join().expect("the writer panicked"), read)
        });
        written
            .and(read)
            .unwrap_or_else(|error| panic!("the connection to {} broke: {error}", self.backend));
        assert!(sent == received, "the echo differs");
    }

    /// Closes it, and waits until the backend has closed too.
    pub fn close(mut self) {
        self.socket.shutdown(Shutdown::Write).expect("cannot close");
        // Unlike `read`, this goes on after a signal, such as the end of another test's child.
        assert_eq!(self.socket.read_to_end(&mut Vec::new()).expect("the backend did not close"), 0);
    }

    /// Waits, without sending anything, until it is reset.
    #[track_caller]
    pub fn await_reset(&self) {
        let outcome = (&self.socket).read_to_end(&mut Vec::new());
        assert!(
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionReset),
            "{outcome:?}"
        );
    }

    /// Ends it with a RST.
    pub fn abort(self) {
        SockRef::from(&self.socket).set_linger(Some(Duration::ZERO)).expect("cannot set SO_LINGER");
    }
}

impl Host {
    /// Connects, which must succeed.
    #[track_caller]
    pub fn connect(&self, to: SocketAddr) -> Stream {
        self.inside(|| Stream::open(None, to, PATIENCE)).expect("cannot connect")
    }

    /// Connects from this address and port, which must succeed.
    #[track_caller]
    pub fn connect_from(&self, from: SocketAddr, to: SocketAddr) -> Stream {
        self.inside(|| Stream::open(Some(from), to, PATIENCE)).expect("cannot connect")
    }

    /// Makes `count` connections one after the other, and counts those of each backend.
    ///
    /// All stay open until the last is made. A closing connection may or may not still count
    /// when the next SYN comes, which would leave the shares of least connections to chance.
    #[track_caller]
    pub fn spread(&self, to: SocketAddr, count: usize) -> BTreeMap<String, usize> {
        let open = |_| Stream::open(None, to, PATIENCE);
        let streams: io::Result<Vec<_>> = self.inside(|| (0..count).map(open).collect());
        let mut counts = BTreeMap::new();
        for stream in streams.expect("cannot connect") {
            *counts.entry(stream.backend.clone()).or_default() += 1;
            stream.close();
        }
        counts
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
            socket.set_read_timeout(Some(PATIENCE))?;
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
        let result = self.inside(|| Stream::open(None, to, PATIENCE));
        assert!(
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused),
            "{result:?}"
        );
    }
}
