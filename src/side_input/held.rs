//! A side input that is read whole. It is held in memory, or past a part of the budget, in a temporary index.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, AsArray, BinaryArray};
use arrow::datatypes::DataType;
use hashbrown::HashTable;
use metrics::Counter;
use tempfile::TempDir;
use tidegate_actors::memory::{Pool, Reservation};
use tidegate_actors::message::Chunk;
use tidegate_actors::metrics::SIDE_INPUT_MEMORY;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::side_input::Rows;
use tidegate_actors::{Error, IoContext, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::indexed::{READ_BYTES, locate};
use super::{Shape, SideInputs};
use crate::index::{Buckets, Layout, Output, Request, Resources};
use crate::mask::RowIdMask;

const SPILL_BUCKETS: u16 = 16;
const SPILL_ROWS: usize = 4096;
const NONE: u32 = u32::MAX;

/// Rows in the order in which they came. Each is its key and then its values.
#[derive(Default)]
pub(super) struct Loaded {
    bytes: Vec<u8>,
    rows: Vec<Row>,
    /// The last row of each key.
    keys: HashTable<u32>,
}

struct Row {
    start: u32,
    key_bytes: u32,
    /// The row of its key that came before.
    previous: u32,
}

impl Loaded {
    fn key<'a>(bytes: &'a [u8], rows: &[Row], row: u32) -> &'a [u8] {
        &bytes[rows[row as usize].start as usize..][..rows[row as usize].key_bytes as usize]
    }

    fn values(&self, row: u32) -> &[u8] {
        let (own, next) = (&self.rows[row as usize], self.rows.get(row as usize + 1));
        &self.bytes
            [(own.start + own.key_bytes) as usize..next.map_or(self.bytes.len(), |next| next.start as usize)]
    }

    fn add(&mut self, key: &[u8], values: &[u8]) {
        let Self { bytes, rows, keys } = self;
        let key_of = |&row: &u32| Self::key(bytes, rows, row);
        let last =
            keys.entry(xxh3_64(key), |row| key_of(row) == key, |row| xxh3_64(key_of(row))).or_insert(NONE);
        let previous = std::mem::replace(last.into_mut(), rows.len() as u32);
        rows.push(Row { start: bytes.len() as u32, key_bytes: key.len() as u32, previous });
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(values);
    }

    fn size_bytes(&self) -> usize {
        self.bytes.len() + self.rows.len() * size_of::<Row>() + self.keys.allocation_size()
    }

    /// Its rows as the columns of a temporary index.
    fn batches(&self) -> impl Iterator<Item = [ArrayRef; 2]> {
        (0..self.rows.len() as u32).step_by(SPILL_ROWS).map(|first| {
            let rows = first..(first + SPILL_ROWS as u32).min(self.rows.len() as u32);
            let keys = BinaryArray::from_iter_values(
                rows.clone().map(|row| Self::key(&self.bytes, &self.rows, row)),
            );
            [
                Arc::new(keys) as ArrayRef,
                Arc::new(BinaryArray::from_iter_values(rows.map(|row| self.values(row)))),
            ]
        })
    }
}

