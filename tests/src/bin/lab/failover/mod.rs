//! `cargo xtask bench failover`: four balancers before one real control plane, all taken through
//! the same event at the same time.

mod balancers;
mod events;
mod measure;
mod report;
mod tap;
mod vip;

use balancers::Balancer;
use clap::builder::PossibleValuesParser;
use events::EVENTS;
use testbed::{Cluster, Family, Lab, Wire};

/// Anonymous access stays on, as in kubeadm, whose guide's check has no credentials.
const APISERVER_FLAGS: &str =
    "--shutdown-delay-duration=5s --shutdown-watch-termination-grace-period=2s";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Measure only this event
    #[arg(long, value_name = "EVENT")]
    #[arg(value_parser = PossibleValuesParser::new(EVENTS.iter().map(|event| event.name).chain([vip::NAME])))]
    only: Option<String>,
}

/// All that an event can act on.
struct Stage {
    /// apilb comes first.
    balancers: Vec<Balancer>,
    cluster: Cluster,
    lab: Lab,
    /// The connections that fill an accept queue.
    storm: Vec<socket2::Socket>,
}

pub(crate) fn run(options: &Options) {
    let only = options.only.as_deref();
    if only != Some(vip::NAME) {
        on_one_node(options);
    }
    if only.is_none_or(|only| only == vip::NAME) {
        vip::run();
    }
}

fn on_one_node(options: &Options) {
    eprintln!("starting etcd, three apiservers and four balancers");
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let cluster = Cluster::start_apart(&lab, APISERVER_FLAGS);
    let mut stage =
        Stage { balancers: balancers::start(&lab, &cluster), cluster, lab, storm: Vec::new() };

    let chosen = |name| options.only.as_ref().is_none_or(|only| only == name);
    let mut results = Vec::new();
    for event in EVENTS.iter().filter(|event| chosen(event.name)) {
        eprintln!("{}: {}", event.name, event.title);
        results.push((event, measure::event(&mut stage, event)));
    }
    stage.balancers[0].assert_xdp_carried(&stage.lab);
    report::print(&results);
}
