//! One large transfer from the server.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;

use super::Work;
use crate::bench::path::{IPERF, Path};

/// The size of a path's first transfer, and the least of any.
const MIN_BYTES: f64 = 8e6;

/// iperf3's `--time` is in whole seconds. So a transfer has the size that would fill the turn at the
/// rate of the path's last one.
#[derive(Default)]
pub(in crate::bench) struct Transfers {
    last_rates: BTreeMap<String, f64>,
}

impl Transfers {
    pub(in crate::bench) fn run(&mut self, path: &Path, turn: Duration) -> Work {
        let rate = self.last_rates.entry(path.name.clone()).or_default();
        let bytes = format!("{:.0}", MIN_BYTES.max(*rate * turn.as_secs_f64()));
        let (address, port) = (path.address.to_string(), IPERF.to_string());
        let report = path.run(
            "iperf3",
            &["--client", &address, "--port", &port, "--bytes", &bytes, "--reverse", "--json"],
        );
        let parsed: Value = serde_json::from_str(&report).expect("iperf3 wrote no JSON");
        let [amount, seconds] = ["bytes", "seconds"].map(|field| {
            let value = parsed["end"]["sum_received"][field].as_f64();
            let value = value.filter(|&value| value > 0.0 && parsed["error"].is_null());
            value.unwrap_or_else(|| panic!("the transfer through {path} failed:\n{report}"))
        });
        let work = Work { amount, seconds };
        *rate = work.rate();
        work
    }
}
