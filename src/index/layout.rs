//! How an index's rows are laid out: their columns, their keys and their buckets.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::ArrowSchemaConverter;
use parquet::schema::types::SchemaDescriptor;
use tidegate_actors::state::RowCodec;
use tidegate_actors::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::catalog::BucketFile;

const LINEAGE: &str = "_tidegate_lineage";

pub(super) fn internal(cause: impl std::fmt::Display) -> Error {
    Error::Internal(cause.to_string())
}

/// The Parquet file of a bucket, and its directory of pages.
pub(super) fn paths(root: &Path, folder: u32, bucket: u16) -> [PathBuf; 2] {
    ["parquet", "pages"].map(|extension| root.join(format!("{folder}/{bucket:04}.{extension}")))
}

impl BucketFile {
    pub(super) fn paths(&self, root: &Path) -> [PathBuf; 2] {
        paths(root, self.folder, self.bucket)
    }
}

pub(crate) struct Layout {
    /// The indexed columns, the included ones, and the lineage.
    pub(super) schema: SchemaRef,
    pub(super) parquet: SchemaDescriptor,
    /// For each number of first columns from 1, up to all the indexed ones.
    keys: Vec<RowCodec>,
    /// All columns but the lineage.
    pub(super) values: RowCodec,
    pub(super) buckets: u16,
}

impl Layout {
    /// The first `indexed` of `columns` are the key.
    pub(crate) fn new(columns: Vec<(String, DataType)>, indexed: usize, buckets: u16) -> Result<Self> {
        let types: Vec<_> = columns.iter().map(|(_, data_type)| data_type.clone()).collect();
        let fields = columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true));
        let schema =
            Schema::new(Vec::from_iter(fields.chain([Field::new(LINEAGE, DataType::UInt64, false)])));
        Ok(Self {
            parquet: ArrowSchemaConverter::new().convert(&schema).map_err(internal)?,
            schema: Arc::new(schema),
            keys: (1..=indexed).map(|width| RowCodec::for_keys(&types[..width])).collect::<Result<_>>()?,
            values: RowCodec::for_values(&types)?,
            buckets,
        })
    }

    pub(super) fn indexed(&self) -> usize {
        self.keys.len()
    }

    /// The place of the lineage, which is the number of other columns.
    pub(super) fn lineage(&self) -> usize {
        self.schema.fields().len() - 1
    }

    /// The keys of the first indexed `columns`. Each is how the keys of more columns start.
    pub(super) fn keys(&self, columns: &[ArrayRef]) -> Result<BinaryArray> {
        self.keys[columns.len() - 1].encode(columns, columns[0].len())
    }

    /// The bucket of an encoded value of the leading column.
    pub(super) fn bucket(&self, leading: &[u8]) -> u16 {
        (xxh3_64(leading) % u64::from(self.buckets)) as u16
    }
}
