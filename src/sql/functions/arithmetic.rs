//! Integer arithmetic that fails on overflow.

use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType;
use datafusion::error::Result;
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
    CHECKED.into_iter().find_map(|(operator, name)| (name == function).then_some(operator))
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
        Ok(arguments[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel = match self.operator {
            Operator::Plus => numeric::add,
            Operator::Minus => numeric::sub,
            _ => numeric::mul,
        };
        apply(&call.args[0], &call.args[1], kernel)
    }
}
