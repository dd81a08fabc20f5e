//! The tests of the path to one direct port. Pure.
//!
//! A round sends a few ACKs that belong to no connection, and the datapath of the backend's node
//! reports each. So it needs neither that node's agent nor the backend.

use std::time::{Duration, Instant};

use lb_common::layout::TestAnswer;

use crate::model::direct::PathTest;

/// How often an unanswered test is sent in a round, and the time between.
const ATTEMPTS: u8 = 3;
const RETRY: Duration = Duration::from_millis(200);
/// How long the last attempt waits, which allows for a far backend.
const LAST_WAIT: Duration = Duration::from_millis(500);
/// The time between rounds. While the network drops a forged source, it doubles up to the second,
/// since a network may raise an alarm for each.
const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// The rounds in a row that must find the port closed. An agent repairs a lost program sooner.
const CLOSED_ROUNDS: u8 = 3;
/// The MTUs that are tried where the interface's does not get through. The last always should.
const MTUS: [u16; 13] =
    [9000, 1500, 1492, 1480, 1476, 1460, 1450, 1440, 1420, 1400, 1380, 1280, 576];

/// One segment of a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Test {
    /// From this node's address, in an IP packet of this length.
    Sized(u16),
    /// From another host's address.
    ClientSource,
    /// From this node's address, to be reported from the frontend's.
    FrontendSource,
}

/// What is to be done now.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Actions {
    pub send: Vec<Test>,
    /// The outcome of a round that has ended. Its tests need no longer be listened for.
    pub found: Option<PathTest>,
}

pub(crate) struct DirectPath {
    /// The attempts of this round so far, and when the next is due.
    attempts: u8,
    due: Instant,
    tests: Vec<Test>,
    interval: Duration,
    closed_rounds: u8,
}

impl DirectPath {
    pub(crate) fn new(now: Instant) -> Self {
        Self { attempts: 0, due: now, tests: Vec::new(), interval: INTERVAL, closed_rounds: 0 }
    }

    /// When [`advance`](Self::advance) has something to do, unless an answer comes.
    pub(crate) fn due(&self) -> Instant {
        self.due
    }

    pub(crate) fn is_in_round(&self) -> bool {
        self.attempts > 0
    }

    /// Has the next round begin at once.
    pub(crate) fn hurry(&mut self, now: Instant) {
        if !self.is_in_round() {
            (self.due, self.interval) = (now, INTERVAL);
        }
    }

    /// `mtu` is that of the interface towards the backend. `answer` says what has come for a test in this round.
    pub(crate) fn advance(
        &mut self,
        mtu: u16,
        answer: impl Fn(Test) -> TestAnswer,
        now: Instant,
    ) -> Actions {
        let is_missing = |test: &Test| answer(*test) != TestAnswer::REPORTED;
        let is_complete = self.is_in_round() && !self.tests.iter().any(is_missing);
        if is_complete || (self.attempts == ATTEMPTS && now >= self.due) {
            return Actions { send: Vec::new(), found: Some(self.conclude(&answer, now)) };
        }
        if now < self.due {
            return Actions::default();
        }
        if self.attempts == 0 {
            self.tests = vec![Test::Sized(mtu), Test::ClientSource, Test::FrontendSource];
        } else if self.attempts == 1 && is_missing(&self.tests[0]) {
            self.tests.extend(MTUS.into_iter().filter(|&it| it < mtu).map(Test::Sized));
        }
        self.attempts += 1;
        self.due = now + if self.attempts == ATTEMPTS { LAST_WAIT } else { RETRY };
        Actions { send: self.tests.iter().copied().filter(is_missing).collect(), found: None }
    }

