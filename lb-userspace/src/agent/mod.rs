//! The running agent. One task owns the state, and everything else sends it events.

mod connection_log;
mod desired;
mod losses;
mod replicas;
mod report;
mod state;

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result};
use desired::Desired;
use futures_util::{FutureExt as _, Stream, StreamExt as _};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use state::Agent;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
    time::{Instant, MissedTickBehavior},
};

use crate::{
    agent::connection_log::Log,
    api::{
        control::{self, Call, Request},
        web::Question,
    },
    config::Config,
    datapath::{self, Datapath, Effort, Events},
    discovery::Discovery,
    health::{Monitor, Report},
    host::{self, Change, Netlink},
    model::sources::{self, Sources},
    plan::{self, Plan},
    replication::{PeerEvent, Peers},
    store::StateDir,
};

/// How long the start waits for first probes, so that first connections go to backends that work.
const FIRST_PROBES: Duration = Duration::from_millis(500);
/// How long changes of the host's network are gathered, since they come in bursts.
const TOPOLOGY_DELAY: Duration = Duration::from_millis(20);
/// How often a backend that leaves its probe unanswered is judged again.
const VIGIL: Duration = Duration::from_millis(50);
/// How often the table is swept, the hooks are checked, and a failed update is tried again.
const HOUSEKEEPING: Duration = Duration::from_secs(1);

/// Runs until a signal. `config_path` is the file that a reload reads.
pub async fn run(
    config: Config,
    config_path: Option<PathBuf>,
    state_dir: &Path,
    pin_dir: &Path,
    cgroup: Option<&Path>,
    default_metrics: Option<SocketAddr>,
) -> Result<()> {
    datapath::check_privilege()?;
    let cgroup = cgroup.map_or(Ok(0), host::cgroup_id)?;
    // First, so that no signal can end the process halfway through attaching.
    let signals = Signals::new()?;
    let state_dir = StateDir::lock(state_dir)?;
    let desired = initial(config, &state_dir)?;
    let discovery = Discovery::new(state_dir.load_answers()?);
    let (netlink, changes) = Netlink::open()?;
    let host = netlink.snapshot().await?;
    plan::check_names(&desired.settings, &host)?;
    // Each probe keeps a connection.
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most))?;

    let datapath =
        Datapath::open(pin_dir, state_dir.path(), desired.settings.max_connections, cgroup)?;
    let (monitor, mut reports) = Monitor::new();
    let (peers, news) = Peers::new();
    let (asker, questions) = mpsc::channel(1);
    let mut agent = Agent {
        desired,
        config_path,
        state_dir,
        netlink,
        host,
        monitor,
        discovery,
        resolved: Sources::default(),
        datapath,
        plan: Plan::default(),
        failure: None,
        logged: BTreeSet::new(),
        checks: HashMap::new(),
        lookout: losses::Lookout::default(),
        peers,
        ledger: replicas::Ledger::default(),
        log: Log::start(),
        web: None,
        default_metrics,
        questions: asker,
    };
    let inbox = match start(&mut agent, &mut reports).await {
        Ok((calls, events)) => Inbox { calls, reports, events, news, questions },
        Err(error) => return agent.withdraw().and(Err(error)),
    };
    if serve(&mut agent, signals, inbox, changes).await == Stop::Interrupt && agent.withdraw()? {
        log::info!("detached");
    } else {
        log::info!("stopping; the datapath keeps forwarding until `apilb detach`");
    }
    Ok(())
}

/// Joins the config with what was applied. That came earlier, so it keeps its frontends.
fn initial(mut config: Config, state_dir: &StateDir) -> Result<Desired> {
    let mut desired = Desired { supplied: state_dir.load()?, ..Desired::default() };
    if let Some(services) = &mut config.services {
        services.retain(|service| {
            let clash = desired.supplied.sources.check_frontends(&sources::config(), service).err();
            config.warnings.extend(
                clash.as_ref().map(|clash| format!("{clash}; it is left out until a reload")),
            );
            clash.is_none()
        });
    }
    desired.set_config(config, state_dir.path())?;
    Ok(desired)
}

