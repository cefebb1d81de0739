//! Runs an [`IndexQuery`]: it is the input of the rows that indexes give, and tells the table's own input what to skip.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow::array::{BinaryArray, UInt32Array};
use serde::{Deserialize, Serialize};
use tidegate_actors::Result;
use tidegate_actors::message::Chunk;
use tidegate_actors::rejects::Rejects;

use super::IndexQuery;
use super::query::{Choice, Lookup, Strategy, read_mask};
use crate::connector::scan::{Cursor, Decoded, Input, Read};
use crate::connector::{Skips, decoded_rows};
use crate::mask::RowIdMask;

/// A lookup whose rows are read.
struct Fetch {
    lookup: Lookup,
    columns: Vec<usize>,
    /// By the index's lineage.
    live: RowIdMask,
    /// By the query's row ids: what no earlier lookup gives.
    new: Option<RowIdMask>,
}

#[derive(Default)]
struct Resolved {
    fetches: Vec<Fetch>,
    /// Each a fetch and one of its batches.
    blocks: Vec<(usize, usize)>,
    skipped: HashSet<String>,
}

/// It looks at the files when it is first read, which is after the flows that write them have caught up.
#[derive(Clone)]
pub(crate) struct IndexScan(Arc<(IndexQuery, OnceLock<Result<Resolved>>)>);

/// Whether `mask` may select a row of the file at `place`.
fn selects_any(mask: &BinaryArray) -> Result<impl Fn(u32) -> bool + use<>> {
    let allowed = read_mask(mask)?.allow_list().map(|rows| rows.fragments().collect::<HashSet<_>>());
    Ok(move |place| allowed.as_ref().is_none_or(|allowed| allowed.contains(&place)))
}

fn resolve(query: &IndexQuery) -> Result<Resolved> {
    let Choice { strategy, listing, is_indexed } = query.choose()?;
    let indexed = (0..).zip(listing).filter(|(place, _)| is_indexed[*place as usize]);
    let mut resolved = Resolved::default();
    match strategy {
        Strategy::Scan => {}
        Strategy::SkipFiles(node) => {
            let is_needed = selects_any(&node.run(&is_indexed)?)?;
            resolved
                .skipped
                .extend(indexed.filter(|(place, _)| !is_needed(*place)).map(|(_, found)| found.file.name));
        }
        Strategy::Fetch(lookups) => {
            resolved.skipped.extend(indexed.map(|(_, found)| found.file.name));
            let mut new = None;
            for (place, lookup) in lookups.into_iter().enumerate() {
                if let Some(last) = resolved.fetches.last() {
                    new = Some(new.unwrap_or_else(RowIdMask::all_rows) & !last.lookup.mask(&is_indexed)?);
                }
                resolved.blocks.extend((0..lookup.batches.len()).map(|batch| (place, batch)));
                let columns = lookup.index.version.places(query.wanted()).unwrap_or_default();
                resolved.fetches.push(Fetch {
                    live: lookup.live_rows(&is_indexed),
                    lookup,
                    columns,
                    new: new.clone(),
                });
            }
        }
    }
    Ok(resolved)
}

impl IndexScan {
    pub(crate) fn new(query: IndexQuery) -> Self {
        Self(Arc::new((query, OnceLock::new())))
    }

    fn resolved(&self) -> Result<&Resolved> {
        let (query, resolved) = &*self.0;
        resolved.get_or_init(|| resolve(query)).as_ref().map_err(Clone::clone)
    }

    pub(crate) fn skips(&self) -> Skips {
        let scan = self.clone();
        Arc::new(move |name| Ok(scan.resolved()?.skipped.contains(name)))
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct BlockCursor {
    next: usize,
    blocks: usize,
}

impl Cursor for BlockCursor {
    fn name(&self) -> &str {
        "its indexes"
    }

    fn remaining(&self) -> u64 {
        (self.blocks - self.next) as u64
    }
}

impl Input for IndexScan {
    type Cursor = BlockCursor;
    type Block = usize;

    fn list(&self, known: &mut BTreeMap<u64, BlockCursor>) -> Result<Vec<BlockCursor>> {
        let blocks = self.resolved()?.blocks.len();
        Ok(Vec::from_iter(known.is_empty().then_some(BlockCursor { next: 0, blocks })))
    }

    fn listing_interval(&self) -> Option<Duration> {
        None
    }

    fn read(&self, cursor: &mut BlockCursor) -> Result<Read<usize>> {
        cursor.next += 1;
        Ok(Read::Block(cursor.next - 1))
    }

    fn decode(&self, block: usize, _: &mut Rejects) -> Result<Decoded> {
        let Resolved { fetches, blocks, .. } = self.resolved()?;
        let (Fetch { lookup, columns, live, new }, batch) = (&fetches[blocks[block].0], blocks[block].1);
        let version = &lookup.index.version;
        let matches =
            version.buckets.read(&lookup.batches[batch], &lookup.request(columns, live, new.is_some()))?;
        let mut chunk = Chunk::new(matches.columns, matches.rows)?;
        if let Some(new) = new {
            let rows = new.selected_indices(
                matches.lineage.values().iter().map(|&lineage| lookup.index.row_id(lineage)),
            );
            chunk = chunk.take(&UInt32Array::from_iter_values(rows.into_iter().map(|row| row as u32)))?;
        }
        let (place, all) = (format!("index `{}`", version.label), Vec::from_iter(0..columns.len()));
        decoded_rows(chunk, &all, self.0.0.table.policy(), move |_| place.clone()).map(Decoded::of)
    }
}
