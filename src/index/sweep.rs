//! Finds and removes the index files that nothing needs.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tidegate_actors::IoContext;
use tidegate_actors::metrics::INDEX_FILES_REMOVED;
use tidegate_actors::side_input::committed_versions;
use tidegate_actors::state::Store;

use super::{IndexVersion, Indexes};
use crate::catalog::{Catalog, IndexContent, IndexHead, IndexState};
use crate::error::{Result, refuse};

/// What a folder holds, if it exists.
fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    match listed {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listed => Ok(listed.during("read", folder)?),
    }
}

/// The folders in `folder` that have a number for a name. All that an engine makes do.
fn numbered(folder: &Path) -> Result<Vec<(u32, PathBuf)>> {
    Ok(children(folder)?.into_iter().filter_map(|path| Some((number_of(&path)?, path))).collect())
}

fn number_of(folder: &Path) -> Option<u32> {
    folder.file_name()?.to_str()?.parse().ok()
}

/// The entries of an index that the checkpoints of flows name, each with one such flow.
fn checkpointed_entries(catalog: &Catalog, store: &Store, head: &IndexHead) -> Result<BTreeMap<u32, String>> {
    let mut entries = BTreeMap::new();
    for flow in catalog.flows.all()? {
        let versions = committed_versions(store, flow.id)?;
        let ids = versions.iter().filter_map(|(_, version)| IndexVersion::parse_name(version));
        entries.extend(ids.filter(|ids| ids.0 == head.id).map(|(_, entry_id)| (entry_id, flow.label())));
    }
    Ok(entries)
}

/// What the catalog knows of an index's file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mark {
    Bytes(u64),
    Xxh3(u64),
}

/// The index files under `root` without which this catalog and these checkpoints are not whole.
pub(crate) fn needed_files(catalog: &Catalog, store: &Store, root: &Path) -> Result<HashMap<PathBuf, Mark>> {
    let mut needed = HashMap::new();
    let is_here = |head: &&IndexHead| {
        head.exists() && head.newest.1 != IndexState::Vacuuming && !head.options.contains_key("path")
    };
    for head in catalog.indexes.all()?.iter().filter(is_here) {
        for entry_id in
            checkpointed_entries(catalog, store, head)?.into_keys().chain(head.stable.map(|(id, _)| id))
        {
            for file in catalog.indexes.entry(head.id, entry_id)?.content.files {
                let [rows, pages] = file.paths(&root.join(head.id.to_string()));
                needed.extend([(rows, Mark::Bytes(file.bytes)), (pages, Mark::Xxh3(file.checksum))]);
            }
        }
    }
    Ok(needed)
}

impl Indexes {
    /// The entries that are pinned, each with a flow whose checkpoint names it, if one does.
    fn pinned(&self, head: &IndexHead) -> Result<BTreeMap<u32, Option<String>>> {
        // Readers come first. One that takes an old version later has it from a checkpoint, and
        // is done with it once that is replaced.
        let is_read = |ids: &(u32, u32), readers| (ids.0 == head.id && readers > 0).then_some((ids.1, None));
        let mut pinned: BTreeMap<_, _> =
            self.pins.lock().iter().filter_map(|(ids, pin)| is_read(ids, pin.strong_count())).collect();
        let checkpointed = checkpointed_entries(&self.setup.catalog, &self.setup.store, head)?;
        pinned.extend(checkpointed.into_iter().map(|(entry_id, flow)| (entry_id, Some(flow))));
        Ok(pinned)
    }

    pub(super) fn refuse_if_pinned(&self, head: &IndexHead) -> Result<()> {
        match self.pinned(head)?.into_values().max() {
            _ if !self.setup.touches_files => Ok(()),
            None => Ok(()),
            Some(None) => refuse!("a query or a flow still reads it; try again once that has moved on"),
            Some(Some(flow)) => {
                refuse!("the last checkpoint of flow `{flow}` needs it; run that flow once, or drop it")
            }
        }
    }

    /// The files of an index on this disk, by the numbers of their folders.
    fn local_files(&self, head: &IndexHead) -> Result<BTreeSet<(u32, PathBuf)>> {
        let mut files = BTreeSet::new();
        for (number, folder) in numbered(&self.folder(head.id))? {
            files.extend(children(&folder)?.into_iter().map(|path| (number, path)));
        }
        Ok(files)
    }

