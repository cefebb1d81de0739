//! Gives each row its pane, and sets aside the rows that are late or have no time.
//!
//! A window misses a row if its end is at or before the watermark that the row's own partition had,
//! which the source stamped on it. So the result does not depend on how partitions race.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, Int64Array};

use super::{Pane, Windows};
use crate::Result;
use crate::message::{Chunk, EventTime, event_times};
use crate::rejects::Rejects;

/// The input column that places a row in windows.
#[derive(Debug, Clone, Copy)]
pub enum WindowInput {
    /// Its event time: the row counts for every window that holds it.
    Time(usize),
    /// Its `window_end`: the row belongs to that one window.
    End(usize),
}

/// The window step of a partial aggregate.
#[derive(Debug, Clone, Copy)]
pub struct PaneAssigner {
    /// The windows.
    pub windows: Windows,
    /// Where a row's time is.
    pub input: WindowInput,
}

/// The event times of a chunk's `column`, without the rows whose time no window can hold.
pub(crate) fn usable_times(
    chunk: Chunk,
    column: usize,
    rejects: &mut Rejects,
) -> Result<(Chunk, Int64Array)> {
    let times = event_times(&chunk.columns()[column])?;
    let in_range = |time: i64| time.unsigned_abs() <= Windows::MAX_MS as u64;
    if times.null_count() == 0 && times.values().iter().fold(true, |all, &time| all & in_range(time)) {
        return Ok((chunk, times));
    }
    for (row, time) in times.iter().enumerate() {
        match time {
            None => rejects.null_time(&chunk, row)?,
            Some(time) if !in_range(time) => rejects.error(
                &chunk,
                row,
                &format!("the event time, {}, is out of range", EventTime(time)),
            )?,
            Some(_) => {}
        }
    }
    let chunk = chunk.filter(&BooleanArray::from_unary(&times, in_range))?;
    let times = event_times(&chunk.columns()[column])?;
    Ok((chunk, times))
}

impl PaneAssigner {
    /// The rows that count for some window, and the key columns of their panes.
    pub(crate) fn assign(
        &self,
        chunk: Chunk,
        watermark: EventTime,
        rejects: &mut Rejects,
    ) -> Result<(Chunk, Vec<ArrayRef>)> {
        let (WindowInput::Time(column) | WindowInput::End(column)) = self.input;
        let (chunk, times) = usable_times(chunk, column, rejects)?;
        let mut panes = self.panes(times.values());
        let stamps = chunk.stamps();
        let mut last_late_record = None;
        let mut all_count = true;
        for (row, pane) in panes.iter_mut().enumerate() {
            let seen = stamps.map_or(watermark.0, |stamps| stamps[row].max(watermark.0));
            if pane.first_end <= seen && !pane.is_empty() {
                // The copies that `Expand` made of one row are neighbours, and are recorded once.
                let record = chunk.origin().map(|origin| origin.records.value(row));
                if record.is_none() || std::mem::replace(&mut last_late_record, record) != record {
                    rejects.late(&chunk, row, EventTime(pane.first_end), EventTime(seen))?;
                }
                pane.first_end = self.windows.first_end_after(seen);
            }
            all_count &= !pane.is_empty();
        }
        let chunk = if all_count {
            chunk
        } else {
            chunk.filter(&panes.iter().map(|pane| Some(!pane.is_empty())).collect())?
        };
        panes.retain(|pane| !pane.is_empty());
        let column = |value: fn(&Pane) -> i64| {
            Arc::new(Int64Array::from_iter_values(panes.iter().map(value))) as ArrayRef
        };
        Ok((chunk, vec![column(|pane| pane.expiry().0), column(|pane| pane.first_end)]))
    }

    fn panes(&self, times: &[i64]) -> Vec<Pane> {
        if let WindowInput::End(_) = self.input {
            return times.iter().map(|&end| Pane::of_window(end)).collect();
        }
        // Neighbouring rows mostly share a pane, which saves two divisions for each.
        let (mut pane, mut span) = (Pane::of_window(0), 0..0);
        let pane_of = |&time: &i64| {
            if !span.contains(&time) {
                pane = self.windows.pane(time);
                span = self.windows.times_of(pane);
            }
            pane
        };
        times.iter().map(pane_of).collect()
    }
}