    fn conclude(&mut self, answer: impl Fn(Test) -> TestAnswer, now: Instant) -> PathTest {
        let has = |test, wanted| answer(test) == wanted;
        let reported = self.tests.iter().filter(|&&test| has(test, TestAnswer::REPORTED));
        let mtu = reported.clone().filter_map(|test| match test {
            Test::Sized(length) => Some(*length),
            _ => None,
        });
        let is_closed =
            reported.count() == 0 && self.tests.iter().any(|&test| has(test, TestAnswer::CLOSED));
        self.closed_rounds = if is_closed { self.closed_rounds.saturating_add(1) } else { 0 };
        let found = match mtu.max() {
            None if self.closed_rounds >= CLOSED_ROUNDS => PathTest::Closed,
            None if is_closed => PathTest::Inconclusive,
            None => PathTest::Unanswered,
            Some(_) if !has(Test::ClientSource, TestAnswer::REPORTED) => {
                PathTest::ClientSourceDropped
            }
            Some(_) if !has(Test::FrontendSource, TestAnswer::REPORTED) => {
                PathTest::FrontendSourceDropped
            }
            Some(mtu) => PathTest::Passed { mtu },
        };
        let is_filtered =
            matches!(found, PathTest::ClientSourceDropped | PathTest::FrontendSourceDropped);
        let wait = if is_filtered { self.interval } else { INTERVAL };
        self.interval = if is_filtered { LONGEST_INTERVAL.min(2 * wait) } else { INTERVAL };
        (self.attempts, self.due) = (0, now + wait);
        found
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// Plays one round on a network that gives `network(test, earlier tries of it)`. Returns its
    /// outcome and when it ended.
    fn round(
        path: &mut DirectPath,
        network: impl Fn(Test, usize) -> TestAnswer,
    ) -> (PathTest, Instant) {
        let (sent, mut now) = (RefCell::new(Vec::new()), path.due());
        let answer = |test| {
            let tries = sent.borrow().iter().filter(|&&it| it == test).count();
            (0..tries)
                .map(|earlier| network(test, earlier))
                .find(|it| *it != TestAnswer::NONE)
                .unwrap_or_default()
        };
        loop {
            let Actions { send, found } = path.advance(1500, answer, now);
            sent.borrow_mut().extend(send);
            if let Some(found) = found {
                return (found, now);
            }
            now += Duration::from_millis(50);
        }
    }

    fn passing(passes: impl Fn(Test, usize) -> bool) -> impl Fn(Test, usize) -> TestAnswer {
        move |test, earlier| {
            if passes(test, earlier) { TestAnswer::REPORTED } else { TestAnswer::NONE }
        }
    }

    #[test]
    fn a_round_names_what_the_network_drops_and_outlasts_loss() {
        let outcome = |passes: fn(Test, usize) -> bool| {
            round(&mut DirectPath::new(Instant::now()), passing(passes)).0
        };
        assert_eq!(outcome(|_, _| true), PathTest::Passed { mtu: 1500 });
        assert_eq!(
            outcome(|test, tries| tries == 2 || matches!(test, Test::Sized(..1500))),
            PathTest::Passed { mtu: 1500 }
        );
        assert_eq!(
            outcome(|test, _| !matches!(test, Test::Sized(1431..))),
            PathTest::Passed { mtu: 1420 }
        );
        assert_eq!(outcome(|test, _| test != Test::ClientSource), PathTest::ClientSourceDropped);
        assert_eq!(
            outcome(|test, _| test != Test::FrontendSource),
            PathTest::FrontendSourceDropped
        );
        assert_eq!(outcome(|_, _| false), PathTest::Unanswered);
    }

    #[test]
    fn a_port_is_closed_only_after_three_such_rounds_in_a_row() {
        use PathTest::{Closed, Inconclusive, Unanswered};
        let mut path = DirectPath::new(Instant::now());
        let (closed, silent) = (TestAnswer::CLOSED, TestAnswer::NONE);
        let found = [closed, closed, silent, closed, closed, closed]
            .map(|it| round(&mut path, |_, _| it).0);
        assert_eq!(
            found,
            [Inconclusive, Inconclusive, Unanswered, Inconclusive, Inconclusive, Closed]
        );
    }

    #[test]
    fn forged_sources_are_tried_ever_less_often_while_they_are_dropped() {
        let mut path = DirectPath::new(Instant::now());
        let mut wait = |is_dropped: bool| {
            let (_, ended) =
                round(&mut path, passing(|test, _| !is_dropped || test != Test::ClientSource));
            (path.due() - ended).as_secs()
        };
        assert_eq!([true; 7].map(&mut wait), [1, 2, 4, 8, 16, 30, 30]);
        assert_eq!([false, true].map(wait), [1, 1]);
    }
}
