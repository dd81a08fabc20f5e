//! Gets at the files of Debian packages without installing them.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::shell::{Run as _, command, tools_dir};

/// What this `apt-get` would install for `packages`, with their dependencies.
pub(crate) fn missing(mut apt_get: Command, packages: &[&str]) -> Result<Vec<String>> {
    let simulation =
        apt_get.args(["install", "--simulate", "--no-install-recommends"]).args(packages).read()?;
    let names = simulation.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    Ok(names.map(str::to_owned).collect())
}

/// Downloads `packages` with this `apt-get`, and puts their files below `root`.
pub(crate) fn fetch(apt_get: Command, packages: &[String], root: &Path) -> Result<()> {
    fs::create_dir_all(tools_dir())?;
    let directory = tempfile::tempdir_in(tools_dir())?;
    download(apt_get, packages, directory.path())?.iter().try_for_each(|deb| extract(deb, root))
}

/// Downloads `packages` into an empty directory, and returns the files.
pub(crate) fn download(
    mut apt_get: Command,
    packages: &[String],
    directory: &Path,
) -> Result<Vec<PathBuf>> {
    apt_get.args(["download", "-qq"]).args(packages).current_dir(directory).run()?;
    fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

/// Puts the files of a `.deb` below `root`.
pub(crate) fn extract(deb: &Path, root: &Path) -> Result<()> {
    command("dpkg-deb").arg("--extract").args([deb, root]).run()
}
