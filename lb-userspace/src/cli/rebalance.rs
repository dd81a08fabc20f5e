//! `apilb rebalance`. The command sets the pace, so that it stops with the operator's Ctrl-C.

use std::{
    net::SocketAddr,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;

use super::output::{count, print};
use crate::{
    api::control::{self, Request},
    config::{Algorithm, Name},
    error::{self, printable},
    model::{
        health::{ClientPath, State},
        status::{Backend, Service, Status},
    },
    plan::rebalance::surpluses,
};

/// Lower bound on the time between two batches, since each has the agent scan its table.
const SHORTEST_STEP: Duration = Duration::from_millis(200);

#[derive(Args)]
pub(super) struct Rebalance {
    /// The service to even out [default: all]
    #[arg(long, value_name = "NAME")]
    service: Option<Name>,
    /// The time that the resets are spread over
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = super::duration)]
    over: Duration,
    /// Only say what would be reset
    #[arg(long)]
    dry_run: bool,
}

/// A backend that has too many connections.
struct Surplus<'a> {
    service: &'a Service,
    backend: SocketAddr,
    count: u32,
    ordered: u32,
}

pub(super) fn rebalance(state_dir: &Path, arguments: &Rebalance) -> Result<()> {
    let status: Status = control::call(state_dir, &Request::Status)?;
    ensure!(
        !status.resets.is_empty(),
        error::with_help("the agent is older than this command", "restart it")
    );
    let is_meant =
        |service: &&Service| arguments.service.as_ref().is_none_or(|name| service.name == *name);
    let services: Vec<_> = status.services.iter().filter(is_meant).collect();
    if let Some(name) = &arguments.service {
        ensure!(!services.is_empty(), "there is no service `{name}`");
    }
    let (mut work, has_other) = (Vec::new(), services.iter().any(|it| obstacle(it).is_none()));
    for service in services {
        if let Some(obstacle) = obstacle(service) {
            let message =
                printable(&format!("service `{}` is left alone: {obstacle}", service.name));
            ensure!(has_other, message);
            eprintln!("warning: {message}");
        } else {
            work.extend(
                [true, false]
                    .into_iter()
                    .map(|is_ipv4| plan(service, is_ipv4))
                    .collect::<Result<Vec<_>>>()?
                    .into_iter()
                    .flatten(),
            );
        }
    }
    let total: u32 = work.iter().map(|surplus| surplus.count).sum();
    let connections = count(total as usize, "connection");
    if total == 0 {
        return print("there is nothing to even out");
    }
    if arguments.dry_run {
        return print(format!("would reset {connections}"));
    }
    print(format!("resetting {connections} over {}", humantime::format_duration(arguments.over)))?;
    let done = carry_out(state_dir, &mut work, total, arguments.over)?;
    print(format!("reset {}", count(done, "connection")))
}

/// Why resets would not even the service out.
fn obstacle(service: &Service) -> Option<&'static str> {
    if service.sticky {
        Some("it is `sticky`, so its clients would come back to the same backends")
    } else if !service.frontends.is_empty() && service.standby_frontends == service.frontends {
        Some("another node holds its VIP, so run this there")
    } else {
        None
    }
}

/// The surpluses among the backends of one address family that take new connections. Prints them.
fn plan(service: &Service, is_ipv4: bool) -> Result<Vec<Surplus<'_>>> {
    let takes_part = |backend: &&Backend| {
        backend.in_pool
            && backend.state == State::Up
            && backend.client_path != ClientPath::Blocked
            && backend.address.is_ipv4() == is_ipv4
    };
    let backends: Vec<_> = service.backends.iter().filter(takes_part).collect();
    let loads: Vec<_> =
        backends.iter().map(|backend| (backend.connections, backend.weight)).collect();
    let mut work = Vec::new();
    for (backend, count) in
        backends.into_iter().zip(surpluses(&loads)).filter(|&(_, count)| count > 0)
    {
        print(printable(&format!(
            "{} {}: {count} of {}",
            service.name, backend.address, backend.connections
        )))?;
        work.push(Surplus { service, backend: backend.address, count, ordered: 0 });
    }
    if !work.is_empty() && service.algorithm != Algorithm::LeastConnections {
        eprintln!(
            "warning: with {}, some of those clients come back to the same backend",
            service.algorithm
        );
    }
    Ok(work)
}

/// Returns how many connections were reset.
fn carry_out(state_dir: &Path, work: &mut [Surplus], total: u32, over: Duration) -> Result<usize> {
    let most_steps =
        u32::try_from(over.as_millis() / SHORTEST_STEP.as_millis()).unwrap_or(u32::MAX);
    let (steps, start, mut done) = (total.min(most_steps).max(1), Instant::now(), 0);
    for step in 1..=steps {
        sleep((over / steps * (step - 1)).saturating_sub(start.elapsed()));
        for Surplus { service, backend, count, ordered } in work.iter_mut() {
            let due = u32::try_from((u64::from(*count) * u64::from(step)).div_ceil(steps.into()))?;
            let count = due - std::mem::replace(ordered, due);
            if count > 0 {
                let (source, service) = (service.source.clone(), service.name.clone());
                done += control::call::<usize>(
                    state_dir,
                    &Request::Rebalance { source, service, backend: *backend, count },
                )?;
            }
        }
    }
    Ok(done)
}
