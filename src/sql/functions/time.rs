//! Time functions. All work in UTC, and the rule for time zones shifts their arguments.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Float64Array, Int64Array, StringViewBuilder, TimestampMillisecondArray,
};
use arrow::compute::{DatePart, cast, date_part};
use arrow::datatypes::{DataType, Float64Type, Int32Type, Int64Type, TimeUnit};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ScalarUDF};

use super::Parameter::{Checked, Integer, Number, Time};
use super::{Arguments, Function, Parameter};
use crate::catalog::SqlType;
use crate::format::{Pattern, reshape};

pub(super) const PATTERN: Parameter = Checked(|pattern| Pattern::parse(pattern).map(drop));

pub(super) fn functions() -> Vec<Function> {
    let instant = SqlType::TimestampLtz(3).arrow();
    let mut functions = vec![
        Function::new("date_format", &[Time, PATTERN], DataType::Utf8View, date_format),
        Function::new("to_timestamp_ltz", &[Number, Integer], instant.clone(), to_timestamp_ltz).optional(1),
        Function::new("EXTRACT EPOCH", &[Time], DataType::Int64, |arguments| {
            let (ticks, per_second) = ticks(arguments, 0)?;
            Ok(Arc::new(ticks.unary::<_, Int64Type>(|tick| tick.div_euclid(per_second))))
        }),
    ];
    for (name, nanos) in
        [("EXTRACT MILLISECOND", 1_000_000), ("EXTRACT MICROSECOND", 1000), ("EXTRACT NANOSECOND", 1)]
    {
        functions.push(Function::new(name, &[Time], DataType::Int64, move |arguments| {
            let (ticks, per_second) = ticks(arguments, 0)?;
            Ok(Arc::new(ticks.unary::<_, Int64Type>(|tick| {
                tick.rem_euclid(per_second) * (1_000_000_000 / per_second) / nanos
            })))
        }));
    }
    for (name, seconds, count) in [("hour", 3600, 24), ("minute", 60, 60), ("second", 1, 60)] {
        functions.push(Function::new(name, &[Time], DataType::Int64, move |arguments| {
            let (ticks, per_second) = ticks(arguments, 0)?;
            Ok(Arc::new(
                ticks.unary::<_, Int64Type>(|tick| tick.div_euclid(per_second * seconds).rem_euclid(count)),
            ))
        }));
    }
    let parts = [
        ("year", DatePart::Year),
        ("quarter", DatePart::Quarter),
        ("month", DatePart::Month),
        ("week", DatePart::Week),
        ("dayofyear", DatePart::DayOfYear),
        ("dayofmonth", DatePart::Day),
        ("dayofweek", DatePart::DayOfWeekSunday0),
    ];
    for (name, part) in parts {
        functions.push(Function::new(name, &[Time], DataType::Int64, move |arguments| {
            let first = i64::from(part == DatePart::DayOfWeekSunday0);
            let values = date_part(&arguments.each_row(0)?, part)?;
            Ok(Arc::new(
                values.as_primitive::<Int32Type>().unary::<_, Int64Type>(|value| i64::from(value) + first),
            ))
        }));
    }
    let clocks = [
        ("proctime", &instant),
        ("now", &instant),
        ("current_timestamp", &instant),
        ("localtimestamp", &SqlType::Timestamp(3).arrow()),
        ("current_date", &DataType::Date32),
        ("current_time", &SqlType::Time.arrow()),
    ];
    functions.extend(clocks.map(|(name, returns)| clock(name, returns.clone())));
    functions
}

fn clock(name: &'static str, returns: DataType) -> Function {
    Function::new(name, &[], returns.clone(), move |arguments| {
        Ok(cast(
            &TimestampMillisecondArray::from_value(chrono::Utc::now().timestamp_millis(), arguments.rows),
            &returns,
        )?)
    })
}

pub(in crate::sql) fn now() -> Expr {
    ScalarUDF::from(clock("now", SqlType::TimestampLtz(3).arrow())).call(Vec::new())
}

