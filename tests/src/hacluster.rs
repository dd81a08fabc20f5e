//! A stand-in for the hacluster charm and its Pacemaker, with the habits that their source shows.

use std::{collections::BTreeMap, process::Command};

use serde_json::Value;

use crate::Juju;

/// Its option `cluster_count`, and the stickiness that it gives each resource.
const CLUSTER_COUNT: usize = 3;
const STICKINESS: i64 = 100;

type Entries = BTreeMap<String, String>;

/// The subordinate of the application `apilb`.
pub struct Hacluster {
    relation: u32,
    /// The principals. hacluster's leader is beside the first.
    units: Vec<String>,
    /// Each resource's agent and parameters.
    pub resources: BTreeMap<String, (String, String)>,
    locations: Entries,
    /// The unit beside which each VIP is.
    pub holders: Entries,
}

impl Hacluster {
    /// Relates it, with no unit yet.
    pub fn relate(juju: &mut Juju, relation: u32) -> Self {
        juju.relate(relation, ["apilb:ha", "hacluster:ha"]);
        let (units, resources, locations, holders) = Default::default();
        Self { relation, units, resources, locations, holders }
    }

    /// Puts a unit of it beside a principal.
    pub fn add_beside(&mut self, juju: &mut Juju, unit: &str) {
        let (name, host) = (format!("hacluster/{}", self.units.len()), juju.host(unit).clone());
        let address = juju.model["units"][unit]["address"].clone();
        juju.add_unit(
            &name,
            &host,
            serde_json::from_value(address).expect("the unit has an address"),
        );
        juju.join(&name, &[self.relation]);
        juju.join(unit, &[self.relation]);
        self.units.push(unit.to_owned());
    }

    /// Runs its hooks. Below `cluster_count` they do nothing.
    pub fn apply(&mut self, juju: &mut Juju) {
        if self.units.len() < CLUSTER_COUNT {
            return;
        }
        let databag = juju.databag(self.relation, &self.units[0]).clone();
        let read = |key: &str| -> Value {
            databag[key].as_str().map_or(Value::Null, |text| text.parse().expect("it is JSON"))
        };
        let entries = |key| serde_json::from_value::<Entries>(read(key)).unwrap_or_default();
        for name in read("json_delete_resources").as_array().into_iter().flatten() {
            let name = name.as_str().expect("it is a name");
            self.resources.remove(name);
            self.locations.retain(|_, rule| rule.split(' ').next() != Some(name));
        }
        let parameters = entries("json_resource_params");
        for (name, agent) in entries("json_resources") {
            let parameters = parameters.get(&name).cloned().unwrap_or_default();
            self.resources.insert(name, (agent, parameters));
        }
        // It never updates a constraint.
        for (name, rule) in entries("json_locations") {
            self.locations.entry(name).or_insert(rule);
        }
        for number in 0..self.units.len() {
            juju.databag(self.relation, &format!("hacluster/{number}"))["clustered"] = "yes".into();
        }
    }

    /// Runs the monitors, and puts each VIP where its score is highest.
    pub fn schedule(&mut self, juju: &mut Juju) {
        for (agent, _) in
            self.resources.values().filter(|(agent, _)| agent.starts_with("ocf:apilb:"))
        {
            self.units.iter().for_each(|unit| monitor(juju, unit, agent));
        }
        let mut holders = Entries::new();
        for (name, (_, parameters)) in &self.resources {
            let Some(vip) =
                parameters.strip_prefix("params ip=\"").and_then(|it| it.split('"').next())
            else {
                continue;
            };
            let score = |unit: &&String| {
                let stickiness = if self.holders.get(vip) == Some(unit) { STICKINESS } else { 0 };
                stickiness + self.preference(name, &juju.model["units"][*unit]["attributes"])
            };
            let best = self.units.iter().rev().max_by_key(score).filter(|unit| score(unit) >= 0);
            holders.extend(best.map(|unit| (vip.to_owned(), unit.clone())));
        }
        for (verb, these, others) in
            [("del", &self.holders, &holders), ("add", &holders, &self.holders)]
        {
            for (vip, unit) in these.iter().filter(|(vip, unit)| others.get(*vip) != Some(unit)) {
                juju.host(unit).run(&format!("ip address {verb} {vip}/32 dev eth0"));
            }
        }
        self.holders = holders;
    }

    /// The sum of the rules for a resource that a node with these attributes matches.
    fn preference(&self, resource: &str, attributes: &Value) -> i64 {
        let score = |rule: &String| match rule.split(' ').collect::<Vec<_>>()[..] {
            [name, "rule", score, attribute, "eq", value] => {
                let score: i64 = score.trim_end_matches(':').parse().expect("it is a score");
                if name == resource && attributes[attribute] == value { score } else { 0 }
            }
            _ => panic!("the stand-in does not know the constraint {rule:?}"),
        };
        self.locations.values().map(score).sum()
    }
}

/// Runs the resource agent that the install hook wrote, and starts the resource if it does not run.
fn monitor(juju: &mut Juju, unit: &str, agent: &str) {
    let root = juju.root(unit);
    let mut run = |operation| {
        let script = agent.replace("ocf:", "usr/lib/ocf/resource.d/").replace(':', "/");
        let mut command = Command::new(root.join(script));
        command.arg(operation).env("HA_RSCTMP", root.join("run"));
        command.env("OCF_RESKEY_binary", root.join("usr/local/bin/apilb"));
        command.env("APILB_STATE_DIR", juju.host(unit).state_dir());
        juju.run_beside(unit, &mut command)
    };
    match run("monitor") {
        output if output.code == Some(7) => run("start").expect_success(),
        output => output.expect_success(),
    };
}
