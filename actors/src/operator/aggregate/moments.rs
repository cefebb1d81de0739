//! Variances, and sums of floats that can be retracted.
//!
//! Sums are kept in two doubles each, about 32 digits, so a large value that comes and goes leaves the
//! small ones as they were. Infinities and NaNs are counted apart, since no subtraction removes them.

use std::ops::{Add, Mul, Neg};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, Int64Array};
use arrow::datatypes::{DataType, Float64Type, Int64Type};

use super::accumulator::{Accumulator, Selection, next_column};
use super::{Call, Function, Slot};
use crate::Result;

pub(super) fn create(call: &Call, input: &DataType) -> Option<Box<dyn Accumulator>> {
    let accumulator = Moments { function: call.function.clone(), groups: Vec::new() };
    (*input == DataType::Float64 && call.output == DataType::Float64).then(|| Box::new(accumulator) as _)
}

/// A rounded number, and what the rounding lost.
#[derive(Clone, Copy, Default)]
struct Wide(f64, f64);

impl Wide {
    fn of_sum(a: f64, b: f64) -> Self {
        let sum = a + b;
        let part = sum - a;
        Self(sum, if sum.is_finite() { (a - (sum - part)) + (b - part) } else { 0.0 })
    }
}

impl Add for Wide {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let (high, low) = (Self::of_sum(self.0, other.0), Self::of_sum(self.1, other.1));
        let sum = Self::of_sum(high.0, high.1 + low.0);
        Self::of_sum(sum.0, sum.1 + low.1)
    }
}

impl Mul for Wide {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let product = self.0 * other.0;
        Self::of_sum(product, self.0.mul_add(other.0, -product) + (self.0 * other.1 + self.1 * other.0))
    }
}

impl Neg for Wide {
    type Output = Self;

    fn neg(self) -> Self {
        Self(-self.0, -self.1)
    }
}

#[derive(Clone, Copy, Default)]
struct Group {
    /// The finite values, those that are infinitely high, and those that are infinitely low. A NaN is both of those.
    counts: [i64; 3],
    /// Of the finite values, and of their squares.
    sums: [Wide; 2],
}

struct Moments {
    function: Function,
    groups: Vec<Group>,
}

impl Moments {
    fn result(&self, Group { counts: [finite, high, low], sums: [sum, squares] }: Group) -> Option<f64> {
        let count = finite as f64;
        let infinite = if high > 0 { f64::INFINITY } else { 0.0 } - if low > 0 { f64::INFINITY } else { 0.0 };
        match self.function {
            Function::Variance { .. } if infinite != 0.0 => Some(f64::NAN),
            Function::Variance { sample, root } => {
                let spread = (Wide(count, 0.0) * squares + -(sum * sum)).0;
                // What is left of equal values is rounding.
                let spread = if spread < count * squares.0 * 1e-29 { 0.0 } else { spread };
                let variance = spread / count / (count - f64::from(u8::from(sample)));
                (finite > i64::from(sample)).then(|| if root { variance.sqrt() } else { variance })
            }
            _ if infinite != 0.0 => Some(infinite),
            Function::Avg => (finite > 0).then(|| sum.0 / count),
            _ => (finite > 0).then_some(sum.0),
        }
    }
}

impl Accumulator for Moments {
    fn resize(&mut self, groups: usize) {
        self.groups.resize(groups, Group::default());
    }

    fn update(&mut self, rows: Selection<'_>, values: &[ArrayRef]) -> Result<()> {
        let (values, sign) = (values[0].as_primitive::<Float64Type>().values(), rows.sign());
        let squares = matches!(self.function, Function::Variance { .. });
        rows.for_each(|row, slot| {
            let (value, Group { counts, sums }) = (values[row], &mut self.groups[slot]);
            if if squares { value * value } else { value }.is_finite() {
                let signed = Wide(value * sign as f64, 0.0);
                counts[0] += sign;
                sums[0] = sums[0] + signed;
                sums[1] = if squares { sums[1] + signed * Wide(value, 0.0) } else { sums[1] };
            } else {
                counts[1] += if value < 0.0 { 0 } else { sign };
                counts[2] += if value > 0.0 { 0 } else { sign };
            }
        });
        Ok(())
    }

    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()> {
        for part in 0..3 {
            for (&slot, count) in slots.iter().zip(next_column(state)?.as_primitive::<Int64Type>().values()) {
                self.groups[slot as usize].counts[part] += count;
            }
        }
        for part in 0..2 {
            let [high, low] =
                [next_column(state)?, next_column(state)?].map(|column| column.as_primitive::<Float64Type>());
            for (row, &slot) in slots.iter().enumerate() {
                let sum = &mut self.groups[slot as usize].sums[part];
                *sum = *sum + Wide(high.value(row), low.value(row));
            }
        }
        Ok(())
    }

    fn clear(&mut self, slot: usize) {
        self.groups[slot] = Group::default();
    }

    fn state(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>> {
        let groups = || slots.iter().map(|&slot| &self.groups[slot as usize]);
        let counts = (0..3).map(|part| {
            Arc::new(Int64Array::from_iter_values(groups().map(|group| group.counts[part]))) as _
        });
        let half = |sum: Wide, part: usize| if part.is_multiple_of(2) { sum.0 } else { sum.1 };
        let sums = (0..4).map(|part| {
            Arc::new(Float64Array::from_iter_values(groups().map(|group| half(group.sums[part / 2], part))))
                as _
        });
        Ok(counts.chain(sums).collect())
    }

    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef> {
        Ok(Arc::new(
            slots.iter().map(|&slot| self.result(self.groups[slot as usize])).collect::<Float64Array>(),
        ))
    }

    fn size_bytes(&self) -> usize {
        self.groups.capacity() * size_of::<Group>()
    }
}
