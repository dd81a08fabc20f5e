//! The status for Prometheus. Names and labels are a contract.

use std::{collections::BTreeMap, time::UNIX_EPOCH};

use anyhow::Result;
use prometheus::{CounterVec, Gauge, GaugeVec, Opts, Registry, TextEncoder, proto};

use crate::{
    config::Forwarding,
    model::{
        health::{ClientPath, ProbeTimes, State},
        status::{Backend, Service, Status},
    },
};

const BACKEND: [&str; 3] = ["source", "service", "backend"];

struct Metrics(Registry);

impl Metrics {
    /// Adds a metric, which is a counter if its name ends as one must.
    fn add<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([String; N], u64)>,
    ) -> Result<()> {
        let options = Opts::new(format!("apilb_{name}"), help);
        #[expect(clippy::cast_precision_loss, reason = "Prometheus has no other numbers")]
        let samples = samples.into_iter().map(|(labels, value)| (labels, value as f64));
        if name.ends_with("_total") {
            let metric = CounterVec::new(options, &labels)?;
            samples.for_each(|(labels, value)| metric.with_label_values(&labels).inc_by(value));
            Ok(self.0.register(Box::new(metric))?)
        } else {
            let metric = GaugeVec::new(options, &labels)?;
            samples.for_each(|(labels, value)| metric.with_label_values(&labels).set(value));
            Ok(self.0.register(Box::new(metric))?)
        }
    }

    fn one(&self, name: &str, help: &str, value: u64) -> Result<()> {
        self.add(name, help, [], [([], value)])
    }
}

impl Status {
    /// In the text format.
    pub(crate) fn metrics(&self) -> Result<String> {
        let metrics = Metrics(Registry::new());
        self.add_agent(&metrics)?;
        self.add_datapath(&metrics)?;
        self.add_services(&metrics)?;
        self.add_replication(&metrics)?;
        self.add_verdicts(&metrics)?;
        self.add_vip(&metrics)?;
        let mut families = metrics.0.gather();
        families.extend(Some(self.probe_times()).filter(|family| !family.get_metric().is_empty()));
        Ok(TextEncoder::new().encode_to_string(&families)?)
    }

    /// Each backend, with its values for [`BACKEND`].
    fn backends(&self) -> impl Iterator<Item = ([String; 3], &Backend)> {
        self.services.iter().flat_map(|service| {
            service.backends.iter().map(move |backend| {
                (
                    [
                        service.source.to_string(),
                        service.name.to_string(),
                        backend.address.to_string(),
                    ],
                    backend,
                )
            })
        })
    }

    fn add_verdicts(&self, metrics: &Metrics) -> Result<()> {
        let resets = self.resets.iter().map(|(cause, &count)| ([cause.clone()], count));
        metrics.add("resets_total", "Connections that the agent has reset.", ["cause"], resets)?;
        let resets = self.backends().flat_map(|([source, service, address], backend)| {
            let labels = move |cause: &String| {
                [source.clone(), service.clone(), address.clone(), cause.clone()]
            };
            backend.resets.iter().map(move |(cause, &count)| (labels(cause), count))
        });
        metrics.add(
            "backend_resets_total",
            "The backend's connections that the agent has reset.",
            ["source", "service", "backend", "cause"],
            resets,
        )?;
        let add = |name, help, value: fn(&Backend) -> u64| {
            metrics.add(
                name,
                help,
                BACKEND,
                self.backends().map(|(labels, it)| (labels, value(it))),
            )
        };
        add(
            "backend_retried_syns_total",
            "SYNs that the backend rejected, and that were sent again.",
            |it| it.retried_syns,
        )?;
        add("backend_unanswered_syns_total", "SYNs that the backend left unanswered.", |it| {
            it.unanswered_syns
        })?;
        add(
            "backend_detour",
            "1 if clients reach the backend only from the node's address.",
            |it| (it.client_path == ClientPath::Detour).into(),
        )?;
        add(
            "backend_guarded_connections",
            "The straight connections that `guard` tracks.",
            |it| it.guarded.into(),
        )?;
        add("backend_direct", "1 if the backend's new connections get direct return.", |it| {
            (it.forwarding == Forwarding::Direct).into()
        })?;
        add("backend_blocked", "1 if probes reach the backend, and clients do not.", |it| {
            (it.client_path == ClientPath::Blocked).into()
        })?;
        let blocked = self
            .services
            .iter()
            .map(|it| ([it.source.to_string(), it.name.to_string()], it.blocked.into()));
        metrics.add(
            "service_blocked",
            "1 if clients get through to none of the service's backends.",
            ["source", "service"],
            blocked,
        )
    }

