//! The figures as Markdown, and apilb's against its targets.

use std::fmt;

use super::{
    events::{Event, Target},
    measure::{Figures, RATE, SLOW, Time},
};

/// In each event's figures, apilb's come first.
pub(super) fn print(results: &[(&Event, Vec<Figures>)]) {
    println!(
        "\n| Event | Balancer | Requests | Failed connects | Failed requests | Slow requests \
         | Victim avoided after | Watch notices after | Other watches cut | Service after return |\n\
         |---|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    );
    for (event, all) in results {
        for (index, figures) in all.iter().enumerate() {
            println!("| {} | {figures} |", if index == 0 { event.title } else { "" });
        }
    }
    println!("\n{RATE} new connections a second through each. Slow is over {SLOW:?}.");

    println!("\n| Event | apilb's target | Measured | Verdict |\n|---|---|--:|---|");
    for (event, all) in results {
        for &target in event.targets {
            let (promise, measured, is_met) = judge(target, &all[0]);
            let verdict = if is_met { "met" } else { "MISSED" };
            println!("| {} | {promise} | {measured} | {verdict} |", event.title);
        }
    }
}

fn judge(target: Target, figures: &Figures) -> (String, String, bool) {
    let none = |what, count: usize| (format!("No {what}"), count.to_string(), count == 0);
    let within = |what, limit, time: Option<Time>| {
        let is_met = matches!(time, Some(Time::Took(time)) if time.as_secs_f64() <= limit);
        (format!("{what} within {limit} s"), cell(time), is_met)
    };
    match target {
        Target::NoFailedConnect => none("failed connect", figures.failed_connects),
        Target::NoFailedRequest => {
            none("failed connect or request", figures.failed_connects + figures.failed_requests)
        }
        Target::NoWatchCut => none("watch on a living apiserver cut", figures.watches_cut.0),
        Target::AvoidedWithin(limit) => within("Avoided", limit, figures.avoided),
        Target::NoticedWithin(limit) => within("A watch notices", limit, figures.noticed),
        Target::ServiceWithin(limit) => within("Service", limit, Some(figures.service)),
    }
}

fn cell(time: Option<Time>) -> String {
    match time {
        Some(Time::Took(time)) => format!("{:.2} s", time.as_secs_f64()),
        Some(Time::Over(time)) => format!("not in {:.0} s", time.as_secs_f64()),
        None => "-".to_owned(),
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let cells = [
            self.balancer.to_owned(),
            self.attempts.to_string(),
            self.failed_connects.to_string(),
            self.failed_requests.to_string(),
            self.slow_requests.to_string(),
            cell(self.avoided),
            cell(self.noticed),
            match self.watches_cut {
                (_, 0) => "-".to_owned(),
                (cut, of) => format!("{cut} of {of}"),
            },
            cell(Some(self.service)),
        ];
        out.write_str(&cells.join(" | "))
    }
}
