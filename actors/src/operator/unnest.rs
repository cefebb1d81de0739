//! Steps that keep no state and make several rows of one.

use std::collections::VecDeque;

use arrow::array::{Array, AsArray, UInt32Array};
use arrow::compute::take;

use super::{Calc, Operator, Output};
use crate::Result;
use crate::message::{Chunk, EventTime};
use crate::rejects::Rejects;
use crate::state::Environment;

/// Puts each element of some array columns in their place, side by side. A shorter array is padded with NULL.
pub struct Unnest {
    columns: Vec<usize>,
    /// Whether a row whose arrays are NULL stays.
    keeps_nulls: bool,
    /// Whether one whose arrays are empty does.
    keeps_empty: bool,
    batch_rows: usize,
    /// The chunk, its next row, and that row's next element.
    input: Option<(Chunk, usize, usize)>,
    watermark: Option<EventTime>,
}

impl Unnest {
    /// Unnests `columns`.
    pub fn new(environment: &Environment, columns: Vec<usize>, keeps_nulls: bool, keeps_empty: bool) -> Self {
        Self {
            columns,
            keeps_nulls,
            keeps_empty,
            batch_rows: environment.batch_rows,
            input: None,
            watermark: None,
        }
    }
}

impl Operator for Unnest {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        self.input = Some((chunk, 0, 0));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = Some(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        let Some((chunk, mut row, mut element)) = self.input.take() else {
            return Ok(self.watermark.take().map(Output::Watermark));
        };
        let lists: Vec<_> =
            self.columns.iter().map(|&column| chunk.columns()[column].as_list::<i32>()).collect();
        let mut picks = Vec::new();
        while row < chunk.len() && picks.len() < self.batch_rows {
            let length = |list: &&arrow::array::ListArray| match list.is_valid(row) {
                true => (list.value_length(row) as usize).max(usize::from(self.keeps_empty)),
                false => usize::from(self.keeps_nulls),
            };
            let count = lists.iter().map(length).max().unwrap_or(0);
            let end = count.min(element + self.batch_rows - picks.len());
            picks.extend((element..end).map(|element| (row, element)));
            (row, element) = if end == count { (row + 1, 0) } else { (row, end) };
        }
        // The arrays themselves must not be copied once for each of their elements.
        let mut others = chunk.columns().to_vec();
        self.columns.iter().for_each(|&column| {
            others[column] = std::sync::Arc::new(arrow::array::NullArray::new(chunk.len()))
        });
        let copies =
            chunk.clone().with_columns(others)?.take(&picks.iter().map(|&(row, _)| row as u32).collect())?;
        let mut columns = copies.columns().to_vec();
        for (&column, list) in self.columns.iter().zip(&lists) {
            let place = |&(row, element): &(usize, usize)| {
                (list.is_valid(row) && element < list.value_length(row) as usize)
                    .then(|| list.offsets()[row] as u32 + element as u32)
            };
            columns[column] = take(list.values(), &picks.iter().map(place).collect::<UInt32Array>(), None)?;
        }
        self.input = (row < chunk.len()).then_some((chunk, row, element));
        Ok(Some(Output::Chunk(copies.with_columns(columns)?)))
    }
}

/// Emits each of several projections of its input, as grouping sets need.
pub struct Fanout {
    projections: Vec<Calc>,
    output: VecDeque<Output>,
}

impl Fanout {
    /// All `projections` give the same types, and none can fail.
    pub fn new(projections: Vec<Calc>) -> Self {
        Self { projections, output: VecDeque::new() }
    }
}

impl Operator for Fanout {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        for (place, projection) in self.projections.iter().enumerate() {
            self.output
                .push_back(Output::Chunk(projection.apply(chunk.clone(), rejects)?.marked_copy(place > 0)));
        }
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.output.push_back(Output::Watermark(watermark));
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        Ok(self.output.pop_front())
    }
}
