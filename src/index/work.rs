//! What an action does between its two entries.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parking_lot::Mutex;
use tidegate_actors::metrics::{INDEX_FILES_WRITTEN, INDEX_SOURCE_BYTES};
use tidegate_actors::rejects::Rejects;

use super::definition::reading;
use super::read::{Probe, Request};
use super::sort::Sorter;
use super::version::{Difference, without};
use super::write::in_parallel;
use super::{Action, Control, IndexOptions, IndexVersion, Indexes, Output, Refresh};
use crate::catalog::{
    BucketFile, IndexContent, IndexDefinition, IndexHead, IndexState, IndexedFile, TableInfo,
};
use crate::connector::{Connector, FileTable, Found};
use crate::error::{Result, refuse};
use crate::mask::RowIdMask;

/// How many of the records that were set aside an entry shows.
const MAX_REJECTED: usize = 100;
/// The part of a build's time that goes on reading.
const READING: f64 = 0.5;

pub(super) enum Work {
    /// Only the entry changes.
    Record(IndexContent),
    /// Removes the files that the content does not list.
    Remove(Vec<PathBuf>, IndexContent),
    RemoveAll,
    Build(Box<Build>),
}

/// Writes the rows of source files and of older index files anew.
pub(super) struct Build {
    /// The content that stays.
    kept: IndexContent,
    table: FileTable,
    appended: Vec<Found>,
    /// Has just the files that are replaced.
    replaced: IndexVersion,
    /// Selects those of their rows that stay.
    mask: RowIdMask,
}

/// The files that an optimize merges: of each bucket, those below a size if it has several.
pub(super) fn to_merge(files: &[BucketFile], below_bytes: u64) -> Vec<&BucketFile> {
    let mut buckets = BTreeMap::<u16, Vec<_>>::new();
    files
        .iter()
        .filter(|file| file.bytes < below_bytes)
        .for_each(|file| buckets.entry(file.bucket).or_default().push(file));
    buckets.into_values().filter(|files| files.len() > 1).flatten().collect()
}

impl Work {
    /// What `action` must do to `content`, if anything. It changes nothing.
    pub(super) fn plan(
        indexes: &Indexes,
        head: &IndexHead,
        action: &Action,
        definition: &IndexDefinition,
        content: IndexContent,
    ) -> Result<Option<Self>> {
        let table = indexes.setup.catalog.tables.get(definition.table_id);
        Ok(match action {
            Action::Delete | Action::Restore | Action::Cancel => Some(Self::Record(content)),
            Action::Vacuum if head.newest.1 == IndexState::Deleted => {
                indexes.refuse_if_pinned(head)?;
                Some(Self::RemoveAll)
            }
            Action::Create { .. } if !indexes.setup.touches_files => {
                Some(Self::Record(IndexContent { reading: reading(&table?), ..content }))
            }
            _ if !indexes.setup.touches_files => None,
            Action::Vacuum => {
                let outdated = indexes.outdated(head, &content)?;
                (!outdated.is_empty()).then_some(Self::Remove(outdated, content))
            }
            Action::Create { .. } => {
                // In a cluster's own folder they can only be those of an attempt that another node cancelled.
                let home = indexes.home(head);
                if let Some(remote) = home.remote.as_ref().filter(|_| head.options.contains_key("path"))
                    && !home.objects()?.is_empty()
                {
                    refuse!(
                        "{} has the files of another index; remove those, or name another 'path'",
                        remote.display()
                    );
                }
                Planner::new(indexes, head, definition, table?)?.refresh(None, Refresh::Full)?
            }
            Action::Refresh(mode) => {
                Planner::new(indexes, head, definition, table?)?.refresh(Some(content), *mode)?
            }
            Action::Optimize { is_full } => {
                Planner::new(indexes, head, definition, table?)?.optimize(content, *is_full)?
            }
        })
    }

    /// Returns the content of the stable entry. The newest entry of `head` is the one that began it.
    pub(super) fn run(self, indexes: &Indexes, head: &IndexHead, control: &Control) -> Result<IndexContent> {
        match self {
            Self::Record(content) => Ok(content),
            Self::Remove(files, content) => indexes.remove_files(head, &files).map(|()| content),
            Self::RemoveAll => indexes.remove_after(head, None).map(|()| IndexContent::default()),
            Self::Build(build) => Ok(build.run(indexes, head, control)?),
        }
    }
}

struct Planner<'a> {
    indexes: &'a Indexes,
    head: &'a IndexHead,
    definition: &'a IndexDefinition,
    info: TableInfo,
    table: FileTable,
}

