//! Requests to a real apiserver.

use std::time::Duration;

use super::{Work, after, number, seconds};
use crate::bench::path::Path;

/// An apiserver ends an anonymous HTTP/2 connection after one request.
pub(in crate::bench) const TOKEN: &str = "bench";
/// h2load gives a connection up after this many seconds, which fails its requests.
const CONNECTION_TIMEOUT: &str = "90";

struct Report(String);

impl Report {
    fn of(path: &Path, resource: &str, options: &[&str]) -> Self {
        let (url, token) = (path.url("https") + resource, format!("Authorization: Bearer {TOKEN}"));
        let fixed = ["--connection-active-timeout", CONNECTION_TIMEOUT, "--header", &token, &url];
        let this = Self(path.run("h2load", &[options, &fixed].concat()));
        assert!(
            this.0.contains(" 0 failed, 0 errored, 0 timeout")
                && this.0.contains(" 0 3xx, 0 4xx, 0 5xx")
                && this.succeeded() > 0.0,
            "requests through {path} failed:\n{}",
            this.0
        );
        this
    }

    /// The word before `label`.
    fn before(&self, label: &str) -> &str {
        let word = self.0.split_once(label).and_then(|(text, _)| text.split(' ').next_back());
        word.unwrap_or_else(|| panic!("there is no {label:?} in:\n{}", self.0))
    }

    fn succeeded(&self) -> f64 {
        number(self.before(" succeeded"))
    }

    fn requests(&self) -> Work {
        let amount = self.succeeded();
        Work { amount, seconds: amount / number(self.before(" req/s")) }
    }
}

/// Asks for `/version` over 16 connections.
pub(in crate::bench) fn requests(path: &Path, turn: Duration) -> Work {
    let duration = format!("{}ms", turn.as_millis());
    Report::of(path, "/version", &["--clients", "16", "--duration", &duration]).requests()
}

/// Connects this many clients at once, each of which asks for `/version` once.
///
/// They speak HTTP/1.1. An apiserver that is this busy ends HTTP/2 connections whose preface or
/// settings it reads late, with no balancer too.
pub(in crate::bench) fn storm(path: &Path, clients: u32) -> Work {
    let count = clients.to_string();
    let report = Report::of(path, "/version", &["--h1", "--clients", &count, "--requests", &count]);
    assert!(report.succeeded() >= clients.into(), "clients of {path} got no answer:\n{}", report.0);
    report.requests()
}

/// Lists a collection once, in protobuf as the control plane's own clients do. The amount is in bytes.
pub(in crate::bench) fn list(path: &Path, collection: &str) -> Work {
    let accept = "Accept: application/vnd.kubernetes.protobuf";
    let report = Report::of(path, collection, &["--requests", "1", "--header", accept]);
    Work {
        amount: number(report.before(") data").trim_start_matches('(')),
        seconds: seconds(after(&report.0, "time for request:")),
    }
}

/// Posts the JSON in `file` to a collection, `count` times.
pub(in crate::bench) fn create(path: &Path, collection: &str, file: &str, count: u32) {
    let (count, json) = (count.to_string(), "Content-Type: application/json");
    let at_once = "--max-concurrent-streams=10";
    Report::of(
        path,
        collection,
        &["--requests", &count, at_once, "--header", json, "--data", file],
    );
}
