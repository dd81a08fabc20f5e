//! The command that shows packets.

mod event;
mod pcap;

use std::{
    fs::{File, TryLockError},
    io::{self, ErrorKind, Write},
    net::SocketAddr,
    os::unix::fs::OpenOptionsExt as _,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use clap::Args;
use event::{Event, Summary};
use pcap::Pcap;
use tokio::signal::unix::{SignalKind, signal};

use super::filter::Filter;
use crate::{
    api::control::{self, Request},
    config::Period,
    datapath::observe::Tap,
    model::status::Status,
};

const POLL: Duration = Duration::from_millis(20);

#[derive(Args)]
pub(super) struct Trace {
    /// Also write the packets to this pcap file; with - only that, to standard output
    #[arg(long, short = 'w', value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Stop after this many packets
    #[arg(long, short, value_name = "N")]
    count: Option<usize>,
    /// Stop after this long, such as 10s
    #[arg(long, value_name = "TIME")]
    duration: Option<Period>,
    #[command(flatten)]
    filter: Filter,
}

pub(super) async fn trace(trace: &Trace, state_dir: &Path) -> Result<()> {
    let status: Status = control::call(state_dir, &Request::Status)?;
    trace.filter.check(&status)?;
    let lock = File::create(state_dir.join("trace.lock")).context("cannot lock the trace")?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another `apilb trace` is running"),
        locked => locked?,
    }
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut tap = Tap::open(&status.pin_dir).context("cannot trace")?;
    let shown = tokio::select! {
        shown = show(trace, &status, &mut tap) => shown,
        () = tokio::time::sleep(trace.duration.map_or(Duration::MAX, |period| period.0)) => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    };
    if tap.lost > 0 {
        eprintln!(
            "warning: {} copies were lost, since packets came faster than they were read",
            tap.lost
        );
    }
    // A reader such as `head` may stop early.
    shown.or_else(|error| match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(ErrorKind::BrokenPipe) => Ok(()),
        _ => Err(error),
    })
}

async fn show(trace: &Trace, status: &Status, tap: &mut Tap) -> Result<()> {
    let is_piped = trace.pcap.as_deref() == Some(Path::new("-"));
    let create = |path: &Path| -> Result<Box<dyn Write>> {
        if is_piped {
            return Ok(Box::new(io::stdout()));
        }
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        Ok(Box::new(file.with_context(|| format!("cannot create {}", path.display()))?))
    };
    let mut pcap = trace.pcap.as_deref().map(create).transpose()?.map(Pcap::start).transpose()?;
    let mut left = trace.count.unwrap_or(usize::MAX);
    eprintln!("tracing; Ctrl-C stops");
    while left > 0 {
        tokio::time::sleep(POLL).await;
        for event in tap
            .read()?
            .into_iter()
            .map(Event::new)
            .filter(|event| is_wanted(event, &trace.filter, status))
            .take(left)
        {
            pcap.iter_mut().try_for_each(|pcap| pcap.write(&event))?;
            if !is_piped {
                writeln!(io::stdout(), "{event}")?;
            }
            left -= 1;
        }
    }
    Ok(())
}

/// A packet does not say which way it goes, so both are tried.
fn is_wanted(Event { before, after, .. }: &Event, filter: &Filter, status: &Status) -> bool {
    let ends =
        |summary: &Option<Summary>| summary.as_ref().map(|summary| [summary.from, summary.to]);
    let [from, to] = ends(before).unwrap_or([SocketAddr::from(([0; 4], 0)); 2]);
    let [new_from, new_to] = ends(after).unwrap_or([from, to]);
    filter.admits([from, to, new_from, new_to], status)
        || filter.admits([new_to, new_from, to, from], status)
}
