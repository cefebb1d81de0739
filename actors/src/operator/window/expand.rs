//! A window function whose rows are used as they are: each row is copied once for each window that
//! holds it, with `window_start`, `window_end` and `window_time` added. It keeps no state.

use arrow::array::{Int64Array, UInt32Array};

use super::Windows;
use super::assign::usable_times;
use crate::Result;
use crate::message::{Chunk, EventTime};
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::Environment;

/// Adds window bounds to rows. All copies of a row are in one chunk.
pub struct Expand {
    windows: Windows,
    time_column: usize,
    batch_rows: usize,
    /// The chunk being expanded, its times, and its next row.
    input: Option<(Chunk, Int64Array, usize)>,
    watermark: Option<EventTime>,
}

impl Expand {
    /// Places rows in `windows` by their column `time_column`.
    pub fn new(environment: &Environment, windows: Windows, time_column: usize) -> Self {
        Self { windows, time_column, batch_rows: environment.batch_rows, input: None, watermark: None }
    }
}

impl Operator for Expand {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        let (chunk, times) = usable_times(chunk, self.time_column, rejects)?;
        self.input = Some((chunk, times, 0));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = Some(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        let Some((chunk, times, mut row)) = self.input.take() else {
            return Ok(self.watermark.take().map(Output::Watermark));
        };
        let (mut rows, mut ends) = (Vec::new(), Vec::new());
        while row < chunk.len() && ends.len() < self.batch_rows {
            let pane = self.windows.pane(times.value(row));
            ends.extend((pane.first_end..=pane.last_end).step_by(self.windows.slide_ms as usize));
            rows.resize(ends.len(), row as u32);
            row += 1;
        }
        let copies = chunk.take(&UInt32Array::from(rows))?;
        let columns = [copies.columns(), &self.windows.bounds(&ends.into())].concat();
        self.input = (row < chunk.len()).then_some((chunk, times, row));
        Ok(Some(Output::Chunk(copies.with_columns(columns)?)))
    }
}
