//! Aggregates whose state for a group is one value, which is stored as bytes.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryBuilder};

use super::Slot;
use super::accumulator::{Accumulator, Selection, next_column};
use crate::{Error, Result};

/// Such an aggregate.
pub trait Fold: Send + Sync + 'static {
    /// One group's state. The default is that of no rows.
    type State: Default + Send;
    /// A chunk's arguments, made ready.
    type Rows;

    /// Makes the argument columns ready. `counts` tells which rows will be added.
    fn prepare(&self, values: &[ArrayRef], counts: &dyn Fn(usize) -> bool) -> Result<Self::Rows>;
    /// Adds one row.
    fn add(&self, state: &mut Self::State, rows: &mut Self::Rows, row: usize) -> Result<()>;
    /// Adds the saved state of rows that came later.
    fn merge(&self, state: &mut Self::State, saved: &[u8]) -> Result<()>;
    /// Appends the state's bytes.
    fn save(&self, state: &Self::State, out: &mut Vec<u8>) -> Result<()>;
    /// The result of each state.
    fn finish(&self, states: &[&Self::State]) -> Result<ArrayRef>;
    /// The heap memory that a state holds.
    fn heap_bytes(state: &Self::State) -> usize;
}

/// A [`Fold`] of any type.
#[derive(Clone)]
pub struct Folder(Arc<dyn Fn() -> Box<dyn Accumulator> + Send + Sync>);

impl Folder {
    /// Hides the type of `fold`.
    pub fn new(fold: impl Fold) -> Self {
        let fold = Arc::new(fold);
        Self(Arc::new(move || {
            Box::new(Folding { fold: Arc::clone(&fold), states: Vec::new(), heap_bytes: 0 })
        }))
    }

    pub(super) fn create(&self) -> Box<dyn Accumulator> {
        self.0()
    }
}

impl fmt::Debug for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Folder")
    }
}

struct Folding<F: Fold> {
    fold: Arc<F>,
    states: Vec<F::State>,
    heap_bytes: usize,
}

impl<F: Fold> Folding<F> {
    fn change(&mut self, slot: usize, change: impl FnOnce(&F, &mut F::State) -> Result<()>) -> Result<()> {
        let state = &mut self.states[slot];
        self.heap_bytes -= F::heap_bytes(state);
        let changed = change(&self.fold, state);
        self.heap_bytes += F::heap_bytes(state);
        changed
    }
}

impl<F: Fold> Accumulator for Folding<F> {
    fn resize(&mut self, groups: usize) {
        self.states.resize_with(groups, Default::default);
    }

    fn update(&mut self, rows: Selection<'_>, values: &[ArrayRef]) -> Result<()> {
        let counts = |row| rows.mask.is_none_or(|mask| mask.value(row));
        let mut prepared = self.fold.prepare(values, &counts)?;
        let mut counted = rows.slots.iter().enumerate().filter(|&(row, _)| counts(row));
        counted.try_for_each(|(row, &slot)| {
            self.change(slot as usize, |fold, state| fold.add(state, &mut prepared, row))
        })
    }

    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()> {
        let mut saved = slots.iter().zip(next_column(state)?.as_binary::<i32>().iter().flatten());
        saved
            .try_for_each(|(&slot, saved)| self.change(slot as usize, |fold, state| fold.merge(state, saved)))
    }

    fn clear(&mut self, slot: usize) {
        self.heap_bytes -= F::heap_bytes(&std::mem::take(&mut self.states[slot]));
    }

    fn state(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>> {
        let (mut column, mut saved) = (BinaryBuilder::new(), Vec::new());
        for &slot in slots {
            saved.clear();
            self.fold.save(&self.states[slot as usize], &mut saved)?;
            if i32::try_from(column.values_slice().len() + saved.len()).is_err() {
                return Err(Error::Input("the values that aggregates keep for one batch of groups are over 2 GiB; lower --batch-rows, or use smaller groups".to_owned()));
            }
            column.append_value(&saved);
        }
        Ok(vec![Arc::new(column.finish())])
    }

    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef> {
        self.fold.finish(&slots.iter().map(|&slot| &self.states[slot as usize]).collect::<Vec<_>>())
    }

    fn size_bytes(&self) -> usize {
        self.states.capacity() * size_of::<F::State>() + self.heap_bytes
    }
}
