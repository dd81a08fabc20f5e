//! Keeps one peer informed: a full sync first, and then each change.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use lb_common::ports::Ports;
use socket2::SockRef;
use tokio::{
    io::AsyncWriteExt as _,
    net::{TcpSocket, TcpStream},
    sync::mpsc,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{
    Common, Message, Outbound, PeerEvent, TIMEOUT,
    message::{self, Part, SIZE},
};
use crate::worker::lock;

/// The longest silence towards a peer, and the pause before connecting again.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(250);
/// Shorter than TCP's first retransmission, so that a peer that comes back is found sooner.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(750);
/// Lower bound on the time between two full syncs.
const MIN_SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// Upper bound on the time between two full syncs. Only this keeps an idle connection's replica from timing out.
const MAX_SYNC_INTERVAL: Duration = Duration::from_mins(5);

#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub address: SocketAddr,
    /// Our address as the peer lists it. `None` while there is no route.
    pub from: Option<IpAddr>,
}

impl Peer {
    async fn connect(self) -> Result<TcpStream> {
        let socket =
            if self.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(SocketAddr::new(self.from.context("there is no route to it")?, 0))?;
        Ok(socket.connect(self.address).await?)
    }

    /// Connects, and has both ends prove the key.
    pub(super) async fn open(self, tls: &TlsConnector) -> Result<TlsStream<TcpStream>> {
        let socket =
            timeout(CONNECT_TIMEOUT, self.connect()).await.ok().context("it does not answer")??;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_user_timeout(Some(TIMEOUT))?;
        let stream = timeout(TIMEOUT, tls.connect(self.address.ip().into(), socket)).await;
        Ok(stream.ok().context("its agent does not answer")??)
    }
}

pub(super) async fn keep_informed(
    common: Arc<Common>,
    target: Peer,
    ports: Ports,
    tls: TlsConnector,
) {
    let (peer, mut last) = (target.address, None);
    loop {
        let Err(error) = inform(&common, target, ports, &tls).await;
        let (problem, mut was_sending) = (format!("{error:#}"), false);
        common.note(peer.ip(), |peer| {
            was_sending = std::mem::take(&mut peer.sending);
            peer.problem = Some(problem.clone());
        });
        if last.replace(problem.clone()).is_none() || was_sending {
            log::warn!(peer:% = peer.ip(); "cannot replicate to {peer}: {problem}");
        }
        sleep(KEEPALIVE_INTERVAL).await;
    }
}

async fn inform(
    common: &Common,
    target: Peer,
    ports: Ports,
    tls: &TlsConnector,
) -> Result<Infallible> {
    let peer = target.address;
    let stream = target.open(tls).await?;
    let is_older = stream.get_ref().1.alpn_protocol() == Some(message::VERSION_1);
    let mut session = Session { stream, is_older, common };
    session.write(&[Message::Hello { node: common.node, ports }.encode()]).await?;
    common.note(peer.ip(), |peer| (peer.sending, peer.problem) = (true, None));
    log::info!(peer:% = peer.ip(); "replicating to {peer}");

    loop {
        // What happens during the scan follows it, and so puts it right.
        let mut outbound = common.outbound.subscribe();
        session.write(&[common.keepalive().encode()]).await?;
        session.write_announcement().await?;
        session.write_full_sync().await?;
        let (earliest, mut due) =
            (Instant::now() + MIN_SYNC_INTERVAL, Instant::now() + MAX_SYNC_INTERVAL);
        while Instant::now() < due {
            tokio::select! {
                next = outbound.recv() => match next {
                    Ok(Outbound::Messages(messages)) => {
                        session.write(&messages).await?;
                        common.status().sent += messages.len() as u64;
                    }
                    Ok(Outbound::Announcement) => session.write_announcement().await?,
                    Ok(Outbound::FullSync) | Err(_) => due = earliest,
                },
                () = sleep_until(due.min(Instant::now() + KEEPALIVE_INTERVAL)) => session.write(&[common.keepalive().encode()]).await?,
            }
        }
        // The table says nothing of the connections that have ended.
        while let Ok(next) = outbound.try_recv() {
            if let Outbound::Messages(messages) = next {
                session.write(&messages).await?;
            }
        }
    }
}

struct Session<'a> {
    stream: TlsStream<TcpStream>,
    /// Whether the peer speaks only version 1.
    is_older: bool,
    common: &'a Common,
}

impl Session<'_> {
    async fn write(&mut self, messages: &[[u8; SIZE]]) -> Result<()> {
        let known = messages.iter().filter(|it| !self.is_older || message::is_in_version_1(it));
        let bytes: Vec<_> = known.copied().collect();
        let write = async {
            self.stream.write_all(bytes.as_flattened()).await?;
            self.stream.flush().await
        };
        Ok(timeout(TIMEOUT, write).await.ok().context("it is too slow")??)
    }

    async fn write_announcement(&mut self) -> Result<()> {
        let encode = |part| Message::Direct(part).encode();
        let messages: Vec<_> = Part::all_of(&lock(&self.common.announcement)).map(encode).collect();
        self.write(&messages).await
    }

    async fn write_full_sync(&mut self) -> Result<()> {
        let (sender, mut batches) = mpsc::channel(1);
        self.common.events.send(PeerEvent::FullSyncWanted(sender)).await?;
        loop {
            let batch = batches.recv().await.context("cannot read the connection table")?;
            self.write(&batch.iter().map(|message| message.encode()).collect::<Vec<_>>()).await?;
            let connections =
                batch.iter().filter(|message| matches!(message, Message::Open { .. }));
            self.common.status().sent += connections.count() as u64;
            if batch.last() == Some(&Message::End) {
                return Ok(());
            }
        }
    }
}
