//! The `.charm`: a zip of `deploy/charm`, a manifest and the binary.

use std::{
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
};

use anyhow::Result;
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::{arch::Arch, shell::workspace};

/// The Ubuntu releases whose kernel is new enough.
const BASES: [&str; 2] = ["22.04", "24.04"];

/// Juju refreshes an application only to a local charm of the same name.
const NAMES: [&str; 2] = ["apilb", "kubeapi-load-balancer"];

/// Packs `binary` under each name, and returns the charms' paths.
pub(crate) fn build(binary: &Path, directory: &Path) -> Result<Vec<PathBuf>> {
    let (arch, binary) = (Arch::of(binary)?, fs::read(binary)?);
    let build = |name| {
        let path = directory.join(format!("{name}_{arch}.charm"));
        pack(File::create(&path)?, name, arch, &binary)?;
        Ok(path)
    };
    NAMES.into_iter().map(build).collect()
}

fn pack(out: impl Write + Seek, name: &str, arch: Arch, binary: &[u8]) -> Result<()> {
    let mut zip = ZipWriter::new(out);
    let mut add = |name: &str, mode, bytes: &[u8]| {
        zip.start_file(name, SimpleFileOptions::default().unix_permissions(mode))?;
        anyhow::Ok(zip.write_all(bytes)?)
    };
    let source = workspace().join("deploy/charm");
    let metadata = fs::read_to_string(source.join("metadata.yaml"))?;
    add(
        "metadata.yaml",
        0o644,
        metadata.replacen("name: apilb", &format!("name: {name}"), 1).as_bytes(),
    )?;
    for name in ["actions.yaml", "config.yaml", "lxd-profile.yaml"] {
        add(name, 0o644, &fs::read(source.join(name))?)?;
    }
    let bases = BASES.map(|channel| {
        format!("  - {{name: ubuntu, channel: \"{channel}\", architectures: [{arch}]}}\n")
    });
    add("manifest.yaml", 0o644, format!("bases:\n{}", bases.concat()).as_bytes())?;
    add("dispatch", 0o755, &fs::read(source.join("dispatch"))?)?;
    add("bin/apilb", 0o755, binary)?;
    zip.finish()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, read_to_string};

    use super::*;

    #[test]
    fn the_charm_has_what_juju_reads_and_runs() {
        let mut bytes = Cursor::new(Vec::new());
        pack(&mut bytes, NAMES[1], Arch::Arm64, b"the binary").unwrap();
        let mut charm = zip::ZipArchive::new(bytes).unwrap();
        let expected = [
            ("metadata.yaml", 0o644, "name: kubeapi-load-balancer\n"),
            ("actions.yaml", 0o644, "release-address:"),
            ("config.yaml", 0o644, "ha-cluster-vip:"),
            ("lxd-profile.yaml", 0o644, "security.privileged: \"true\""),
            ("manifest.yaml", 0o644, "channel: \"22.04\", architectures: [arm64]"),
            ("dispatch", 0o755, "bin/apilb\" juju-hook"),
            ("bin/apilb", 0o755, "the binary"),
        ];
        for (name, mode, text) in expected {
            let file = charm.by_name(name).unwrap();
            assert_eq!(file.unix_mode().unwrap() & 0o777, mode, "{name}");
            assert!(read_to_string(file).unwrap().contains(text), "{name}");
        }
    }
}
