//! `apilb vip`: runs keepalived with a config made from ours, and tells it whether this node may hold
//! the VIP. It is a process of its own, so that the agent can stop without moving anything.

mod eligibility;
mod instance;
mod keepalived;

use std::{
    net::IpAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail};
use eligibility::{Agent, Eligibility};
pub(crate) use instance::Instance;
pub(crate) use keepalived::program as keepalived_program;
use keepalived::{Directory, Keepalived};
use serde_json::Value;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    api::control::{self, Request},
    config::{Config, Settings, Vip},
    error,
    host::{self, Netlink},
    model::vip::Standing,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// What to do while the config has no `vip`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum IfUnset {
    Fail,
    /// End with success, as the systemd unit does
    Exit,
    /// Wait for a reload that adds one, as the static pod does
    Wait,
}

pub(crate) struct Options<'a> {
    pub config: &'a Path,
    pub state_dir: &'a Path,
    pub pin_dir: &'a Path,
    pub if_unset: IfUnset,
}

struct Supervisor<'a> {
    options: &'a Options<'a>,
    directory: &'a Directory,
    keepalived: Option<Keepalived<'a>>,
    eligibility: Eligibility,
    /// Why this node may not hold the VIP, as it was last logged.
    verdict: Option<Result<(), String>>,
    /// The agent's `vip` and `peers` when it last answered. When they change, it has taken a new config.
    agents: Value,
    /// The last config, if it does not fit this host yet.
    pending: Option<Settings>,
}

/// Runs until a signal, and gives the VIP up however it ends.
pub(crate) async fn run(options: &Options<'_>) -> Result<()> {
    Directory::recover(options.state_dir).await?;
    let settings = Config::load(options.config)?.settings;
    match (&settings.vip, options.if_unset) {
        (None, IfUnset::Fail) => {
            return Err(error::with_help(
                format!("{} has no `vip`", options.config.display()),
                "add a line such as `vip: 192.0.2.100`",
            ));
        }
        (None, IfUnset::Exit) => {
            log::info!("the config has no `vip`, so there is nothing to do");
            return Ok(());
        }
        _ if !nix::unistd::geteuid().is_root() => {
            return Err(error::with_help("floating a VIP needs root", "run it with sudo"));
        }
        _ => {}
    }
    let listen = |kind| signal(kind).context("cannot handle signals");
    let signals = [
        listen(SignalKind::terminate())?,
        listen(SignalKind::interrupt())?,
        listen(SignalKind::hangup())?,
    ];
    let mut supervisor = Supervisor {
        options,
        directory: &Directory::lock(options.state_dir)?,
        keepalived: None,
        eligibility: Eligibility::default(),
        verdict: None,
        agents: Standing::settings(&settings),
        pending: None,
    };
    supervisor.apply(&settings).await?;
    let outcome = supervisor.supervise(signals).await;
    outcome.and(supervisor.give_up().await)
}

