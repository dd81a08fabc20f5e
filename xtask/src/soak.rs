//! `cargo xtask test --soak`: the soak scenario alone, for longer than the suite gives it.

use std::time::UNIX_EPOCH;

use anyhow::Result;

use crate::{
    shell::{Run as _, cargo, sudo},
    tools,
};

pub(crate) fn run(length: &str, seed: Option<u64>) -> Result<()> {
    tools::install(&[tools::LAB, tools::TESTS].concat())?;
    cargo("build --locked --workspace --all-targets").run()?;
    let seed = seed.unwrap_or(UNIX_EPOCH.elapsed()?.as_secs());
    // sudo would drop the variables, so the runner sets them.
    let mut runner = Vec::from_iter(sudo("to make network namespaces and load eBPF")?).concat();
    runner.extend(["env".to_owned(), format!("APILB_SOAK={length}"), format!("APILB_SEED={seed}")]);
    cargo("test --locked --workspace --test scenarios --config")
        .arg(format!("target.'cfg(unix)'.runner={runner:?}"))
        .args(["--", "soak::", "--nocapture"])
        .run()
}
