//! Writes container images as an OCI archive. No container engine is needed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use serde_json::{Value, json};

use crate::{
    arch::Arch,
    shell::{Run as _, command},
};

pub(crate) struct Image {
    /// With its registry and its tag.
    pub name: String,
    /// Plain tar files, the lowest first.
    pub layers: Vec<PathBuf>,
    pub entrypoint: &'static str,
}

/// Packs a directory. The same files always give the same bytes.
pub(crate) fn tar(directory: &Path, archive: &Path) -> Result<()> {
    let mut names =
        fs::read_dir(directory)?.map(|it| Ok(it?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort();
    command("tar")
        .args([
            "--create",
            "--sort=name",
            "--mtime=@0",
            "--owner=0",
            "--group=0",
            "--numeric-owner",
        ])
        .args(["--mode=u=rwX,go=rX", "--file"])
        .arg(archive)
        .arg("--directory")
        .arg(directory)
        .args(names)
        .run()
}

pub(crate) fn write(images: &[Image], arch: Arch, archive: &Path) -> Result<()> {
    let layout = Layout(tempfile::tempdir_in(archive.parent().context("a file has a directory")?)?);
    fs::create_dir_all(layout.path(BLOBS))?;
    let platform = json!({"os": "linux", "architecture": arch.to_string()});
    let (mut manifests, mut for_docker) = (Vec::new(), Vec::new());
    for Image { name, layers, entrypoint } in images {
        let layers = layers.iter().map(|layer| layout.add_file("layer.v1.tar", layer));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let mut config = platform.clone();
        config["config"] = json!({
            "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"],
            "Entrypoint": entrypoint.split_whitespace().collect::<Vec<_>>(),
        });
        let digests: Vec<_> = layers.iter().map(|layer| &layer["digest"]).collect();
        config["rootfs"] = json!({"type": "layers", "diff_ids": digests});
        let config = layout.add("config.v1+json", &config)?;
        let files: Vec<_> = layers.iter().map(file_of).collect();
        for_docker.push(json!({"Config": file_of(&config), "RepoTags": [name], "Layers": files}));

        let kind = "manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type(kind), "config": config, "layers": layers});
        let mut manifest = layout.add(kind, &manifest)?;
        manifest["platform"] = platform.clone();
        manifest["annotations"] =
            json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
        manifests.push(manifest);
    }
    for (name, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        (
            "index.json",
            json!({"schemaVersion": 2, "mediaType": media_type("index.v1+json"), "manifests": manifests}),
        ),
        // `docker load` reads only this, unless it uses containerd's store.
        ("manifest.json", for_docker.into()),
    ] {
        fs::write(layout.path(name), content.to_string())?;
    }
    tar(layout.0.path(), archive)
}

const BLOBS: &str = "blobs/sha256";

struct Layout(tempfile::TempDir);

impl Layout {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Stores a blob, and returns its descriptor.
    fn add_file(&self, kind: &str, file: &Path) -> Result<Value> {
        let line = command("sha256sum").arg(file).read()?;
        let digest = format!("sha256:{}", line.split(' ').next().unwrap_or_default());
        let descriptor = json!({"mediaType": media_type(kind), "digest": digest, "size": file.metadata()?.len()});
        let blob = self.path(&file_of(&descriptor));
        if !blob.exists() {
            fs::copy(file, blob)?;
        }
        Ok(descriptor)
    }

    fn add(&self, kind: &str, content: &Value) -> Result<Value> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, content.to_string())?;
        self.add_file(kind, file.path())
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn file_of(descriptor: &Value) -> String {
    descriptor["digest"].as_str().unwrap_or_default().replacen("sha256:", &format!("{BLOBS}/"), 1)
}
