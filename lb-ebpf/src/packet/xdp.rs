//! A frame at the XDP hook.

#![expect(unsafe_code, reason = "the context is a raw pointer, and helpers are unsafe")]

use aya_ebpf::{
    Global,
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS, XDP_REDIRECT, XDP_TX},
        xdp_md,
    },
    helpers::{bpf_redirect, bpf_xdp_adjust_tail, bpf_xdp_get_buff_len},
    programs::XdpContext,
};
use lb_common::{
    checksum::Sum,
    counters::{DropReason, Path},
    layout::InterfaceInfo,
    net::{Hop, Mac, Tuple},
};

use super::{Frame, Packet, Window, offsets::ethernet, parse::has_our_mac, rewrite::address_frame};
use crate::sys::{
    context, maps, narrow,
    sockets::{self, Socket},
};

/// 1 where a frame can span several buffers. With 0, the verifier skips the helper that is missing there.
#[unsafe(no_mangle)]
static MULTI_BUFFER: Global<u8> = Global::new(0);

/// The frame of a running XDP program.
pub(crate) struct Xdp {
    context: *mut xdp_md,
    action: u32,
    traced: bool,
}

impl Xdp {
    #[inline(always)]
    pub(crate) fn new(context: &XdpContext) -> Self {
        Self { context: context.ctx, action: XDP_PASS, traced: false }
    }

    /// The program's context, for a call of a global function.
    #[inline(always)]
    pub(crate) fn context(&self) -> *mut xdp_md {
        self.context
    }

    /// The length of the frame's first buffer.
    #[inline(always)]
    fn first_buffer(&self) -> usize {
        context!(self.context, xdp_md.data_end) - context!(self.context, xdp_md.data)
    }
}

impl Frame for Xdp {
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "BPF has 64 bits")]
    fn len(&self) -> usize {
        if MULTI_BUFFER.load() == 0 {
            return self.first_buffer();
        }
        // SAFETY: the context is the running program's.
        unsafe { bpf_xdp_get_buff_len(self.context) as usize }
    }

    #[inline(always)]
    fn is_at_least(&self, length: usize) -> bool {
        self.first_buffer() >= length || self.len() >= length
    }

    #[inline(always)]
    fn window<const N: usize>(&self, offset: usize) -> Option<Window<'_, N>> {
        let (start, end) =
            (context!(self.context, xdp_md.data), context!(self.context, xdp_md.data_end));
        // SAFETY: both were just read from the context.
        unsafe { Window::new(start, end, offset) }
    }
}

impl Packet for Xdp {
    type Action = u32;
    const DROP: u32 = XDP_DROP;
    const PATH: Path = Path::Xdp;
    const CAN_DEFER: bool = true;

    #[inline(always)]
    fn interface(&self) -> u32 {
        narrow(context!(self.context, xdp_md.ingress_ifindex))
    }

    #[inline(always)]
    fn is_for_host(&self) -> bool {
        has_our_mac(self)
    }

    #[inline(always)]
    fn can_send_to(&self, hop: &Hop) -> bool {
        let redirects = || {
            let (own, other) =
                (maps::interface(self.interface())?, maps::interface(hop.interface)?);
            self.can_redirect(own.as_ref(), other.as_ref(), narrow(self.len())).then_some(())
        };
        hop.neighbour != Mac::UNKNOWN
            && (hop.interface == self.interface() || redirects().is_some())
    }

    /// A driver sends redirected frames only while it runs XDP itself, and perhaps only those in one
    /// buffer. It loses the others silently.
    #[inline(always)]
    fn can_redirect(&self, own: &InterfaceInfo, other: &InterfaceInfo, end: u32) -> bool {
        let length = self.first_buffer();
        own.xdp != 0
            && other.xdp != 0
            && end as usize <= length
            && length <= ethernet::LEN + other.mtu as usize
    }

    #[inline(always)]
    fn find_socket(&self, tuple: &Tuple) -> Socket {
        // SAFETY: the context is the running program's.
        unsafe { sockets::find(self.context.cast(), tuple) }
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
    fn traced(&mut self) -> &mut bool {
        &mut self.traced
    }

    #[inline(always)]
    fn resize(&mut self, new_length: usize) -> Result<(), DropReason> {
        let change = narrow(new_length).wrapping_sub(narrow(self.len())).cast_signed();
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
    fn set_sent(&mut self, is_redirected: bool) {
        self.action = if is_redirected { XDP_REDIRECT } else { XDP_TX };
    }

    #[inline(always)]
    fn is_sent(&self) -> bool {
        self.action != XDP_PASS
    }

    #[inline(always)]
    fn is_redirected(&self) -> bool {
        self.action == XDP_REDIRECT
    }

    #[inline(always)]
    fn action(&self) -> u32 {
        self.action
    }
}
