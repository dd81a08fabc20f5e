//! Commands and flags, by a walk through the help.

use std::{path::Path, process::Command};

use testbed::{Output, released_binary, sibling};

use super::{Facts, assert_kept};

#[test]
fn every_command_and_flag_stays() {
    let [released, current] =
        [released_binary(), sibling("apilb")].map(|binary| walk(&binary, &[]));
    let samples = [
        "apilb trace: --pcap is also -w",
        "apilb run: --log-format has env APILB_LOG_FORMAT=",
        "apilb run: --log-format has possible values json",
        "apilb run: --backend takes several values",
        "apilb detach: --pin-dir has default /sys/fs/bpf/apilb",
        "apilb completions: its argument has possible values zsh",
        r#"apilb apply: requires ["--source", "VALUE", "VALUE"]"#,
    ];
    assert_kept(&released, &current, &samples);
}

/// The facts of a command and of those below it.
fn walk(binary: &Path, command: &[&str]) -> Facts {
    let help =
        Output::of(Command::new(binary).args(command).arg("-h").env_clear()).expect_success();
    let (mut own, mut facts) = (vec!["exists".to_owned()], Facts::new());
    for (heading, body) in help.split("\n\n").filter_map(|section| section.split_once(':')) {
        match heading {
            "Usage" => own.push(required(body)),
            "Commands" => {
                let names =
                    entries(body).filter_map(|entry| Some(entry.split_once(' ')?.0.to_owned()));
                for name in names.filter(|name| name != "help") {
                    facts.extend(walk(binary, &[command, &[&name]].concat()));
                }
            }
            _ => own.extend(entries(body).flat_map(|entry| argument(&entry))),
        }
    }
    let name = [&["apilb"], command].concat().join(" ");
    facts.extend(own.iter().map(|fact| format!("{name}: {fact}")));
    facts
}

/// The entries below a heading, each on one line. A description that goes on is indented further.
fn entries(body: &str) -> impl Iterator<Item = String> {
    let mut entries = Vec::<String>::new();
    for line in body.lines().skip(1) {
        match entries.last_mut() {
            Some(entry) if line.starts_with("        ") => {
                *entry = format!("{entry}  {}", line.trim());
            }
            _ => entries.push(line.trim().to_owned()),
        }
    }
    entries.into_iter()
}

/// What a usage line demands. The names of values are no part of the contract.
fn required(usage: &str) -> String {
    let words = usage.split_whitespace().filter(|word| word.starts_with(['-', '<']));
    let words: Vec<_> =
        words.map(|word| if word.starts_with('<') { "VALUE" } else { word }).collect();
    format!("requires {words:?}")
}

/// The facts of an entry such as `-w, --pcap <FILE>  Also write [default: -]`.
fn argument(entry: &str) -> Vec<String> {
    let (syntax, description) = entry.split_once("  ").unwrap_or((entry, ""));
    let words: Vec<_> = syntax.split([' ', ',']).filter(|word| !word.is_empty()).collect();
    let name = words.iter().copied().find(|word| word.starts_with("--")).unwrap_or("its argument");
    let mut facts =
        vec![if syntax.contains('<') { "takes a value" } else { "stands alone" }.to_owned()];
    facts.extend(syntax.ends_with("...").then(|| "takes several values".to_owned()));
    let short = words.iter().filter(|word| word.len() == 2 && word.starts_with('-'));
    facts.extend(short.map(|short| format!("is also {short}")));
    for note in description.split('[').skip(1).filter_map(|rest| rest.split_once(']')) {
        if let Some((kind, values)) = note.0.split_once(": ") {
            facts.extend(values.split(", ").map(|value| format!("has {kind} {value}")));
        }
    }
    facts.iter().map(|fact| format!("{name} {fact}")).collect()
}
