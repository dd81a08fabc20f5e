//! The datapath's clock.

/// A tick is 2^20 ns, about a millisecond, so that reading the clock takes no division.
const TICK_SHIFT: u32 = 20;

/// How far ahead of "now" another CPU may have stamped an entry.
const SKEW: Ticks = Ticks::seconds(60);

/// A length of time.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Ord, PartialOrd)]
pub struct Ticks(u32);

impl Ticks {
    /// Converts from milliseconds.
    #[expect(clippy::cast_possible_truncation, reason = "a tick is longer than a millisecond")]
    pub const fn milliseconds(count: u32) -> Self {
        Self(((count as u64 * 1_000_000) >> TICK_SHIFT) as u32)
    }

    /// Converts from seconds.
    pub const fn seconds(count: u32) -> Self {
        Self::milliseconds(count * 1000)
    }
}

impl From<Ticks> for core::time::Duration {
    fn from(ticks: Ticks) -> Self {
        Self::from_nanos(u64::from(ticks.0) << TICK_SHIFT)
    }
}

/// A reading of the monotonic clock. It wraps after 52 days.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Instant(pub u32);

impl Instant {
    /// Converts from the kernel's clock.
    #[expect(clippy::cast_possible_truncation, reason = "the clock wraps by design")]
    pub const fn from_nanoseconds(nanoseconds: u64) -> Self {
        Self((nanoseconds >> TICK_SHIFT) as u32)
    }

    /// The time since `earlier`; zero if that is in fact a little later.
    pub const fn since(self, earlier: Self) -> Ticks {
        let ticks = self.0.wrapping_sub(earlier.0);
        Ticks(if ticks > u32::MAX - SKEW.0 { 0 } else { ticks })
    }

    /// Whether this instant is not 0, and less than `span` before `now`.
    pub const fn is_within(self, span: Ticks, now: Self) -> bool {
        self.0 != 0 && now.since(self).0 < span.0
    }

    /// The instant `ticks` before this one.
    pub const fn before(self, ticks: Ticks) -> Self {
        Self(self.0.wrapping_sub(ticks.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn age_survives_the_wrap() {
        let day = Ticks::seconds(86_400);
        assert_eq!(Instant(5).since(Instant(5).before(day)), day);
    }

    #[test]
    fn a_stamp_from_a_faster_cpu_is_not_ancient() {
        assert_eq!(Instant(100).since(Instant(104)), Ticks(0));
    }
}
