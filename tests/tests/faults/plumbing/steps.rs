//! The steps of a migration: the calls by which the agent's main thread changes the kernel's state.
//!
//! They are found in a dry run, so that a step that is added later is tested too.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use testbed::{Process, wait_until};

use super::{
    interceptor::Interceptor,
    syscall::{Call, Syscall},
};

/// What an [`Interceptor`] must intercept to see the steps.
pub(crate) const SYSCALLS: [Syscall; 10] = [
    Syscall::LinkCreate,
    Syscall::LinkDetach,
    Syscall::LinkUpdate,
    Syscall::MapUpdate,
    Syscall::Membarrier,
    Syscall::ObjPin,
    Syscall::ProgLoad,
    Syscall::Rename,
    Syscall::TestRun,
    Syscall::Unlink,
];

/// The moment before a call takes effect.
#[derive(Clone, PartialEq)]
pub(crate) struct Step {
    pub syscall: Syscall,
    object: String,
    /// Counts the calls of this kind on this object, from 1.
    ordinal: usize,
}

impl Step {
    fn is_like(&self, other: &Self) -> bool {
        self.syscall == other.syscall && self.object == other.object
    }

    /// Whether every migration has this step. The others depend on timing and on the table's content.
    fn is_certain(&self) -> bool {
        !matches!(self.syscall, Syscall::MapUpdate | Syscall::ProgLoad | Syscall::TestRun)
    }

    /// Waits until the agent is held at this step, or until `command` has succeeded without it.
    #[track_caller]
    pub(crate) fn await_held(&self, interceptor: &Interceptor, command: &mut Process) {
        wait_until(&format!("the agent reaches {self}"), || {
            interceptor.is_holding() || !command.is_running()
        });
        assert!(
            interceptor.is_holding() || (!self.is_certain() && command.wait() == Some(0)),
            "the agent never reached {self}:\n{}",
            command.log()
        );
    }
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?}({}) number {}", self.syscall, self.object, self.ordinal)
    }
}

/// Appends the call to `steps`, if it is a step.
fn note<'a>(steps: &'a mut Vec<Step>, call: &Call) -> Option<&'a Step> {
    let is_other_file = matches!(call.syscall, Syscall::Rename | Syscall::Unlink)
        && !call.object.starts_with("apilb_");
    if !call.is_on_main_thread || is_other_file || call.keeps_program {
        return None;
    }
    let mut step = Step { syscall: call.syscall, object: call.object.clone(), ordinal: 1 };
    step.ordinal += steps.iter().rfind(|other| other.is_like(&step)).map_or(0, |last| last.ordinal);
    steps.push(step);
    steps.last()
}

impl Interceptor {
    /// Returns all the steps that the agent takes during `migrate`.
    pub(crate) fn record(&self, migrate: impl FnOnce()) -> Vec<Step> {
        let steps = Arc::new(Mutex::new(Vec::new()));
        let shared = steps.clone();
        self.hold(move |call| {
            note(&mut shared.lock().unwrap(), call);
            false
        });
        migrate();
        self.release();
        steps.lock().unwrap().clone()
    }

    /// Holds the next migration at this step.
    pub(crate) fn hold_at(&self, step: &Step) {
        let (step, mut taken) = (step.clone(), Vec::new());
        self.hold(move |call| note(&mut taken, call) == Some(&step));
    }
}

/// Thins out each run of calls of one kind, where the calls differ only in degree. No call that
/// changes a hook, or renames or removes a pin, is left out.
pub(crate) fn distinct(steps: &[Step]) -> Vec<Step> {
    let mut kept = Vec::new();
    for run in steps.chunk_by(|one, next| one.syscall == next.syscall) {
        for (index, step) in run.iter().enumerate() {
            let (earlier, later) = (&run[..index], &run[index + 1..]);
            let is_kept = match step.syscall {
                // A program that is loaded, and not yet attached, dies with the agent.
                Syscall::ProgLoad => earlier.is_empty(),
                Syscall::ObjPin | Syscall::TestRun => earlier.is_empty() || later.is_empty(),
                // The first and the last update of each map.
                Syscall::MapUpdate => [earlier, later]
                    .iter()
                    .any(|side| !side.iter().any(|other| other.is_like(step))),
                _ => true,
            };
            kept.extend(is_kept.then(|| step.clone()));
        }
    }
    kept
}

/// The place of the first call of this kind.
#[track_caller]
pub(crate) fn position(steps: &[Step], syscall: Syscall) -> usize {
    let found = steps.iter().position(|step| step.syscall == syscall);
    found.unwrap_or_else(|| panic!("the migration made no {syscall:?} call on the main thread"))
}
