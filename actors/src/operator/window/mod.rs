//! Tumbling, hopping and cumulating windows. A window is `[start, end)` and closes when the watermark reaches `end`.
//!
//! A row is aggregated once, into the **pane** of all rows that count for the same run of windows.
//! A window's result is the merge of the panes that it is in, so hopping windows share their work.

mod aggregate;
mod assign;
mod expand;
mod panes;
mod session;
mod spilled;

use std::ops::Range;
use std::sync::Arc;

pub use aggregate::WindowAggregate;
use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::{DataType, TimeUnit, TimestampMillisecondType};
pub(crate) use assign::usable_times;
pub use assign::{PaneAssigner, WindowInput};
pub use expand::Expand;
pub use panes::{Pane, count_open_windows};
pub use session::{SessionOutput, Sessions};

/// The type of `window_start`, `window_end` and `window_time`.
pub const BOUND_TYPE: DataType = DataType::Timestamp(TimeUnit::Millisecond, None);

/// Windows that end every `slide_ms`. One of them starts `offset_ms` after 1970-01-01.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Hash)]
pub struct Windows {
    /// A window's greatest length; positive.
    pub size_ms: i64,
    /// The time between two ends; positive. It equals the size for tumbling windows.
    pub slide_ms: i64,
    /// The shift of all windows.
    pub offset_ms: i64,
    /// Whether windows grow from a shared start until they have the size, which is a multiple of the slide.
    pub cumulates: bool,
}

impl Windows {
    /// The greatest size, slide, offset or distance of an event time from 1970. No sum of them overflows.
    pub const MAX_MS: i64 = 1 << 56;

    /// The least window end that is above `time`. Times past [`Self::MAX_MS`] are clamped.
    pub fn first_end_after(&self, time: i64) -> i64 {
        let time = time.clamp(-4 * Self::MAX_MS, 4 * Self::MAX_MS);
        time + self.slide_ms - (time - self.offset_ms - self.size_ms).rem_euclid(self.slide_ms)
    }

    /// The start of the window that ends at `end`.
    fn start(&self, end: i64) -> i64 {
        if self.cumulates {
            end - 1 - (end - 1 - self.offset_ms).rem_euclid(self.size_ms)
        } else {
            end - self.size_ms
        }
    }

    /// The windows that hold `time`. There are none in a gap, where the slide exceeds the size.
    pub fn pane(&self, time: i64) -> Pane {
        let first_end = self.first_end_after(time);
        let last_end = if self.cumulates {
            self.start(first_end) + self.size_ms
        } else {
            self.first_end_after(time + self.size_ms) - self.slide_ms
        };
        Pane { first_end, last_end }
    }

    /// The times that have `pane`.
    fn times_of(&self, Pane { first_end, last_end }: Pane) -> Range<i64> {
        let (step, last_start) = (first_end - self.slide_ms..first_end, last_end - self.size_ms);
        if self.cumulates {
            step
        } else {
            step.start.max(last_start)..step.end.min(last_start + self.slide_ms)
        }
    }

    /// The columns `window_start`, `window_end` and `window_time` of the windows that end at `ends`.
    fn bounds(&self, ends: &Int64Array) -> [ArrayRef; 3] {
        let starts = ends.unary::<_, TimestampMillisecondType>(|end| self.start(end));
        [starts, ends.reinterpret_cast(), ends.unary(|end| end - 1)].map(|times| Arc::new(times) as ArrayRef)
    }
}

#[cfg(test)]
mod tests;
