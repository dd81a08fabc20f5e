//! The nginx that kubeapi-load-balancer left on this machine, and when apilb may take its place.

use std::{
    collections::BTreeSet,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use futures_util::future::join_all;
use tokio::{net::TcpStream, runtime, time::timeout};

use super::{
    decision::Decision,
    facts::Facts,
    host::{self, Host},
    systemd::systemctl,
    translate::front_port,
    unit_status::Line,
};
use crate::{config::Service, https::ServerCertificate, import};

/// The link by which the old charm enables its site.
const SITE: &str = "etc/nginx/sites-enabled/apilb";
const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Nginx {
    site: PathBuf,
    pub ports: BTreeSet<u16>,
}

impl Nginx {
    pub(super) fn find(root: &Path) -> Option<Self> {
        let site = root.join(SITE);
        let ports = import::nginx_ports(&fs::read_to_string(&site).ok()?);
        Some(Self { site, ports })
    }

    /// Why `decision` would serve nginx's clients worse than nginx does.
    pub(super) fn must_stay(&self, facts: Facts, decision: &Decision) -> Option<Line> {
        if facts.ledger.is_guess && !facts.model.leader {
            return Some(("waiting", "waiting for the leader to run this charm".to_owned()));
        }
        if let Some(problem) = decision.memory.lacks.iter().chain(&decision.problems).next() {
            return Some(("blocked", problem.clone()));
        }
        if !decision.has_endpoints {
            return Some(("waiting", "waiting for a relation that supplies endpoints".to_owned()));
        }
        let names = decision.in_use.iter().map(|(host, _)| host).chain(&facts.options.extra_sans);
        let is_nginxs = |service: &&Service| self.ports.contains(&front_port(service));
        let backends = decision.services.iter().filter(is_nginxs).flat_map(Service::addresses);
        let problem = check_certificates(&backends.collect(), &names.collect()).err()?;
        Some(("blocked", format!("{problem:#}")))
    }

    /// Stops it for good. Its package and the site's file stay, for the way back.
    pub(super) fn stop(self) -> Result<()> {
        systemctl(&["disable", "--now", "nginx.service"])?;
        // Only later revisions of the old charm have it.
        let _ = systemctl(&["disable", "--now", "nginx-prometheus-exporter.service"]);
        fs::remove_file(&self.site)
            .with_context(|| format!("cannot remove {}", self.site.display()))
    }
}

/// Fails unless each backend has all of `names`, since clients will see its certificate and not nginx's.
fn check_certificates(backends: &BTreeSet<SocketAddr>, names: &BTreeSet<&Host>) -> Result<()> {
    let fetch = async |&backend: &SocketAddr| {
        let shake_hands =
            async { ServerCertificate::fetch(TcpStream::connect(backend).await?).await };
        let certificate = async { timeout(TIMEOUT, shake_hands).await? }.await;
        certificate.with_context(|| format!("cannot read the certificate of {backend}"))
    };
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let mut missing = BTreeSet::new();
    for certificate in runtime.block_on(join_all(backends.iter().map(fetch))) {
        let certificate = certificate?;
        missing.extend(names.iter().copied().filter(|name| !certificate.has_name(&name.0)));
    }
    ensure!(missing.is_empty(), "add {} to the control plane's extra_sans", host::join(missing));
    Ok(())
}
