//! Division of decimals with Flink's result type, rounded half up. Arrow's keeps four more digits, and truncates.

use std::sync::Arc;

use arrow::array::{AsArray, Decimal128Array};
use arrow::compute::try_binary;
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, i256};
use arrow::error::ArrowError;
use datafusion::common::internal_err;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

pub(super) const NAME: &str = "divide_decimals";

/// The function, of two decimals.
pub(in crate::sql) fn divide_decimals() -> ScalarUDF {
    Divide(Signature::any(2, Volatility::Immutable)).into()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Divide(Signature);

/// The quotient's precision and scale, and the digits by which the unscaled dividend is shifted.
fn quotient_type(dividend: &DataType, divisor: &DataType) -> Result<(u8, i8, i32)> {
    let (&DataType::Decimal128(p1, s1), &DataType::Decimal128(p2, s2)) = (dividend, divisor) else {
        return internal_err!("{dividend} and {divisor} are not decimals");
    };
    let (p1, s1, p2, s2) = (i32::from(p1), i32::from(s1), i32::from(p2), i32::from(s2));
    let whole_digits = p1 - s1 + s2;
    let scale = (s1 + p2 + 1).min(38 - whole_digits).max(6);
    Ok(((whole_digits + scale).min(38) as u8, scale as i8, scale - s1 + s2))
}

fn divide(dividend: i128, divisor: i128, shift: i32) -> Option<i128> {
    let shifted = |value: i128, digits: i32| {
        i256::from_i128(value)
            .checked_abs()?
            .checked_mul(i256::from_i128(10).checked_pow(digits.max(0) as u32)?)
    };
    let (above, below) = (shifted(dividend, shift)?, shifted(divisor, -shift)?);
    let magnitude = above.checked_add(below >> 1)?.checked_div(below)?.to_i128()?;
    Some(magnitude * dividend.signum() * divisor.signum())
}

impl ScalarUDFImpl for Divide {
    fn name(&self) -> &str {
        NAME
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        quotient_type(&arguments[0], &arguments[1])
            .map(|(precision, scale, _)| DataType::Decimal128(precision, scale))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (dividends, divisors) =
            (call.args[0].to_array(call.number_rows)?, call.args[1].to_array(call.number_rows)?);
        let (precision, scale, shift) = quotient_type(dividends.data_type(), divisors.data_type())?;
        let quotients: Decimal128Array = try_binary(
            dividends.as_primitive::<Decimal128Type>(),
            divisors.as_primitive::<Decimal128Type>(),
            |dividend, divisor| {
                let quotient = divide(dividend, divisor, shift)
                    .filter(|&quotient| Decimal128Type::is_valid_decimal_precision(quotient, precision));
                quotient.ok_or_else(|| {
                    if divisor == 0 {
                        ArrowError::DivideByZero
                    } else {
                        ArrowError::ArithmeticOverflow(format!("the quotient has over {precision} digits"))
                    }
                })
            },
        )?;
        Ok(ColumnarValue::Array(Arc::new(quotients.with_data_type(DataType::Decimal128(precision, scale)))))
    }
}
