//! Gathers what the checks look at: the services, the host, and what the agent would make of them.

use std::{collections::BTreeSet, net::SocketAddr, path::Path, time::Duration};

use anyhow::Result;

use super::Finding;
use crate::{
    api::control::{self, Request},
    config::{Config, Profile, Service, Settings},
    discovery::Discovery,
    host::{Host, Netlink},
    model::{
        health::{ClientPath, State},
        sources::{self, Owned, Sources},
        status::Status,
    },
    plan::{self, Attached, Conflicts, Inputs, Plan, direct::Knowledge},
    store,
};

const CHECK: &str = "config";
/// How long an API gets to list a service's endpoints.
const SLICE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Survey {
    pub settings: Settings,
    /// With every backend by its IP address.
    pub sources: Sources,
    pub host: Host,
    /// As if every backend were up.
    pub plan: Plan,
    /// The agent's, if it is what is examined.
    pub status: Option<Status>,
}

impl Survey {
    /// What goes wrong with the config or the state is a finding, and the rest is still examined.
    pub(super) async fn take(
        config: Option<&Path>,
        state_dir: &Path,
        findings: &mut Vec<Finding>,
    ) -> Result<Self> {
        let (settings, sources, status) = subject(config, state_dir, findings);
        let sources = resolve(&sources, state_dir, findings).await;
        let peers = settings.peers.iter().copied().collect();
        let mut needed = plan::routes_needed(&sources, &peers);
        needed.extend(&settings.nat_addresses);
        let host = Netlink::read_host(needed).await?;
        let attached = status.iter().flat_map(|status| &status.interfaces);
        let plan = plan::plan(&Inputs {
            settings: &settings,
            sources: &sources,
            host: &host,
            health: &|_| State::Up,
            client_path: &|_| ClientPath::Open,
            recovered: &|_| None,
            installed: &BTreeSet::new(),
            attached: &Attached {
                uplinks: attached
                    .filter_map(|interface| host.link_index(&interface.name))
                    .collect(),
                ..Attached::default()
            },
            peers: &peers,
            has_key: false,
            drained: &BTreeSet::new(),
            direct: &Knowledge::default(),
            conflicts: &Conflicts::new(),
        });
        Ok(Self { settings, sources, host, plan, status })
    }

    /// A service's frontends with `:PORT` expanded, and whether the host has each address.
    pub(super) fn frontends(&self, owned: Owned) -> Vec<(SocketAddr, bool)> {
        let id = owned.id();
        let own = self.plan.frontends.iter().filter(|(_, frontend)| frontend.service == id);
        own.map(|(&address, frontend)| (address, frontend.is_held)).collect()
    }
}

fn subject(
    config: Option<&Path>,
    state_dir: &Path,
    findings: &mut Vec<Finding>,
) -> (Settings, Sources, Option<Status>) {
    if config.is_none() && control::is_served(state_dir) {
        let ask = || {
            anyhow::Ok((
                control::call(state_dir, &Request::Settings)?,
                control::call(state_dir, &Request::Sources)?,
                Some(control::call(state_dir, &Request::Status)?),
            ))
        };
        match ask() {
            Ok(subject) => {
                findings.push(Finding::ok(CHECK, "examining the running agent"));
                return subject;
            }
            Err(error) => findings.push(Finding::failure(
                CHECK,
                &error,
                "restart the agent, or pass its file with --config",
            )),
        }
    }
    let (mut sources, not_understood) = store::peek_sources(state_dir).unwrap_or_else(|error| {
        findings.push(Finding::failure(
            CHECK,
            &error,
            "run it as root, and if the file is damaged, apply its services again",
        ));
        Default::default()
    });
    findings.extend(not_understood.into_iter().map(|note| {
        Finding::warning(CHECK, note, "run the apilb that stored it, or apply its source again")
    }));
    let Some(path) = config else {
        findings.push(if sources.iter().next().is_some() {
            Finding::ok(CHECK, "no agent runs; examining the applied services")
        } else {
            Finding::note(
                CHECK,
                "no agent runs and nothing was applied, so only the host is examined",
                "pass --config FILE",
            )
        });
        return (Settings::default(), sources, None);
    };
    let settings = Config::load(path).and_then(|config| {
        sources.replace(&sources::config(), config.services.unwrap_or_default())?;
        Ok(config.settings)
    });
    findings.push(match &settings {
        Ok(_) => Finding::ok(CHECK, format!("examining {}", path.display())),
        Err(error) => Finding::failure(CHECK, error, "correct the file"),
    });
    (settings.unwrap_or_default(), sources, None)
}

async fn resolve(sources: &Sources, state_dir: &Path, findings: &mut Vec<Finding>) -> Sources {
    let mut discovery = Discovery::new(store::peek_answers(state_dir).unwrap_or_default());
    discovery.watch(sources.iter().map(|owned| owned.service), Profile::Standard);
    while discovery.pending_name(sources).is_some() {
        discovery.next().await;
    }
    let follows_slices = |service: &Service| service.endpoint_slices.is_some();
    if sources.iter().any(|owned| follows_slices(owned.service)) {
        let listen = async {
            loop {
                discovery.next().await;
            }
        };
        let _: Result<(), _> = tokio::time::timeout(SLICE_TIMEOUT, listen).await;
    }
    for warning in discovery.warnings() {
        findings.push(Finding::warning(
            CHECK,
            warning,
            "correct the name, the kubeconfig or its rights, or list the backends by address",
        ));
    }
    for warning in sources.iter().flat_map(|owned| owned.service.warnings()) {
        findings.push(Finding::warning(CHECK, warning, "add what is missing to the service"));
    }
    sources.with_backends(|owned| discovery.backends(owned.service, &[]))
}
