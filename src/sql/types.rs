//! Flink's names of types, and fixed intervals.

use std::sync::Arc;

use arrow::compute::kernels::cast_utils::parse_interval_month_day_nano;
use arrow::datatypes::{Field, FieldRef};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::sql::sqlparser::ast::{DataType, ExactNumberInfo, Expr, TimezoneInfo, UnaryOperator};
use tidegate_actors::operator::window::Windows;

use super::errors::into_datafusion;
use crate::catalog::SqlType;
use crate::error::{Error, Result, refuse};

pub(super) fn sql_type(written: &DataType) -> Result<SqlType> {
    use DataType::*;
    let digits = |digits: Option<u64>| match digits.unwrap_or(6) {
        digits @ 0..=9 => Ok(digits as u8),
        _ => Err(Error::invalid(format!("{written} is too precise; the most is 9 digits"))),
    };
    Ok(match written {
        Boolean | Bool => SqlType::Boolean,
        TinyInt(_) => SqlType::TinyInt,
        SmallInt(_) => SqlType::SmallInt,
        Int(_) | Integer(_) => SqlType::Int,
        BigInt(_) => SqlType::BigInt,
        Float(_) | Real => SqlType::Float,
        Double(_) | DoublePrecision => SqlType::Double,
        Decimal(size) | Dec(size) | Numeric(size) => match *size {
            ExactNumberInfo::None => SqlType::Decimal(10, 0),
            ExactNumberInfo::Precision(precision @ 1..=38) => SqlType::Decimal(precision as u8, 0),
            ExactNumberInfo::PrecisionAndScale(precision @ 1..=38, scale)
                if (0..=precision as i64).contains(&scale) =>
            {
                SqlType::Decimal(precision as u8, scale as i8)
            }
            _ => refuse!(
                "{written} is out of range: the precision is from 1 to 38, and the scale from 0 to the precision"
            ),
        },
        String(_) | Varchar(_) | Char(_) | Character(_) | CharacterVarying(_) | Text => SqlType::String,
        Date => SqlType::Date,
        Time(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => SqlType::Time,
        Timestamp(precision, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            SqlType::Timestamp(digits(*precision)?)
        }
        Timestamp(precision, _) => SqlType::TimestampLtz(digits(*precision)?),
        Custom(name, modifiers) if name.to_string() == "timestamp_ltz" => {
            SqlType::TimestampLtz(digits(modifiers.first().map(|digits| digits.parse().unwrap_or(u64::MAX)))?)
        }
        _ => refuse!(
            "the type {} is not supported; use BOOLEAN, TINYINT, SMALLINT, INT, BIGINT, FLOAT, DOUBLE, DECIMAL, STRING, DATE, TIME, TIMESTAMP or TIMESTAMP_LTZ. \
             A STRING column takes a nested JSON value as its text",
            written.to_string().to_uppercase()
        ),
    })
}

/// Makes a `CAST` mean the same types as a column.
#[derive(Debug)]
pub(super) struct FlinkTypes;

impl TypePlanner for FlinkTypes {
    fn plan_type_field(&self, written: &DataType) -> datafusion::error::Result<Option<FieldRef>> {
        if matches!(written, DataType::Interval { .. }) {
            return Ok(None);
        }
        Ok(Some(Arc::new(Field::new("", sql_type(written).map_err(into_datafusion)?.arrow(), true))))
    }
}

/// The milliseconds of a literal such as `INTERVAL '5' MINUTE`.
pub(super) fn interval_ms(expr: &Expr) -> Result<i64> {
    let text = match expr {
        Expr::Nested(inner) => return interval_ms(inner),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => return Ok(-interval_ms(expr)?),
        Expr::Interval(interval)
            if interval.last_field.is_none() && matches!(*interval.value, Expr::Value(_)) =>
        {
            format!(
                "{} {}",
                interval.value.to_string().trim_matches('\''),
                interval.leading_field.as_ref().map(ToString::to_string).unwrap_or_default()
            )
        }
        _ => String::new(),
    };
    let parsed =
        text.contains(char::is_alphabetic).then(|| parse_interval_month_day_nano(&text).ok()).flatten();
    let whole = parsed.filter(|interval| interval.months == 0 && interval.nanoseconds % 1_000_000 == 0);
    let millis = whole
        .map(|interval| i64::from(interval.days) * 86_400_000 + interval.nanoseconds / 1_000_000)
        .filter(|millis| millis.abs() <= Windows::MAX_MS);
    millis.ok_or_else(|| Error::invalid(format!("`{expr}` is not a fixed interval of whole milliseconds; write one such as INTERVAL '5' MINUTE, in seconds up to days")))
}
