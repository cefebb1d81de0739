//! Decides how a query's scan uses indexes, for the files as they are now.
//!
//! Indexes that have all its columns give the rows themselves. Others give masks, which tell the files
//! that need not be read. Either way, a file that an index lacks is scanned: the hybrid scan.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::BinaryArray;
use tidegate_actors::Result;

use super::predicate::Values;
use super::read::Hit;
use super::{Difference, IndexVersion, Predicate, Request, without};
use crate::connector::{FileTable, Found};
use crate::mask::{RowIdMask, RowIdTreeMap};

/// Past these parts of the bytes of the files, a query does not use an index.
const MAX_APPENDED: f64 = 0.3;
const MAX_DELETED: f64 = 0.2;
/// The part of an index that is worth reading for its rows, and for a mask. A small read always is.
const MAX_FETCHED: f64 = 0.5;
const MAX_MASKED: f64 = 0.1;
const SMALL_BYTES: u64 = 1 << 20;

/// A scan whose filter some of its table's indexes may answer.
pub(crate) struct IndexQuery {
    pub(super) table: FileTable,
    versions: Vec<Arc<IndexVersion>>,
    predicate: Predicate,
    wanted: Vec<usize>,
}

/// An index that is fresh enough. A query's row ids go by a file's place in the listing, so that those of all indexes agree.
pub(super) struct Usable {
    pub(super) version: Arc<IndexVersion>,
    /// By the ids of the source files that it can answer for.
    places: HashMap<u32, u32>,
}

impl Usable {
    fn of(version: &Arc<IndexVersion>, listing: &[Found]) -> Option<Self> {
        let (sources, changed) = (&version.content.sources, Difference::new(&version.content, listing));
        let is_over = |part: u64, whole: u64, most: f64| part > 0 && part as f64 >= whole as f64 * most;
        let appended = changed.appended.iter().map(|found| found.file.bytes).sum();
        let deleted = changed.deleted.iter().map(|source| source.file.bytes).sum();
        if is_over(appended, listing.iter().map(|found| found.file.bytes).sum(), MAX_APPENDED)
            || is_over(deleted, sources.iter().map(|source| source.file.bytes).sum(), MAX_DELETED)
        {
            return None;
        }
        let listed: HashMap<_, _> = listing.iter().map(|found| &found.file).zip(0..).collect();
        // A record that was set aside for one column is a row to a query of others.
        let whole = sources.iter().filter(|source| source.rejected == 0);
        let places = whole.filter_map(|source| Some((source.id, *listed.get(&source.file)?))).collect();
        Some(Self { version: Arc::clone(version), places })
    }

    /// The query's id of the row with this lineage, whose file it must answer for.
    pub(super) fn row_id(&self, lineage: u64) -> u64 {
        u64::from(self.places[&((lineage >> 32) as u32)]) << 32 | lineage & u64::from(u32::MAX)
    }
}

/// One read of one index.
pub(super) struct Lookup {
    pub(super) index: Arc<Usable>,
    values: Values,
    pub(super) batches: Vec<Vec<Hit>>,
    bytes: u64,
}

impl Lookup {
    /// Leaves out the index's rows of files that are gone, or that are scanned.
    pub(super) fn live_rows(&self, is_indexed: &[bool]) -> RowIdMask {
        let is_live = |id: &u32| self.index.places.get(id).is_some_and(|&place| is_indexed[place as usize]);
        without(self.index.version.content.sources.iter().map(|source| source.id).filter(|id| !is_live(id)))
    }

    pub(super) fn request<'a>(
        &'a self,
        columns: &'a [usize],
        mask: &'a RowIdMask,
        wants_lineage: bool,
    ) -> Request<'a> {
        Request { probes: &self.values.probes, width: 1, columns, mask, wants_lineage }
    }

    /// The ids of the rows that it finds.
    pub(super) fn mask(&self, is_indexed: &[bool]) -> Result<RowIdMask> {
        let (live, mut rows) = (self.live_rows(is_indexed), RowIdTreeMap::new());
        for batch in &self.batches {
            let matches = self.index.version.buckets.read(batch, &self.request(&[], &live, true))?;
            matches.lineage.values().iter().for_each(|&lineage| _ = rows.insert(self.index.row_id(lineage)));
        }
        Ok(RowIdMask::from_allowed(rows))
    }
}

