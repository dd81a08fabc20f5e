//! The embedded eBPF object, loaded.

use anyhow::{Context as _, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapData, MapError},
    programs::{ProgramError, SchedClassifier, TestRun as _, TestRunOptions, Xdp},
    util::KernelVersion,
};
use aya_log::EbpfLogger;
use lb_common::layout::{COMMAND_OFFSET, Command, SWEEP_BATCH};

use super::{pins::Pins, table::Table};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lb-ebpf.o"));

/// The pinned maps that a table of another size has anew. The first tells its size, and is renamed last.
const OF_TABLE: [&str; 5] = ["CONNECTIONS", "HANDSHAKES", "INDEX", "REUSABLE", "SETTINGS"];
/// Starts the pins of those maps until they take the place of the old ones.
const NEXT: &str = "next_";

/// Every other map that carries something from one agent to the next.
const PINNED: &[&str] = &[
    "AFFINITIES",
    "ALLOWED",
    "BACKENDS",
    "CAPTURES",
    "COUNTERS",
    "EVENTS",
    "FRONTENDS",
    "INTERFACES",
    "LOADS",
    "NAT_ADDRESSES",
    "POOLS",
    "PORT_CURSORS",
    "PORT_FILTER",
    "ROLES",
    "TOTALS",
    "TRACING",
    "TURNS",
];

const XDP: &str = "apilb_xdp";
/// Takes the place of that before Linux 5.18.
const FLAT_XDP: &str = "apilb_xdp_flat";
pub const INGRESS: &str = "apilb_ingress";
pub const EGRESS: &str = "apilb_egress";
const SWEEP: &str = "apilb_sweep";
const COMMAND: &str = "apilb_command";

pub struct Programs {
    object: Ebpf,
    /// The name of the XDP program that is loaded.
    xdp: &'static str,
    logger: EbpfLogger<&'static dyn log::Log>,
}

impl Programs {
    /// Loads the programs. Each map is taken from its pin, or else created and pinned.
    ///
    /// With `next_slots`, they get a new and empty table of that length.
    pub fn load(pins: &Pins, next_slots: Option<u32>) -> Result<Self> {
        let mut loader = EbpfLoader::new();
        // The programs use no kernel type, so they need no relocation.
        loader.btf(None);
        let multi_buffer = u8::from(has_multi_buffer());
        loader.override_global("MULTI_BUFFER", &multi_buffer, true);
        let (slots, prefix) = next_slots.map_or((pins.slots(), ""), |slots| (slots, NEXT));
        loader
            .map_max_entries("CONNECTIONS", slots)
            .map_max_entries("FLOW_CACHE", slots)
            .map_max_entries("REUSABLE", slots)
            .map_max_entries("INDEX", 2 * slots);
        for name in OF_TABLE {
            loader.map_pin_path(name, pins.path(&format!("{prefix}{name}")));
        }
        for name in PINNED {
            loader.map_pin_path(name, pins.path(name));
        }
        let mut object = loader.load(OBJECT).context("cannot create the datapath's maps")?;
        let logger = EbpfLogger::init(&mut object).context("cannot read the datapath's log")?;
        let mut this = Self { object, xdp: if multi_buffer == 1 { XDP } else { FLAT_XDP }, logger };
        let refused = |name| format!("the kernel refuses the program {name}");
        this.xdp()?.load().with_context(|| refused(XDP))?;
        for name in [INGRESS, EGRESS, SWEEP, COMMAND] {
            this.classifier(name)?.load().with_context(|| refused(name))?;
        }
        return_freed_memory();
        Ok(this)
    }

    /// Ends a change of the table's size: finishes it if the pins' record has the new size, and else undoes it.
    pub fn settle_pins(pins: &Pins) -> Result<()> {
        let next = |name: &str| format!("{NEXT}{name}");
        let size = MapData::from_pin(pins.path(&next(OF_TABLE[0]))).and_then(|map| map.info());
        let stands = size.is_ok_and(|info| info.max_entries() == pins.slots());
        for name in OF_TABLE.into_iter().rev().filter(|name| pins.path(&next(name)).exists()) {
            if stands {
                std::fs::rename(pins.path(&next(name)), pins.path(name))
                    .context("cannot rename a pin")?;
            } else {
                pins.unpin(&next(name))?;
            }
        }
        Ok(())
    }

    pub fn map(&self, name: &str) -> Result<&Map> {
        self.object.map(name).with_context(|| format!("the eBPF object has no map {name}"))
    }

    pub fn map_mut(&mut self, name: &str) -> Result<&mut Map> {
        self.object.map_mut(name).with_context(|| format!("the eBPF object has no map {name}"))
    }

    pub fn table(&self) -> Result<Table> {
        let Map::Array(connections) = self.map("CONNECTIONS")? else {
            anyhow::bail!("the connection table has an unexpected shape")
        };
        Table::map(connections)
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
            .program_mut(self.xdp)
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
        [(XDP, self.xdp), (INGRESS, INGRESS), (EGRESS, EGRESS), (SWEEP, SWEEP), (COMMAND, COMMAND)]
            .into_iter()
            .filter_map(|(name, loaded)| {
                Some((name, self.object.program(loaded)?.info().ok()?.id()))
            })
    }

    /// Has the kernel look for timeouts in the next `slots` slots, by the same code as on a SYN.
    pub fn sweep(&mut self, slots: u32) -> Result<()> {
        let outcome = self.run(SWEEP, &[], slots.div_ceil(SWEEP_BATCH));
        outcome.map(drop).context("cannot sweep the connection table")
    }

    /// Has the kernel change a connection, and says whether it did.
    pub fn command(&mut self, command: &Command) -> Result<bool> {
        let outcome = self.run(COMMAND, bytemuck::bytes_of(command), 1);
        Ok(outcome.context("cannot change a connection")? == 1)
    }

    fn run(&mut self, name: &str, argument: &[u8], repeat: u32) -> Result<u32> {
        let (program, frame) = (self.classifier(name)?, [&[0; COMMAND_OFFSET], argument].concat());
        loop {
            let run = TestRunOptions { data_in: Some(&frame), repeat, ..TestRunOptions::new() };
            match program.test_run(run) {
                Err(ProgramError::SyscallError(error))
                    if error.io_error.kind() == std::io::ErrorKind::Interrupted => {}
                result => return Ok(result?.return_value),
            }
        }
    }

    pub fn flush_log(&mut self) {
        self.logger.flush();
    }
}

/// Whether XDP can take a frame that spans several buffers, as at MTU 9000.
fn has_multi_buffer() -> bool {
    KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(5, 18, 0))
}

/// Loading takes megabytes of small allocations, which glibc would keep.
fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "a C function")]
    // SAFETY: it takes only a number, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