    /// The library's own histogram can only be filled one observation at a time.
    fn probe_times(&self) -> proto::MetricFamily {
        let metric = |(labels, Backend { probe_times: times, .. }): ([String; 3], &Backend)| {
            let bucket = |(bound, count)| {
                let mut bucket = proto::Bucket::default();
                bucket.set_upper_bound(bound);
                bucket.set_cumulative_count(count);
                bucket
            };
            let label = |(name, value): (&str, String)| {
                let mut label = proto::LabelPair::default();
                label.set_name(name.to_owned());
                label.set_value(value);
                label
            };
            let mut histogram = proto::Histogram::default();
            histogram.set_bucket(
                ProbeTimes::BOUNDS.into_iter().zip(times.buckets).map(bucket).collect(),
            );
            histogram.set_sample_count(times.count);
            histogram.set_sample_sum(times.sum_seconds);
            let mut metric =
                proto::Metric::from_label(BACKEND.into_iter().zip(labels).map(label).collect());
            metric.set_histogram(histogram);
            metric
        };
        let mut family = proto::MetricFamily::default();
        family.set_name("apilb_backend_probe_duration_seconds".to_owned());
        family.set_help("How long the backend took to answer a probe.".to_owned());
        family.set_field_type(proto::MetricType::HISTOGRAM);
        family.set_metric(self.backends().map(metric).collect());
        family
    }

    fn add_agent(&self, metrics: &Metrics) -> Result<()> {
        metrics.one("status_stale", "1 if the agent's loop has stopped.", self.stale.into())?;
        let pause = Gauge::new(
            "apilb_loop_longest_pause_seconds",
            "The longest time that an event has waited for the agent's loop.",
        )?;
        pause.set(self.longest_pause_seconds);
        metrics.0.register(Box::new(pause))?;
        metrics.one(
            "waits",
            "Things that workers have been waiting for, for over a second.",
            self.waiting_for.len() as u64,
        )?;
        metrics.one(
            "config_last_reload_successful",
            "0 from a refused reload until one succeeds.",
            self.refused_reload.is_none().into(),
        )?;
        metrics.one(
            "state_not_understood",
            "Parts of the stored state that could not be read.",
            self.not_understood.len() as u64,
        )
    }

    fn add_datapath(&self, metrics: &Metrics) -> Result<()> {
        let by_name = |counters: &BTreeMap<String, u64>| -> Vec<_> {
            counters.iter().map(|(name, &count)| ([name.clone()], count)).collect()
        };
        let interfaces = self
            .interfaces
            .iter()
            .map(|interface| ([interface.name.clone(), interface.datapath.to_string()], 1));
        metrics.add(
            "build_info",
            "The agent's version.",
            ["version"],
            [([self.version.clone()], 1)],
        )?;
        metrics.add(
            "interface_info",
            "The hook that balances on each interface.",
            ["interface", "datapath"],
            interfaces,
        )?;
        metrics.one("ready", "1 if this node can serve.", self.check_ready(&[]).is_ok().into())?;
        metrics.one("warnings", "Warnings in the status.", self.warnings.len() as u64)?;
        metrics.one("connections", "Established connections.", self.connections)?;
        metrics.one(
            "max_connections",
            "The limit on established connections.",
            self.max_connections.into(),
        )?;
        metrics.add(
            "packets_total",
            "Packets by the way that they went.",
            ["path"],
            by_name(&self.packets),
        )?;
        metrics.add(
            "refused_packets_total",
            "Packets that were answered with a RST.",
            ["reason"],
            by_name(&self.refused),
        )?;
        metrics.add(
            "dropped_packets_total",
            "Packets that were dropped.",
            ["reason"],
            by_name(&self.dropped),
        )?;
        metrics.one(
            "lost_events_total",
            "Reports for peers and the connection log that found no room.",
            self.lost_events,
        )
    }

