//! Reads Parquet files into a table's columns, which are found by name and widened to their declared types.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatchReader, new_null_array};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, TimeUnit};
use arrow::util::display::array_value_to_string;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type;
use tidegate_actors::catch_panic;

use super::cells::MAX_SHOWN_CHARS;
use super::widen::{find, widen, widens};
use crate::catalog::{Column, SqlType};
use crate::storage::Blob;

/// A block is about this large before it is decoded.
const BLOCK_BYTES: u64 = 8 << 20;

/// Decoded columns, and what is wrong with each row that is malformed.
pub(crate) type Decoded = (Vec<ArrayRef>, Vec<(usize, String)>);

/// The parquet crate can panic on a damaged file.
fn guarded<T>(read: impl FnOnce() -> Result<T, parquet::errors::ParquetError>) -> Result<T, String> {
    match catch_panic(|| Ok(read())) {
        Ok(read) => read.map_err(|cause| cause.to_string()),
        Err(_) => Err("its data does not match its footer".to_owned()),
    }
}

/// `field` with its INT96 leaves in microseconds. In nanoseconds, a date past 2262 would wrap around.
fn int96_as_micros(field: &FieldRef, leaves: &mut impl Iterator<Item = Type>) -> FieldRef {
    use DataType::*;
    let data_type = match field.data_type() {
        Struct(fields) => Struct(fields.iter().map(|field| int96_as_micros(field, leaves)).collect()),
        List(item) => List(int96_as_micros(item, leaves)),
        LargeList(item) => LargeList(int96_as_micros(item, leaves)),
        FixedSizeList(item, size) => FixedSizeList(int96_as_micros(item, leaves), *size),
        Map(entry, sorted) => Map(int96_as_micros(entry, leaves), *sorted),
        leaf => match (leaves.next(), leaf) {
            (Some(Type::INT96), Timestamp(TimeUnit::Nanosecond, zone)) => {
                Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            _ => leaf.clone(),
        },
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

/// A file's footer.
pub(crate) struct Footer(ArrowReaderMetadata);

impl Footer {
    pub(crate) fn read(file: &Blob) -> Result<Self, String> {
        guarded(|| {
            let footer = ArrowReaderMetadata::load(file, Default::default())?;
            let mut leaves = footer.parquet_schema().columns().iter().map(|leaf| leaf.physical_type());
            let fields = Fields::from_iter(
                footer.schema().fields().iter().map(|field| int96_as_micros(field, &mut leaves)),
            );
            if fields == *footer.schema().fields() {
                return Ok(Self(footer));
            }
            let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
            ArrowReaderMetadata::try_new(Arc::clone(footer.metadata()), options).map(Self)
        })
    }

    /// Its columns of the types that a table can have.
    pub(crate) fn columns(&self) -> Vec<Column> {
        let column = |field: &FieldRef| {
            let sql_type = match field.data_type() {
                DataType::Dictionary(_, values) => SqlType::holding(values),
                DataType::FixedSizeBinary(_) => Some(SqlType::Bytes),
                DataType::Date64 => Some(SqlType::Date),
                &DataType::Decimal32(precision, scale) | &DataType::Decimal64(precision, scale) => {
                    Some(SqlType::Decimal(precision, scale))
                }
                other => SqlType::holding(other),
            };
            if sql_type.is_none() {
                tracing::warn!(
                    "column `{}` is left out, since no type holds a {}",
                    field.name(),
                    field.data_type()
                );
            }
            Some(Column::new(field.name(), sql_type?))
        };
        self.0.schema().fields().iter().filter_map(column).collect()
    }

    fn group_rows(&self) -> impl Iterator<Item = u64> {
        self.0.metadata().row_groups().iter().map(|group| group.num_rows().max(0) as u64)
    }

    pub(crate) fn rows(&self) -> u64 {
        self.group_rows().fold(0, u64::saturating_add)
    }

    /// The row group of a row, and that group's rows.
    fn group_of(&self, row: u64) -> Option<(usize, Range<u64>)> {
        let spans = self.group_rows().scan(0u64, |end, rows| {
            let start = std::mem::replace(end, end.saturating_add(rows));
            Some(start..*end)
        });
        spans.enumerate().find(|(_, span)| span.contains(&row))
    }

    /// Up to `max_rows` rows from `start` that can be decoded together.
    pub(crate) fn block(&self, start: u64, max_rows: u64) -> Range<u64> {
        let Some((group, span)) = self.group_of(start) else { return start..start };
        let row_bytes =
            self.0.metadata().row_group(group).total_byte_size().max(0) as u64 / (span.end - span.start);
        start..span.end.min(start + (BLOCK_BYTES / row_bytes.max(1)).clamp(1, max_rows))
    }

    /// For each of the `wanted` ones of a table's `columns`, the file's column, if it has one.
    fn matches(&self, columns: &[Column], wanted: &[usize]) -> Result<Vec<Option<usize>>, String> {
        let fields = self.0.schema().fields();
        if columns.iter().all(|column| find(fields, &column.name).is_none()) {
            let names: Vec<_> = fields.iter().map(|field| &field.name()[..]).collect();
            return Err(format!("it has none of the table's columns; its own are {}", names.join(", ")));
        }
        let matched = wanted.iter().map(|&index| &columns[index]).map(|column| match find(fields, &column.name) {
            Some(at) if !widens(fields[at].data_type(), &column.sql_type.arrow()) => Err(format!(
                "column `{0}` is {1} here, which does not widen to {2}; declare it as {1}, and CAST it in the query",
                column.name,
                match fields[at].data_type() {
                    DataType::FixedSizeBinary(_) => SqlType::Bytes.to_string(),
                    own => SqlType::name_of(own),
                },
                column.sql_type
            )),
            found => Ok(found),
        });
        matched.collect()
    }

    /// The `wanted` columns of a [block](Self::block). One that the file lacks is NULL.
    pub(crate) fn decode(
        &self,
        file: Blob,
        block: Range<u64>,
        columns: &[Column],
        wanted: &[usize],
    ) -> Result<Decoded, String> {
        let (matches, rows) = (self.matches(columns, wanted)?, (block.end - block.start) as usize);
        let mut roots: Vec<_> = matches.iter().flatten().copied().collect();
        roots.sort_unstable();
        roots.dedup();
        let (group, span) = self.group_of(block.start).ok_or("it has fewer rows than it had")?;
        let batch = guarded(|| {
            let reader = ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.0.clone())
                .with_projection(ProjectionMask::roots(self.0.parquet_schema(), roots.iter().copied()))
                .with_row_groups(vec![group])
                .with_offset((block.start - span.start) as usize)
                .with_limit(rows)
                .with_batch_size(rows)
                .build()?;
            let (schema, mut batches) = (reader.schema(), reader.collect::<Result<Vec<_>, _>>()?);
            Ok(if batches.len() == 1 { batches.remove(0) } else { concat_batches(&schema, &batches)? })
        });
        let batch = batch
            .and_then(
                |batch| if batch.num_rows() == rows { Ok(batch) } else { Err("rows are missing".to_owned()) },
            )
            .map_err(|why| format!("it is damaged ({why}); write it again"))?;
        let (mut arrays, mut faults) = (Vec::new(), Vec::new());
        for (column, found) in wanted.iter().map(|&index| &columns[index]).zip(matches) {
            let (name, to) = (&column.name, column.sql_type.arrow());
            let own = found.and_then(|root| roots.binary_search(&root).ok()).map(|at| batch.column(at));
            let (values, unfit) = match own {
                Some(own) => widen(own, &to).map_err(|cause| format!("column `{name}`: {cause}"))?,
                None => (new_null_array(&to, rows), Vec::new()),
            };
            let remedy = if column.sql_type.is_timestamp() { "a lower precision" } else { "a wider type" };
            faults.extend(unfit.into_iter().map(|row| {
                let value = own.and_then(|own| array_value_to_string(own, row).ok()).unwrap_or_default();
                let value = String::from_iter(value.chars().take(MAX_SHOWN_CHARS));
                (row, format!("column `{name}`: {value} does not fit {}; declare {remedy}", column.sql_type))
            }));
            if !column.nullable && values.null_count() > 0 {
                let nulls = (0..rows).filter(|&row| values.is_null(row));
                faults.extend(
                    nulls.map(|row| (row, format!("column `{name}`: it is NULL, and declared NOT NULL"))),
                );
            }
            arrays.push(values);
        }
        faults.sort_by_key(|&(row, _)| row);
        faults.dedup_by_key(|&mut (row, _)| row);
        Ok((arrays, faults))
    }
}
