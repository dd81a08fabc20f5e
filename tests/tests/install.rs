//! The binary that `cargo xtask test --install` has installed.

use std::{fs, process::Command};

use testbed::{Agent, Family, Lab, MIB, Wire, sibling};

#[test]
fn it_balances_outside_the_checkout() {
    let installed = sibling("lab").with_file_name("../install/bin/apilb");
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let ([backend], copy) = (lab.add_backends(), tempfile::tempdir().unwrap());
    fs::copy(installed, copy.path().join("apilb"))
        .expect("nothing is installed; `cargo xtask test --install` does that");
    let config =
        lab.sandbox.write("apilb.yaml", &lab.config(lab.frontend(), &[backend.address], ""));
    let mut run = Command::new(copy.path().join("apilb"));
    run.args(lab.balancer.apilb_command(&["run", "--config", &config]).get_args())
        .current_dir(&copy);
    let agent = Agent::start_by(&lab.balancer, &mut run);
    lab.client.connect(lab.frontend()).assert_echoes(MIB);
    lab.assert_hook_carried(&agent);
}
