//! A frame at a tc hook.

#![expect(unsafe_code, reason = "the context is a raw pointer, and helpers are unsafe")]

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_INGRESS, BPF_F_PSEUDO_HDR, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC,
    },
    helpers::{
        bpf_csum_update, bpf_l4_csum_replace, bpf_redirect, bpf_redirect_neigh,
        bpf_skb_change_tail, bpf_skb_pull_data,
    },
    programs::TcContext,
};
use lb_common::{
    checksum::Sum,
    counters::{DropReason, Path},
    net::{Hop, Mac, Tuple},
    tcp::State,
};

use super::{
    Packet, Window, parse::length, rewrite::address_frame, sockets, steps, window::context,
};
use crate::{kernel, retry::Rebuilt};

/// `skb->pkt_type` of a frame that is addressed to this host.
const PACKET_HOST: usize = 0;
/// The part of a VLAN tag that names the VLAN.
const VLAN_ID: usize = 0x0fff;

/// Added to the count of retries in `skb->tc_index`, which outlasts a redirect and steers nothing.
const RETRIED: usize = 0xa1b0;

/// The frame of a running tc program.
pub struct Tc {
    pub(super) context: *mut __sk_buff,
    action: i32,
}

impl Tc {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        // Unlike `TC_ACT_OK`, this action lets the programs after ours run.
        Self { context: context.skb.skb, action: TC_ACT_UNSPEC }
    }

    /// Whether one of the host's own sockets sent the frame, rather than a redirect or a router.
    #[inline(always)]
    pub fn is_from_host(&self) -> bool {
        context!(self.context, __sk_buff.ingress_ifindex) == 0
    }

    /// Has the frame come in from `hop`, as a SYN that was turned away so many times.
    #[inline(always)]
    pub fn receive_again(&mut self, hop: &Hop, retries: u16) -> Result<(), DropReason> {
        address_frame(self, hop)?;
        context!(self.context, __sk_buff.tc_index = RETRIED + usize::from(retries));
        // SAFETY: the helper takes only numbers. With this flag it cannot fail.
        unsafe { bpf_redirect(hop.interface, BPF_F_INGRESS.into()) };
        Ok(())
    }
}

impl Packet for Tc {
    type Action = i32;
    const DROP: i32 = TC_ACT_SHOT;
    const PATH: Path = Path::Tc;
    const CAN_DEFER: bool = false;

    #[inline(always)]
    fn len(&self) -> usize {
        context!(self.context, __sk_buff.len)
    }

    #[inline(always)]
    fn window<const N: usize>(&self, offset: usize) -> Option<Window<'_, N>> {
        let (start, end) =
            (context!(self.context, __sk_buff.data), context!(self.context, __sk_buff.data_end));
        // SAFETY: both were just read from the context.
        unsafe { Window::new(start, end, offset) }
    }

    #[inline(always)]
    fn expose(&mut self, end: usize) {
        let exposed =
            context!(self.context, __sk_buff.data_end) - context!(self.context, __sk_buff.data);
        if exposed < end {
            // SAFETY: the context is the running program's, and `&mut self` ends every window.
            unsafe { bpf_skb_pull_data(self.context, length(end.min(self.len()))) };
        }
    }

    #[inline(always)]
    fn interface(&self) -> u32 {
        length(context!(self.context, __sk_buff.ifindex))
    }

    #[inline(always)]
    fn is_for_host(&self) -> bool {
        // A tagged frame belongs to the VLAN's own device, where we see it again if attached.
        let tagged = context!(self.context, __sk_buff.vlan_present) != 0
            && context!(self.context, __sk_buff.vlan_tci) & VLAN_ID != 0;
        context!(self.context, __sk_buff.pkt_type) == PACKET_HOST && !tagged
    }

    #[inline(always)]
    fn reaches(&self, _: &Hop) -> bool {
        true
    }

    #[inline(always)]
    fn host_receives(&self, tuple: &Tuple) -> bool {
        // SAFETY: the context is the running program's.
        unsafe { sockets::receives(self.context.cast(), tuple) }
    }

    /// Only the kernel knows whether the field is a finished checksum, or the pseudo-header's sum
    /// for an offload to finish. The helper does the right thing if told which change is which.
    #[inline(always)]
    fn update_checksum(
        &mut self,
        offset: usize,
        pseudo_header: Sum,
        header: Sum,
    ) -> Result<(), DropReason> {
        // SAFETY: the context is the running program's, and `&mut self` ends every window.
        let status = unsafe {
            bpf_l4_csum_replace(
                self.context,
                length(offset),
                0,
                pseudo_header.fold().into(),
                BPF_F_PSEUDO_HDR.into(),
            ) | bpf_l4_csum_replace(self.context, length(offset), 0, header.fold().into(), 0)
        };
        if status == 0 { Ok(()) } else { Err(DropReason::Internal) }
    }

    /// Some NICs hand over the sum of the whole frame, which the stack later relies on.
    #[inline(always)]
    fn update_frame_sum(&mut self, change: Sum) {
        // SAFETY: the context is the running program's. The helper fails if there is no such sum.
        unsafe { bpf_csum_update(self.context, change.fold().into()) };
    }

    #[inline(always)]
    fn retries(&self) -> u16 {
        let count = context!(self.context, __sk_buff.tc_index) ^ RETRIED;
        if count < 16 { kernel::low_half(length(count)) } else { 0 }
    }

    #[inline(always)]
    fn retry(&mut self, slot: u32, state: State, refused: bool) -> Rebuilt {
        let rebuilt = steps::tc_retry(self.context, slot, state.0, refused);
        if rebuilt == Rebuilt::Sent {
            self.action = TC_ACT_REDIRECT;
        }
        rebuilt
    }

    #[inline(always)]
    fn resize(&mut self, new_length: usize) -> Result<(), DropReason> {
        // SAFETY: the context is the running program's, and `&mut self` ends every window.
        let resize = |to: usize| unsafe { bpf_skb_change_tail(self.context, length(to), 0) };
        // Only a real change of length makes the kernel forget the NIC's sum of the old frame.
        if self.len() == new_length {
            resize(new_length + 1);
        }
        let status = resize(new_length);
        self.expose(new_length);
        if status == 0 { Ok(()) } else { Err(DropReason::Internal) }
    }

    #[inline(always)]
    fn send(&mut self, hop: &Hop) -> Result<(), DropReason> {
        if hop.neighbour == Mac::UNKNOWN {
            // The kernel routes the packet and holds it during ARP, even with forwarding off.
            // SAFETY: the null pointer means "no next hop given". Without flags it cannot fail.
            unsafe { bpf_redirect_neigh(hop.interface, core::ptr::null_mut(), 0, 0) };
        } else {
            address_frame(self, hop)?;
            // SAFETY: the helper takes only numbers. Without flags it cannot fail.
            unsafe { bpf_redirect(hop.interface, 0) };
        }
        self.action = TC_ACT_REDIRECT;
        Ok(())
    }

    #[inline(always)]
    fn action(&self) -> i32 {
        self.action
    }
}
