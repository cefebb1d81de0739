//! One partition's watermark: the greatest event time that it has delivered, less the declared delay.

use arrow::array::Int64Array;
use arrow::compute::kernels::zip::zip;
use arrow::compute::{cast, is_null};
use arrow::datatypes::{DataType, TimeUnit};
use serde::{Deserialize, Serialize};
use tidegate_actors::Result;
use tidegate_actors::message::{Chunk, EventTime, event_times};

/// The output column that holds the event time.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TimeColumn {
    pub(crate) index: usize,
    /// Absent if the input declares its own watermark, and has stamped its late rows.
    pub(crate) delay_ms: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Clock {
    /// What its next row is judged against.
    pub(super) watermark: EventTime,
    /// The watermark that its rows have earned. An unsorted partition gets it only at its end.
    pub(super) earned: EventTime,
}

/// What a clock saw in a block.
pub(super) struct Observed {
    /// See `Chunk::with_stamps`.
    pub(super) stamps: Option<Int64Array>,
    /// The first row that is dated too far in the future to be believed.
    pub(super) future_row: Option<usize>,
}

impl Clock {
    pub(super) const START: Self = Self { watermark: EventTime::START, earned: EventTime::START };

    /// Moves the watermark after each of `times`, except those past `horizon`.
    pub(super) fn observe(
        &mut self,
        times: &Int64Array,
        delay_ms: i64,
        horizon: EventTime,
        unsorted: bool,
    ) -> Observed {
        let (mut stamps, mut future_row) = (Vec::new(), None);
        let (mut watermark, mut earned) = (self.watermark.0, self.earned.0);
        for (row, time) in times.iter().enumerate() {
            let Some(time) = time else { continue };
            if time < watermark {
                stamps.resize(times.len(), i64::MIN);
                stamps[row] = watermark;
            } else if time > horizon.0 {
                future_row.get_or_insert(row);
            } else {
                earned = earned.max(time.saturating_sub(delay_ms));
                watermark = if unsorted { watermark } else { watermark.max(earned) };
            }
        }
        *self = Self { watermark: EventTime(watermark), earned: EventTime(earned) };
        Observed { stamps: (!stamps.is_empty()).then(|| stamps.into()), future_row }
    }

    /// Gives each retraction with no time in `column`, as a tombstone has none, the greatest time before it.
    pub(super) fn date_retractions(
        &self,
        chunk: Chunk,
        column: usize,
        delay_ms: i64,
        horizon: EventTime,
    ) -> Result<Chunk> {
        let own = &chunk.columns()[column];
        let (DataType::Timestamp(_, zone), 1..) = (own.data_type(), own.null_count()) else {
            return Ok(chunk);
        };
        let mut latest = (self.earned != EventTime::START).then(|| self.earned.0.saturating_add(delay_ms));
        let date = |(row, time): (usize, Option<i64>)| {
            latest = latest.max(time.filter(|&time| time <= horizon.0));
            latest.filter(|_| chunk.kind(row).retracts())
        };
        let dates: Int64Array = event_times(own)?.iter().enumerate().map(date).collect();
        let dates =
            cast(&cast(&dates, &DataType::Timestamp(TimeUnit::Millisecond, zone.clone()))?, own.data_type())?;
        let mut columns = chunk.columns().to_vec();
        columns[column] = zip(&is_null(own)?, &dates, own)?;
        chunk.with_columns(columns)
    }

    pub(super) fn raise_to(&mut self, watermark: EventTime) {
        self.watermark = self.watermark.max(watermark);
    }
}
