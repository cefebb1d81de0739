//! DataFusion's functions that pass over a NULL argument, made to give NULL as Flink's do.

use std::sync::Arc;

use arrow::array::BooleanArray;
use arrow::buffer::NullBuffer;
use arrow::compute::nullif;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::error::Result;
use datafusion::functions::{core, string};
use datafusion::functions_nested::concat;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

pub(super) fn functions() -> impl Iterator<Item = ScalarUDF> {
    let all = [string::concat(), core::greatest(), core::least(), concat::array_concat_udf()]
        .map(|lenient| Strict(lenient, None));
    all.into_iter()
        .chain([Strict(concat::array_append_udf(), Some(0)), Strict(concat::array_prepend_udf(), Some(1))])
        .map(Into::into)
}

/// With the one argument that must not be NULL, unless all must not.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Strict(Arc<ScalarUDF>, Option<usize>);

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

    fn return_field_from_args(&self, call: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        Ok(Arc::new(Field::clone(&*self.0.return_field_from_args(call)?).with_nullable(true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let rows = call.number_rows;
        let strict = self.1.map_or(&call.args[..], |place| &call.args[place..=place]);
        let nulls = strict.iter().try_fold(None, |nulls: Option<NullBuffer>, argument| -> Result<_> {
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
