//! Writes sorted rows as one Parquet file for each bucket, with a directory of its pages beside it.
//!
//! Pages are small, plain and uncompressed, since a lookup decodes one for each key.

use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arrow::array::{RecordBatch, UInt64Array};
use parquet::arrow::ArrowWriter;
use parquet::errors::ParquetError;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use tidegate_actors::{Error, IoContext, Result, catch_panic};
use xxhash_rust::xxh3::xxh3_64;

use super::layout::{Layout, internal, paths};
use super::pages::{Directory, Place, checksum, fence};
use super::sort::{Segment, Sorter, merge};
use crate::catalog::BucketFile;
use crate::storage::sync_folder;

const PAGE_ROWS: u64 = 128;
/// Pages of wide rows have fewer.
const PAGE_BYTES: u64 = 16 << 10;
/// Pages of large files have more, since directories are read whole.
const MAX_PAGES: u64 = 4096;
/// Rows are decoded about this many bytes at a time.
const BATCH_BYTES: usize = 256 << 10;
const MAX_ROW_GROUP_BYTES: usize = 32 << 20;

/// What a build may use.
#[derive(Clone, Copy)]
pub(crate) struct Resources {
    pub(crate) threads: usize,
    /// For each thread.
    pub(crate) memory_bytes: usize,
    /// Whether its files must outlast a power failure.
    pub(crate) syncs: bool,
}

/// Does `work` for each of `items` on up to `threads` threads, each of which has a state that `start` makes.
/// Returns those, and the results in order. After an error no item is begun.
pub(super) fn in_parallel<I: Sync, S: Send, T: Send>(
    threads: usize,
    items: &[I],
    start: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &I) -> Result<T> + Sync,
) -> Result<(Vec<S>, Vec<T>)> {
    let (next, has_failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let run = || {
        let (mut state, mut results) = (start(), Vec::new());
        while !has_failed.load(Relaxed)
            && let place = next.fetch_add(1, Relaxed)
            && let Some(item) = items.get(place)
        {
            let result = catch_panic(|| work(&mut state, item));
            has_failed.fetch_or(result.is_err(), Relaxed);
            results.push((place, result));
        }
        (state, results)
    };
    let (states, results): (Vec<_>, Vec<_>) = std::thread::scope(|scope| {
        let spawn =
            |_| std::thread::Builder::new().name("tidegate-index".to_owned()).spawn_scoped(scope, run).ok();
        // With no thread to be had, this one does the work.
        let others: Vec<_> = (1..threads.min(items.len())).filter_map(spawn).collect();
        let own = [Ok(run())].into_iter();
        let all = own
            .chain(others.into_iter().map(|other| other.join().map_err(|panic| Error::from_panic(&*panic))));
        all.collect::<Result<_>>()
    })?;
    let mut results: Vec<_> = results.into_iter().flatten().collect();
    results.sort_by_key(|&(place, _)| place);
    Ok((states, results.into_iter().map(|(_, result)| result).collect::<Result<_>>()?))
}

/// The files that one action writes.
pub(crate) struct Output<'a> {
    layout: &'a Layout,
    root: &'a Path,
    number: u32,
    folder: PathBuf,
    resources: Resources,
}

impl<'a> Output<'a> {
    /// Makes the folder `number` in `root`.
    pub(crate) fn create(
        layout: &'a Layout,
        root: &'a Path,
        number: u32,
        resources: Resources,
    ) -> Result<Self> {
        let folder = root.join(number.to_string());
        fs::create_dir_all(&folder).during("create", &folder)?;
        Ok(Self { layout, root, number, folder, resources })
    }

