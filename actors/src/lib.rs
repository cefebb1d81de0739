//! The runtime of Tidegate. It knows Arrow and knows no SQL.
//!
//! This crate is internal: it makes no stability promise. Depend on `tidegate` instead.
//!
//! Each of these depends only on those before it.
//!
//! - [`message`]: chunks of changes, event times and epochs.
//! - [`state`]: state tables, their watermark cache, checkpoints and the RocksDB store.
//! - [`side_input`]: versions of tables that operators look rows up in, and their cache.
//! - [`barrier`]: the end of an epoch, which carries those versions.
//! - [`operator`]: synchronous state machines over chunks, watermarks and barriers.
//! - [`runtime`]: the actors that run operators, their edges, the coordinator and the commit.

pub mod barrier;
pub mod clock;
mod error;
pub mod memory;
pub mod message;
pub mod metrics;
pub mod operator;
pub mod pace;
pub mod rejects;
pub mod runtime;
pub mod side_input;
pub mod state;
#[cfg(test)]
mod test_support;
pub mod waker;

pub use error::{Error, IoContext, Result, blame_panic, catch_panic};
