//! Rounding, and the functions of doubles that DataFusion fails where Flink gives NaN or infinity.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Float64Array};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion::common::{ScalarValue, exec_datafusion_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ReturnFieldArgs, ScalarUDF};

use super::Parameter::{Double, Integer, Number};
use super::{Arguments, Function};
use crate::format::reshape;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Floor,
    Ceiling,
    /// A half goes away from zero.
    Nearest,
    TowardZero,
}

/// It goes by the shortest decimal that spells `value`, so 19.99 has two digits, though its double is a little less.
fn round_double(value: f64, digits: i64, mode: Mode) -> f64 {
    let power = 10f64.powi(digits.unsigned_abs().min(308) as i32);
    let unscaled = |units: f64| if digits < 0 { units * power } else { units / power };
    let near = if digits < 0 { value / power } else { value * power }.abs().round();
    let below = near - f64::from(unscaled(near) > value.abs());
    match mode {
        Mode::Floor => value.floor(),
        Mode::Ceiling => value.ceil(),
        _ if near.is_nan() || near >= (1u64 << 52) as f64 => value,
        // Adding zero drops the sign of a zero.
        _ => {
            unscaled(below + f64::from(mode == Mode::Nearest && value.abs() >= unscaled(below + 0.5)))
                .copysign(value)
                + 0.0
        }
    }
}

/// Drops `dropped` digits, and puts `zeros` in their place.
fn round_decimal(value: i128, dropped: i64, zeros: i64, mode: Mode) -> Option<i128> {
    let power = |digits: i64| 10i128.checked_pow(digits.clamp(0, 39) as u32);
    let Some(unit) = power(dropped) else { return Some(0) };
    let (whole, rest) = (value / unit, value % unit);
    let moves = match mode {
        Mode::Floor => rest < 0,
        Mode::Ceiling => rest > 0,
        Mode::Nearest => rest.abs() >= unit - rest.abs(),
        Mode::TowardZero => false,
    };
    (whole + i128::from(moves) * rest.signum()).checked_mul(power(zeros)?)
}

fn rounded(arguments: &Arguments, mode: Mode) -> Result<ArrayRef> {
    let (values, digits) = (arguments.each_row(0)?, arguments.integers_or(1, 0));
    let result: ArrayRef = match (values.data_type(), &arguments.returns) {
        (whole, _) if whole.is_integer() && arguments.arrays.len() == 1 => return Ok(values),
        (float, _) if float.is_floating() => {
            let values = reshape(&values, &DataType::Float64)?;
            let values = values.as_primitive::<Float64Type>().iter().zip(digits);
            Arc::new(
                values
                    .map(|(value, digits)| Some(round_double(value?, digits?, mode)))
                    .collect::<Float64Array>(),
            )
        }
        (given, returns) => {
            let [from, to] = [given, returns]
                .map(|exact| if let &DataType::Decimal128(_, scale) = exact { scale } else { 0 });
            let each = |(value, digits): (Option<i128>, Option<i64>)| {
                let Some((value, kept)) = value.zip(digits.map(|digits| digits.clamp(-99, from.into())))
                else {
                    return Ok(None);
                };
                let rounded = round_decimal(value, i64::from(from) - kept, i64::from(to) - kept, mode);
                rounded
                    .filter(|value| value.abs() < 10i128.pow(38))
                    .map(Some)
                    .ok_or_else(|| exec_datafusion_err!("decimal overflow"))
            };
            let values = reshape(&values, &DataType::Decimal128(38, from))?;
            let values = values.as_primitive::<Decimal128Type>().iter().zip(digits).map(each);
            Arc::new(values.collect::<Result<Decimal128Array>>()?.with_precision_and_scale(38, to)?)
        }
    };
    Ok(reshape(&result, &arguments.returns)?)
}

/// A decimal keeps as many digits as a constant asks for, and gains one for a carry.
fn rounded_type(call: &ReturnFieldArgs<'_>) -> Result<DataType> {
    let &DataType::Decimal128(precision, scale) = call.arg_fields[0].data_type() else {
        return Ok(call.arg_fields[0].data_type().clone());
    };
    let digits = match call.scalar_arguments.get(1) {
        None => 0,
        Some(Some(ScalarValue::Int64(Some(digits)))) => *digits,
        Some(_) => scale.into(),
    };
    let kept = digits.clamp(0, scale.max(0).into()) as i8;
    Ok(DataType::Decimal128((precision + 1 - (scale - kept) as u8).min(38), kept))
}

fn rounding(name: &'static str, mode: Mode) -> Function {
    let takes_digits = matches!(mode, Mode::Nearest | Mode::TowardZero);
    let parameters = if takes_digits { &[Number, Integer][..] } else { &[Number] };
    Function::typed(name, parameters, rounded_type, move |arguments| rounded(arguments, mode))
        .optional(takes_digits.into())
}

pub(in crate::sql) fn round() -> ScalarUDF {
    rounding("round", Mode::Nearest).into()
}

fn doubles(arguments: &Arguments, position: usize) -> Result<Float64Array> {
    Ok(arguments.each_row(position)?.as_primitive().clone())
}

pub(super) fn functions() -> Vec<Function> {
    vec![
        rounding("round", Mode::Nearest),
        rounding("truncate", Mode::TowardZero),
        rounding("floor", Mode::Floor),
        rounding("ceil", Mode::Ceiling),
        rounding("ceiling", Mode::Ceiling),
        Function::new("sqrt", &[Double], DataType::Float64, |arguments| {
            Ok(Arc::new(doubles(arguments, 0)?.unary::<_, Float64Type>(f64::sqrt)))
        }),
        Function::new("power", &[Double, Double], DataType::Float64, |arguments| {
            Ok(Arc::new(arrow::compute::binary::<_, _, _, Float64Type>(
                &doubles(arguments, 0)?,
                &doubles(arguments, 1)?,
                f64::powf,
            )?))
        }),
        Function::new("rand_integer", &[Integer], DataType::Int64, |arguments| {
            let draw = |bound| {
                if bound > 0 {
                    Ok(fastrand::i64(0..bound))
                } else {
                    Err(exec_datafusion_err!("the bound must be above zero"))
                }
            };
            Ok(Arc::new(
                arguments.each_row(0)?.as_primitive::<Int64Type>().try_unary::<_, Int64Type, _>(draw)?,
            ))
        })
        .volatile(),
    ]
}
