//! A client of real apiservers. Like client-go, it speaks HTTP/2 and shows a certificate.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use h2::{PingPong, RecvStream, client::SendRequest};
use rustls::{
    ClientConfig, RootCertStore,
    client::Resumption,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _},
};
use serde_json::Value;
use tokio::{
    net::TcpStream,
    runtime::{self, Runtime},
    task::JoinHandle,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use crate::{Host, Lab, stretched};

/// How long a request to an apiserver may take on an idle machine, from its SYN on.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The administrator, on the lab's client host.
pub struct Api {
    runtime: Runtime,
    pub(crate) tls: TlsConnector,
}

impl Api {
    pub(crate) fn new(lab: &Lab) -> Self {
        Self::on(&lab.client, &lab.pki())
    }

    /// `pki` is a directory with `ca.crt`, `admin.crt` and `admin.key`.
    pub(crate) fn on(host: &Host, pki: &str) -> Self {
        let host = host.clone();
        let certificate = |name| {
            CertificateDer::from_pem_file(format!("{pki}/{name}.crt")).expect("no certificate")
        };
        let key = PrivateKeyDer::from_pem_file(format!("{pki}/admin.key")).expect("no key");
        let mut roots = RootCertStore::empty();
        roots.add(certificate("ca")).expect("bad CA");
        #[expect(deprecated, reason = "ring, as in the agent")]
        let builder = ClientConfig::builder();
        let mut tls = builder
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate("admin")], key)
            .expect("bad key");
        tls.alpn_protocols = vec![b"h2".to_vec()];
        tls.resumption = Resumption::disabled();
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .on_thread_start(move || host.enter())
            .enable_all()
            .build()
            .expect("cannot start a runtime");
        Self { runtime, tls: Arc::new(tls).into() }
    }

    /// Reads `path` over a new connection.
    ///
    /// # Errors
    ///
    /// Unless the answer is a success, and comes in time.
    pub fn get(&self, server: SocketAddr, path: &'static str) -> Result<String> {
        let tls = self.tls.clone();
        let get = async move {
            Session::open(&tls, TcpStream::connect(server).await?).await?.get(path).await
        };
        self.join(self.spawn(async { timeout(stretched(REQUEST_TIMEOUT), get).await? }))
    }

    /// Runs a task on the client host, which the calling thread is not on.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.runtime.spawn(task)
    }

    pub(crate) fn join<T>(&self, task: JoinHandle<T>) -> T {
        self.runtime.block_on(task).expect("a client's task failed")
    }
}

/// One connection. It closes when dropped.
pub(crate) struct Session {
    requests: SendRequest<Bytes>,
    pub pings: PingPong,
    driver: JoinHandle<Result<(), h2::Error>>,
}

impl Session {
    pub(crate) async fn open(tls: &TlsConnector, socket: TcpStream) -> Result<Self> {
        socket.set_nodelay(true)?;
        // Every apiserver's certificate has this name, so any address may lead to it.
        let stream = tls.connect("kubernetes".try_into()?, socket).await?;
        let (requests, mut connection) = h2::client::handshake(stream).await?;
        let pings = connection.ping_pong().context("the pings are taken")?;
        Ok(Self { requests, pings, driver: tokio::spawn(connection) })
    }

    /// Sends a request, and returns the body of a successful answer as it comes.
    pub(crate) async fn stream(&self, path: &str) -> Result<RecvStream> {
        let request = http::Request::get(format!("https://kubernetes{path}")).body(())?;
        let (response, _) = self.requests.clone().ready().await?.send_request(request, true)?;
        let response = response.await?;
        ensure!(response.status().is_success(), "{path} answers {}", response.status());
        Ok(response.into_body())
    }

    pub(crate) async fn get(&self, path: &str) -> Result<String> {
        let (mut body, mut text) = (self.stream(path).await?, String::new());
        while let Some(part) = next_part(&mut body).await? {
            text += &part;
        }
        Ok(text)
    }

    /// Asks the apiserver for its own address, which it knows without etcd.
    pub(crate) async fn apiserver(&self) -> Result<SocketAddr> {
        let versions: Value = serde_json::from_str(&self.get("/api").await?)?;
        let address = versions["serverAddressByClientCIDRs"][0]["serverAddress"].as_str();
        Ok(address.context("/api names no server")?.parse()?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

pub(crate) async fn next_part(body: &mut RecvStream) -> Result<Option<String>> {
    let Some(bytes) = body.data().await.transpose()? else { return Ok(None) };
    body.flow_control().release_capacity(bytes.len())?;
    Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
}
