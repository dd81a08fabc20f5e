//! A frame at a tc hook.

#![expect(unsafe_code, reason = "the context is a raw pointer, and helpers are unsafe")]

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_INGRESS, BPF_F_PSEUDO_HDR, TC_ACT_OK, TC_ACT_REDIRECT, TC_ACT_SHOT,
        TC_ACT_UNSPEC, bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
    },
    helpers::{
        bpf_clone_redirect, bpf_csum_update, bpf_l4_csum_replace, bpf_redirect, bpf_redirect_neigh,
        bpf_skb_adjust_room, bpf_skb_ancestor_cgroup_id, bpf_skb_change_head, bpf_skb_change_tail,
        bpf_skb_pull_data,
    },
    programs::TcContext,
};
use lb_common::{
    checksum::Sum,
    counters::{DropReason, Path},
    layout::{AGENT_PRIORITY, INBOUND_PRIORITY, PROBE_PRIORITY},
    net::{Hop, Mac, Tuple},
};

use super::{Frame, Packet, Window, parse::has_our_mac, rewrite::address_frame};
use crate::sys::{
    self, context, narrow, setting,
    sockets::{self, Socket},
};

/// `skb->pkt_type` of a frame that is addressed to this host. aya's bindings lack it.
const PACKET_HOST: usize = 0;
/// The part of a VLAN tag that names the VLAN.
const VLAN_ID: usize = 0x0fff;

/// What is added to the datapath's mark on a frame that it sends. A recirculated frame has its count
/// of retries added instead. The mark is in `skb->tc_index`, which outlasts a redirect.
/// Cilium keeps flags there, so the next hook, where we run first, clears it.
const SENT: usize = 15;
/// What is added to the mark on a copy that egress is to rebuild. It is above any count of retries.
const COPY: usize = 14;
/// Upper bound on the depth of the cgroup tree.
const CGROUP_LEVELS: i32 = 32;

/// The frame of a running tc program.
pub(crate) struct Tc {
    context: *mut __sk_buff,
    action: i32,
    traced: bool,
}

impl Tc {
    #[inline(always)]
    pub(crate) fn new(context: &TcContext) -> Self {
        // Unlike `TC_ACT_OK`, this action lets the programs after ours run.
        Self { context: context.skb.skb, action: TC_ACT_UNSPEC, traced: false }
    }

    /// The program's context, for a call of a global function.
    #[inline(always)]
    pub(crate) fn context(&self) -> *mut __sk_buff {
        self.context
    }

    /// Whether one of the host's own sockets sent the frame, rather than a redirect or a router.
    #[inline(always)]
    pub(crate) fn is_from_host(&self) -> bool {
        self.way_in() == 0
    }

    /// The interface by which a frame that leaves has come in, or 0.
    #[inline(always)]
    pub(crate) fn way_in(&self) -> u32 {
        narrow(context!(self.context, __sk_buff.ingress_ifindex))
    }

    /// Whether the frame is one of the agent's own segments.
    #[inline(always)]
    pub(crate) fn is_from_agent(&self) -> bool {
        self.is_from_socket_with(AGENT_PRIORITY)
    }

    /// Whether it is one that the agent wants to arrive on this interface.
    #[inline(always)]
    pub(crate) fn is_to_turn_round(&self) -> bool {
        self.is_from_socket_with(INBOUND_PRIORITY)
    }

    /// Whether the frame is of a probe's connection.
    #[inline(always)]
    pub(crate) fn is_from_probe(&self) -> bool {
        self.is_from_socket_with(PROBE_PRIORITY)
    }

    #[inline(always)]
    fn is_from_socket_with(&self, priority: u32) -> bool {
        context!(self.context, __sk_buff.priority) == priority as usize && self.is_from_host()
    }

    /// Has a frame that leaves arrive on the same interface, as it is.
    #[inline(always)]
    pub(crate) fn turn_round(&mut self) {
        // SAFETY: the helper takes only numbers. With this flag it cannot fail.
        unsafe { bpf_redirect(self.interface(), BPF_F_INGRESS.into()) };
        self.action = TC_ACT_REDIRECT;
    }

