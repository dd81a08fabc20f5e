//! `apilb init`: writes a first config and a key, and says what to do with them.

mod layout;

use std::{
    fs::{self, OpenOptions},
    io::Write as _,
    os::unix::fs::OpenOptionsExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use clap::{ArgGroup, Args};
use layout::Layout;

use super::{block_on, output::done};
use crate::{
    config::{BackendAddress, Config, HostAddress, Port},
    error, host,
    replication::Key,
    store::{PEER_KEY, PRIVATE},
    vip,
};

const DIRECTORY: &str = "/etc/apilb";
const CONFIG: &str = "apilb.yaml";
/// The config that the `.deb` installs, so that the agent can start before it has any service.
const PLACEHOLDER: &str = include_str!("../../../../deploy/debian/apilb.yaml");

#[derive(Args)]
#[command(group(ArgGroup::new("layout").required(true).args(["vip", "worker"])))]
pub(super) struct Init {
    /// A free address of the nodes' subnet, for clients to connect to
    #[arg(long, value_name = "ADDR", num_args = 1.., value_delimiter = ',', requires = "node")]
    vip: Vec<HostAddress>,
    /// Write the config of a cluster with no VIP, whose nodes each use their own 127.0.0.1
    #[arg(long)]
    worker: bool,
    /// The address of a control-plane node; with --vip, of every node that runs apilb
    #[arg(long, value_name = "ADDR", num_args = 1.., value_delimiter = ',', required_unless_present = "backend")]
    node: Vec<HostAddress>,
    /// An apiserver [default: port 6443 of each node]
    #[arg(long, value_name = "ADDR:PORT", num_args = 1.., value_delimiter = ',')]
    backend: Vec<BackendAddress>,
    /// The port that clients connect to [default: 6443, or 7445 with --worker]
    #[arg(long)]
    port: Option<Port>,
    /// The nodes' credentials, which need not exist yet [default: none, or the kubelet's with --worker]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to write the files
    #[arg(long, value_name = "DIR", default_value = DIRECTORY)]
    out: PathBuf,
}

pub(super) fn init(arguments: &Init) -> Result<()> {
    let (layout, out) = (Layout::of(arguments)?, &arguments.out);
    let (text, config_path, key_path) = (layout.config(), out.join(CONFIG), out.join(PEER_KEY));
    let config = Config::parse(&text, out).context("the arguments make no valid config")?;
    let is_placeholder = fs::read_to_string(&config_path).is_ok_and(|text| text == PLACEHOLDER);
    if config_path.symlink_metadata().is_ok() && !is_placeholder {
        return Err(error::with_help(
            format!("{} exists, and `init` overwrites nothing", config_path.display()),
            "move it away, or write to another directory with --out",
        ));
    }
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let (mut files, mut summary) =
        (vec![config_path.clone()], format!("Wrote {}", config_path.display()));
    if layout.has_vip() {
        if key_path.symlink_metadata().is_ok() {
            Key::read(&key_path)?;
            summary = format!("{summary}, and kept the key {}", key_path.display());
        } else {
            create(&key_path, &(Key::new_secret()? + "\n"), PRIVATE)?;
            summary = format!("{summary} and the secret key {}", key_path.display());
        }
        files.push(key_path);
    }
    if is_placeholder {
        fs::remove_file(&config_path)
            .with_context(|| format!("cannot write {}", config_path.display()))?;
    }
    create(&config_path, &text, 0o644)?;

    // The files may be for other hosts, so this one's state matters only if it is a node.
    let own: Vec<_> = host::subnets()?.iter().map(ipnet::IpNet::addr).collect();
    let is_in_place = std::path::absolute(out)? == Path::new(DIRECTORY);
    let mut warnings = config.all_warnings();
    if layout.nodes.iter().any(|node| own.contains(node)) {
        warnings
            .extend(block_on(vip::check(&config.settings)).err().map(|error| error.to_string()));
    }
    let has_files = |node: &_| is_in_place && own.contains(node);
    done(warnings, format!("{summary}.\n\n{}", layout.steps(&files, has_files)))
}

fn create(path: &Path, text: &str, mode: u32) -> Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
        .with_context(|| format!("cannot write {}", path.display()))
}
