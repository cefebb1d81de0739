//! `OVER` on any input, in any order and with any frame. Its results change as rows come and go.
//!
//! A partition is a sorted bag. At the barrier each one that changed is worked out again, a page at a time, and
//! the results that differ are emitted. An entry's sort key is the row's and then the row. Its value is the
//! length of the first, the number of copies, and the results that were emitted for each copy.

use std::collections::VecDeque;

use arrow::array::AsArray;
use hashbrown::HashSet;

use super::Over;
use super::frames::{Kernel, Stretch};
use crate::Result;
use crate::barrier::Barrier;
use crate::memory::{Pool, Reservation};
use crate::message::Chunk;
use crate::operator::changes::{Changes, Unmatched};
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;
use crate::state::{
    Checkpoint, Entry, Expiry, KeyedRows, RowCodec, StateSpace, cut_short, number_bytes, put_piece,
    successor, take_number, take_piece,
};

const KEY_OVERHEAD_BYTES: usize = 48;

struct Stored<'a> {
    order: &'a [u8],
    row: &'a [u8],
    copies: usize,
    emitted: &'a [u8],
}

fn read(entry: &Entry) -> Result<Stored<'_>> {
    let mut value = entry.value();
    let (order, row) =
        entry.sort().split_at_checked(take_number(&mut value)? as usize).ok_or_else(cut_short)?;
    Ok(Stored { order, row, copies: take_number(&mut value)? as usize, emitted: value })
}

fn value(order: &[u8], copies: usize, emitted: &[u8]) -> Vec<u8> {
    [&number_bytes(order.len() as i64)[..], &number_bytes(copies as i64), emitted].concat()
}

/// A partition that is being worked out.
#[derive(Default)]
struct Pass {
    key: Box<[u8]>,
    /// Where its next page starts, unless it is read to its end.
    from: Option<Vec<u8>>,
    /// The rows that frames may need, once for each copy. The first `done` have their results.
    rows: VecDeque<Entry>,
    done: usize,
    carry: Vec<u8>,
    /// The entries that wait for results, and the results so far of the first.
    waiting: VecDeque<Entry>,
    results: VecDeque<Vec<u8>>,
}

/// Keeps every row.
pub struct UpdatingOver {
    kernel: Kernel,
    results: RowCodec,
    rows: KeyedRows,
    expiry: Expiry,
    unmatched: Unmatched,
    touched: HashSet<Box<[u8]>>,
    touched_bytes: usize,
    memory: Reservation,
    /// After the barrier, the partitions that are left.
    due: Vec<Box<[u8]>>,
    open: Option<Pass>,
    changes: Changes,
    batch_rows: usize,
}

impl UpdatingOver {
    /// Computes `over`.
    pub fn new(space: &StateSpace<'_>, over: &Over) -> Result<Self> {
        let results: Vec<_> = over.calls.iter().map(|framed| framed.call.output.clone()).collect();
        Ok(Self {
            kernel: Kernel::new(over)?,
            changes: Changes::new(
                space.environment,
                RowCodec::for_values(&[&over.types[..], &results].concat())?,
            ),
            results: RowCodec::for_values(&results)?,
            rows: KeyedRows::open(space, 0)?,
            expiry: Expiry::open(space)?,
            unmatched: Unmatched::new(space.environment),
            touched: HashSet::new(),
            touched_bytes: 0,
            memory: space.environment.reserve(Pool::Dirty),
            due: Vec::new(),
            open: None,
            batch_rows: space.environment.batch_rows,
        })
    }

    /// Reads a page of one partition or of several. Only the last can have more.
    fn load(&mut self) -> Result<Vec<Pass>> {
        let (mut passes, mut rows) = (Vec::new(), 0);
        while rows < self.batch_rows
            && let Some(mut pass) = self
                .open
                .take()
                .or_else(|| Some(Pass { key: self.due.pop()?, from: Some(Vec::new()), ..Pass::default() }))
        {
            // Frames that need many rows get them in a few rounds.
            let limit = self.batch_rows.max(pass.rows.len());
            let page = self.rows.page(&pass.key, &pass.from.take().unwrap_or_default(), limit)?;
            pass.from = page.last().filter(|_| page.len() == limit).map(|last| successor(last.sort()));
            rows += page.len().max(1);
            for entry in page {
                pass.rows.extend(std::iter::repeat_n(entry.clone(), read(&entry)?.copies));
                pass.waiting.push_back(entry);
            }
            passes.push(pass);
        }
        Ok(passes)
    }