/// A plan of masks.
pub(super) enum MaskNode {
    Lookup(Lookup),
    Not(Box<MaskNode>),
    And(Vec<MaskNode>),
    Or(Vec<MaskNode>),
}

pub(super) fn read_mask(array: &BinaryArray) -> Result<RowIdMask> {
    RowIdMask::from_arrow(array).map_err(crate::Error::into_runtime)
}

impl MaskNode {
    /// Its mask, in the Arrow form.
    pub(super) fn run(&self, is_indexed: &[bool]) -> Result<BinaryArray> {
        let input = |node: &Self| read_mask(&node.run(is_indexed)?);
        let mask = match self {
            Self::Lookup(lookup) => lookup.mask(is_indexed),
            Self::Not(node) => input(node).map(|mask| !mask),
            Self::And(nodes) => {
                nodes.iter().try_fold(RowIdMask::all_rows(), |mask, node| Ok(mask & input(node)?))
            }
            Self::Or(nodes) => {
                nodes.iter().try_fold(RowIdMask::allow_nothing(), |mask, node| Ok(mask | input(node)?))
            }
        };
        mask.map(RowIdMask::into_arrow)
    }

    fn lookups(&self) -> Vec<&Lookup> {
        match self {
            Self::Lookup(lookup) => vec![lookup],
            Self::Not(node) => node.lookups(),
            Self::And(nodes) | Self::Or(nodes) => nodes.iter().flat_map(Self::lookups).collect(),
        }
    }

    fn explain(&self, depth: usize, lines: &mut Vec<String>) {
        let (label, inputs) = match self {
            Self::Lookup(lookup) => {
                (format!("Mask of index {}: {}", lookup.index.version.label, lookup.values.sql), &[][..])
            }
            Self::Not(node) => ("Mask NOT".to_owned(), std::slice::from_ref(&**node)),
            Self::And(nodes) => ("Mask AND".to_owned(), &nodes[..]),
            Self::Or(nodes) => ("Mask OR".to_owned(), &nodes[..]),
        };
        lines.push("  ".repeat(depth) + &label);
        inputs.iter().for_each(|node| node.explain(depth + 1, lines));
    }
}

pub(super) enum Strategy {
    Scan,
    /// Every row is among those of these lookups.
    Fetch(Vec<Lookup>),
    SkipFiles(MaskNode),
}

pub(super) struct Choice {
    pub(super) strategy: Strategy,
    pub(super) listing: Vec<Found>,
    /// For each of those, whether all the indexes that are used answer for it.
    pub(super) is_indexed: Vec<bool>,
}

impl IndexQuery {
    /// Nothing if there is no index.
    pub(crate) fn new(
        table: FileTable,
        versions: Vec<Arc<IndexVersion>>,
        predicate: &Predicate,
        wanted: &[usize],
    ) -> Option<Self> {
        (!versions.is_empty()).then(|| Self {
            table,
            versions,
            predicate: predicate.clone(),
            wanted: wanted.to_vec(),
        })
    }

    pub(super) fn wanted(&self) -> &[usize] {
        &self.wanted
    }

    /// The cheapest lookup of `values` that reads at most a `part` of its index.
    fn lookup(indexes: &[Arc<Usable>], values: &Values, part: f64) -> Result<Option<Lookup>> {
        let mut lookups = Vec::new();
        for index in indexes.iter().filter(|index| index.version.columns[0] == values.column) {
            let IndexVersion { buckets, content, .. } = &*index.version;
            let hits = buckets.locate(&values.probes)?;
            let bytes: u64 = hits.iter().map(|hit| buckets.bytes(hit)).sum();
            if bytes
                <= SMALL_BYTES
                    .max((content.files.iter().map(|file| file.bytes).sum::<u64>() as f64 * part) as u64)
            {
                lookups.push(Lookup {
                    index: Arc::clone(index),
                    values: values.clone(),
                    batches: buckets.batches(hits),
                    bytes,
                });
            }
        }
        Ok(lookups.into_iter().min_by_key(|lookup| lookup.bytes))
    }

