//! Accumulators that keep encoded values: the first or the last, or all of them.
//!
//! A saved value is two pieces, each after its length: its sort key, and its row of arguments.

use std::fmt::Debug;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray};
use hashbrown::HashSet;

use super::accumulator::{Accumulator, Accumulators};
use super::{Call, Fold, Folder, Function};
use crate::Result;
use crate::state::{RowCodec, put_piece, take_piece};

const SET_ENTRY_BYTES: usize = 48;

/// A function of all of a group's values.
pub trait Reduce: Debug + Send + Sync {
    /// The result for each of `groups`, which are rows of the `arguments`.
    fn reduce(&self, arguments: &[ArrayRef], groups: &[Range<usize>]) -> Result<ArrayRef>;
    /// Whether the result depends on the order of the values.
    fn is_ordered(&self) -> bool;
}

/// Each row's arguments, and its sort key if there is one.
struct Encoded(BinaryArray, Option<BinaryArray>);

impl Encoded {
    fn new(codec: &RowCodec, width: usize, values: &[ArrayRef]) -> Result<Self> {
        let rows = values.first().map_or(0, |column| column.len());
        Ok(Self(codec.encode(values, rows)?, values.get(width).map(|orders| orders.as_binary().clone())))
    }

    fn get(&self, row: usize) -> (&[u8], &[u8]) {
        (self.1.as_ref().map_or(&[], |orders| orders.value(row)), self.0.value(row))
    }
}

fn put(out: &mut Vec<u8>, (order, row): (&[u8], &[u8])) {
    put_piece(out, order);
    put_piece(out, row);
}

fn take<'a>(saved: &mut &'a [u8]) -> Result<(&'a [u8], &'a [u8])> {
    Ok((take_piece(saved)?, take_piece(saved)?))
}

pub(super) fn one(call: &Call) -> Result<Box<dyn Accumulator>> {
    let codec = RowCodec::for_values(std::slice::from_ref(&call.output))?;
    Ok(Folder::new(One { codec, is_last: matches!(call.function, Function::Last) }).create())
}

/// Holds a result that was worked out elsewhere.
pub(super) fn latest_result(call: &Call) -> Result<Box<dyn Accumulator>> {
    one(&Call { function: Function::Last, ..call.clone() })
}

struct One {
    codec: RowCodec,
    is_last: bool,
}

impl One {
    fn offer(&self, state: &mut Vec<u8>, value: (&[u8], &[u8])) -> Result<()> {
        if state.is_empty() || (value.0 >= take(&mut &state[..])?.0) == self.is_last {
            state.clear();
            put(state, value);
        }
        Ok(())
    }
}

impl Fold for One {
    type State = Vec<u8>;
    type Rows = Encoded;

    fn prepare(&self, values: &[ArrayRef], _: &dyn Fn(usize) -> bool) -> Result<Encoded> {
        Encoded::new(&self.codec, 1, values)
    }

    fn add(&self, state: &mut Vec<u8>, rows: &mut Encoded, row: usize) -> Result<()> {
        self.offer(state, rows.get(row))
    }

    fn merge(&self, state: &mut Vec<u8>, mut saved: &[u8]) -> Result<()> {
        if saved.is_empty() { Ok(()) } else { self.offer(state, take(&mut saved)?) }
    }

    fn save(&self, state: &Vec<u8>, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(state);
        Ok(())
    }

    fn finish(&self, states: &[&Vec<u8>]) -> Result<ArrayRef> {
        let rows =
            states.iter().map(|state| Ok(if state.is_empty() { &[0][..] } else { take(&mut &state[..])?.1 }));
        Ok(self.codec.decode(rows.collect::<Result<Vec<_>>>()?)?.swap_remove(0))
    }

    fn heap_bytes(state: &Vec<u8>) -> usize {
        state.capacity()
    }
}

pub(super) fn all(call: &Call) -> Result<Box<dyn Accumulator>> {
    let (types, inner) = (call.argument_types(), call.over_arguments());
    if !inner.keeps_values() {
        inner.state_types()?;
    }
    let codec = if call.distinct { RowCodec::for_keys(&types)? } else { RowCodec::for_values(&types)? };
    Ok(Folder::new(All { codec, distinct: call.distinct, inner }).create())
}

struct All {
    codec: RowCodec,
    distinct: bool,
    inner: Call,
}

#[derive(Default)]
struct Values {
    saved: Vec<u8>,
    /// The rows, if equal ones count once.
    seen: HashSet<Box<[u8]>>,
}

impl All {
    fn offer(&self, state: &mut Values, value: (&[u8], &[u8])) {
        if !self.distinct || (!state.seen.contains(value.1) && state.seen.insert(value.1.into())) {
            put(&mut state.saved, value);
        }
    }
}

impl Fold for All {
    type State = Values;
    type Rows = Encoded;

    fn prepare(&self, values: &[ArrayRef], _: &dyn Fn(usize) -> bool) -> Result<Encoded> {
        Encoded::new(&self.codec, self.inner.arguments.len(), values)
    }

    fn add(&self, state: &mut Values, rows: &mut Encoded, row: usize) -> Result<()> {
        self.offer(state, rows.get(row));
        Ok(())
    }

    fn merge(&self, state: &mut Values, mut saved: &[u8]) -> Result<()> {
        while !saved.is_empty() {
            self.offer(state, take(&mut saved)?);
        }
        Ok(())
    }

    fn save(&self, state: &Values, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&state.saved);
        Ok(())
    }

    fn finish(&self, states: &[&Values]) -> Result<ArrayRef> {
        let (mut values, mut groups) = (Vec::new(), Vec::new());
        for state in states {
            let (start, mut saved) = (values.len(), &state.saved[..]);
            while !saved.is_empty() {
                values.push(take(&mut saved)?);
            }
            values[start..].sort_by_key(|&(order, _)| order);
            groups.push(start..values.len());
        }
        let columns = self.codec.decode(values.iter().map(|&(_, row)| row))?;
        if let Function::Reduce(reduce) = &self.inner.function {
            return reduce.reduce(&columns, &groups);
        }
        let slots = (0..).zip(&groups).flat_map(|(slot, rows)| std::iter::repeat_n(slot, rows.len()));
        let mut inner = Accumulators::new([self.inner.clone()], groups.len())?;
        inner.update(&slots.collect::<Vec<_>>(), &columns)?;
        Ok(inner.finish(&(0..groups.len() as u32).collect::<Vec<_>>())?.swap_remove(0))
    }

    fn heap_bytes(state: &Values) -> usize {
        state.saved.capacity()
            + if state.seen.is_empty() { 0 } else { state.saved.len() + state.seen.len() * SET_ENTRY_BYTES }
    }
}
