//! A Parquet sink's hidden file. Parquet cannot be cut back to a checkpoint's length, so the file holds Arrow IPC streams,
//! one for each chunk, until it is closed and committed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, TimeUnit};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tidegate_actors::message::Chunk;
use tidegate_actors::{IoContext, Result};

use super::identity::read_at;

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

pub(super) fn is_converted(path: &Path) -> Result<bool> {
    File::open(path).and_then(|file| read_at(&file, 0, 4)).map(|start| start == b"PAR1").during("read", path)
}

/// Puts a Parquet file of its rows in the place of the file at `path`, in one step.
pub(super) fn convert(path: &Path, compression: Compression) -> Result<()> {
    let draft = path.with_extension("converting");
    let write = || -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let mut staged = BufReader::new(File::open(path)?);
        let schema = StreamReader::try_new(File::open(path)?, None)?.schema();
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_max_row_group_bytes(Some(MAX_ROW_GROUP_BYTES));
        let mut writer = ArrowWriter::try_new(File::create(&draft)?, schema, Some(properties.build()))?;
        while !staged.fill_buf()?.is_empty() {
            for batch in StreamReader::try_new(&mut staged, None)? {
                writer.write(&batch?)?;
            }
        }
        writer.into_inner()?.sync_all()?;
        Ok(fs::rename(&draft, path)?)
    };
    write().map_err(std::io::Error::other).during("write", &draft)
}
