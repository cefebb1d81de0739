//! A Parquet sink's hidden file. Parquet cannot be cut back to a checkpoint's length, so the file holds Arrow IPC streams,
//! one for each chunk, until it is closed and committed.

use std::fs::{self, File};
use std::io::{BufReader, Seek};
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, TimeUnit};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tidegate_actors::message::Chunk;
use tidegate_actors::{IoContext, Result};

use crate::storage::{Blob, Version, read_at};

const MAX_ROW_GROUP_BYTES: usize = 32 << 20;

pub(super) fn parse_compression(name: &str) -> Result<Compression, String> {
    Ok(match &name.to_uppercase()[..] {
        "SNAPPY" => Compression::SNAPPY,
        "ZSTD" => Compression::ZSTD(Default::default()),
        "GZIP" => Compression::GZIP(Default::default()),
        "UNCOMPRESSED" => Compression::UNCOMPRESSED,
        _ => return Err("expected 'SNAPPY', 'ZSTD', 'GZIP' or 'UNCOMPRESSED'".to_owned()),
    })
}

/// A view would bring its whole buffer along, and Parquet has no type for seconds.
fn portable(data_type: &DataType) -> DataType {
    let field =
        |field: &FieldRef| Arc::new(field.as_ref().clone().with_data_type(portable(field.data_type())));
    match data_type {
        DataType::Utf8View => DataType::Utf8,
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
        }
        DataType::List(element) => DataType::List(field(element)),
        DataType::Map(entry, sorted) => DataType::Map(field(entry), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(field).collect()),
        other => other.clone(),
    }
}

pub(super) fn append(chunk: &Chunk, names: &[String], out: &mut Vec<u8>) -> Result<()> {
    let columns = chunk.columns().iter().map(|column| cast(column, &portable(column.data_type())));
    let columns = columns.collect::<Result<Vec<_>, _>>()?;
    let fields =
        names.iter().zip(&columns).map(|(name, column)| Field::new(name, column.data_type().clone(), true));
    let batch = RecordBatch::try_new(Arc::new(Schema::new(Vec::from_iter(fields))), columns)?;
    let mut writer = StreamWriter::try_new(out, &batch.schema())?;
    Ok(writer.write(&batch).and_then(|()| writer.finish())?)
}

fn starts_as_parquet(file: &File) -> std::io::Result<bool> {
    read_at(file, 0, 4).map(|start| start == b"PAR1")
}

pub(super) fn is_converted(path: &Path) -> Result<bool> {
    File::open(path).and_then(|file| starts_as_parquet(&file)).during("read", path)
}

/// The rows of a file that is converted.
pub(super) fn count_rows(path: &Path, version: Version) -> Result<u64> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(Blob::open(path, version).during("open", path)?);
    Ok(reader.map_err(std::io::Error::other).during("read", path)?.metadata().file_metadata().num_rows()
        as u64)
}

/// Writes the first `rows` rows of a file, converted or not, as a Parquet file at `path`. It reads nothing past them.
pub(super) fn copy_first_rows(from: File, rows: u64, path: &Path, compression: Compression) -> Result<()> {
    let write = || -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_max_row_group_bytes(Some(MAX_ROW_GROUP_BYTES));
        let file = File::create(path)?;
        let create = |schema| ArrowWriter::try_new(file, schema, Some(properties.build()));
        let mut left = rows as usize;
        let writer = if starts_as_parquet(&from)? {
            let reader = ParquetRecordBatchReaderBuilder::try_new(from)?.with_limit(left);
            let mut writer = create(Arc::clone(reader.schema()))?;
            for batch in reader.build()? {
                writer.write(&batch?)?;
            }
            writer
        } else {
            let mut staged = BufReader::new(from);
            let mut writer = create(StreamReader::try_new(&mut staged, None)?.schema())?;
            staged.rewind()?;
            while left > 0 {
                for batch in StreamReader::try_new(&mut staged, None)? {
                    let batch = batch?;
                    left = left.saturating_sub(batch.num_rows());
                    writer.write(&batch)?;
                }
            }
            writer
        };
        Ok(writer.into_inner()?.sync_all()?)
    };
    write().map_err(std::io::Error::other).during("write", path)
}

/// Puts a Parquet file of its `rows` rows in the place of the file at `path`, in one step.
pub(super) fn convert(path: &Path, rows: u64, compression: Compression) -> Result<()> {
    let draft = path.with_extension("converting");
    copy_first_rows(File::open(path).during("open", path)?, rows, &draft, compression)?;
    fs::rename(&draft, path).during("write", path)
}
