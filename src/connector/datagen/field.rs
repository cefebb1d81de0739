//! The values of one generated column.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Decimal128Array, Float64Array, Int64Array, StringViewBuilder,
    TimestampMillisecondArray,
};
use arrow::compute::{CastOptions, cast_with_options, nullif};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::catalog::{Column, SqlType};
use crate::connector::options::Reader;
use crate::error::{Result, refuse};
use crate::format::{parse_decimal, parse_event_time};

/// What may follow `fields.NAME.`.
pub(super) const OPTIONS: [&str; 9] =
    ["kind", "min", "max", "start", "end", "step", "length", "max-past", "null-rate"];
const MAX_TEXT_LENGTH: usize = 1 << 16;

#[derive(Debug)]
enum Values {
    /// Counts up by one, to `end` if there is one.
    Sequence {
        start: i64,
        end: Option<i64>,
    },
    /// A time that moves by `step_ns` for each row, less a random lag of up to `lag_ms`.
    Clock {
        start_ms: i64,
        step_ns: i128,
        lag_ms: i64,
    },
    /// The wall clock, less such a lag.
    Recent {
        lag_ms: i64,
    },
    Integer {
        min: i64,
        max: i64,
    },
    /// Bounds of the unscaled value.
    Decimal {
        min: i128,
        max: i128,
    },
    Float {
        min: f64,
        max: f64,
    },
    /// Hexadecimal digits.
    Text {
        length: usize,
    },
}

#[derive(Debug)]
pub(super) struct Field {
    values: Values,
    sql_type: SqlType,
    null_rate: f64,
    seed: u64,
}

impl Field {
    pub(super) fn read(options: &Reader<'_>, column: &Column) -> Result<Self> {
        use SqlType::*;
        let name = |option: &str| format!("fields.{}.{option}", column.name);
        let is_sequence = options.is(&name("kind"), "sequence", "random")?;
        let lag_ms = || {
            Ok::<_, crate::Error>(options.duration(&name("max-past"))?.unwrap_or_default().as_millis() as i64)
        };
        let bits = match column.sql_type {
            TinyInt => 8,
            SmallInt => 16,
            Int => 32,
            _ => 64,
        };
        let integer = |option| {
            let in_range = |value: &i64| (i64::MIN >> (64 - bits)..=i64::MAX >> (64 - bits)).contains(value);
            options.parsed(&name(option), |value| {
                value
                    .parse()
                    .ok()
                    .filter(in_range)
                    .ok_or_else(|| format!("expected a whole number that fits {}", column.sql_type))
            })
        };
        let values = match column.sql_type {
            Bytes | Array(_) | Map(..) | Row(_) => refuse!(
                "datagen cannot make column `{}`, a {}; compute it from other columns",
                column.name,
                column.sql_type
            ),
            Timestamp(_) | TimestampLtz(_) if is_sequence => {
                let start = options.parsed(&name("start"), |start| {
                    parse_event_time(start)
                        .ok_or_else(|| "expected a time such as '2026-01-01 00:00:00'".to_owned())
                })?;
                let step_ns =
                    options.duration(&name("step"))?.map_or(1_000_000, |step| step.as_nanos() as i128);
                Values::Clock { start_ms: start.map_or(0, |start| start.0), step_ns, lag_ms: lag_ms()? }
            }
            Boolean | Date | Time if is_sequence => {
                refuse!("'{}': a {} cannot be a sequence", name("kind"), column.sql_type)
            }
            _ if is_sequence => {
                Values::Sequence { start: integer("start")?.unwrap_or(0), end: integer("end")? }
            }
            Timestamp(_) | TimestampLtz(_) | Date | Time => Values::Recent { lag_ms: lag_ms()? },
            Boolean => Values::Integer { min: 0, max: 1 },
            TinyInt | SmallInt | Int | BigInt => Values::Integer {
                min: integer("min")?.unwrap_or(i64::MIN >> (64 - bits)),
                max: integer("max")?.unwrap_or(i64::MAX >> (64 - bits)),
            },
            Float | Double => Values::Float {
                min: options.number(&name("min"))?.unwrap_or(0.0),
                max: options.number(&name("max"))?.unwrap_or(1.0),
            },
            Decimal(precision, scale) => {
                let bound = |option| {
                    options.parsed(&name(option), |value| {
                        parse_decimal(value.as_bytes(), precision, scale, false)
                            .ok_or_else(|| format!("expected a {}", column.sql_type))
                    })
                };
                Values::Decimal {
                    min: bound("min")?.unwrap_or(0),
                    max: bound("max")?.unwrap_or(10i128.pow(precision.into()) - 1),
                }
            }
            String => Values::Text { length: options.number(&name("length"))?.unwrap_or(100) },
        };
        let null_rate = options.number(&name("null-rate"))?.unwrap_or(0.0);
        let (fault, used): (bool, &[&str]) = match values {
            Values::Sequence { start, end } => (end.is_some_and(|end| end < start), &["start", "end"]),
            Values::Clock { .. } => (false, &["start", "step", "max-past"]),
            Values::Recent { .. } => (false, &["max-past"]),
            Values::Integer { min, max } => (min > max, &["min", "max"]),
            Values::Decimal { min, max } => (min > max, &["min", "max"]),
            Values::Float { min, max } => (min > max, &["min", "max"]),
            Values::Text { length } => (length > MAX_TEXT_LENGTH, &["length"]),
        };
        if fault || !(0.0..=1.0).contains(&null_rate) {
            refuse!(
                "the options '{}' allow no value: a lower bound is above its upper one, 'length' is over {MAX_TEXT_LENGTH}, or 'null-rate' is not from 0 to 1",
                name("*")
            );
        }
        if let Some(unused) = OPTIONS[1..8]
            .iter()
            .find(|option| !used.contains(option) && options.text(&name(option)).is_some())
        {
            refuse!(
                "'{}' does not apply to this column's type and 'kind'; it takes {}",
                name(unused),
                used.join(", ")
            );
        }
        Ok(Self {
            values,
            sql_type: column.sql_type.clone(),
            null_rate,
            seed: xxh3_64(column.folded_name().as_bytes()),
        })
    }

