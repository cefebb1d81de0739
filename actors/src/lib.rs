//! The runtime of Tidegate. It knows Arrow and knows no SQL.
//!
//! This crate is internal: it makes no stability promise. Depend on `tidegate` instead.
//!
//! - [`message`]: the chunks, watermarks and barriers that flow through a job.
//! - [`operator`]: synchronous state machines over those messages.
//! - [`state`]: state tables, their watermark cache, encodings and the RocksDB store.
//! - [`side_input`]: versions of tables that operators look rows up in, and their cache.
//! - [`runtime`]: the actors that run operators, their edges, the coordinator and the commit.

pub mod checkpoint;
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

pub use error::{Error, IoContext, Result, blame_panic, catch_panic};
