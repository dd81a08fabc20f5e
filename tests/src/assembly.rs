//! The benchmark's own XDP programs, which are too small to deserve a compiler.

use std::net::Ipv4Addr;

use crate::kernel::{Program, XDP_DROP, XDP_PASS, XDP_TX};

// Operations. Those that end in `_K` take the constant, and the others the source register.
pub const ADD_K: u8 = 0x07;
pub const ADD: u8 = 0x0f;
pub const MOVE_K: u8 = 0xb7;
pub const MOVE: u8 = 0xbf;
pub const LOAD_WIDE_K: u8 = 0x18;
const LOAD_8: u8 = 0x71;
const STORE_8: u8 = 0x73;
const STORE_8_K: u8 = 0x72;
const SKIP_IF_EQUAL_32_K: u8 = 0x16;
pub const LOAD_16: u8 = 0x69;
pub const LOAD_32: u8 = 0x61;
pub const LOAD_64: u8 = 0x79;
pub const STORE_16: u8 = 0x6b;
pub const STORE_64: u8 = 0x7b;
pub const SKIP_IF_AT_MOST_K: u8 = 0xb5;
pub const SKIP_IF_AT_MOST: u8 = 0xbd;
pub const CALL_K: u8 = 0x85;
pub const EXIT: u8 = 0x95;

// What `LOAD_WIDE_K` makes of a map's descriptor, by its source register.
pub const THE_MAP: u8 = 1;
pub const ITS_VALUE: u8 = 2;
pub const TAIL_CALL: i32 = 12;

// Places in a frame that carries IPv4.
const DESTINATION_MAC_END: i16 = 5;
const SOURCE_MAC_END: i16 = 11;
const SOURCE: i16 = 26;
const DESTINATION: i16 = 30;

// Registers.
const DATA: u8 = 2;
const SCRATCH: u8 = 4;

/// An instruction, for a little-endian machine.
pub fn op(code: u8, destination: u8, source: u8, offset: i16, constant: i32) -> u64 {
    u64::from(code)
        | u64::from(source << 4 | destination) << 8
        | u64::from(offset.cast_unsigned()) << 16
        | u64::from(constant.cast_unsigned()) << 32
}

pub fn exit_with(action: i32) -> [u64; 2] {
    [op(MOVE_K, 0, 0, 0, action), op(EXIT, 0, 0, 0, 0)]
}

/// Ends with `otherwise` unless the frame has so many bytes, which then start at register 2.
pub fn require_length(length: i16, otherwise: i32) -> Vec<u64> {
    let check = [
        op(LOAD_32, DATA, 1, 0, 0),
        op(LOAD_32, 3, 1, 4, 0),
        op(MOVE, SCRATCH, DATA, 0, 0),
        op(ADD_K, SCRATCH, 0, 0, length.into()),
        op(SKIP_IF_AT_MOST, SCRATCH, 3, 2, 0),
    ];
    [&check[..], &exit_with(otherwise)].concat()
}

fn pass_unless(load: u8, at: i16, value: i32) -> Vec<u64> {
    [
        [op(load, SCRATCH, DATA, at, 0), op(SKIP_IF_EQUAL_32_K, SCRATCH, 0, 2, value)],
        exit_with(XDP_PASS),
    ]
    .concat()
}

impl Program {
    /// Hands what comes for the lab's host `number` to the host that it is really for, unchanged.
    pub fn reflector(number: u8) -> Self {
        let code = [
            require_length(DESTINATION + 4, XDP_PASS),
            pass_unless(LOAD_8, 0, 2),
            pass_unless(LOAD_8, DESTINATION_MAC_END, number.into()),
            vec![
                op(LOAD_8, SCRATCH, DATA, DESTINATION + 3, 0),
                op(STORE_8, DATA, SCRATCH, DESTINATION_MAC_END, 0),
                op(STORE_8_K, DATA, 0, SOURCE_MAC_END, number.into()),
            ],
            exit_with(XDP_TX).into(),
        ];
        Self::load(&code.concat(), 0).expect("cannot load an XDP program")
    }

    /// Drops the packets with these addresses, which the driver counts.
    pub fn sink(from: Ipv4Addr, to: Ipv4Addr) -> Self {
        let has =
            |at, address: Ipv4Addr| pass_unless(LOAD_32, at, i32::from_ne_bytes(address.octets()));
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
