//! Builds an apilb whose maps have the next layout version, for the tests to migrate to and back from.

use std::fs;

use anyhow::Result;

use crate::shell::{Run as _, cargo, target_dir};

/// Leaves the binary at `target/next-layout/apilb`. It takes the place of `target/debug/apilb` on
/// the way, so the ordinary build must follow.
pub(crate) fn build() -> Result<()> {
    // With a test among the targets, the dependencies have the features of the ordinary build.
    cargo("build --locked --workspace --bin apilb --test cli --features lb-userspace/next-layout")
        .run()?;
    let directory = target_dir().join("next-layout");
    fs::create_dir_all(&directory)?;
    Ok(fs::rename(target_dir().join("debug/apilb"), directory.join("apilb"))?)
}
