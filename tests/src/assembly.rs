//! The testbed's own eBPF programs, which are too small to deserve a compiler.

use std::{
    net::Ipv4Addr,
    os::fd::{AsRawFd as _, BorrowedFd},
};

use aya_obj::generated::{
    BPF_ADD, BPF_ALU64, BPF_B, BPF_CALL, BPF_DW, BPF_EXIT, BPF_H, BPF_IMM, BPF_JEQ, BPF_JLE,
    BPF_JMP, BPF_JMP32, BPF_K, BPF_LD, BPF_LDX, BPF_MEM, BPF_MOV, BPF_PSEUDO_MAP_FD,
    BPF_PSEUDO_MAP_VALUE, BPF_ST, BPF_STX, BPF_W, BPF_X, BPF_XADD, bpf_func_id,
    bpf_prog_type::{BPF_PROG_TYPE_SCHED_CLS, BPF_PROG_TYPE_XDP},
};

use crate::kernel::{Program, TC_ACT_OK, TC_ACT_UNSPEC, XDP_DROP, XDP_PASS, XDP_TX};

pub(crate) const fn byte(value: u32) -> u8 {
    value.to_le_bytes()[0]
}

// Operations. Those that end in `_K` take the constant, and the others the source register.
pub(crate) const ADD_K: u8 = byte(BPF_ALU64 | BPF_ADD | BPF_K);
pub(crate) const ADD: u8 = byte(BPF_ALU64 | BPF_ADD | BPF_X);
pub(crate) const MOVE_K: u8 = byte(BPF_ALU64 | BPF_MOV | BPF_K);
pub(crate) const MOVE: u8 = byte(BPF_ALU64 | BPF_MOV | BPF_X);
pub(crate) const LOAD_WIDE_K: u8 = byte(BPF_LD | BPF_IMM | BPF_DW);
pub(crate) const LOAD_8: u8 = byte(BPF_LDX | BPF_MEM | BPF_B);
pub(crate) const LOAD_16: u8 = byte(BPF_LDX | BPF_MEM | BPF_H);
pub(crate) const LOAD_32: u8 = byte(BPF_LDX | BPF_MEM | BPF_W);
pub(crate) const LOAD_64: u8 = byte(BPF_LDX | BPF_MEM | BPF_DW);
pub(crate) const STORE_8_K: u8 = byte(BPF_ST | BPF_MEM | BPF_B);
const STORE_8: u8 = byte(BPF_STX | BPF_MEM | BPF_B);
pub(crate) const STORE_16: u8 = byte(BPF_STX | BPF_MEM | BPF_H);
pub(crate) const STORE_64: u8 = byte(BPF_STX | BPF_MEM | BPF_DW);
pub(crate) const ATOMIC_ADD_64: u8 = byte(BPF_STX | BPF_XADD | BPF_DW);
pub(crate) const SKIP_IF_EQUAL_32_K: u8 = byte(BPF_JMP32 | BPF_JEQ | BPF_K);
pub(crate) const SKIP_IF_AT_MOST_K: u8 = byte(BPF_JMP | BPF_JLE | BPF_K);
pub(crate) const SKIP_IF_AT_MOST: u8 = byte(BPF_JMP | BPF_JLE | BPF_X);
pub(crate) const CALL_K: u8 = byte(BPF_JMP | BPF_CALL);
pub(crate) const EXIT: u8 = byte(BPF_JMP | BPF_EXIT);

// What `LOAD_WIDE_K` makes of a map's descriptor, by its source register.
pub(crate) const THE_MAP: u8 = byte(BPF_PSEUDO_MAP_FD);
pub(crate) const ITS_VALUE: u8 = byte(BPF_PSEUDO_MAP_VALUE);
pub(crate) const TAIL_CALL: i32 = bpf_func_id::BPF_FUNC_tail_call as i32;

// Places in a frame that carries IPv4.
const DESTINATION_MAC_END: i16 = 5;
const SOURCE_MAC_END: i16 = 11;
const SOURCE: i16 = 26;
const DESTINATION: i16 = 30;

// Places in a tc program's context.
const SKB_IFINDEX: i16 = 40;
const SKB_DATA: i16 = 76;

// Registers.
const DATA: u8 = 2;
const SCRATCH: u8 = 4;

/// An instruction, for a little-endian machine.
pub(crate) fn op(code: u8, destination: u8, source: u8, offset: i16, constant: i32) -> u64 {
    u64::from(code)
        | u64::from(source << 4 | destination) << 8
        | u64::from(offset.cast_unsigned()) << 16
        | u64::from(constant.cast_unsigned()) << 32
}

pub(crate) fn exit_with(action: i32) -> [u64; 2] {
    [op(MOVE_K, 0, 0, 0, action), op(EXIT, 0, 0, 0, 0)]
}

/// Ends with `otherwise` unless the frame has so many bytes, which then start at register 2.
pub(crate) fn require_length(length: i16, otherwise: i32) -> Vec<u64> {
    require_length_at(0, length, otherwise)
}

