//! Vectorized accumulators: one value per group in a plain vector, updated a column at a time.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::Int64Type;

use super::{Call, Function, Slot, extreme, moments, sketch, sum, values};
use crate::{Error, Result};

/// The rows of a chunk that count for one aggregate, each with the slot of its group.
#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    pub(super) slots: &'a [Slot],
    /// Absent when every row counts.
    pub(super) mask: Option<&'a BooleanBuffer>,
    /// Whether the rows are taken back. Only invertible accumulators see that.
    pub(super) retracts: bool,
}

impl<'a> Selection<'a> {
    pub(super) fn all(slots: &'a [Slot]) -> Self {
        Self { slots, mask: None, retracts: false }
    }

    pub(super) fn sign(self) -> i64 {
        if self.retracts { -1 } else { 1 }
    }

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
    /// Folds in the selected rows. `values` are the arguments, and then the sort key if there is one.
    fn update(&mut self, rows: Selection<'_>, values: &[ArrayRef]) -> Result<()>;
    /// Folds row i of `state` into `slots[i]`, and consumes this accumulator's columns of it.
    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()>;
    /// Makes a slot as it was with no rows.
    fn clear(&mut self, slot: usize);
    /// The state of `slots`, as it is shuffled and stored.
    fn state(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>>;
    /// The results of `slots`.
    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef>;
    /// The heap memory that it holds.
    fn size_bytes(&self) -> usize;
    /// Its counts, if it is a count.
    fn counts(&mut self) -> &mut [i64] {
        &mut []
    }
}

pub(super) fn create(call: &Call) -> Result<Box<dyn Accumulator>> {
    let created = match (&call.function, call.arguments.first()) {
        _ if call.retracts && !call.is_invertible() => {
            create(&call.over_arguments())?;
            Some(values::latest_result(call)?)
        }
        _ if call.keeps_values() => Some(values::all(call)?),
        (Function::Count, _) => Some(Box::new(Count::default()) as Box<dyn Accumulator>),
        (Function::Fold(folder), _) => Some(folder.create()),
        (_, None) => None,
        (Function::Sum | Function::Avg, Some((_, input))) if call.retracts && input.is_floating() => {
            moments::create(call, input)
        }
        (Function::Sum | Function::Avg, Some((_, input))) => sum::create(call, input),
        (Function::Variance { .. }, Some((_, input))) => moments::create(call, input),
        (Function::Min | Function::Max, Some((_, input))) => extreme::create(call, input),
        (Function::First | Function::Last, _) => Some(values::one(call)?),
        (Function::ApproxDistinct, _) => Some(sketch::distinct(call)?),
        (&Function::ApproxPercentile(share), Some((_, input))) => sketch::percentile(share, input),
        (Function::Reduce(_), _) => None,
    };
    created.ok_or_else(|| {
        Error::Input(format!("{} cannot be computed on this type; CAST its argument", call.name))
    })
}

/// The rows of `columns` that count for `call`, unless all do.
pub(super) fn counted(call: &Call, columns: &[ArrayRef]) -> Option<BooleanBuffer> {
    let mut counted = None;
    for (column, _) in call.arguments.iter().filter(|_| !call.keeps_nulls) {
        counted = NullBuffer::union(counted.as_ref(), columns[*column].logical_nulls().as_ref());
    }
    if let Some(filter) = call.filter.map(|column| columns[column].as_boolean()) {
        let passed = NullBuffer::union(
            Some(&NullBuffer::new(filter.values().clone())),
            arrow::array::Array::nulls(filter),
        );
        counted = NullBuffer::union(counted.as_ref(), passed.as_ref());
    }
    counted.map(NullBuffer::into_inner)
}

/// The accumulators of some calls, for groups that are numbered from 0.
pub struct Accumulators {
    pub(super) calls: Arc<[Call]>,
    pub(super) each: Vec<Box<dyn Accumulator>>,
}

impl Accumulators {
    /// Accumulators for `groups` groups with no rows.
    pub fn new(calls: impl Into<Arc<[Call]>>, groups: usize) -> Result<Self> {
        let calls = calls.into();
        let mut accumulators = Self { each: calls.iter().map(create).collect::<Result<_>>()?, calls };
        accumulators.resize(groups);
        Ok(accumulators)
    }

    pub(crate) fn resize(&mut self, groups: usize) {
        self.each.iter_mut().for_each(|accumulator| accumulator.resize(groups));
    }

    /// Folds row i of the input `columns` into the group `slots[i]`.
    pub fn update(&mut self, slots: &[u32], columns: &[ArrayRef]) -> Result<()> {
        self.change(slots, columns, None)
    }

    /// As [`Self::update`], but takes back the rows that are `retracted`. Calls that cannot do that are left as they are.
    pub(super) fn change(
        &mut self,
        slots: &[Slot],
        columns: &[ArrayRef],
        retracted: Option<&BooleanBuffer>,
    ) -> Result<()> {
        let calls = self.calls.iter().zip(&mut self.each);
        for (call, accumulator) in calls.filter(|(call, _)| !call.retracts || call.is_invertible()) {
            let places = call.arguments.iter().map(|(column, _)| column).chain(&call.order);
            let values: Vec<_> = places.map(|&column| Arc::clone(&columns[column])).collect();
            let counted = counted(call, columns);
            let Some(retracted) = retracted else {
                accumulator.update(Selection { slots, mask: counted.as_ref(), retracts: false }, &values)?;
                continue;
            };
            for (retracts, rows) in [(false, !retracted), (true, retracted.clone())] {
                let mask = counted.as_ref().map_or_else(|| rows.clone(), |counted| counted & &rows);
                accumulator.update(Selection { slots, mask: Some(&mask), retracts }, &values)?;
            }
        }
        Ok(())
    }

    /// Folds row i of the accumulator `state` into `slots[i]`, as rows that came later.
    pub fn merge(&mut self, slots: &[u32], mut state: &[ArrayRef]) -> Result<()> {
        self.each.iter_mut().try_for_each(|accumulator| accumulator.merge(slots, &mut state))
    }

    pub(super) fn clear(&mut self, slot: Slot) {
        self.each.iter_mut().for_each(|accumulator| accumulator.clear(slot as usize));
    }

    /// The state of `slots`.
    pub fn state(&self, slots: &[u32]) -> Result<Vec<ArrayRef>> {
        Ok(self.each.iter().map(|accumulator| accumulator.state(slots)).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The results of `slots`, a column for each call.
    pub fn finish(&self, slots: &[u32]) -> Result<Vec<ArrayRef>> {
        self.each.iter().map(|accumulator| accumulator.finish(slots)).collect()
    }

    /// The heap memory that they hold.
    pub fn size_bytes(&self) -> usize {
        self.each.iter().map(|accumulator| accumulator.size_bytes()).sum()
    }
}

/// Takes the next column of a state.
pub(super) fn next_column<'a>(state: &mut &'a [ArrayRef]) -> Result<&'a ArrayRef> {
    state.split_off_first().ok_or_else(|| Error::Internal("an accumulator's state lacks a column".to_owned()))
}

/// The state is one BIGINT.
#[derive(Default)]
pub(super) struct Count(pub(super) Vec<i64>);

impl Count {
    pub(super) fn column(&self, slots: &[Slot]) -> ArrayRef {
        Arc::new(Int64Array::from_iter_values(slots.iter().map(|&slot| self.0[slot as usize])))
    }
}

impl Accumulator for Count {
    fn resize(&mut self, groups: usize) {
        self.0.resize(groups, 0);
    }

    fn update(&mut self, rows: Selection<'_>, _: &[ArrayRef]) -> Result<()> {
        let sign = rows.sign();
        rows.for_each(|_, slot| self.0[slot] += sign);
        Ok(())
    }

    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()> {
        for (&slot, count) in slots.iter().zip(next_column(state)?.as_primitive::<Int64Type>().values()) {
            self.0[slot as usize] += count;
        }
        Ok(())
    }

    fn clear(&mut self, slot: usize) {
        self.0[slot] = 0;
    }

    fn state(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.column(slots)])
    }

    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef> {
        Ok(self.column(slots))
    }

    fn size_bytes(&self) -> usize {
        self.0.capacity() * size_of::<i64>()
    }

    fn counts(&mut self) -> &mut [i64] {
        &mut self.0
    }
}
