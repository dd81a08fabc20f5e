//! Shows the guest's console, and judges the run by it.

use std::{
    io::{BufRead as _, BufReader, Write as _},
    process::Child,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};

/// The guest's last line, whether or not the tests passed.
pub(super) const FINISHED: &str = "guest: finished";

const SUMMARY: &str = "test result: ";
/// A guest that prints no line for this long has hung.
const SILENCE: Duration = Duration::from_mins(5);
/// Ctrl-A X. QEMU may be root's, and beyond our signals.
const QUIT: &[u8] = b"\x01x";

/// Waits for the end of QEMU. It is an error unless exactly `expected` tests have passed.
pub(super) fn follow(mut qemu: Child, expected: usize) -> Result<()> {
    let console = BufReader::new(qemu.stdout.take().context("QEMU has no console")?);
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        console.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let (mut tally, mut report) = (Tally::default(), String::new());
    let has_hung = loop {
        match lines.recv_timeout(SILENCE) {
            Ok(line) => {
                let line = String::from_utf8_lossy(&line);
                tally.read(line.trim_end());
                show(line.trim_end(), &mut report);
            }
            Err(error) => break error == RecvTimeoutError::Timeout,
        }
    };
    print!("{report}");
    if has_hung {
        qemu.stdin.as_ref().context("QEMU has no console")?.write_all(QUIT)?;
    }
    let status = qemu.wait()?;
    ensure!(!has_hung, "the guest hung: it printed nothing for {} s", SILENCE.as_secs());
    ensure!(status.success(), "QEMU failed ({status})");
    tally.judge(expected)
}

/// Collects a report of failures and prints it in one piece, since other guests print too.
fn show(line: &str, report: &mut String) {
    if line == "failures:" || !report.is_empty() {
        report.extend([line, "\n"]);
        if line.starts_with(SUMMARY) {
            print!("{}", std::mem::take(report));
        }
    } else if !line.is_empty() {
        println!("{line}");
    }
}

#[derive(Default)]
struct Tally {
    passed: usize,
    finished: bool,
}

impl Tally {
    fn read(&mut self, line: &str) {
        self.finished |= line == FINISHED;
        let summary = line.strip_prefix(SUMMARY).and_then(|rest| rest.split(' ').nth(1));
        self.passed += summary.and_then(|passed| passed.parse().ok()).unwrap_or(0);
    }

    fn judge(&self, expected: usize) -> Result<()> {
        ensure!(self.finished, "the guest stopped before the end of the tests");
        ensure!(
            self.passed == expected,
            "only {} of a guest's {expected} tests passed",
            self.passed
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREE_PASSED: &str = "test result: ok. 3 passed; 0 failed; 0 ignored";

    fn passes(console: &[&str], expected: usize) -> bool {
        let mut tally = Tally::default();
        for line in console {
            tally.read(line);
        }
        tally.judge(expected).is_ok()
    }

    #[test]
    fn a_run_passes_only_with_every_test_and_an_orderly_end() {
        assert!(passes(&[THREE_PASSED, THREE_PASSED, FINISHED], 6));
        assert!(!passes(&[THREE_PASSED, "Segmentation fault", FINISHED], 6));
        assert!(!passes(&["test result: FAILED. 2 passed; 1 failed; 0 ignored", FINISHED], 3));
        assert!(!passes(&[THREE_PASSED, "Kernel panic - not syncing"], 3));
        assert!(!passes(&[FINISHED], 3));
    }
}