pub(super) enum Held {
    Memory(Loaded, #[expect(dead_code, reason = "it counts until it is dropped")] Reservation),
    Disk(Box<Buckets>, #[expect(dead_code, reason = "its files go with it")] TempDir),
}

/// Takes decoded rows.
pub(super) type Take<'a> = &'a mut dyn FnMut(Chunk, &mut Rejects) -> Result<()>;

impl Held {
    /// Holds the rows that `read` gives.
    pub(super) fn load(
        shared: &SideInputs,
        shape: &Shape,
        is_cancelled: &dyn Fn() -> bool,
        read: impl FnOnce(Take<'_>) -> Result<()>,
    ) -> Result<Self> {
        let go_on =
            || if is_cancelled() || shared.is_closed.load(Relaxed) { Err(Error::Stopped) } else { Ok(()) };
        // Two versions are held while one replaces the other.
        let most_bytes = (shared.memory.share_bytes() / 4).min(1 << 30);
        let columns = ["key", "values"].map(|name| (name.to_owned(), DataType::Binary));
        let layout = Layout::new(columns.into(), 1, SPILL_BUCKETS)?;
        let (folder, output) = (OnceCell::new(), OnceCell::new());
        let (mut loaded, mut sorter, mut spilled) = (Loaded::default(), None, 0);
        read(&mut |chunk, rejects| {
            shape.each(chunk, rejects, |key, values| loaded.add(key, values))?;
            if sorter.is_none() && loaded.size_bytes() > most_bytes {
                std::fs::create_dir_all(&shared.spill).during("create", &shared.spill)?;
                let made = TempDir::new_in(&shared.spill).during("create a folder in", &shared.spill)?;
                let resources = Resources { syncs: false, ..shared.indexes.setup.resources };
                let made = Output::create(&layout, folder.get_or_init(|| made).path(), 0, resources)?;
                sorter = Some(output.get_or_init(|| made).sorter());
            }
            if let Some(sorter) = &mut sorter {
                for columns in std::mem::take(&mut loaded).batches() {
                    sorter.add(&columns, spilled..)?;
                    spilled += columns[0].len() as u64;
                }
            }
            go_on()
        })?;
        let files = output
            .get()
            .zip(sorter)
            .map(|(output, sorter)| output.write(vec![sorter], &|_| Ok(())))
            .transpose()?;
        drop(output);
        let Some((folder, files)) = folder.into_inner().zip(files) else {
            let gauge = shared.indexes.setup.metrics.gauge(SIDE_INPUT_MEMORY);
            let mut reservation = shared.memory.reserve(Pool::Cache, gauge);
            loaded.bytes.shrink_to_fit();
            loaded.rows.shrink_to_fit();
            reservation.resize(loaded.size_bytes());
            return Ok(Self::Memory(loaded, reservation));
        };
        let (remedy, counters) = ("run the flow again".to_owned(), [Counter::noop(), Counter::noop()]);
        Ok(Self::Disk(
            Box::new(Buckets::new(layout, folder.path().to_owned(), &files, remedy, counters)),
            folder,
        ))
    }

    pub(super) fn is_in_memory(&self) -> bool {
        matches!(self, Self::Memory(..))
    }

    /// Adds the rows of each of `keys` to its list in `rows`. It may cut off keys, but not the first.
    pub(super) fn read(&self, keys: &[&[u8]], rows: &mut Vec<Vec<u8>>) -> Result<()> {
        match self {
            Self::Memory(loaded, _) => {
                let (mut chain, mut bytes) = (Vec::new(), 0);
                for (key, place) in keys.iter().zip(0..rows.len()) {
                    if bytes as u64 > READ_BYTES {
                        rows.truncate(place);
                        break;
                    }
                    let last = loaded
                        .keys
                        .find(xxh3_64(key), |&row| Loaded::key(&loaded.bytes, &loaded.rows, row) == *key);
                    let before =
                        |&row: &u32| Some(loaded.rows[row as usize].previous).filter(|&row| row != NONE);
                    chain.extend(std::iter::successors(last.copied(), before));
                    chain.drain(..).rev().for_each(|row| Rows::push(&mut rows[place], loaded.values(row)));
                    bytes += rows[place].len();
                }
            }
            Self::Disk(buckets, _) => {
                let column: ArrayRef = Arc::new(BinaryArray::from_iter_values(&keys[..rows.len()]));
                let (probes, batches, count) = locate(buckets, &[column])?;
                rows.truncate(count);
                let places: hashbrown::HashMap<_, _> = keys[..count].iter().copied().zip(0..).collect();
                let mask = RowIdMask::all_rows();
                let request = Request {
                    probes: &probes,
                    width: 1,
                    columns: &[0, 1],
                    mask: &mask,
                    wants_lineage: false,
                };
                for batch in batches {
                    let matches = buckets.read(&batch, &request)?;
                    let [keys, values] = [0, 1].map(|column| matches.columns[column].as_binary::<i32>());
                    (0..matches.rows)
                        .for_each(|row| Rows::push(&mut rows[places[keys.value(row)]], values.value(row)));
                }
            }
        }
        Ok(())
    }
}
