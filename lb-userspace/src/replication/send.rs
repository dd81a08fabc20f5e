//! Keeps one peer informed: the whole table first, and then each change.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use lb_common::{ports::Ports, tcp::State};
use socket2::SockRef;
use tokio::{
    io::AsyncWriteExt as _,
    net::{TcpSocket, TcpStream},
    sync::oneshot,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{Message, Outbound, PeerEvent, Shared, TIMEOUT, message::SIZE};
use crate::datapath;

/// The pause before the next try, and the longest silence.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(250);
/// Shorter than TCP's first retransmission, so that a peer that comes back is found sooner.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(750);
/// The least time between two whole tables.
const TABLE_PAUSE: Duration = Duration::from_secs(1);
/// The most. Only this keeps an idle connection's replica from timing out.
const TABLE_INTERVAL: Duration = Duration::from_mins(5);
/// Slots that are read before other tasks get their turn.
const SLOTS_AT_ONCE: u32 = 4096;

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
}

pub(super) async fn keep_informed(shared: Arc<Shared>, way: Peer, ports: Ports, tls: TlsConnector) {
    let (peer, mut last) = (way.address, None);
    loop {
        let Err(error) = inform(&shared, way, ports, &tls).await;
        let (problem, mut was_sending) = (format!("{error:#}"), false);
        shared.note(peer.ip(), |peer| {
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
    shared: &Shared,
    way: Peer,
    ports: Ports,
    tls: &TlsConnector,
) -> Result<Infallible> {
    let peer = way.address;
    let socket =
        timeout(CONNECT_TIMEOUT, way.connect()).await.ok().context("it does not answer")??;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_user_timeout(Some(TIMEOUT))?;
    let stream = timeout(TIMEOUT, tls.connect(peer.ip().into(), socket))
        .await
        .ok()
        .context("its agent does not answer")??;
    let mut link = Link { stream, shared };
    link.write(&[Message::Hello { node: shared.node, ports }.encode()]).await?;
    shared.note(peer.ip(), |peer| (peer.sending, peer.problem) = (true, None));
    log::info!(peer:% = peer.ip(); "replicating to {peer}");

    loop {
        // What happens during the scan follows it, and so puts it right.
        let mut outbound = shared.outbound.subscribe();
        link.write_table().await?;
        let (earliest, mut due) = (Instant::now() + TABLE_PAUSE, Instant::now() + TABLE_INTERVAL);
        while Instant::now() < due {
            tokio::select! {
                next = outbound.recv() => match next {
                    Ok(Outbound::Messages(messages)) => {
                        link.write(&messages).await?;
                        shared.board().sent += messages.len() as u64;
                    }
                    Ok(Outbound::FullSync) | Err(_) => due = earliest,
                },
                () = sleep_until(due.min(Instant::now() + KEEPALIVE_INTERVAL)) => link.write(&[Message::Keepalive.encode()]).await?,
            }
        }
        // The table says nothing of the connections that have ended.
        while let Ok(next) = outbound.try_recv() {
            if let Outbound::Messages(messages) = next {
                link.write(&messages).await?;
            }
        }
    }
}

struct Link<'a> {
    stream: TlsStream<TcpStream>,
    shared: &'a Shared,
}

impl Link<'_> {
    async fn write(&mut self, messages: &[[u8; SIZE]]) -> Result<()> {
        let write = async {
            self.stream.write_all(messages.as_flattened()).await?;
            self.stream.flush().await
        };
        Ok(timeout(TIMEOUT, write).await.ok().context("it is too slow")??)
    }

    async fn write_table(&mut self) -> Result<()> {
        let (answer, answered) = oneshot::channel();
        self.shared.news.send(PeerEvent::WantsTable(answer)).await?;
        let (table, held) = answered.await.context("cannot read the connection table")?;
        let heading = [Message::Begin].into_iter().chain(held.iter().copied().map(Message::Holds));
        self.write(&heading.map(Message::encode).collect::<Vec<_>>()).await?;
        for first in (0..table.slots()).step_by(SLOTS_AT_ONCE as usize) {
            let now = datapath::now();
            let messages: Vec<_> = (first..first + SLOTS_AT_ONCE)
                .filter_map(|slot| table.get(slot))
                .filter(|found| found.state.is_established() && found.state.has(State::SHARED))
                .map(|found| Message::open(&found, now, held.contains(&found.frontend())).encode())
                .collect();
            self.write(&messages).await?;
            self.shared.board().sent += messages.len() as u64;
            tokio::task::yield_now().await;
        }
        self.write(&[Message::End.encode()]).await
    }
}
