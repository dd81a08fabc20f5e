//! The control socket: one JSON request and one JSON response per connection. A caller may ask to
//! hear each second, before the response, what the agent is waiting for.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufReader, ErrorKind, Write as _},
    net::{IpAddr, Shutdown, SocketAddr},
    os::{fd::AsRawFd as _, unix::fs::PermissionsExt as _},
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::{UnixListener, UnixStream},
    time::timeout,
};

use crate::{
    config::{Name, Service, input},
    error,
    worker::lock,
};

const SOCKET: &str = "control.sock";
/// How long either end may be silent. Attaching XDP can take a NIC several seconds.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Ends a request that asks for progress. It is white space, which the first release's agent ignores
/// and its commands never send.
const WANTS_PROGRESS: &[u8] = b"\t\n";
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// How long a caller waits for an agent that says what it waits for.
const PROGRESS_TIMEOUT: Duration = Duration::from_mins(2);
const UNREADABLE: &str = "the agent cannot read the request";
const NO_ANSWER: &str = "the agent did not answer";

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Request {
    /// Answered with a [`Status`](crate::model::status::Status).
    Status,
    /// Answered with warnings.
    Reload,
    /// Answered with warnings.
    Apply { source: Name, services: Vec<Service>, peers: Vec<IpAddr> },
    /// Answered with warnings.
    Drain { backend: SocketAddr, draining: bool },
    /// A drain that resets what is left after `timeout`. Answered with warnings.
    DrainWithin { backend: SocketAddr, timeout: Duration },
    /// Resets up to `count` of a backend's connections in one service. Answered with how many.
    Rebalance { source: Name, service: Name, backend: SocketAddr, count: u32 },
    /// Passes a request on. Answered with each peer's [`PeerAnswer`](crate::model::status::PeerAnswer).
    Peers(Box<Request>),
    /// Answered with the [`Sources`](crate::model::sources::Sources).
    Sources,
    /// Answered with the [`Settings`](crate::config::Settings).
    Settings,
    /// Answered with the [`Standing`](crate::model::vip::Standing) for a VIP with these addresses.
    Standing { addresses: Vec<IpAddr> },
}

#[derive(Deserialize, Serialize)]
enum Response<T = Value> {
    Ok(T),
    Err(String),
    /// The answer is yet to come, and this is what it waits for.
    Waiting(String),
}

type Describe = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// What a request is waiting for, as a phrase such as "DNS, to look up cp.example".
#[derive(Clone, Default)]
pub(crate) struct Progress(Arc<Mutex<Option<Describe>>>);

impl Progress {
    pub(crate) fn set(&self, what: impl Into<String>) {
        let what = what.into();
        self.set_with(move || Some(what.clone()));
    }

    /// Has `describe` asked each time, for a wait on a worker that goes from one thing to the next.
    pub(crate) fn set_with(&self, describe: impl Fn() -> Option<String> + Send + Sync + 'static) {
        *lock(&self.0) = Some(Arc::new(describe));
    }

    pub(crate) fn get(&self) -> Option<String> {
        let describe = lock(&self.0).clone()?;
        describe()
    }
}

/// A socket's path may have only 107 bytes, so a longer one goes through the directory's descriptor.
fn at_socket<T>(state_dir: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = state_dir.join(SOCKET);
    if std::os::unix::net::SocketAddr::from_pathname(&path).is_ok() {
        return act(&path);
    }
    let directory = File::open(state_dir)?;
    act(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd())))
}

/// Whether an agent listens, or may: one without permission cannot tell.
pub(crate) fn is_served(state_dir: &Path) -> bool {
    let refusal = at_socket(state_dir, |path| std::os::unix::net::UnixStream::connect(path)).err();
    !refusal.is_some_and(|error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
    })
}

/// Asks the agent, and says on standard error what that waits for.
pub(crate) fn call<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> Result<T> {
    call_within(state_dir, request, TIMEOUT)
}

