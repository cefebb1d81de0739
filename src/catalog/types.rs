//! Column types, and their Arrow forms.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};
use serde::{Deserialize, Serialize};

/// A type that a column can be declared with or stored as.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
    Bytes,
    Array(Box<Self>),
    Map(Box<Self>, Box<Self>),
    /// Its fields' names are as they were written.
    Row(Vec<(String, Self)>),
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
    pub(crate) fn arrow(&self) -> DataType {
        match *self {
            Self::Bytes => DataType::Binary,
            Self::Array(ref element) => DataType::new_list(element.arrow(), true),
            Self::Map(ref key, ref value) => {
                let entry = [Field::new("key", key.arrow(), false), Field::new("value", value.arrow(), true)];
                DataType::Map(Arc::new(Field::new_struct("entries", entry.to_vec(), false)), false)
            }
            Self::Row(ref fields) => DataType::Struct(
                fields.iter().map(|(name, field)| Field::new(name, field.arrow(), true)).collect(),
            ),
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
            Binary | LargeBinary | BinaryView => Self::Bytes,
            List(element) | LargeList(element) => Self::Array(Box::new(Self::holding(element.data_type())?)),
            Struct(fields) if !fields.is_empty() => Self::Row(
                fields
                    .iter()
                    .map(|field| Some((field.name().clone(), Self::holding(field.data_type())?)))
                    .collect::<Option<_>>()?,
            ),
            Map(entry, _) if let Struct(parts) = entry.data_type() => Self::Map(
                Box::new(Self::holding(parts.first()?.data_type())?),
                Box::new(Self::holding(parts.last()?.data_type())?),
            ),
            _ => return None,
        })
    }

    /// The SQL name of an expression's type.
    pub(crate) fn name_of(data_type: &DataType) -> String {
        Self::holding(data_type).map_or_else(|| data_type.to_string(), |sql_type| sql_type.to_string())
    }

    /// Whether a value of the type `given` can be written to a column of this one.
    pub(crate) fn takes(&self, given: &DataType) -> bool {
        use DataType::{LargeList, List, Map, Struct};
        match (self, given) {
            (Self::Array(element), List(given) | LargeList(given)) => element.takes(given.data_type()),
            (Self::Map(key, value), Map(entry, _)) => {
                Self::Row([key, value].map(|part| (String::new(), (**part).clone())).to_vec())
                    .takes(entry.data_type())
            }
            (Self::Row(fields), Struct(given)) => {
                fields.len() == given.len()
                    && fields.iter().zip(given).all(|((_, field), given)| field.takes(given.data_type()))
            }
            _ if given.is_null() || (given.is_numeric() && self.arrow().is_numeric()) => true,
            _ => Self::holding(given).is_some_and(|given| {
                given == *self || (self.is_timestamp() && (given.is_timestamp() || given == Self::Date))
            }),
        }
    }

    pub(crate) fn is_timestamp(&self) -> bool {
        matches!(self, Self::Timestamp(_) | Self::TimestampLtz(_))
    }
}

impl fmt::Display for SqlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal(precision, scale) => write!(f, "DECIMAL({precision}, {scale})"),
            Self::Timestamp(digits) => write!(f, "TIMESTAMP({digits})"),
            Self::TimestampLtz(digits) => write!(f, "TIMESTAMP_LTZ({digits})"),
            Self::Array(element) => write!(f, "ARRAY<{element}>"),
            Self::Map(key, value) => write!(f, "MAP<{key}, {value}>"),
            Self::Row(fields) => {
                let fields: Vec<_> =
                    fields.iter().map(|(name, field)| format!("{} {field}", super::quoted(name))).collect();
                write!(f, "ROW<{}>", fields.join(", "))
            }
            plain => f.write_str(&format!("{plain:?}").to_uppercase()),
        }
    }
}
