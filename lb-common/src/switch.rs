//! The switch that moves all hooks from one conntrack table to another at the same instant.
//!
//! During a migration, each hook runs a small program that reads [`Switch::position`] and tail-calls
//! either the old table's program or the new table's.

use bytemuck::{Pod, Zeroable};

use crate::{
    counters::Hook,
    time::{Instant, Ticks},
};

/// The one value of the pinned switch map. Its shape is the same in every layout version.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Switch {
    /// Which table is in service. It changes only by compare-and-swap.
    pub position: Position,
    /// The layout version of the new table, for an agent that finds the migration unfinished.
    pub layout_version: u32,
}

/// The state machine of a migration.
///
/// | From | To | On |
/// |---|---|---|
/// | `OLD` | `copying` | The agent has frozen the old table. |
/// | `copying` | `copying` | The agent has renewed the freeze. |
/// | `copying` | `OLD` | A packet finds that the lease [has lapsed](Self::has_lapsed). |
/// | `copying` | `NEW` | The agent commits the copy. |
///
/// The lease ends a second before the freeze does. So a packet that changes the thawed table has
/// first set the position to `OLD`, and the commit of the outdated copy fails.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Position(pub u32);

impl Position {
    /// The old table is in service.
    pub const OLD: Self = Self(0);
    /// The new table is in service, for good.
    pub const NEW: Self = Self(1);
    const LEASE: Ticks = Ticks::seconds(2);

    /// The old table is in service, and was frozen at `time`.
    pub const fn copying(time: Instant) -> Self {
        Self(if time.0 > Self::NEW.0 { time.0 } else { Self::NEW.0 + 1 })
    }

    /// Whether a copy is under way, and its agent has failed to renew the freeze in time.
    #[inline]
    pub const fn has_lapsed(self, now: Instant) -> bool {
        self.0 > Self::NEW.0 && !Instant(self.0).is_within(Self::LEASE, now)
    }

    /// The index of the program that runs at `hook`: in the XDP array for XDP, else in the tc array.
    #[inline]
    pub const fn program_index(self, hook: Hook) -> u32 {
        2 * matches!(hook, Hook::Egress) as u32 + (self.0 == Self::NEW.0) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::GlobalSettings;

    #[test]
    fn a_lease_lapses_before_the_freeze_ends_at_any_time_of_the_clock() {
        for thaw in [1, 2861, 2862, 1 << 20].map(Instant) {
            let frozen_at = thaw.before(GlobalSettings::FREEZE_TIMEOUT);
            let position = Position::copying(frozen_at);
            assert!(![Position::OLD, Position::NEW].contains(&position));
            assert!(!position.has_lapsed(frozen_at));
            assert!(position.has_lapsed(thaw.before(Ticks::milliseconds(900))));
            assert!(!Position::NEW.has_lapsed(thaw) && !Position::OLD.has_lapsed(thaw));
        }
    }
}
