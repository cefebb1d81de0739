//! State: tables that are a write-back cache in front of one RocksDB store.

mod append;
mod cache;
mod cleaning;
mod codec;
mod key;
pub mod record;
mod rows;
mod store;
mod table;

pub use append::{AppendTable, scan_values};
pub use cache::{CachedKey, StateCache, StateCacheFiller, StateTableWatermarkCache, TopNStateCache};
pub use cleaning::Cleaning;
pub use codec::{RowCodec, TIME_BYTES, decode_time, encode_time};
pub use key::{KeyRange, StateTableId, VirtualNode, VirtualNodes};
pub use rows::SealedRows;
pub use store::{Family, Store, Write};
pub use table::{StateTable, scan_committed};
