//! Integer arithmetic that fails on overflow, and the `SUM` and `AVG` that batch queries need to agree with flows.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::kernels::numeric;
use arrow::compute::{cast, sum_checked};
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, Int64Type};
use datafusion::common::{ScalarValue, exec_datafusion_err, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, Operator, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr_common::datum::apply;
use tidegate_actors::operator::aggregate::{decimal_mean, fit_bigint};

use crate::sql::errors::into_datafusion;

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

/// What replaces DataFusion's `SUM` of integers, which wraps, and its `AVG` of decimals, which truncates.
pub(in crate::sql) fn exact_aggregate(
    function: &Arc<AggregateUDF>,
    argument: &DataType,
) -> Option<Arc<AggregateUDF>> {
    let is_inexact =
        matches!((function.name(), argument), ("sum", DataType::Int64) | ("avg", DataType::Decimal128(..)));
    (is_inexact && !function.inner().is::<Exact>()).then(|| Arc::new(Exact(Arc::clone(function)).into()))
}

/// Has the name and the types of the function that it replaces.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Exact(Arc<AggregateUDF>);

const SUM_TYPE: DataType = DataType::Decimal128(38, 0);

impl AggregateUDFImpl for Exact {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn state_fields(&self, state: StateFieldsArgs<'_>) -> Result<Vec<FieldRef>> {
        Ok([("sum", SUM_TYPE), ("count", DataType::Int64)]
            .map(|(part, data_type)| Arc::new(Field::new(format!("{}[{part}]", state.name), data_type, true)))
            .into())
    }

    fn accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        let (input, output) =
            (call.expr_fields[0].data_type().clone(), call.return_field.data_type().clone());
        Ok(Box::new(ExactSum { sum: 0, count: 0, input, output }))
    }
}

#[derive(Debug)]
struct ExactSum {
    sum: i128,
    count: i64,
    input: DataType,
    output: DataType,
}

impl ExactSum {
    fn add(&mut self, values: &ArrayRef) -> Result<()> {
        let widened =
            if values.data_type().is_integer() { cast(values, &SUM_TYPE)? } else { Arc::clone(values) };
        let sum = self.sum.checked_add(sum_checked(widened.as_primitive::<Decimal128Type>())?.unwrap_or(0));
        self.sum = sum.ok_or_else(|| exec_datafusion_err!("a sum overflows; CAST its argument to DOUBLE"))?;
        Ok(())
    }
}

impl Accumulator for ExactSum {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.count += (values[0].len() - values[0].null_count()) as i64;
        self.add(&values[0])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.count += states[1].as_primitive::<Int64Type>().iter().flatten().sum::<i64>();
        self.add(&states[0])
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::Decimal128(Some(self.sum), 38, 0), ScalarValue::Int64(Some(self.count))])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        match (&self.input, &self.output) {
            _ if self.count == 0 => ScalarValue::try_new_null(&self.output),
            (_, DataType::Int64) => Ok(fit_bigint(self.sum, "SUM").map_err(into_datafusion)?.into()),
            (&DataType::Decimal128(_, scale), &DataType::Decimal128(precision, finer)) => {
                let mean = decimal_mean(self.sum, self.count, (finer - scale) as u32)
                    .ok_or_else(|| exec_datafusion_err!("AVG overflows; CAST its argument to DOUBLE"))?;
                Ok(ScalarValue::Decimal128(Some(mean), precision, finer))
            }
            (input, output) => internal_err!("no exact aggregate makes {output} of {input}"),
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}
