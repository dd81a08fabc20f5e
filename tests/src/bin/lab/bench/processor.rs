//! The processor time of the whole machine: the client's, the balancer's, the server's and the kernel's.

use std::{fs, time::Instant};

/// The unit of `/proc/stat`, on every architecture that apilb runs on.
const TICKS_PER_SECOND: f64 = 100.0;

/// Returns the result of `work`, and the seconds for which the cores were busy meanwhile.
///
/// That is the time less their idle time, which the kernel measures. It only samples the busy
/// times, at its timer's ticks.
pub(super) fn spent_on<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let read = || idle(&fs::read_to_string("/proc/stat").expect("cannot read /proc/stat"));
    let ((cores, before), start) = (read(), Instant::now());
    let result = work();
    let ((_, after), elapsed) = (read(), start.elapsed());
    (result, cores * elapsed.as_secs_f64() - (after - before))
}

/// The number of cores, and the seconds that they have idled or waited for I/O in all.
fn idle(stat: &str) -> (f64, f64) {
    let mut lines = stat.lines().filter(|line| line.starts_with("cpu"));
    let total = lines.next().expect("/proc/stat has no times");
    let ticks: f64 = total.split_whitespace().skip(4).take(2).flat_map(str::parse::<f64>).sum();
    (lines.map(|_| 1.0).sum(), ticks / TICKS_PER_SECOND)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_includes_waiting_for_io() {
        let stat = "cpu  1 2 3 400 50 6 7 8 0 0\ncpu0 1 1 1 200 25 3 3 4 0 0\n\
                    cpu1 0 1 2 200 25 3 4 4 0 0\nintr 9 9 9 9 9 9\n";
        assert_eq!(idle(stat), (2.0, 4.5));
    }
}
