//! Tidegate is a stream processor that you embed: Flink-style SQL on every core, with state that
//! outgrows memory and survives `kill -9` with no row lost or doubled.
//!
//! Start with [`Engine`], or with its twin in [`blocking`]. [`extend`] adds functions, operators, sources and sinks, and
//! [`testing`] drives a real job by hand. The `tidegate` binary runs jobs with no Rust at all.

// Dependencies point one way: cli -> server, testing -> cluster, api -> engine -> sql -> plan -> side_input -> index
// -> connector -> format -> catalog -> storage.
// Without a feature, the parts of the engine that only it calls are unused.
#![cfg_attr(not(all(feature = "cluster", feature = "postgres")), allow(dead_code, unused_imports))]

mod api;
mod catalog;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cluster")]
mod cluster;
mod connector;
mod engine;
mod error;
mod format;
#[cfg(test)]
mod fuzz;
mod index;
pub mod mask;
mod plan;
#[cfg(feature = "cli")]
mod server;
mod side_input;
mod sql;
mod storage;
pub mod testing;
mod ticker;

pub use api::{
    ChangeKind, Changes, Engine, EngineBuilder, Epoch, Execute, IntoRows, Parameter, Query, Rows, Subscribe,
    Subscription, Table, blocking, extend, restore,
};
/// The release of Arrow that rows are in.
pub use arrow;
pub use error::{Error, ErrorKind, Result};
/// The release of `metrics` that a [recorder](EngineBuilder::recorder) is from.
pub use metrics;

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/embedding.md")]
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
