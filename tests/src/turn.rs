//! Lets a heavy test have the machine to itself, while the others run side by side.

use std::{
    cell::Cell,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
};

static QUEUE: Mutex<Queue> = Mutex::new(Queue { labs: 0, waiting: 0 });
static CHANGED: Condvar = Condvar::new();
const ALONE: usize = usize::MAX;

thread_local! {
    /// Whether this thread's test has had a lab.
    static HAS_BEGUN: Cell<bool> = const { Cell::new(false) };
}

struct Queue {
    /// How many labs there are, or [`ALONE`].
    labs: usize,
    /// How many tests wait to be alone.
    waiting: usize,
}

/// A lab's right to run.
///
/// While a test waits to be alone, no other begins: it would keep one of the harness's few threads
/// idle for minutes. A test that has begun goes on, since it may need a second lab to finish.
pub(crate) struct Turn(usize);

impl Turn {
    pub(crate) fn shared() -> Self {
        let has_begun = HAS_BEGUN.replace(true);
        let must_wait = |queue: &mut Queue| queue.labs == ALONE || queue.waiting > 0 && !has_begun;
        CHANGED.wait_while(queue(), must_wait).unwrap_or_else(PoisonError::into_inner).labs += 1;
        Self(1)
    }

    pub(crate) fn alone() -> Self {
        let mut queue = queue();
        queue.waiting += 1;
        let turn = CHANGED.wait_while(queue, |queue| queue.labs > 0);
        let mut queue = turn.unwrap_or_else(PoisonError::into_inner);
        queue.waiting -= 1;
        queue.labs = ALONE;
        Self(ALONE)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        queue().labs -= self.0;
        CHANGED.notify_all();
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use super::*;

    #[test]
    fn a_heavy_test_goes_after_those_that_have_begun_and_before_the_rest() {
        let order = Mutex::new(Vec::new());
        let run = |name, _turn: Turn| order.lock().unwrap().push(name);
        thread::scope(|scope| {
            let _first = Turn::shared();
            scope.spawn(|| run("heavy", Turn::alone()));
            crate::wait_until("the heavy test waits", || queue().waiting == 1);
            scope.spawn(|| run("later", Turn::shared()));
            // Its chance to jump the queue.
            thread::sleep(Duration::from_millis(100));
            run("second lab", Turn::shared());
        });
        assert_eq!(*order.lock().unwrap(), ["second lab", "heavy", "later"]);
    }
}
