//! Keeps one row for each key of a sink, where no barrier brings a key's changes together.
//!
//! Between the partitions of a cluster, a key's new row may come before the retraction of its old one, and in an earlier epoch.
//! So each key has the rows that are not retracted, and shows the newest. An entry's sort key is a row, and its value is the
//! row's number of copies and its arrival.

use arrow::array::AsArray;
use arrow::datatypes::DataType;

use super::changes::Changes;
use super::{Operator, Output};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{ChangeKind, Chunk};
use crate::rejects::Rejects;
use crate::state::{
    Arrivals, Checkpoint, Entry, Expiry, KeyedRows, RowCodec, StateSpace, number_bytes, take_number,
};

/// The input is (key, values...), and the output the values.
pub struct Settle {
    codec: RowCodec,
    rows: KeyedRows,
    arrivals: Arrivals,
    expiry: Expiry,
    changes: Changes,
}

fn arrival(entry: &Entry) -> &[u8] {
    entry.value().get(size_of::<i64>()..).unwrap_or_default()
}

impl Settle {
    /// The values have `types`.
    pub fn new(space: &StateSpace<'_>, types: &[DataType]) -> Result<Self> {
        let codec = RowCodec::for_values(types)?;
        Ok(Self {
            changes: Changes::new(space.environment, codec.clone()),
            codec,
            rows: KeyedRows::open(space, 0)?,
            arrivals: space.arrivals(),
            expiry: Expiry::open(space)?,
        })
    }

    fn shown(&mut self, key: &[u8]) -> Result<Option<Entry>> {
        let mut newest = None::<Entry>;
        self.rows.scan(key, &[], |entry| {
            if newest.as_ref().is_none_or(|newest| arrival(newest) < arrival(entry)) {
                newest = Some(entry.clone());
            }
            true
        })?;
        Ok(newest)
    }

    fn change(&mut self, key: &[u8], row: &[u8], kind: ChangeKind) -> Result<()> {
        let known = self.rows.get(key, row)?;
        let copies = known.as_ref().map_or(Ok(0), |entry| take_number(&mut entry.value()))? + kind.sign();
        if copies <= 0 {
            return self.rows.remove(key, row);
        }
        let now = self.arrivals.next();
        let since = known.as_ref().filter(|_| kind.retracts()).map_or(&now[..], arrival);
        self.rows.put(key, row, &[&number_bytes(copies)[..], since].concat())?;
        self.expiry.touch(key, &[])
    }
}

impl Operator for Settle {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let (keys, values) =
            (chunk.columns()[0].as_binary::<i32>(), self.codec.encode(&chunk.columns()[1..], chunk.len())?);
        self.rows.prefetch(keys)?;
        let mut rows = (0..chunk.len()).peekable();
        while let Some(row) = rows.next() {
            let key = keys.value(row);
            let before = self.shown(key)?;
            self.change(key, values.value(row), chunk.kind(row))?;
            while let Some(row) = rows.next_if(|&next| keys.value(next) == key) {
                self.change(key, values.value(row), chunk.kind(row))?;
            }
            let after = self.shown(key)?;
            let [before, after] = [&before, &after].map(|entry| entry.as_ref().map(|entry| [entry.sort()]));
            self.changes.replace(before.as_ref().map(|row| &row[..]), after.as_ref().map(|row| &row[..]));
        }
        self.rows.account();
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        self.changes.next()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expiry.commit_with(&mut self.rows, checkpoint)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array};
    use arrow::datatypes::Int64Type;

    use super::*;
    use crate::message::Epoch;
    use crate::state::Environment;
    use crate::test_support::{environment, space};

    /// A key's rows come from several senders, each of which keeps only its own order.
    fn senders(
        rng: &mut fastrand::Rng,
        truth: &mut BTreeMap<i64, i64>,
    ) -> Vec<VecDeque<(i64, i64, ChangeKind)>> {
        let mut senders = vec![VecDeque::new(); 3];
        for _ in 0..60 {
            let (key, value) = (rng.i64(0..4), rng.i64(0..6));
            if let Some(old) = truth.remove(&key) {
                senders[old as usize % 3].push_back((key, old, ChangeKind::Delete));
            }
            if rng.u8(..4) > 0 {
                truth.insert(key, value);
                senders[value as usize % 3].push_back((key, value, ChangeKind::Insert));
            }
        }
        senders
    }

    #[test]
    fn in_any_order_of_senders_each_key_ends_with_its_row_and_never_has_two() {
        let types = [DataType::Int64, DataType::Int64];
        for seed in 0..100 {
            let (mut rng, (mut environment, _folder)) =
                (fastrand::Rng::with_seed(seed), environment(1 << 20, 4));
            let (mut truth, mut shown) = (BTreeMap::new(), BTreeMap::new());
            let (mut senders, mut settle) =
                (senders(&mut rng, &mut truth), Settle::new(&space(&environment), &types).unwrap());
            for epoch in (1..).map(Epoch) {
                senders.retain(|sender| !sender.is_empty());
                let Some(sender) = rng.choice(&mut senders) else { break };
                let rows = Vec::from_iter(sender.drain(..rng.usize(1..4).min(sender.len())));
                let keys: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.0)));
                let encoded =
                    RowCodec::for_keys(&types[..1]).unwrap().encode(std::slice::from_ref(&keys), rows.len());
                let values = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1)));
                let chunk = Chunk::new(vec![Arc::new(encoded.unwrap()), keys, values], rows.len()).unwrap();
                settle
                    .on_chunk(
                        chunk.with_kinds(rows.iter().map(|row| row.2).collect()),
                        &mut Rejects::default(),
                    )
                    .unwrap();
                while let Some(Output::Chunk(chunk)) = settle.next_output().unwrap() {
                    for row in 0..chunk.len() {
                        let [key, value] = [0, 1]
                            .map(|column| chunk.columns()[column].as_primitive::<Int64Type>().value(row));
                        match chunk.kind(row).retracts() {
                            true => assert_eq!(shown.remove(&key), Some(value), "{seed}"),
                            false => assert_eq!(shown.insert(key, value), None, "{seed}"),
                        }
                    }
                }
                if rng.u8(..5) == 0 {
                    let mut checkpoint = Checkpoint::default();
                    settle.commit(Barrier { epoch, ..Default::default() }, &mut checkpoint).unwrap();
                    environment.store.commit([&checkpoint]).unwrap();
                    environment = Environment { resumed_from: epoch, ..environment };
                    settle = Settle::new(&space(&environment), &types).unwrap();
                }
            }
            assert_eq!(shown, truth, "{seed}");
        }
    }
}
