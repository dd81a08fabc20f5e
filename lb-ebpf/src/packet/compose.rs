//! Replaces the packet in a frame with a new one.
//!
//! The old packet must have no [IP options](Segment::has_ip_options): the TCP header has to stay where
//! it is, since the kernel may have noted the place of its checksum.

use lb_common::{
    checksum::Sum, counters::DropReason, layout::SavedSyn, net::Tuple, tcp::TcpFields,
};

use super::{
    Packet, Segment, Window,
    offsets::{ethernet, ipv4, ipv6, tcp},
    rewrite::header,
};
use crate::sys::{self, MapPtr, field, narrow};

/// The TTL of the packets that we make, as in Linux.
pub(super) const DEFAULT_TTL: u8 = 64;

/// Replaces the segment with the RST that a closed port would send, or a SYN with a challenge.
#[inline(always)]
pub(crate) fn replace_with_reply(
    packet: &mut impl Packet,
    segment: &Segment,
    is_challenge: bool,
) -> Result<(), DropReason> {
    let reply = if is_challenge { segment.fields.challenge() } else { segment.fields.rst_reply() };
    replace_with_segment(packet, &segment.tuple.reversed(), &reply, &[])
}

/// Replaces the packet with a segment that has no options, a closed window, and `payload`.
#[inline(always)]
pub(crate) fn replace_with_segment<const WORDS: usize>(
    packet: &mut impl Packet,
    tuple: &Tuple,
    fields: &TcpFields,
    payload: &[u32; WORDS],
) -> Result<(), DropReason> {
    let length = tcp::LEN + size_of_val(payload);
    let offset = start_packet(packet, tuple, tcp::PROTOCOL, length, DEFAULT_TTL)?;
    let words = [
        tuple.ports(),
        fields.seq.to_be(),
        fields.ack.to_be(),
        u32::from_ne_bytes([0x50, fields.flags.bits(), 0, 0]),
        0,
    ];
    let mut sum = fill(header::<{ tcp::LEN }>(packet, offset)?, words);
    for (index, &word) in payload.iter().enumerate() {
        header::<4>(packet, offset + tcp::LEN + 4 * index)?.set(0, word);
        sum = sum.word(word);
    }
    // Built as an update of the empty checksum, which tc does right with and without offload.
    let pseudo_header = Sum::pseudo_header(tuple, narrow(length));
    packet.update_checksum(offset + tcp::CHECKSUM, pseudo_header, sum)
}

/// Saves what [`replace_with_syn`] needs of a SYN. Its data is left for the client to send again.
#[inline(always)]
pub(crate) fn save_syn(
    packet: &mut impl Packet,
    segment: &Segment,
    syn: MapPtr<SavedSyn>,
) -> Option<()> {
    let (offset, header_length) = (segment.tcp as usize, segment.header_length());
    packet.pull(offset + header_length);
    let ttl_at = if segment.tuple.source.is_ipv4() { ipv4::TTL } else { ipv6::HOP_LIMIT };
    field!(syn, SavedSyn.ttl).set(packet.window::<1>(ethernet::LEN + ttl_at)?.get::<u8>(0).into());
    field!(syn, SavedSyn.retries).set(packet.retries());
    field!(syn, SavedSyn.offset_flags_window)
        .set(packet.window::<{ tcp::LEN }>(offset)?.get(tcp::DATA_OFFSET));
    for index in 0..tcp::MAX_OPTION_WORDS {
        let at = tcp::LEN + 4 * index;
        if at >= header_length {
            break;
        }
        field!(syn, SavedSyn.options).at(index).set(packet.window::<4>(offset + at)?.get(0));
    }
    Some(())
}

/// Replaces the packet with the client's saved SYN.
#[inline(always)]
pub(crate) fn replace_with_syn(
    packet: &mut impl Packet,
    tuple: MapPtr<Tuple>,
    isn: u32,
    syn: MapPtr<SavedSyn>,
) -> Result<(), DropReason> {
    let (tuple, word) = (tuple.as_ref(), field!(syn, SavedSyn.offset_flags_window).get());
    let header_length = usize::from(word.to_ne_bytes()[0] >> 4) * 4;
    let [_, ttl] = field!(syn, SavedSyn.ttl).get().to_be_bytes();
    let offset = start_packet(packet, tuple, tcp::PROTOCOL, header_length, ttl)?;
    let [ack, checksum_and_urgent] = sys::zeros();
    let words = [tuple.ports(), isn.to_be(), ack, word, checksum_and_urgent];
    let mut sum = fill(header::<{ tcp::LEN }>(packet, offset)?, words);
    for index in 0..tcp::MAX_OPTION_WORDS {
        let at = tcp::LEN + 4 * index;
        if at >= header_length {
            break;
        }
        let option = field!(syn, SavedSyn.options).at(index).get();
        header::<4>(packet, offset + at)?.set(0, option);
        sum = sum.word(option);
    }
    let pseudo_header = Sum::pseudo_header(tuple, narrow(header_length));
    packet.update_checksum(offset + tcp::CHECKSUM, pseudo_header, sum)
}

/// Sizes the frame for `payload` bytes, writes their IP header, and returns where they start.
#[inline(always)]
fn start_packet(
    packet: &mut impl Packet,
    tuple: &Tuple,
    protocol: u8,
    payload: usize,
    ttl: u8,
) -> Result<usize, DropReason> {
    let offset = ethernet::LEN + if tuple.source.is_ipv4() { ipv4::LEN } else { ipv6::LEN };
    packet.resize(offset + payload)?;
    write_ip_header(packet, tuple, protocol, payload, ttl).map(|()| offset)
}

#[inline(always)]
pub(super) fn write_ip_header(
    packet: &impl Packet,
    tuple: &Tuple,
    protocol: u8,
    payload: usize,
    ttl: u8,
) -> Result<(), DropReason> {
    if tuple.source.is_ipv4() {
        let [_, _, high, low] = narrow(ipv4::LEN + payload).to_be_bytes();
        let fragment = ipv4::DONT_FRAGMENT.to_ne_bytes();
        let words = [
            u32::from_ne_bytes([ipv4::NO_OPTIONS, 0, high, low]),
            u32::from_ne_bytes([0, 0, fragment[0], fragment[1]]),
            u32::from_ne_bytes([ttl, protocol, 0, 0]),
            tuple.source.0[3],
            tuple.destination.0[3],
        ];
        let ip = header::<{ ipv4::LEN }>(packet, ethernet::LEN)?;
        ip.set(ipv4::CHECKSUM, fill(ip, words).checksum());
    } else {
        let [_, _, high, low] = narrow(payload).to_be_bytes();
        let ip = header::<{ ipv6::LEN }>(packet, ethernet::LEN)?;
        ip.set(ipv6::VERSION, u32::from_ne_bytes([0x60, 0, 0, 0]));
        ip.set(ipv6::PAYLOAD_LENGTH, u32::from_ne_bytes([high, low, protocol, ttl]));
        ip.set_ipv6(ipv6::SOURCE, &tuple.source);
        ip.set_ipv6(ipv6::DESTINATION, &tuple.destination);
    }
    Ok(())
}

/// Writes a header of five words and returns its sum.
#[inline(always)]
fn fill(header: Window<'_, 20>, words: [u32; 5]) -> Sum {
    words.into_iter().enumerate().fold(Sum::ZERO, |sum, (index, word)| {
        header.set(4 * index, word);
        sum.word(word)
    })
}
