//! Follows the ready endpoints of a Kubernetes service: lists them once, and then watches.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context as _, Result, ensure};
use http_body_util::BodyExt as _;
use hyper::StatusCode;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::endpoints::List;
use crate::{
    config::{BackendAddress, EndpointSlices, Frontend, Profile, Service},
    https::{Connection, Kubeconfig},
    worker,
};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BODY: usize = 8 << 20;
/// The pause after a failure, and between two lists for a user who may not watch.
const PAUSE: Duration = Duration::from_secs(1);
/// How long a watch is asked to last. One that outlasts that has a server that is frozen or gone.
const WATCH_TIME: Duration = Duration::from_secs(5);
/// The least of each for a worker, whose pause also doubles with each failure, up to the third.
const WORKER_PAUSE: Duration = Duration::from_secs(2);
const WORKER_WATCH_TIME: Duration = Duration::from_mins(5);
const WORKER_LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a watch's connection may be idle, before TCP asks whether its server is alive.
const KEEP_ALIVE_TIME: Duration = Duration::from_secs(15);

/// What to list, and the service that it is for.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct Query {
    pub spec: EndpointSlices,
    frontends: Vec<Frontend>,
    listed: Vec<BackendAddress>,
    profile: Profile,
}

impl Query {
    pub(super) fn of(service: &Service, profile: Profile) -> Option<Self> {
        let listed = service.backends.iter().map(|backend| backend.address.clone()).collect();
        let (spec, frontends) = (service.endpoint_slices.clone()?, service.frontends.clone());
        Some(Self { spec, frontends, listed, profile })
    }

    /// The pause before the next list, after so many in a row that no lasting watch followed.
    fn pause(&self, failures: u32) -> Duration {
        match self.profile {
            Profile::Standard => PAUSE,
            Profile::Worker => {
                spread(WORKER_PAUSE.saturating_mul(1 << failures.min(8)).min(WORKER_LONGEST_PAUSE))
            }
        }
    }

    fn watch_time(&self, is_fallback: bool) -> Duration {
        match self.profile {
            Profile::Standard => WATCH_TIME,
            Profile::Worker if is_fallback => spread(WORKER_LONGEST_PAUSE),
            Profile::Worker => spread(WORKER_WATCH_TIME),
        }
    }
}

/// From `least` to twice that.
fn spread(least: Duration) -> Duration {
    least.mul_f64(1.0 + fastrand::f64())
}

/// A connection to the API, and what it has said.
struct Session {
    connection: Connection,
    /// The slices' path, with the start of a query.
    path: String,
    list: List,
    /// Whether it goes to a backend, since the kubeconfig's server has failed.
    is_fallback: bool,
}

/// Reports each answer, and each failure to get one. `last` are the endpoints that were found before.
pub(super) async fn follow(
    query: &Query,
    mut last: Vec<SocketAddr>,
    mut report: impl FnMut(Result<Vec<SocketAddr>>),
) {
    let mut failures = 0;
    loop {
        match load(query).await {
            // That has cost the API nothing.
            Err(error) => {
                report(Err(NoKubeconfig(error).into()));
                failures = 0;
            }
            Ok(api) => match open(&api, query, &last).await {
                Err(error) => report(Err(error)),
                Ok(session) => {
                    let began = tokio::time::Instant::now();
                    let take = |list: &List| {
                        let found = list.ready(query.spec.port.as_deref());
                        if !found.is_empty() {
                            last.clone_from(&found);
                        }
                        report(Ok(found));
                    };
                    // The next list says whether the API is in trouble.
                    let _ = session.follow(query, take).await;
                    if began.elapsed() >= WORKER_LONGEST_PAUSE {
                        failures = 0;
                    }
                }
            },
        }
        sleep(query.pause(failures)).await;
        failures = failures.saturating_add(1);
    }
}

async fn load(query: &Query) -> Result<Kubeconfig> {
    let path = query.spec.kubeconfig.clone();
    let what = path.as_ref().map(|path| format!("the kubeconfig {}", path.display()));
    let what = what.unwrap_or("the pod's service account".to_owned());
    worker::read_files(what, move || Kubeconfig::load_or_in_cluster(path.as_deref())).await
}

