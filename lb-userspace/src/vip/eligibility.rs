//! Whether this node may hold the VIP.

use std::time::{Duration, Instant};

/// How long the holder keeps the VIP while its agent says that it is not ready.
const UNREADY_TIMEOUT: Duration = Duration::from_secs(5);
/// The same while its agent does not answer. Changing the size of a large table takes a while.
const UNANSWERED_TIMEOUT: Duration = Duration::from_secs(30);

/// What asking the agent has shown.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Agent {
    Ready,
    Unready(String),
    /// It runs, but does not answer.
    Unanswering(String),
    /// It is stopped or still starting, and its datapath forwards.
    Absent,
    /// The datapath is gone too.
    Detached,
}

/// A node takes the VIP only with a ready agent. It keeps the VIP through a short failure, and for as
/// long as its datapath forwards without an agent.
#[derive(Default)]
pub(super) struct Eligibility {
    failing_since: Option<Instant>,
}

impl Eligibility {
    /// Returns why the node may not hold the VIP, if it may not.
    pub(super) fn judge(
        &mut self,
        agent: Agent,
        is_holder: bool,
        now: Instant,
    ) -> Result<(), String> {
        let (reason, timeout) = match agent {
            Agent::Absent if !is_holder => ("no agent runs".to_owned(), Duration::ZERO),
            Agent::Ready | Agent::Absent => {
                self.failing_since = None;
                return Ok(());
            }
            Agent::Detached => ("no agent runs, and no datapath".to_owned(), Duration::ZERO),
            Agent::Unready(reason) => (reason, UNREADY_TIMEOUT),
            Agent::Unanswering(reason) => (reason, UNANSWERED_TIMEOUT),
        };
        let since = *self.failing_since.get_or_insert(now);
        if is_holder && now - since < timeout { Ok(()) } else { Err(reason) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdicts on findings at these seconds.
    fn verdicts<const N: usize>(is_holder: bool, findings: [(u64, Agent); N]) -> [bool; N] {
        let (mut eligibility, start) = (Eligibility::default(), Instant::now());
        findings.map(|(seconds, agent)| {
            eligibility.judge(agent, is_holder, start + Duration::from_secs(seconds)).is_ok()
        })
    }

    fn unready() -> Agent {
        Agent::Unready(String::new())
    }

    #[test]
    fn a_standby_needs_a_ready_agent() {
        let findings = [(0, Agent::Absent), (1, Agent::Ready), (2, unready()), (3, Agent::Ready)];
        assert_eq!(verdicts(false, findings), [false, true, false, true]);
    }

    #[test]
    fn the_holder_outlasts_any_stop_of_its_agent_but_not_a_detach() {
        let findings = [
            (0, Agent::Absent),
            (9999, Agent::Absent),
            (10_000, unready()),
            (10_001, Agent::Detached),
        ];
        assert_eq!(verdicts(true, findings), [true, true, true, false]);
    }

    #[test]
    fn the_holder_gives_up_only_after_a_lasting_failure() {
        let findings =
            [(0, unready()), (4, Agent::Ready), (5, unready()), (9, unready()), (10, unready())];
        assert_eq!(verdicts(true, findings), [true, true, true, true, false]);
        let silent = [0, 29, 30].map(|seconds| (seconds, Agent::Unanswering(String::new())));
        assert_eq!(verdicts(true, silent), [true, true, false]);
    }
}
