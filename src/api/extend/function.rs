//! Scalar and aggregate functions.

use arrow::array::{Array, ArrayRef};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::operator::aggregate::{Fold, Folder};

use super::{BoxError, call, load, save};
use crate::api::batch::arranged;
use crate::api::convert::{column_of, deserialize};
use crate::catalog::SqlType;
use crate::error::{Result, refuse};
use crate::format::reshape;
use crate::sql::{Native, custom_function, parse_signature};

fn arguments<A: DeserializeOwned>(columns: &[ArrayRef], rows: impl Iterator<Item = usize>) -> Result<Vec<A>> {
    let names: Vec<_> = (1..=columns.len()).map(|place| format!("argument {place}")).collect();
    deserialize(names.iter().map(String::as_str), columns, rows)
}

pub(in crate::api) fn row_function<A: DeserializeOwned, R: Serialize>(
    signature: &str,
    function: impl Fn(A) -> Result<R, BoxError> + Send + Sync + 'static,
) -> Result<ScalarUDF> {
    let (name, parameters, returns) = parse_signature(signature)?;
    let (culprit, result) = (format!("the function `{name}`"), returns.clone());
    let body = move |columns: &[ArrayRef], rows: usize| {
        let is_whole = |row: &usize| columns.iter().all(|column| column.is_valid(*row));
        Ok(call(&culprit, || {
            let mut given = arguments::<A>(columns, (0..rows).filter(is_whole))?.into_iter();
            let results = (0..rows)
                .map(|row| is_whole(&row).then(|| given.next()).flatten().map(&function).transpose());
            Ok(column_of(&results.collect::<Result<Vec<_>, _>>()?, &result)?)
        })?)
    };
    Ok(custom_function(&name, parameters, &returns, Box::new(body)))
}

pub(in crate::api) fn column_function(
    signature: &str,
    function: impl Fn(&[ArrayRef]) -> Result<ArrayRef, BoxError> + Send + Sync + 'static,
) -> Result<ScalarUDF> {
    let (name, parameters, returns) = parse_signature(signature)?;
    if parameters.is_empty() {
        refuse!("a function of columns needs a parameter, to know how many rows there are");
    }
    let (culprit, result) = (format!("the function `{name}`"), returns.arrow());
    let body = move |columns: &[ArrayRef], rows: usize| {
        Ok(call(&culprit, || match function(columns)? {
            values if values.len() == rows => Ok(reshape(&arranged(&values, &result)?, &result)?),
            values => Err(format!("it gave {} values for {rows} rows", values.len()).into()),
        })?)
    };
    Ok(custom_function(&name, parameters, &returns, Box::new(body)))
}

/// An aggregate function. It works wherever a built-in one does, and a row in which an argument is NULL does not count.
///
/// Rows are added to several states, in no set order, and those are merged. It never has to take a row back: over rows that update,
/// the engine keeps a group's arguments and adds them all again.
///
/// ```
/// use tidegate::extend::{Aggregate, BoxError};
///
/// struct WeightedMean;
///
/// impl Aggregate for WeightedMean {
///     type Input = (f64, f64);
///     type State = (f64, f64);
///     type Output = Option<f64>;
///
///     fn add(&self, state: &mut (f64, f64), (value, weight): (f64, f64)) -> Result<(), BoxError> {
///         self.merge(state, (value * weight, weight))
///     }
///
///     fn merge(&self, state: &mut (f64, f64), other: (f64, f64)) -> Result<(), BoxError> {
///         *state = (state.0 + other.0, state.1 + other.1);
///         Ok(())
///     }
///
///     fn finish(&self, &(sum, weight): &(f64, f64)) -> Result<Option<f64>, BoxError> {
///         Ok((weight != 0.0).then(|| sum / weight))
///     }
/// }
///
/// let engine = tidegate::Engine::builder().aggregate("weighted_mean(DOUBLE, DOUBLE) RETURNS DOUBLE", WeightedMean).open_blocking()?;
/// let rows = engine.query("SELECT weighted_mean(v, w) FROM (VALUES (1, 3), (5, 1)) AS t (v, w)").run()?;
/// assert_eq!(rows.deserialize::<(f64,)>()?, [(2.0,)]);
/// # engine.close()?; Ok::<(), tidegate::Error>(())
/// ```
pub trait Aggregate: Send + Sync + 'static {
    /// The arguments, as a tuple.
    type Input: DeserializeOwned;
    /// What it knows of a group. The default is that of no rows.
    type State: Default + Serialize + DeserializeOwned + Send;
    /// The result.
    type Output: Serialize;

    /// Adds a row.
    fn add(&self, state: &mut Self::State, input: Self::Input) -> Result<(), BoxError>;
    /// Adds the rows of another state.
    fn merge(&self, state: &mut Self::State, other: Self::State) -> Result<(), BoxError>;
    /// The result so far.
    fn finish(&self, state: &Self::State) -> Result<Self::Output, BoxError>;
}

struct Folding<A> {
    aggregate: A,
    culprit: String,
    returns: SqlType,
}

impl<A: Aggregate> Fold for Folding<A> {
    /// Absent until it has a row. With it, the sizes of the saved states that it has taken in, which stand for its own.
    type State = (Option<A::State>, usize);
    type Rows = std::vec::IntoIter<A::Input>;

    fn prepare(
        &self,
        values: &[ArrayRef],
        counts: &dyn Fn(usize) -> bool,
    ) -> tidegate_actors::Result<Self::Rows> {
        call(&self.culprit, || {
            Ok(arguments(values, (0..values[0].len()).filter(|&row| counts(row)))?.into_iter())
        })
    }

    fn add(
        &self,
        (state, _): &mut Self::State,
        rows: &mut Self::Rows,
        _: usize,
    ) -> tidegate_actors::Result<()> {
        call(&self.culprit, || {
            rows.next().map_or(Ok(()), |input| self.aggregate.add(state.get_or_insert_default(), input))
        })
    }

    fn merge(&self, (state, bytes): &mut Self::State, saved: &[u8]) -> tidegate_actors::Result<()> {
        *bytes = saved.len().max(*bytes);
        call(&self.culprit, || match state {
            _ if saved.is_empty() => Ok(()),
            Some(state) => self.aggregate.merge(state, load(saved)?),
            None => load(saved).map(|loaded| *state = Some(loaded)),
        })
    }

    fn save(&self, (state, _): &Self::State, out: &mut Vec<u8>) -> tidegate_actors::Result<()> {
        call(&self.culprit, || state.iter().try_for_each(|state| save(state).map(|saved| out.extend(saved))))
    }

    fn finish(&self, states: &[&Self::State]) -> tidegate_actors::Result<ArrayRef> {
        let result = |(state, _): &&Self::State| {
            state.as_ref().map_or_else(
                || self.aggregate.finish(&Default::default()),
                |state| self.aggregate.finish(state),
            )
        };
        call(&self.culprit, || {
            Ok(column_of(&states.iter().map(result).collect::<Result<Vec<_>, _>>()?, &self.returns)?)
        })
    }

    fn heap_bytes((_, bytes): &Self::State) -> usize {
        *bytes
    }
}

pub(in crate::api) fn aggregate(signature: &str, aggregate: impl Aggregate) -> Result<AggregateUDF> {
    let (name, parameters, returns) = parse_signature(signature)?;
    if parameters.is_empty() {
        refuse!("an aggregate needs a parameter");
    }
    let folder = Folder::new(Folding {
        aggregate,
        culprit: format!("the aggregate `{name}`"),
        returns: returns.clone(),
    });
    Ok(Native::custom(&name, folder, parameters, &returns))
}
