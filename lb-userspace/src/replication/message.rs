//! What one node tells another. Each message is 80 bytes in network order, so none needs a length.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Result, bail};
use bytemuck::{Pod, Zeroable};
use lb_common::{layout::ConntrackEntry, net::Tuple, ports::Ports, tcp::StateFlags, time::Instant};

/// The version, as TLS negotiates it.
pub(super) const PROTOCOL: &[u8] = b"apilb-peers/1";
pub(super) const SIZE: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Message {
    /// The first message. `node` is random, by which a node knows its own messages.
    Hello {
        node: u32,
        ports: Ports,
    },
    /// Sent when nothing has happened for a while, and when `blocked` changes. That says whether the
    /// sender's clients get through to no backend of some service.
    Keepalive {
        blocked: bool,
    },
    /// A connection is established. `active` if the sender has its frontend's address, and
    /// `second_hand` if it knows the connection only from a peer.
    Open {
        tuples: [Tuple; 2],
        age: Duration,
        active: bool,
        second_hand: bool,
    },
    Ended {
        tuples: [Tuple; 2],
    },
    /// A full sync begins: all of the sender's connections follow.
    Begin,
    /// The sender has this frontend's address, so the full sync has all of its connections.
    Active(SocketAddr),
    End,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    kind: u8,
    active: u8,
    /// `second_hand` or `blocked`. The first release sends 0 and ignores it.
    flag: u8,
    reserved: u8,
    number: [u8; 4],
    tuples: [Tuple; 2],
}

impl Message {
    pub(crate) fn open(connection: &ConntrackEntry, now: Instant, active: bool) -> Self {
        let (age, second_hand) =
            (now.since(connection.opened).into(), connection.state.contains(StateFlags::REPLICA));
        Self::Open { tuples: connection.tuples, age, active, second_hand }
    }

    pub(crate) fn encode(self) -> [u8; SIZE] {
        let of = |kind| Record { kind, ..Record::zeroed() };
        let first = |tuple| [tuple, Tuple::zeroed()];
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
            Self::Keepalive { blocked } => Record { flag: blocked.into(), ..of(2) },
            Self::Open { tuples, age, active, second_hand } => {
                let milliseconds = u32::try_from(age.as_millis()).unwrap_or(u32::MAX);
                Record {
                    active: active.into(),
                    flag: second_hand.into(),
                    number: milliseconds.to_be_bytes(),
                    tuples,
                    ..of(3)
                }
            }
            Self::Ended { tuples } => Record { tuples, ..of(4) },
            Self::Begin => of(5),
            Self::Active(frontend) => {
                Record { tuples: first(Tuple::new(&Zeroable::zeroed(), &frontend.into())), ..of(6) }
            }
            Self::End => of(7),
        })
    }

    pub(crate) fn decode(bytes: &[u8; SIZE]) -> Result<Self> {
        let Record { kind, active, flag, number, tuples, .. } = bytemuck::pod_read_unaligned(bytes);
        let (number, [first, _]) = (u32::from_be_bytes(number), tuples);
        Ok(match kind {
            1 => Self::Hello {
                node: number,
                ports: Ports {
                    first: first.source_port.number(),
                    count: first.destination_port.number(),
                },
            },
            2 => Self::Keepalive { blocked: flag != 0 },
            3 => Self::Open {
                tuples,
                age: Duration::from_millis(number.into()),
                active: active != 0,
                second_hand: flag != 0,
            },
            4 => Self::Ended { tuples },
            5 => Self::Begin,
            6 => Self::Active(first.receiver().into()),
            7 => Self::End,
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
        }
        .encode();
        let mapped = |last| [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 192, 0, 2, last];
        let tuple = [&mapped(10)[..], &mapped(100), &[1, 2, 0x19, 0x2b]].concat();
        assert_eq!(bytes[..], [&[3, 1, 0, 0, 0, 0, 3, 232][..], &tuple, &tuple].concat());
    }

    proptest! {
        #[test]
        fn whatever_is_read_is_written_alike(kind in 0..9_u8, mut bytes in any::<[u8; SIZE]>()) {
            bytes[0] = kind;
            match Message::decode(&bytes) {
                Ok(message) => prop_assert_eq!(Message::decode(&message.encode()).unwrap(), message),
                Err(_) => prop_assert!(kind == 0 || kind == 8),
            }
        }
    }
}