    /// How many rows it can make, if that is limited.
    pub(super) fn rows(&self) -> Option<u64> {
        match self.values {
            Values::Sequence { start, end } => end.map(|end| end.abs_diff(start).saturating_add(1)),
            _ => None,
        }
    }

    /// The `draw`-th random number of a row.
    fn random(&self, row: u64, draw: u64) -> u64 {
        xxh3_64_with_seed(&(u128::from(draw) << 64 | u128::from(row)).to_le_bytes(), self.seed)
    }

    fn between(&self, row: u64, min: i64, max: i64) -> i64 {
        min.wrapping_add(
            ((u128::from(self.random(row, 0)) * (u128::from(max.abs_diff(min)) + 1)) >> 64) as i64,
        )
    }

    fn fraction(&self, row: u64, draw: u64) -> f64 {
        (self.random(row, draw) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub(super) fn generate(&self, rows: Range<u64>, now_ms: i64) -> tidegate_actors::Result<ArrayRef> {
        let each = rows.clone();
        let values: ArrayRef = match self.values {
            Values::Sequence { start, .. } => {
                Arc::new(Int64Array::from_iter_values(each.map(|row| start.saturating_add_unsigned(row))))
            }
            Values::Clock { start_ms, step_ns, lag_ms } => {
                let elapsed_ms = |row: u64| {
                    i64::try_from(step_ns.saturating_mul(row.into()) / 1_000_000).unwrap_or(i64::MAX)
                };
                Arc::new(TimestampMillisecondArray::from_iter_values(
                    each.map(|row| start_ms.saturating_add(elapsed_ms(row)) - self.between(row, 0, lag_ms)),
                ))
            }
            Values::Recent { lag_ms } => Arc::new(TimestampMillisecondArray::from_iter_values(
                each.map(|row| now_ms - self.between(row, 0, lag_ms)),
            )),
            Values::Integer { min, max } => {
                Arc::new(Int64Array::from_iter_values(each.map(|row| self.between(row, min, max))))
            }
            Values::Decimal { min, max } => {
                let value = |row| {
                    min.wrapping_add_unsigned(
                        (u128::from(self.random(row, 0)) << 64 | u128::from(self.random(row, 1)))
                            % (max.abs_diff(min) + 1),
                    )
                };
                Arc::new(
                    Decimal128Array::from_iter_values(each.map(value)).with_data_type(self.sql_type.arrow()),
                )
            }
            Values::Float { min, max } => Arc::new(Float64Array::from_iter_values(
                each.map(|row| min + self.fraction(row, 0) * (max - min)),
            )),
            Values::Text { length } => {
                let (mut texts, mut text) = (StringViewBuilder::new(), String::new());
                for row in each {
                    text.clear();
                    let draws = (0..length.div_ceil(16) as u64).map(|draw| self.random(row, draw));
                    let digits = draws.flat_map(|bits| {
                        (0..16).map(move |digit| {
                            char::from(b"0123456789abcdef"[(bits >> (4 * digit) & 15) as usize])
                        })
                    });
                    text.extend(digits.take(length));
                    texts.append_value(&text);
                }
                Arc::new(texts.finish())
            }
        };
        let values = cast_with_options(
            &values,
            &self.sql_type.arrow(),
            &CastOptions { safe: false, ..Default::default() },
        )?;
        if self.null_rate == 0.0 {
            return Ok(values);
        }
        Ok(nullif(
            &values,
            &rows.map(|row| Some(self.fraction(row, u64::MAX) < self.null_rate)).collect::<BooleanArray>(),
        )?)
    }
}
