//! The demo shows what it promises, and leaves nothing behind.

use std::{
    fs,
    io::{BufRead as _, BufReader, Read as _},
    process::{Child, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use testbed::{sibling, wait_until};

fn start() -> Child {
    Command::new(sibling("lab")).arg("demo").stdout(Stdio::piped()).spawn().unwrap()
}

fn assert_nothing_left(demo: &Child) {
    let mark = format!("apilb-{}-", demo.id());
    let entries = |directory| fs::read_dir(directory).unwrap().flatten().map(|entry| entry.path());
    let left: Vec<_> = entries("/run/netns")
        .chain(entries("/run/apilb-lab"))
        .filter(|path| path.to_string_lossy().contains(&mark))
        .collect();
    assert!(left.is_empty(), "{left:?}");
    wait_until("its processes are gone", || {
        !entries("/proc").any(|process| {
            fs::read_to_string(process.join("cmdline")).is_ok_and(|line| line.contains(&mark))
        })
    });
}

#[test]
fn runs_to_its_end() {
    let (mut demo, mut output) = (start(), String::new());
    demo.stdout.take().unwrap().read_to_string(&mut output).unwrap();
    assert!(demo.wait().unwrap().success(), "{output}");
    for expected in ["# 30", "# 45", "eth0 (xdp)", "connection refused"] {
        assert!(output.contains(expected), "{output}");
    }
    assert_nothing_left(&demo);
}

#[test]
fn cleans_up_on_ctrl_c() {
    let mut demo = start();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().contains("Starting apilb")).unwrap().unwrap();
    kill(Pid::from_raw(demo.id().cast_signed()), Signal::SIGINT).unwrap();
    assert_eq!(demo.wait().unwrap().code(), Some(130));
    assert_nothing_left(&demo);
}
