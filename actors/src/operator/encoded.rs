//! Keys and sort keys, as expressions. A keyed operator gets its key as column 0, which the shuffle hashes.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray, RecordBatch};
use arrow::buffer::OffsetBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;

use super::Expression;
use crate::Result;
use crate::state::RowCodec;

/// Values as bytes that are equal when they are. NULL equals NULL.
#[derive(Debug)]
pub struct Key {
    parts: Vec<Arc<dyn Expression>>,
    codec: RowCodec,
}

impl Key {
    /// The key of `parts`, which have `types`.
    pub fn new(parts: Vec<Arc<dyn Expression>>, types: &[DataType]) -> Result<Self> {
        Ok(Self { parts, codec: RowCodec::for_keys(types)? })
    }

    fn encode(&self, batch: &RecordBatch) -> Result<BinaryArray> {
        let columns = self.parts.iter().map(|part| part.evaluate(batch)).collect::<Result<Vec<_>>>()?;
        self.codec.encode(&columns, batch.num_rows())
    }
}

impl Expression for Key {
    fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        Ok(Arc::new(self.encode(batch)?))
    }
}

/// Values as bytes that sort as `ORDER BY` does. Each key has one value.
#[derive(Debug)]
pub struct SortKey(pub Vec<(Key, SortOptions)>);

impl Expression for SortKey {
    fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let parts =
            self.0.iter().map(|(key, order)| Ok((key.encode(batch)?, order))).collect::<Result<Vec<_>>>()?;
        let mut bytes = Vec::with_capacity(parts.iter().map(|(part, _)| part.get_buffer_memory_size()).sum());
        let lengths: Vec<usize> = (0..batch.num_rows())
            .map(|row| {
                let before = bytes.len();
                for (part, order) in &parts {
                    match part.value(row) {
                        [0] => bytes.push(if order.nulls_first { 0 } else { 0xff }),
                        value if order.descending => bytes.extend(value.iter().map(|byte| !byte)),
                        value => bytes.extend_from_slice(value),
                    }
                }
                bytes.len() - before
            })
            .collect();
        Ok(Arc::new(BinaryArray::try_new(OffsetBuffer::from_lengths(lengths), bytes.into(), None)?))
    }
}
