//! `CAST` to a string, for the types that Flink spells otherwise than Arrow.

use std::fmt::{Debug, LowerExp};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringViewArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type, TimeUnit};
use datafusion::error::Result;
use datafusion::logical_expr::ScalarUDF;

use super::time::date_format;
use super::{Arguments, Function, Parameter};

/// What replaces the cast of a value of this type to a string, if anything must.
pub(in crate::sql) fn as_text(data_type: &DataType) -> Option<ScalarUDF> {
    let differs = matches!(
        data_type,
        DataType::Boolean | DataType::Float32 | DataType::Float64 | DataType::Timestamp(..)
    );
    differs.then(|| Function::new("as_text", &[Parameter::Any], DataType::Utf8View, spell).into())
}

fn spell(arguments: &Arguments) -> Result<ArrayRef> {
    let values = arguments.each_row(0)?;
    let texts: StringViewArray = match values.data_type() {
        DataType::Timestamp(unit, _) => {
            let fraction = match unit {
                TimeUnit::Second => "",
                TimeUnit::Millisecond => ".SSS",
                TimeUnit::Microsecond => ".SSSSSS",
                TimeUnit::Nanosecond => ".SSSSSSSSS",
            };
            let pattern = Arc::new(StringViewArray::from(vec![format!("yyyy-MM-dd HH:mm:ss{fraction}")]));
            return date_format(&Arguments { arrays: vec![values, pattern], rows: arguments.rows });
        }
        DataType::Float32 => {
            values.as_primitive::<Float32Type>().iter().map(|value| value.map(float)).collect()
        }
        DataType::Float64 => {
            values.as_primitive::<Float64Type>().iter().map(|value| value.map(float)).collect()
        }
        _ => values
            .as_boolean()
            .iter()
            .map(|value| value.map(|value| if value { "TRUE" } else { "FALSE" }))
            .collect(),
    };
    Ok(Arc::new(texts))
}

/// As Java spells it.
fn float(value: impl Debug + LowerExp + Into<f64> + Copy) -> String {
    match value.into() {
        f64::INFINITY => "Infinity".to_owned(),
        f64::NEG_INFINITY => "-Infinity".to_owned(),
        wide if wide == 0.0 || wide.is_nan() || (1e-3..1e7).contains(&wide.abs()) => format!("{value:?}"),
        _ => {
            let text = format!("{value:e}");
            text.replace('e', if text.contains('.') { "E" } else { ".0E" })
        }
    }
}
