//! Scalar functions under Flink's names and rules. All others are DataFusion's.

mod arithmetic;
mod exact;
mod strings;
mod time;

use std::hash::{Hash, Hasher};

pub(super) use arithmetic::{checked, checked_operator};
use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
pub(super) use exact::exact_aggregate;

use crate::catalog::SqlType;

pub(super) fn flink_functions() -> impl Iterator<Item = ScalarUDF> {
    strings::functions().into_iter().chain(time::functions()).map(ScalarUDF::from)
}

/// What an argument is cast to.
#[derive(Debug, Clone, Copy)]
enum Parameter {
    Text,
    Integer,
    /// A timestamp of any precision; a date or a string becomes one.
    Time,
}

/// The arguments of one call on one batch. A constant is an array of one value.
struct Arguments {
    arrays: Vec<ArrayRef>,
    rows: usize,
}

impl Arguments {
    /// The value of a string argument in each row.
    fn texts(&self, position: usize) -> impl Iterator<Item = Option<&str>> {
        let array = self.arrays[position].as_string_view();
        self.places(array).map(|place| place.map(|place| array.value(place)))
    }

    fn integers(&self, position: usize) -> impl Iterator<Item = Option<i64>> {
        let array = self.arrays[position].as_primitive::<Int64Type>();
        self.places(array).map(|place| place.map(|place| array.value(place)))
    }

    fn places(&self, array: &impl Array) -> impl Iterator<Item = Option<usize>> {
        let step = usize::from(array.len() > 1);
        (0..self.rows).map(move |row| Some(row * step).filter(|&place| array.is_valid(place)))
    }
}

type Body = Box<dyn Fn(&Arguments) -> Result<ArrayRef> + Send + Sync>;

/// A function with fixed parameters and one result type.
struct Function {
    name: &'static str,
    parameters: &'static [Parameter],
    /// How many of the last parameters may be left out.
    optional: usize,
    returns: DataType,
    signature: Signature,
    body: Body,
}

impl Function {
    fn new(
        name: &'static str,
        parameters: &'static [Parameter],
        returns: DataType,
        body: impl Fn(&Arguments) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        // A function of nothing reads the clock, and must not be folded when it is planned.
        let signature = if parameters.is_empty() {
            Signature::nullary(Volatility::Volatile)
        } else {
            Signature::user_defined(Volatility::Immutable)
        };
        Self { name, parameters, optional: 0, returns, signature, body: Box::new(body) }
    }
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let coerce = |(parameter, given): (&Parameter, &DataType)| match (parameter, SqlType::holding(given)?)
        {
            (Parameter::Text, SqlType::String) => Some(DataType::Utf8View),
            (Parameter::Integer, _) if given.is_integer() || given.is_null() => Some(DataType::Int64),
            (Parameter::Time, time) if time.is_timestamp() => Some(given.clone()),
            (Parameter::Time, SqlType::Date | SqlType::String) => Some(SqlType::Timestamp(6).arrow()),
            _ => None,
        };
        let counts = self.parameters.len() - self.optional..=self.parameters.len();
        match self.parameters.iter().zip(given).map(coerce).collect::<Option<Vec<_>>>() {
            Some(coerced) if counts.contains(&given.len()) => Ok(coerced),
            _ => plan_err!("{} takes {:?}", self.name.to_uppercase(), self.parameters),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = call.args.into_iter().map(|argument| argument.into_array(1)).collect::<Result<_>>()?;
        (self.body)(&Arguments { arrays, rows: call.number_rows }).map(ColumnarValue::Array)
    }
}
