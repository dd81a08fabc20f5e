//! `cargo xtask demo`.

use std::process::Command;

use nix::sys::signal::Signal;
use testbed::{Agent, Cluster, Family, Lab, MIB, Subnet, Wire, remove_leftovers, wait_until};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Use etcd, real apiservers and kubectl
    #[arg(long)]
    kubernetes: bool,
    /// Leave everything running, to explore
    #[arg(long)]
    keep: bool,
    /// Only remove what --keep left
    #[arg(long, conflicts_with_all = ["kubernetes", "keep"])]
    down: bool,
}

pub(crate) fn run(options: &Options) {
    if options.down {
        return println!(
            "{}",
            if remove_leftovers(true) > 0 { "Removed the demo." } else { "No demo is up." }
        );
    }
    step("Building a client, a balancer and three backends, each in a network namespace");
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let request =
        if options.kubernetes { with_apiservers(&lab) } else { with_built_in_backends(&lab) };
    if options.keep {
        lab.sandbox.keep();
        step("It is all still running. Try:");
        println!("sudo ip netns exec {} {}", lab.client.namespace, shell(&request));
        println!("sudo {}", shell(&lab.balancer.apilb_command(&["status"])));
        println!("sudoedit {}", lab.sandbox.path("apilb.yaml").display());
        println!("sudo {}", shell(&lab.balancer.apilb_command(&["reload"])));
        println!("cargo xtask demo --down");
    } else {
        drop(lab);
        step("Done, and everything is removed again");
    }
}

/// Returns a command with which the client makes a request.
fn with_built_in_backends(lab: &Lab) -> Command {
    let local = lab.serve(&lab.balancer, lab.frontend());
    let remote = |name, number| {
        lab.serve(&lab.add_host(name, Subnet::Near, number), (lab.address(number), 6443).into())
    };
    let mut backends = [local, remote("b2", 12), remote("b3", 13)];

    step(&format!(
        "A backend on the balancer's host (lb) listens on {}. Starting apilb on that very address",
        lab.frontend()
    ));
    let agent = lab.balance(&backends, "");
    let spread = || {
        for (backend, count) in lab.client.spread(lab.frontend(), 90) {
            println!("{backend:3} {} {count}", "#".repeat(count));
        }
    };
    step("Making 90 requests");
    spread();

    step("Holding a connection to each backend, killing b3, and making 90 more requests");
    agent.await_connections(0);
    let mut held: Vec<_> = (0..3).map(|_| lab.client.connect(lab.frontend())).collect();
    backends[2].kill();
    held.retain(|stream| stream.backend != "b3");
    agent.await_state(backends[2].address, "down");
    spread();
    for stream in &held {
        stream.assert_echoes(MIB);
        println!("The connection to {} still works: it has just echoed 1 MiB.", stream.backend);
    }
    conclude(lab, &agent);

    let mut curl = Command::new("curl");
    curl.args(["--insecure", &format!("https://{}", lab.frontend())]);
    curl
}

/// Likewise.
fn with_apiservers(lab: &Lab) -> Command {
    step("Starting etcd and three kube-apiservers, one of them on the balancer's host");
    let mut cluster = Cluster::start(lab);
    let frontend = lab.frontend();
    step(&format!("That apiserver listens on {frontend}. Starting apilb on that very address"));
    let agent = lab.start(&lab.config(frontend, &cluster.addresses(), &cluster.health()));
    agent.await_all_up();

    let create = |cluster: &Cluster, names: &[&str]| {
        for name in names {
            let before = agent.each_backend("connections_total");
            let answer = cluster.kubectl(frontend, &format!("create configmap {name}"));
            let used = cluster
                .addresses()
                .into_iter()
                .zip(before.into_iter().zip(agent.each_backend("connections_total")));
            let used: Vec<_> = used
                .filter(|(_, (before, after))| after > before)
                .map(|(address, _)| address.to_string())
                .collect();
            println!("{:28} through {}", answer.trim(), used.join(", "));
        }
    };
    step(&format!("Running kubectl create configmap against {frontend}"));
    create(&cluster, &["one", "two", "three", "four", "five", "six"]);

    let (address, process) = &mut cluster.apiservers[2];
    step(&format!("Killing the apiserver on {address}, and going on"));
    process.stop(Signal::SIGKILL);
    agent.await_state(*address, "down");
    create(&cluster, &["seven", "eight", "nine", "ten"]);
    wait_until("kubectl's connections have closed", || agent.counter("connections") == 0);
    conclude(lab, &agent);

    // sudo would not search our PATH.
    let request = cluster.kubectl_command(frontend, "get configmaps");
    let path = std::env::var_os("PATH").unwrap_or_default();
    let kubectl = std::env::split_paths(&path)
        .map(|directory| directory.join("kubectl"))
        .find(|path| path.is_file());
    let mut command = Command::new(kubectl.expect("kubectl has just run"));
    command.args(request.get_args());
    command
}

fn conclude(lab: &Lab, agent: &Agent) {
    step("apilb status");
    print!("{}", lab.balancer.apilb(&["status"]).expect_success());
    lab.assert_hook_carried(agent);
}

fn step(text: &str) {
    println!("\n== {text}");
}

fn shell(command: &Command) -> String {
    let words = std::iter::once(command.get_program())
        .chain(command.get_args())
        .map(|word| word.to_string_lossy());
    words
        .map(|word| if word.contains(' ') { format!("'{word}'") } else { word.into_owned() })
        .collect::<Vec<_>>()
        .join(" ")
}
