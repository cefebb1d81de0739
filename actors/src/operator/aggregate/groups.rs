//! Groups in memory: their encoded keys, and accumulators by slot.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray};

use super::{Accumulators, Call};
use crate::Result;
use crate::message::Chunk;
use crate::state::Keys;
pub(crate) use crate::state::Slot;

/// How many groups are copied at a time when a table is rebuilt.
const COPY_ROWS: usize = 4096;

pub(crate) struct Groups {
    keys: Keys,
    pub(crate) accumulators: Accumulators,
}

impl Groups {
    pub(crate) fn new(calls: &[Call]) -> Result<Self> {
        Accumulators::new(calls, 0).map(Self::over)
    }

    fn over(accumulators: Accumulators) -> Self {
        Self { keys: Keys::default(), accumulators }
    }

    /// No groups, for the same aggregates.
    pub(crate) fn empty_like(&self) -> Result<Self> {
        Accumulators::new(Arc::clone(&self.accumulators.calls), 0).map(Self::over)
    }

    /// The groups `slots`, which differ, numbered from 0.
    pub(crate) fn select(&self, slots: &[Slot]) -> Result<Self> {
        let mut accumulators = Accumulators::new(Arc::clone(&self.accumulators.calls), slots.len())?;
        for (first, slots) in (0..).step_by(COPY_ROWS).zip(slots.chunks(COPY_ROWS)) {
            let targets = Vec::from_iter(first..first + slots.len() as Slot);
            accumulators.merge(&targets, &self.accumulators.state(slots)?)?;
        }
        Ok(Self { keys: self.keys.select(slots), accumulators })
    }

    /// The rows of `keys`, with each key's together and in their order.
    pub(crate) fn rows_by_key(keys: &BinaryArray) -> Result<Vec<usize>> {
        let (numbers, mut rows) =
            (Self::new(&[])?.intern(keys.iter().flatten()), (0..keys.len()).collect::<Vec<_>>());
        rows.sort_by_key(|&row| numbers[row]);
        Ok(rows)
    }

    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(crate) fn key(&self, slot: Slot) -> &[u8] {
        self.keys.key(slot)
    }

    /// The chunk of (key, accumulator state...) that a first step emits for `slots`.
    pub(super) fn partial_results(&self, slots: &[Slot]) -> Result<Chunk> {
        let keys: ArrayRef =
            Arc::new(BinaryArray::from_iter_values(slots.iter().map(|&slot| self.key(slot))));
        Chunk::new([vec![keys], self.accumulators.state(slots)?].concat(), slots.len())
    }

    /// The slot of each key, adding the groups that are new.
    pub(crate) fn intern<K: AsRef<[u8]>>(&mut self, keys: impl Iterator<Item = K>) -> Vec<Slot> {
        let slots = self.keys.intern_all(keys);
        self.accumulators.resize(self.len());
        slots
    }

    /// Folds `slots` of `other` in, each under the key that `rekey` makes of its own.
    pub(crate) fn merge_from<'a, K: AsRef<[u8]>>(
        &mut self,
        other: &'a Self,
        slots: &[Slot],
        rekey: impl Fn(&'a [u8]) -> K,
    ) -> Result<()> {
        for slots in slots.chunks(COPY_ROWS) {
            let targets = self.intern(slots.iter().map(|&slot| rekey(other.key(slot))));
            self.accumulators.merge(&targets, &other.accumulators.state(slots)?)?;
        }
        Ok(())
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.keys.size_bytes() + self.accumulators.size_bytes()
    }
}
