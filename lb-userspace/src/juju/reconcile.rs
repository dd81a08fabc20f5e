//! The work of a hook: serves what is decided, and only then tells it.

use anyhow::Result;

use super::{
    Paths, certificates, cos,
    decision::Decision,
    facts::{Facts, Server, Sightings},
    hacluster,
    handover::Handover,
    ledger::Ledger,
    memory::Memory,
    model::{CERTIFICATES, CONSUMERS, COS_AGENT, Model, PEERS, Scope, databag},
    nginx::Nginx,
    open_ports,
    options::Options,
    provider, reading, replication, response, sightings, source, systemd, tools,
    unit_status::{self, Line},
};
use crate::{datapath, error, host::machine::Machine};

/// What the unit knows when a hook begins. An action may change it before it is reconciled.
pub(super) struct Unit {
    pub model: Model,
    pub memory: Memory,
    pub ledger: Ledger,
}

impl Unit {
    /// `None` in a hook that cannot learn the unit's addresses, and so must change nothing.
    pub(super) fn read(paths: &Paths, name: String, is_breaking: bool) -> Result<Option<Self>> {
        let memory = Memory::load(&paths.state_dir);
        let Some(network) = reading::read_network(&memory.network)? else { return Ok(None) };
        let model = reading::read_model(name, is_breaking, network)?;
        Ok(Some(Self { ledger: Ledger::read(&model, &memory), model, memory }))
    }

    pub(super) fn reconcile(&self, paths: &Paths) -> Result<()> {
        self.greet()?;
        let (state, message) = match Options::read(&self.model.config) {
            Ok(options) => self.serve_and_answer(&options, paths)?,
            // What is being served and answered stays as it is.
            Err(error) => ("blocked", format!("{error:#}")),
        };
        tools::set_status(self.model.leader, state, &message)
    }

    /// Writes the entries that depend on no decision.
    fn greet(&self) -> Result<()> {
        let model = &self.model;
        for relation in &model.relations {
            let (scope, entries) = match &*relation.endpoint {
                // A consumer sends nothing before it has seen this.
                CONSUMERS if model.leader => {
                    (Scope::Application, databag([("version", response::VERSION.to_owned())]))
                }
                CERTIFICATES => (Scope::Unit, certificates::request(model)),
                COS_AGENT => (Scope::Unit, cos::offer(model)?),
                _ => continue,
            };
            tools::publish(relation, scope, entries)?;
        }
        Ok(())
    }

    fn serve_and_answer(&self, options: &Options, paths: &Paths) -> Result<Line> {
        let Self { model, memory, ledger } = self;
        let mut machine = Machine::inspect()?;
        let metrics_problem = systemd::serve_metrics(paths, model, &machine)?;
        let (agent, sources) = Handover::open(&paths.state_dir);
        let nginx = Nginx::find(&paths.root);
        if let Some(nginx) = &nginx {
            machine.listeners.retain(|listener| !nginx.ports.contains(&listener.port()));
        }
        let predecessor = nginx.as_ref().filter(|_| sources.of(&source()).is_empty());
        let sightings = Sightings {
            is_forwarding: datapath::is_attached(&paths.pin_dir, &paths.state_dir),
            nginx_ports: predecessor.map(|nginx| nginx.ports.clone()).unwrap_or_default(),
            ..sightings::look(model, options, ledger, &machine)
        };
        let certificate = certificates::store(model, &paths.state_dir)?;
        let mut facts = Facts {
            model,
            options,
            machine: &machine,
            sources: &sources,
            memory,
            ledger,
            sightings: &sightings,
            certificate: certificate.as_deref(),
            server: Server::Agent,
        };
        let mut failure = agent.problem().map(|problem| ("blocked", problem));
        if failure.is_some() {
            facts.server = Server::Nobody;
        }
        let mut decision = provider::decide(facts);

        if let Some(nginx) = predecessor
            && let Some((state, why)) =
                failure.clone().or_else(|| nginx.must_stay(facts, &decision))
        {
            (facts.server, failure) =
                (Server::Nginx, Some((state, format!("nginx still serves: {why}"))));
            decision = provider::decide(facts);
        }
        let key = replication::key(model)?.filter(|_| replication::is_needed(&decision.services));
        if facts.server != Server::Nginx {
            replication::store(key.as_deref(), &paths.state_dir)?;
            if let Err(error) = agent.apply(decision.services.clone(), model.peers()) {
                let refusal = format!("the agent did not take the services: {error:#}");
                failure = failure.or(Some(("blocked", error::one_line(&refusal))));
                facts.server = Server::Nobody;
                decision = provider::decide(facts);
            }
        }
        // Juju sends the databags only when the hook ends, so no answer is out before it is remembered.
        decision.memory.save(&paths.state_dir)?;
        publish(facts, &decision, key)?;
        if let Some(failure) = failure {
            return Ok(failure);
        }

        if certificate.is_none() {
            certificates::forget(&paths.state_dir);
        }
        decision.notes.extend(metrics_problem);
        if let Some(nginx) = nginx.filter(|_| !hacluster::keeps_nginx(model, &decision.fleet)) {
            let failure = nginx.stop().err();
            decision.notes.extend(failure.map(|error| format!("cannot stop nginx: {error:#}")));
        }
        open_ports::adjust(options.open_ports, &decision.ports());
        Ok(match agent.status() {
            Ok(status) => unit_status::describe(facts, &decision, &status),
            Err(error) => ("blocked", error::one_line(&format!("{error:#}"))),
        })
    }
}

fn publish(facts: Facts, decision: &Decision, peer_key: Option<String>) -> Result<()> {
    for relation in &facts.model.relations {
        for (scope, entries) in decision.databags(facts, relation) {
            tools::publish(relation, scope, entries)?;
        }
    }
    if let Some(key) = peer_key.filter(|_| facts.model.leader) {
        for relation in facts.model.relations(PEERS) {
            let entry = databag([(replication::ENTRY, key.clone())]);
            tools::publish(relation, Scope::Application, entry)?;
        }
    }
    Ok(())
}
