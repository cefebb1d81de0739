//! Finds the rows of keys in an index's files. It reads only the pages that the directories name, and decodes those of all files together.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, UInt64Array};
use arrow::compute::take;
use arrow::datatypes::UInt64Type;
use bytes::Bytes;
use metrics::Counter;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::column::page::{PageIterator, PageReader};
use parquet::file::metadata::{ColumnChunkMetaData, FileMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use tidegate_actors::state::{KeyRange, prefix_end};
use tidegate_actors::{Error, IoContext, Result};

use super::Home;
use super::layout::{Layout, internal};
use super::pages::{Directory, checksum};
use crate::catalog::BucketFile;
use crate::mask::RowIdMask;

/// About how much is decoded at once. It fits a core's cache.
const BATCH_BYTES: u64 = 512 << 10;

/// Keys that start with a value, or lie between two.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Probe {
    pub(crate) keys: KeyRange,
    /// How many of the first bytes of `keys.start` are the leading column, if all the keys agree in that.
    pub(crate) leading_bytes: Option<usize>,
}

impl Probe {
    /// A key starts with 0 for NULL, and otherwise with 1.
    pub(crate) const VALUES: Range<&'static [u8]> = &[1]..&[2];

    pub(crate) fn starting_with(key: &[u8], leading_bytes: usize) -> Self {
        let end = prefix_end(key).unwrap_or_else(|| Self::VALUES.end.to_vec());
        Self { keys: key.to_vec()..end, leading_bytes: Some(leading_bytes) }
    }

    pub(super) fn everything() -> Self {
        Self { keys: Vec::new()..Self::VALUES.end.to_vec(), leading_bytes: None }
    }
}

/// Pages of a file that may hold keys of a probe.
#[derive(Clone)]
pub(crate) struct Hit {
    file: usize,
    pages: Range<usize>,
    pub(crate) probe: usize,
}

/// What a read is for.
pub(crate) struct Request<'a> {
    /// No two may overlap.
    pub(crate) probes: &'a [Probe],
    /// How many of the indexed columns they go by.
    pub(crate) width: usize,
    pub(crate) columns: &'a [usize],
    /// Selects by lineage.
    pub(crate) mask: &'a RowIdMask,
    pub(crate) wants_lineage: bool,
}

pub(crate) struct Matches {
    pub(crate) columns: Vec<ArrayRef>,
    pub(crate) rows: usize,
    /// Empty unless it is wanted.
    pub(crate) lineage: UInt64Array,
}

/// The files of one version of an index.
pub(crate) struct Buckets {
    pub(super) layout: Layout,
    home: Home,
    /// By bucket.
    files: Vec<(BucketFile, OnceLock<Directory>)>,
    /// Says how to replace a file that is damaged.
    remedy: String,
    pages_read: Counter,
    rows_masked: Counter,
}

impl Buckets {
    pub(crate) fn new(
        layout: Layout,
        home: impl Into<Home>,
        files: &[BucketFile],
        remedy: String,
        counters: [Counter; 2],
    ) -> Self {
        let mut files: Vec<_> = files.iter().map(|file| (file.clone(), OnceLock::new())).collect();
        files.sort_by_key(|(file, _)| (file.bucket, file.folder));
        let [pages_read, rows_masked] = counters;
        Self { layout, home: home.into(), files, remedy, pages_read, rows_masked }
    }

    fn damaged(&self, path: &Path) -> Error {
        Error::Corrupt(format!("the index file {} is damaged or missing; {}", path.display(), self.remedy))
    }