    fn fetch(indexes: &[Arc<Usable>], predicate: &Predicate) -> Result<Option<Vec<Lookup>>> {
        let each = |parts: &[Predicate]| {
            parts.iter().map(|part| Self::fetch(indexes, part)).collect::<Result<Vec<_>>>()
        };
        let bytes = |lookups: &Vec<Lookup>| lookups.iter().map(|lookup| lookup.bytes).sum::<u64>();
        Ok(match predicate {
            Predicate::In(values) => Self::lookup(indexes, values, MAX_FETCHED)?.map(|lookup| vec![lookup]),
            Predicate::Not(_) => None,
            Predicate::And(parts) => each(parts)?.into_iter().flatten().min_by_key(bytes),
            Predicate::Or(parts) => each(parts)?
                .into_iter()
                .collect::<Option<Vec<_>>>()
                .map(|all| all.into_iter().flatten().collect()),
        })
    }

    fn masks(indexes: &[Arc<Usable>], predicate: &Predicate) -> Result<Option<MaskNode>> {
        let each = |parts: &[Predicate]| {
            parts.iter().map(|part| Self::masks(indexes, part)).collect::<Result<Vec<_>>>()
        };
        let lookup =
            |values| Self::lookup(indexes, values, MAX_MASKED).map(|lookup| lookup.map(MaskNode::Lookup));
        Ok(match predicate {
            Predicate::In(values) => lookup(values)?,
            Predicate::Not(values) => lookup(values)?.map(|node| MaskNode::Not(Box::new(node))),
            Predicate::And(parts) => {
                let mut nodes: Vec<_> = each(parts)?.into_iter().flatten().collect();
                if nodes.len() > 1 { Some(MaskNode::And(nodes)) } else { nodes.pop() }
            }
            Predicate::Or(parts) => each(parts)?.into_iter().collect::<Option<_>>().map(MaskNode::Or),
        })
    }

    pub(super) fn choose(&self) -> Result<Choice> {
        let listing = self.table.list(true)?;
        let indexes: Vec<_> =
            self.versions.iter().filter_map(|version| Usable::of(version, &listing)).map(Arc::new).collect();
        let covering: Vec<_> =
            indexes.iter().filter(|index| index.version.places(&self.wanted).is_some()).cloned().collect();
        let strategy = match Self::fetch(&covering, &self.predicate)? {
            Some(lookups) => Strategy::Fetch(lookups),
            None => Self::masks(&indexes, &self.predicate)?.map_or(Strategy::Scan, Strategy::SkipFiles),
        };
        let lookups = match &strategy {
            Strategy::Scan => Vec::new(),
            Strategy::Fetch(lookups) => lookups.iter().collect(),
            Strategy::SkipFiles(node) => node.lookups(),
        };
        let mut answers = vec![0; listing.len()];
        lookups
            .iter()
            .flat_map(|lookup| lookup.index.places.values())
            .for_each(|&place| answers[place as usize] += 1);
        let is_indexed = answers.into_iter().map(|answers| answers == lookups.len().max(1)).collect();
        Ok(Choice { strategy, listing, is_indexed })
    }

    /// The lines of `EXPLAIN` below its scan.
    pub(crate) fn explain(&self) -> Result<Vec<String>> {
        let Choice { strategy, is_indexed, .. } = self.choose()?;
        let indexed = is_indexed.iter().filter(|&&is_indexed| is_indexed).count();
        let mut lines = Vec::new();
        match strategy {
            Strategy::Scan => return Ok(lines),
            Strategy::Fetch(lookups) => lines.extend(lookups.iter().map(|lookup| {
                format!("Rows of index {}: {}", lookup.index.version.label, lookup.values.sql)
            })),
            Strategy::SkipFiles(node) => {
                lines.push("Skip the files with no row in the mask".to_owned());
                node.explain(1, &mut lines);
            }
        }
        let (scanned, files) = (is_indexed.len() - indexed, is_indexed.len());
        lines.extend(
            (scanned > 0)
                .then(|| format!("Hybrid scan of the {scanned} of {files} files that are not indexed")),
        );
        Ok(lines)
    }
}