async fn open(api: &Kubeconfig, query: &Query, last: &[SocketAddr]) -> Result<Session> {
    let first = Session::open(api, api.connect(), query).await;
    // The API may be behind this very service, which may not be attached yet or may not balance the
    // host's own connections. Its backends must show the same certificate, so they are as safe to ask.
    let is_unreached = first.as_ref().is_err_and(|error| !error.is::<Denied>());
    if is_unreached && query.frontends.iter().any(|frontend| frontend.port() == api.port) {
        let known =
            last.iter().copied().map(BackendAddress::Ip).chain(query.listed.iter().cloned());
        for backend in known.map(|backend| backend.to_string()).collect::<Vec<_>>() {
            let connect = async { Ok(TcpStream::connect(backend).await?) };
            if let Ok(session) = Session::open(api, connect, query).await {
                return Ok(Session { is_fallback: true, ..session });
            }
        }
    }
    first
}

/// Why the kubeconfig cannot be used.
#[derive(Debug)]
pub(super) struct NoKubeconfig(anyhow::Error);

impl std::fmt::Display for NoKubeconfig {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:#}", self.0)
    }
}

impl std::error::Error for NoKubeconfig {}

/// The API does not let this user list, and no other server of it would.
#[derive(Debug)]
struct Denied;

impl std::fmt::Display for Denied {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("its user needs to `list` and `watch` `endpointslices`, as worker-rbac.yaml grants a node")
    }
}

impl std::error::Error for Denied {}

impl Session {
    async fn open(
        api: &Kubeconfig,
        connect: impl Future<Output = Result<TcpStream>>,
        query: &Query,
    ) -> Result<Self> {
        let (namespace, name) = query.spec.namespace_and_name();
        let path = format!(
            "{}/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3D{name}",
            api.prefix
        );
        let exchange = async {
            let stream = connect.await?;
            let keep_alive = TcpKeepalive::new().with_time(KEEP_ALIVE_TIME).with_interval(PAUSE);
            SockRef::from(&stream).set_tcp_keepalive(&keep_alive)?;
            let mut connection = api.open(stream).await?;
            let list = list(&mut connection, &path).await?;
            Ok(Self { connection, path, list, is_fallback: false })
        };
        timeout(TIMEOUT, exchange).await.ok().context("the API does not answer")?
    }

    /// Passes each state of the slices to `take`, for as long as the connection serves.
    async fn follow(mut self, query: &Query, mut take: impl FnMut(&List)) -> Result<()> {
        take(&self.list);
        loop {
            let (time, began) = (query.watch_time(self.is_fallback), tokio::time::Instant::now());
            if !timeout(time + TIMEOUT, self.watch(time, &mut take)).await?? {
                break;
            }
            // The kubeconfig's server gets another try, and a server that ends each watch at once a pause.
            if self.is_fallback || began.elapsed() < time / 2 {
                return Ok(());
            }
        }
        loop {
            sleep(query.pause(u32::MAX)).await;
            take(&timeout(TIMEOUT, list(&mut self.connection, &self.path)).await??);
        }
    }

    /// Watches until the server ends that, after `time`. Returns whether the user may.
    async fn watch(&mut self, time: Duration, take: &mut impl FnMut(&List)) -> Result<bool> {
        let path = format!(
            "{}&watch=1&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            self.path,
            time.as_secs(),
            self.list.version()
        );
        let (status, mut body) = self.connection.stream(&path).await?;
        let mut pending = Vec::new();
        while let Some(frame) = body.frame().await.transpose()? {
            pending.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            ensure!(pending.len() <= MAX_BODY, "the API's event is too long");
            while let Some(end) = pending.iter().position(|&byte| byte == b'\n')
                && status.is_success()
            {
                self.list.apply(pending.drain(..=end).as_slice())?;
                take(&self.list);
            }
        }
        ensure!(status.is_success() || status == StatusCode::FORBIDDEN, "the API answers {status}");
        Ok(status.is_success())
    }
}

async fn list(connection: &mut Connection, path: &str) -> Result<List> {
    // `resourceVersion=0` is answered from the apiserver's cache, also while etcd stalls.
    let (status, body) = connection.get(&format!("{path}&resourceVersion=0"), MAX_BODY).await?;
    if status == StatusCode::FORBIDDEN {
        return Err(Denied).context(format!("the API answers {status}"));
    }
    ensure!(status.is_success(), "the API answers {status}");
    serde_json::from_slice(&body.context("the API's answer is cut off")?)
        .context("the API's answer is no list")
}
