//! The command line's definition. The files beside it hold what each command does.

mod change;
mod connections;
mod doctor;
mod drain;
mod files;
mod filter;
mod init;
mod lifecycle;
mod logging;
mod manual;
mod output;
mod rebalance;
mod status;
mod trace;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use clap::{Args, Parser, Subcommand};

use crate::{
    config::{BackendAddress, Frontend, Name},
    error, juju, store, vip,
};

/// A load balancer for Kubernetes apiservers that runs in XDP.
#[derive(Parser)]
#[command(name = "apilb", version)]
struct Cli {
    /// Holds the lock, the control socket and the applied services
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        env = "APILB_STATE_DIR",
        default_value = store::DEFAULT_STATE_DIR
    )]
    state_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a first config and a key, the same for all nodes, and say what to do next
    ///
    /// It overwrites nothing, other than the empty config that the package installs.
    Init(init::Init),
    /// Run the agent in the foreground
    ///
    /// With neither --config nor --frontend, it starts with the services that were last applied.
    /// SIGTERM leaves the datapath forwarding. Ctrl-C detaches it, unless it was adopted.
    Run(Run),
    /// Float the config's `vip` between its `peers`, by running keepalived in the foreground
    ///
    /// A node takes the VIP only while its agent is ready, and gives it up when this command ends.
    /// It reads the config again when the agent has, and on SIGHUP.
    Vip(Vip),
    /// Show services, backends and the datapath
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show it anew each second, with rates
        #[arg(long)]
        watch: bool,
        /// Show this node and every peer in one table
        #[arg(long, conflicts_with = "watch")]
        peers: bool,
    },
    /// List connections, and so which client is behind a NAT address and port
    Connections {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Also those in their handshake, and those that have just ended
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        filter: filter::Filter,
    },
    /// Show packets before and after translation, which tcpdump cannot see
    Trace(trace::Trace),
    /// Exit with 0 if this node can serve, for keepalived or BIRD
    Ready {
        /// A service that must have a usable backend [default: any one]
        #[arg(long, value_name = "NAME")]
        service: Vec<Name>,
    },
    /// Validate a config file, without privilege
    Check {
        /// Print the config with every default filled in
        #[arg(long)]
        print: bool,
        /// The file, or - for standard input
        file: PathBuf,
    },
    /// Examine this host and the backends, and say how to fix what is wrong
    ///
    /// Without --config, it examines the running agent's services and settings, or else the
    /// services that were last applied. It changes nothing, and fails only if it finds an error.
    Doctor(Doctor),
    /// Turn an haproxy.cfg or an nginx config into ours, and list what cannot be carried over
    Import {
        /// The file, or - for standard input
        file: PathBuf,
    },
    /// Make the agent read its config file again
    Reload,
    /// Replace all services of one source with those in a file
    Apply {
        /// The owner of the services; `config` is reserved
        #[arg(long, value_name = "NAME")]
        source: Name,
        /// With `juju show-unit` output: an address to balance on [default: every address]
        #[arg(long, value_name = "ADDR")]
        frontend_address: Vec<IpAddr>,
        /// A config file or the output of `juju show-unit`; - for standard input
        file: PathBuf,
    },
    /// Stop giving a backend new connections, also after a restart
    Drain(drain::Drain),
    /// Give a drained backend new connections again
    Undrain(drain::Target),
    /// Reset the fewest connections that even the backends out
    ///
    /// Their clients connect again, and get the backends that have fewest. Ctrl-C stops it.
    Rebalance(rebalance::Rebalance),
    /// With the agent stopped, remove everything that apilb put in the kernel
    Detach(PinDir),
    /// With the agent stopped, move the pinned maps to an older release's layout
    ///
    /// Connections go on, and the older apilb can then take them over.
    Downgrade {
        /// The layout version that the older apilb names when it refuses the pins
        #[arg(long, value_name = "VERSION")]
        layout: u32,
        #[command(flatten)]
        pins: PinDir,
    },
    /// Print the script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man {
        /// Write it, and one for each command, to this directory instead
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Handle the Juju hook that the environment names
    JujuHook {
        #[command(flatten)]
        pins: PinDir,
        /// Where the install hook finds /usr/local and /etc
        #[arg(long, value_name = "DIR", default_value = "/")]
        root: PathBuf,
    },
    /// Exit with 0 if this Juju unit serves all that was granted, for Pacemaker
    JujuReady {
        /// How long to wait for that, so that a restart of the agent moves no VIP
        #[arg(long, value_name = "TIME", default_value = "15s", value_parser = duration)]
        patience: Duration,
    },
}

