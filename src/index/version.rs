//! One stable entry of an index, open for reading.

use std::collections::HashSet;

use super::Buckets;
use crate::catalog::{IndexContent, IndexedFile, SourceFile};
use crate::connector::Found;
use crate::mask::{RowIdMask, RowIdTreeMap};

pub(crate) struct IndexVersion {
    /// Of the index, and of the entry.
    pub(crate) ids: (u32, u32),
    pub(crate) label: String,
    /// The place of each of its columns among the table's physical ones.
    pub(crate) columns: Vec<usize>,
    /// How many of the first are indexed.
    pub(crate) indexed: usize,
    pub(crate) content: IndexContent,
    pub(crate) buckets: Buckets,
}

impl IndexVersion {
    /// How checkpoints name it.
    pub(crate) fn name(&self) -> String {
        format!("index/{}/{}", self.ids.0, self.ids.1)
    }

    /// The ids in what starts with a [name](Self::name).
    pub(super) fn parse_name(name: &[u8]) -> Option<(u32, u32)> {
        let mut ids = str::from_utf8(name).ok()?.strip_prefix("index/")?.split('/').map(|id| id.parse().ok());
        Some((ids.next()??, ids.next()??))
    }

    /// The places among its columns of some of the table's, if it has them all.
    pub(crate) fn places(&self, wanted: &[usize]) -> Option<Vec<usize>> {
        wanted.iter().map(|wanted| self.columns.iter().position(|column| column == wanted)).collect()
    }
}

/// Leaves out all rows of some source files.
pub(crate) fn without(sources: impl IntoIterator<Item = u32>) -> RowIdMask {
    let mut rows = RowIdTreeMap::new();
    sources.into_iter().for_each(|source| rows.insert_fragment(source));
    RowIdMask::from_block(rows)
}

/// How a table's files differ from those whose rows an index holds.
pub(crate) struct Difference<'a> {
    pub(crate) appended: Vec<&'a Found>,
    pub(crate) deleted: Vec<&'a IndexedFile>,
}

impl<'a> Difference<'a> {
    pub(crate) fn new(content: &'a IndexContent, listing: &'a [Found]) -> Self {
        let indexed: HashSet<&SourceFile> = content.sources.iter().map(|source| &source.file).collect();
        let listed: HashSet<&SourceFile> = listing.iter().map(|found| &found.file).collect();
        Self {
            appended: listing.iter().filter(|found| !indexed.contains(&found.file)).collect(),
            deleted: content.sources.iter().filter(|source| !listed.contains(&source.file)).collect(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.appended.is_empty() && self.deleted.is_empty()
    }

    pub(crate) fn deleted_ids(&self) -> Vec<u32> {
        self.deleted.iter().map(|source| source.id).collect()
    }
}
