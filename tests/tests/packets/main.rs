//! Single frames through `BPF_PROG_TEST_RUN`, on the programs and maps of a real agent.
//!
//! Frames are built, and what comes out is judged, by `etherparse`, which shares no code with apilb.

mod frame;
mod rig;

/// Runs each function at both hooks and in both address families.
macro_rules! at_both_hooks {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use testbed::{Family, Wire};

            #[test] fn xdp_v4() { super::$test(Wire::Xdp, Family::V4) }
            #[test] fn xdp_v6() { super::$test(Wire::Xdp, Family::V6) }
            #[test] fn tc_v4() { super::$test(Wire::Tc, Family::V4) }
            #[test] fn tc_v6() { super::$test(Wire::Tc, Family::V6) }
        }
    )*};
}

mod bad_input;
mod commands;
mod fast_path;
mod table;
mod translation;
