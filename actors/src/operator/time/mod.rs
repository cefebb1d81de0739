//! What the event-time operators share: lateness, processing time, time zones and sorting by time.

mod late;
mod processing;
mod sort;
mod zone;

pub use late::DropLate;
pub use processing::ProcessingTime;
pub use sort::SortByTime;
pub use zone::{ShiftWatermark, Zone};

use super::Output;
use crate::message::EventTime;

/// An operator's watermark, and the last one that it passed on.
pub(crate) struct Frontier {
    pub(crate) watermark: EventTime,
    forwarded: EventTime,
}

impl Frontier {
    /// Starts from the watermark of the last commit.
    pub(crate) fn new(watermark: EventTime) -> Self {
        Self { watermark, forwarded: EventTime::START }
    }

    pub(crate) fn advance(&mut self, watermark: EventTime) {
        self.watermark = self.watermark.max(watermark);
    }

    /// The watermark to pass on, if it is new, for output that can be `delay_ms` behind the input.
    pub(crate) fn forward(&mut self, delay_ms: i64) -> Option<Output> {
        let next = match self.watermark {
            EventTime::END => EventTime::END,
            EventTime(time) => EventTime(time.saturating_sub(delay_ms)),
        };
        (std::mem::replace(&mut self.forwarded, next) < next).then_some(Output::Watermark(next))
    }
}
