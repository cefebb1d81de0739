//! Scalar functions under Flink's names and rules. All others are DataFusion's.

mod adapted;
mod aggregates;
mod arithmetic;
mod calendar;
mod collections;
mod divide;
mod encode;
mod exact;
mod json;
mod numbers;
mod pool;
mod regexp;
mod strings;
mod text;
mod time;
mod typed;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type, IntervalUnit};
use datafusion::common::{ScalarValue, exec_err, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::catalog::SqlType;

pub(super) use arithmetic::{checked, checked_operator};
pub(super) use exact::exact_aggregate;

pub(crate) use aggregates::Native;
pub(super) use aggregates::native_aggregates;
pub(super) use collections::element_at;
pub(super) use divide::divide_decimals;
pub(super) use numbers::round;
pub(super) use text::as_text;
pub(super) use time::now;
pub(crate) use typed::custom_function;
pub(crate) use typed::reshape_to;

/// The most characters or elements that a function makes from a count.
const MAX_MADE_LENGTH: usize = 1 << 20;

pub(super) fn flink_functions() -> impl Iterator<Item = ScalarUDF> {
    let own = [
        strings::functions(),
        regexp::functions(),
        time::functions(),
        calendar::functions(),
        json::functions(),
        encode::functions(),
        numbers::functions(),
        collections::functions(),
    ];
    own.into_iter().flatten().map(ScalarUDF::from).chain(adapted::functions())
}

/// Fails if a function is asked for a string or an array that is too long.
fn check_length(length: usize) -> Result<()> {
    if length > MAX_MADE_LENGTH {
        return exec_err!("its result would be longer than {MAX_MADE_LENGTH}; ask for less");
    }
    Ok(())
}

/// What an argument is cast to.
#[derive(Clone, Copy)]
enum Parameter {
    Any,
    Text,
    /// A string that, if it is a constant, is checked when it is planned.
    Checked(fn(&str) -> Result<(), String>),
    Integer,
    /// A timestamp of any precision; a date or a string becomes one.
    Time,
    /// As `Time`, but a date stays one.
    TimeOrDate,
    Boolean,
    Double,
    /// One of any type, which it keeps.
    Number,
    Interval,
    List,
    /// A list or a map.
    Collection,
}

impl Parameter {
    fn name(&self) -> &'static str {
        match self {
            Self::Any => "a value",
            Self::Text | Self::Checked(_) => "a string",
            Self::Integer => "an integer",
            Self::Time | Self::TimeOrDate => "a timestamp",
            Self::Boolean => "a boolean",
            Self::Double | Self::Number => "a number",
            Self::Interval => "an interval",
            Self::List => "an array",
            Self::Collection => "an array or a map",
        }
    }
}

/// The arguments of one call on one batch. A constant is an array of one value.
struct Arguments {
    arrays: Vec<ArrayRef>,
    rows: usize,
    returns: DataType,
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

    /// An integer argument that may be left out.
    fn integers_or(&self, position: usize, default: i64) -> impl Iterator<Item = Option<i64>> {
        let mut given = (position < self.arrays.len()).then(|| self.integers(position));
        (0..self.rows).map(move |_| given.as_mut().map_or(Some(default), |given| given.next()?))
    }

    /// An argument, with a constant repeated for each row.
    fn each_row(&self, position: usize) -> Result<ArrayRef> {
        match &self.arrays[position] {
            array if array.len() == self.rows => Ok(Arc::clone(array)),
            constant => ScalarValue::try_from_array(constant, 0)?.to_array_of_size(self.rows),
        }
    }

    /// Other arguments for the same rows.
    fn with(&self, arrays: Vec<ArrayRef>) -> Self {
        Self { arrays, rows: self.rows, returns: self.returns.clone() }
    }

    fn places(&self, array: &dyn Array) -> impl Iterator<Item = Option<usize>> {
        let step = usize::from(array.len() > 1);
        (0..self.rows).map(move |row| Some(row * step).filter(|&place| array.is_valid(place)))
    }
}

type Body = Box<dyn Fn(&Arguments) -> Result<ArrayRef> + Send + Sync>;

