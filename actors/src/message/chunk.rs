//! A batch of changes.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, RecordBatchOptions, UInt32Array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{FilterBuilder, take};
use arrow::datatypes::{Field, Schema};

use super::Origin;
use crate::Result;

/// What a row does to the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeKind {
    /// `+I`
    Insert,
    /// `-U`. The next row of the same chunk is its `UpdateAfter`.
    UpdateBefore,
    /// `+U`
    UpdateAfter,
    /// `-D`
    Delete,
}

impl ChangeKind {
    /// Each at the place of its number.
    pub const ALL: [Self; 4] = [Self::Insert, Self::UpdateBefore, Self::UpdateAfter, Self::Delete];

    /// Flink's short spelling.
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Insert => "+I",
            Self::UpdateBefore => "-U",
            Self::UpdateAfter => "+U",
            Self::Delete => "-D",
        }
    }

    /// Whether the row is withdrawn.
    pub fn retracts(self) -> bool {
        matches!(self, Self::UpdateBefore | Self::Delete)
    }

    /// What it does to the number of copies of its row.
    pub fn sign(self) -> i64 {
        if self.retracts() { -1 } else { 1 }
    }

    pub(crate) fn of_sign(sign: i64) -> Self {
        if sign < 0 { Self::Delete } else { Self::Insert }
    }
}

/// An Arrow batch whose columns go by position, with what the runtime knows about each row.
#[derive(Debug, Clone)]
pub struct Chunk {
    batch: RecordBatch,
    /// Absent when every row is an insert.
    kinds: Option<Vec<ChangeKind>>,
    /// For a row that was behind its partition's watermark, that watermark; for others `i64::MIN`.
    /// Absent when no row was behind.
    stamps: Option<Int64Array>,
    origin: Option<Origin>,
    /// Whether it is the right input of the join that it goes to.
    is_right: bool,
    /// Whether its rows repeat those of another chunk, which answers for their lateness.
    is_copy: bool,
}

/// The kinds of some `rows`. An update that loses one half becomes an insert or a delete.
fn kinds_of(kinds: &[ChangeKind], rows: impl Iterator<Item = usize>) -> Vec<ChangeKind> {
    let (mut rows, mut picked) = (rows.peekable(), Vec::new());
    while let Some(row) = rows.next() {
        match kinds[row] {
            ChangeKind::UpdateBefore if rows.next_if_eq(&(row + 1)).is_some() => {
                picked.extend([ChangeKind::UpdateBefore, ChangeKind::UpdateAfter])
            }
            kind => picked.push(ChangeKind::of_sign(kind.sign())),
        }
    }
    picked
}

fn batch_of(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields: Vec<_> =
        columns.iter().map(|column| Field::new("", column.data_type().clone(), true)).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &options)?)
}

impl Chunk {
    /// A chunk of `rows` inserts.
    pub fn new(columns: Vec<ArrayRef>, rows: usize) -> Result<Self> {
        Ok(Self {
            batch: batch_of(columns, rows)?,
            kinds: None,
            stamps: None,
            origin: None,
            is_right: false,
            is_copy: false,
        })
    }

    /// No rows and no columns.
    pub fn empty() -> Self {
        let batch = RecordBatch::new_empty(Arc::new(Schema::empty()));
        Self { batch, kinds: None, stamps: None, origin: None, is_right: false, is_copy: false }
    }

    /// The same rows, as the right input of a join.
    pub fn on_right_side(self) -> Self {
        Self { is_right: true, ..self }
    }

    /// Says whether its rows repeat those of another chunk.
    pub fn marked_copy(self, is_copy: bool) -> Self {
        Self { is_copy, ..self }
    }

    /// See [`Self::marked_copy`].
    pub fn is_copy(&self) -> bool {
        self.is_copy
    }

    /// The side of a join that it is from: 0 for the left, and 1 for the right.
    pub fn side(&self) -> usize {
        usize::from(self.is_right)
    }

    /// Which rows are retractions, if any is.
    pub(crate) fn retractions(&self) -> Option<BooleanBuffer> {
        self.kinds.as_ref().map(|kinds| kinds.iter().map(|kind| kind.retracts()).collect())
    }

    /// Gives each row a change kind.
    pub fn with_kinds(self, kinds: Vec<ChangeKind>) -> Self {
        Self {
            kinds: Some(kinds).filter(|kinds| kinds.iter().any(|&kind| kind != ChangeKind::Insert)),
            ..self
        }
    }

