//! The check of each scenario's path cannot be forgotten, and it can fail.

use std::{fs, path::Path};

use testbed::MIB;

use crate::any_lab;

#[test]
#[should_panic(expected = "do not fit the carrier Xdp")]
fn a_scenario_fails_if_tc_stands_in_for_xdp() {
    let lab = any_lab();
    let [backend] = lab.add_backends();
    let _agent =
        lab.start(&lab.config(lab.frontend(), &[backend.address], "").replace("xdp", "tc"));
    lab.client.connect(lab.frontend()).assert_echoes(MIB);
}

#[test]
fn no_scenario_makes_an_unchecked_lab() {
    fn visit(directory: &Path) {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                visit(&path);
            } else if !path.ends_with("scenarios/main.rs") {
                let source = fs::read_to_string(&path).unwrap();
                let is_unchecked =
                    ["new", "alone"].iter().any(|it| source.contains(&format!("Lab::{it}(")));
                assert!(!is_unchecked, "{} must take its lab from main.rs", path.display());
            }
        }
    }
    visit(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios"));
}
