//! An embedded eBPF object, loaded.

use std::{collections::HashMap, panic::resume_unwind, path::PathBuf, sync::LazyLock, thread};

use anyhow::{Context as _, Result, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::Map,
    programs::{Program, ProgramError, ProgramFd, ProgramType, SchedClassifier, SkLookup, Xdp},
    sys::{BpfHelper, is_helper_supported},
};
use aya_log::EbpfLogger;

use super::{
    layouts::{self, Layout, SWITCH_OBJECT},
    raw_map::RawMap,
    refusal::Refusal,
};
use crate::worker;

pub(super) const XDP: &str = "apilb_xdp";
/// Takes the place of [`XDP`] on a kernel without multi-buffer XDP.
const FLAT_XDP: &str = "apilb_xdp_flat";
pub(super) const INGRESS: &str = "apilb_ingress";
pub(super) const EGRESS: &str = "apilb_egress";
const LOOKUP: &str = "apilb_lookup";
pub(super) const SWEEP: &str = "apilb_sweep";
pub(super) const COMMAND: &str = "apilb_command";

/// The pin of each map that has one. A map is taken from its pin, or else created and pinned.
pub(super) type MapPins = Vec<(&'static str, PathBuf)>;

pub(super) struct Programs {
    object: Ebpf,
    pins: MapPins,
    /// Takes the place of the object's XDP program.
    kept_xdp: Option<Xdp>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Programs {
    /// Loads the datapath of a layout, with a table of `slots`. `kept_xdp` must use the same maps.
    pub(super) fn load(
        layout: &Layout,
        slots: u32,
        pins: MapPins,
        kept_xdp: Option<Xdp>,
    ) -> Result<Self> {
        let multi_buffer = u8::from(has_multi_buffer());
        let mut loader = EbpfLoader::new();
        loader.override_global("MULTI_BUFFER", &multi_buffer, true);
        loader.override_global("SLOTS", &slots, true);
        for (name, length) in layouts::lengths(slots)? {
            loader.map_max_entries(name, length);
        }
        let mut this = Self::load_with(
            loader,
            layout.object,
            pins,
            kept_xdp,
            &[INGRESS, EGRESS, SWEEP, COMMAND, LOOKUP],
        )?;
        this.logger =
            Some(EbpfLogger::init(&mut this.object).context("cannot read the datapath's log")?);
        return_freed_memory();
        page_out(layout.object);
        Ok(this)
    }

    /// Loads the programs that stand at the hooks during a migration.
    pub(super) fn load_switch(pins: MapPins) -> Result<Self> {
        Self::load_with(EbpfLoader::new(), SWITCH_OBJECT, pins, None, &[INGRESS, EGRESS])
    }

    /// Loads `others`, and the XDP program unless one is kept.
    fn load_with(
        mut loader: EbpfLoader,
        object: &[u8],
        pins: MapPins,
        kept_xdp: Option<Xdp>,
        others: &[&str],
    ) -> Result<Self> {
        let _waiting = worker::waiting_for("the verifier, to load the programs");
        // The programs use no kernel type, so they need no relocation.
        loader.btf(None);
        for (name, path) in &pins {
            loader.map_pin_path(name, path.clone());
        }
        let mut object = loader.load(object).context("cannot create the datapath's maps")?;
        let names = kept_xdp.is_none().then_some(XDP).into_iter().chain(others.iter().copied());
        verify_all(&mut object, names)?;
        Ok(Self { object, pins, kept_xdp, logger: None })
    }

    /// One of the maps that these programs use. Valid until a migration renames their pins.
    pub(super) fn raw_map(&self, name: &str) -> Result<RawMap> {
        match (self.pins.iter().find(|(pinned, _)| *pinned == name), self.object.map(name)) {
            (Some((_, path)), _) => RawMap::from_pin(path),
            (None, Some(Map::Array(map))) => RawMap::of(map),
            _ => bail!("the eBPF object has no map {name}"),
        }
    }

    pub(super) fn xdp(&mut self) -> Result<&mut Xdp> {
        if let Some(kept) = &mut self.kept_xdp {
            return Ok(kept);
        }
        let program = self.object.program_mut(name_in_object(XDP));
        Ok(program.context("the eBPF object has no XDP program")?.try_into()?)
    }

    pub(super) fn lookup(&mut self) -> Result<&mut SkLookup> {
        Ok(self.object.program_mut(LOOKUP).with_context(|| missing(LOOKUP))?.try_into()?)
    }

    pub(super) fn classifier(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self.object.program_mut(name).with_context(|| missing(name))?.try_into()?)
    }

    pub(super) fn descriptor(&self, name: &str) -> Result<&ProgramFd> {
        if let Some(kept) = self.kept_xdp.as_ref().filter(|_| name == XDP) {
            return Ok(kept.fd()?);
        }
        Ok(self.object.program(name_in_object(name)).with_context(|| missing(name))?.fd()?)
    }

    /// Each program's name and its id in the kernel.
    pub(super) fn ids(&self) -> impl Iterator<Item = (&'static str, u32)> {
        [XDP, INGRESS, EGRESS, LOOKUP, SWEEP, COMMAND].into_iter().filter_map(|name| {
            let info = match &self.kept_xdp {
                Some(kept) if name == XDP => kept.info(),
                _ => self.object.program(name_in_object(name))?.info(),
            };
            Some((name, info.ok()?.id()))
        })
    }

    /// Logs what the programs had to say.
    pub(super) fn flush_log(&mut self) {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
    }
}

/// Loads the programs side by side, since the verifier takes most of a start. Of several refusals, it
/// returns the first by the order of `names`.
fn verify_all<'a>(object: &mut Ebpf, names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut programs: HashMap<_, _> = object.programs_mut().collect();
    let mut jobs = names.map(|name| {
        let program = programs.remove(name_in_object(name)).with_context(|| missing(name))?;
        anyhow::Ok(move || verify(program).map_err(|error| Refusal::new(name, &error)))
    });
    let Some(mut first) = jobs.next().transpose()? else { return Ok(()) };
    thread::scope(|scope| {
        let start = |job: Result<_>| {
            let thread = thread::Builder::new().name("verifier".to_owned());
            thread.spawn_scoped(scope, job?).context("cannot start a thread")
        };
        let others = jobs.map(start).collect::<Result<Vec<_>>>()?;
        first()?;
        for thread in others {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        }
        Ok(())
    })
}

