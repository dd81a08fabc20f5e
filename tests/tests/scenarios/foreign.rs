//! Somebody else's eBPF program, as a CNI would attach it. It counts packets and gives one verdict.

#![expect(unsafe_code, reason = "aya loads programs only from an object file")]

use std::{
    io,
    os::fd::{AsFd as _, AsRawFd as _, FromRawFd as _, OwnedFd},
    path::PathBuf,
};

use aya::{
    maps::{Array, IterableMap as _, MapData},
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        links::FdLink,
        tc::{self, TcAttachOptions},
    },
};
use testbed::{Host, Lab};

const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_OBJ_PIN: libc::c_int = 6;

/// What the program is, and what it does with every packet.
#[derive(Clone, Copy)]
pub enum Kind {
    /// `XDP_PASS`.
    Xdp,
    /// `TC_ACT_OK`: no program after it sees the packet.
    EndsTheChain,
    /// `TC_ACT_UNSPEC`.
    PassesOn,
}

/// A program for the balancer's `eth0`.
pub struct Foreign {
    host: Host,
    pin: PathBuf,
    packets: Array<MapData, u64>,
}

impl Foreign {
    pub fn load(lab: &Lab, name: &str, kind: Kind) -> Self {
        let packets = Array::<_, u64>::create(1, 0).unwrap();
        let (program_type, verdict) = match kind {
            Kind::Xdp => (6, 2),
            Kind::EndsTheChain => (3, 0),
            Kind::PassesOn => (3, -1),
        };
        let code = [
            // r1 = the address of the map's value, in two halves
            Instruction(0x18, 0x21, 0, packets.map().fd().as_fd().as_raw_fd()),
            Instruction(0, 0, 0, 0),
            // r2 = 1
            Instruction(0xb7, 0x02, 0, 1),
            // lock *r1 += r2
            Instruction(0xdb, 0x21, 0, 0),
            // return verdict
            Instruction(0xb7, 0, 0, verdict),
            Instruction(0x95, 0, 0, 0),
        ];
        let pin = lab.sandbox.path(&format!("bpf/{name}"));
        load_and_pin(program_type, name, &code, &format!("{}\0", pin.display()));
        Self { host: lab.balancer.clone(), pin, packets }
    }

    pub fn id(&self) -> u32 {
        aya::programs::ProgramInfo::from_pin(&self.pin).unwrap().id()
    }

    pub fn packets(&self) -> u64 {
        self.packets.get(&0, 0).unwrap()
    }

    /// `mode` is `xdpdrv` or `xdpgeneric`.
    pub fn attach_xdp(&self, mode: &str) {
        self.host.run(&format!("ip link set eth0 {mode} pinned {}", self.pin.display()));
    }

    /// As Cilium does before Linux 6.6: a filter of priority 1.
    pub fn attach_filter(&self, direction: &str) {
        // Fails if it is there.
        let _ = self.host.inside(|| tc::qdisc_add_clsact("eth0"));
        let pin = self.pin.display();
        self.host.run(&format!("tc filter add dev eth0 {direction} pref 1 bpf da pinned {pin}"));
    }

    /// In front of all others: by TCX where the kernel has that, and else as a filter.
    pub fn attach_first(&self, direction: &str) {
        let point =
            if direction == "ingress" { TcAttachType::Ingress } else { TcAttachType::Egress };
        if !has_tcx(&self.host) {
            return self.attach_filter(direction);
        }
        let mut program = SchedClassifier::from_pin(&self.pin).unwrap();
        let first = TcAttachOptions::TcxOrder(LinkOrder::first());
        let id = self.host.inside(|| program.attach_with_options("eth0", point, first).unwrap());
        let link = FdLink::try_from(program.take_link(id).unwrap()).unwrap();
        link.pin(format!("{}_{direction}", self.pin.display())).unwrap();
    }
}

pub fn has_tcx(host: &Host) -> bool {
    host.inside(|| SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok())
}

/// The operation, the source and destination registers, the offset and the constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

/// The start of the `BPF_PROG_LOAD` arm of `union bpf_attr`.
#[repr(C)]
struct Load {
    program_type: u32,
    length: u32,
    code: *const Instruction,
    license: *const libc::c_char,
    unused: [u64; 3],
    name: [u8; 16],
}

fn load_and_pin(program_type: u32, name: &str, code: &[Instruction], path_with_nul: &str) {
    let mut load = Load {
        program_type,
        length: code.len().try_into().unwrap(),
        code: code.as_ptr(),
        license: c"Dual MIT/GPL".as_ptr(),
        unused: [0; 3],
        name: [0; 16],
    };
    load.name[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: the pointers outlive the call, which only reads them.
    let descriptor =
        unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, &raw const load, size_of::<Load>()) };
    assert!(descriptor >= 0, "cannot load {name}: {}", io::Error::last_os_error());
    // SAFETY: the descriptor is new, and ours alone.
    let _program = unsafe { OwnedFd::from_raw_fd(descriptor.try_into().unwrap()) };
    let pin = [path_with_nul.as_ptr() as u64, descriptor.cast_unsigned()];
    // SAFETY: this command's attributes are a pointer to a path, and the descriptor.
    let status =
        unsafe { libc::syscall(libc::SYS_bpf, BPF_OBJ_PIN, &raw const pin, size_of_val(&pin)) };
    assert!(status == 0, "cannot pin {name}: {}", io::Error::last_os_error());
}
