//! Where rows came from, so that an operator that cannot use one can name its file and line.

use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::UInt32Array;

/// A source table's name, and what it wants done with rows that cannot be used.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SourcePolicy {
    /// The table's name as it is shown.
    pub name: String,
    /// Set malformed rows and failing expressions aside, rather than stop.
    pub reject_errors: bool,
    /// Stop at a late row, rather than set it aside.
    pub fail_on_late: bool,
}

/// A block of records as a source read them. It is asked only about rows that go wrong.
pub trait Provenance: Debug + Send + Sync {
    /// The source of the block.
    fn source(&self) -> &SourcePolicy;
    /// Where the record is, such as `trips/03.csv, line 812`.
    fn position(&self, record: usize) -> String;
    /// The record's text.
    fn raw(&self, record: usize) -> String;
    /// The memory that the block holds.
    fn size_bytes(&self) -> usize;
}

/// For each row of a chunk, its record in a block. It lasts until rows are combined.
#[derive(Debug, Clone)]
pub struct Origin {
    /// The block.
    pub block: Arc<dyn Provenance>,
    /// Each row's record number.
    pub records: UInt32Array,
}
