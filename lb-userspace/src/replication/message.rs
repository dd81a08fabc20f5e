//! What one node tells another. Each message is 80 bytes in network order, so none needs a length.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, bail};
use bytemuck::{Pod, Zeroable};
use lb_common::{
    layout::ConntrackEntry,
    net::{Address, Tuple},
    ports::Ports,
    tcp::StateFlags,
    time::Instant,
};

use crate::model::direct::{Announcement, EntryNode, Handover, Offer};

/// The versions, as TLS negotiates them, the better one first. Version 2 adds kinds of messages.
pub(super) const PROTOCOLS: [&[u8]; 2] = [b"apilb-peers/2", VERSION_1];
pub(super) const VERSION_1: &[u8] = b"apilb-peers/1";
pub(super) const SIZE: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Message {
    /// The first message. `node` is random, by which a node knows its own messages.
    Hello {
        node: u32,
        ports: Ports,
    },
    /// Sent when nothing has happened for a while, and when the sender's condition changes.
    Keepalive(Condition),
    /// A connection is established. `active` if the sender has its frontend's address, and
    /// `second_hand` if it knows the connection only from a peer. `direct` if it has direct return
    /// from a backend on the sender's host.
    Open {
        tuples: [Tuple; 2],
        age: Duration,
        active: bool,
        second_hand: bool,
        direct: bool,
    },
    Ended {
        tuples: [Tuple; 2],
        direct: bool,
    },
    /// A full sync begins: all of the sender's connections follow.
    Begin,
    /// The sender has this frontend's address, so the full sync has all of its connections.
    Active(SocketAddr),
    /// This backend is on the sender's host, so the full sync has all of its direct connections.
    Local(SocketAddr),
    End,
    Direct(Part),
}

/// How a node is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Condition {
    /// Whether its clients get through to no backend of some service.
    pub blocked: bool,
    /// Whether it has its config's `vip`. `None` if the config has none, as with the first release.
    pub holds_vip: Option<bool>,
}

/// A part of an [`Announcement`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    Begin,
    EntryNode(IpAddr, EntryNode),
    Heard(IpAddr),
    Offer(Handover, Offer),
    End,
}

impl Part {
    pub(super) fn all_of(
        Announcement { entry_nodes, heard, offers }: &Announcement,
    ) -> impl Iterator<Item = Self> {
        let entry_nodes = entry_nodes.iter().map(|(&address, &it)| Self::EntryNode(address, it));
        let heard = heard.iter().copied().map(Self::Heard);
        let offers = offers.iter().map(|(&handover, &offer)| Self::Offer(handover, offer));
        [Self::Begin].into_iter().chain(entry_nodes).chain(heard).chain(offers).chain([Self::End])
    }

    /// Adds the part to what has come before it. Returns the announcement once it is whole.
    pub(crate) fn add_to(self, so_far: &mut Announcement) -> Option<Announcement> {
        match self {
            Self::Begin => *so_far = Announcement::default(),
            Self::EntryNode(address, node) => drop(so_far.entry_nodes.insert(address, node)),
            Self::Heard(address) => drop(so_far.heard.insert(address)),
            Self::Offer(handover, offer) => drop(so_far.offers.insert(handover, offer)),
            Self::End => return Some(std::mem::take(so_far)),
        }
        None
    }
}

/// Whether a peer that speaks version 1 knows the kind of this message. It hangs up on any other.
pub(super) fn is_in_version_1(message: &[u8; SIZE]) -> bool {
    message[0] <= 7
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    kind: u8,
    active: u8,
    /// `second_hand`, `blocked` or `is_open`. The first release sends 0 and ignores it.
    flag: u8,
    reserved: u8,
    number: [u8; 4],
    tuples: [Tuple; 2],
}

impl Message {
    pub(crate) fn open(connection: &ConntrackEntry, now: Instant, active: bool) -> Self {
        let (age, second_hand) =
            (now.since(connection.opened).into(), connection.state.contains(StateFlags::REPLICA));
        let direct = connection.state.contains(StateFlags::DIRECT);
        Self::Open { tuples: connection.tuples, age, active, second_hand, direct }
    }

    pub(crate) fn encode(self) -> [u8; SIZE] {
        let of = |kind| Record { kind, ..Record::zeroed() };
        let first = |tuple| [tuple, Tuple::zeroed()];
        let to = |endpoint: SocketAddr| first(Tuple::new(&Zeroable::zeroed(), &endpoint.into()));
        let join = |from: SocketAddr, to: SocketAddr| Tuple::new(&from.into(), &to.into());
        bytemuck::must_cast(match self {
            Self::Hello { node, ports } => {
                let [source_port, destination_port] =
                    [ports.first, ports.count].map(lb_common::net::Port::new);
                Record {
                    number: node.to_be_bytes(),
                    tuples: first(Tuple { source_port, destination_port, ..Tuple::zeroed() }),
                    ..of(1)
                }
            }
            Self::Keepalive(Condition { blocked, holds_vip }) => {
                let active = holds_vip.map_or(0, |holds| 1 + u8::from(holds));
                Record { active, flag: blocked.into(), ..of(2) }
            }
            Self::Open { tuples, age, active, second_hand, direct } => {
                let milliseconds = u32::try_from(age.as_millis()).unwrap_or(u32::MAX);
                Record {
                    active: active.into(),
                    flag: second_hand.into(),
                    number: milliseconds.to_be_bytes(),
                    tuples,
                    ..of(if direct { 8 } else { 3 })
                }
            }
            Self::Ended { tuples, direct } => Record { tuples, ..of(if direct { 9 } else { 4 }) },
            Self::Begin => of(5),
            Self::Active(frontend) => Record { tuples: to(frontend), ..of(6) },
            Self::End => of(7),
            Self::Local(backend) => Record { tuples: to(backend), ..of(10) },
            Self::Direct(Part::Begin) => of(11),
            Self::Direct(Part::EntryNode(address, EntryNode { token: [high, low], mtu })) => {
                let [tuple, rest] = to(SocketAddr::new(address, mtu));
                Record {
                    tuples: [Tuple { source: Address([high, low, 0, 0]), ..tuple }, rest],
                    ..of(12)
                }
            }
            Self::Direct(Part::Offer(Handover { entry_node, frontend, backend }, offer)) => {
                let own = SocketAddr::new(entry_node, offer.port);
                Record {
                    flag: offer.is_open.into(),
                    tuples: [join(own, frontend), join(own, backend)],
                    ..of(13)
                }
            }
            Self::Direct(Part::End) => of(14),
            Self::Direct(Part::Heard(address)) => {
                Record { tuples: to((address, 0).into()), ..of(15) }
            }
        })
    }

