//! Filters and projections. They keep no state.

use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::concat;

use super::{Operator, Output};
use crate::message::{Chunk, EventTime};
use crate::rejects::Rejects;
use crate::{Error, Result};

/// A scalar expression over the columns of a chunk.
pub trait Expression: Debug + Send + Sync {
    /// One value for each row. It fails if it fails on any row.
    fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef>;
}

/// Evaluates expressions, and rejects exactly the rows on which one fails.
#[derive(Debug, Clone)]
pub struct Calc {
    expressions: Vec<Arc<dyn Expression>>,
    is_filter: bool,
    output: Option<Output>,
}

impl Calc {
    /// Keeps the rows for which `predicate` is true.
    pub fn filter(predicate: Arc<dyn Expression>) -> Self {
        Self { expressions: vec![predicate], is_filter: true, output: None }
    }

    /// Replaces the columns with `expressions`.
    pub fn project(expressions: Vec<Arc<dyn Expression>>) -> Self {
        Self { expressions, is_filter: false, output: None }
    }

    /// The output for one chunk.
    pub fn apply(&self, mut chunk: Chunk, rejects: &mut Rejects) -> Result<Chunk> {
        let columns = match self.evaluate(chunk.batch()) {
            Ok(columns) => columns,
            Err(_) => {
                let mut keep = vec![true; chunk.len()];
                let mut parts = Vec::new();
                self.evaluate_by_halves(&chunk, 0, &mut keep, &mut parts, rejects)?;
                chunk = chunk.filter(&BooleanArray::from(keep))?;
                let join =
                    |column: usize| Ok(concat(&parts.iter().map(|part| &*part[column]).collect::<Vec<_>>())?);
                if parts.is_empty() {
                    self.evaluate(chunk.batch())?
                } else {
                    (0..self.expressions.len()).map(join).collect::<Result<_>>()?
                }
            }
        };
        if !self.is_filter {
            return chunk.with_columns(columns);
        }
        let keep = columns[0]
            .as_boolean_opt()
            .ok_or_else(|| Error::Internal("a filter is not boolean".to_owned()))?;
        chunk.filter(keep)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.expressions.iter().map(|expression| expression.evaluate(batch)).collect()
    }

    /// Evaluates the rows of `keep`, which start at `offset`, in ever smaller `parts` until only single
    /// rows fail. Kernels fail for a whole batch, and this keeps the path with no failure vectorized.
    /// A batch can also fail where no row does, since `AND` and `OR` skip their right side only for some batches.
    fn evaluate_by_halves(
        &self,
        chunk: &Chunk,
        offset: usize,
        keep: &mut [bool],
        parts: &mut Vec<Vec<ArrayRef>>,
        rejects: &mut Rejects,
    ) -> Result<()> {
        match (self.evaluate(&chunk.batch().slice(offset, keep.len())), keep.len()) {
            (Ok(columns), _) => parts.push(columns),
            (Err(_), 0) => {}
            (Err(cause), 1) => {
                keep[0] = false;
                rejects.error(chunk, offset, &cause.to_string())?;
            }
            (Err(_), rows) => {
                let (left, right) = keep.split_at_mut(rows / 2);
                self.evaluate_by_halves(chunk, offset, left, parts, rejects)?;
                self.evaluate_by_halves(chunk, offset + rows / 2, right, parts, rejects)?;
            }
        }
        Ok(())
    }
}

impl Operator for Calc {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        self.output = Some(Output::Chunk(self.apply(chunk, rejects)?));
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
