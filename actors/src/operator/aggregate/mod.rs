//! Aggregation, in two steps around a shuffle.
//!
//! [`PartialAggregate`] runs beside the source and folds rows into partial results. It emits chunks
//! of (encoded key, accumulator state...). After the shuffle, [`GroupAggregate`] or the window
//! operator merges those into durable state. A partial result may be negative, which is how counts and
//! sums are retracted. For other functions over retractions, [`KeptAggregate`] is the first step.

mod accumulator;
mod distinct;
mod extreme;
mod fold;
mod group;
mod groups;
mod kept;
mod moments;
mod partial;
mod sketch;
mod stored;
mod sum;
mod values;

use std::sync::Arc;

pub use accumulator::Accumulators;
use arrow::datatypes::DataType;
pub use distinct::Distinct;
pub use fold::{Fold, Folder};
pub use group::GroupAggregate;
pub(crate) use groups::{Groups, Slot};
pub use kept::KeptAggregate;
pub use partial::PartialAggregate;
pub(crate) use stored::StoredGroups;
pub use sum::{decimal_mean, fit_bigint};
pub use values::Reduce;

use crate::Result;

/// An aggregate function.
#[derive(Debug, Clone)]
pub enum Function {
    /// Rows, or values that are not NULL.
    Count,
    /// The exact sum of integers and decimals, or the rounded one of floats.
    Sum,
    /// The least value.
    Min,
    /// The greatest value.
    Max,
    /// The mean.
    Avg,
    /// The variance of doubles.
    Variance {
        /// Whether it is a sample's, or else the population's.
        sample: bool,
        /// Whether the result is its root, the standard deviation.
        root: bool,
    },
    /// The first value, by the call's order and then by arrival.
    First,
    /// The last.
    Last,
    /// An estimate of the number of distinct values.
    ApproxDistinct,
    /// An estimate of the double that has this share of the values at or below it.
    ApproxPercentile(f64),
    /// A function of all the values, which are kept.
    Reduce(Arc<dyn Reduce>),
    /// A function with a state of its own.
    Fold(Folder),
}

/// One aggregate of a query.
#[derive(Debug, Clone)]
pub struct Call {
    /// The function.
    pub function: Function,
    /// The input columns and their types; none for `COUNT(*)`.
    pub arguments: Vec<(usize, DataType)>,
    /// The boolean input column of `FILTER (WHERE ...)`.
    pub filter: Option<usize>,
    /// The input column that holds the sort key of its `ORDER BY`.
    pub order: Option<usize>,
    /// Whether equal values count once. The accumulator then keeps them; [`Distinct`] is the way for many.
    pub distinct: bool,
    /// Whether a row counts even if an argument is NULL.
    pub keeps_nulls: bool,
    /// Whether its input can retract.
    pub retracts: bool,
    /// The type of the result.
    pub output: DataType,
    /// The call's SQL, for messages.
    pub name: String,
}

impl Call {
    /// A call with no filter or order, over append-only input.
    pub fn new(function: Function, arguments: Vec<(usize, DataType)>, output: DataType) -> Self {
        Self {
            function,
            arguments,
            filter: None,
            order: None,
            distinct: false,
            keeps_nulls: false,
            retracts: false,
            output,
            name: String::new(),
        }
    }

    /// `COUNT(*)`.
    pub fn count(filter: Option<usize>) -> Self {
        Self { filter, ..Self::new(Function::Count, Vec::new(), DataType::Int64) }
    }

    /// Whether its accumulator can take a value back.
    pub fn is_invertible(&self) -> bool {
        !self.distinct
            && matches!(
                self.function,
                Function::Count | Function::Sum | Function::Avg | Function::Variance { .. }
            )
    }

    /// Whether its result depends on the order in which rows arrive.
    pub fn follows_arrival(&self) -> bool {
        self.order.is_none()
            && match &self.function {
                Function::First | Function::Last => true,
                Function::Reduce(reduce) => reduce.is_ordered(),
                _ => false,
            }
    }

    /// Whether its accumulator grows with its input.
    pub fn keeps_values(&self) -> bool {
        self.distinct || matches!(self.function, Function::Reduce(_))
    }

    fn argument_types(&self) -> Vec<DataType> {
        self.arguments.iter().map(|(_, data_type)| data_type.clone()).collect()
    }

    /// The same function over every row of columns that are its arguments.
    fn over_arguments(&self) -> Self {
        let arguments = self.argument_types().into_iter().enumerate().collect();
        Self { arguments, filter: None, order: None, distinct: false, retracts: false, ..self.clone() }
    }

    /// The types of the accumulator's state. Fails if the function does not take the argument's type.
    pub fn state_types(&self) -> Result<Vec<DataType>> {
        let state = accumulator::create(self)?.state(&[])?;
        Ok(state.iter().map(|column| column.data_type().clone()).collect())
    }
}

/// A `GROUP BY`. The keys are the first columns of its input.
#[derive(Debug, Clone)]
pub struct Aggregation {
    /// The types of the keys.
    pub key_types: Vec<DataType>,
    /// The aggregates. Over retractions, the last is a `COUNT(*)` that is not in the output.
    pub calls: Vec<Call>,
    /// The encoded keys of the groups that have a result even with no rows.
    pub lasting: Vec<Vec<u8>>,
}

impl Aggregation {
    /// The types of all accumulators' state, which are the columns of a stored value.
    pub fn state_types(&self) -> Result<Vec<DataType>> {
        Ok(self.calls.iter().map(Call::state_types).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Whether its input can retract.
    pub fn retracts(&self) -> bool {
        self.calls.iter().any(|call| call.retracts)
    }

    /// Whether its first step is a [`KeptAggregate`].
    pub fn keeps_inputs(&self) -> bool {
        self.calls.iter().any(|call| call.retracts && !call.is_invertible())
    }
}

#[cfg(test)]
mod tests;
