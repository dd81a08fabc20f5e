//! A kernel whose verifier refuses the programs.

use std::fs;

use crate::{
    plumbing::{interceptor::Interceptor, syscall::Syscall},
    xdp_lab,
};

/// `r0 = r9`, which no verifier takes as a first instruction.
const READS_AN_UNSET_REGISTER: [u8; 8] = [0xbf, 0x90, 0, 0, 0, 0, 0, 0];
const CAUSE: &str = "the kernel refuses the program apilb_ingress: R9 !read_ok";

#[test]
fn a_refusal_is_one_line_with_the_log_in_a_file_and_the_doctor_foresees_it() {
    let (lab, kernel) = (xdp_lab(), Interceptor::new(&[Syscall::ProgLoad]));
    kernel.hold(|call| {
        if call.object == "apilb_ingress" {
            call.spoil_program(READS_AN_UNSET_REGISTER);
        }
        false
    });
    let pins = lab.sandbox.path("bpf/lb");
    let doctor =
        kernel.around(|| lab.balancer.apilb(&["doctor", "--pin-dir", pins.to_str().unwrap()]));
    assert!(doctor.code == Some(1) && doctor.stdout.contains(CAUSE), "{doctor:#?}");

    let run = kernel.around(|| lab.balancer.apilb(&["run"]));
    let log = lab.balancer.state_dir().join("verifier.log");
    assert_eq!(run.stderr.lines().count(), 2, "{run:#?}");
    assert!(run.stderr.contains(log.to_str().unwrap()), "{run:#?}");
    run.expect_error(CAUSE);
    assert!(fs::read_to_string(&log).unwrap().contains("r0 = r9"));
    assert!(!pins.exists());

    let _agent = lab.start("services: []");
    assert!(!log.exists());
}