    /// The kernel's word on the frame's Ethernet type, in network byte order.
    #[inline(always)]
    pub(super) fn protocol(&self) -> u16 {
        sys::low_half(narrow(context!(self.context, __sk_buff.protocol)))
    }

    /// Has the frame go on past the programs that run after ours, unless it is sent or dropped later.
    #[inline(always)]
    pub(crate) fn end_chain(&mut self) {
        self.action = TC_ACT_OK;
    }

    /// Whether the frame's socket is in the cgroup with this id, or below. Every socket is in 0.
    #[inline(always)]
    pub(crate) fn is_from_cgroup(&self, id: u64) -> bool {
        // SAFETY: the context is the running program's.
        let is_at = |level| unsafe { bpf_skb_ancestor_cgroup_id(self.context, level) } == id;
        id == 0 || (0..CGROUP_LEVELS).any(is_at)
    }

    /// What was added to the datapath's mark, or more than [`SENT`] if the frame does not have it.
    #[inline(always)]
    fn mark(&self) -> usize {
        match context!(self.context, __sk_buff.tc_index) {
            0 => usize::MAX,
            index => index ^ setting!(mark) as usize,
        }
    }

    #[inline(always)]
    fn set_mark(&mut self, added: usize) {
        context!(self.context, __sk_buff.tc_index = setting!(mark) as usize + added);
    }

    /// Whether this datapath sent the frame. If so, clears the mark.
    #[inline(always)]
    pub(crate) fn take_sent_mark(&mut self) -> bool {
        let is_ours = self.mark() == SENT;
        if is_ours {
            context!(self.context, __sk_buff.tc_index = 0);
        }
        is_ours
    }

    /// Hands a copy of the frame to egress on `interface`, where [`take_copy`](Self::take_copy)
    /// returns `note`. It has left when this returns.
    #[inline(always)]
    pub(crate) fn send_copy(&mut self, interface: u32, note: u32) -> Option<()> {
        let index = context!(self.context, __sk_buff.tc_index);
        context!(self.context, __sk_buff.cb[0] = note as usize);
        self.set_mark(COPY);
        // SAFETY: the context is the running program's, and `&mut self` ends every window.
        let status = unsafe { bpf_clone_redirect(self.context, interface, 0) };
        context!(self.context, __sk_buff.tc_index = index);
        (status == 0).then_some(())
    }

    /// Whether the frame is a copy from [`send_copy`](Self::send_copy).
    #[inline(always)]
    pub(crate) fn is_copy(&self) -> bool {
        self.mark() == COPY
    }

    /// Clears the mark of such a copy, and returns its note.
    #[inline(always)]
    pub(crate) fn take_copy(&mut self) -> u32 {
        context!(self.context, __sk_buff.tc_index = 0);
        narrow(context!(self.context, __sk_buff.cb[0]))
    }

    /// Clears the mark of a frame that was recirculated, and that is handed on.
    #[inline(always)]
    pub(crate) fn clear_mark(&mut self) {
        if self.mark() < SENT {
            context!(self.context, __sk_buff.tc_index = 0);
        }
    }

    /// Puts a link-layer header of so many zeros in front of the packet.
    #[inline(always)]
    pub(super) fn prepend_zeros(&mut self, bytes: usize) -> Result<(), DropReason> {
        // SAFETY: the context is the running program's, and `&mut self` ends every window.
        let status = unsafe { bpf_skb_change_head(self.context, narrow(bytes), 0) };
        if status == 0 { Ok(()) } else { Err(DropReason::Internal) }
    }

    /// Makes room for `bytes` bytes between the Ethernet header and the IP header.
    #[inline(always)]
    pub(super) fn insert_before_ip(&mut self, bytes: usize) -> Result<(), DropReason> {
        // SAFETY: the context is the running program's, and `&mut self` ends every window.
        let status = unsafe {
            bpf_skb_adjust_room(self.context, narrow(bytes).cast_signed(), BPF_ADJ_ROOM_MAC, 0)
        };
        if status == 0 { Ok(()) } else { Err(DropReason::Internal) }
    }