    fn unless_damaged<T>(&self, result: std::io::Result<T>, path: &Path) -> Result<T> {
        match result {
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
                Err(self.damaged(path))
            }
            result => result.during("read", path),
        }
    }

    fn open(&self, path: &Path) -> Result<File> {
        self.unless_damaged(self.home.open(path, |path| File::open(path)), path)
    }

    /// Fetches all its files from object storage, after which a vacuum by another node does not disturb it.
    pub(crate) fn fetch_all(&self, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
        let files = self.files.iter().filter(|_| self.home.remote.is_some());
        files.flat_map(|(file, _)| file.paths(&self.home.local)).try_for_each(|path| {
            if is_cancelled() { Err(Error::Stopped) } else { self.open(&path).map(drop) }
        })
    }

    fn directory(&self, file: usize) -> Result<&Directory> {
        let (file, directory) = &self.files[file];
        if let Some(directory) = directory.get() {
            return Ok(directory);
        }
        let [_, path] = file.paths(&self.home.local);
        let read = Directory::decode(
            self.unless_damaged(self.home.open(&path, |path| fs::read(path)), &path)?,
            file.checksum,
        );
        read.map(|read| directory.get_or_init(|| read)).ok_or_else(|| self.damaged(&path))
    }

    /// A probe for each row of the first indexed `columns`.
    pub(crate) fn probes(&self, columns: &[ArrayRef]) -> Result<Vec<Probe>> {
        let (keys, leading) = (self.layout.keys(columns)?, self.layout.keys(&columns[..1])?);
        Ok((0..keys.len())
            .map(|row| Probe::starting_with(keys.value(row), leading.value(row).len()))
            .collect())
    }

    /// Where the keys of `probes` may be, in their order.
    pub(crate) fn locate(&self, probes: &[Probe]) -> Result<Vec<Hit>> {
        let mut hits = Vec::new();
        for (probe, Probe { keys, leading_bytes }) in probes.iter().enumerate() {
            let files = leading_bytes.map_or(0..self.files.len(), |bytes| {
                let bucket = self.layout.bucket(&keys.start[..bytes]);
                let before = |bucket| self.files.partition_point(|(file, _)| u32::from(file.bucket) < bucket);
                before(bucket.into())..before(u32::from(bucket) + 1)
            });
            for file in files {
                let pages = self.directory(file)?.find(keys);
                hits.extend((!pages.is_empty()).then_some(Hit { file, pages, probe }));
            }
        }
        Ok(hits)
    }

    fn page_bytes(&self, file: usize) -> u64 {
        let (file, directory) = &self.files[file];
        file.bytes / directory.get().map_or(1, Directory::pages).max(1) as u64
    }

    /// About how many bytes a hit reads.
    pub(super) fn bytes(&self, hit: &Hit) -> u64 {
        hit.pages.len() as u64 * self.page_bytes(hit.file)
    }

    /// About how many bytes of rows a hit is sure to give.
    pub(crate) fn sure_bytes(&self, hit: &Hit) -> u64 {
        hit.pages.len().saturating_sub(2) as u64 * self.page_bytes(hit.file)
    }

    /// Sorts `hits`, and parts them into what is read at once.
    pub(crate) fn batches(&self, mut hits: Vec<Hit>) -> Vec<Vec<Hit>> {
        hits.sort_unstable_by_key(|hit| (hit.file, hit.pages.start, hit.pages.end));
        let (mut batches, mut bytes, mut last) = (Vec::<Vec<Hit>>::new(), BATCH_BYTES, None);
        for mut hit in hits {
            let page_bytes = self.page_bytes(hit.file).max(1);
            while !hit.pages.is_empty() {
                let is_shared = last == Some((hit.file, hit.pages.start));
                if bytes >= BATCH_BYTES && !is_shared {
                    batches.push(Vec::new());
                    bytes = 0;
                }
                let room = BATCH_BYTES.saturating_sub(bytes).div_ceil(page_bytes).max(1) as usize;
                let pages = hit.pages.start..hit.pages.end.min(hit.pages.start + room);
                bytes += (pages.len() - usize::from(is_shared)) as u64 * page_bytes;
                (hit.pages.start, last) = (pages.end, Some((hit.file, pages.end - 1)));
                batches
                    .last_mut()
                    .into_iter()
                    .for_each(|batch| batch.push(Hit { pages: pages.clone(), ..hit }));
            }
        }
        batches
    }

    /// Appends consecutive pages of each of `leaves` to its bytes.
    fn read_pages(
        &self,
        (opened, path): (&File, &Path),
        file: usize,
        pages: Range<usize>,
        leaves: &mut [(usize, Vec<u8>)],
    ) -> Result<()> {
        let directory = self.directory(file)?;
        for (leaf, bytes) in leaves {
            let place = |page| directory.place(page, *leaf);
            let mut first = pages.start;
            // A row group ends a stretch of pages.
            while first < pages.end {
                let follows = |&page: &usize| {
                    place(page).offset == place(page - 1).offset + u64::from(place(page - 1).bytes)
                };
                let end = (first + 1..pages.end).find(|page| !follows(page)).unwrap_or(pages.end);
                let mut at = bytes.len();
                bytes.resize(at + (first..end).map(|page| place(page).bytes as usize).sum::<usize>(), 0);
                self.unless_damaged(opened.read_exact_at(&mut bytes[at..], place(first).offset), path)?;
                for place in (first..end).map(place) {
                    if checksum(&bytes[at..][..place.bytes as usize]) != place.checksum {
                        return Err(self.damaged(path));
                    }
                    at += place.bytes as usize;
                }
                first = end;
            }
        }
        self.pages_read.increment(pages.len() as u64);
        Ok(())
    }

    /// Fails if a page or a directory is not as it was written.
    pub(super) fn verify(&self) -> Result<()> {
        for hit in self.batches(self.locate(&[Probe::everything()])?).into_iter().flatten() {
            let [path, _] = self.files[hit.file].0.paths(&self.home.local);
            let opened = self.open(&path)?;
            let mut leaves: Vec<_> =
                (0..self.layout.parquet.num_columns()).map(|leaf| (leaf, Vec::new())).collect();
            self.read_pages((&opened, &path), hit.file, hit.pages, &mut leaves)?;
        }
        Ok(())
    }

    /// The rows of one of the [batches](Self::batches).
    pub(crate) fn read(&self, batch: &[Hit], request: &Request<'_>) -> Result<Matches> {
        let Layout { parquet, schema, .. } = &self.layout;
        let is_masked = request.mask.allow_list().is_some()
            || request.mask.block_list().is_some_and(|list| !list.is_empty());
        let lineage = (is_masked || request.wants_lineage).then_some(self.layout.lineage());
        let mut roots: Vec<_> =
            (0..request.width).chain(request.columns.iter().copied()).chain(lineage).collect();
        roots.sort_unstable();
        roots.dedup();
        let leaves =
            (0..parquet.num_columns()).filter(|&leaf| roots.contains(&parquet.get_column_root_idx(leaf)));
        let mut leaves: Vec<_> = leaves.map(|leaf| (leaf, Vec::new())).collect();

        // Each hit's rows among those that are read.
        let (mut spans, mut rows) = (Vec::with_capacity(batch.len()), 0);
        for hits in batch.chunk_by(|a, b| a.file == b.file) {
            let (file, mut next_page) = (hits[0].file, 0);
            let ([path, _], page_rows) =
                (self.files[file].0.paths(&self.home.local), self.directory(file)?.page_rows);
            let opened = self.open(&path)?;
            let first_row = |page: usize| (page * page_rows).min(self.files[file].0.rows as usize);
            for Hit { pages, .. } in hits {
                let unread = pages.start.max(next_page)..pages.end.max(next_page);
                rows += first_row(unread.end) - first_row(unread.start);
                next_page = unread.end;
                self.read_pages((&opened, &path), file, unread, &mut leaves)?;
                let at = |page| rows - (first_row(next_page) - first_row(page));
                spans.push(at(pages.start)..at(pages.end));
            }
        }
        let file = FileMetaData::new(1, 0, None, None, Arc::new(parquet.clone()), None);
        let leaves = leaves.into_iter().map(|(leaf, bytes)| (leaf, bytes.into())).collect();
        let pages = Pages { metadata: ParquetMetaData::new(file, Vec::new()), leaves, rows };
        let projection = ProjectionMask::roots(parquet, roots.iter().copied());
        let levels =
            parquet_to_arrow_field_levels(parquet, projection, Some(schema.fields())).map_err(internal)?;
        let mut reader = ParquetRecordBatchReader::try_new_with_row_groups(&levels, &pages, rows, None)
            .map_err(internal)?;
        let decoded = reader.next().transpose()?.filter(|decoded| decoded.num_rows() == rows);
        let decoded = decoded.ok_or_else(|| internal("an index's pages lack rows"))?;
        let column = |root: usize| decoded.column(roots.partition_point(|&other| other < root));

        let keys = self.layout.keys(&decoded.columns()[..request.width])?;
        let mut found = Vec::<u32>::new();
        for (hit, span) in batch.iter().zip(spans) {
            let range = &request.probes[hit.probe].keys;
            let start = first_not_below(span.clone(), |row| keys.value(row) < &range.start[..]);
            found.extend(
                start as u32..first_not_below(start..span.end, |row| keys.value(row) < &range.end[..]) as u32,
            );
        }
        let lineage = lineage.map(|root| column(root).as_primitive::<UInt64Type>());
        if let Some(lineage) = lineage.filter(|_| is_masked) {
            let selected =
                request.mask.selected_indices(found.iter().map(|&row| lineage.value(row as usize)));
            self.rows_masked.increment((found.len() - selected.len()) as u64);
            found = selected.into_iter().map(|place| found[place]).collect();
        }
        let lineage = lineage.filter(|_| request.wants_lineage).into_iter();
        let lineage = lineage.flat_map(|lineage| found.iter().map(|&row| lineage.value(row as usize)));
        let (lineage, found) = (UInt64Array::from_iter_values(lineage), UInt32Array::from(found.clone()));
        let columns = request
            .columns
            .iter()
            .map(|&root| Ok(take(column(root), &found, None)?))
            .collect::<Result<_>>()?;
        Ok(Matches { columns, rows: found.len(), lineage })
    }
}

