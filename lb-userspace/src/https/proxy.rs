//! Connects through a kubeconfig's `proxy-url`.

use anyhow::{Context as _, Result, bail};
use hyper::Uri;
use hyper_util::client::{
    legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    proxy::matcher::Matcher,
};
use tokio::net::TcpStream;
use tower_service::Service as _;

/// An error never quotes `proxy`, which may hold a password.
pub(super) async fn connect(proxy: &str, server: Uri) -> Result<TcpStream> {
    let proxy = Matcher::builder().all(proxy).build().intercept(&server);
    let proxy = proxy.context("the proxy-url is no URL of a proxy")?;
    let (address, mut tcp) = (proxy.uri().clone(), HttpConnector::new());
    tcp.enforce_http(false);
    let stream = match address.scheme_str() {
        Some("http") => {
            let tunnel = Tunnel::new(address.clone(), tcp);
            let mut tunnel =
                proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
            tunnel.call(server).await.map_err(anyhow::Error::from)
        }
        Some("socks5" | "socks5h") => {
            let mut socks = SocksV5::new(address.clone(), tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            socks.call(server).await.map_err(anyhow::Error::from)
        }
        _ => bail!("cannot use the proxy {address}: apilb speaks only http and socks5 to a proxy"),
    };
    Ok(stream.with_context(|| format!("cannot connect through the proxy {address}"))?.into_inner())
}
