//! `CAST` to a string, for the types that Flink spells otherwise than Arrow.

use std::fmt::{Debug, LowerExp};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type, TimeUnit};
use datafusion::error::Result;
use datafusion::logical_expr::ScalarUDF;

use super::time::date_format;
use super::{Arguments, Function, Parameter};
use crate::format::reshape;

/// What replaces the cast of a value of this type to a string, if anything must.
pub(in crate::sql) fn as_text(data_type: &DataType) -> Option<ScalarUDF> {
    let differs = matches!(
        data_type,
        DataType::Boolean
            | DataType::Float32
            | DataType::Float64
            | DataType::Timestamp(..)
            | DataType::List(_)
            | DataType::Map(..)
            | DataType::Struct(_)
    );
    differs.then(|| {
        Function::new("as_text", &[Parameter::Any], DataType::Utf8View, |arguments| {
            spell(&arguments.each_row(0)?)
        })
        .into()
    })
}

/// Each row's `parts` in brackets.
fn bracketed<P: Iterator<Item = String>>(
    values: &ArrayRef,
    [open, close]: [char; 2],
    parts: impl Fn(usize) -> P,
) -> StringViewArray {
    (0..values.len())
        .map(|row| {
            values
                .is_valid(row)
                .then(|| format!("{open}{}{close}", parts(row).collect::<Vec<_>>().join(", ")))
        })
        .collect()
}

fn spell(values: &ArrayRef) -> Result<ArrayRef> {
    let text = |texts: &ArrayRef, row: usize| {
        if texts.is_null(row) { "NULL" } else { texts.as_string_view().value(row) }.to_owned()
    };
    let places = |offsets: &[i32], row: usize| offsets[row] as usize..offsets[row + 1] as usize;
    let texts: StringViewArray = match values.data_type() {
        DataType::Timestamp(unit, _) => {
            let fraction = match unit {
                TimeUnit::Second => "",
                TimeUnit::Millisecond => ".SSS",
                TimeUnit::Microsecond => ".SSSSSS",
                TimeUnit::Nanosecond => ".SSSSSSSSS",
            };
            let pattern = Arc::new(StringViewArray::from(vec![format!("yyyy-MM-dd HH:mm:ss{fraction}")]));
            return date_format(&Arguments {
                arrays: vec![Arc::clone(values), pattern],
                rows: values.len(),
                returns: DataType::Utf8View,
            });
        }
        DataType::Float32 => {
            values.as_primitive::<Float32Type>().iter().map(|value| value.map(float)).collect()
        }
        DataType::Float64 => {
            values.as_primitive::<Float64Type>().iter().map(|value| value.map(float)).collect()
        }
        DataType::List(_) => {
            let (lists, elements) = (values.as_list::<i32>(), spell(values.as_list::<i32>().values())?);
            bracketed(values, ['[', ']'], |row| {
                places(lists.offsets(), row).map(|place| text(&elements, place))
            })
        }
        DataType::Map(..) => {
            let (keys, parts) = (spell(values.as_map().keys())?, spell(values.as_map().values())?);
            bracketed(values, ['{', '}'], |row| {
                places(values.as_map().offsets(), row)
                    .map(|place| format!("{}={}", text(&keys, place), text(&parts, place)))
            })
        }
        DataType::Struct(_) => {
            let fields = values.as_struct().columns().iter().map(spell).collect::<Result<Vec<_>>>()?;
            bracketed(values, ['(', ')'], |row| fields.iter().map(move |field| text(field, row)))
        }
        DataType::Boolean => values
            .as_boolean()
            .iter()
            .map(|value| value.map(|value| if value { "TRUE" } else { "FALSE" }))
            .collect(),
        _ => return Ok(reshape(values, &DataType::Utf8View)?),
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
