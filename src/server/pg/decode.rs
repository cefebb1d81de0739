//! A client's parameters. Each becomes a literal that is cast to its type, so it is never read as SQL.

use chrono::{DateTime, NaiveTime, TimeDelta};
use pgwire::api::Type;

use super::encode::{EPOCH_DAYS, EPOCH_MICROS};
use crate::catalog::SqlType;
use crate::sql::Parameter;

const MALFORMED: &str = "is malformed";

/// A type that is none of ours is taken as its text.
fn sql_type(own: &Type) -> SqlType {
    match *own {
        Type::BOOL => SqlType::Boolean,
        Type::INT2 => SqlType::SmallInt,
        Type::INT4 => SqlType::Int,
        Type::INT8 | Type::OID => SqlType::BigInt,
        Type::FLOAT4 => SqlType::Float,
        Type::FLOAT8 => SqlType::Double,
        Type::NUMERIC => SqlType::Decimal(1, 0),
        Type::DATE => SqlType::Date,
        Type::TIME => SqlType::Time,
        Type::TIMESTAMP => SqlType::Timestamp(6),
        Type::TIMESTAMPTZ => SqlType::TimestampLtz(6),
        Type::BYTEA => SqlType::Bytes,
        _ => SqlType::String,
    }
}

fn is_array(own: &Type) -> bool {
    own.name().starts_with('_')
}

pub(super) fn null(own: &Type) -> Parameter {
    match sql_type(own) {
        // No string casts to a nested type, and a plain NULL fits any.
        SqlType::String if *own == Type::JSON || is_array(own) => Parameter::Null,
        sql_type => Parameter::Typed(None, sql_type),
    }
}

/// A decimal with just the digits that `text` has, so that none is rounded away.
fn decimal(text: &str) -> Option<Parameter> {
    let (mantissa, exponent) = text.trim().split_once(['e', 'E']).unwrap_or((text.trim(), "0"));
    let (sign, mantissa) =
        mantissa.strip_prefix('-').map_or(("", mantissa.trim_start_matches('+')), |rest| ("-", rest));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let scale = fraction.len() as i64 - i64::from(exponent.parse::<i8>().ok()?);
    let digits = format!("{whole}{fraction}{}", "0".repeat((-scale).max(0) as usize));
    let (value, scale) = (digits.parse::<u128>().ok()?.to_string(), scale.max(0) as usize);
    let precision = u8::try_from(value.len().max(scale)).ok().filter(|&precision| precision <= 38)?;
    let padded = format!("{value:0>0$}", scale + 1);
    let (whole, fraction) = padded.split_at(padded.len() - scale);
    Some(Parameter::Typed(
        Some(format!("{sign}{whole}.{fraction}")),
        SqlType::Decimal(precision, scale as i8),
    ))
}

fn numeric_text(bytes: &[u8]) -> Option<String> {
    let numbers = Vec::from_iter(bytes.as_chunks().0.iter().map(|&pair| i16::from_be_bytes(pair)));
    let [count, weight @ -64..64, sign @ (0 | 0x4000), scale @ 0..256, ref groups @ ..] = numbers[..] else {
        return None;
    };
    let is_whole = groups.len() == count as usize && groups.iter().all(|group| (0..10_000).contains(group));
    let group = |power: i16| {
        format!(
            "{:04}",
            usize::try_from(weight - power).ok().and_then(|place| groups.get(place)).unwrap_or(&0)
        )
    };
    let (whole, fraction): (String, String) =
        ((0..=weight.max(0)).rev().map(group).collect(), (1..=64).map(|power| group(-power)).collect());
    is_whole.then(|| format!("{}{whole}.{}", if sign == 0 { "" } else { "-" }, &fraction[..scale as usize]))
}

/// The text of a binary value.
fn as_text(bytes: &[u8], own: &Type) -> Option<String> {
    let (int, long) =
        (bytes.try_into().map(i32::from_be_bytes).ok(), bytes.try_into().map(i64::from_be_bytes).ok());
    let instant = || DateTime::from_timestamp_micros(long?.checked_add(EPOCH_MICROS)?);
    Some(match *own {
        Type::BOOL => (u8::from_be_bytes(bytes.try_into().ok()?) != 0).to_string(),
        Type::INT2 => i16::from_be_bytes(bytes.try_into().ok()?).to_string(),
        Type::INT4 => int?.to_string(),
        Type::OID => (int? as u32).to_string(),
        Type::INT8 => long?.to_string(),
        Type::FLOAT4 => format!("{:e}", f32::from_bits(int? as u32)),
        Type::FLOAT8 => format!("{:e}", f64::from_bits(long? as u64)),
        Type::NUMERIC => numeric_text(bytes)?,
        Type::DATE => DateTime::from_timestamp((i64::from(int?) + i64::from(EPOCH_DAYS)) * 86_400, 0)?
            .date_naive()
            .to_string(),
        Type::TIME => (NaiveTime::MIN
            + TimeDelta::microseconds(long.filter(|micros| (0..86_400_000_000).contains(micros))?))
        .to_string(),
        Type::TIMESTAMP => instant()?.naive_utc().to_string(),
        Type::TIMESTAMPTZ => instant()?.to_rfc3339(),
        Type::UUID => {
            let hex = format!("{:032x}", u128::from_be_bytes(bytes.try_into().ok()?));
            [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
        }
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::JSON => {
            String::from_utf8(bytes.to_vec()).ok()?
        }
        _ => return None,
    })
}

/// A value, or what is wrong with it.
pub(super) fn parameter(
    value: Option<&[u8]>,
    own: &Type,
    is_binary: bool,
) -> Result<Parameter, &'static str> {
    let Some(bytes) = value else { return Ok(null(own)) };
    let text = match (own, is_binary) {
        _ if is_array(own) => return Err("is an array; write ARRAY[$1, $2] or IN ($1, $2)"),
        (&Type::BYTEA, true) => return Ok(Parameter::Bytes(bytes.to_vec())),
        (_, true) => {
            as_text(bytes, own).ok_or("is malformed, or cannot be sent in binary; send it as text")?
        }
        (_, false) => String::from_utf8(bytes.to_vec()).map_err(|_| "is not UTF-8")?,
    };
    match *own {
        Type::NUMERIC => decimal(&text).ok_or("is not a number of up to 38 digits"),
        Type::BYTEA => {
            let (pairs, []) = text
                .strip_prefix(r"\x")
                .ok_or(r"must be \x and then hex digits")?
                .as_bytes()
                .as_chunks::<2>()
            else {
                return Err(MALFORMED);
            };
            let byte = |pair: &[u8; 2]| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok();
            pairs.iter().map(byte).collect::<Option<_>>().map(Parameter::Bytes).ok_or(MALFORMED)
        }
        _ => Ok(Parameter::Typed(Some(text), sql_type(own))),
    }
}
