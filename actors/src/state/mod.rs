//! State: tables that are a write-back cache in front of one RocksDB store.

mod appended;
mod cache;
mod cleaning;
mod codec;
mod evicted;
mod expiry;
mod health;
mod hot;
mod image;
mod ingest;
mod key;
mod keyed;
#[cfg(test)]
mod keyed_tests;
mod keys;
mod nested;
mod owned;
mod queue;
pub mod record;
mod rows;
mod run;
pub mod shared;
mod space;
mod store;
mod table;
mod tuning;
mod witness;

pub(crate) use appended::{AppendedRows, Resume};
pub use cache::{CachedKey, StateCache, StateCacheFiller, StateTableWatermarkCache, TopNStateCache};
pub use cleaning::Cleaning;
pub use codec::{RowCodec, TIME_BYTES, decode_time, encode_time};
pub(crate) use evicted::Evicted;
pub(crate) use expiry::Expiry;
pub use health::Health;
pub use image::{ImageFile, take_image};
pub use key::{KeyRange, Share, StateTableId, VirtualNode, VirtualNodes};
pub(crate) use keyed::{Entry, KeyedRows};
pub(crate) use keys::{Keys, Slot, same};
pub use owned::OwnedState;
pub(crate) use queue::{Item, TimeQueue};
pub use rows::SealedRows;
pub(crate) use space::{
    Arrivals, cut_short, joined, number_bytes, put_piece, successor, take_number, take_piece,
};
pub use space::{StateSpace, prefix_end};
pub use store::{Change, Family, Store, Write};
pub use table::{StateTable, scan_committed};
