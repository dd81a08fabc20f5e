//! The JSON Schema that we ship, under a real validator.

use std::{fs, process::Command};

use testbed::{DEPLOY, Output, python, sibling};

const VALIDATOR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/schema.py");
const SERVICE: &str = "name: a, frontends: [':1'], backends: ['a.test:1']";

#[test]
fn it_agrees_with_check() {
    let directory = tempfile::tempdir().unwrap();
    let apilb = |line: &str| {
        Output::of(Command::new(sibling("apilb")).args(line.split(' ')).current_dir(&directory))
    };
    apilb("init --vip 192.0.2.100,2001:db8::100 --node 192.0.2.1,192.0.2.2,2001:db8::1 --out vip")
        .expect_success();
    apilb("init --worker --node 192.0.2.1 --out worker").expect_success();
    let written = ["vip/apilb.yaml", "worker/apilb.yaml"]
        .map(|name| directory.path().join(name).display().to_string());
    let shipped = ["", "keepalived/", "debian/"].map(|place| format!("{DEPLOY}/{place}apilb.yaml"));
    let mut right = Vec::new();
    for file in written.iter().chain(&shipped) {
        right.push(fs::read_to_string(file).unwrap());
        right.push(apilb(&format!("check --print {file}")).expect_success());
    }
    let wrong = [
        "max-conections: 5".to_owned(),
        "max-connections: 0".to_owned(),
        "datapath: fast".to_owned(),
        "vip: {interface: eth0}".to_owned(),
        "services: [{name: a, frontends: [':1']}]".to_owned(),
        "services: [{name: a, frontends: [192.0.2.1], backends: []}]".to_owned(),
        "services: [{name: a, frontends: [':1'], backends: [{address: 'a.test:1', weight: 1001}]}]"
            .to_owned(),
        format!("services: [{{{SERVICE}, allow: }}]"),
        format!("services: [{{{SERVICE}, health: {{interval: 250}}}}]"),
        format!("services: [{{{SERVICE}, health: {{servername: a}}}}]"),
    ];

    let configs: Vec<_> =
        right.iter().map(|it| (it, true)).chain(wrong.iter().map(|it| (it, false))).collect();
    let mut validate = Command::new(python());
    validate.args([VALIDATOR, &format!("{DEPLOY}/apilb.schema.json")]).current_dir(&directory);
    for (number, (text, is_right)) in configs.iter().enumerate() {
        fs::write(directory.path().join(number.to_string()), text).unwrap();
        assert_eq!(apilb(&format!("check {number}")).code == Some(0), *is_right, "{text}");
        validate.arg(number.to_string());
    }
    let verdicts = Output::of(&mut validate).expect_success();
    assert_eq!(verdicts.lines().count(), configs.len());
    for (verdict, (text, is_right)) in verdicts.lines().zip(configs) {
        assert_eq!(verdict == "valid", is_right, "{verdict} for\n{text}");
    }
}
