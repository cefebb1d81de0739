//! The integration tests. They are one binary, since each binary links DataFusion.

mod barriers;
mod cases;
#[cfg(feature = "cluster")]
mod cluster;
mod command;
mod daemon;
mod embedding;
mod estimates;
mod extensions;
mod faults;
mod formats;
mod functions;
mod indexes;
mod kafka;
#[cfg(target_os = "linux")]
mod limits;
mod lookups;
mod model;
mod parquet_files;
mod patterns;
mod postgres;
mod process;
mod public_api;
mod random;
#[cfg(feature = "s3")]
mod s3;
mod saved_files;
mod scripts;
mod server;
mod servers;
mod state;

/// As in the binary. The simulations spend a tenth of their time in the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