/// The first of `rows` that is not `below`, where all that are come first.
fn first_not_below(mut rows: Range<usize>, below: impl Fn(usize) -> bool) -> usize {
    while !rows.is_empty() {
        let middle = rows.start + rows.len() / 2;
        if below(middle) { rows.start = middle + 1 } else { rows.end = middle }
    }
    rows.start
}

/// Chosen pages, as one row group. Each page stands alone, since there are no dictionaries.
struct Pages {
    metadata: ParquetMetaData,
    leaves: Vec<(usize, Bytes)>,
    rows: usize,
}

struct OneChunk(Option<Box<dyn PageReader>>);

impl Iterator for OneChunk {
    type Item = parquet::errors::Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for OneChunk {}

impl RowGroups for Pages {
    fn num_rows(&self) -> usize {
        self.rows
    }

    fn column_chunks(&self, leaf: usize) -> parquet::errors::Result<Box<dyn PageIterator>> {
        let bytes = self
            .leaves
            .iter()
            .find(|(own, _)| *own == leaf)
            .map(|(_, bytes)| bytes.clone())
            .unwrap_or_default();
        let chunk = ColumnChunkMetaData::builder(self.metadata.file_metadata().schema_descr().column(leaf))
            .set_total_compressed_size(bytes.len() as i64)
            .build()?;
        Ok(Box::new(OneChunk(Some(Box::new(SerializedPageReader::new(
            Arc::new(bytes),
            &chunk,
            self.rows,
            None,
        )?)))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.metadata
    }
}
