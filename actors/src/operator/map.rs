//! Steps that keep no state and make one chunk of each.

use arrow::array::{AsArray, BooleanArray};

use super::{Expression, Operator, Output};
use crate::Result;
use crate::message::{ChangeKind, Chunk, EventTime};
use crate::rejects::Rejects;

type Change = Box<dyn Fn(Chunk) -> Result<Chunk> + Send>;

/// Changes each chunk, and passes watermarks on.
pub struct Map {
    change: Change,
    output: Option<Output>,
}

impl Map {
    fn new(change: impl Fn(Chunk) -> Result<Chunk> + Send + 'static) -> Self {
        Self { change: Box::new(change), output: None }
    }

    /// Marks rows as the right input of the join that they go to.
    pub fn to_right_side() -> Self {
        Self::new(|chunk| Ok(chunk.on_right_side()))
    }

    /// Drops the first half of each update that keeps its `key`, so that every change stands for a version of that key.
    pub fn to_versions(key: std::sync::Arc<dyn Expression>) -> Self {
        Self::new(move |chunk| {
            let keys = key.evaluate(chunk.batch())?;
            let keys = keys.as_binary::<i32>();
            let is_replaced =
                |row| chunk.kind(row) == ChangeKind::UpdateBefore && keys.value(row) == keys.value(row + 1);
            let keep: BooleanArray = (0..chunk.len()).map(|row| Some(!is_replaced(row))).collect();
            chunk.filter(&keep)
        })
    }

    /// Makes each update a delete and an insert.
    pub fn split_updates() -> Self {
        Self::new(|chunk| {
            let kinds = (0..chunk.len()).map(|row| ChangeKind::of_sign(chunk.kind(row).sign())).collect();
            Ok(chunk.with_kinds(kinds))
        })
    }

    /// A filter of versions. One that fails it still ends the version before, so it becomes a delete.
    pub fn filter_versions(predicate: std::sync::Arc<dyn Expression>) -> Self {
        Self::new(move |chunk| {
            let passes = predicate.evaluate(chunk.batch())?;
            let kind = |(row, passes)| match passes == Some(true) && !chunk.kind(row).retracts() {
                true => ChangeKind::Insert,
                false => ChangeKind::Delete,
            };
            let kinds = passes.as_boolean().iter().enumerate().map(kind).collect();
            Ok(chunk.with_kinds(kinds))
        })
    }
}

impl Operator for Map {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        self.output = Some(Output::Chunk((self.change)(chunk)?));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.output = Some(Output::Watermark(watermark));
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        Ok(self.output.take())
    }
}
