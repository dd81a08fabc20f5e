//! tc programs that do what a CNI's do, in the one respect in which those could clash with ours.

use std::os::fd::{AsRawFd as _, BorrowedFd};

use aya_obj::generated::{
    BPF_ABS, BPF_ALU64, BPF_AND, BPF_B, BPF_H, BPF_JMP32, BPF_JNE, BPF_K, BPF_LD, BPF_X, BPF_XOR,
    bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS,
};

use crate::{
    assembly::{
        ADD, ATOMIC_ADD_64, ITS_VALUE, LOAD_8, LOAD_32, LOAD_WIDE_K, MOVE, SKIP_IF_EQUAL_32_K,
        STORE_8_K, byte, exit_with, op,
    },
    kernel::{Program, TC_ACT_OK},
};

// These two read from the frame of the context in register 6, to register 0.
const FRAME_8_K: u8 = byte(BPF_LD | BPF_ABS | BPF_B);
const FRAME_16_K: u8 = byte(BPF_LD | BPF_ABS | BPF_H);
const AND_K: u8 = byte(BPF_ALU64 | BPF_AND | BPF_K);
const XOR: u8 = byte(BPF_ALU64 | BPF_XOR | BPF_X);
const SKIP_UNLESS_EQUAL_32_K: u8 = byte(BPF_JMP32 | BPF_JNE | BPF_K);

const TC_ACT_SHOT: i32 = 2;
/// The place of `tc_index` in the context.
const TC_INDEX: i16 = 44;

impl Program {
    /// Tracks TCP over IPv4 in `flows`, an array of one value of 64 KiB, as Calico's eBPF dataplane
    /// does on a host endpoint: egress drops a segment whose SYN neither hook has seen.
    pub fn like_calico(flows: BorrowedFd, is_egress: bool) -> Self {
        let unless = |value, action| {
            [&[op(SKIP_IF_EQUAL_32_K, 0, 0, 2, value)][..], &exit_with(action)].concat()
        };
        let (ether_type, protocol, ports, flags) = (12, 23, 34, 47);
        let code = [
            vec![op(MOVE, 6, 1, 0, 0), op(FRAME_16_K, 0, 0, 0, ether_type)],
            unless(libc::ETH_P_IP, TC_ACT_OK),
            vec![op(FRAME_8_K, 0, 0, 0, protocol)],
            unless(libc::IPPROTO_TCP, TC_ACT_OK),
            // A flow's place is the XOR of its ports, which is the same in both directions.
            vec![
                op(FRAME_16_K, 0, 0, 0, ports),
                op(MOVE, 7, 0, 0, 0),
                op(FRAME_16_K, 0, 0, 0, ports + 2),
                op(XOR, 7, 0, 0, 0),
                op(AND_K, 7, 0, 0, 0xffff),
                op(FRAME_8_K, 0, 0, 0, flags),
                op(LOAD_WIDE_K, 1, ITS_VALUE, 0, flows.as_raw_fd()),
                0,
                op(ADD, 1, 7, 0, 0),
                // SYN without ACK.
                op(AND_K, 0, 0, 0, 0x12),
                op(SKIP_UNLESS_EQUAL_32_K, 0, 0, 1, 0x02),
                op(STORE_8_K, 1, 0, 0, 1),
                op(LOAD_8, 0, 1, 0, 0),
            ],
            unless(1, if is_egress { TC_ACT_SHOT } else { TC_ACT_OK }),
            exit_with(TC_ACT_OK).into(),
        ];
        Self::load_as(BPF_PROG_TYPE_SCHED_CLS, "calico", &code.concat(), 0)
            .expect("cannot load the stand-in for Calico")
    }

    /// Adds the five low bits of `tc_index`, which are Cilium's flags, to `sum`, an array of one `u64`.
    pub fn like_cilium(sum: BorrowedFd) -> Self {
        let add = [
            op(LOAD_32, 2, 1, TC_INDEX, 0),
            op(AND_K, 2, 0, 0, 0x1f),
            op(LOAD_WIDE_K, 1, ITS_VALUE, 0, sum.as_raw_fd()),
            0,
            op(ATOMIC_ADD_64, 1, 2, 0, 0),
        ];
        let code = [&add[..], &exit_with(TC_ACT_OK)].concat();
        Self::load_as(BPF_PROG_TYPE_SCHED_CLS, "cilium", &code, 0)
            .expect("cannot load the stand-in for Cilium")
    }
}
