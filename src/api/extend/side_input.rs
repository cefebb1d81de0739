//! How an operator reads its side inputs.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_actors::side_input::{Reader, Window};
use tidegate_actors::state::RowCodec;

use crate::api::convert::{chunk_of, deserialize};
use crate::catalog::Column;
use crate::error::{Result, refuse};
use crate::sql::SideColumns;

/// An operator's side inputs, at the versions of one epoch.
pub(super) struct SideInputs {
    pub(super) readers: Vec<Reader>,
    pub(super) columns: Arc<[SideColumns]>,
}

fn types(columns: &[Column]) -> Vec<DataType> {
    columns.iter().map(|column| column.sql_type.arrow()).collect()
}

impl SideInputs {
    pub(super) fn get<T: DeserializeOwned>(
        &self,
        place: usize,
        window: Window,
        key: impl Serialize,
    ) -> Result<Vec<T>> {
        let Some((reader, [keys, columns])) = self.readers.get(place).zip(self.columns.get(place)) else {
            refuse!(
                "there is no side input {place}, as the call has {}; add TABLE t PARTITION BY key to its arguments",
                self.readers.len()
            )
        };
        let keys = match &types(keys)[..] {
            _ if window.is_none() => &keys[..],
            [
                DataType::Timestamp(TimeUnit::Millisecond, _),
                DataType::Timestamp(TimeUnit::Millisecond, _),
                ..,
            ] => &keys[2..],
            _ => refuse!(
                "side input {place} has no windows; start its PARTITION BY with window_start, window_end"
            ),
        };
        let parts = if keys.is_empty() { Vec::new() } else { chunk_of(&[key], keys)?.columns().to_vec() };
        let rows = reader.get(window, RowCodec::for_keys(&types(keys))?.encode(&parts, 1)?.value(0))?;
        let values = RowCodec::for_values(&types(columns))?.decode(rows.iter())?;
        deserialize(columns.iter().map(|column| &column.name[..]), &values, 0..rows.iter().count())
    }
}
