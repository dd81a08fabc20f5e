//! The running agent: its threads, its start and its end.
//!
//! One loop decides, and never waits. Workers do whatever may block, and send it their results.
//! `docs/architecture.md` lists the threads.

mod change;
mod commands;
mod connection_log;
mod context;
mod desired;
mod direct;
mod event;
mod event_loop;
mod half_open;
mod hook_sync;
mod map_sync;
mod network;
mod peer_commands;
mod probes;
mod replicas;
mod resets;
mod services;
mod snapshot;
mod survey;
mod verdicts;
mod view;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use commands::Commands;
use desired::Desired;
use event_loop::Agent;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::{
    runtime::{self, Runtime},
    signal::unix::{Signal, SignalKind, signal},
};

use crate::{
    api::control,
    config::Config,
    datapath::{self, Datapath, Hooks},
    host,
    replication::Requests,
    store::{StateDir, start_error},
    worker::{self, Worker},
};

/// How long a stop waits for a migration or a write to the disk that is under way. Both are safe to cut short.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// What `apilb run` was told, besides the config.
pub(crate) struct Options<'a> {
    /// The file that a reload reads.
    pub config_path: Option<PathBuf>,
    pub state_dir: &'a Path,
    pub pin_dir: &'a Path,
    pub cgroup: Option<&'a Path>,
    /// Where to serve metrics, unless the config says.
    pub default_metrics: Option<SocketAddr>,
    /// Whether any signal that stops the agent removes the datapath.
    pub detach_on_stop: bool,
}

/// What the main thread owns. It is the worker for the hooks, until a job tells it to stop.
struct MainThread {
    hooks: Hooks,
    stop: Option<Stop>,
}

enum Stop {
    Terminate,
    Interrupt,
    FailedStart(anyhow::Error),
}

/// Runs until a signal.
pub(crate) fn run(config: Config, options: Options) -> Result<()> {
    datapath::check_privilege()?;
    let cgroup = options.cgroup.map_or(Ok(0), host::cgroup_id)?;
    let (api_runtime, loop_runtime) = (new_runtime()?, new_runtime()?);
    let state_dir = StateDir::lock(options.state_dir)?;
    let state_path = state_dir.path().to_owned();
    let (mut desired, answers) = Desired::at_start(config, &state_dir)?;
    start_error::clear(&state_path);
    // A signal ends a start whose files block, but none halfway through attaching.
    let signals = Signals::new(&api_runtime)?;
    // Each probe keeps a connection.
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most))?;

    let context = loop_runtime.enter();
    let (hooks, datapath) =
        Datapath::open(options.pin_dir, &state_path, &desired.settings, cgroup)?;
    let (was_adopted, detach_on_stop) = (datapath.was_adopted, options.detach_on_stop);
    let (main_worker, jobs) = Worker::on_this_thread();
    let store = Worker::spawn("store", state_dir);
    let assembled = desired.recover(&datapath.maps, &store).and_then(|()| {
        Agent::new(datapath, hooks.report(), main_worker.clone(), store.clone(), &desired, answers)
    });
    let (agent, reader, peer_requests) = match assembled {
        Ok(parts) => parts,
        Err(error) => return hooks.withdraw().and(Err(error)),
    };
    drop(context);
    let commands = Arc::new(Commands::new(agent.events(), reader, desired, state_path, options));
    worker::spawn("loop", move || loop_runtime.block_on(agent.run()));
    worker::spawn("api", move || {
        let stop = api_runtime.block_on(serve(commands, peer_requests, signals, was_adopted));
        main_worker.submit(|main| main.stop = Some(stop));
        std::thread::sleep(STOP_TIMEOUT);
        let waits = worker::waits_longer_than(Duration::from_secs(1)).join("; ");
        log::error!(
            "stopping with work unfinished, which waits for {waits}; the datapath keeps forwarding"
        );
        log::logger().flush();
        std::process::exit(1);
    });

    let mut main = MainThread { hooks, stop: None };
    let stop = jobs.iter().find_map(|job| {
        job(&mut main);
        main.stop.take()
    });
    match stop {
        Some(Stop::FailedStart(error)) => return main.hooks.withdraw().and(Err(error)),
        _ if detach_on_stop => main.hooks.remove().map(|()| log::info!("detached"))?,
        Some(Stop::Interrupt) if main.hooks.withdraw()? => log::info!("detached"),
        _ => log::info!("stopping; the datapath keeps forwarding until `apilb detach`"),
    }
    store.flush();
    Ok(())
}

fn new_runtime() -> Result<Runtime> {
    Ok(runtime::Builder::new_current_thread().enable_all().build()?)
}

/// Puts the first config into effect, and then serves commands until a signal.
async fn serve(
    commands: Arc<Commands>,
    peer_requests: Requests,
    mut signals: Signals,
    was_adopted: bool,
) -> Stop {
    let handler = commands.clone();
    let started = commands.start().await.and_then(|()| {
        control::serve(commands.state_dir(), move |request, progress| {
            handler.clone().respond(request, progress)
        })
    });
    if let Err(error) = started {
        return Stop::FailedStart(error);
    }
    tokio::spawn(peer_commands::serve(commands.clone(), peer_requests));
    tokio::spawn(commands.clone().forget_deadlines());
    // There may be no service manager to tell.
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    log::info!("ready, with {} datapath", if was_adopted { "the adopted" } else { "a new" });
    loop {
        tokio::select! {
            _ = signals.terminate.recv() => return Stop::Terminate,
            _ = signals.interrupt.recv() => return Stop::Interrupt,
            // The log and the status show a failure.
            _ = signals.hangup.recv() => {
                tokio::spawn(commands.clone().respond(control::Request::Reload, control::Progress::default()));
            }
        }
    }
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    fn new(runtime: &Runtime) -> Result<Self> {
        let _context = runtime.enter();
        let listen = |kind| signal(kind).context("cannot handle signals");
        Ok(Self {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
            hangup: listen(SignalKind::hangup())?,
        })
    }
}
