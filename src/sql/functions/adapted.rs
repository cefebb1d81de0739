//! DataFusion's functions, with a rule added: a NULL argument gives NULL as in Flink, or the result has a bound.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, Float64Array};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, nullif};
use arrow::datatypes::{DataType, Field, FieldRef, IntervalMonthDayNanoType, TimeUnit};
use datafusion::error::Result;
use datafusion::functions::{core, string};
use datafusion::functions_nested::{concat, range, repeat, resize};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

use super::check_length;

pub(super) fn functions() -> impl Iterator<Item = ScalarUDF> {
    let rules = [
        (string::concat(), Rule::Strict),
        (core::greatest(), Rule::Strict),
        (core::least(), Rule::Strict),
        (concat::array_concat_udf(), Rule::Strict),
        (concat::array_append_udf(), Rule::StrictIn(0)),
        (concat::array_prepend_udf(), Rule::StrictIn(1)),
        (repeat::array_repeat_udf(), Rule::LengthIn(1)),
        (resize::array_resize_udf(), Rule::LengthIn(1)),
        (range::range_udf(), Rule::Series),
        (range::gen_series_udf(), Rule::SeriesWithEnd),
    ];
    rules.into_iter().map(|(function, rule)| Adapted(function, rule).into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Rule {
    /// Any NULL argument gives NULL.
    Strict,
    /// A NULL in this place does.
    StrictIn(usize),
    /// The argument in this place is the result's length.
    LengthIn(usize),
    /// The arguments are an end, or a start, an end and perhaps a step.
    Series,
    SeriesWithEnd,
}

/// Numbers as they are, and times and intervals as about their microseconds.
fn magnitudes(argument: &ColumnarValue, rows: usize) -> Result<Float64Array> {
    let mut values = argument.to_array(rows)?;
    if let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
        return Ok(intervals.unary(|interval| {
            (f64::from(interval.months) * 30.0 + f64::from(interval.days)) * 86.4e9
                + interval.nanoseconds as f64 / 1e3
        }));
    } else if values.data_type().is_temporal() {
        values = cast(&cast(&values, &DataType::Timestamp(TimeUnit::Microsecond, None))?, &DataType::Int64)?;
    }
    Ok(cast(&values, &DataType::Float64)?.as_primitive().clone())
}

/// Checks the length of the series that `arguments` give in each row.
fn check_series(arguments: &[ColumnarValue], rows: usize, has_end: bool) -> Result<()> {
    let columns = arguments.iter().map(|argument| magnitudes(argument, rows)).collect::<Result<Vec<_>>>()?;
    let mut values: Vec<_> = columns.iter().map(Float64Array::iter).collect();
    (0..rows).try_for_each(|_| {
        let row: Vec<_> = values.iter_mut().map(|values| values.next().flatten()).collect();
        let steps = match row[..] {
            [Some(end)] => end,
            [Some(start), Some(end)] => end - start,
            [Some(start), Some(end), Some(step)] if step != 0.0 => (end - start) / step,
            _ => 0.0,
        };
        check_length(if has_end { steps + 1.0 } else { steps.ceil() } as usize)
    })
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Adapted(Arc<ScalarUDF>, Rule);

impl ScalarUDFImpl for Adapted {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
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
        let (strict, series) = match self.1 {
            Rule::Strict => (&call.args[..], None),
            Rule::StrictIn(place) => (&call.args[place..=place], None),
            Rule::LengthIn(place) => (&[][..], call.args.get(place..=place)),
            Rule::Series | Rule::SeriesWithEnd => (&[][..], Some(&call.args[..])),
        };
        series.map_or(Ok(()), |arguments| check_series(arguments, rows, self.1 == Rule::SeriesWithEnd))?;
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