    pub(crate) fn decode(bytes: &[u8; SIZE]) -> Result<Self> {
        let Record { kind, active, flag, number, tuples, .. } = bytemuck::pod_read_unaligned(bytes);
        let (number, [first, second]) = (u32::from_be_bytes(number), tuples);
        Ok(match kind {
            1 => Self::Hello {
                node: number,
                ports: Ports {
                    first: first.source_port.number(),
                    count: first.destination_port.number(),
                },
            },
            2 => Self::Keepalive(Condition {
                blocked: flag != 0,
                holds_vip: (active != 0).then_some(active == 2),
            }),
            3 | 8 => Self::Open {
                tuples,
                age: Duration::from_millis(number.into()),
                active: active != 0,
                second_hand: flag != 0,
                direct: kind == 8,
            },
            4 | 9 => Self::Ended { tuples, direct: kind == 9 },
            5 => Self::Begin,
            6 => Self::Active(first.receiver().into()),
            7 => Self::End,
            10 => Self::Local(first.receiver().into()),
            11 => Self::Direct(Part::Begin),
            12 => {
                let (Address([high, low, ..]), mtu) =
                    (first.source, first.destination_port.number());
                Self::Direct(Part::EntryNode(
                    first.destination.into(),
                    EntryNode { token: [high, low], mtu },
                ))
            }
            13 => {
                let [frontend, backend] = [first, second].map(|tuple| tuple.receiver().into());
                let offer = Offer { port: first.source_port.number(), is_open: flag != 0 };
                Self::Direct(Part::Offer(
                    Handover { entry_node: first.source.into(), frontend, backend },
                    offer,
                ))
            }
            14 => Self::Direct(Part::End),
            15 => Self::Direct(Part::Heard(first.destination.into())),
            _ => bail!("a message is of the unknown kind {kind}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_format_is_fixed() {
        let endpoint = |text: &str| text.parse::<SocketAddr>().unwrap().into();
        let tuple = Tuple::new(&endpoint("192.0.2.10:258"), &endpoint("192.0.2.100:6443"));
        let bytes = Message::Open {
            tuples: [tuple; 2],
            age: Duration::from_secs(1),
            active: true,
            second_hand: false,
            direct: false,
        }
        .encode();
        let mapped = |last| [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 192, 0, 2, last];
        let tuple = [&mapped(10)[..], &mapped(100), &[1, 2, 0x19, 0x2b]].concat();
        assert_eq!(bytes[..], [&[3, 1, 0, 0, 0, 0, 3, 232][..], &tuple, &tuple].concat());
    }

    #[test]
    fn an_announcement_arrives_whole_and_no_part_of_it_goes_to_version_1() {
        let [entry_node, frontend, backend]: [SocketAddr; 3] =
            ["[2001:db8::1]:0", "[2001:db8::100]:443", "[2001:db8::2]:6443"]
                .map(|text| text.parse().unwrap());
        let handover = Handover { entry_node: entry_node.ip(), frontend, backend };
        let sent = Announcement {
            entry_nodes: [(entry_node.ip(), EntryNode { token: [7, 9], mtu: 9000 })].into(),
            heard: [backend.ip()].into(),
            offers: [(handover, Offer { port: 61_002, is_open: true })].into(),
        };
        let mut so_far = Announcement::default();
        let received = Part::all_of(&sent).filter_map(|part| {
            let bytes = Message::Direct(part).encode();
            assert!(!is_in_version_1(&bytes));
            let Ok(Message::Direct(part)) = Message::decode(&bytes) else { panic!("{bytes:?}") };
            part.add_to(&mut so_far)
        });
        assert_eq!(received.collect::<Vec<_>>(), std::slice::from_ref(&sent));
    }

    proptest! {
        #[test]
        fn whatever_is_read_is_written_alike(kind in 0..17_u8, mut bytes in any::<[u8; SIZE]>()) {
            bytes[0] = kind;
            match Message::decode(&bytes) {
                Ok(message) => prop_assert_eq!(Message::decode(&message.encode()).unwrap(), message),
                Err(_) => prop_assert!(kind == 0 || kind == 16),
            }
        }
    }
}
