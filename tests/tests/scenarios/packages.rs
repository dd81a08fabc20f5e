//! The `.deb` under the real dpkg, in a root of its own. The test plays systemd's part.

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt as _, net::UnixDatagram},
    path::PathBuf,
    process::Command,
};

use nix::sys::signal::Signal;
use tempfile::TempDir;
use testbed::{Agent, Carrier, DEPLOY, Lab, MIB, Output, TIMEOUT, sibling, stretched};

use crate::any_lab;

fn package(extension: &str) -> PathBuf {
    let built =
        fs::read_dir(sibling("lab").with_file_name("package")).into_iter().flatten().flatten();
    let mut built = built
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|own| own == extension));
    built.next().expect("the packages are not built; `cargo xtask test` builds them")
}

struct System<'a> {
    lab: &'a Lab,
    root: TempDir,
}

impl<'a> System<'a> {
    fn new(lab: &'a Lab) -> Self {
        let this = Self { lab, root: tempfile::tempdir().unwrap() };
        for directory in ["run/systemd/system", "var/lib/dpkg", "stubs"] {
            fs::create_dir_all(this.path(directory)).unwrap();
        }
        fs::write(
            this.path("stubs/systemctl"),
            "#!/bin/sh\necho \"$@\" >> \"$DPKG_ROOT/systemctl.log\"\n",
        )
        .unwrap();
        fs::set_permissions(this.path("stubs/systemctl"), fs::Permissions::from_mode(0o755))
            .unwrap();
        this
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env(
            "PATH",
            format!(
                "{}:{}:/usr/sbin:/sbin",
                self.path("stubs").display(),
                env::var("PATH").unwrap()
            ),
        );
        command
            .env("APILB_STATE_DIR", self.lab.sandbox.path("lb-state"))
            .env("APILB_PIN_DIR", self.lab.sandbox.path("bpf/lb"));
        command.current_dir(&self.root);
        command
    }

    /// Returns what it asked of systemd.
    fn dpkg(&self, arguments: &[&str]) -> String {
        fs::write(self.path("systemctl.log"), "").unwrap();
        let mut dpkg = self.command("dpkg");
        dpkg.arg("--root").arg(self.root.path()).args([
            "--log=/dev/null",
            "--force-script-chrootless",
            "--force-depends",
        ]);
        self.lab.balancer.output(dpkg.args(arguments)).expect_success();
        fs::read_to_string(self.path("systemctl.log")).unwrap()
    }

    fn unit(&self, key: &str) -> Vec<String> {
        let unit = fs::read_to_string(self.path("usr/lib/systemd/system/apilb.service")).unwrap();
        let value =
            unit.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap();
        value
            .split(' ')
            .map(|word| {
                word.strip_prefix('/')
                    .map_or(word.to_owned(), |file| self.path(file).display().to_string())
            })
            .collect()
    }

    /// One of the unit's commands, with its capabilities less `without`.
    fn exec(&self, key: &str, without: &str) -> Command {
        let kept = self.unit("CapabilityBoundingSet").into_iter().filter(|name| name != without);
        let kept: Vec<_> = kept.map(|name| name.replace("CAP_", "+").to_lowercase()).collect();
        let mut command = self.command("setpriv");
        command
            .args([
                "--no-new-privs",
                "--inh-caps=-all",
                &format!("--bounding-set=-all,{}", kept.join(",")),
            ])
            .args(self.unit(key));
        command
    }

    fn start(&self) -> Agent {
        let _ = fs::remove_file(self.path("notify"));
        let notifications = UnixDatagram::bind(self.path("notify")).unwrap();
        notifications.set_read_timeout(Some(stretched(TIMEOUT))).unwrap();
        let agent = Agent::start_by(
            &self.lab.balancer,
            self.exec("ExecStart", "").env("NOTIFY_SOCKET", self.path("notify")),
        );
        let mut message = [0; 64];
        notifications.recv(&mut message).unwrap();
        assert!(message.starts_with(b"READY=1"));
        agent.await_all_up();
        agent
    }
}

#[test]
fn the_deb_is_installed_upgraded_and_removed_under_a_connection() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::XdpAndTc("one client is local"));
    let (system, deb) = (System::new(&lab), package("deb").display().to_string());
    assert_eq!(system.dpkg(&["--install", &deb]), "daemon-reload\n");
    let (backends, file) = (lab.add_backends::<2>(), system.path("etc/apilb/apilb.yaml"));
    lab.balancer.apilb(&["check", file.to_str().unwrap()]).expect_success();
    let init = [
        "init",
        "--worker",
        "--node",
        "192.0.2.1",
        "--out",
        file.parent().unwrap().to_str().unwrap(),
    ];
    lab.balancer.apilb(&init).expect_success();
    lab.balancer.apilb(&init).expect_error("overwrites nothing");
    let config =
        lab.config(lab.frontend(), &backends.each_ref().map(|backend| backend.address), "");
    fs::write(&file, &config).unwrap();
    for capability in system.unit("CapabilityBoundingSet") {
        lab.balancer.output(&mut system.exec("ExecStart", &capability)).expect_error(&capability);
    }

    let mut agent = system.start();
    let [doomed, watch] = ["b1", "b2"].map(|name| lab.client.connect_to(lab.frontend(), name));
    let kubelet = lab.balancer.connect_to(lab.frontend(), "b2");
    assert_eq!(system.dpkg(&["--install", &deb]).lines().last(), Some("try-restart apilb.service"));
    agent.process.stop(Signal::SIGTERM);
    let mut agent = system.start();
    fs::write(&file, format!("{config}max-connections: 1000\n")).unwrap();
    lab.balancer.output(&mut system.exec("ExecReload", "")).expect_success();
    lab.silence(&backends[0].host);
    doomed.await_reset();
    watch.assert_echoes(MIB);
    lab.assert_hook_carried(&agent);
    kubelet.assert_echoes(MIB);
    assert!(!agent.process.log().contains("ERROR"), "{}", agent.process.log());
    assert_eq!(agent.status()["interfaces"][0]["other_programs"], serde_json::json!([]));

    agent.process.stop(Signal::SIGTERM);
    let stops = "disable --now apilb-vip.service\ndisable --now apilb.service\n";
    assert!(system.dpkg(&["--remove", "apilb"]).starts_with(stops));
    assert!(
        !lab.balancer.run("ip link show eth0").contains("xdp")
            && !lab.sandbox.path("bpf/lb").exists()
    );
}

#[test]
fn the_tarball_has_the_binary_and_its_manual() {
    let root = tempfile::tempdir().unwrap();
    Output::of(Command::new("tar").arg("-xf").arg(package("gz")).current_dir(&root))
        .expect_success();
    let mut check = Command::new(root.path().join("usr/bin/apilb"));
    Output::of(check.args(["check", &format!("{DEPLOY}/apilb.yaml")])).expect_success();
    for file in [
        "share/man/man1/apilb-trace.1",
        "share/bash-completion/completions/apilb",
        "share/apilb/apilb.schema.json",
        "lib/systemd/system/apilb.service",
        "lib/systemd/system/apilb-vip.service",
    ] {
        assert!(root.path().join("usr").join(file).is_file(), "{file}");
    }
}
