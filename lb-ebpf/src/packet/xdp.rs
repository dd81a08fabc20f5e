//! A frame at the XDP hook.

#![expect(unsafe_code, reason = "the context is a raw pointer, and helpers are unsafe")]

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS, XDP_REDIRECT, XDP_TX},
        xdp_md,
    },
    helpers::{bpf_redirect, bpf_xdp_adjust_tail},
    programs::XdpContext,
};
use lb_common::{
    checksum::Sum,
    counters::{DropReason, Path},
    layout::Interface,
    net::{Hop, Mac, Tuple},
};

use super::{
    Packet, Window, offsets::ethernet, parse::length, rewrite::address_frame, sockets,
    window::context,
};
use crate::{maps, shared::field};

/// The frame of a running XDP program.
pub struct Xdp {
    pub(super) context: *mut xdp_md,
    action: u32,
}

impl Xdp {
    #[inline(always)]
    pub fn new(context: &XdpContext) -> Self {
        Self { context: context.ctx, action: XDP_PASS }
    }
}

impl Packet for Xdp {
    type Action = u32;
    const DROP: u32 = XDP_DROP;
    const PATH: Path = Path::Xdp;
    const CAN_DEFER: bool = true;

    #[inline(always)]
    fn len(&self) -> usize {
        context!(self.context, xdp_md.data_end) - context!(self.context, xdp_md.data)
    }

    #[inline(always)]
    fn window<const N: usize>(&self, offset: usize) -> Option<Window<'_, N>> {
        let (start, end) =
            (context!(self.context, xdp_md.data), context!(self.context, xdp_md.data_end));
        // SAFETY: both were just read from the context.
        unsafe { Window::new(start, end, offset) }
    }

    #[inline(always)]
    fn interface(&self) -> u32 {
        length(context!(self.context, xdp_md.ingress_ifindex))
    }

    #[inline(always)]
    fn is_for_host(&self) -> bool {
        let Some(interface) = maps::interface(self.interface()) else { return false };
        let frame = self.window::<{ ethernet::LEN }>(0);
        frame.is_some_and(|frame| {
            frame.mac(ethernet::DESTINATION) == field!(interface, Interface.mac).get()
        })
    }

    #[inline(always)]
    fn reaches(&self, hop: &Hop) -> bool {
        // A driver sends redirected frames only while it runs XDP itself, and loses them silently.
        hop.neighbour != Mac::UNKNOWN
            && (hop.interface == self.interface()
                || maps::interface(hop.interface)
                    .is_some_and(|other| field!(other, Interface.xdp).get() != 0))
    }

    #[inline(always)]
    fn host_receives(&self, tuple: &Tuple) -> bool {
        // SAFETY: the context is the running program's.
        unsafe { sockets::receives(self.context.cast(), tuple) }
    }

    #[inline(always)]
    fn update_checksum(
        &mut self,
        offset: usize,
        pseudo_header: Sum,
        header: Sum,
    ) -> Result<(), DropReason> {
        let field = self.window::<2>(offset).ok_or(DropReason::Internal)?;
        field.set(0, pseudo_header.plus(header).update(field.get(0)));
        Ok(())
    }

    #[inline(always)]
    fn resize(&mut self, new_length: usize) -> Result<(), DropReason> {
        let change = length(new_length).wrapping_sub(length(self.len())).cast_signed();
        // SAFETY: the context is the running program's, and `&mut self` ends every window.
        let status = unsafe { bpf_xdp_adjust_tail(self.context, change) };
        if status == 0 { Ok(()) } else { Err(DropReason::Internal) }
    }

    #[inline(always)]
    fn send(&mut self, hop: &Hop) -> Result<(), DropReason> {
        address_frame(self, hop)?;
        self.action = if hop.interface == self.interface() {
            XDP_TX
        } else {
            // SAFETY: the helper takes only numbers. Without flags it cannot fail.
            unsafe { bpf_redirect(hop.interface, 0) };
            XDP_REDIRECT
        };
        Ok(())
    }

    #[inline(always)]
    fn action(&self) -> u32 {
        self.action
    }
}