type Typing = Box<dyn Fn(&ReturnFieldArgs<'_>) -> Result<DataType> + Send + Sync>;

/// A function with fixed parameters.
struct Function {
    name: &'static str,
    parameters: &'static [Parameter],
    /// How many of the last parameters may be left out.
    optional: usize,
    returns: Typing,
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
        Self::typed(name, parameters, move |_| Ok(returns.clone()), body)
    }

    /// A function whose type follows from its arguments.
    fn typed(
        name: &'static str,
        parameters: &'static [Parameter],
        returns: impl Fn(&ReturnFieldArgs<'_>) -> Result<DataType> + Send + Sync + 'static,
        body: impl Fn(&Arguments) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        // A function of nothing reads the clock, and must not be folded when it is planned.
        let signature = if parameters.is_empty() {
            Signature::nullary(Volatility::Volatile)
        } else {
            Signature::user_defined(Volatility::Immutable)
        };
        Self { name, parameters, optional: 0, returns: Box::new(returns), signature, body: Box::new(body) }
    }

    fn volatile(self) -> Self {
        Self { signature: Signature::user_defined(Volatility::Volatile), ..self }
    }

    fn optional(self, optional: usize) -> Self {
        Self { optional, ..self }
    }
}

impl std::fmt::Debug for Function {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

/// DataFusion compares and hashes functions, and ours differ only if their names do.
macro_rules! identified_by_name {
    ($function:ty) => {
        impl PartialEq for $function {
            fn eq(&self, other: &Self) -> bool {
                self.name == other.name
            }
        }

        impl Eq for $function {}

        impl std::hash::Hash for $function {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                self.name.hash(state);
            }
        }
    };
}
pub(super) use identified_by_name;

identified_by_name!(Function);

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, given: &[DataType]) -> Result<DataType> {
        let fields: Vec<_> =
            given.iter().map(|given| Arc::new(Field::new("", given.clone(), true))).collect();
        (self.returns)(&ReturnFieldArgs { arg_fields: &fields, scalar_arguments: &vec![None; fields.len()] })
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        for (parameter, constant) in self.parameters.iter().zip(call.scalar_arguments) {
            if let (Parameter::Checked(check), Some(text)) =
                (parameter, constant.and_then(|constant| constant.try_as_str()?))
            {
                check(text).map_err(|why| plan_datafusion_err!("{}: {why}", self.name.to_uppercase()))?;
            }
        }
        Ok(Arc::new(Field::new(self.name, (self.returns)(&call)?, true)))
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let coerce = |(parameter, given): (&Parameter, &DataType)| match (parameter, given) {
            (Parameter::Text | Parameter::Checked(_), _) if given.is_string() || given.is_null() => {
                Some(DataType::Utf8View)
            }
            (Parameter::Integer, _) if given.is_integer() || given.is_null() => Some(DataType::Int64),
            (Parameter::Double, _) if given.is_numeric() => Some(DataType::Float64),
            (Parameter::Double | Parameter::Number, DataType::Null) => Some(DataType::Float64),
            (Parameter::Number, _) if given.is_numeric() => Some(given.clone()),
            (Parameter::Boolean, DataType::Boolean | DataType::Null) => Some(DataType::Boolean),
            (Parameter::Interval, DataType::Interval(_)) => {
                Some(DataType::Interval(IntervalUnit::MonthDayNano))
            }
            (Parameter::Any, _)
            | (Parameter::List | Parameter::Collection, DataType::List(_))
            | (Parameter::Collection, DataType::Map(..))
            | (Parameter::Time | Parameter::TimeOrDate, DataType::Timestamp(..))
            | (Parameter::TimeOrDate, DataType::Date32) => Some(given.clone()),
            (Parameter::Time | Parameter::TimeOrDate, _)
                if matches!(SqlType::holding(given)?, SqlType::Date | SqlType::String) =>
            {
                Some(SqlType::Timestamp(6).arrow())
            }
            _ => None,
        };
        let counts = self.parameters.len() - self.optional..=self.parameters.len();
        match self.parameters.iter().zip(given).map(coerce).collect::<Option<Vec<_>>>() {
            Some(coerced) if counts.contains(&given.len()) => Ok(coerced),
            _ => plan_err!(
                "{} takes {}",
                self.name.to_uppercase(),
                self.parameters.iter().map(Parameter::name).collect::<Vec<_>>().join(", ")
            ),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = call.args.into_iter().map(|argument| argument.into_array(1)).collect::<Result<_>>()?;
        (self.body)(&Arguments {
            arrays,
            rows: call.number_rows,
            returns: call.return_field.data_type().clone(),
        })
        .map(ColumnarValue::Array)
    }
}
