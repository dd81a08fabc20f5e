//! An IP packet with no Ethernet header, as a tunnel's device has it.

use lb_common::{layout::InterfaceInfo, net::Mac};

use super::{Frame, Packet as _, Tc, Window, offsets::ethernet};
use crate::sys::{field, maps};

/// A bare packet, which reads as if it had the header.
pub(crate) struct Bare<'a>(pub &'a mut Tc);

impl Bare<'_> {
    /// Whether the packet is a bare one. Few Ethernet frames start like IP, so few cost a look-up.
    #[inline(always)]
    pub(crate) fn is(packet: &Tc) -> bool {
        let version = match packet.protocol() {
            ethernet::IPV4 => 4,
            ethernet::IPV6 => 6,
            _ => return false,
        };
        packet.window::<1>(0).is_some_and(|start| start.get::<u8>(0) >> 4 == version)
            && maps::interface(packet.interface())
                .is_some_and(|found| field!(found, InterfaceInfo.mac).get() == Mac::UNKNOWN)
    }

    /// Gives the packet an Ethernet header whose addresses are [`Mac::UNKNOWN`].
    ///
    /// The stack skips the header of a packet that arrives, and a redirect to a tunnel removes it.
    #[inline(always)]
    pub(crate) fn add_header(self) -> Option<()> {
        self.0.prepend_zeros(ethernet::LEN).ok()?;
        self.0.window::<{ ethernet::LEN }>(0)?.set(ethernet::TYPE, self.0.protocol());
        Some(())
    }
}

impl Frame for Bare<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.0.len() + ethernet::LEN
    }

    #[inline(always)]
    fn window<const N: usize>(&self, offset: usize) -> Option<Window<'_, N>> {
        // An offset within the missing header wraps, and so is out of reach.
        self.0.window(offset.wrapping_sub(ethernet::LEN))
    }

    #[inline(always)]
    fn pull(&mut self, end: usize) {
        self.0.pull(end - ethernet::LEN);
    }

    #[inline(always)]
    fn ether_type(&self) -> Option<u16> {
        Some(self.0.protocol())
    }
}
