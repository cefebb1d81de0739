//! SUM and AVG. The state is (sum, count of values).
//!
//! Integers and decimals are summed in 128 bits and checked only when a result is made, so whether
//! a sum overflows does not depend on the order of its rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, Float64Type, Int64Type, i256};

use super::accumulator::{Accumulator, Count, Selection, next_column};
use super::{Call, Function, Slot};
use crate::{Error, Result};

pub(super) fn create(call: &Call, input: &DataType) -> Option<Box<dyn Accumulator>> {
    let (call, counts) = (call.clone(), Count::default());
    match (input, &call.output, &call.function) {
        (DataType::Float64, DataType::Float64, _) => {
            Some(Box::new(FloatSum { call, sums: Vec::new(), counts }))
        }
        (DataType::Int64, DataType::Int64, Function::Sum) => {
            Some(Box::new(ExactSum { call, scale: 0, sums: Vec::new(), counts }))
        }
        (&DataType::Decimal128(_, scale), &DataType::Decimal128(_, output_scale), _)
            if output_scale >= scale =>
        {
            Some(Box::new(ExactSum { call, scale, sums: Vec::new(), counts }))
        }
        _ => None,
    }
}

/// A sum as a BIGINT, or the error that names the aggregate `name`.
pub fn fit_bigint(sum: i128, name: &str) -> Result<i64> {
    i64::try_from(sum).map_err(|_| {
        Error::Input(format!("{name} overflows: {sum} is not a BIGINT; CAST its argument to DECIMAL(38, 0)"))
    })
}

/// `sum / count` with `extra_digits` more decimal places, rounded half away from zero as in Flink.
pub fn decimal_mean(sum: i128, count: i64, extra_digits: u32) -> Option<i128> {
    let scaled = i256::from_i128(sum).checked_mul(i256::from_i128(10).checked_pow(extra_digits)?)?;
    let half = i256::from_i128(i128::from(count / 2) * sum.signum());
    scaled.checked_add(half)?.checked_div(i256::from(count))?.to_i128()
}

struct ExactSum {
    call: Call,
    scale: i8,
    sums: Vec<i128>,
    counts: Count,
}

impl ExactSum {
    fn overflow(&self) -> Error {
        Error::Input(format!("{} overflows its DECIMAL result; CAST its argument to DOUBLE", self.call.name))
    }

    fn add(&mut self, rows: Selection<'_>, values: &[i128]) -> Result<()> {
        let mut overflowed = false;
        rows.for_each(|row, slot| {
            let change = if rows.retracts { i128::overflowing_sub } else { i128::overflowing_add };
            let (sum, wrapped) = change(self.sums[slot], values[row]);
            self.sums[slot] = sum;
            overflowed |= wrapped;
        });
        if overflowed { Err(self.overflow()) } else { Ok(()) }
    }
}

impl Accumulator for ExactSum {
    fn resize(&mut self, groups: usize) {
        self.sums.resize(groups, 0);
        self.counts.resize(groups);
    }

    fn update(&mut self, rows: Selection<'_>, values: &[ArrayRef]) -> Result<()> {
        let values = &values[0];
        match values.as_primitive_opt::<Int64Type>().map(|integers| &integers.values()[..]) {
            Some(integers) if rows.retracts => {
                rows.for_each(|row, slot| self.sums[slot] -= i128::from(integers[row]))
            }
            Some(integers) => rows.for_each(|row, slot| self.sums[slot] += i128::from(integers[row])),
            None => self.add(rows, values.as_primitive::<Decimal128Type>().values())?,
        }
        self.counts.update(rows, &[])
    }

    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()> {
        self.add(Selection::all(slots), next_column(state)?.as_primitive::<Decimal128Type>().values())?;
        self.counts.merge(slots, state)
    }

    fn clear(&mut self, slot: usize) {
        (self.sums[slot], self.counts.0[slot]) = Default::default();
    }

    fn state(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>> {
        let sums = Decimal128Array::from_iter_values(slots.iter().map(|&slot| self.sums[slot as usize]));
        let sums: ArrayRef = Arc::new(sums.with_data_type(DataType::Decimal128(38, self.scale)));
        Ok(vec![sums, self.counts.column(slots)])
    }

    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef> {
        let totals = slots.iter().map(|&slot| {
            Some((self.sums[slot as usize], self.counts.0[slot as usize])).filter(|&(_, count)| count > 0)
        });
        let DataType::Decimal128(precision, scale) = self.call.output else {
            let sums = totals.map(|total| total.map(|(sum, _)| fit_bigint(sum, &self.call.name)).transpose());
            return Ok(Arc::new(sums.collect::<Result<Int64Array>>()?));
        };
        let result = |(sum, count)| {
            let divisor = if matches!(self.call.function, Function::Avg) { count } else { 1 };
            let value = if divisor == 1 && scale == self.scale {
                Some(sum)
            } else {
                decimal_mean(sum, divisor, (scale - self.scale) as u32)
            };
            value
                .filter(|&value| Decimal128Type::is_valid_decimal_precision(value, precision))
                .ok_or_else(|| self.overflow())
        };
        let results =
            totals.map(|total| total.map(result).transpose()).collect::<Result<Decimal128Array>>()?;
        Ok(Arc::new(results.with_data_type(self.call.output.clone())))
    }

    fn size_bytes(&self) -> usize {
        self.sums.capacity() * size_of::<i128>() + self.counts.size_bytes()
    }
}

struct FloatSum {
    call: Call,
    sums: Vec<f64>,
    counts: Count,
}

impl FloatSum {
    fn add(&mut self, rows: Selection<'_>, values: &ArrayRef) -> Result<()> {
        let values = cast(values, &DataType::Float64)?;
        let values = &values.as_primitive::<Float64Type>().values()[..];
        rows.for_each(|row, slot| self.sums[slot] += values[row]);
        Ok(())
    }
}

impl Accumulator for FloatSum {
    fn resize(&mut self, groups: usize) {
        self.sums.resize(groups, 0.0);
        self.counts.resize(groups);
    }

    fn update(&mut self, rows: Selection<'_>, values: &[ArrayRef]) -> Result<()> {
        self.add(rows, &values[0])?;
        self.counts.update(rows, &[])
    }

    fn merge(&mut self, slots: &[Slot], state: &mut &[ArrayRef]) -> Result<()> {
        self.add(Selection::all(slots), next_column(state)?)?;
        self.counts.merge(slots, state)
    }

    fn clear(&mut self, slot: usize) {
        (self.sums[slot], self.counts.0[slot]) = Default::default();
    }

    fn state(&self, slots: &[Slot]) -> Result<Vec<ArrayRef>> {
        let sums: ArrayRef =
            Arc::new(Float64Array::from_iter_values(slots.iter().map(|&slot| self.sums[slot as usize])));
        Ok(vec![sums, self.counts.column(slots)])
    }

    fn finish(&self, slots: &[Slot]) -> Result<ArrayRef> {
        let result = |&slot: &Slot| {
            let (sum, count) = (self.sums[slot as usize], self.counts.0[slot as usize]);
            (count > 0)
                .then(|| if matches!(self.call.function, Function::Avg) { sum / count as f64 } else { sum })
        };
        Ok(Arc::new(slots.iter().map(result).collect::<Float64Array>()))
    }

    fn size_bytes(&self) -> usize {
        self.sums.capacity() * size_of::<f64>() + self.counts.size_bytes()
    }
}
