//! One partition's watermark: the greatest event time that it has delivered, less the declared delay.

use arrow::array::Int64Array;
use serde::{Deserialize, Serialize};
use tidegate_actors::message::EventTime;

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

    pub(super) fn raise_to(&mut self, watermark: EventTime) {
        self.watermark = self.watermark.max(watermark);
    }
}