/// The same, with another limit on the agent's silence.
pub(crate) fn call_within<T: DeserializeOwned>(
    state_dir: &Path,
    request: &Request,
    timeout: Duration,
) -> Result<T> {
    let place = state_dir.display();
    let mut stream = at_socket(state_dir, |path| std::os::unix::net::UnixStream::connect(path))
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => error::with_help(
                format!("no agent is running with the state directory {place}"),
                "start one with `apilb run`, or pass its --state-dir",
            ),
            ErrorKind::PermissionDenied => error::with_help(
                format!("no permission to use the control socket in {place}"),
                "run it as root",
            ),
            _ => anyhow!("cannot reach the agent in {place}: {error}"),
        })?;
    let mut send = || -> Result<()> {
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        stream.write_all(&[serde_json::to_vec(request)?, WANTS_PROGRESS.into()].concat())?;
        Ok(stream.shutdown(Shutdown::Write)?)
    };
    send().context(NO_ANSWER)?;
    let (began, mut shown) = (Instant::now(), String::new());
    for response in serde_json::Deserializer::from_reader(BufReader::new(stream)).into_iter() {
        match response.context(NO_ANSWER)? {
            Response::Ok(answer) => return Ok(answer),
            Response::Err(error)
                if error.starts_with(UNREADABLE) && error.contains(": unknown ") =>
            {
                return Err(error::with_help(
                    error,
                    "the agent is older than this command; restart it",
                ));
            }
            Response::Err(error) => bail!(error),
            Response::Waiting(what) if began.elapsed() > PROGRESS_TIMEOUT => {
                return Err(error::with_help(
                    format!("the agent is still waiting for {what}"),
                    "it finishes the command when it can; `apilb status` shows what it waits for",
                ));
            }
            Response::Waiting(what) if what != shown => {
                eprintln!("waiting for {}", error::printable(&what));
                shown = what;
            }
            Response::Waiting(_) => {}
        }
    }
    bail!(NO_ANSWER)
}

/// Listens, in a state directory that the caller has locked.
pub(crate) fn serve<F: Future<Output = Result<Value>> + Send + 'static>(
    state_dir: &Path,
    respond: impl Fn(Request, Progress) -> F + Clone + Send + 'static,
) -> Result<()> {
    let listener = at_socket(state_dir, |path| {
        // Left by an earlier agent, if it is there.
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    });
    let listener = listener
        .with_context(|| format!("cannot listen on {}", state_dir.join(SOCKET).display()))?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(answer(stream, respond.clone()))),
                Err(error) => {
                    log::warn!("cannot accept on the control socket: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    });
    Ok(())
}

async fn answer<F: Future<Output = Result<Value>> + Send + 'static>(
    mut stream: UnixStream,
    respond: impl FnOnce(Request, Progress) -> F,
) -> Result<()> {
    // The socket's mode is set only just after it appears.
    let caller = stream.peer_cred()?.uid();
    anyhow::ensure!(caller == 0 || caller == nix::unistd::geteuid().as_raw());
    let mut bytes = Vec::new();
    timeout(TIMEOUT, (&mut stream).take(input::MAX_BYTES + 1).read_to_end(&mut bytes)).await??;
    let response = match serde_json::from_slice(&bytes) {
        _ if bytes.len() as u64 > input::MAX_BYTES => {
            Response::Err(format!("the request is larger than {} MiB", input::MAX_BYTES >> 20))
        }
        Ok(request) => {
            // A task of its own, so that a change is finished even if the caller leaves.
            let progress = Progress::default();
            let mut task = tokio::spawn(respond(request, progress.clone()));
            loop {
                if let Ok(outcome) = timeout(PROGRESS_INTERVAL, &mut task).await {
                    break outcome?
                        .map_or_else(|error| Response::Err(format!("{error:#}")), Response::Ok);
                }
                if let Some(what) = progress.get().filter(|_| bytes.ends_with(WANTS_PROGRESS)) {
                    write(&mut stream, &Response::Waiting(what)).await?;
                }
            }
        }
        Err(error) => Response::Err(format!("{UNREADABLE}: {error}")),
    };
    write(&mut stream, &response).await
}

async fn write(stream: &mut UnixStream, response: &Response) -> Result<()> {
    Ok(timeout(TIMEOUT, stream.write_all(&serde_json::to_vec(response)?)).await??)
}
