//! DataFusion's functions that pass over a NULL argument, made to give NULL as Flink's do.

use std::sync::Arc;

use arrow::array::BooleanArray;
use arrow::buffer::NullBuffer;
use arrow::compute::nullif;
use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::functions::{core, string};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature};

pub(super) fn functions() -> impl Iterator<Item = ScalarUDF> {
    [string::concat(), core::greatest(), core::least()].into_iter().map(|lenient| Strict(lenient).into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Strict(Arc<ScalarUDF>);

impl ScalarUDFImpl for Strict {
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

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let rows = call.number_rows;
        let nulls = call.args.iter().try_fold(None, |nulls: Option<NullBuffer>, argument| -> Result<_> {
            Ok(match argument {
                ColumnarValue::Array(values) => {
                    NullBuffer::union(nulls.as_ref(), values.logical_nulls().as_ref())
                }
                ColumnarValue::Scalar(value) if value.is_null() => Some(NullBuffer::new_null(rows)),
                ColumnarValue::Scalar(_) => nulls,
            })
        })?;
        let values = self.0.invoke_with_args(call)?;
        let Some(nulls) = nulls else { return Ok(values) };
        Ok(ColumnarValue::Array(nullif(&values.into_array(rows)?, &BooleanArray::new(!nulls.inner(), None))?))
    }
}
