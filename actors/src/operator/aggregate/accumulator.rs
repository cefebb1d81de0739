//! Vectorized accumulators: one value per group in a plain vector, updated a column at a time.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::Int64Type;

use super::{Call, Function, Slot, extreme, sum};
use crate::{Error, Result};

/// The rows of a chunk that count for one aggregate, each with the slot of its group.
#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    pub(super) slots: &'a [Slot],
    /// Absent when every row counts.
    pub(super) mask: Option<&'a BooleanBuffer>,
}

impl Selection<'_> {
    /// Calls `apply` with (row, slot).
    #[inline]
    pub(super) fn for_each(self, mut apply: impl FnMut(usize, usize)) {
        match self.mask {
            None => self.slots.iter().enumerate().for_each(|(row, &slot)| apply(row, slot as usize)),
            Some(mask) => mask.set_indices().for_each(|row| apply(row, self.slots[row] as usize)),
        }
    }
}

/// One aggregate's state for all groups.
pub(super) trait Accumulator: Send {
    /// Grows to `groups` slots.
    fn resize(&mut self, groups: usize);
    /// Folds in the selected rows, none of which is NULL. `values` is absent for `COUNT(*)`.
    fn update(&mut self, rows: Selection<'_>, values: Option<&ArrayRef>) -> Result<()>;
    /// Folds row i of `state` into `slots[i]`, and consumes this accumulator's columns of it.
    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()>;
    /// The state of `slots`, as it is shuffled and stored.
    fn state(&self, slots: &[Slot]) -> Vec<ArrayRef>;
    /// The results of `slots`.
    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef>;
    /// The heap memory that it holds.
    fn size_bytes(&self) -> usize;
}

pub(super) fn create(call: &Call) -> Result<Box<dyn Accumulator>> {
    let created = match (call.function, &call.argument) {
        (Function::Count, _) => Some(Box::new(Count::default()) as Box<dyn Accumulator>),
        (Function::Sum | Function::Avg, Some((_, input))) => sum::create(call, input),
        (Function::Min | Function::Max, Some((_, input))) => extreme::create(call, input),
        (_, None) => None,
    };
    created.ok_or_else(|| {
        Error::Input(format!("{} cannot be computed on this type; CAST its argument", call.name))
    })
}

/// Takes the next column of a state.
pub(super) fn next_column<'a>(state: &mut &'a [ArrayRef]) -> Result<&'a ArrayRef> {
    state.split_off_first().ok_or_else(|| Error::Internal("an accumulator's state lacks a column".to_owned()))
}

/// The state is one BIGINT.
#[derive(Default)]
pub(super) struct Count(pub(super) Vec<i64>);

impl Accumulator for Count {
    fn resize(&mut self, groups: usize) {
        self.0.resize(groups, 0);
    }

    fn update(&mut self, rows: Selection<'_>, _: Option<&ArrayRef>) -> Result<()> {
        rows.for_each(|_, slot| self.0[slot] += 1);
        Ok(())
    }

    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()> {
        for (&slot, count) in slots.iter().zip(next_column(state)?.as_primitive::<Int64Type>().values()) {
            self.0[slot as usize] += count;
        }
        Ok(())
    }

    fn state(&self, slots: &[Slot]) -> Vec<ArrayRef> {
        vec![Arc::new(Int64Array::from_iter_values(slots.iter().map(|&slot| self.0[slot as usize])))]
    }

    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef> {
        Ok(self.state(slots).swap_remove(0))
    }

    fn size_bytes(&self) -> usize {
        self.0.capacity() * size_of::<i64>()
    }
}