/// The same for a context that has the frame's start at the offset `data`, and its end after that.
fn require_length_at(data: i16, length: i16, otherwise: i32) -> Vec<u64> {
    let check = [
        op(LOAD_32, DATA, 1, data, 0),
        op(LOAD_32, 3, 1, data + 4, 0),
        op(MOVE, SCRATCH, DATA, 0, 0),
        op(ADD_K, SCRATCH, 0, 0, length.into()),
        op(SKIP_IF_AT_MOST, SCRATCH, 3, 2, 0),
    ];
    [&check[..], &exit_with(otherwise)].concat()
}

fn exit_unless(load: u8, at: i16, value: i32, action: i32) -> Vec<u64> {
    [
        [op(load, SCRATCH, DATA, at, 0), op(SKIP_IF_EQUAL_32_K, SCRATCH, 0, 2, value)],
        exit_with(action),
    ]
    .concat()
}

/// Gives a frame for the lab's host `number` the MAC address of the host that its packet is for.
/// Ends with `pass` for any other frame.
fn readdress(data: i16, number: u8, pass: i32) -> Vec<u64> {
    [
        require_length_at(data, DESTINATION + 4, pass),
        exit_unless(LOAD_8, 0, 2, pass),
        exit_unless(LOAD_8, DESTINATION_MAC_END, number.into(), pass),
        vec![
            op(LOAD_8, SCRATCH, DATA, DESTINATION + 3, 0),
            op(STORE_8, DATA, SCRATCH, DESTINATION_MAC_END, 0),
            op(STORE_8_K, DATA, 0, SOURCE_MAC_END, number.into()),
        ],
    ]
    .concat()
}

/// The hook that a program is for, and what it does with every packet.
#[derive(Clone, Copy)]
pub enum Verdict {
    /// `XDP_PASS`.
    XdpPass,
    /// `TC_ACT_OK`: no program after it sees the packet.
    EndsTheChain,
    /// `TC_ACT_UNSPEC`: the next program decides.
    PassesOn,
}

impl Program {
    /// A program that counts each packet in `counter`, an array of one `u64`, and gives one verdict.
    pub fn counting(name: &str, counter: BorrowedFd, verdict: Verdict) -> Self {
        let (kind, action) = match verdict {
            Verdict::XdpPass => (BPF_PROG_TYPE_XDP, XDP_PASS),
            Verdict::EndsTheChain => (BPF_PROG_TYPE_SCHED_CLS, TC_ACT_OK),
            Verdict::PassesOn => (BPF_PROG_TYPE_SCHED_CLS, TC_ACT_UNSPEC),
        };
        let count = [
            op(LOAD_WIDE_K, 1, ITS_VALUE, 0, counter.as_raw_fd()),
            0,
            op(MOVE_K, 2, 0, 0, 1),
            op(ATOMIC_ADD_64, 1, 2, 0, 0),
        ];
        Self::load_as(kind, name, &[&count[..], &exit_with(action)].concat(), 0)
            .unwrap_or_else(|error| panic!("cannot load {name}: {error}"))
    }

    /// A tc program that cuts each frame to `length`.
    pub fn trimming(length: i32) -> Self {
        let trim = [
            op(MOVE_K, 2, 0, 0, length),
            op(MOVE_K, 3, 0, 0, 0),
            op(CALL_K, 0, 0, 0, bpf_func_id::BPF_FUNC_skb_change_tail as i32),
        ];
        Self::load_as(BPF_PROG_TYPE_SCHED_CLS, "", &[&trim[..], &exit_with(TC_ACT_OK)].concat(), 0)
            .expect("cannot load the trimming program")
    }

    /// Hands what comes for the lab's host `number` to the host that it is really for, unchanged.
    pub fn reflector(number: u8) -> Self {
        let code = [readdress(0, number, XDP_PASS), exit_with(XDP_TX).into()];
        Self::load(&code.concat(), 0).expect("cannot load an XDP program")
    }

    /// The same for tc ingress.
    pub fn tc_reflector(number: u8) -> Self {
        let send_back = vec![
            op(LOAD_32, 1, 1, SKB_IFINDEX, 0),
            op(MOVE_K, 2, 0, 0, 0),
            op(CALL_K, 0, 0, 0, bpf_func_id::BPF_FUNC_redirect as i32),
            op(EXIT, 0, 0, 0, 0),
        ];
        let code = [readdress(SKB_DATA, number, TC_ACT_OK), send_back];
        Self::load_as(BPF_PROG_TYPE_SCHED_CLS, "", &code.concat(), 0)
            .expect("cannot load a tc program")
    }

    /// Drops the packets with these addresses, which the driver counts.
    pub fn sink(from: Ipv4Addr, to: Ipv4Addr) -> Self {
        let has = |at, address: Ipv4Addr| {
            exit_unless(LOAD_32, at, i32::from_ne_bytes(address.octets()), XDP_PASS)
        };
        let code = [
            require_length(DESTINATION + 4, XDP_PASS),
            has(SOURCE, from),
            has(DESTINATION, to),
            exit_with(XDP_DROP).into(),
        ];
        Self::load(&code.concat(), 0).expect("cannot load an XDP program")
    }

    /// An XDP program that does nothing but return this action.
    pub fn bare(action: i32) -> Self {
        Self::load(&exit_with(action), 0).expect("cannot load an XDP program")
    }
}
