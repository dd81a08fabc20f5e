//! The embedded eBPF object, loaded.

use anyhow::{Context as _, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapError},
    programs::{ProgramError, SchedClassifier, TestRun as _, TestRunOptions, Xdp},
};
use aya_log::EbpfLogger;
use lb_common::layout::SWEEP_BATCH;

use super::pins::Pins;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lb-ebpf.o"));

/// Every map that carries something from one agent to the next.
const PINNED: [&str; 16] = [
    "AFFINITIES",
    "ALLOWED",
    "BACKENDS",
    "CONNECTIONS",
    "COUNTERS",
    "FRONTENDS",
    "HANDSHAKES",
    "INDEX",
    "INTERFACES",
    "LOADS",
    "POOLS",
    "PORT_CURSORS",
    "REUSABLE",
    "SETTINGS",
    "TOTALS",
    "TURNS",
];

const XDP: &str = "apilb_xdp";
pub const INGRESS: &str = "apilb_ingress";
pub const EGRESS: &str = "apilb_egress";
const SWEEP: &str = "apilb_sweep";

pub struct Programs {
    object: Ebpf,
    logger: EbpfLogger<&'static dyn log::Log>,
}

impl Programs {
    /// Loads the programs. Each map is taken from its pin, or else created and pinned.
    pub fn load(pins: &Pins) -> Result<Self> {
        let mut loader = EbpfLoader::new();
        // The programs use no kernel type, so they need no relocation.
        loader.btf(None);
        let slots = pins.slots();
        loader
            .map_max_entries("CONNECTIONS", slots)
            .map_max_entries("REUSABLE", slots)
            .map_max_entries("INDEX", 2 * slots);
        for name in PINNED {
            loader.map_pin_path(name, pins.path(name));
        }
        let mut object = loader.load(OBJECT).context("cannot create the datapath's maps")?;
        let logger = EbpfLogger::init(&mut object).context("cannot read the datapath's log")?;
        let mut this = Self { object, logger };
        let refused = |name| format!("the kernel refuses the program {name}");
        this.xdp()?.load().with_context(|| refused(XDP))?;
        for name in [INGRESS, EGRESS, SWEEP] {
            this.classifier(name)?.load().with_context(|| refused(name))?;
        }
        Ok(this)
    }

    pub fn take_map<T: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<T> {
        let map = self
            .object
            .take_map(name)
            .with_context(|| format!("the eBPF object has no map {name}"))?;
        map.try_into().with_context(|| format!("the map {name} has an unexpected shape"))
    }

    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        Ok(self
            .object
            .program_mut(XDP)
            .context("the eBPF object has no XDP program")?
            .try_into()?)
    }

    pub fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self
            .object
            .program_mut(name)
            .with_context(|| format!("the eBPF object has no program {name}"))?
            .try_into()?)
    }

    pub fn ids(&self) -> impl Iterator<Item = (&'static str, u32)> {
        [XDP, INGRESS, EGRESS, SWEEP]
            .into_iter()
            .filter_map(|name| Some((name, self.object.program(name)?.info().ok()?.id())))
    }

    /// Has the kernel look for timeouts in the next `slots` slots, by the same code as on a SYN.
    pub fn sweep(&mut self, slots: u32) -> Result<()> {
        let program = self.classifier(SWEEP)?;
        loop {
            // The kernel wants a frame, which the program ignores.
            let run = TestRunOptions {
                data_in: Some(&[0; 64]),
                repeat: slots.div_ceil(SWEEP_BATCH),
                ..TestRunOptions::new()
            };
            match program.test_run(run) {
                Err(ProgramError::SyscallError(error))
                    if error.io_error.kind() == std::io::ErrorKind::Interrupted => {}
                result => return result.map(drop).context("cannot sweep the connection table"),
            }
        }
    }

    pub fn flush_log(&mut self) {
        self.logger.flush();
    }
}
