//! Tidegate is a stream processor that you embed: Flink-style SQL on every core, with state that
//! outgrows memory and survives `kill -9` with no row lost or doubled.
//!
//! The `tidegate` binary runs jobs. This library gives [`testing`], which drives a real job by hand.

// Dependencies point one way: cli, testing -> engine -> sql -> plan -> connector -> format -> catalog.
// Without the binary, the parts of the engine that only it calls are unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod catalog;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod connector;
mod engine;
mod error;
mod format;
mod plan;
mod sql;
pub mod testing;

pub use error::{Error, ErrorKind, Result};

/// Runs the manual's example as a test.
#[cfg(doctest)]
#[doc = include_str!("../docs/testing.md")]
struct Manual;

/// Runs `cases` cases of a property from a fixed seed, which `PROPTEST_RNG_SEED` overrides.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let mut config = proptest::test_runner::Config {
        failure_persistence: None,
        ..proptest::test_runner::Config::with_cases(cases)
    };
    if config.rng_seed == proptest::test_runner::RngSeed::Random {
        config.rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    }
    config
}
