//! The control socket: one JSON request and one JSON response per connection.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read as _, Write as _},
    net::{IpAddr, Shutdown, SocketAddr},
    os::{fd::AsRawFd as _, unix::fs::PermissionsExt as _},
    path::Path,
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::{UnixListener, UnixStream},
    sync::{mpsc, oneshot},
};

use crate::{
    config::{Name, Service, input},
    error,
};

const SOCKET: &str = "control.sock";
/// Attaching XDP can take a NIC several seconds.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Answered with a [`Status`](crate::model::status::Status).
    Status,
    /// Answered with warnings.
    Reload,
    /// Answered with warnings.
    Apply { source: Name, services: Vec<Service>, peers: Vec<IpAddr> },
    /// Answered with warnings.
    Drain { backend: SocketAddr, draining: bool },
    /// Answered with the [`Sources`](crate::model::sources::Sources).
    Sources,
    /// Answered with the [`Settings`](crate::config::Settings).
    Settings,
}

type Response<T = serde_json::Value> = Result<T, String>;

/// A request, and the way to answer it.
pub struct Call {
    pub request: Request,
    pub answer: oneshot::Sender<Response>,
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
pub fn is_served(state_dir: &Path) -> bool {
    let refusal = at_socket(state_dir, |path| std::os::unix::net::UnixStream::connect(path)).err();
    !refusal.is_some_and(|error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
    })
}

/// Asks the agent.
pub fn call<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> Result<T> {
    call_within(state_dir, request, TIMEOUT)
}

/// The same, with another limit on the wait.
pub fn call_within<T: DeserializeOwned>(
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
    let mut exchange = || -> Result<Response<T>> {
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        stream.write_all(&serde_json::to_vec(request)?)?;
        stream.shutdown(Shutdown::Write)?;
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes)?;
        Ok(serde_json::from_slice(&bytes)?)
    };
    exchange().context("the agent did not answer")?.map_err(|error| anyhow!(error))
}

/// Listens, in a state directory that the caller has locked.
pub fn serve(state_dir: &Path) -> Result<mpsc::Receiver<Call>> {
    let listener = at_socket(state_dir, |path| {
        // Left by an earlier agent, if it is there.
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    });
    let listener = listener
        .with_context(|| format!("cannot listen on {}", state_dir.join(SOCKET).display()))?;
    let (calls, receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(tokio::time::timeout(
                    TIMEOUT,
                    converse(stream, calls.clone()),
                ))),
                Err(error) => {
                    log::warn!("cannot accept on the control socket: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    });
    Ok(receiver)
}

async fn converse(mut stream: UnixStream, calls: mpsc::Sender<Call>) -> Result<()> {
    // The socket's mode is set only just after it appears.
    let caller = stream.peer_cred()?.uid();
    anyhow::ensure!(caller == 0 || caller == nix::unistd::geteuid().as_raw());
    let mut bytes = Vec::new();
    (&mut stream).take(input::MAX_BYTES + 1).read_to_end(&mut bytes).await?;
    let response = match serde_json::from_slice(&bytes) {
        _ if bytes.len() as u64 > input::MAX_BYTES => {
            Err(format!("the request is larger than {} MiB", input::MAX_BYTES >> 20))
        }
        Ok(request) => {
            let (answer, answered) = oneshot::channel();
            calls.send(Call { request, answer }).await?;
            answered.await?
        }
        Err(error) => Err(format!("the agent cannot read the request: {error}")),
    };
    Ok(stream.write_all(&serde_json::to_vec(&response)?).await?)
}
