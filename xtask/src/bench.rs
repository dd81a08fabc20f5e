//! `cargo xtask bench`: builds and fetches what the chosen measures need, and hands over to the testbed.

use std::iter;

use anyhow::Result;

use crate::{Profile, arch::Arch, guest, released, tools};

pub(crate) fn run(arguments: &[String], profile: Profile) -> Result<()> {
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    tools::install(&[tools::LAB, tools::KUBERNETES, tools::BENCH].concat())?;
    let lab = profile.build_lab()?;
    if arguments.first() == Some(&"failover") {
        return crate::become_lab(&lab, arguments);
    }
    released::build()?;
    if profile == Profile::Release && takes("start", &arguments) {
        released::build_optimised()?;
    }
    let has_guest = Arch::Amd64.is_host() && takes("instructions", &arguments);
    let boot = has_guest.then(|| guest::prepare_for_bench(&lab)).transpose()?;
    let flag = boot.map(|boot| format!("--guest={}", boot.display()));
    crate::become_lab(&lab, iter::once("bench").chain(flag.as_deref()).chain(arguments))
}

/// Whether the testbed will take this measure, given its arguments.
fn takes(measure: &str, arguments: &[&str]) -> bool {
    let words: Vec<_> = arguments.iter().flat_map(|argument| argument.split(['=', ','])).collect();
    let has = |word| words.contains(&word);
    !["--help", "-h", "--path"].into_iter().any(has) && (!has("--only") || has(measure))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_measure_that_is_taken_needs_its_preparation() {
        for (line, is_taken) in [
            ("--rounds 9", true),
            ("--only bulk,start", true),
            ("--only=bulk --only=start", true),
            ("--only bulk", false),
            ("--path direct=192.0.2.11", false),
            ("--help", false),
        ] {
            assert_eq!(takes("start", &line.split(' ').collect::<Vec<_>>()), is_taken, "{line}");
        }
    }
}
