//! A stand-in for a Juju model. `peers/hook_tools.py` plays the hook tools over its JSON.

use std::{
    collections::HashMap,
    env, fs,
    net::IpAddr,
    os::unix::fs::{PermissionsExt as _, symlink},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use serde_json::{Value, json};

use crate::{Agent, Host, Lab, Output, Sandbox, sibling};

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");
const CHARM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/charm");
const TOOLS: &str = "close-port config-get is-leader juju-log network-get open-port opened-ports \
                     relation-get relation-ids relation-list relation-set status-set systemctl unit-get";

/// Applications, units and relations. Hooks run only when a scenario says so.
pub struct Juju {
    /// All of it, for a scenario to read and change.
    pub model: Value,
    hosts: HashMap<String, Host>,
    sandbox: Arc<Sandbox>,
    python: PathBuf,
}

impl Juju {
    /// An empty model.
    pub fn new(lab: &Lab) -> Self {
        let python = sibling("lab")
            .ancestors()
            .nth(2)
            .expect("it is in the target directory")
            .join("tools/python/bin/python");
        assert!(python.exists(), "{} is missing; `cargo xtask test` installs it", python.display());
        fs::create_dir(lab.sandbox.path("tools")).expect("cannot create a directory");
        for tool in TOOLS.split_whitespace() {
            let script = format!(
                "#!/bin/sh\nexec \"$STAND_IN_PYTHON\" '{PEERS}/hook_tools.py' {tool} \"$@\"\n"
            );
            // By a child, since no script can run while a fork of ours still has it open for writing.
            let (draft, path) =
                (lab.sandbox.write("tool", &script), lab.sandbox.path(&format!("tools/{tool}")));
            fs::set_permissions(&draft, fs::Permissions::from_mode(0o755))
                .expect("cannot set a mode");
            Output::of(Command::new("cp").arg(draft).arg(path)).expect_success();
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
        match application {
            "apilb" | "apilb-two" => {
                link(&sibling("apilb"), "bin/apilb");
                link_all(Path::new(CHARM));
            }
            "control-plane" => link_all(&Path::new(PEERS).join("consumer")),
            _ => fs::write(
                charm.join("metadata.yaml"),
                format!("subordinate: {}", application == "hacluster"),
            )
            .expect("cannot lay out a charm"),
        }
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
        let (host, charm) = (&self.hosts[unit], self.charm_dir(unit));
        let draft = self.sandbox.write("model.json", &self.model.to_string());
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(
            [self.sandbox.path("tools")].into_iter().chain(env::split_paths(&inherited)),
        );
        let mut command = Command::new(charm.join("dispatch"));
        if application(unit).starts_with("apilb") {
            command
                .args(host.apilb_command(&["detach"]).get_args().skip(1))
                .arg("--root")
                .arg(self.root(unit));
        }
        command
            .current_dir(&charm)
            .env("PATH", path.expect("a path holds a colon"))
            .env("PYTHONDONTWRITEBYTECODE", "1");
        command
            .env("STAND_IN_MODEL", &draft)
            .env("STAND_IN_PYTHON", &self.python)
            .env("JUJU_CHARM_DIR", &charm);
        command.envs([
            ("JUJU_UNIT_NAME", unit),
            ("JUJU_DISPATCH_PATH", &format!("hooks/{hook}")),
            ("JUJU_VERSION", "3.6.0"),
        ]);
        let output = host.output(command.envs(variables.iter().copied()));
        if output.code == Some(0) {
            self.model = serde_json::from_slice(&fs::read(draft).expect("the model is gone"))
                .expect("the model is garbled");
        }
        output
    }

    /// Runs a hook that must succeed, and returns the unit's status as `STATE: MESSAGE`.
    #[track_caller]
    pub fn hook(&mut self, unit: &str, hook: &str) -> String {
        self.try_hook(unit, hook, &[]).expect_success();
        self.model["units"][unit]["status"].as_str().unwrap_or_default().to_owned()
    }

    /// What an apilb unit takes for the root of its file system.
    pub fn root(&self, unit: &str) -> PathBuf {
        self.sandbox.path(&format!("{}-root", self.hosts[unit].name))
    }

    /// Does what systemd would: runs the `ExecStart` line that the install hook wrote.
    pub fn start_service(&self, unit: &str) -> Agent {
        let file = fs::read_to_string(self.root(unit).join("etc/systemd/system/apilb.service"))
            .expect("no service is installed");
        let line = file
            .lines()
            .find_map(|line| line.strip_prefix("ExecStart="))
            .expect("the service has no ExecStart");
        Agent::start_by(&self.hosts[unit], Command::new("sh").arg("-c").arg(format!("exec {line}")))
    }
}

fn application(unit: &str) -> &str {
    unit.split('/').next().unwrap_or_default()
}
