//! What the kernel lists about qdiscs, tc filters and XDP. These calls block on the RTNL lock.

use anyhow::{Context as _, Result};
use aya_obj::generated::{
    IFLA_XDP_DRV_PROG_ID, IFLA_XDP_HW_PROG_ID, IFLA_XDP_SKB_PROG_ID, TCA_BPF_ID, TCA_BPF_NAME,
    TCA_CHAIN, ifinfomsg, tcmsg,
};
use rtnetlink::{
    packet_core::{
        NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
        NetlinkMessage, NlasIterator, parse_i32, parse_string, parse_u32,
    },
    packet_route::{
        RouteNetlinkMessage as Message,
        link::LinkMessage,
        tc::{TcHandle, TcHeader, TcMessage},
    },
    sys::{Socket, protocols::NETLINK_ROUTE},
};

use super::Point;

/// Where the attributes of a message begin.
const TC_HEADER: usize = size_of::<tcmsg>();
const LINK_HEADER: usize = size_of::<ifinfomsg>();

/// A tc filter.
pub(super) struct Filter {
    pub priority: u16,
    /// Zero in the entry that stands for the priority as a whole.
    pub handle: u32,
    /// Only chain 0 sees every packet.
    pub chain: u32,
    /// Such as `bpf` or `u32`.
    pub kind: String,
    /// An Ethernet type, or `ETH_P_ALL`.
    pub protocol: u16,
    pub name: Option<String>,
    pub program: Option<u32>,
}

/// The filters at a point of an interface, each chain's in the order in which they run.
pub(super) fn filters(interface: u32, point: Point) -> Result<Vec<Filter>> {
    let minor = if point == Point::Egress { TcHandle::MIN_EGRESS } else { TcHandle::MIN_INGRESS };
    let query = tc_message(interface, TcHandle { minor, ..TcHandle::CLSACT });
    let parse = |answer: &Vec<u8>| {
        let (header, attributes) = (TcHeader::parse(answer)?, &answer[TC_HEADER..]);
        let kind = kind(attributes);
        let options = attribute(attributes, libc::TCA_OPTIONS).filter(|_| kind == "bpf");
        let option = |number| attribute(options?, number);
        let [a, b, c, d] = header.info.to_be_bytes();
        Ok(Filter {
            priority: u16::from_be_bytes([a, b]),
            handle: header.handle.into(),
            chain: attribute(attributes, TCA_CHAIN).map_or(Ok(0), parse_u32)?,
            protocol: u16::from_be(u16::from_be_bytes([c, d])),
            name: option(TCA_BPF_NAME).map(parse_string).transpose()?,
            program: option(TCA_BPF_ID).map(parse_u32).transpose()?,
            kind,
        })
    };
    let answers = ask(Message::GetTrafficFilter(query), NLM_F_DUMP);
    answers.context("cannot list the tc filters")?.iter().map(parse).collect()
}

/// The kind of the qdisc that holds an interface's filters: `clsact` or `ingress`.
pub(super) fn qdisc(interface: u32) -> Result<Option<String>> {
    let answers = ask(Message::GetQueueDiscipline(TcMessage::default()), NLM_F_DUMP);
    let is_wanted = |header: TcHeader| {
        (header.index.cast_unsigned(), header.parent) == (interface, TcHandle::CLSACT)
    };
    let mut answers = answers.context("cannot list the qdiscs")?.into_iter();
    let found = answers.find(|answer| TcHeader::parse(answer).is_ok_and(is_wanted));
    Ok(found.map(|answer| kind(&answer[TC_HEADER..])))
}

/// Removes that qdisc, with any filters.
pub(super) fn remove_qdisc(interface: u32) -> Result<()> {
    let request = Message::DelQueueDiscipline(tc_message(interface, TcHandle::CLSACT));
    ask(request, NLM_F_ACK).map(drop).context("cannot remove the clsact qdisc")
}

/// The ids of an interface's XDP programs, in any mode.
pub(super) fn xdp_programs(interface: u32) -> Result<Vec<u32>> {
    let mut query = LinkMessage::default();
    query.header.index = interface;
    let answers = ask(Message::GetLink(query), NLM_F_ACK).context("cannot read the interface")?;
    let xdp = answers.first().and_then(|link| attribute(link.get(LINK_HEADER..)?, libc::IFLA_XDP));
    let modes = [IFLA_XDP_DRV_PROG_ID, IFLA_XDP_SKB_PROG_ID, IFLA_XDP_HW_PROG_ID];
    let ids = modes.into_iter().filter_map(|mode| attribute(xdp?, mode));
    Ok(ids.map(parse_u32).collect::<Result<_, _>>()?)
}

fn tc_message(interface: u32, parent: TcHandle) -> TcMessage {
    let mut message = TcMessage::with_index(interface.cast_signed());
    message.header.parent = parent;
    message
}

fn kind(attributes: &[u8]) -> String {
    let kind = attribute(attributes, libc::TCA_KIND);
    kind.and_then(|kind| parse_string(kind).ok()).unwrap_or_default()
}

/// Reads only what is asked for, so that a stranger's unusual option cannot make a listing fail.
fn attribute(attributes: &[u8], number: impl Into<u32>) -> Option<&[u8]> {
    let number = number.into();
    let found = NlasIterator::new(attributes)
        .map_while(Result::ok)
        .find(|it| u32::from(it.kind()) == number)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

/// Sends a request, and returns the payloads of the answers.
fn ask(request: Message, flags: u16) -> Result<Vec<Vec<u8>>> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.send(&bytes, 0)?;

    let mut answers = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let answer = NetlinkBuffer::new_checked(rest)?;
            if matches!(answer.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                return match parse_i32(answer.payload().get(..4).unwrap_or_default())? {
                    0.. => Ok(answers),
                    error => Err(std::io::Error::from_raw_os_error(-error).into()),
                };
            }
            answers.push(answer.payload().to_vec());
            rest = rest.get((answer.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