impl<'a> Planner<'a> {
    fn new(
        indexes: &'a Indexes,
        head: &'a IndexHead,
        definition: &'a IndexDefinition,
        info: TableInfo,
    ) -> Result<Self> {
        definition.layout(&info)?;
        let table = FileTable::of(&info, &Connector::of(&info)?, &indexes.setup.base_dir);
        let table = table.ok_or_else(|| crate::Error::internal("an index's table has no files"))?;
        Ok(Self { indexes, head, definition, info, table })
    }

    fn open(&self, files: Vec<BucketFile>) -> Result<IndexVersion> {
        let content = IndexContent { files, ..Default::default() };
        self.indexes.version(self.head, self.head.newest.0, self.definition, content, &self.info)
    }

    fn build(
        self,
        kept: IndexContent,
        appended: Vec<Found>,
        replaced: Vec<BucketFile>,
        mask: RowIdMask,
    ) -> Result<Option<Work>> {
        let replaced = self.open(replaced)?;
        Ok(Some(Work::Build(Box::new(Build { kept, table: self.table, appended, replaced, mask }))))
    }

    fn refuse_if_redefined(&self, content: &IndexContent) -> Result<()> {
        if content.reading != reading(&self.info) {
            refuse!(
                "table `{}` has been redefined; run REFRESH INDEX {} FULL",
                self.info.label(),
                self.head.label()
            );
        }
        Ok(())
    }

    fn refresh(self, content: Option<IndexContent>, mode: Refresh) -> Result<Option<Work>> {
        let (listing, reading) = (self.table.list(false)?, reading(&self.info));
        if let (Some(content), Refresh::Quick) = (&content, mode) {
            self.refuse_if_redefined(content)?;
        }
        let has_ids = |content: &IndexContent| (u32::MAX - content.next_source) as usize > listing.len();
        if let Some(content) = content.filter(|content| content.reading == reading && has_ids(content)) {
            let difference = Difference::new(&content, &listing);
            let deleted = difference.deleted_ids();
            let appended: Vec<_> = difference.appended.iter().map(|found| found.file.clone()).collect();
            let is_recorded = appended == content.appended && deleted == content.deleted;
            match mode {
                Refresh::Quick if is_recorded => return Ok(None),
                Refresh::Quick => {
                    difference.appended.iter().try_for_each(|found| self.table.check(found))?;
                    return Ok(Some(Work::Record(IndexContent { appended, deleted, ..content })));
                }
                Refresh::Incremental if is_recorded && difference.is_empty() => return Ok(None),
                Refresh::Incremental => {
                    let appended = difference.appended.into_iter().cloned().collect();
                    return self.incremental(content, appended, &deleted);
                }
                Refresh::Full => {
                    if is_recorded
                        && difference.is_empty()
                        && self.open(content.files)?.buckets.verify().is_ok()
                    {
                        return Ok(None);
                    }
                }
            }
        }
        self.build(IndexContent { reading, ..Default::default() }, listing, Vec::new(), RowIdMask::all_rows())
    }

    /// `deleted` is in order.
    fn incremental(
        self,
        mut kept: IndexContent,
        appended: Vec<Found>,
        deleted: &[u32],
    ) -> Result<Option<Work>> {
        let stays = |id: &u32| deleted.binary_search(id).is_err();
        kept.sources.retain(|source| stays(&source.id));
        kept.rejected.retain(|(id, _)| stays(id));
        (kept.appended, kept.deleted) = Default::default();
        let live: Vec<_> = kept.sources.iter().map(|source| source.id).collect();
        let may_hold = |file: &BucketFile, ids: &[u32]| {
            ids.get(ids.partition_point(|&id| id < file.sources.0)).is_some_and(|&id| id <= file.sources.1)
        };
        kept.files.retain(|file| may_hold(file, &live));
        let replaced = kept.files.extract_if(.., |file| may_hold(file, deleted)).collect();
        self.build(kept, appended, replaced, without(deleted.iter().copied()))
    }

    fn optimize(self, mut kept: IndexContent, is_full: bool) -> Result<Option<Work>> {
        self.refuse_if_redefined(&kept)?;
        let below_bytes =
            if is_full { u64::MAX } else { IndexOptions::read(&self.head.options)?.small_file_bytes };
        let merged: Vec<_> = to_merge(&kept.files, below_bytes).into_iter().cloned().collect();
        if merged.is_empty() {
            return Ok(None);
        }
        kept.files.retain(|file| !merged.contains(file));
        self.build(kept, Vec::new(), merged, RowIdMask::all_rows())
    }
}

