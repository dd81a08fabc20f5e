//! The container image: apilb, Debian's keepalived, the libraries that they load, and no shell.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};

use super::{Base, Root, Source};
use crate::{
    cross,
    oci::{self, Image},
    shell::{Run as _, workspace},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const KEEPALIVED: &str = "usr/sbin/keepalived";
const CERTIFICATES: &str = "usr/share/ca-certificates/mozilla";

/// Packs `binary` into `directory`, and returns the archive.
pub(crate) fn build(binary: &Path, base: &Base, directory: &Path) -> Result<PathBuf> {
    let staging = tempfile::tempdir_in(directory)?;
    let [system, own] = ["system", "apilb"].map(|name| staging.path().join(name));
    let source = Source { path: workspace(), version: VERSION };
    // Two layers, so that an upgrade of apilb alone fetches little.
    add_system(&Root(&system, source), binary, base)?;
    let root = Root(&own, source);
    root.add_binary(binary, base.arch)?;
    root.add_docs(["LICENSE-MIT", "LICENSE-APACHE"])?;
    let pack = |tree: PathBuf| {
        oci::tar(&tree, &tree.with_extension("tar")).map(|()| tree.with_extension("tar"))
    };
    let image = Image {
        name: format!("localhost/apilb:{VERSION}"),
        layers: vec![pack(system)?, pack(own)?],
        entrypoint: "/usr/bin/apilb",
    };
    let archive = directory.join(format!("apilb_{VERSION}_{}.oci.tar", base.arch));
    oci::write(&[image], base.arch, &archive).map(|()| archive)
}

fn add_system(root: &Root, binary: &Path, base: &Base) -> Result<()> {
    // A scanner finds each package's version where Debian's distroless images have it.
    let credit = |file: &Path| {
        let (package, control) = base.owner(file)?;
        let copyright = format!("usr/share/doc/{package}/copyright");
        root.copy(base.root().join(&copyright), &copyright)?;
        root.write(&format!("var/lib/dpkg/status.d/{package}"), control, 0o644)
    };
    let take = |file: &Path, to: &str| root.copy(file, to).and_then(|()| credit(file));
    for name in [KEEPALIVED, base.arch.loader(), "usr/lib/os-release"] {
        take(&base.root().join(name), name)?;
    }
    root.copy(base.root().join("usr/share/common-licenses"), "usr/share/common-licenses")?;
    for library in libraries(vec![binary.to_owned(), base.root().join(KEEPALIVED)], base)? {
        let name = library.file_name().context("a library has a name")?.display();
        take(&library, &format!("usr/lib/{}/{name}", base.arch.triplet()))?;
    }
    let certificates = fs::read_dir(base.root().join(CERTIFICATES))?.map(|it| Ok(it?.path()));
    let certificates = certificates.collect::<Result<BTreeSet<_>>>()?;
    credit(certificates.first().context("Debian has no CAs")?)?;
    let bundle = certificates.iter().map(fs::read_to_string).collect::<Result<Vec<_>, _>>()?;
    root.write("etc/ssl/certs/ca-certificates.crt", bundle.join("\n"), 0o644)?;
    root.write("etc/nsswitch.conf", "hosts: files dns\n", 0o644)?;
    root.write("etc/passwd", "root:x:0:0::/:\n", 0o644)?;
    root.write("etc/group", "root:x:0:\n", 0o644)
}

/// All that the programs load at their start.
fn libraries(mut programs: Vec<PathBuf>, base: &Base) -> Result<BTreeSet<PathBuf>> {
    let mut found = BTreeSet::new();
    while let Some(program) = programs.pop() {
        let headers =
            cross::binutil(base.arch, "objdump").arg("--private-headers").arg(&program).read()?;
        for name in
            headers.lines().filter_map(|line| line.trim().strip_prefix("NEEDED")).map(str::trim)
        {
            let library =
                base.library_dirs().into_iter().map(|it| it.join(name)).find(|it| it.exists());
            let library = library.with_context(|| {
                format!("{} needs {name}, which no fetched package has", program.display())
            })?;
            if found.insert(library.clone()) {
                programs.push(library);
            }
        }
    }
    Ok(found)
}
