//! The columns that a file's path gives, and not its records: those of Hive-style folders, and `METADATA`.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, TimestampMillisecondArray};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{cast, is_null};
use tidegate_actors::message::Chunk;
use tidegate_actors::{Error, Result};

use super::{FileOptions, partition};
use crate::catalog::{Column, SqlType};
use crate::connector::metadata::{Known, key_of};
use crate::format::{Decoder, Format, repeated};
use crate::storage::Version;

pub(in crate::connector) const METADATA: [Known; 4] = [
    ("file.path", SqlType::String),
    ("file.name", SqlType::String),
    ("file.size", SqlType::BigInt),
    ("file.modification-time", SqlType::TimestampLtz(3)),
];

/// The file that a block is from.
pub(crate) struct Provider {
    pub(super) shown: String,
    pub(super) path: PathBuf,
    pub(super) version: Version,
}

/// Each wanted column, with its place among the decoded ones if records hold it.
pub(super) struct PathColumns {
    wanted: Vec<(Column, Option<usize>)>,
    /// Whether a record may leave out a column that is not declared to be in folders.
    records_are_named: bool,
}

impl PathColumns {
    /// Takes these columns out of those that `decoder` decodes.
    pub(super) fn take_from(decoder: &mut Decoder, options: &FileOptions) -> Self {
        let all = std::mem::take(&mut decoder.columns);
        let is_in_folder = |index: usize| options.partitions.iter().any(|(own, _)| *own == index);
        let held: Vec<_> =
            (0..all.len()).filter(|&index| all[index].metadata.is_none() && !is_in_folder(index)).collect();
        let place = |index: &usize| held.iter().position(|own| own == index);
        let mut decoded = 0..;
        let wanted = decoder
            .wanted
            .iter()
            .map(|index| (all[*index].clone(), place(index).and_then(|_| decoded.next())))
            .collect();
        decoder.columns = held.iter().map(|&index| all[index].clone()).collect();
        (decoder.wanted, decoder.key) =
            [&decoder.wanted, &decoder.key].map(|list| list.iter().filter_map(place).collect()).into();
        Self { wanted, records_are_named: matches!(decoder.options.format, Format::Json | Format::Parquet) }
    }

    /// Adds them to the decoded columns of a block.
    pub(super) fn complete(&self, chunk: Chunk, file: &Provider) -> Result<Chunk> {
        let (folders, rows) = (partition::values(&file.shown), chunk.len());
        if folders.is_empty() && self.wanted.iter().all(|(_, decoded)| decoded.is_some()) {
            return Ok(chunk);
        }
        let constant = |text: Option<&str>, column: &Column| {
            repeated(text, column, rows)
                .map_err(|why| Error::Input(format!("the path {}, {why}; rename its folder", file.shown)))
        };
        let values = |(column, decoded): &(Column, Option<usize>)| -> Result<ArrayRef> {
            let folder = folders.iter().rfind(|(name, _)| name.to_lowercase() == column.folded_name());
            match (decoded.map(|place| &chunk.columns()[place]), key_of(column), folder) {
                (Some(own), _, Some((_, value))) if self.records_are_named && own.null_count() > 0 => {
                    Ok(zip(&is_null(own)?, &constant(value.as_deref(), column)?, own)?)
                }
                (Some(own), ..) => Ok(Arc::clone(own)),
                (_, Some("file.path"), _) => constant(Some(&file.path.to_string_lossy()), column),
                (_, Some("file.name"), _) => constant(file.shown.rsplit('/').next(), column),
                (_, Some("file.size"), _) => {
                    Ok(Arc::new(Int64Array::from_value(file.version.bytes as i64, rows)))
                }
                (_, Some(_), _) => {
                    let millis = (file.version.modified_ns / 1_000_000) as i64;
                    Ok(cast(&TimestampMillisecondArray::from_value(millis, rows), &column.sql_type.arrow())?)
                }
                (_, None, Some((_, value))) => constant(value.as_deref(), column),
                (_, None, None) => Err(Error::Input(format!(
                    "{} is in no folder `{}=...`, and the table is PARTITIONED BY that column; move it, or leave it out with a glob in 'path'",
                    file.shown, column.name
                ))),
            }
        };
        let columns = self.wanted.iter().map(values).collect::<Result<_>>()?;
        chunk.with_columns(columns)
    }
}
