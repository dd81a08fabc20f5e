//! The commands that need neither privilege nor an agent.

use std::{fs, process::Command};

/// Runs apilb in a directory that holds `config` as `a.yaml`, and returns its status and output.
fn apilb(config: impl AsRef<[u8]>, arguments: &str) -> (i32, String) {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("a.yaml"), config).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_apilb"));
    command.current_dir(&directory).args(["--state-dir", "state"]).args(arguments.split(' '));
    let output = command.output().unwrap();
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1, "`{arguments}` created a file");
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stderr, output.stdout].concat()).unwrap(),
    )
}

#[test]
fn check_accepts_the_sample() {
    let (status, output) = apilb(include_str!("../../deploy/apilb.yaml"), "check a.yaml");
    assert_eq!((status, &*output), (0, "valid: 1 service, 1 frontend, 3 backends\n"));
}

#[test]
fn check_names_the_file_and_the_line() {
    let (status, output) = apilb("services: []\ndatapath: fast\n", "check a.yaml");
    assert_eq!(
        (status, &*output),
        (1, "error: a.yaml: line 2: \"fast\" is not one of auto, xdp, tc\n")
    );
}

#[test]
fn check_names_a_missing_file() {
    let (status, output) = apilb("", "check b.yaml");
    assert!(
        status == 1 && output.starts_with("error: cannot read b.yaml: No such file"),
        "{output}"
    );
}

#[test]
fn commands_for_the_agent_say_that_there_is_none() {
    for arguments in ["status", "status --json", "reload", "apply --source team a.yaml"] {
        let (status, output) = apilb("services: []", arguments);
        assert!(status == 1 && output.starts_with("error: no agent is running"), "{output}");
    }
}

#[test]
fn apply_does_not_take_a_missing_key_for_an_empty_list() {
    let (status, output) = apilb("datapath: tc", "apply --source team a.yaml");
    assert!(status == 1 && output.starts_with("error: the file has no `services`"), "{output}");
}

#[test]
fn wrong_usage_is_status_2() {
    for arguments in ["frobnicate", "check", "apply a.yaml", "status --yaml"] {
        assert_eq!(apilb("", arguments).0, 2, "{arguments}");
    }
}

#[test]
fn import_prints_a_config_and_warns_of_the_rest() {
    let (status, output) = apilb(include_str!("fixtures/haproxy.cfg"), "import a.yaml");
    assert!(status == 0 && output.starts_with("warning: line "), "{output}");
    let config: Vec<_> = output.lines().filter(|line| !line.starts_with("warning: ")).collect();
    assert_eq!(
        apilb(config.join("\n"), "check a.yaml").1,
        "valid: 1 service, 1 frontend, 3 backends\n"
    );
}

#[test]
fn a_key_cannot_command_the_terminal() {
    let (status, output) = apilb(r#""\e[2J\nerror: forged": 1"#, "check a.yaml");
    assert!(status == 1 && !output.contains('\x1b') && output.lines().count() == 1, "{output:?}");
}

#[test]
fn completions_and_the_man_page_name_the_commands() {
    for arguments in ["completions bash", "completions zsh", "completions fish", "man"] {
        let (status, output) = apilb("", arguments);
        assert!(status == 0 && output.contains("undrain"), "{arguments}: {output}");
    }
}

#[test]
fn a_file_may_be_saved_in_any_usual_way() {
    let sample = include_str!("../../deploy/apilb.yaml");
    let json = "// Ours\n{\"services\": [{\"name\": \"a\", \"frontends\": [\":1\"],\n // three\n \"backends\": [\"a:1\", \"b:1\", \"c:1\"]}]}";
    let utf16 = format!("\u{feff}{sample}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [
        sample.replace('\n', "\r").into_bytes(),
        sample.replace(": ", ":\u{a0}").into_bytes(),
        json.into(),
        utf16,
    ] {
        assert_eq!(apilb(file, "check a.yaml"), apilb(sample, "check a.yaml"));
    }
}

#[test]
fn check_warns_of_direct_return_without_peers_or_a_key() {
    let service =
        "services: [{name: api, frontends: [':1'], backends: [192.0.2.1:1], forwarding: direct}]";
    let warns = |settings: &str| {
        let (status, output) = apilb(format!("{settings}\n{service}"), "check a.yaml");
        assert_eq!(status, 0, "{output}");
        output.contains("service `api` uses NAT")
    };
    assert!(warns("") && warns("peer-key-file: key"));
    assert!(!warns("peers: [192.0.2.1]\npeer-key-file: key"));
}
