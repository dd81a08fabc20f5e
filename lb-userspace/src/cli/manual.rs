//! Commands that describe the command line itself.

use std::path::Path;

use anyhow::{Context as _, Result};
use clap::CommandFactory as _;
use clap_complete::Shell;
use clap_mangen::Man;

use super::{Cli, output::print};

pub(super) fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "apilb", &mut script);
    print(String::from_utf8(script)?.trim_end())
}

pub(super) fn man(directory: Option<&Path>) -> Result<()> {
    if let Some(directory) = directory {
        return clap_mangen::generate_to(Cli::command(), directory)
            .with_context(|| format!("cannot write to {}", directory.display()));
    }
    let mut page = Vec::new();
    Man::new(Cli::command()).render(&mut page)?;
    print(String::from_utf8(page)?.trim_end())
}