    /// Redirects the frame to ingress on `hop`'s interface, noting how often its SYN was rejected.
    #[inline(always)]
    pub(crate) fn recirculate(&mut self, hop: &Hop, retries: u16) -> Result<(), DropReason> {
        address_frame(self, hop)?;
        self.set_mark(retries.into());
        // SAFETY: the helper takes only numbers. With this flag it cannot fail.
        unsafe { bpf_redirect(hop.interface, BPF_F_INGRESS.into()) };
        self.action = TC_ACT_REDIRECT;
        Ok(())
    }
}

impl Frame for Tc {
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
    fn pull(&mut self, end: usize) {
        let linear =
            context!(self.context, __sk_buff.data_end) - context!(self.context, __sk_buff.data);
        if linear < end {
            // SAFETY: the context is the running program's, and `&mut self` ends every window.
            unsafe { bpf_skb_pull_data(self.context, narrow(end.min(self.len()))) };
        }
    }
}

impl Packet for Tc {
    type Action = i32;
    const DROP: i32 = TC_ACT_SHOT;
    const PATH: Path = Path::Tc;
    const CAN_DEFER: bool = false;

    /// GRO may have merged segments, or GSO may be about to split one.
    #[inline(always)]
    fn split_off(&self, payload_len: u32) -> u32 {
        let piece = narrow(context!(self.context, __sk_buff.gso_size));
        if piece == 0 { 0 } else { payload_len.saturating_sub(piece) }
    }

    #[inline(always)]
    fn interface(&self) -> u32 {
        narrow(context!(self.context, __sk_buff.ifindex))
    }

    #[inline(always)]
    fn is_on_loopback(&self) -> bool {
        self.interface() == Hop::LOOPBACK.interface
    }

    #[inline(always)]
    fn is_recirculated(&self) -> bool {
        self.mark() < SENT
    }

    #[inline(always)]
    fn has_vlan_tag(&self) -> bool {
        context!(self.context, __sk_buff.vlan_present) != 0
            && context!(self.context, __sk_buff.vlan_tci) & VLAN_ID != 0
    }

    /// On a bridge's port, the kernel has not yet seen that a frame is for the bridge.
    #[inline(always)]
    fn is_for_host(&self) -> bool {
        !self.has_vlan_tag()
            && (context!(self.context, __sk_buff.pkt_type) == PACKET_HOST || has_our_mac(self))
    }

    #[inline(always)]
    fn can_send_to(&self, _: &Hop) -> bool {
        true
    }

    #[inline(always)]
    fn find_socket(&self, tuple: &Tuple) -> Socket {
        // SAFETY: the context is the running program's.
        unsafe { sockets::find(self.context.cast(), tuple) }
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
                narrow(offset),
                0,
                pseudo_header.fold().into(),
                BPF_F_PSEUDO_HDR.into(),
            ) | bpf_l4_csum_replace(self.context, narrow(offset), 0, header.fold().into(), 0)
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
        let count = self.mark();
        if count < SENT { sys::low_half(narrow(count)) } else { 0 }
    }

    #[inline(always)]
    fn traced(&mut self) -> &mut bool {
        &mut self.traced
    }

    #[inline(always)]
    fn resize(&mut self, new_length: usize) -> Result<(), DropReason> {
        // SAFETY: the context is the running program's, and `&mut self` ends every window.
        let resize = |to: usize| unsafe { bpf_skb_change_tail(self.context, narrow(to), 0) };
        // Only a real change of length makes the kernel forget the NIC's sum of the old frame.
        if self.len() == new_length {
            resize(new_length + 1);
        }
        let status = resize(new_length);
        self.pull(new_length);
        if status == 0 { Ok(()) } else { Err(DropReason::Internal) }
    }

    #[inline(always)]
    fn send(&mut self, hop: &Hop) -> Result<(), DropReason> {
        self.set_mark(SENT);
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
    fn set_sent(&mut self, _: bool) {
        self.action = TC_ACT_REDIRECT;
    }

    #[inline(always)]
    fn is_sent(&self) -> bool {
        self.action == TC_ACT_REDIRECT
    }

    #[inline(always)]
    fn action(&self) -> i32 {
        self.action
    }
}