async fn start(
    agent: &mut Agent,
    reports: &mut mpsc::UnboundedReceiver<Report>,
) -> Result<(mpsc::Receiver<Call>, Events)> {
    agent.serve_metrics(agent.desired.settings.metrics).await?;
    agent.follow().await;
    let deadline = Instant::now() + FIRST_PROBES;
    while !agent.monitor.is_settled()
        && let Ok(Some(report)) = tokio::time::timeout_at(deadline, reports.recv()).await
    {
        agent.monitor.record(report);
    }
    agent.read_host().await?;
    agent.converge(Effort::AllOrNothing).await?;
    agent.store_answers();
    if !agent.datapath.was_adopted() {
        agent.peers.start_as_newcomer();
    }
    let (calls, events) = (control::serve(agent.state_dir.path())?, agent.datapath.events()?);
    // There may be no service manager to tell.
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    log::info!(
        "ready, with {} datapath",
        if agent.datapath.was_adopted() { "the adopted" } else { "a new" }
    );
    Ok((calls, events))
}

/// What the other tasks send.
struct Inbox {
    calls: mpsc::Receiver<Call>,
    reports: mpsc::UnboundedReceiver<Report>,
    events: Events,
    news: mpsc::Receiver<PeerEvent>,
    questions: mpsc::Receiver<Question>,
}

#[derive(PartialEq)]
enum Stop {
    Terminate,
    Interrupt,
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    fn new() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot handle signals");
        Ok(Self {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
            hangup: listen(SignalKind::hangup())?,
        })
    }
}

async fn serve(
    agent: &mut Agent,
    mut signals: Signals,
    Inbox { mut calls, mut reports, mut events, mut news, mut questions }: Inbox,
    mut changes: impl Stream<Item = Change> + Unpin,
) -> Stop {
    let mut housekeeping = tokio::time::interval(HOUSEKEEPING);
    housekeeping.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut vigil = tokio::time::interval(VIGIL);
    vigil.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut reread_at = None;
    loop {
        tokio::select! {
            _ = signals.terminate.recv() => return Stop::Terminate,
            _ = signals.interrupt.recv() => return Stop::Interrupt,
            // A failure is logged, and nobody else is waiting to hear of it.
            _ = signals.hangup.recv() => drop(agent.reload().await),
            Some(Call { request, answer }) = calls.recv() => {
                // The caller may have given up.
                let _ = answer.send(respond(agent, request).await.map_err(|error| format!("{error:#}")));
            }
            Some(report) = reports.recv() => {
                agent.monitor.record(report);
                while let Ok(report) = reports.try_recv() {
                    agent.monitor.record(report);
                }
                // First, or clients that are reset would come back to the same backend.
                agent.catch_up(false).await;
                agent.reset_lost();
            }
            connections = events.next() => {
                agent.tell_peers(&connections);
                agent.log_connections(&connections);
            }
            Some(news) = news.recv() => agent.hear_peer(news).await,
            // Without an answer, the asker reports a failure.
            Some(question) = questions.recv() => drop(agent.status().map(|status| question.send(status).is_ok())),
            () = agent.discovery.next() => {
                agent.resolve();
                agent.store_answers();
                agent.catch_up(false).await;
            }
            Some(first) = changes.next() => {
                let mut matters = false;
                for change in std::iter::successors(Some(first), |_| changes.next().now_or_never().flatten()) {
                    match change {
                        Change::Neighbour(neighbour, news) => matters |= agent.note_neighbour(neighbour, news),
                        Change::Address => reread_at = Some(Instant::now()),
                        Change::Topology => reread_at = reread_at.or(Some(Instant::now() + TOPOLOGY_DELAY)),
                    }
                }
                if matters {
                    agent.catch_up(false).await;
                }
            }
            () = tokio::time::sleep_until(reread_at.unwrap_or_else(Instant::now)), if reread_at.is_some() => {
                reread_at = None;
                agent.catch_up(true).await;
            }
            _ = vigil.tick(), if agent.monitor.has_failures() => agent.reset_lost(),
            _ = housekeeping.tick() => agent.keep_house().await,
        }
    }
}

async fn respond(agent: &mut Agent, request: Request) -> Result<serde_json::Value> {
    Ok(match request {
        Request::Status => serde_json::to_value(agent.status()?)?,
        Request::Reload => agent.reload().await?.into(),
        Request::Apply { source, services, peers } => {
            agent.apply(&source, services, peers).await?.into()
        }
        Request::Drain { backend, draining } => agent.drain(backend, draining).await?.into(),
        Request::Settings => serde_json::to_value(&agent.desired.settings)?,
        Request::Sources => serde_json::to_value(&agent.desired.supplied.sources)?,
    })
}
