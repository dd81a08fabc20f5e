//! Somebody else's eBPF program, as a CNI would attach it. It counts packets and gives one verdict.

use std::{
    os::fd::{AsFd as _, BorrowedFd},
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
use testbed::{Host, Lab, Program, Verdict};

/// A program for an interface of the balancer, by default `eth0`.
pub(crate) struct Foreign {
    host: Host,
    interface: &'static str,
    pin: PathBuf,
    packets: Array<MapData, u64>,
}

impl Foreign {
    pub(crate) fn load(lab: &Lab, name: &str, verdict: Verdict) -> Self {
        Self::of(lab, name, |counter| Program::counting(name, counter, verdict))
    }

    /// The program that `load` makes for a counter.
    pub(crate) fn of(lab: &Lab, name: &str, load: impl FnOnce(BorrowedFd) -> Program) -> Self {
        let packets = Array::<_, u64>::create(1, 0).unwrap();
        let pin = lab.sandbox.path(&format!("bpf/{name}"));
        load(packets.map().fd().as_fd()).pin(&pin);
        Self { host: lab.balancer.clone(), interface: "eth0", pin, packets }
    }

    pub(crate) fn on(self, interface: &'static str) -> Self {
        Self { interface, ..self }
    }

    pub(crate) fn id(&self) -> u32 {
        aya::programs::ProgramInfo::from_pin(&self.pin).unwrap().id()
    }

    pub(crate) fn packets(&self) -> u64 {
        self.packets.get(&0, 0).unwrap()
    }

    /// `mode` is `xdpdrv` or `xdpgeneric`.
    pub(crate) fn attach_xdp(&self, mode: &str) {
        let (interface, pin) = (self.interface, self.pin.display());
        self.host.run(&format!("ip link set {interface} {mode} pinned {pin}"));
    }

    /// As Cilium does before Linux 6.6: a filter of priority 1.
    pub(crate) fn attach_filter(&self, direction: &str) {
        // Fails if it is there.
        let _ = self.host.inside(|| tc::qdisc_add_clsact(self.interface));
        let (interface, pin) = (self.interface, self.pin.display());
        self.host
            .run(&format!("tc filter add dev {interface} {direction} pref 1 bpf da pinned {pin}"));
    }

    /// In front of all others: by TCX where the kernel has that, and else as a filter.
    pub(crate) fn attach_first(&self, direction: &str) {
        let point =
            if direction == "ingress" { TcAttachType::Ingress } else { TcAttachType::Egress };
        if !has_tcx(&self.host) {
            return self.attach_filter(direction);
        }
        let mut program = SchedClassifier::from_pin(&self.pin).unwrap();
        let first = TcAttachOptions::TcxOrder(LinkOrder::first());
        let id =
            self.host.inside(|| program.attach_with_options(self.interface, point, first).unwrap());
        let link = FdLink::try_from(program.take_link(id).unwrap()).unwrap();
        link.pin(format!("{}_{direction}", self.pin.display())).unwrap();
    }
}

pub(crate) fn has_tcx(host: &Host) -> bool {
    host.inside(|| SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok())
}
