//! Lets a heavy test have the machine to itself, while the others run side by side.

use std::sync::{Condvar, Mutex, PoisonError};

/// How many labs there are, or [`ALONE`].
static LABS: Mutex<usize> = Mutex::new(0);
static CHANGED: Condvar = Condvar::new();
const ALONE: usize = usize::MAX;

/// A lab's right to run.
///
/// One that waits to be alone holds up no other, since a test may need a second lab to finish.
pub(crate) struct Turn(usize);

impl Turn {
    pub(crate) fn shared() -> Self {
        Self::take(1)
    }

    pub(crate) fn alone() -> Self {
        Self::take(ALONE)
    }

    fn take(share: usize) -> Self {
        let labs = LABS.lock().unwrap_or_else(PoisonError::into_inner);
        let labs = CHANGED.wait_while(labs, |labs| labs.checked_add(share).is_none());
        *labs.unwrap_or_else(PoisonError::into_inner) += share;
        Self(share)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *LABS.lock().unwrap_or_else(PoisonError::into_inner) -= self.0;
        CHANGED.notify_all();
    }
}
