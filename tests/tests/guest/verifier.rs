//! An older verifier walks more paths, and a small change can multiply them.

use std::{fs, io::Write as _, path::PathBuf};

use aya::programs::loaded_programs;
use testbed::{Family, Lab, Wire};

/// The verifier gives up after this many instructions.
const LIMIT: u32 = 1_000_000;

/// Prints the verifier's log, if an agent left one.
struct ShowsLog(PathBuf);

impl Drop for ShowsLog {
    fn drop(&mut self) {
        eprint!("{}", fs::read_to_string(&self.0).unwrap_or_default());
    }
}

#[test]
fn each_program_takes_under_half_of_the_limit() {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let _log = ShowsLog(lab.balancer.state_dir().join("verifier.log"));
    let agent = lab.start(&lab.config_of(""));
    let status = agent.status();
    let programs = status["programs"].as_object().unwrap();
    assert!(programs.contains_key("apilb_xdp"), "{programs:?}");
    for (name, id) in programs {
        let info = loaded_programs().flatten().find(|info| *id == info.id()).unwrap();
        let walked = info.verified_instruction_count().expect("Linux 5.16 added this count");
        // Past the capture of output, so that a run that passes shows the margin too.
        writeln!(std::io::stderr(), "{name}: {walked} instructions verified").unwrap();
        assert!(walked < LIMIT / 2, "{name} takes {walked} of {LIMIT} instructions");
    }
}