#[derive(Args)]
struct PinDir {
    /// Where maps and links are pinned, on a BPF filesystem
    #[arg(long, value_name = "DIR", env = "APILB_PIN_DIR", default_value = "/sys/fs/bpf/apilb")]
    pin_dir: PathBuf,
}

#[derive(Args)]
struct Vip {
    /// The config file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// What to do if the config has no `vip`
    #[arg(long, value_name = "ACTION", default_value = "fail")]
    if_unset: vip::IfUnset,
    #[command(flatten)]
    pins: PinDir,
}

#[derive(Args)]
struct Doctor {
    /// The config file to examine
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pins: PinDir,
}

#[derive(Args)]
struct Run {
    /// The config file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["frontend", "backend"])]
    config: Option<PathBuf>,
    /// Where clients connect; :PORT means every address
    #[arg(long, value_name = "ADDR:PORT", num_args = 1.., requires = "backend")]
    frontend: Vec<Frontend>,
    /// An apiserver
    #[arg(long, value_name = "ADDR:PORT", num_args = 1.., requires = "frontend")]
    backend: Vec<BackendAddress>,
    #[command(flatten)]
    pins: PinDir,
    /// The processes that count as this host's own clients [default: all]
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,
    /// Where to serve /metrics, /livez and /readyz, unless the config says
    #[arg(long, value_name = "ADDR:PORT")]
    metrics: Option<SocketAddr>,
    /// Remove the datapath when a signal stops the agent, as a deleted pod should
    #[arg(long)]
    detach_on_stop: bool,
    /// How the log on standard error is written
    #[arg(long, value_name = "FORMAT", env = "APILB_LOG_FORMAT", default_value = "text")]
    log_format: logging::Format,
}

/// Runs the command that the process was started with: 0 if done, 1 if failed, 2 on wrong usage.
pub fn main() -> ExitCode {
    let Cli { state_dir, command } = Cli::parse();
    match &command {
        Command::Run(run) => logging::start_for_agent(run.log_format),
        _ => logging::start(),
    }
    let result = match command {
        Command::Init(arguments) => init::init(&arguments),
        Command::Vip(Vip { config, if_unset, pins }) => block_on(vip::run(&vip::Options {
            config: &config,
            state_dir: &state_dir,
            pin_dir: &pins.pin_dir,
            if_unset,
        })),
        Command::Run(arguments) => lifecycle::run(arguments, &state_dir),
        Command::Status { json, peers: true, .. } => status::peers::show(&state_dir, json),
        Command::Status { json, watch: false, .. } => status::status(&state_dir, json),
        Command::Status { json, watch: true, .. } => status::watch(&state_dir, json),
        Command::Connections { json, all, filter } => {
            connections::list(&state_dir, &filter, all, json)
        }
        Command::Trace(arguments) => block_on(trace::trace(&arguments, &state_dir)),
        Command::Ready { service } => status::ready(&state_dir, &service),
        Command::Check { file, print } => files::check(&file, print),
        Command::Doctor(arguments) => doctor::doctor(&arguments, &state_dir),
        Command::Import { file } => files::import(&file),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { out } => manual::man(out.as_deref()),
        Command::Reload => change::reload(&state_dir),
        Command::Apply { source, frontend_address, file } => {
            change::apply(&state_dir, source, &frontend_address, &file)
        }
        Command::JujuHook { pins, root } => {
            juju::hook(&juju::Paths { state_dir, pin_dir: pins.pin_dir, root })
        }
        Command::JujuReady { patience } => juju::readiness::wait(&state_dir, patience),
        Command::Drain(arguments) => drain::drain(&state_dir, &arguments),
        Command::Undrain(target) => drain::undrain(&state_dir, &target),
        Command::Rebalance(arguments) => rebalance::rebalance(&state_dir, &arguments),
        Command::Detach(PinDir { pin_dir }) => lifecycle::detach(&state_dir, &pin_dir),
        Command::Downgrade { layout, pins } => {
            lifecycle::downgrade(&state_dir, &pins.pin_dir, layout)
        }
    };
    log::logger().flush();
    result.map_or_else(
        |error| {
            let (cause, advice) = error::split(&error);
            eprintln!("error: {}", error::printable(&cause));
            if let Some(advice) = advice {
                eprintln!("  help: {}", error::printable(&advice));
            }
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Reads a flag's duration, which may be 0.
fn duration(text: &str) -> Result<Duration, String> {
    let duration =
        humantime::parse_duration(text).ok().filter(|&time| time <= Duration::from_hours(24 * 365));
    duration.ok_or_else(|| {
        "it is not a duration with a unit, such as 30s or 5m, of up to a year".to_owned()
    })
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A DNS look-up cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}
