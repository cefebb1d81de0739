//! Arithmetic in calendar units, and conversions between times and text. All work in UTC.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Date32Array, Int64Array, IntervalMonthDayNanoArray, TimestampMillisecondArray,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit};
use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::logical_expr::ReturnFieldArgs;

use super::Parameter::{Checked, Integer, Interval, Text, Time, TimeOrDate};
use super::pool::Pool;
use super::time::{PATTERN, date_format, ticks, ticks_per_second};
use super::{Arguments, Function, Parameter};
use crate::catalog::SqlType;
use crate::format::{Pattern, parse_event_time};

const UNIT: Parameter = Checked(|unit| Unit::parse(unit).map(drop));
const DAY_MS: i64 = 86_400_000;

#[derive(Clone, Copy)]
enum Unit {
    Millis(i64),
    Months(i64),
}

impl Unit {
    fn parse(name: &str) -> Result<Self, String> {
        Ok(match &*name.to_lowercase() {
            "millisecond" => Self::Millis(1),
            "second" => Self::Millis(1000),
            "minute" => Self::Millis(60_000),
            "hour" => Self::Millis(3_600_000),
            "day" => Self::Millis(DAY_MS),
            "week" => Self::Millis(7 * DAY_MS),
            "month" => Self::Months(1),
            "quarter" => Self::Months(3),
            "year" => Self::Months(12),
            _ => {
                return Err(format!(
                    "there is no unit {}; use MILLISECOND, SECOND, MINUTE, HOUR, DAY, WEEK, MONTH, QUARTER or YEAR",
                    name.to_uppercase()
                ));
            }
        })
    }

    /// A day that its month lacks becomes that month's last.
    fn add(self, count: i64, time: NaiveDateTime) -> Option<NaiveDateTime> {
        match self {
            Self::Millis(millis) => {
                time.checked_add_signed(TimeDelta::try_milliseconds(count.checked_mul(millis)?)?)
            }
            Self::Months(months) => {
                let months = Months::new(count.checked_mul(months)?.unsigned_abs().try_into().ok()?);
                if count < 0 { time.checked_sub_months(months) } else { time.checked_add_months(months) }
            }
        }
    }

    /// The whole units from `from` to `to`.
    fn between(self, from: NaiveDateTime, to: NaiveDateTime) -> Option<i64> {
        match self {
            Self::Millis(millis) => Some((to - from).num_milliseconds() / millis),
            Self::Months(_) if to < from => self.between(to, from).map(|count| -count),
            Self::Months(months) => {
                let apart = month_number(to) - month_number(from);
                Some((apart - i64::from(Self::Months(1).add(apart, from)? > to)) / months)
            }
        }
    }

    /// The start of the unit that holds `time`. As in Flink, a week starts on Sunday.
    fn floor(self, time: NaiveDateTime) -> Option<NaiveDateTime> {
        match self {
            Self::Millis(millis) => {
                let since_1970 = time.and_utc().timestamp_millis();
                // 1970-01-04 was a Sunday.
                DateTime::from_timestamp_millis(since_1970 - (since_1970 - 3 * DAY_MS).rem_euclid(millis))
                    .map(|time| time.naive_utc())
            }
            Self::Months(months) => Some(
                NaiveDate::from_ymd_opt(time.year(), time.month() - time.month0() % months as u32, 1)?
                    .and_time(NaiveTime::MIN),
            ),
        }
    }

    fn ceil(self, time: NaiveDateTime) -> Option<NaiveDateTime> {
        let floor = self.floor(time)?;
        if floor == time { Some(time) } else { self.add(1, floor) }
    }
}

fn month_number(time: NaiveDateTime) -> i64 {
    i64::from(time.year()) * 12 + i64::from(time.month0())
}

fn in_calendar<T>(value: Option<T>) -> Result<T> {
    value.ok_or_else(|| exec_datafusion_err!("the time is outside the calendar"))
}

/// The unit, which is the first argument and a constant.
fn unit(arguments: &Arguments) -> Result<Unit> {
    Unit::parse(arguments.texts(0).next().flatten().unwrap_or("day"))
        .map_err(|why| exec_datafusion_err!("{why}"))
}

fn times(arguments: &Arguments, position: usize) -> Result<Vec<Option<NaiveDateTime>>> {
    let (ticks, per_second) = ticks(arguments, position)?;
    let time = |tick: i64| {
        DateTime::from_timestamp(
            tick.div_euclid(per_second),
            (tick.rem_euclid(per_second) * (1_000_000_000 / per_second)) as u32,
        )
    };
    ticks.iter().map(|tick| tick.map(|tick| Ok(in_calendar(time(tick))?.naive_utc())).transpose()).collect()
}

/// Applies `change` to each time of the last argument, and gives the call's type.
fn map_times(
    arguments: &Arguments,
    counts: impl Iterator<Item = Option<i64>>,
    change: fn(Unit, i64, NaiveDateTime) -> Option<NaiveDateTime>,
) -> Result<ArrayRef> {
    let (unit, last) = (unit(arguments)?, arguments.arrays.len() - 1);
    if *arguments.arrays[last].data_type() == DataType::Date32 {
        let midnights = cast(&arguments.arrays[last], &SqlType::Timestamp(3).arrow())?;
        return map_times(
            &arguments.with([&arguments.arrays[..last], &[midnights]].concat()),
            counts,
            change,
        );
    }
    let per_second = ticks_per_second(&arguments.arrays[last]);
    let tick = |time: NaiveDateTime| {
        time.and_utc()
            .timestamp()
            .checked_mul(per_second)?
            .checked_add(i64::from(time.and_utc().timestamp_subsec_nanos()) / (1_000_000_000 / per_second))
    };
    let changed = counts.zip(times(arguments, last)?).map(|(count, time)| {
        count.zip(time).map(|(count, time)| in_calendar(change(unit, count, time).and_then(tick))).transpose()
    });
    Ok(cast(
        &cast(&changed.collect::<Result<Int64Array>>()?, arguments.arrays[last].data_type())?,
        &arguments.returns,
    )?)
}

