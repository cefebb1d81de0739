//! Operators that put a key's changes in order, for what keeps one row for each key.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType;
use hashbrown::HashMap;

use super::changes::Changes;
use super::{Operator, Output};
use crate::Result;
use crate::barrier::Barrier;
use crate::memory::{Pool, Reservation};
use crate::message::{ChangeKind, Chunk, EventTime};
use crate::rejects::Rejects;
use crate::state::{Checkpoint, Entry, Environment, Expiry, KeyedRows, RowCodec, StateSpace};

const ROW_OVERHEAD_BYTES: usize = 96;

/// The length of a row's key, and the row's net count.
type Tally = (usize, i64);

/// Adds up an epoch's changes, which a shuffle may have reordered, and emits what is left at the barrier.
/// A key's retractions come before its insertions, and one of each is an update.
///
/// The input is (key, values...), and the output the values. It keeps nothing across a barrier.
pub struct Net {
    codec: RowCodec,
    /// By key and row.
    rows: HashMap<Arc<[u8]>, Tally>,
    /// While it emits, what is left of them, last first.
    sorted: Vec<(Arc<[u8]>, Tally)>,
    changes: Changes,
    watermark: Option<EventTime>,
    emitting: bool,
    bytes: usize,
    memory: Reservation,
}

impl Net {
    /// The values have `types`.
    pub fn new(environment: &Environment, types: &[DataType]) -> Result<Self> {
        let codec = RowCodec::for_values(types)?;
        Ok(Self {
            changes: Changes::new(environment, codec.clone()),
            codec,
            rows: HashMap::new(),
            sorted: Vec::new(),
            watermark: None,
            emitting: false,
            bytes: 0,
            memory: environment.reserve(Pool::Dirty),
        })
    }
}

impl Operator for Net {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let (keys, values) =
            (chunk.columns()[0].as_binary::<i32>(), self.codec.encode(&chunk.columns()[1..], chunk.len())?);
        for row in 0..chunk.len() {
            let bytes = [keys.value(row), values.value(row)].concat();
            let (size, sign) = (bytes.len() + ROW_OVERHEAD_BYTES, chunk.kind(row).sign());
            match self.rows.get_mut(&bytes[..]) {
                Some((_, count)) if *count + sign != 0 => *count += sign,
                Some(_) => {
                    self.rows.remove(&bytes[..]);
                    self.bytes -= size;
                }
                None => {
                    self.rows.insert(bytes.into(), (keys.value(row).len(), sign));
                    self.bytes += size;
                }
            }
        }
        self.memory.resize(self.bytes);
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = Some(watermark);
        Ok(())
    }

    fn on_barrier(&mut self) -> Result<()> {
        self.sorted = std::mem::take(&mut self.rows).into_iter().collect();
        self.sorted.sort_unstable_by(|(a, (a_key, a_count)), (b, (b_key, b_count))| {
            (&b[..*b_key], b_count, b).cmp(&(&a[..*a_key], a_count, a))
        });
        self.emitting = true;
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        while !self.changes.is_full()
            && let Some((row, (key, count))) = self.sorted.pop()
        {
            let replaces = |(next, (next_key, next_count)): &mut (Arc<[u8]>, Tally)| {
                (count, *next_count) == (-1, 1) && next[..*next_key] == row[..key]
            };
            match self.sorted.pop_if(replaces) {
                Some((next, _)) => self.changes.replace(Some(&[&row[key..]]), Some(&[&next[key..]])),
                None => self.changes.push(ChangeKind::of_sign(count), count.unsigned_abs(), &[&row[key..]]),
            }
        }
        if !self.changes.is_empty() || !std::mem::take(&mut self.emitting) {
            return self.changes.next();
        }
        self.bytes = 0;
        self.memory.resize(0);
        Ok(self.watermark.take().map(Output::Watermark))
    }
}

/// Makes a sound changelog of one that may repeat changes or lack the rows that they replace.
///
/// The input is (key, values...), and the output the values. It keeps each key's row.
pub struct Normalize {
    codec: RowCodec,
    rows: KeyedRows,
    expiry: Expiry,
    changes: Changes,
}

impl Normalize {
    /// The values have `types`.
    pub fn new(space: &StateSpace<'_>, types: &[DataType]) -> Result<Self> {
        let codec = RowCodec::for_values(types)?;
        let changes = Changes::new(space.environment, codec.clone());
        Ok(Self { codec, rows: KeyedRows::open(space, 0)?, expiry: Expiry::open(space)?, changes })
    }
}

impl Operator for Normalize {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let (keys, values) =
            (chunk.columns()[0].as_binary::<i32>(), self.codec.encode(&chunk.columns()[1..], chunk.len())?);
        for row in 0..chunk.len() {
            let (key, after) = (keys.value(row), (!chunk.kind(row).retracts()).then(|| [values.value(row)]));
            let before = self.rows.get(key, &[])?;
            let before = before.as_ref().map(|entry| [Entry::value(entry)]);
            self.changes.replace(before.as_ref().map(|row| &row[..]), after.as_ref().map(|row| &row[..]));
            match after {
                Some([after]) => self.rows.put(key, &[], after).and_then(|()| self.expiry.touch(key, &[]))?,
                None => self.rows.remove(key, &[])?,
            }
        }
        self.rows.account();
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        self.changes.next()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expiry.commit_with(&mut self.rows, checkpoint)
    }
}
