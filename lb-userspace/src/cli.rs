//! The command line.

use std::{
    fmt::Display,
    io::{self, Write as _},
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use clap::{Args, Parser, Subcommand};

use crate::{
    agent,
    config::{BackendAddress, Config, Frontend, Name, Settings},
    control::{self, Request},
    datapath, help,
    input::Input,
    juju,
    status::Status,
};

/// A load balancer for Kubernetes apiservers that runs in XDP.
#[derive(Parser)]
#[command(name = "apilb", version)]
struct Cli {
    /// Holds the lock, the control socket and the applied services
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/apilb")]
    state_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent in the foreground
    ///
    /// With neither --config nor --frontend, it starts with the services that were last applied.
    /// SIGTERM leaves the datapath forwarding. Ctrl-C detaches it, unless it was adopted.
    Run(Run),
    /// Show services, backends and the datapath
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Validate a config file, without privilege
    Check {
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
    Drain {
        /// The backend, as `status` shows it
        #[arg(value_name = "ADDR:PORT")]
        backend: SocketAddr,
        /// Show the count of its connections until there is none
        #[arg(long)]
        wait: bool,
    },
    /// Give a drained backend new connections again
    Undrain {
        /// The backend, as `status` shows it
        #[arg(value_name = "ADDR:PORT")]
        backend: SocketAddr,
    },
    /// With the agent stopped, remove everything that apilb put in the kernel
    Detach(PinDir),
    /// Handle the Juju hook that the environment names
    JujuHook {
        #[command(flatten)]
        pins: PinDir,
        /// Where the install hook finds /usr/local and /etc
        #[arg(long, value_name = "DIR", default_value = "/")]
        root: PathBuf,
    },
}

#[derive(Args)]
struct PinDir {
    /// Where maps and links are pinned, on a BPF filesystem
    #[arg(long, value_name = "DIR", default_value = "/sys/fs/bpf/apilb")]
    pin_dir: PathBuf,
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
}

/// Runs the command that the process was started with: 0 if done, 1 if failed, 2 on wrong usage.
pub fn main() -> ExitCode {
    let Cli { state_dir, command } = Cli::parse();
    start_logging();
    let result = match command {
        Command::Run(arguments) => run(arguments, &state_dir),
        Command::Status { json } => status(&state_dir, json),
        Command::Check { file } => check(&file),
        Command::Reload => control::call(&state_dir, &Request::Reload)
            .and_then(|warnings| done(warnings, "reloaded")),
        Command::Apply { source, frontend_address, file } => {
            apply(&state_dir, source, &frontend_address, &file)
        }
        Command::JujuHook { pins, root } => {
            juju::hook(&juju::Paths { state_dir, pin_dir: pins.pin_dir, root })
        }
        Command::Drain { backend, wait } => drain(&state_dir, backend, wait),
        Command::Undrain { backend } => {
            control::call(&state_dir, &Request::Drain { backend, draining: false })
                .and_then(|warnings| done(warnings, format!("{backend} is no longer draining")))
        }
        Command::Detach(PinDir { pin_dir }) => detach(&state_dir, &pin_dir),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn start_logging() {
    // The netlink crates warn of every attribute that is newer than they are.
    env_logger::Builder::from_env(
        env_logger::Env::new().filter_or("APILB_LOG", "error,lb_userspace=info,lb_ebpf=info"),
    )
    .format_target(false)
    .format_timestamp_millis()
    .init();
}

fn run(Run { config: path, frontend, backend, pins, cgroup }: Run, state_dir: &Path) -> Result<()> {
    let config = match &path {
        Some(path) => Config::load(path)?,
        None if frontend.is_empty() => Config::default(),
        None => Config::single(frontend, backend)?,
    };
    let reloadable = path.filter(|path| path != Path::new("-"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(agent::run(
        config,
        reloadable,
        state_dir,
        &pins.pin_dir,
        cgroup.as_deref(),
    ));
    // A DNS look-up cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn status(state_dir: &Path, json: bool) -> Result<()> {
    let status: Status = control::call(state_dir, &Request::Status)?;
    print(if json {
        serde_json::to_string_pretty(&status)?
    } else {
        status.to_string().trim_end().to_owned()
    })?;
    if status.interfaces.is_empty() && !status.services.is_empty() {
        return Err(help::error(
            "the agent is on no interface, so it forwards nothing",
            "name one in `interfaces`",
        ));
    }
    Ok(())
}

fn check(file: &Path) -> Result<()> {
    let config = Config::load(file)?;
    let services = config.services.as_deref().unwrap_or_default();
    let frontends = count(services.iter().map(|service| service.frontends.len()).sum(), "frontend");
    let backends = count(services.iter().map(|service| service.backends.len()).sum(), "backend");
    done(
        config.all_warnings(),
        format!("valid: {}, {frontends}, {backends}", count(services.len(), "service")),
    )
}

fn apply(state_dir: &Path, source: Name, addresses: &[IpAddr], file: &Path) -> Result<()> {
    let input = Input::read(file)?;
    let (services, mut warnings) = if let Some(shown) = juju::show_unit::read(&input, addresses)? {
        shown
    } else {
        ensure!(
            addresses.is_empty(),
            "--frontend-address is only for the output of `juju show-unit`"
        );
        let config = Config::read(&input)?;
        let Some(services) = config.services else {
            bail!(help::error(
                "the file has no `services`",
                "to remove all services of the source, write `services: []`"
            ));
        };
        let ignored = (config.settings != Settings::default())
            .then_some("`apply` takes only `services` from the file");
        (services, ignored.into_iter().map(str::to_owned).collect())
    };
    let message = format!("source `{source}` now has {}", count(services.len(), "service"));
    warnings.extend(control::call::<Vec<String>>(
        state_dir,
        &Request::Apply { source, services, peers: Vec::new() },
    )?);
    done(warnings, message)
}

fn drain(state_dir: &Path, backend: SocketAddr, wait: bool) -> Result<()> {
    done(
        control::call(state_dir, &Request::Drain { backend, draining: true })?,
        format!("{backend} is draining"),
    )?;
    let mut shown = None;
    loop {
        let left = control::call::<Status>(state_dir, &Request::Status)?.connections_to(backend);
        if shown.replace(left) != Some(left) {
            print(format!("{} left", count(left as usize, "connection")))?;
        }
        if left == 0 || !wait {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

fn detach(state_dir: &Path, pin_dir: &Path) -> Result<()> {
    if datapath::detach(pin_dir, state_dir)? {
        print("detached")
    } else {
        print(format!("nothing to detach in {}", pin_dir.display()))
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn done(warnings: Vec<String>, message: impl Display) -> Result<()> {
    for warning in warnings {
        eprintln!("warning: {warning}");
    }
    print(message)
}

/// Like `println!`, but a reader such as `head` may stop early.
fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