    /// Stamps the rows that were behind their partition's watermark.
    pub fn with_stamps(self, stamps: Option<Int64Array>) -> Self {
        Self { stamps, ..self }
    }

    /// Says where each row came from.
    pub fn with_origin(self, origin: Origin) -> Self {
        Self { origin: Some(origin), ..self }
    }

    /// The same rows with other columns.
    pub fn with_columns(self, columns: Vec<ArrayRef>) -> Result<Self> {
        Ok(Self { batch: batch_of(columns, self.len())?, ..self })
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.batch.num_rows()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The columns as a batch.
    pub fn batch(&self) -> &RecordBatch {
        &self.batch
    }

    /// The columns.
    pub fn columns(&self) -> &[ArrayRef] {
        self.batch.columns()
    }

    /// A row's change kind.
    pub fn kind(&self, row: usize) -> ChangeKind {
        self.kinds.as_ref().map_or(ChangeKind::Insert, |kinds| kinds[row])
    }

    /// Each row's change kind, unless all are inserts.
    pub fn kinds(&self) -> Option<&[ChangeKind]> {
        self.kinds.as_deref()
    }

    /// The stamps of [`Self::with_stamps`].
    pub fn stamps(&self) -> Option<&[i64]> {
        self.stamps.as_ref().map(|stamps| &stamps.values()[..])
    }

    /// Where the rows came from, unless they are derived.
    pub fn origin(&self) -> Option<&Origin> {
        self.origin.as_ref()
    }

    /// The memory that the chunk keeps alive, counting shared buffers in full.
    pub fn size_bytes(&self) -> usize {
        self.batch.get_array_memory_size()
            + self.origin.as_ref().map_or(0, |origin| origin.block.size_bytes())
    }

    /// `len` rows from `offset`, with no copy of the columns.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self {
            batch: self.batch.slice(offset, len),
            kinds: self.kinds.as_ref().map(|kinds| kinds_of(kinds, offset..offset + len)),
            is_right: self.is_right,
            is_copy: self.is_copy,
            stamps: self.stamps.as_ref().map(|stamps| stamps.slice(offset, len)),
            origin: self.origin.as_ref().map(|origin| Origin {
                block: Arc::clone(&origin.block),
                records: origin.records.slice(offset, len),
            }),
        }
    }

    /// About `rows` rows, and the rest if there is any. It never parts the halves of an update.
    pub fn split(self, rows: usize) -> (Self, Option<Self>) {
        let rows = rows + usize::from(rows < self.len() && self.kind(rows) == ChangeKind::UpdateAfter);
        if rows >= self.len() {
            (self, None)
        } else {
            (self.slice(0, rows), Some(self.slice(rows, self.len() - rows)))
        }
    }

    /// The rows for which `keep` is true. An update that loses one half becomes an insert or a delete.
    pub fn filter(self, keep: &BooleanArray) -> Result<Self> {
        let predicate = FilterBuilder::new(keep).optimize().build();
        if predicate.count() == self.len() {
            return Ok(self);
        }
        let kept = |&row: &usize| keep.is_valid(row) && keep.value(row);
        let kinds = self.kinds.as_ref().map(|kinds| kinds_of(kinds, (0..kinds.len()).filter(kept)));
        self.select(predicate.count(), kinds, |array| Ok(predicate.filter(array)?))
    }

    /// The rows at `rows`, in that order. An update whose halves part becomes a delete and an insert.
    pub fn take(&self, rows: &UInt32Array) -> Result<Self> {
        let kinds =
            self.kinds.as_ref().map(|kinds| kinds_of(kinds, rows.values().iter().map(|&row| row as usize)));
        self.select(rows.len(), kinds, |array| Ok(take(array, rows, None)?))
    }

    fn select(
        &self,
        rows: usize,
        kinds: Option<Vec<ChangeKind>>,
        pick: impl Fn(&dyn Array) -> Result<ArrayRef>,
    ) -> Result<Self> {
        let columns = self.columns().iter().map(|column| pick(column)).collect::<Result<_>>()?;
        let stamps = self.stamps.as_ref().map(|stamps| pick(stamps)).transpose()?;
        let origin = match &self.origin {
            Some(origin) => Some(Origin {
                block: Arc::clone(&origin.block),
                records: pick(&origin.records)?.as_primitive().clone(),
            }),
            None => None,
        };
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(self.batch.schema(), columns, &options)?;
        Ok(Self {
            batch,
            kinds,
            stamps: stamps.map(|stamps| stamps.as_primitive().clone()),
            origin,
            is_right: self.is_right,
            is_copy: self.is_copy,
        })
    }
}
