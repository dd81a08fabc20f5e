//! Container images, as an archive that containerd imports. No container engine is needed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use serde_json::json;

use crate::{
    arch::Arch,
    shell::{Run as _, command},
};

/// The base layer, and at most one more program.
pub(super) struct Image {
    pub tag: String,
    /// It goes to `/usr/local/bin`, where kubeadm expects kube-proxy.
    pub program: Option<PathBuf>,
    pub entrypoint: &'static str,
}

impl Image {
    pub(super) fn of(tag: &str, program: PathBuf) -> Self {
        Self { tag: tag.into(), program: Some(program), entrypoint: "" }
    }
}

/// Writes `archive` in the format of `docker save`.
pub(super) fn write(images: &[Image], base: &Path, archive: &Path) -> Result<()> {
    let staging = tempfile::tempdir_in(archive.parent().context("a file has a directory")?)?;
    let path = |name: &str| staging.path().join(name);
    fs::copy(base, path("base.tar"))?;
    let (base_digest, mut manifest) = (digest(base)?, Vec::new());
    for (number, image) in images.iter().enumerate() {
        let (mut layers, mut digests) = (vec!["base.tar".to_owned()], vec![base_digest.clone()]);
        if let Some(program) = &image.program {
            let layer = format!("{number}.tar");
            command("tar")
                .args(["--create", "--dereference", "--owner=0", "--group=0", "--absolute-names"])
                .args(["--transform", "s,.*/,usr/local/bin/,", "--file"])
                .args([&path(&layer), program])
                .run()?;
            digests.push(digest(&path(&layer))?);
            layers.push(layer);
        }
        let config = json!({
            "os": "linux",
            "architecture": Arch::host()?.to_string(),
            "config": {
                "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"],
                "Entrypoint": image.entrypoint.split_whitespace().collect::<Vec<_>>(),
            },
            "rootfs": {"type": "layers", "diff_ids": digests},
        });
        let name = format!("{number}.json");
        fs::write(path(&name), config.to_string())?;
        manifest.push(json!({"Config": name, "RepoTags": [image.tag], "Layers": layers}));
    }
    fs::write(path("manifest.json"), serde_json::to_string(&manifest)?)?;
    command("tar").args(["--create", "--file"]).arg(archive).arg(".").current_dir(&staging).run()
}

fn digest(file: &Path) -> Result<String> {
    let line = command("sha256sum").arg(file).read()?;
    Ok(format!("sha256:{}", line.split(' ').next().unwrap_or_default()))
}
