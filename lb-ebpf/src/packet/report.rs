//! A [`Report`] in a frame.

use lb_common::{
    counters::DropReason,
    layout::Report,
    net::Tuple,
    tcp::{TcpFields, TcpFlags},
};

use super::{Packet, Segment, compose, offsets::tcp};
use crate::sys::{self, narrow};

const LEN: usize = size_of::<Report>();

/// A report to fill.
#[inline(always)]
pub(crate) fn blank_report() -> Report {
    bytemuck::cast(sys::zeros::<{ Report::WORDS }>())
}

/// Reads the payload of a RST into `report`. `None` unless it has the length of one.
#[inline(always)]
pub(crate) fn read_report(
    packet: &mut impl Packet,
    segment: &Segment,
    report: &mut Report,
) -> Option<()> {
    if segment.fields.payload_len != narrow(LEN) || segment.header_length() != tcp::LEN {
        return None;
    }
    packet.pull(segment.end as usize);
    let payload = packet.window::<LEN>(segment.tcp as usize + tcp::LEN)?;
    let words: &mut [u32; Report::WORDS] = bytemuck::must_cast_mut(report);
    for (index, word) in words.iter_mut().enumerate() {
        *word = payload.get(4 * index);
    }
    Some(())
}

/// Gives `segment`, which carries `report`, the fields of the backend's segment. The frame stays as
/// it is, and must be dropped or replaced.
#[inline(always)]
pub(crate) fn stand_for_reported(segment: &mut Segment, report: &Report) {
    (segment.fields, segment.is_report) = (report.fields(), true);
}

/// Replaces the packet with one that has `tuple`, and carries `report`.
#[inline(always)]
pub(crate) fn replace_with_report(
    packet: &mut impl Packet,
    tuple: &Tuple,
    report: &Report,
) -> Result<(), DropReason> {
    let payload: &[u32; Report::WORDS] = bytemuck::must_cast_ref(report);
    compose::replace_with_segment(packet, tuple, &TcpFields::new(0, 0, 0, TcpFlags::RST), payload)
}
