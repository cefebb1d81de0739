//! Event time.

use std::fmt;

use arrow::array::{Array, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use arrow::temporal_conversions::timestamp_ms_to_datetime;

use crate::{Error, Result};

/// Milliseconds since 1970-01-01.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct EventTime(pub i64);

impl EventTime {
    /// The watermark before any row.
    pub const START: Self = Self(i64::MIN);
    /// The watermark at the end of input, which closes every window.
    pub const END: Self = Self(i64::MAX);

    /// Since 1970, as a metric has it.
    pub fn seconds(self) -> f64 {
        match self {
            Self::START => f64::NEG_INFINITY,
            Self::END => f64::INFINITY,
            Self(millis) => millis as f64 / 1000.0,
        }
    }
}

impl fmt::Display for EventTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (*self, timestamp_ms_to_datetime(self.0)) {
            (Self::START, _) => f.write_str("the start of time"),
            (Self::END, _) => f.write_str("the end of input"),
            (_, Some(time)) => time.fmt(f),
            (_, None) => write!(f, "{} ms since 1970", self.0),
        }
    }
}

/// A timestamp column in milliseconds, rounded down. Window bounds are whole milliseconds,
/// so the rounding moves no row to another window.
pub fn event_times(column: &dyn Array) -> Result<Int64Array> {
    let DataType::Timestamp(unit, _) = column.data_type() else {
        return Err(Error::Internal(format!("{} is not an event time", column.data_type())));
    };
    let ticks = cast(column, &DataType::Int64)?;
    let ticks = ticks.as_primitive::<Int64Type>();
    Ok(match unit {
        TimeUnit::Second => ticks.unary(|t| t.saturating_mul(1000)),
        TimeUnit::Millisecond => ticks.clone(),
        TimeUnit::Microsecond => ticks.unary(|t| t.div_euclid(1000)),
        TimeUnit::Nanosecond => ticks.unary(|t| t.div_euclid(1_000_000)),
    })
}

/// What [`event_times`] rounds away, in nanoseconds.
pub fn nanos_past_millis(column: &dyn Array) -> Result<Int64Array> {
    let (per_milli, nanos) = match column.data_type() {
        DataType::Timestamp(TimeUnit::Microsecond, _) => (1000, 1000),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => (1_000_000, 1),
        _ => (1, 0),
    };
    Ok(cast(column, &DataType::Int64)?
        .as_primitive::<Int64Type>()
        .unary(|ticks| ticks.rem_euclid(per_milli) * nanos))
}
