//! MIN and MAX over input that never retracts. The state is the one best value, or NULL,
//! widened to BIGINT, DOUBLE, a decimal or a string. NaN is the greatest float.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, ArrowPrimitiveType, AsArray, PrimitiveArray, StringViewArray,
};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};

use super::accumulator::{Accumulator, Selection, next_column};
use super::{Call, Function, Slot};
use crate::Result;

pub(super) fn create(call: &Call, input: &DataType) -> Option<Box<dyn Accumulator>> {
    use DataType::*;
    fn boxed<B: Best + 'static>(call: &Call, wide: DataType) -> Option<Box<dyn Accumulator>> {
        let better = if matches!(call.function, Function::Min) { Ordering::Less } else { Ordering::Greater };
        Some(Box::new(Extreme { best: B::default(), better, wide, output: call.output.clone() }))
    }
    match input {
        Boolean | Int8 | Int16 | Int32 | Int64 | UInt8 | UInt16 | UInt32 | Date32 | Time64(_)
        | Timestamp(..) | Duration(_) => boxed::<Numbers<Int64Type>>(call, Int64),
        Float32 | Float64 => boxed::<Numbers<Float64Type>>(call, Float64),
        Decimal128(..) => boxed::<Numbers<Decimal128Type>>(call, input.clone()),
        Utf8 | LargeUtf8 | Utf8View => boxed::<Texts>(call, Utf8View),
        _ => None,
    }
}

/// The best value so far of each group.
trait Best: Default + Send {
    fn resize(&mut self, groups: usize);
    fn clear(&mut self, slot: usize);
    fn offer(&mut self, rows: Selection<'_>, values: &dyn Array, better: Ordering);
    fn values(&self, slots: &[Slot], wide: &DataType) -> ArrayRef;
    fn size_bytes(&self) -> usize;
}

struct Extreme<B> {
    best: B,
    better: Ordering,
    wide: DataType,
    output: DataType,
}

impl<B: Best> Accumulator for Extreme<B> {
    fn resize(&mut self, groups: usize) {
        self.best.resize(groups);
    }

    fn update(&mut self, rows: Selection<'_>, values: &[ArrayRef]) -> Result<()> {
        let mut values = cast(&values[0], &self.wide)?;
        if let Some(floats) = values.as_primitive_opt::<Float64Type>() {
            // The total order puts a NaN with its sign bit set first.
            values = Arc::new(
                floats.unary::<_, Float64Type>(|value| if value.is_nan() { value.abs() } else { value }),
            );
        }
        self.best.offer(rows, &values, self.better);
        Ok(())
    }

    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()> {
        let values = next_column(state)?;
        self.best.offer(
            Selection { slots, mask: values.nulls().map(NullBuffer::inner), retracts: false },
            values,
            self.better,
        );
        Ok(())
    }

    fn clear(&mut self, slot: usize) {
        self.best.clear(slot);
    }

    fn state(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.best.values(slots, &self.wide)])
    }

    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef> {
        Ok(cast(&self.best.values(slots, &self.wide), &self.output)?)
    }

    fn size_bytes(&self) -> usize {
        self.best.size_bytes()
    }
}

struct Numbers<T: ArrowPrimitiveType>(Vec<Option<T::Native>>);

impl<T: ArrowPrimitiveType> Default for Numbers<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: ArrowPrimitiveType> Best for Numbers<T> {
    fn resize(&mut self, groups: usize) {
        self.0.resize(groups, None);
    }

    fn clear(&mut self, slot: usize) {
        self.0[slot] = None;
    }

    fn offer(&mut self, rows: Selection<'_>, values: &dyn Array, better: Ordering) {
        let values = &values.as_primitive::<T>().values()[..];
        rows.for_each(|row, slot| {
            if self.0[slot].is_none_or(|best| values[row].compare(best) == better) {
                self.0[slot] = Some(values[row]);
            }
        });
    }

    fn values(&self, slots: &[Slot], wide: &DataType) -> ArrayRef {
        Arc::new(
            slots
                .iter()
                .map(|&slot| self.0[slot as usize])
                .collect::<PrimitiveArray<T>>()
                .with_data_type(wide.clone()),
        )
    }

    fn size_bytes(&self) -> usize {
        self.0.capacity() * size_of::<Option<T::Native>>()
    }
}

/// Owned copies: a kept view would pin the whole block that it was read from.
#[derive(Default)]
struct Texts {
    best: Vec<Option<Box<str>>>,
    text_bytes: usize,
}

impl Best for Texts {
    fn resize(&mut self, groups: usize) {
        self.best.resize(groups, None);
    }

    fn clear(&mut self, slot: usize) {
        self.text_bytes -= self.best[slot].take().map_or(0, |old| old.len());
    }

    fn offer(&mut self, rows: Selection<'_>, values: &dyn Array, better: Ordering) {
        let values = values.as_string_view();
        rows.for_each(|row, slot| {
            let value = values.value(row);
            if self.best[slot].as_deref().is_none_or(|best| value.cmp(best) == better) {
                self.text_bytes += value.len();
                self.text_bytes -= self.best[slot].replace(value.into()).map_or(0, |old| old.len());
            }
        });
    }

    fn values(&self, slots: &[Slot], _: &DataType) -> ArrayRef {
        Arc::new(slots.iter().map(|&slot| self.best[slot as usize].as_deref()).collect::<StringViewArray>())
    }

    fn size_bytes(&self) -> usize {
        self.best.capacity() * size_of::<Option<Box<str>>>() + self.text_bytes
    }
}
