//! Arithmetic on integers and decimals that fails on overflow.

use arrow::array::AsArray;
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type};
use arrow::error::ArrowError;
use datafusion::error::Result;
use datafusion::logical_expr::binary::BinaryTypeCoercer;
use datafusion::logical_expr::{
    ColumnarValue, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr_common::datum::apply;

const CHECKED: [(Operator, &str); 3] = [
    (Operator::Plus, "checked_add"),
    (Operator::Minus, "checked_subtract"),
    (Operator::Multiply, "checked_multiply"),
];

/// The checked form of an operator that wraps.
pub(in crate::sql) fn checked(operator: Operator) -> Option<ScalarUDF> {
    let (operator, name) = CHECKED.into_iter().find(|&(wrapping, _)| wrapping == operator)?;
    Some(Checked { operator, name, signature: Signature::any(2, Volatility::Immutable) }.into())
}

/// The operator that a function is the checked form of.
pub(in crate::sql) fn checked_operator(function: &str) -> Option<Operator> {
    CHECKED
        .into_iter()
        .chain([(Operator::Divide, super::divide::NAME)])
        .find_map(|(operator, name)| (name == function).then_some(operator))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    operator: Operator,
    name: &'static str,
    signature: Signature,
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        BinaryTypeCoercer::new(&arguments[0], &self.operator, &arguments[1]).get_result_type()
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel = match self.operator {
            Operator::Plus => numeric::add,
            Operator::Minus => numeric::sub,
            _ => numeric::mul,
        };
        apply(&call.args[0], &call.args[1], |left, right| {
            let results = kernel(left, right)?;
            // Arrow checks only that a decimal fits 128 bits.
            if let Some(decimals) = results.as_primitive_opt::<Decimal128Type>()
                && decimals.validate_decimal_precision(decimals.precision()).is_err()
            {
                return Err(ArrowError::ArithmeticOverflow(format!(
                    "the result has over {} digits",
                    decimals.precision()
                )));
            }
            Ok(results)
        })
    }
}
