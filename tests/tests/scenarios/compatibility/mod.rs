//! Whatever a script could rely on in the last release is still there.
//!
//! Each test asks both binaries the same, and so holds no list that could fall behind.

mod commands;
mod config;
mod outputs;

use std::collections::BTreeSet;

/// What a binary offers, one line for each thing, such as `status: .connections is a number`.
type Facts = BTreeSet<String>;

/// Asserts that the current build has each of the release's facts.
///
/// The release must show the `samples`, or its output was misread.
#[track_caller]
fn assert_kept(released: &Facts, current: &Facts, samples: &[&str]) {
    for sample in samples {
        assert!(released.contains(*sample), "{sample:?} is not among {released:#?}");
    }
    let lost: Vec<_> = released.difference(current).collect();
    assert!(lost.is_empty(), "the release has these, and this build does not: {lost:#?}");
}
