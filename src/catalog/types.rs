//! Column types, and their Arrow forms.

use std::fmt;

use arrow::datatypes::{DataType, TimeUnit};
use serde::{Deserialize, Serialize};

/// A type that a column can be declared with or stored as.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SqlType {
    Boolean,
    TinyInt,
    SmallInt,
    Int,
    BigInt,
    Float,
    Double,
    /// Precision and scale.
    Decimal(u8, i8),
    String,
    Date,
    Time,
    /// Digits after the second.
    Timestamp(u8),
    TimestampLtz(u8),
}

fn unit(digits: u8) -> TimeUnit {
    match digits {
        0 => TimeUnit::Second,
        1..=3 => TimeUnit::Millisecond,
        4..=6 => TimeUnit::Microsecond,
        _ => TimeUnit::Nanosecond,
    }
}

impl SqlType {
    pub(crate) fn arrow(self) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::TinyInt => DataType::Int8,
            Self::SmallInt => DataType::Int16,
            Self::Int => DataType::Int32,
            Self::BigInt => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal(precision, scale) => DataType::Decimal128(precision, scale),
            Self::String => DataType::Utf8View,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Nanosecond),
            Self::Timestamp(digits) => DataType::Timestamp(unit(digits), None),
            Self::TimestampLtz(digits) => DataType::Timestamp(unit(digits), Some("+00:00".into())),
        }
    }

    /// The type that holds every value of an expression's type, if there is one.
    pub(crate) fn holding(data_type: &DataType) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            Boolean => Self::Boolean,
            Int8 => Self::TinyInt,
            Int16 | UInt8 => Self::SmallInt,
            Int32 | UInt16 => Self::Int,
            Int64 | UInt32 => Self::BigInt,
            UInt64 => Self::Decimal(20, 0),
            Float32 => Self::Float,
            Float64 => Self::Double,
            &Decimal128(precision, scale) if scale >= 0 => Self::Decimal(precision, scale),
            Null | Utf8 | LargeUtf8 | Utf8View => Self::String,
            Date32 => Self::Date,
            Time32(_) | Time64(_) => Self::Time,
            Timestamp(unit, zone) => {
                let digits = match unit {
                    TimeUnit::Second => 0,
                    TimeUnit::Millisecond => 3,
                    TimeUnit::Microsecond => 6,
                    TimeUnit::Nanosecond => 9,
                };
                if zone.is_some() { Self::TimestampLtz(digits) } else { Self::Timestamp(digits) }
            }
            _ => return None,
        })
    }

    /// The SQL name of an expression's type.
    pub(crate) fn name_of(data_type: &DataType) -> String {
        Self::holding(data_type).map_or_else(|| data_type.to_string(), |sql_type| sql_type.to_string())
    }

    pub(crate) fn is_timestamp(self) -> bool {
        matches!(self, Self::Timestamp(_) | Self::TimestampLtz(_))
    }
}

impl fmt::Display for SqlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal(precision, scale) => write!(f, "DECIMAL({precision}, {scale})"),
            Self::Timestamp(digits) => write!(f, "TIMESTAMP({digits})"),
            Self::TimestampLtz(digits) => write!(f, "TIMESTAMP_LTZ({digits})"),
            plain => f.write_str(&format!("{plain:?}").to_uppercase()),
        }
    }
}
