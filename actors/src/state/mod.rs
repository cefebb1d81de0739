//! State: tables that are a write-back cache in front of one RocksDB store.

mod cache;
mod cleaning;
mod codec;
mod expiry;
mod key;
mod keyed;
mod nested;
mod queue;
pub mod record;
mod rows;
pub mod shared;
mod space;
mod store;
mod table;

pub use cache::{CachedKey, StateCache, StateCacheFiller, StateTableWatermarkCache, TopNStateCache};
pub use cleaning::Cleaning;
pub use codec::{RowCodec, TIME_BYTES, decode_time, encode_time};
pub(crate) use expiry::Expiry;
pub use key::{KeyRange, StateTableId, VirtualNode, VirtualNodes};
pub(crate) use keyed::{Entry, KeyedRows};
pub(crate) use queue::{Item, TimeQueue};
pub use rows::SealedRows;
pub(crate) use space::{Arrivals, cut_short, number_bytes, put_piece, successor, take_number, take_piece};
pub use space::{StateSpace, prefix_end};
pub use store::{Family, Store, Write};
pub use table::{StateTable, scan_committed};
