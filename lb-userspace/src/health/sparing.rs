//! How a worker probes: it asks for readiness rarely, and leaves the question of life to TCP.
//!
//! Its kernel sends keep-alives on the probe's connection, which the backend's kernel answers. When
//! one is overdue, or the judge needs a witness, it pings. A ping reaches no handler of an apiserver.

use std::{sync::LazyLock, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{
    ProbeHandle, ROUND, State,
    attempt::{Kept, Question},
    cadence::{KEEP_ALIVE_INTERVAL, PING_INTERVAL},
    probe::Probe,
    tcp_info::Meter,
};

/// How long a connection is kept. A handshake costs an apiserver as much as many probes.
const CONNECTION_MAX_AGE: Duration = Duration::from_hours(1);

pub(super) async fn run(mut probe: Probe) {
    let (cadence, handle) = (probe.target.cadence, probe.handle.clone());
    let mut due = Instant::now() + cadence.first_pause(probe.target.is_any_up());
    let (mut kept, mut was_closed): (Option<Kept>, _) = (None, false);
    let mut changed = Instant::now();
    loop {
        let (before, disturbances) = (probe.hysteresis.state(), handle.liveness().disturbances);
        // If TLS fails, each ping would be another handshake.
        let is_pinged = match before {
            State::Up | State::Unready => true,
            State::Hung => kept.is_some(),
            State::Down | State::Unknown => false,
        };
        // Without a connection there are no keep-alives, and pings take their place.
        let period = if kept.is_some() { PING_INTERVAL } else { KEEP_ALIVE_INTERVAL };
        let ping_due = next_beat(Instant::now(), period);
        // Never twice in a row, since a server may close every connection after its answer.
        let heeds_close = !std::mem::take(&mut was_closed);
        let question = tokio::select! {
            biased;
            () = sleep_until(due) => Question::Readiness,
            Some(is_closed) = trouble(kept.as_mut(), heeds_close, &handle) => {
                was_closed = is_closed;
                Question::Ping
            }
            () = sleep_until(ping_due), if is_pinged => Question::Ping,
            () = handle.hurried() => Question::Ping,
        };
        let is_given_up = handle.take_reconnect() || was_closed;
        kept = kept.filter(|kept| !is_given_up && kept.opened.elapsed() < CONNECTION_MAX_AGE);
        if kept.is_none() {
            probe.await_credentials().await;
        }
        kept = probe.once(kept, question, false).await;
        let (state, is_doubted) = (probe.hysteresis.state(), probe.hysteresis.is_doubted());
        // A disturbed host has been through other states meanwhile.
        let has_changed = state != before || handle.liveness().disturbances != disturbances;
        if has_changed {
            changed = Instant::now();
        }
        let (age, is_any_up) = (changed.elapsed(), probe.target.is_any_up());
        let pause = cadence.readiness_pause(probe.hysteresis.health(), age, is_doubted, is_any_up);
        let mut next = Instant::now() + pause;
        if pause > 2 * PING_INTERVAL {
            next = next_beat(next - PING_INTERVAL / 2, PING_INTERVAL);
        }
        if question == Question::Readiness {
            due = next;
        } else if is_doubted || state == State::Down || (has_changed && state != State::Up) {
            due = due.min(next);
        }
    }
}

/// Waits until the server ends the connection, which gives `true`, or a keep-alive is overdue.
async fn trouble(kept: Option<&mut Kept>, heeds_close: bool, handle: &ProbeHandle) -> Option<bool> {
    let Kept { connection, meter, .. } = kept?;
    let is_closed = tokio::select! {
        () = connection.closed(), if heeds_close => true,
        () = lapse(meter, handle) => false,
    };
    if meter.read().was_reset {
        handle.disturb();
    }
    Some(is_closed)
}

async fn lapse(meter: &Meter, handle: &ProbeHandle) {
    // The kernel's timer may be a round late.
    let limit = KEEP_ALIVE_INTERVAL + ROUND + handle.liveness().patience();
    loop {
        let quiet = meter.read().since_last_ack;
        if let Some(heard) = std::time::Instant::now().checked_sub(quiet) {
            handle.liveness().on_keep_alive(heard);
        }
        let Some(left) = limit.checked_sub(quiet).filter(|left| !left.is_zero()) else { return };
        sleep_until(next_beat(Instant::now() + left, ROUND / 2)).await;
    }
}

/// The first multiple of `period` after `time`, by a clock that all probes of this node share.
///
/// Waking up is most of what an idle worker costs. Pings on one beat put the keep-alives in step too,
/// so that one wake-up serves all backends. Each node has a beat of its own.
fn next_beat(time: Instant, period: Duration) -> Instant {
    static START: LazyLock<(Instant, Duration)> =
        LazyLock::new(|| (Instant::now(), PING_INTERVAL.mul_f64(fastrand::f64())));
    let (start, offset) = *START;
    let past = (time.duration_since(start) + offset).as_nanos() % period.as_nanos();
    time + period.saturating_sub(Duration::from_nanos(past.try_into().unwrap_or_default()))
}
