//! Stands in for Juju's hook tools, systemctl and `attrd_updater`, by the name that it is run under.
//!
//! The model is the JSON file that `STAND_IN_MODEL` names. As in Juju, only a leader may touch its
//! application's databag, and no two units of a machine may open one port. The errors have Juju's
//! texts. A relation that was removed by force has the text of its error under `forced_out`.

use std::{collections::BTreeMap, env, fs, io, process::ExitCode};

use anyhow::{Context as _, Result, bail, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Map, Value, json};

struct Call {
    model: Value,
    unit: String,
    application: String,
    arguments: Vec<String>,
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("ERROR {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    let (path, unit) = (env::var("STAND_IN_MODEL")?, env::var("JUJU_UNIT_NAME")?);
    let mut arguments: Vec<_> = env::args().collect();
    let program = arguments.remove(0);
    let tool = program.rsplit('/').next().unwrap_or_default();
    let application = unit.split('/').next().unwrap_or_default().to_owned();
    let mut call =
        Call { model: fs::read_to_string(&path)?.parse()?, unit, application, arguments };
    ensure!(call.model["broken_tool"] != tool, "connection is shut down");
    let as_json = call.take_flag("--format=json");
    let answer = call.answer(tool)?;
    if as_json {
        println!("{answer}");
    }
    Ok(fs::write(path, call.model.to_string())?)
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn has(list: &Value, item: &str) -> bool {
    list.as_array().is_some_and(|list| list.contains(&item.into()))
}

impl Call {
    fn answer(&mut self, tool: &str) -> Result<Value> {
        let last = self.arguments.last().cloned().unwrap_or_default();
        match tool {
            "action-get" => return Ok(self.own()["action"]["parameters"].clone()),
            "config-get" => {
                return Ok(self.model["applications"][&self.application]["config"].clone());
            }
            "goal-state" => return Ok(self.goal_state()),
            "is-leader" => return Ok(self.is_leader().into()),
            "network-get" => return self.network_get(),
            "opened-ports" => return Ok(self.own()["ports"].clone()),
            "relation-get" => return self.relation_get(),
            "relation-ids" => return Ok(self.relation_ids(&last)),
            "relation-list" => return self.relation_list(),
            "unit-get" => return Ok(self.own()["address"].clone()),
            "action-fail" => self.own()["action"]["failure"] = last.into(),
            "action-set" => {
                let (key, value) =
                    last.split_once('=').context("arguments must be of the form key=value")?;
                self.own()["action"][key] = value.into();
            }
            "attrd_updater" => {
                let name = self.arguments[1].clone();
                self.own()["attributes"][name] = json!(self.arguments.get(3));
            }
            "close-port" => self.set_port(&last, false)?,
            "open-port" => self.set_port(&last, true)?,
            "juju-log" => eprintln!("{}", self.arguments.join(" ")),
            "relation-set" => self.relation_set()?,
            "status-set" => self.status_set()?,
            "systemctl" => self.systemctl()?,
            _ => bail!("there is no stand-in for {tool}"),
        }
        Ok(Value::Null)
    }

    fn own(&mut self) -> &mut Value {
        &mut self.model["units"][&self.unit]
    }

    fn is_leader(&self) -> bool {
        self.model["applications"][&self.application]["leader"] == self.unit
    }

    fn take_flag(&mut self, flag: &str) -> bool {
        self.arguments.extract_if(.., |argument| argument == flag).count() > 0
    }

    /// The number of the relation that `-r` names, and the application at its other end.
    fn take_relation(&mut self) -> Result<(String, String)> {
        let at =
            self.arguments.iter().position(|it| it == "-r").context("no relation id specified")?;
        let name = self.arguments.drain(at..at + 2).next_back().unwrap_or_default();
        let number = name.rsplit(':').next().unwrap_or_default();
        let relation = &self.model["relations"][number];
        ensure!(
            relation["endpoints"][&self.application].is_string() && relation["vanished"] != true,
            "invalid value {name:?} for option -r: relation not found"
        );
        self.check_forced_out(&name)?;
        let remote = entries(&relation["endpoints"])
            .map(|(name, _)| name)
            .find(|it| **it != self.application);
        Ok((number.to_owned(), remote.unwrap_or(&self.application).clone()))
    }

    fn check_forced_out(&self, relation: &str) -> Result<()> {
        match self.model["relations"][relation.rsplit(':').next().unwrap_or_default()]["forced_out"]
            .as_str()
        {
            Some(error) => bail!("{error}"),
            None => Ok(()),
        }
    }

    fn relation_ids(&self, endpoint: &str) -> Value {
        let own = entries(&self.model["relations"])
            .filter(|(_, it)| it["endpoints"][&self.application] == endpoint);
        own.map(|(number, _)| format!("{endpoint}:{number}")).collect()
    }

    fn relation_list(&mut self) -> Result<Value> {
        let (number, remote) = self.take_relation()?;
        if self.take_flag("--app") {
            return Ok(remote.into());
        }
        let owners = entries(&self.model["relations"][number]["data"]).map(|(owner, _)| &**owner);
        Ok(owners.filter(|it| it.starts_with(&format!("{remote}/")) && *it != self.unit).collect())
    }

    fn relation_get(&mut self) -> Result<Value> {
        let ((number, remote), of_application) = (self.take_relation()?, self.take_flag("--app"));
        let (relation, owner) = (&self.model["relations"][number], &self.arguments[1]);
        ensure!(of_application != owner.contains('/'), "{owner} is not what --app says");
        let is_leaders = *owner == self.application && remote != self.application;
        ensure!(self.is_leader() || !is_leaders, "permission denied");
        ensure!(
            !has(&relation["without_settings"], owner),
            "cannot read settings for unit {owner:?}: unit {owner:?}: settings not found"
        );
        Ok(relation["data"].get(owner).filter(|it| it.is_object()).cloned().unwrap_or(json!({})))
    }

    fn relation_set(&mut self) -> Result<()> {
        let ((number, _), of_application) = (self.take_relation()?, self.take_flag("--app"));
        ensure!(
            self.is_leader() || !of_application,
            "cannot write relation settings: permission denied"
        );
        ensure!(self.arguments == ["--file", "-"], "expected a map of strings on standard input");
        let changes: BTreeMap<String, String> =
            serde_saphyr::from_str(&io::read_to_string(io::stdin())?)?;
        let owner = if of_application { &self.application } else { &self.unit };
        let databag = &mut self.model["relations"][number]["data"][owner];
        let mut merged = databag.as_object().cloned().unwrap_or_default();
        merged.extend(changes.into_iter().map(|(key, value)| (key, value.into())));
        merged.retain(|_, value| value != "");
        *databag = merged.into();
        Ok(())
    }

    fn goal_state(&self) -> Value {
        let prefix = format!("{}/", self.application);
        let units = entries(&self.model["units"]).filter(|(name, _)| name.starts_with(&prefix));
        let goals: Map<_, _> =
            units.map(|(name, _)| (name.clone(), json!({"status": "active"}))).collect();
        json!({"units": goals, "relations": {}})
    }

    fn network_get(&mut self) -> Result<Value> {
        // Its -r defaults to the hook's relation.
        self.check_forced_out(&env::var("JUJU_RELATION_ID").unwrap_or_default())?;
        let address = &self.own()["address"];
        Ok(json!({
            "bind-addresses": [{"addresses": [{"hostname": "", "value": address, "cidr": ""}]}, {"addresses": null}],
            "ingress-addresses": [address],
        }))
    }

    fn status_set(&mut self) -> Result<()> {
        if self.take_flag("--application=true") {
            ensure!(self.is_leader(), "this unit is not the leader");
            return Ok(());
        }
        self.arguments.retain(|word| !word.starts_with("--"));
        self.own()["status"] =
            format!("{}: {}", self.arguments[0], self.arguments[1..].join(" ")).into();
        Ok(())
    }

    fn set_port(&mut self, port: &str, is_open: bool) -> Result<()> {
        let machine = self.own()["machine"].clone();
        for (name, unit) in entries(&self.model["units"]).filter(|(name, _)| **name != self.unit) {
            ensure!(
                unit["machine"] != machine || !has(&unit["ports"], port),
                "cannot open or close {port}: port range conflicts with {port} (unit {name:?})"
            );
        }
        let ports = self.own()["ports"].as_array_mut().context("the unit has no list of ports")?;
        ports.retain(|open| open != port);
        ports.extend(is_open.then(|| port.into()));
        ports.sort_by_key(ToString::to_string);
        Ok(())
    }

    fn systemctl(&mut self) -> Result<()> {
        let (line, own) = (self.arguments.join(" "), self.own());
        ensure!(
            own["start_fails"] != true || !line.ends_with("start apilb.service"),
            "Job for apilb.service failed because the control process exited with error code."
        );
        if line == "disable --now nginx.service" {
            kill(Pid::from_raw(serde_json::from_value(own["nginx"].clone())?), Signal::SIGTERM)?;
        }
        own["systemctl"].as_array_mut().context("the unit has no list of calls")?.push(line.into());
        Ok(())
    }
}
