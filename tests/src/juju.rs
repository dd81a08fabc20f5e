//! A stand-in for a Juju model. `bin/hook-tools.rs` plays the hook tools over its JSON.

use std::{
    collections::HashMap,
    env, fs,
    net::IpAddr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use serde_json::{Value, json};

use crate::{Agent, Host, Lab, Output, Sandbox, sibling};

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");
const CHARM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/charm");
const TOOLS: &str = "action-fail action-get action-set attrd_updater close-port config-get goal-state \
                     is-leader juju-log network-get open-port opened-ports relation-get relation-ids \
                     relation-list relation-set status-set systemctl unit-get";

/// Applications, units and relations. Hooks run only when a scenario says so.
pub struct Juju {
    /// All of it, for a scenario to read and change.
    pub model: Value,
    hosts: HashMap<String, Host>,
    sandbox: Arc<Sandbox>,
    /// The interpreter that has the libraries of `peers/requirements.txt`.
    pub python: PathBuf,
}

impl Juju {
    /// An empty model.
    pub fn new(lab: &Lab) -> Self {
        let python = crate::python();
        fs::create_dir(lab.sandbox.path("tools")).expect("cannot create a directory");
        for tool in TOOLS.split_whitespace() {
            symlink(sibling("hook-tools"), lab.sandbox.path(&format!("tools/{tool}")))
                .expect("cannot make a link");
        }
        let model = json!({"applications": {}, "units": {}, "relations": {}});
        Self { model, hosts: HashMap::new(), sandbox: lab.sandbox.clone(), python }
    }

    fn charm_dir(&self, unit: &str) -> PathBuf {
        self.sandbox.path(&format!(
            "{}-agents/unit-{}/charm",
            self.hosts[unit].name,
            unit.replace('/', "-")
        ))
    }

    /// Puts a unit on a host. An application's first is its leader.
    ///
    /// `apilb` gets our charm, `control-plane` the real library, and `hacluster` is a subordinate.
    pub fn add_unit(&mut self, unit: &str, host: &Host, address: IpAddr) {
        let application = application(unit);
        if self.model["applications"][application].is_null() {
            self.model["applications"][application] = json!({"leader": unit, "config": {}});
        }
        self.model["units"][unit] =
            json!({"machine": host.name, "address": address, "ports": [], "systemctl": []});
        self.hosts.insert(unit.to_owned(), host.clone());

        let charm = self.charm_dir(unit);
        let link = |from: &Path, name: &str| {
            symlink(from, charm.join(name)).expect("cannot lay out a charm");
        };
        let link_all = |from: &Path| {
            for file in fs::read_dir(from).expect("a charm is missing").flatten() {
                link(&file.path(), &file.file_name().to_string_lossy());
            }
        };
        fs::create_dir_all(charm.join("bin")).expect("cannot lay out a charm");
        let charm_name = if application == "worker" { "kubernetes-worker" } else { application };
        match application {
            "apilb" | "apilb-two" => {
                link(&sibling("apilb"), "bin/apilb");
                link_all(Path::new(CHARM));
            }
            "control-plane" => link_all(&Path::new(PEERS).join("consumer")),
            _ => fs::write(
                charm.join("metadata.yaml"),
                format!("name: {charm_name}\nsubordinate: {}", application == "hacluster"),
            )
            .expect("cannot lay out a charm"),
        }
    }

    /// Swaps the binary in a unit's charm, as a refresh does.
    pub fn put_binary(&self, unit: &str, binary: &Path) {
        let link = self.charm_dir(unit).join("bin/apilb");
        fs::remove_file(&link)
            .and_then(|()| symlink(binary, link))
            .expect("cannot lay out a charm");
    }

    /// Relates two `APPLICATION:ENDPOINT`, the same one twice for peers. No unit has joined yet.
    pub fn relate(&mut self, id: u32, ends: [&str; 2]) {
        let endpoints: HashMap<_, _> = ends.iter().filter_map(|end| end.split_once(':')).collect();
        self.model["relations"][id.to_string()] = json!({"endpoints": endpoints, "data": {}});
    }

    /// The databag of a unit or an application.
    pub fn databag(&mut self, relation: u32, owner: &str) -> &mut Value {
        &mut self.model["relations"][relation.to_string()]["data"][owner]
    }

    /// Has a unit join these relations.
    pub fn join(&mut self, unit: &str, relations: &[u32]) {
        let address = self.model["units"][unit]["address"].clone();
        for &relation in relations {
            *self.databag(relation, unit) =
                json!({"ingress-address": address, "private-address": address});
        }
    }

    /// Has it leave them.
    pub fn leave(&mut self, unit: &str, relations: &[u32]) {
        for relation in relations {
            self.model["relations"][relation.to_string()]["data"]
                .as_object_mut()
                .expect("no such relation")
                .remove(unit);
        }
    }

    /// Sets an option of apilb.
    pub fn configure(&mut self, option: &str, value: impl Into<Value>) {
        self.model["applications"]["apilb"]["config"][option] = value.into();
    }

    /// Runs a hook with further variables. As in Juju, what it wrote counts only if it succeeds.
    pub fn try_hook(&mut self, unit: &str, hook: &str, variables: &[(&str, &str)]) -> Output {
        self.dispatch(unit, &format!("hooks/{hook}"), variables)
    }

    fn dispatch(&mut self, unit: &str, path: &str, variables: &[(&str, &str)]) -> Output {
        let charm = self.charm_dir(unit);
        let mut command = Command::new(charm.join("dispatch"));
        if application(unit).starts_with("apilb") {
            let directories = self.hosts[unit].apilb_command(&["detach"]);
            command.args(directories.get_args().skip(1)).arg("--root").arg(self.root(unit));
        }
        command.current_dir(&charm).env("JUJU_CHARM_DIR", &charm).envs([
            ("JUJU_DISPATCH_PATH", path),
            ("JUJU_VERSION", "3.6.0"),
            ("JUJU_MODEL_NAME", "lab"),
            ("JUJU_MODEL_UUID", "00000000-0000-4000-8000-000000000000"),
        ]);
        self.run_beside(unit, command.envs(variables.iter().copied()))
    }

    /// Runs a command on the unit's host, with the stand-ins on its `PATH`.
    pub(crate) fn run_beside(&mut self, unit: &str, command: &mut Command) -> Output {
        let draft = self.sandbox.write("model.json", &self.model.to_string());
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = [self.sandbox.path("tools")].into_iter().chain(env::split_paths(&inherited));
        command.env("PATH", env::join_paths(path).expect("a path holds a colon"));
        command.env("STAND_IN_MODEL", &draft).env("STAND_IN_PYTHON", &self.python);
        command.env("JUJU_UNIT_NAME", unit).env("PYTHONDONTWRITEBYTECODE", "1");
        let output = self.hosts[unit].output(command);
        if output.code == Some(0) {
            self.model = serde_json::from_slice(&fs::read(draft).expect("the model is gone"))
                .expect("the model is garbled");
        }
        output
    }

    /// Runs an action, and returns what it printed and set.
    ///
    /// # Errors
    ///
    /// The message with which the action failed.
    #[track_caller]
    pub fn action(&mut self, unit: &str, name: &str, parameters: &Value) -> Result<String, String> {
        self.model["units"][unit]["action"] = json!({"parameters": parameters});
        let printed = self.dispatch(unit, &format!("actions/{name}"), &[]).expect_success();
        let text = |key: &str| self.model["units"][unit]["action"][key].as_str();
        let result = printed + text("result").unwrap_or_default();
        text("failure").map_or(Ok(result), |message| Err(message.to_owned()))
    }

    /// Runs a hook that must succeed, and returns the unit's status as `STATE: MESSAGE`.
    #[track_caller]
    pub fn hook(&mut self, unit: &str, hook: &str) -> String {
        self.try_hook(unit, hook, &[]).expect_success();
        self.model["units"][unit]["status"].as_str().unwrap_or_default().to_owned()
    }

    /// The host that a unit is on.
    pub fn host(&self, unit: &str) -> &Host {
        &self.hosts[unit]
    }

    /// What an apilb unit takes for the root of its file system.
    pub fn root(&self, unit: &str) -> PathBuf {
        self.sandbox.path(&format!("{}-root", self.hosts[unit].name))
    }

    /// The unit file that the install hook wrote.
    pub fn unit_file(&self, unit: &str) -> String {
        fs::read_to_string(self.root(unit).join("etc/systemd/system/apilb.service"))
            .expect("no service is installed")
    }

    /// Its `ExecStart` line, with the capabilities that it grants.
    pub fn service_command(&self, unit: &str) -> Command {
        let file = self.unit_file(unit);
        let value = |key| file.lines().find_map(|line| line.strip_prefix(key));
        let capabilities =
            value("CapabilityBoundingSet=").expect("the service has all capabilities");
        let capabilities = capabilities.replace("CAP_", "+").replace(' ', ",").to_lowercase();
        let line = value("ExecStart=").expect("the service has no ExecStart");
        let mut command = Command::new("setpriv");
        command.arg(format!("--bounding-set=-all,{capabilities}"));
        command.args(["--inh-caps=-all", "--no-new-privs", "sh", "-c", &format!("exec {line}")]);
        command
    }

    /// Does what systemd would.
    pub fn start_service(&self, unit: &str) -> Agent {
        Agent::start_by(&self.hosts[unit], &mut self.service_command(unit))
    }
}

fn application(unit: &str) -> &str {
    unit.split('/').next().unwrap_or_default()
}
