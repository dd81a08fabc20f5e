//! `cargo xtask test --cluster`: makes what the nodes are installed from, and runs the suite.

use anyhow::Result;

use crate::{released, shell::target_dir};

pub(crate) fn test() -> Result<()> {
    released::package(&target_dir().join("cluster")).map(drop)
}
