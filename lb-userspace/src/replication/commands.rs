//! Carries one command to a peer and its answer back, on a connection of its own with the peers' TLS.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow};
use tokio::{
    io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _},
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::{Setup, send::Peer};

/// The version, as TLS negotiates it.
pub(super) const PROTOCOL: &[u8] = b"apilb-commands/1";
/// How long a peer may take to answer. A drain waits for its disk.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Upper bound on a command and on an answer.
const MAX_BYTES: u64 = 32 << 20;

/// A peer's command, and the way to answer it.
pub(crate) type Request = (IpAddr, Vec<u8>, oneshot::Sender<Vec<u8>>);
/// The commands that peers send.
pub(crate) type Requests = mpsc::Receiver<Request>;

/// Sends `command` to one of the peers, and returns its answer.
pub(crate) async fn call(setup: &Setup, peer: IpAddr, command: &[u8]) -> Result<Vec<u8>> {
    let target = Peer {
        address: SocketAddr::new(peer, setup.port),
        from: setup.peers.get(&peer).copied().flatten(),
    };
    let mut stream = target.open(&setup.key.tls(&[PROTOCOL])?.0).await.map_err(|error| {
        let tls =
            error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
        if tls
            == Some(&rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol))
        {
            anyhow!("it runs an older apilb, which is unable to take commands from a peer")
        } else {
            error
        }
    })?;
    let exchange = async {
        write(&mut stream, command).await?;
        read(&mut stream).await
    };
    Ok(timeout(TIMEOUT, exchange).await.ok().context("its agent does not answer")??)
}

/// Answers the command of a peer that has proved the key.
pub(super) async fn answer(
    peer: IpAddr,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    requests: mpsc::Sender<Request>,
) {
    let exchange = async {
        let (reply, answer) = oneshot::channel();
        requests.send((peer, read(&mut stream).await?, reply)).await?;
        anyhow::Ok(write(&mut stream, &answer.await?).await?)
    };
    // The peer reports a failure to its operator.
    let _ = timeout(TIMEOUT, exchange).await;
}

/// Each direction ends with its one message.
async fn write(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.shutdown().await
}

async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(MAX_BYTES).read_to_end(&mut bytes).await.map(|_| bytes)
}