    fn add_services(&self, metrics: &Metrics) -> Result<()> {
        let names = |service: &Service| [service.source.to_string(), service.name.to_string()];
        let serving = self.services.iter().map(|service| (names(service), service.serving.into()));
        metrics.add(
            "service_serving",
            "1 if the service has a backend for a new connection.",
            ["source", "service"],
            serving,
        )?;
        let active = self.services.iter().flat_map(|service| {
            service.frontends.iter().map(move |frontend| {
                let [source, name] = names(service);
                (
                    [source, name, frontend.to_string()],
                    service.standby_frontends.contains(frontend).into(),
                )
            })
        });
        metrics.add(
            "frontend_standby",
            "1 if the frontend waits for its address.",
            ["source", "service", "frontend"],
            active,
        )?;

        let backends = || self.backends();
        let add = |name, help, value: fn(&Backend) -> u64| {
            metrics.add(
                name,
                help,
                BACKEND,
                backends().map(|(labels, backend)| (labels, value(backend))),
            )
        };
        add("backend_connections", "The backend's established connections.", |it| {
            it.connections.into()
        })?;
        add("backend_opened_connections_total", "Connections that the backend has had.", |it| {
            it.connections_total
        })?;
        add("backend_weight", "The backend's weight.", |it| it.weight.into())?;
        add(
            "backend_draining",
            "1 if the operator has stopped the backend's new connections.",
            |it| it.draining.into(),
        )?;
        add(
            "backend_state_change_timestamp_seconds",
            "When the backend entered its state.",
            |it| {
                let since = humantime::parse_rfc3339(&it.since).unwrap_or(UNIX_EPOCH);
                since.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
            },
        )?;
        let states = backends().flat_map(|([source, service, address], backend)| {
            [State::Up, State::Unready, State::Hung, State::Down, State::Unknown].map(|state| {
                (
                    [source.clone(), service.clone(), address.clone(), state.to_string()],
                    (backend.state == state).into(),
                )
            })
        });
        metrics.add(
            "backend_state",
            "1 for the state that the backend is in.",
            ["source", "service", "backend", "state"],
            states,
        )
    }

    fn add_vip(&self, metrics: &Metrics) -> Result<()> {
        let Some(vip) = &self.vip else { return Ok(()) };
        let add = |name, help, value| {
            let first = vip.addresses.first().map(|address| ([address.to_string()], value));
            metrics.add(name, help, ["vip"], first)
        };
        add("vip_held", "1 if this node holds the VIP.", vip.held.into())?;
        add(
            "vip_holders",
            "The nodes that this one knows to hold the VIP.",
            vip.holders().len() as u64,
        )
    }

    fn add_replication(&self, metrics: &Metrics) -> Result<()> {
        let Some(replication) = &self.replication else { return Ok(()) };
        let peers = replication
            .peers
            .iter()
            .map(|peer| ([peer.address.to_string()], peer.is_in_step().into()));
        metrics.add(
            "peer_in_step",
            "1 if connections are replicated to and from the peer.",
            ["peer"],
            peers,
        )?;
        let lacking =
            replication.peers.iter().map(|peer| ([peer.address.to_string()], peer.without_room));
        metrics.add(
            "peer_connections_without_room",
            "The peer's connections that found no room here.",
            ["peer"],
            lacking,
        )?;
        let messages = [
            ("sent", replication.sent),
            ("received", replication.received),
            ("skipped", replication.skipped),
        ];
        let messages = messages.map(|(outcome, count)| ([outcome.to_owned()], count));
        metrics.add(
            "replication_messages_total",
            "Starts and ends of connections that peers exchanged.",
            ["outcome"],
            messages,
        )?;
        metrics.one(
            "replication_refused_total",
            "Conversations with whoever lacks the key or is no peer.",
            replication.refused,
        )
    }
}
