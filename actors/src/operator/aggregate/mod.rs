//! Aggregation, in two steps around a shuffle.
//!
//! [`PartialAggregate`] runs beside the source and folds rows into partial results. It emits chunks
//! of (encoded key, accumulator state...). After the shuffle, [`GroupAggregate`] or the window
//! operator merges those into durable state.

mod accumulator;
mod extreme;
mod group;
mod groups;
mod partial;
mod stored;
mod sum;

use arrow::datatypes::DataType;

pub use group::GroupAggregate;
pub(crate) use groups::{Groups, Slot};
pub use partial::PartialAggregate;
pub(crate) use stored::StoredGroups;
pub use sum::{decimal_mean, fit_bigint};

use crate::Result;

/// An aggregate function.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
}

/// One aggregate of a query.
#[derive(Debug, Clone)]
pub struct Call {
    /// The function.
    pub function: Function,
    /// The input column and its type; none for `COUNT(*)`.
    pub argument: Option<(usize, DataType)>,
    /// The boolean input column of `FILTER (WHERE ...)`.
    pub filter: Option<usize>,
    /// The type of the result.
    pub output: DataType,
    /// The call's SQL, for messages.
    pub name: String,
}

impl Call {
    /// The types of the accumulator's state. Fails if the function does not take the argument's type.
    pub fn state_types(&self) -> Result<Vec<DataType>> {
        let state = accumulator::create(self)?.state(&[]);
        Ok(state.iter().map(|column| column.data_type().clone()).collect())
    }
}

/// A `GROUP BY`. The keys are the first columns of its input.
#[derive(Debug, Clone)]
pub struct Aggregation {
    /// The types of the keys.
    pub key_types: Vec<DataType>,
    /// The aggregates.
    pub calls: Vec<Call>,
}

impl Aggregation {
    /// The types of all accumulators' state, which are the columns of a stored value.
    pub fn state_types(&self) -> Result<Vec<DataType>> {
        Ok(self.calls.iter().map(Call::state_types).collect::<Result<Vec<_>>>()?.concat())
    }
}

#[cfg(test)]
mod tests;