fn verify(program: &mut Program) -> Result<(), ProgramError> {
    match program {
        Program::Xdp(program) => program.load(),
        Program::SchedClassifier(program) => program.load(),
        Program::SkLookup(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

fn missing(name: &str) -> String {
    format!("the eBPF object has no program {name}")
}

fn name_in_object(name: &str) -> &str {
    if name == XDP && !has_multi_buffer() { FLAT_XDP } else { name }
}

/// Whether XDP can take a frame that spans several buffers, as at MTU 9000.
///
/// The helper came with that feature, in Linux 5.18 and in distributions' backports.
fn has_multi_buffer() -> bool {
    static HAS: LazyLock<bool> = LazyLock::new(|| {
        is_helper_supported(ProgramType::Xdp, BpfHelper::BPF_FUNC_xdp_get_buff_len).unwrap_or(false)
    });
    *HAS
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

/// Drops an embedded object's megabytes from the resident set. The kernel reads them again if need be.
fn page_out(object: &'static [u8]) {
    /// A multiple of every page size.
    const ALIGNMENT: usize = 1 << 16;

    let pages = object.get(object.as_ptr().align_offset(ALIGNMENT)..).unwrap_or_default();
    let length = pages.len() - pages.len() % ALIGNMENT;
    #[expect(unsafe_code, reason = "a C function")]
    // SAFETY: the pages are a read-only mapping of the binary, so their content stays the same.
    unsafe {
        libc::madvise(pages.as_ptr().cast_mut().cast(), length, libc::MADV_DONTNEED);
    }
}
