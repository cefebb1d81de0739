//! Estimates in bounded space. Neither depends on the order of its rows, or on how they were split and merged.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array};
use arrow::datatypes::{DataType, Float64Type};
use xxhash_rust::xxh3::xxh3_64;

use super::accumulator::Accumulator;
use super::{Call, Fold, Folder};
use crate::Result;
use crate::state::{RowCodec, cut_short, number_bytes, take_number};

/// HyperLogLog with this many bits of register number has a standard error of 0.8%.
const REGISTER_BITS: u32 = 14;
const REGISTERS: usize = 1 << REGISTER_BITS;
/// Up to this many hashes are kept as they are, which takes less room than the registers.
const MAX_HASHES: usize = 1024;

pub(super) fn distinct(call: &Call) -> Result<Box<dyn Accumulator>> {
    Ok(Folder::new(HyperLogLog(RowCodec::for_keys(&call.argument_types())?)).create())
}

/// Flajolet and others' estimator. It is saved as its sorted hashes or, if it has [`REGISTERS`] bytes, its registers.
struct HyperLogLog(RowCodec);

#[derive(Default)]
struct Registers {
    hashes: Vec<u64>,
    /// Empty until there are too many hashes.
    ranks: Vec<u8>,
}

impl Registers {
    fn add(&mut self, hash: u64) {
        if let Some(rank) = self.ranks.get_mut((hash >> (64 - REGISTER_BITS)) as usize) {
            *rank = (*rank).max((hash << REGISTER_BITS | 1 << (REGISTER_BITS - 1)).leading_zeros() as u8 + 1);
        } else if let Err(place) = self.hashes.binary_search(&hash) {
            self.hashes.insert(place, hash);
            if self.hashes.len() > MAX_HASHES {
                self.use_ranks();
            }
        }
    }

    fn use_ranks(&mut self) {
        self.ranks.resize(REGISTERS, 0);
        std::mem::take(&mut self.hashes).into_iter().for_each(|hash| self.add(hash));
    }

    fn estimate(&self) -> i64 {
        if self.ranks.is_empty() {
            return self.hashes.len() as i64;
        }
        // Ertl's correction for empty registers, which holds over the whole range.
        let registers = REGISTERS as f64;
        let mut empty = self.ranks.iter().filter(|&&rank| rank == 0).count() as f64 / registers;
        let mut correction = empty;
        for weight in (0..32).map(|power| 2f64.powi(power)) {
            empty *= empty;
            correction += empty * weight;
        }
        let filled: f64 = self
            .ranks
            .iter()
            .filter(|&&rank| rank > 0)
            .map(|&rank| 1.0 / (1u64 << rank.min(63)) as f64)
            .sum();
        (registers * registers / (2.0 * std::f64::consts::LN_2) / (filled + registers * correction)).round()
            as i64
    }
}

impl Fold for HyperLogLog {
    type State = Registers;
    type Rows = Vec<u64>;

    fn prepare(&self, values: &[ArrayRef], _: &dyn Fn(usize) -> bool) -> Result<Vec<u64>> {
        Ok(self.0.encode(values, values[0].len())?.iter().flatten().map(xxh3_64).collect())
    }

    fn add(&self, state: &mut Registers, hashes: &mut Vec<u64>, row: usize) -> Result<()> {
        state.add(hashes[row]);
        Ok(())
    }

    fn merge(&self, state: &mut Registers, saved: &[u8]) -> Result<()> {
        if saved.len() == REGISTERS {
            state.use_ranks();
            state.ranks.iter_mut().zip(saved).for_each(|(rank, &other)| *rank = other.max(*rank));
            return Ok(());
        }
        let (hashes, []) = saved.as_chunks() else { return Err(cut_short()) };
        hashes.iter().for_each(|&hash| state.add(u64::from_be_bytes(hash)));
        Ok(())
    }

    fn save(&self, state: &Registers, out: &mut Vec<u8>) -> Result<()> {
        out.extend(state.hashes.iter().flat_map(|hash| hash.to_be_bytes()));
        out.extend_from_slice(&state.ranks);
        Ok(())
    }

    fn finish(&self, states: &[&Registers]) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(states.iter().map(|state| state.estimate()))))
    }

    fn heap_bytes(state: &Registers) -> usize {
        state.hashes.capacity() * size_of::<u64>() + state.ranks.capacity()
    }
}

/// A bucket holds the doubles that share all but this many bits, so its middle is within 0.4% of each.
const DROPPED_BITS: u32 = 45;

pub(super) fn percentile(share: f64, input: &DataType) -> Option<Box<dyn Accumulator>> {
    (*input == DataType::Float64).then(|| Folder::new(Histogram(share)).create())
}

/// Counts in buckets of equal relative width. It is saved as pairs of a bucket and its count.
struct Histogram(f64);

/// The bucket of a value. Buckets sort as their values do, with NaN last.
fn bucket(value: f64) -> i64 {
    let magnitude = (if value.is_nan() { f64::NAN } else { value }.abs().to_bits() >> DROPPED_BITS) as i64;
    if value < 0.0 { -magnitude } else { magnitude }
}

fn middle(bucket: i64) -> f64 {
    let least = f64::from_bits(bucket.unsigned_abs() << DROPPED_BITS);
    let half = if least.is_normal() { 1 << (DROPPED_BITS - 1) } else { 0 };
    f64::from_bits(least.to_bits() | half).copysign(bucket as f64)
}

impl Fold for Histogram {
    type State = BTreeMap<i64, i64>;
    type Rows = Float64Array;

    fn prepare(&self, values: &[ArrayRef], _: &dyn Fn(usize) -> bool) -> Result<Float64Array> {
        Ok(values[0].as_primitive::<Float64Type>().clone())
    }

    fn add(&self, state: &mut Self::State, values: &mut Float64Array, row: usize) -> Result<()> {
        *state.entry(bucket(values.value(row))).or_default() += 1;
        Ok(())
    }

    fn merge(&self, state: &mut Self::State, mut saved: &[u8]) -> Result<()> {
        while !saved.is_empty() {
            let (bucket, count) = (take_number(&mut saved)?, take_number(&mut saved)?);
            *state.entry(bucket).or_default() += count;
        }
        Ok(())
    }

    fn save(&self, state: &Self::State, out: &mut Vec<u8>) -> Result<()> {
        out.extend(state.iter().flat_map(|(&bucket, &count)| [bucket, count]).flat_map(number_bytes));
        Ok(())
    }

    fn finish(&self, states: &[&Self::State]) -> Result<ArrayRef> {
        let estimate = |state: &&Self::State| {
            let mut missing = (self.0 * state.values().sum::<i64>() as f64).ceil() as i64;
            let reached = state.iter().find(|&(_, count)| {
                missing -= count;
                missing <= 0
            });
            reached.map(|(&bucket, _)| middle(bucket))
        };
        Ok(Arc::new(states.iter().map(estimate).collect::<Float64Array>()))
    }

    fn heap_bytes(state: &Self::State) -> usize {
        state.len() * 32
    }
}