enum Task<'a> {
    /// With its id.
    Source(&'a Found, u32),
    Pages(Vec<super::read::Hit>),
}

impl Build {
    fn run(
        self,
        indexes: &Indexes,
        head: &IndexHead,
        control: &Control,
    ) -> tidegate_actors::Result<IndexContent> {
        let Self { mut kept, table, appended, replaced, mask } = self;
        let (root, metrics, buckets) = (indexes.folder(head.id), indexes.metrics(head), &replaced.buckets);
        let output = Output::create(&buckets.layout, &root, head.newest.0, indexes.setup.resources)?;
        let (probes, columns) = ([Probe::everything()], Vec::from_iter(0..replaced.columns.len()));
        let request =
            Request { probes: &probes, width: 1, columns: &columns, mask: &mask, wants_lineage: true };
        let batches = buckets.batches(buckets.locate(&probes)?);

        let old_bytes: u64 = replaced.content.files.iter().map(|file| file.bytes).sum();
        let all_bytes = (old_bytes + appended.iter().map(|found| found.file.bytes).sum::<u64>()).max(1);
        let (batch_bytes, source_bytes) =
            (old_bytes / batches.len().max(1) as u64, metrics.counter(INDEX_SOURCE_BYTES));
        let advance = |bytes: u64| control.advance(READING * bytes as f64 / all_bytes as f64);
        let sources = appended.iter().zip(kept.next_source..).map(|(found, id)| Task::Source(found, id));
        let tasks: Vec<_> = sources.chain(batches.into_iter().map(Task::Pages)).collect();
        let rejected = Mutex::new(std::mem::take(&mut kept.rejected));
        let read = |sorter: &mut Sorter<'_>, task: &Task<'_>| match *task {
            Task::Pages(ref batch) => {
                let matches = buckets.read(batch, &request)?;
                sorter.add(&matches.columns, matches.lineage.values().iter().copied())?;
                advance(batch_bytes).map(|()| None)
            }
            Task::Source(found, id) => {
                let (mut rejects, mut rows) = (Rejects::new(MAX_REJECTED), 0);
                table.read(found, &replaced.columns, &mut rejects, |chunk, bytes| {
                    let first = (u64::from(id) << 32) + rows;
                    rows += chunk.len() as u64;
                    if rows > u32::MAX.into() {
                        let name = &found.file.name;
                        return Err(tidegate_actors::Error::Input(format!(
                            "{name} has over {} rows; split it",
                            u32::MAX
                        )));
                    }
                    sorter.add(chunk.columns(), first..)?;
                    source_bytes.increment(bytes);
                    advance(bytes)
                })?;
                let mut rejected = rejected.lock();
                let room = MAX_REJECTED.saturating_sub(rejected.len());
                rejected.extend(rejects.rows().iter().take(room).map(|row| (id, row.clone())));
                Ok(Some(IndexedFile {
                    id,
                    file: found.file.clone(),
                    rows,
                    rejected: rejects.counts().total(),
                }))
            }
        };
        let (sorters, sources) =
            in_parallel(indexes.setup.resources.threads, &tasks, || output.sorter(), read)?;
        let files = output.write(sorters, &|part| control.advance((1.0 - READING) * part))?;
        let home = indexes.home(head);
        files.iter().try_for_each(|file| control.advance(0.0).and_then(|()| home.upload(file)))?;
        metrics.counter(INDEX_FILES_WRITTEN).increment(files.len() as u64);
        control.advance(0.0)?;

        let set_aside: u64 = sources.iter().flatten().map(|source| source.rejected).sum();
        if set_aside > 0 {
            tracing::warn!(
                "index `{}`: {set_aside} records were set aside; see system.rejected_rows",
                head.label()
            );
        }
        kept.files.extend(files);
        kept.sources.extend(sources.into_iter().flatten());
        kept.next_source += appended.len() as u32;
        Ok(IndexContent { rejected: rejected.into_inner(), ..kept })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_optimize_merges_the_small_files_of_a_bucket_that_has_several() {
        let sizes = [(0, 10), (0, 20), (0, 100), (1, 5), (2, 150), (2, 200)];
        let files = sizes.map(|(bucket, bytes)| BucketFile {
            folder: 0,
            bucket,
            bytes,
            rows: 1,
            sources: (0, 0),
            checksum: 0,
        });
        let merged = |below| Vec::from_iter(to_merge(&files, below).iter().map(|file| file.bytes));
        assert_eq!(merged(100), [10, 20]);
        assert_eq!(merged(u64::MAX), [10, 20, 100, 150, 200]);
    }
}
