//! The `apilb` binary.

fn main() -> std::process::ExitCode {
    lb_userspace::main()
}