    fn advance(&mut self, mut passes: Vec<Pass>) -> Result<()> {
        let (mut rows, mut stretches) = (Vec::new(), Vec::new());
        for pass in &passes {
            let start = rows.len();
            for entry in &pass.rows {
                rows.push(read(entry).map(|stored| (stored.order, stored.row))?);
            }
            stretches.push(Stretch {
                rows: start..rows.len(),
                wanted: start + pass.done..rows.len(),
                is_complete: pass.from.is_none(),
                carry: pass.carry.clone(),
            });
        }
        let (_, results) = self.kernel.evaluate(&rows, &mut stretches)?;
        let results =
            self.results.encode(&results, stretches.iter().map(|stretch| stretch.wanted.len()).sum())?;
        let mut results = results.iter().flatten();
        for (pass, stretch) in passes.iter_mut().zip(stretches) {
            pass.results.extend(results.by_ref().take(stretch.wanted.len()).map(<[u8]>::to_vec));
            pass.rows.drain(..pass.rows.len() - stretch.rows.len());
            (pass.done, pass.carry) = (stretch.wanted.end - stretch.rows.start, stretch.carry);
            self.settle(pass)?;
        }
        self.open = passes.pop().filter(|pass| pass.from.is_some());
        self.rows.account();
        Ok(())
    }

    /// Emits and stores what has changed for the entries that have all their results.
    fn settle(&mut self, pass: &mut Pass) -> Result<()> {
        while let Some(entry) = pass.waiting.front() {
            let Stored { order, row, copies, emitted } = read(entry)?;
            if copies > pass.results.len() {
                break;
            }
            let (mut old, mut new, mut saved) = (emitted, pass.results.drain(..copies), Vec::new());
            while !old.is_empty() || new.len() > 0 {
                let (before, after) =
                    ((!old.is_empty()).then(|| take_piece(&mut old)).transpose()?, new.next());
                after.iter().for_each(|after| put_piece(&mut saved, after));
                let [before, after] =
                    [before, after.as_deref()].map(|results| results.map(|results| [row, results]));
                self.changes.replace(before.as_ref().map(|row| &row[..]), after.as_ref().map(|row| &row[..]));
            }
            if copies == 0 {
                self.rows.remove(&pass.key, entry.sort())?;
            } else if saved != emitted {
                self.rows.put(&pass.key, entry.sort(), &value(order, copies, &saved))?;
            }
            pass.waiting.pop_front();
        }
        Ok(())
    }
}

impl Operator for UpdatingOver {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let (keys, orders) = (chunk.columns()[0].as_binary::<i32>(), chunk.columns()[1].as_binary::<i32>());
        let values = self.kernel.values.encode(&chunk.columns()[2..], chunk.len())?;
        for row in 0..chunk.len() {
            let (key, order) = (keys.value(row), orders.value(row));
            let sort = [order, values.value(row)].concat();
            let entry = self.rows.get(key, &sort)?;
            let (copies, emitted) = entry
                .as_ref()
                .map(read)
                .transpose()?
                .map_or((0, &[][..]), |stored| (stored.copies, stored.emitted));
            let Some(copies) = copies.checked_add_signed(chunk.kind(row).sign() as isize) else {
                self.unmatched.count(1);
                continue;
            };
            self.rows.put(key, &sort, &value(order, copies, emitted))?;
            if !self.touched.contains(key) {
                self.touched.insert(key.into());
                self.touched_bytes += key.len() + KEY_OVERHEAD_BYTES;
                self.expiry.touch(key, &[])?;
            }
        }
        self.rows.account();
        self.memory.resize(self.touched_bytes);
        Ok(())
    }

    fn on_barrier(&mut self) -> Result<()> {
        self.due = std::mem::take(&mut self.touched).into_iter().collect();
        // The same input gives the same order of output, which a seed needs to replay.
        self.due.sort_unstable();
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if !self.changes.is_empty() {
            return self.changes.next();
        }
        let passes = self.load()?;
        if passes.is_empty() { Ok(None) } else { self.advance(passes).map(|()| Some(Output::nothing())) }
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.touched_bytes = 0;
        self.memory.resize(0);
        self.expiry.commit_with(&mut self.rows, checkpoint)
    }
}