/// The type of the last argument, except that a date cannot hold parts of a day.
fn moved_type(call: &ReturnFieldArgs<'_>) -> Result<DataType> {
    let unit = call.scalar_arguments[0].and_then(|unit| Unit::parse(unit.try_as_str()??).ok());
    Ok(match (call.arg_fields[call.arg_fields.len() - 1].data_type(), unit) {
        (DataType::Date32, Some(Unit::Millis(..DAY_MS))) => SqlType::Timestamp(3).arrow(),
        (same, _) => same.clone(),
    })
}

fn multiply(arguments: &Arguments) -> Result<ArrayRef> {
    let times = |IntervalMonthDayNano { months, days, nanoseconds }, count: i64| {
        let part = |part: i32| i32::try_from(i64::from(part).checked_mul(count)?).ok();
        Some(IntervalMonthDayNano::new(part(months)?, part(days)?, nanoseconds.checked_mul(count)?))
    };
    let intervals = arguments.each_row(0)?;
    let pairs = intervals.as_primitive::<IntervalMonthDayNanoType>().iter().zip(arguments.integers(1));
    let products = pairs.map(|(interval, count)| {
        interval.zip(count).map(|(interval, count)| in_calendar(times(interval, count))).transpose()
    });
    Ok(Arc::new(products.collect::<Result<IntervalMonthDayNanoArray>>()?))
}

fn difference(arguments: &Arguments) -> Result<ArrayRef> {
    let unit = unit(arguments)?;
    let counts = times(arguments, 1)?
        .into_iter()
        .zip(times(arguments, 2)?)
        .map(|(from, to)| from.zip(to).map(|(from, to)| in_calendar(unit.between(from, to))).transpose());
    Ok(Arc::new(counts.collect::<Result<Int64Array>>()?))
}

/// Each text in milliseconds since 1970, by its pattern or else year first. As in Flink, text after the pattern is passed over. NULL if it does not fit.
fn parse(arguments: &Arguments, patterns: &Pool<Pattern>) -> Result<TimestampMillisecondArray> {
    if arguments.arrays.len() == 1 {
        return Ok(arguments.texts(0).map(|text| Some(parse_event_time(text?)?.0)).collect());
    }
    let mut lease = patterns.lease();
    let read = |(text, pattern): (Option<&str>, Option<&str>)| {
        let Some((text, pattern)) = text.zip(pattern) else { return Ok(None) };
        let (pattern, millis) =
            (lease.get(pattern)?, |(seconds, nanos): (i64, i64)| seconds * 1000 + nanos / 1_000_000);
        let year_first = || Some(parse_event_time(text)?.0).filter(|_| arguments.returns != DataType::Int64);
        Ok(pattern
            .read(text)
            .map(millis)
            .or_else(year_first)
            .or_else(|| pattern.read_start(text).map(|(time, _)| millis(time))))
    };
    arguments.texts(0).zip(arguments.texts(1)).map(read).collect()
}

fn from_unixtime(arguments: &Arguments) -> Result<ArrayRef> {
    let default = || Arc::new(arrow::array::StringViewArray::from(vec!["yyyy-MM-dd HH:mm:ss"])) as ArrayRef;
    let times = cast(&arguments.arrays[0], &SqlType::Timestamp(0).arrow())?;
    date_format(&arguments.with(vec![times, arguments.arrays.get(1).cloned().unwrap_or_else(default)]))
}

pub(super) fn functions() -> Vec<Function> {
    let parsing = |name, returns, convert: fn(TimestampMillisecondArray) -> ArrayRef| {
        let patterns = Pool::new(Pattern::parse);
        Function::new(name, &[Text, PATTERN], returns, move |arguments| {
            parse(arguments, &patterns).map(convert)
        })
        .optional(1)
    };
    let always = || std::iter::repeat(Some(1));
    vec![
        parsing("to_timestamp", SqlType::Timestamp(3).arrow(), |millis| Arc::new(millis)),
        parsing("to_date", DataType::Date32, |millis| {
            Arc::new(millis.unary(|millis| millis.div_euclid(DAY_MS) as i32) as Date32Array)
        }),
        parsing("unix_timestamp", DataType::Int64, |millis| {
            Arc::new(millis.unary(|millis| millis.div_euclid(1000)) as Int64Array)
        }),
        Function::new("from_unixtime", &[Integer, PATTERN], DataType::Utf8View, from_unixtime).optional(1),
        Function::new("timestampdiff", &[UNIT, Time, Time], DataType::Int64, difference),
        Function::new(
            "INTERVAL TIMES",
            &[Interval, Integer],
            DataType::Interval(IntervalUnit::MonthDayNano),
            multiply,
        ),
        Function::typed("timestampadd", &[UNIT, Integer, TimeOrDate], moved_type, |arguments| {
            map_times(arguments, arguments.integers(1), Unit::add)
        }),
        Function::typed("FLOOR TO", &[UNIT, TimeOrDate], moved_type, move |arguments| {
            map_times(arguments, always(), |unit, _, time| unit.floor(time))
        }),
        Function::typed("CEIL TO", &[UNIT, TimeOrDate], moved_type, move |arguments| {
            map_times(arguments, always(), |unit, _, time| unit.ceil(time))
        }),
    ]
}
