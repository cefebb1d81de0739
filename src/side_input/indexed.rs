//! Looks keys up in one version of an index.

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use hashbrown::HashSet;
use tidegate_actors::Result;
use tidegate_actors::message::Chunk;

use super::{Gathering, Shape};
use crate::connector::decoded_rows;
use crate::index::{Buckets, Hit, IndexVersion, Probe, Request, without};
use crate::mask::RowIdMask;

/// About the most that one read gives, unless one key has more.
pub(super) const READ_BYTES: u64 = 4 << 20;

/// The distinct probes of the first rows of the indexed `columns`, what to read for them, and how many rows those are.
pub(super) fn locate(buckets: &Buckets, columns: &[ArrayRef]) -> Result<(Vec<Probe>, Vec<Vec<Hit>>, usize)> {
    let (all, mut seen) = (buckets.probes(columns)?, HashSet::new());
    let is_new = |row: usize| {
        columns.iter().all(|column| column.is_valid(row)) && seen.insert(&all[row].keys.start[..])
    };
    let is_new: Vec<_> = (0..all.len()).map(is_new).collect();
    drop(seen);
    let (rows, probes): (Vec<_>, Vec<_>) =
        all.into_iter().enumerate().filter(|(row, _)| is_new[*row]).unzip();
    let (mut hits, mut bytes) = (buckets.locate(&probes)?, 0);
    let last = hits.iter().find(|hit| {
        bytes += buckets.sure_bytes(hit);
        bytes > READ_BYTES
    });
    let last = last.map_or(probes.len(), |hit| hit.probe);
    hits.retain(|hit| hit.probe <= last);
    Ok((probes, buckets.batches(hits), rows.get(last + 1).copied().unwrap_or(is_new.len())))
}

/// An index that has a side input's columns, and starts with some of its key.
pub(super) struct Indexed {
    pub(super) version: Arc<IndexVersion>,
    width: usize,
    columns: Vec<usize>,
    types: Vec<DataType>,
    /// Leaves out the rows of deleted files.
    live: RowIdMask,
}

impl Shape {
    /// The one of `versions` that serves it best, if any does.
    pub(crate) fn best_index(&self, versions: Vec<Arc<IndexVersion>>) -> Option<Arc<IndexVersion>> {
        let width = |version: &IndexVersion| self.key_width(&version.columns[..version.indexed]);
        let fitting = versions
            .into_iter()
            .filter(|version| width(version) > 0 && version.places(&self.wanted).is_some());
        fitting.min_by_key(|version| (Reverse(width(version)), version.columns.len(), version.ids.0))
    }
}

impl Indexed {
    /// `version` must serve `shape`.
    pub(super) fn new(shape: &Shape, version: Arc<IndexVersion>, deleted: Vec<u32>) -> Self {
        Self {
            width: shape.key_width(&version.columns[..version.indexed]),
            columns: version.places(&shape.wanted).unwrap_or_default(),
            types: shape.table.physical_types(),
            live: without(deleted),
            version,
        }
    }

    /// The rows of each of the first `keys`.
    pub(super) fn read(&self, shape: &Shape, keys: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
        let Self { version, width, columns, types, live } = self;
        let (probes, batches, count) =
            locate(&version.buckets, &shape.key_values(keys, &version.columns[..*width], types)?)?;
        let request = Request { probes: &probes, width: *width, columns, mask: live, wants_lineage: false };
        let (mut gathering, all) = (Gathering::new(shape, &keys[..count]), Vec::from_iter(0..columns.len()));
        for batch in batches {
            let (matches, label) = (version.buckets.read(&batch, &request)?, version.label.clone());
            let chunk = Chunk::new(matches.columns, matches.rows)?;
            gathering.add(decoded_rows(chunk, &all, &shape.connector.source.policy, move |_| {
                format!("index `{label}`")
            })?)?;
        }
        Ok(gathering.rows)
    }
}
