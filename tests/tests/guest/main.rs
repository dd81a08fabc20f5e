//! What needs the kernels and the hardware of `cargo xtask test --kernel`. Only its guest runs these.

mod verifier;