    /// Those, and the ones in object storage.
    fn files(&self, head: &IndexHead) -> Result<BTreeSet<(u32, PathBuf)>> {
        let objects = self
            .home(head)
            .objects()?
            .into_iter()
            .filter_map(|path| Some((number_of(path.parent()?)?, path)));
        Ok(self.local_files(head)?.into_iter().chain(objects).collect())
    }

    /// The files that `content` or a pinned version lists.
    fn needed(&self, head: &IndexHead, content: &IndexContent) -> Result<HashSet<PathBuf>> {
        let (root, mut needed) = (self.folder(head.id), content.files.clone());
        for entry_id in self.pinned(head)?.into_keys() {
            needed.extend(self.entry(head, entry_id)?.content.files);
        }
        Ok(needed.iter().flat_map(|file| file.paths(&root)).collect())
    }

    /// The others.
    pub(super) fn outdated(&self, head: &IndexHead, content: &IndexContent) -> Result<Vec<PathBuf>> {
        let needed = self.needed(head, content)?;
        Ok(self
            .files(head)?
            .into_iter()
            .map(|(_, path)| path)
            .filter(|path| !needed.contains(path))
            .collect())
    }

    /// Removes files, and the folders that this leaves empty.
    pub(super) fn remove_files(&self, head: &IndexHead, files: &[PathBuf]) -> Result<()> {
        self.home(head).remove(files)?;
        self.remove_local_files(head, files)?;
        let rows =
            files.iter().filter(|path| path.extension().is_some_and(|extension| extension == "parquet"));
        self.metrics(head).counter(INDEX_FILES_REMOVED).increment(rows.count() as u64);
        Ok(())
    }

    fn remove_local_files(&self, head: &IndexHead, files: &[PathBuf]) -> Result<()> {
        for path in files.iter().filter(|path| path.exists()) {
            fs::remove_file(path).during("remove", path)?;
        }
        let root = self.folder(head.id);
        for folder in numbered(&root)?.into_iter().map(|(_, folder)| folder).chain([root]) {
            if folder.exists() && children(&folder)?.is_empty() {
                fs::remove_dir(&folder).during("remove", &folder)?;
            }
        }
        Ok(())
    }

    /// Removes what the actions that began after the entry `last_kept` wrote, or else everything.
    pub(super) fn remove_after(&self, head: &IndexHead, last_kept: Option<u32>) -> Result<()> {
        if !self.setup.touches_files {
            return Ok(());
        }
        let later = self.files(head)?.into_iter().filter(|(number, _)| Some(*number) > last_kept);
        self.remove_files(head, &Vec::from_iter(later.map(|(_, path)| path)))
    }

    /// In a cluster, removes this node's copies of the files that it no longer needs.
    pub(crate) fn remove_old_copies(&self) -> Result<()> {
        for head in self.setup.catalog.indexes.all()?.iter().filter(|head| head.newest.1.is_stable()) {
            let needed = self.needed(head, &self.entry(head, head.newest.0)?.content)?;
            // A later folder is an action's that has just begun, and a file with no extension is being fetched.
            let is_old = |(number, path): &(u32, PathBuf)| {
                *number < head.newest.0 && path.extension().is_some() && !needed.contains(path)
            };
            for (_, path) in self.local_files(head)?.into_iter().filter(is_old) {
                fs::remove_file(&path).during("remove", &path)?;
                // It stays while it has other files.
                path.parent().into_iter().for_each(|folder| drop(fs::remove_dir(folder)));
            }
        }
        self.remove_orphans()
    }

    /// Removes the files of indexes that went with their tables. Those that a query still reads wait for the next call.
    pub(crate) fn remove_orphans(&self) -> Result<()> {
        if !self.setup.touches_files {
            return Ok(());
        }
        // An index has a log before it has a folder.
        let folders = numbered(&self.setup.root)?;
        let mut needed: HashSet<_> = self.setup.catalog.indexes.all()?.iter().map(|head| head.id).collect();
        needed
            .extend(self.pins.lock().iter().filter(|(_, pin)| pin.strong_count() > 0).map(|(ids, _)| ids.0));
        for (_, folder) in folders.iter().filter(|(id, _)| !needed.contains(id)) {
            fs::remove_dir_all(folder).during("remove", folder)?;
        }
        Ok(())
    }
}