    pub(crate) fn sorter(&self) -> Sorter<'_> {
        Sorter::new(self.layout, &self.folder, self.resources.memory_bytes)
    }

    /// Writes the rows of `sorters`. `advance` hears of each part of all rows that is done, and may stop the work.
    pub(crate) fn write(
        &self,
        sorters: Vec<Sorter<'_>>,
        advance: &(dyn Fn(f64) -> Result<()> + Sync),
    ) -> Result<Vec<BucketFile>> {
        let mut segments = sorters.into_iter().map(Sorter::finish).collect::<Result<Vec<_>>>()?.concat();
        segments.sort_by_key(|segment| segment.bucket);
        let rows: u64 = segments.iter().map(|segment| segment.rows).sum();
        let buckets: Vec<_> = segments.chunk_by(|a, b| a.bucket == b.bucket).collect();
        let write = |(): &mut (), segments: &&[Segment]| {
            self.bucket(segments, &|done| advance(done as f64 / rows as f64))
        };
        let (_, files) = in_parallel(self.resources.threads, &buckets, || (), write)?;
        if files.is_empty() {
            fs::remove_dir(&self.folder).during("remove", &self.folder)?;
        } else if self.resources.syncs {
            // Up to the state folder, any of these may be new.
            for folder in self.folder.ancestors().take(4) {
                sync_folder(folder)?;
            }
        }
        Ok(files)
    }

    fn bucket(&self, segments: &[Segment], advance: &dyn Fn(usize) -> Result<()>) -> Result<BucketFile> {
        let (layout, bucket) = (self.layout, segments[0].bucket);
        let [path, directory_path] = paths(self.root, self.number, bucket);
        let failed = |cause: ParquetError| match cause {
            ParquetError::External(cause) if cause.is::<std::io::Error>() => Error::Io {
                action: "write",
                path: path.clone(),
                cause: Arc::new(std::io::Error::other(cause)),
            },
            cause => internal(cause),
        };
        let (rows, bytes) =
            segments.iter().fold((0, 0), |(rows, bytes), one| (rows + one.rows, bytes + one.size_bytes()));
        let page_rows =
            (PAGE_BYTES * rows / bytes).clamp(1, PAGE_ROWS).max(rows.div_ceil(MAX_PAGES)) as usize;
        let properties = WriterProperties::builder()
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_data_page_row_count_limit(page_rows)
            .set_write_batch_size(page_rows)
            .set_data_page_size_limit(i32::MAX as usize)
            .set_max_row_group_row_count(None)
            .set_key_value_metadata(Some(vec![KeyValue::new(
                "tidegate.index.format".to_owned(),
                "1".to_owned(),
            )]));
        let file = File::create(&path).during("create", &path)?;
        let mut writer = ArrowWriter::try_new(&file, Arc::clone(&layout.schema), Some(properties.build()))
            .map_err(failed)?;

        let (mut encoded, mut ends, mut lineages) = (Vec::new(), Vec::new(), Vec::new());
        let (mut fences, mut sources, mut left) = (Vec::new(), (u32::MAX, 0), rows);
        merge(segments, (&self.folder, self.resources.memory_bytes / 2), |key, lineage, row| {
            if ends.len() % page_rows == 0 {
                fences.push(fence(key).to_vec());
            }
            encoded.extend_from_slice(row);
            ends.push(encoded.len());
            lineages.push(lineage);
            sources = (sources.0.min((lineage >> 32) as u32), sources.1.max((lineage >> 32) as u32));
            left -= 1;
            if left > 0 && (encoded.len() < BATCH_BYTES || ends.len() % page_rows != 0) {
                return Ok(());
            }
            let starts = [0].into_iter().chain(ends.iter().copied());
            let mut columns =
                layout.values.decode(starts.zip(&ends).map(|(start, &end)| &encoded[start..end]))?;
            columns.push(Arc::new(UInt64Array::from(std::mem::take(&mut lineages))));
            let batch = RecordBatch::try_new(Arc::clone(&layout.schema), columns)?;
            for start in (0..ends.len()).step_by(page_rows) {
                writer.write(&batch.slice(start, page_rows.min(ends.len() - start))).map_err(failed)?;
            }
            if writer.in_progress_size() >= (self.resources.memory_bytes / 2).min(MAX_ROW_GROUP_BYTES) {
                writer.flush().map_err(failed)?;
            }
            encoded.clear();
            advance(ends.drain(..).len())
        })?;
        let places = places(&writer.close().map_err(failed)?, &path, page_rows)?;
        if places.len() != layout.parquet.num_columns()
            || places.iter().any(|leaf| leaf.len() != fences.len())
        {
            return Err(internal("an index file has other pages than were written"));
        }
        let directory = Directory::encode(page_rows, &places, &fences);
        let mut beside = File::create(&directory_path).during("create", &directory_path)?;
        beside.write_all(&directory).during("write", &directory_path)?;
        if self.resources.syncs {
            file.sync_all().and_then(|()| beside.sync_all()).during("sync", &path)?;
        }
        let bytes = file.metadata().during("read", &path)?.len();
        Ok(BucketFile { folder: self.number, bucket, bytes, rows, sources, checksum: xxh3_64(&directory) })
    }
}

/// The pages of each leaf column of the file that was just written.
fn places(metadata: &ParquetMetaData, path: &Path, page_rows: usize) -> Result<Vec<Vec<Place>>> {
    let mut file = BufReader::with_capacity(BATCH_BYTES, File::open(path).during("open", path)?);
    let (mut places, mut page, mut position) = (Vec::<Vec<Place>>::new(), Vec::new(), 0);
    for group in metadata.offset_index().into_iter().flatten() {
        places.resize_with(group.len(), Vec::new);
        for (leaf, column) in places.iter_mut().zip(group) {
            for (number, at) in column.page_locations().iter().enumerate() {
                if at.first_row_index as usize != number * page_rows {
                    return Err(internal("the pages of an index file are not aligned"));
                }
                page.resize(at.compressed_page_size as usize, 0);
                file.seek_relative(at.offset - position)
                    .and_then(|()| file.read_exact(&mut page))
                    .during("read", path)?;
                position = at.offset + page.len() as i64;
                leaf.push(Place {
                    offset: at.offset as u64,
                    bytes: page.len() as u32,
                    checksum: checksum(&page),
                });
            }
        }
    }
    Ok(places)
}