pub(super) fn ticks_per_second(times: &ArrayRef) -> i64 {
    match times.data_type() {
        DataType::Timestamp(TimeUnit::Second, _) => 1,
        DataType::Timestamp(TimeUnit::Millisecond, _) => 1000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1_000_000,
        _ => 1_000_000_000,
    }
}

/// An argument as ticks since 1970, and the ticks in a second.
pub(super) fn ticks(arguments: &Arguments, position: usize) -> Result<(Int64Array, i64)> {
    let per_second = ticks_per_second(&arguments.arrays[position]);
    Ok((cast(&arguments.each_row(position)?, &DataType::Int64)?.as_primitive().clone(), per_second))
}

pub(super) fn date_format(arguments: &Arguments) -> Result<ArrayRef> {
    let (ticks, per_second) = ticks(arguments, 0)?;
    let mut texts = StringViewBuilder::with_capacity(arguments.rows);
    let mut compiled: Option<(&str, Pattern)> = None;
    // Formatting is slow, and neighbouring rows mostly look alike: this text holds for this span of ticks.
    let (mut text, mut span) = (String::new(), 0..0);
    for (tick, written) in ticks.iter().zip(arguments.texts(1)) {
        let Some((tick, written)) = tick.zip(written) else {
            texts.append_null();
            continue;
        };
        let pattern = match &mut compiled {
            Some((known, pattern)) if std::ptr::eq(*known, written) || *known == written => pattern,
            compiled => {
                span = 0..0;
                &mut compiled
                    .insert((written, Pattern::parse(written).map_err(|why| exec_datafusion_err!("{why}"))?))
                    .1
            }
        };
        if !span.contains(&tick) {
            let step = pattern.step_seconds.saturating_mul(per_second).max(1);
            let start = tick.saturating_sub(tick.rem_euclid(step));
            span = start..start.saturating_add(step);
            text.clear();
            let instant =
                (tick.div_euclid(per_second), tick.rem_euclid(per_second) * (1_000_000_000 / per_second));
            pattern
                .write(instant, &mut text)
                .ok_or_else(|| exec_datafusion_err!("the time is outside the calendar"))?;
        }
        texts.append_value(&text);
    }
    Ok(Arc::new(texts.finish()))
}

/// An epoch number in seconds (precision 0) or milliseconds (3, the default).
fn to_timestamp_ltz(arguments: &Arguments) -> Result<ArrayRef> {
    if !arguments.arrays[0].data_type().is_integer() {
        let epochs = cast(&arguments.each_row(0)?, &DataType::Float64)?;
        let pairs = epochs.as_primitive::<Float64Type>().iter().zip(arguments.integers_or(1, 3));
        let millis: Float64Array = pairs
            .map(|(epoch, precision)| Some(if precision? == 0 { (epoch? * 1000.0).round() } else { epoch? }))
            .collect();
        let precisions: Int64Array = arguments
            .integers_or(1, 3)
            .map(|precision| precision.map(|precision| if precision == 0 { 3 } else { precision }))
            .collect();
        return to_timestamp_ltz(
            &arguments.with(vec![
                reshape(&(Arc::new(millis) as ArrayRef), &DataType::Int64)?,
                Arc::new(precisions),
            ]),
        );
    }
    let arguments = arguments
        .with([&[reshape(&arguments.arrays[0], &DataType::Int64)?], &arguments.arrays[1..]].concat());
    let millis = |(epoch, precision): (Option<i64>, Option<i64>)| match epoch.zip(precision) {
        None => Ok(None),
        Some((millis, 3)) => Ok(Some(millis)),
        Some((seconds, 0)) => seconds
            .checked_mul(1000)
            .map(Some)
            .ok_or_else(|| exec_datafusion_err!("{seconds} seconds overflow a timestamp")),
        Some((_, precision)) => {
            exec_err!("the precision is {precision}; use 0 for seconds or 3 for milliseconds")
        }
    };
    let times = arguments
        .integers(0)
        .zip(arguments.integers_or(1, 3))
        .map(millis)
        .collect::<Result<TimestampMillisecondArray>>()?;
    Ok(Arc::new(times.with_data_type(SqlType::TimestampLtz(3).arrow())))
}
