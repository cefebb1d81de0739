//! Functions whose types are given when they are made: a program's own, and the cast to a nested type.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::aggregates::coerce;
use super::identified_by_name;
use crate::catalog::SqlType;
use crate::format::reshape;
use crate::sql::errors::into_datafusion;

type Body = Box<dyn Fn(&[ArrayRef], usize) -> crate::Result<ArrayRef> + Send + Sync>;

struct Typed {
    name: String,
    /// Absent if it takes its one argument as it is.
    parameters: Option<Vec<SqlType>>,
    returns: DataType,
    signature: Signature,
    body: Body,
}

/// `body` gets the arguments and the number of rows.
pub(crate) fn custom_function(
    name: &str,
    parameters: Vec<SqlType>,
    returns: &SqlType,
    body: Body,
) -> ScalarUDF {
    let signature = if parameters.is_empty() {
        Signature::nullary(Volatility::Immutable)
    } else {
        Signature::user_defined(Volatility::Immutable)
    };
    Typed { name: name.to_owned(), parameters: Some(parameters), returns: returns.arrow(), signature, body }
        .into()
}

/// Casts a row's fields by their places, where DataFusion would go by their names.
pub(crate) fn reshape_to(data_type: &DataType) -> ScalarUDF {
    let returns = data_type.clone();
    let body: Body =
        Box::new(move |values, _| Ok(reshape(&values[0], &returns).map_err(tidegate_actors::Error::from)?));
    let (name, signature) =
        (format!("AS {}", SqlType::name_of(data_type)), Signature::any(1, Volatility::Immutable));
    Typed { name, parameters: None, returns: data_type.clone(), signature, body }.into()
}

impl std::fmt::Debug for Typed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

identified_by_name!(Typed);

impl ScalarUDFImpl for Typed {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        self.parameters
            .as_ref()
            .map_or_else(|| Ok(given.to_vec()), |parameters| coerce(&self.name, parameters, given))
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = call
            .args
            .iter()
            .map(|argument| argument.to_array(call.number_rows))
            .collect::<Result<Vec<_>>>()?;
        (self.body)(&arguments, call.number_rows).map(ColumnarValue::Array).map_err(into_datafusion)
    }
}
