//! A connection of which the test holds both ends, so that the server can speak first, as on a watch.

use std::{
    io::{self, Read as _, Write as _},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use socket2::SockRef;

use crate::{Host, TIMEOUT, stretched, wait_until};

/// Several full segments, and little enough for a socket's buffer.
const MESSAGE: [u8; 8000] = [7; 8000];

/// Both ends of a TCP connection.
pub struct Exchange {
    client: TcpStream,
    server: TcpStream,
}

impl Exchange {
    /// Connects from a host to an address that leads to `listener`, and sends a message each way.
    ///
    /// # Errors
    ///
    /// If a step fails, or takes longer than `timeout`.
    pub fn open(
        from: &Host,
        to: SocketAddr,
        listener: &TcpListener,
        timeout: Duration,
    ) -> io::Result<Self> {
        let client = from.inside(|| TcpStream::connect_timeout(&to, timeout))?;
        SockRef::from(listener).set_read_timeout(Some(timeout))?;
        let this = Self { client, server: listener.accept()?.0 };
        this.converse(timeout).map(|()| this)
    }

    /// Sends a message from the server to the idle client, and then one back.
    ///
    /// # Errors
    ///
    /// If one does not arrive within `timeout`.
    pub fn converse(&self, timeout: Duration) -> io::Result<()> {
        for (mut from, mut to) in [(&self.server, &self.client), (&self.client, &self.server)] {
            let mut received = [0; MESSAGE.len()];
            from.set_nodelay(true)?;
            from.write_all(&MESSAGE)?;
            to.set_read_timeout(Some(timeout))?;
            to.read_exact(&mut received)?;
            assert!(received == MESSAGE, "the message was changed");
        }
        Ok(())
    }

    /// Asserts that both messages arrive.
    #[track_caller]
    pub fn assert_converses(&self) {
        self.converse(stretched(TIMEOUT)).expect("a message was lost");
    }

    /// Waits until the client, which sends nothing, has been reset.
    #[track_caller]
    pub fn await_reset(&self) {
        wait_until("the client is reset", || {
            self.client.take_error().expect("the socket is gone").is_some()
        });
    }
}

impl Host {
    /// Listens on an address of this host.
    pub fn listen(&self, address: SocketAddr) -> TcpListener {
        let listener = self.inside(|| TcpListener::bind(address));
        listener.unwrap_or_else(|error| panic!("cannot listen on {address}: {error}"))
    }

    /// Opens an [`Exchange`], which must succeed.
    #[track_caller]
    pub fn exchange(&self, to: SocketAddr, listener: &TcpListener) -> Exchange {
        Exchange::open(self, to, listener, stretched(TIMEOUT))
            .unwrap_or_else(|error| panic!("{} is not served at {to}: {error}", self.name))
    }
}
