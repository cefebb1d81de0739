//! Flink's names of types, and fixed intervals.

use std::sync::Arc;

use arrow::compute::kernels::cast_utils::parse_interval_month_day_nano;
use arrow::datatypes::{Field, FieldRef};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::sql::sqlparser::ast::{
    DataType, ExactNumberInfo, Expr, Interval, TimezoneInfo, UnaryOperator,
};
use tidegate_actors::operator::window::Windows;

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Word};

use super::errors::{from_parser, into_datafusion};
use crate::catalog::SqlType;
use crate::error::{Error, Result, refuse};

pub(super) fn sql_type(written: &DataType) -> Result<SqlType> {
    use super::text::Text;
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
        String(_) | Varchar(_) | Char(_) | Character(_) | CharacterVarying(_) | DataType::Text => {
            SqlType::String
        }
        Date => SqlType::Date,
        Bytes(_) | Binary(_) | Varbinary(_) => SqlType::Bytes,
        Custom(name, _)
            if let [part] = &name.0[..]
                && let Some(text) = part.as_ident().filter(|text| text.value.ends_with(['>', ')'])) =>
        {
            let text = Text::new(&text.value).map_err(Error::unplaced)?;
            NestedTypes { parser: text.type_parser(), text: &text, closed: false }
                .next(0)
                .map_err(Error::unplaced)?
        }
        Time(_, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => SqlType::Time,
        Timestamp(precision, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            SqlType::Timestamp(digits(*precision)?)
        }
        Timestamp(precision, _) => SqlType::TimestampLtz(digits(*precision)?),
        Custom(name, modifiers) if name.to_string() == "timestamp_ltz" => {
            SqlType::TimestampLtz(digits(modifiers.first().map(|digits| digits.parse().unwrap_or(u64::MAX)))?)
        }
        _ => refuse!(
            "the type {} is not supported; use BOOLEAN, TINYINT, SMALLINT, INT, BIGINT, FLOAT, DOUBLE, DECIMAL, STRING, BYTES, DATE, TIME, TIMESTAMP, TIMESTAMP_LTZ, ARRAY<t>, MAP<k, v> or ROW<name t, ...>",
            written.to_string().to_uppercase()
        ),
    })
}

/// Reads a type that may hold others.
struct NestedTypes<'a> {
    text: &'a super::text::Text<'a>,
    parser: Parser<'static>,
    /// Whether half of a `>>` is left.
    closed: bool,
}

impl NestedTypes<'_> {
    const MAX_DEPTH: usize = 32;

    fn next(&mut self, depth: usize) -> Result<SqlType> {
        let word = self.parser.peek_token().token.to_string();
        if depth > Self::MAX_DEPTH {
            refuse!(
                "the type is nested over {} levels deep; declare the inner part as a STRING",
                Self::MAX_DEPTH
            );
        } else if !["array", "map", "row"].contains(&&*word) {
            return sql_type(&self.parser.parse_data_type().map_err(from_parser)?);
        }
        self.parser.advance_token();
        self.parser.advance_token();
        let mut parts: Vec<(String, SqlType)> = Vec::new();
        while parts.is_empty() || (!self.closed && self.parser.consume_token(&Token::Comma)) {
            let mut name = String::new();
            if word == "row" {
                self.parser.parse_identifier().map_err(from_parser)?;
                self.text.spelling(self.parser.get_current_index()).unwrap_or_default().clone_into(&mut name);
                if parts.iter().any(|(other, _)| other.to_lowercase() == name.to_lowercase()) {
                    refuse!("the row has two fields called `{name}` (names ignore case); rename one");
                }
            }
            parts.push((name, self.next(depth + 1)?));
            // Whether a part may be NULL is not checked, and a field's comment is not kept.
            while !self.closed
                && matches!(
                    self.parser.peek_token().token,
                    Token::SingleQuotedString(_)
                        | Token::Word(Word { keyword: Keyword::NOT | Keyword::NULL, .. })
                )
            {
                self.parser.advance_token();
            }
        }
        if !std::mem::take(&mut self.closed) {
            match self.parser.next_token().token {
                Token::ShiftRight => self.closed = true,
                Token::Gt | Token::RParen => {}
                other => refuse!("expected `,` or `>` in the type, found `{other}`"),
            }
        }
        let boxed = |(_, part): &(String, SqlType)| Box::new(part.clone());
        Ok(match (&*word, &parts[..]) {
            ("row", _) => SqlType::Row(parts),
            ("array", [element]) => SqlType::Array(boxed(element)),
            ("map", [key, value]) => SqlType::Map(boxed(key), boxed(value)),
            _ => refuse!("write ARRAY<element type> or MAP<key type, value type>"),
        })
    }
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

/// A constant interval with units, such as `INTERVAL '1:30' HOUR TO MINUTE`, in words: `1 hour 30 minute`.
pub(super) fn interval_words(Interval { value, leading_field, last_field, .. }: &Interval) -> Option<String> {
    const UNITS: [&str; 6] = ["YEAR", "MONTH", "DAY", "HOUR", "MINUTE", "SECOND"];
    let Expr::Value(value) = &**value else { return None };
    let (written, first) = (value.to_string(), leading_field.as_ref()?.to_string());
    let written = written.trim_matches(['\'', ' ']);
    let Some(last) = last_field else {
        return Some(if first == "QUARTER" {
            format!("{} MONTH", written.parse::<i32>().ok()?.checked_mul(3)?)
        } else {
            format!("{written} {first}")
        });
    };
    let place = |unit: &str| UNITS.iter().position(|known| *known == unit);
    let (units, sign) = (
        UNITS.get(place(&first)?..=place(&last.to_string())?)?,
        if written.starts_with('-') { "-" } else { "" },
    );
    let parts: Vec<_> = written.trim_start_matches(['-', '+']).split([' ', ':', '-']).collect();
    (parts.len() == units.len()).then(|| {
        parts
            .iter()
            .zip(units)
            .map(|(part, unit)| format!("{sign}{part} {unit}"))
            .collect::<Vec<_>>()
            .join(" ")
    })
}

/// The milliseconds of a literal such as `INTERVAL '5' MINUTE`.
pub(super) fn interval_ms(expr: &Expr) -> Result<i64> {
    let text = match expr {
        Expr::Nested(inner) => return interval_ms(inner),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => return Ok(-interval_ms(expr)?),
        Expr::Interval(interval) if interval.leading_field.is_some() => {
            interval_words(interval).unwrap_or_default()
        }
        Expr::Interval(interval) => interval.value.to_string().trim_matches('\'').to_owned(),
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
