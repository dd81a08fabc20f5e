//! Deadlines that count only the time in which the machine could have run the test.
//!
//! With 15 threads runnable on 2 cores, each gets 2/15 of a second in a second, and so does the clock
//! here. Time for which the whole process or machine was stopped does not count either.

use std::{
    fs,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

/// How long anything may take, on an idle machine, before it counts as never.
pub const TIMEOUT: Duration = Duration::from_secs(30);

const TICK: Duration = Duration::from_millis(100);
/// Upper bound on the factor by which load stretches a deadline, so that a hang still ends.
const MAX_SLOWDOWN: f64 = 20.0;
/// A wait polls at the first of these intervals at once, and at the second after a while.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(100)];

/// The time that has counted so far.
static CLOCK: LazyLock<Mutex<Duration>> = LazyLock::new(|| {
    thread::spawn(|| {
        loop {
            thread::sleep(TICK);
            let counted = TICK.div_f64(Load::read().now);
            *clock() += counted;
        }
    });
    Mutex::default()
});
static CORES: LazyLock<u32> = LazyLock::new(|| {
    thread::available_parallelism().ok().and_then(|cores| cores.get().try_into().ok()).unwrap_or(1)
});

fn clock() -> MutexGuard<'static, Duration> {
    CLOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the clock's thread, which would keep alive any network namespace that it started in.
pub(crate) fn start_clock() {
    LazyLock::force(&CLOCK);
}

/// By what factor competition for the cores slows a thread.
#[derive(Debug, PartialEq)]
struct Load {
    now: f64,
    last_minute: f64,
}

impl Load {
    fn read() -> Self {
        Self::parse(&fs::read_to_string("/proc/loadavg").unwrap_or_default(), *CORES)
    }

    fn parse(loadavg: &str, cores: u32) -> Self {
        let field = |index| loadavg.split([' ', '/']).nth(index)?.parse::<f64>().ok();
        let slowdown = |threads: f64| (threads / f64::from(cores)).clamp(1.0, MAX_SLOWDOWN);
        // The reader is one of the runnable threads.
        let (now, last_minute) = (field(3).unwrap_or(1.0) - 1.0, field(0).unwrap_or(0.0));
        Self { now: slowdown(now), last_minute: slowdown(last_minute) }
    }
}

/// A point in time that comes later if the machine is loaded.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Duration);

impl Deadline {
    /// The deadline that an idle machine reaches after `timeout`.
    pub fn after(timeout: Duration) -> Self {
        Self(*clock() + timeout)
    }

    /// Whether it has come.
    pub fn has_passed(self) -> bool {
        *clock() >= self.0
    }
}

/// `timeout`, lengthened by the present load, for a kernel or a program that cannot ask a [`Deadline`].
pub fn stretched(timeout: Duration) -> Duration {
    let load = Load::read();
    timeout.mul_f64(load.now.max(load.last_minute))
}

/// Waits until `condition` holds, and panics with `what` if it does not within [`TIMEOUT`].
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_up_to(TIMEOUT, what, condition);
}

/// The same for what takes longer than [`TIMEOUT`].
#[track_caller]
pub fn wait_up_to(timeout: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let (deadline, [mut interval, longest]) = (Deadline::after(timeout), POLL_INTERVALS);
    loop {
        // Read first: a look that began before the deadline may have seen an old state.
        let is_last = deadline.has_passed();
        if condition() {
            return;
        }
        assert!(!is_last, "gave up waiting until {what}");
        thread::sleep(interval);
        // Most conditions start a process, which takes a core from what they wait for.
        interval = longest.min(interval * 5 / 4);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_slows_the_clock_by_the_threads_for_each_core_within_bounds() {
        for (loadavg, now, last_minute) in [
            ("0.20 0.18 0.12 1/80 11206", 1.0, 1.0),
            ("15.00 9.00 4.00 9/300 11206", 4.0, 7.5),
            ("900.00 9.00 4.00 900/1000 11206", MAX_SLOWDOWN, MAX_SLOWDOWN),
            ("", 1.0, 1.0),
        ] {
            assert_eq!(Load::parse(loadavg, 2), Load { now, last_minute }, "{loadavg}");
        }
    }

    #[test]
    #[should_panic(expected = "gave up waiting until never")]
    fn a_wait_ends() {
        wait_up_to(TICK, "never", || false);
    }
}
