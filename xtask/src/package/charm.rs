//! The `.charm`: a zip of `deploy/charm`, a manifest and the binary.

use std::{
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
};

use anyhow::Result;
use zip::{ZipWriter, write::SimpleFileOptions};

use super::architecture;
use crate::shell::workspace;

/// The Ubuntu releases whose kernel is new enough.
const BASES: [&str; 2] = ["22.04", "24.04"];

/// Packs `binary`, and returns the charm's path.
pub(crate) fn build(binary: &Path, directory: &Path) -> Result<PathBuf> {
    let path = directory.join(format!("apilb_{}.charm", architecture()?));
    pack(File::create(&path)?, &fs::read(binary)?)?;
    Ok(path)
}

fn pack(out: impl Write + Seek, binary: &[u8]) -> Result<()> {
    let mut zip = ZipWriter::new(out);
    let mut add = |name: &str, mode, bytes: &[u8]| {
        zip.start_file(name, SimpleFileOptions::default().unix_permissions(mode))?;
        anyhow::Ok(zip.write_all(bytes)?)
    };
    let source = workspace().join("deploy/charm");
    for name in ["metadata.yaml", "config.yaml", "lxd-profile.yaml"] {
        add(name, 0o644, &fs::read(source.join(name))?)?;
    }
    let architecture = architecture()?;
    let bases = BASES.map(|channel| {
        format!("  - {{name: ubuntu, channel: \"{channel}\", architectures: [{architecture}]}}\n")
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
        pack(&mut bytes, b"the binary").unwrap();
        let mut charm = zip::ZipArchive::new(bytes).unwrap();
        let expected = [
            ("metadata.yaml", 0o644, "lb-consumers:"),
            ("config.yaml", 0o644, "ha-cluster-vip:"),
            ("lxd-profile.yaml", 0o644, "security.privileged: \"true\""),
            ("manifest.yaml", 0o644, "channel: \"22.04\""),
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
