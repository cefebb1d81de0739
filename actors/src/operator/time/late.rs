//! Sets aside the rows that are late or have no time, before the shuffle to an event-time operator.
//! That operator's watermark is never ahead of this one's, so it sees no late row.

use arrow::array::BooleanArray;

use crate::Result;
use crate::message::{Chunk, EventTime};
use crate::operator::window::usable_times;
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;

/// Keeps the rows whose time is not before their partition's watermark.
pub struct DropLate {
    column: usize,
    /// Whether the column is the end of a window, which the watermark closes by reaching it.
    is_window_end: bool,
    watermark: EventTime,
    output: Option<Output>,
}

impl DropLate {
    /// Judges rows by their `column`.
    pub fn new(column: usize, is_window_end: bool) -> Self {
        Self { column, is_window_end, watermark: EventTime::START, output: None }
    }
}

impl Operator for DropLate {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        let (chunk, times) = usable_times(chunk, self.column, rejects)?;
        let seen =
            |row: usize| chunk.stamps().map_or(self.watermark.0, |stamps| stamps[row].max(self.watermark.0));
        let is_late = |row: usize| times.value(row) - i64::from(self.is_window_end) < seen(row);
        let mut last_late_record = None;
        let mut any_late = false;
        for row in (0..chunk.len()).filter(|&row| is_late(row)) {
            any_late = true;
            // The copies of one row are neighbours, and are recorded once.
            let record = chunk.origin().map(|origin| origin.records.value(row));
            if record.is_none() || std::mem::replace(&mut last_late_record, record) != record {
                let (time, watermark) = (EventTime(times.value(row)), EventTime(seen(row)));
                match self.is_window_end {
                    true => rejects.late(&chunk, row, time, watermark)?,
                    false => rejects.behind(&chunk, row, time, watermark)?,
                }
            }
        }
        let keep =
            any_late.then(|| (0..chunk.len()).map(|row| Some(!is_late(row))).collect::<BooleanArray>());
        self.output = Some(Output::Chunk(match keep {
            Some(keep) => chunk.filter(&keep)?,
            None => chunk,
        }));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.watermark = watermark;
        self.output = Some(Output::Watermark(watermark));
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        Ok(self.output.take())
    }
}
