//! The stored rows that a slice of a probe met. Many of its rows meet the same one, which is copied and decoded once.

use arrow::array::{ArrayRef, UInt32Array};

use crate::Result;
use crate::operator::changes::take_rows;
use crate::state::{RowCodec, same};

const RECENT_ROWS: usize = 256;

pub(super) struct Gathered {
    bytes: Vec<u8>,
    /// Row i is between offsets i and i + 1.
    offsets: Vec<usize>,
    /// For each pair, its row.
    pairs: Vec<u32>,
    /// By a hash of where it was stored, a row that was met.
    recent: [u32; RECENT_ROWS],
}

impl Default for Gathered {
    fn default() -> Self {
        Self { bytes: Vec::new(), offsets: vec![0], pairs: Vec::new(), recent: [0; RECENT_ROWS] }
    }
}

impl Gathered {
    #[inline]
    pub(super) fn add(&mut self, row: &[u8]) {
        let hash = (row.as_ptr().addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let recent = &mut self.recent[(hash >> (u64::BITS - RECENT_ROWS.ilog2())) as usize];
        // An address can come to hold another row, so the bytes decide.
        let known = self.offsets[*recent as usize..].first_chunk();
        if known.is_none_or(|&[start, end]| !same(&self.bytes[start..end], row)) {
            *recent = self.offsets.len() as u32 - 1;
            self.bytes.extend_from_slice(row);
            self.offsets.push(self.bytes.len());
        }
        self.pairs.push(*recent);
    }

    /// Columns with a row for each pair.
    pub(super) fn decode(self, codec: &RowCodec) -> Result<Vec<ArrayRef>> {
        let columns = codec.decode(self.offsets.windows(2).map(|ends| &self.bytes[ends[0]..ends[1]]))?;
        match self.offsets.len() > self.pairs.len() {
            true => Ok(columns),
            false => take_rows(&columns, &UInt32Array::from(self.pairs)),
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::AsArray;
    use arrow::datatypes::{DataType, Int64Type};

    use super::*;
    use crate::message::EventTime;
    use crate::state::encode_time;

    #[test]
    fn each_pair_gets_its_row_even_if_an_address_is_used_again() {
        let (mut rng, mut gathered) = (fastrand::Rng::with_seed(1), Gathered::default());
        let (numbers, mut places) = (Vec::from_iter((0..1000).map(|_| rng.i64(0..6))), [[0; 9]; 3]);
        for &number in &numbers {
            let place = &mut places[number as usize % 3];
            *place = encode_time(EventTime(number));
            gathered.add(place);
        }
        assert!(gathered.offsets.len() < numbers.len());
        let columns = gathered.decode(&RowCodec::for_values(&[DataType::Int64]).unwrap()).unwrap();
        assert_eq!(columns[0].as_primitive::<Int64Type>().values(), &numbers);
    }
}
