//! Listens to the peers. Nothing reaches the agent before its sender has proved the key.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail, ensure};
use lb_common::ports::Ports;
use tokio::{
    io::{AsyncReadExt as _, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::task::AbortOnDropHandle;

use super::{
    BATCH, Common, Message, PeerEvent, Setup, TIMEOUT, commands,
    message::{PROTOCOLS, SIZE, VERSION_1},
};

use crate::worker::lock;

/// Handshakes that may be under way at once, for each peer.
const HANDSHAKES: usize = 4;
const RETRY: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

type Stream = BufReader<TlsStream<TcpStream>>;

pub(super) async fn listen(common: Arc<Common>, setup: Setup, tls: TlsAcceptor) {
    let listener = bind(&common, &setup).await;
    let (mut handshakes, mut sessions, mut logged) =
        (JoinSet::new(), HashMap::new(), None::<Instant>);
    let mut refuse = |from: IpAddr, why: anyhow::Error| {
        common.status().refused += 1;
        if logged.is_none_or(|time| time.elapsed() > LOG_INTERVAL) {
            log::warn!(peer:% = from; "refused replication from {from}: {why:#}");
            logged = Some(Instant::now());
        }
    };
    loop {
        tokio::select! {
            () = common.refetch.notified() => {
                // A peer connects again, and starts with its whole table.
                let named = std::mem::take(&mut *lock(&common.to_refetch));
                for peer in common.status().peers.iter_mut().filter(|it| named.contains(&it.address)) {
                    peer.receiving &= sessions.remove(&peer.address).is_none();
                }
            }
            accepted = listener.accept() => {
                let Ok((socket, from)) = accepted else {
                    sleep(RETRY).await;
                    continue;
                };
                let from = from.ip().to_canonical();
                if !setup.peers.contains_key(&from) {
                    refuse(from, anyhow::anyhow!("it is not in `peers`"));
                } else if handshakes.len() >= HANDSHAKES * setup.peers.len() {
                    refuse(from, anyhow::anyhow!("too many handshakes are under way"));
                } else {
                    let handshake = timeout(TIMEOUT, accept_peer(tls.clone(), socket, common.node));
                    handshakes.spawn(async move { (from, handshake.await.unwrap_or_else(|late| Err(late.into()))) });
                }
            }
            Some(Ok((from, handshake))) = handshakes.join_next() => match handshake {
                Err(why) => refuse(from, why),
                Ok((stream, None)) => drop(tokio::spawn(commands::answer(from, stream, common.requests.clone()))),
                Ok((stream, Some(ports))) => {
                    common.note(from, |peer| (peer.receiving, peer.ports_overlap) = (true, overlap(ports, setup.ports)));
                    sessions.insert(from, AbortOnDropHandle::new(tokio::spawn(follow(common.clone(), from, stream))));
                }
            },
        }
    }
}

/// The last listener may still be closing.
async fn bind(common: &Common, Setup { peers, port, .. }: &Setup) -> TcpListener {
    let any = if peers.keys().all(IpAddr::is_ipv4) {
        IpAddr::from([0_u8; 4])
    } else {
        IpAddr::from([0_u8; 16])
    };
    loop {
        match TcpListener::bind(SocketAddr::new(any, *port)).await {
            Ok(listener) => {
                common.status().problem = None;
                return listener;
            }
            Err(error) => {
                common.status().problem =
                    Some(format!("cannot listen on peer-port {port}: {error}"));
            }
        }
        sleep(RETRY).await;
    }
}

fn overlap(one: Ports, other: Ports) -> bool {
    let end = |ports: Ports| u32::from(ports.first) + u32::from(ports.count);
    u32::from(one.first.max(other.first)) < end(one).min(end(other))
}

/// Also returns the peer's NAT ports, unless it has come with a command.
async fn accept_peer(
    tls: TlsAcceptor,
    socket: TcpStream,
    own: u32,
) -> Result<(Stream, Option<Ports>)> {
    let stream =
        tls.accept(socket).await.context("it lacks the key, or speaks another protocol")?;
    let mut stream = BufReader::with_capacity(BATCH * SIZE, stream);
    match stream.get_ref().get_ref().1.alpn_protocol() {
        Some(protocol) if PROTOCOLS.contains(&protocol) => {}
        Some(commands::PROTOCOL) => return Ok((stream, None)),
        _ => bail!("it names no version"),
    }
    let Message::Hello { node, ports } = Message::decode(&read(&mut stream).await?)? else {
        bail!("it says no hello")
    };
    ensure!(node != own, "it is this node");
    Ok((stream, Some(ports)))
}

async fn read(stream: &mut Stream) -> io::Result<[u8; SIZE]> {
    let mut bytes = [0; SIZE];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn follow(common: Arc<Common>, peer: IpAddr, mut stream: Stream) {
    // The peer connects again, and starts with its whole table.
    if let Err(error) = forward_messages(&common, peer, &mut stream).await {
        common.status().refused += 1;
        log::warn!(peer:% = peer; "refused replication from {peer}: {error:#}");
    }
    common.note(peer, |peer| peer.receiving = false);
}

/// Fails if the stream was tampered with, and not if it merely ends.
async fn forward_messages(common: &Common, peer: IpAddr, stream: &mut Stream) -> Result<()> {
    if stream.get_ref().get_ref().1.alpn_protocol() == Some(VERSION_1) {
        common.events.send(PeerEvent::IsOlder(peer)).await?;
    }
    loop {
        let mut batch = Vec::new();
        loop {
            match timeout(TIMEOUT, read(stream)).await {
                Ok(Ok(bytes)) => match Message::decode(&bytes)? {
                    Message::Keepalive(it) => {
                        common.note(peer, |peer| {
                            (peer.blocked, peer.holds_vip) = (it.blocked, it.holds_vip);
                        });
                    }
                    message => batch.push(message),
                },
                Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    return Err(error.into());
                }
                _ => return Ok(()),
            }
            if stream.buffer().len() < SIZE {
                break;
            }
        }
        let is_change =
            |message: &&Message| matches!(message, Message::Open { .. } | Message::Ended { .. });
        common.status().received += batch.iter().filter(is_change).count() as u64;
        if !batch.is_empty() {
            common.events.send(PeerEvent::Received(peer, batch)).await?;
        }
    }
}
