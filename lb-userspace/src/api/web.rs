//! `/metrics`, `/livez` and `/readyz`. The last two fail if the status is stale.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::{Context as _, Result};
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, task::JoinSet, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::model::status::Status;

/// Further clients wait in the listener's queue.
const CLIENTS: usize = 64;
/// How long a client may take in all.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A function that reads the status.
pub(crate) trait ReadStatus: Fn() -> Self::Reading + Clone + Send + Sync + 'static {
    type Reading: Future<Output = Result<Status>> + Send;
}

impl<F, R> ReadStatus for F
where
    F: Fn() -> R + Clone + Send + Sync + 'static,
    R: Future<Output = Result<Status>> + Send,
{
    type Reading = R;
}

/// A running server.
pub(crate) struct Web {
    address: SocketAddr,
    task: AbortOnDropHandle<()>,
}

impl Web {
    pub(crate) async fn start(address: SocketAddr, status: impl ReadStatus) -> Result<Self> {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot serve metrics on {address}"))?;
        Ok(Self { address, task: AbortOnDropHandle::new(tokio::spawn(serve(listener, status))) })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns once the port is free.
    pub(crate) async fn stop(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}

async fn serve(listener: TcpListener, status: impl ReadStatus) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = clients.join_next() => {}
            accepted = listener.accept(), if clients.len() < CLIENTS => match accepted {
                Ok((stream, _)) => {
                    let status = status.clone();
                    let service = service_fn(move |request| respond(request, status.clone()));
                    let mut http = http1::Builder::new();
                    clients.spawn(timeout(TIMEOUT, http.keep_alive(false).max_buf_size(1 << 14).serve_connection(TokioIo::new(stream), service)));
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
        }
    }
}

async fn respond(
    request: Request<Incoming>,
    status: impl ReadStatus,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let status = status();
    let ok = |()| "ok\n".to_owned();
    let (code, body) = if matches!(*request.method(), Method::GET | Method::HEAD) {
        let page = match request.uri().path() {
            "/metrics" => Some(status.await.and_then(|status| status.metrics())),
            "/livez" => Some(status.await.and_then(|status| status.check_live()).map(ok)),
            "/readyz" => Some(status.await.and_then(|status| status.check_ready(&[])).map(ok)),
            _ => None,
        };
        match page {
            Some(Ok(page)) => (StatusCode::OK, page),
            Some(Err(error)) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")),
            None => (StatusCode::NOT_FOUND, "there are /metrics, /livez and /readyz\n".to_owned()),
        }
    } else {
        (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD\n".to_owned())
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    Ok(response)
}
