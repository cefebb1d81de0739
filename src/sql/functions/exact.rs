//! The `SUM` and `AVG` that batch queries need to agree with flows. DataFusion's `SUM` wraps around,
//! and its `AVG` of decimals truncates.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, Field, FieldRef, Int64Type};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{ScalarValue, exec_datafusion_err, internal_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature};
use tidegate_actors::operator::aggregate::{decimal_mean, fit_bigint};

use crate::sql::errors::into_datafusion;

/// Holds any unscaled value.
const WIDE: DataType = DataType::Decimal128(38, 0);

/// What replaces `function` on an argument of this type, if anything must.
pub(in crate::sql) fn exact_aggregate(
    function: &Arc<AggregateUDF>,
    argument: &DataType,
) -> Option<Arc<AggregateUDF>> {
    let is_inexact = matches!(
        (function.name(), argument),
        ("sum", DataType::Int64) | ("sum" | "avg", DataType::Decimal128(..))
    );
    (is_inexact && !function.inner().is::<Exact>()).then(|| Arc::new(Exact(Arc::clone(function)).into()))
}

/// Has the name and the types of the function that it replaces.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Exact(Arc<AggregateUDF>);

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
        let parts = if state.is_distinct {
            vec![("values", DataType::new_list(WIDE, true))]
        } else {
            vec![("sum", WIDE), ("count", DataType::Int64)]
        };
        Ok(parts
            .into_iter()
            .map(|(part, data_type)| Arc::new(Field::new(format!("{}[{part}]", state.name), data_type, true)))
            .collect())
    }

    fn accumulator(&self, call: AccumulatorArgs<'_>) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(ExactSum {
            sum: 0,
            count: 0,
            distinct: call.is_distinct.then(HashMap::new),
            is_mean: self.name() == "avg",
            input: call.expr_fields[0].data_type().clone(),
            output: call.return_field.data_type().clone(),
        }))
    }
}

#[derive(Debug)]
struct ExactSum {
    sum: i128,
    count: i64,
    /// With `DISTINCT`, how many times each value is there.
    distinct: Option<HashMap<i128, i64>>,
    is_mean: bool,
    input: DataType,
    output: DataType,
}

fn overflow() -> DataFusionError {
    exec_datafusion_err!("a SUM or an AVG overflows; CAST its argument to DOUBLE")
}

impl ExactSum {
    /// Adds `values` with a `sign` of 1, and takes them away with -1.
    fn add(&mut self, values: &ArrayRef, sign: i64) -> Result<()> {
        let widened = if values.data_type().is_integer() { cast(values, &WIDE)? } else { Arc::clone(values) };
        for value in widened.as_primitive::<Decimal128Type>().iter().flatten() {
            if let Some(distinct) = &mut self.distinct {
                let times = distinct.entry(value).or_default();
                *times += sign;
                match *times {
                    0 => _ = distinct.remove(&value),
                    1 if sign > 0 => {}
                    _ => continue,
                }
            }
            self.sum = self.sum.checked_add(value * i128::from(sign)).ok_or_else(overflow)?;
            self.count += sign;
        }
        Ok(())
    }
}

impl Accumulator for ExactSum {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(&values[0], 1)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(&values[0], -1)
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        if self.distinct.is_some() {
            return states[0].as_list::<i32>().iter().flatten().try_for_each(|values| self.add(&values, 1));
        }
        let count = self.count + states[1].as_primitive::<Int64Type>().iter().flatten().sum::<i64>();
        self.add(&states[0], 1)?;
        self.count = count;
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let Some(distinct) = &self.distinct else {
            return Ok(vec![
                ScalarValue::Decimal128(Some(self.sum), 38, 0),
                ScalarValue::Int64(Some(self.count)),
            ]);
        };
        let values = Decimal128Array::from_iter_values(distinct.keys().copied()).with_data_type(WIDE);
        Ok(vec![SingleRowListArrayBuilder::new(Arc::new(values)).build_list_scalar()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        match (&self.input, &self.output) {
            _ if self.count == 0 => ScalarValue::try_new_null(&self.output),
            (_, DataType::Int64) => Ok(fit_bigint(self.sum, "SUM").map_err(into_datafusion)?.into()),
            (&DataType::Decimal128(_, scale), &DataType::Decimal128(precision, finer)) => {
                let value = if self.is_mean {
                    decimal_mean(self.sum, self.count, (finer - scale) as u32)
                } else {
                    Some(self.sum)
                };
                let value = value
                    .filter(|&value| Decimal128Type::is_valid_decimal_precision(value, precision))
                    .ok_or_else(overflow)?;
                Ok(ScalarValue::Decimal128(Some(value), precision, finer))
            }
            (input, output) => internal_err!("no exact aggregate makes {output} of {input}"),
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>()
            + self.distinct.as_ref().map_or(0, |distinct| distinct.capacity() * size_of::<(i128, i64)>())
    }
}