impl Supervisor<'_> {
    async fn supervise(
        &mut self,
        [mut terminate, mut interrupt, mut hangup]: [Signal; 3],
    ) -> Result<()> {
        let mut pause = Duration::ZERO;
        while self.keepalived.is_some() || self.options.if_unset == IfUnset::Wait {
            let (state_dir, addresses) = (self.options.state_dir.to_owned(), self.addresses());
            let ended = async { Some(self.keepalived.as_mut()?.ended().await) };
            let answer = async move {
                tokio::time::sleep(pause).await;
                tokio::task::spawn_blocking(move || ask(&state_dir, addresses)).await
            };
            let is_reload_due = tokio::select! {
                biased;
                _ = terminate.recv() => return Ok(()),
                _ = interrupt.recv() => return Ok(()),
                _ = hangup.recv() => true,
                Some(status) = ended => bail!("keepalived has ended ({}); its log above says why", status?),
                answer = answer => self.take_in(answer?)?,
            };
            if !is_reload_due {
                self.retry().await;
            } else if let Err(error) = self.reload().await {
                if self.keepalived.is_none() {
                    return Err(error);
                }
                log::error!(
                    "keeping the running config: {}",
                    error::one_line(&format!("{error:#}"))
                );
            }
            pause = POLL_INTERVAL;
        }
        Ok(())
    }

    /// Tells keepalived what follows from the agent's answer. Returns whether the agent has a new config.
    fn take_in(&mut self, answer: Option<Result<Standing>>) -> Result<bool> {
        if self.keepalived.is_some() {
            let vip = self.addresses();
            let agent = match &answer {
                Some(Ok(standing)) => standing.unready.clone().map_or(Agent::Ready, Agent::Unready),
                Some(Err(error)) => Agent::Unanswering(error::split(error).0),
                None if self.options.pin_dir.exists() => Agent::Absent,
                None => Agent::Detached,
            };
            let is_holder = host::subnets()?.iter().any(|net| vip.contains(&net.addr()));
            let verdict = self.eligibility.judge(agent, is_holder, Instant::now());
            if self.verdict.as_ref() != Some(&verdict) {
                self.directory.set_eligible(verdict.is_ok())?;
                match self.verdict.insert(verdict) {
                    Ok(()) => log::info!("this node may hold the VIP"),
                    Err(reason) => log::warn!("this node may not hold the VIP: {reason}"),
                }
            }
        }
        let Some(Ok(standing)) = answer else { return Ok(false) };
        let before = std::mem::replace(&mut self.agents, standing.settings);
        Ok(before != self.agents)
    }

    async fn reload(&mut self) -> Result<()> {
        let settings = Config::load(self.options.config)?.settings;
        let outcome = self.apply(&settings).await;
        self.pending = outcome.is_err().then_some(settings);
        outcome.inspect(|()| log::info!("reloaded the config"))
    }

    /// Takes the pending config if it fits by now, as when an interface has got its address.
    async fn retry(&mut self) {
        if let Some(settings) = &self.pending
            && let Some(keepalived) = &mut self.keepalived
            && let Ok(Some(instance)) = instance_of(settings).await
            && keepalived.reload(instance).is_ok()
        {
            self.pending = None;
            log::info!("reloaded the config, which now fits this host");
        }
    }

    async fn apply(&mut self, Settings { vip, peers, .. }: &Settings) -> Result<()> {
        let Some(vip) = vip else {
            log::info!("the config has no `vip`");
            return self.give_up().await;
        };
        let host = Netlink::read_host(peers.clone()).await?;
        if instance::check_membership(peers, &host).is_err() {
            self.give_up().await?;
        }
        let instance = Instance::new(vip, peers, &host)?;
        if let Some(keepalived) = &mut self.keepalived {
            return keepalived.reload(instance);
        }
        (self.keepalived, self.verdict) =
            (Some(Keepalived::start(self.directory, instance)?), None);
        Ok(())
    }

    async fn give_up(&mut self) -> Result<()> {
        let Some(mut keepalived) = self.keepalived.take() else { return Ok(()) };
        keepalived.stop().await;
        self.directory.clean_up().await
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let places = self.keepalived.iter().flat_map(|it| &it.instance.addresses);
        places.map(|(address, _)| *address).collect()
    }
}

/// Says why the VIP could not float on this host.
pub(crate) async fn check(settings: &Settings) -> Result<()> {
    instance_of(settings).await?.map_or(Ok(()), |_| keepalived::program().map(drop))
}

/// Fails if an address has no interface to go to. Another keepalived may still float it.
pub(crate) async fn check_interfaces(vip: &Vip) -> Result<()> {
    let host = Netlink::read_host([]).await?;
    vip.addresses.iter().try_for_each(|&it| instance::interface_for(it, vip, &host).map(drop))
}

/// `None` if the config has no `vip`.
async fn instance_of(Settings { vip, peers, .. }: &Settings) -> Result<Option<Instance>> {
    let Some(vip) = vip else { return Ok(None) };
    Instance::new(vip, peers, &Netlink::read_host(peers.clone()).await?).map(Some)
}

/// `None` if no agent listens. One that starts listens only once it forwards.
fn ask(state_dir: &Path, addresses: Vec<IpAddr>) -> Option<Result<Standing>> {
    let answer = control::call_within(state_dir, &Request::Standing { addresses }, ANSWER_TIMEOUT);
    Some(answer).filter(|answer| answer.is_ok() || control::is_served(state_dir))
}
