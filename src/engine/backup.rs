//! A backup: a state folder as of one moment, with its indexes and the committed rows that its file sinks had yet to show.
//!
//! It only reads the state folder, so it needs nothing of whoever owns that. The file `BACKUP` lists every other file with its
//! length and hash, and keeps any engine from owning the folder.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidegate_actors::IoContext;
use tidegate_actors::state::{StateTableId, Store, take_image};
use xxhash_rust::xxh3::Xxh3;

use super::folder::{
    self, BACKUP_FILE, FORMAT_FILE, INDEXES_FOLDER, SAVED_FOLDER, STORE_FOLDER, StateFolder,
};
use super::{Config, Engine, membership, wal};
use crate::catalog::{Catalog, RocksDbKeyValue, TableKind};
use crate::connector::{Connector, FileSinkFolder, Kind};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::index::{Mark, needed_files};
use crate::plan::SINK_STATE;
use crate::storage::{is_remote, objects, sync_folder};

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Digest {
    bytes: u64,
    xxh3: u64,
}

#[derive(Serialize, Deserialize)]
struct Listing {
    format: u32,
    #[serde(default)]
    files: BTreeMap<PathBuf, Digest>,
}

fn digest(mut from: impl Read, mut to: impl Write) -> io::Result<Digest> {
    let (mut hash, mut bytes, mut buffer) = (Xxh3::new(), 0, vec![0; 1 << 20]);
    loop {
        let read = from.read(&mut buffer)?;
        if read == 0 {
            return Ok(Digest { bytes, xxh3: hash.digest() });
        }
        hash.update(&buffer[..read]);
        to.write_all(&buffer[..read])?;
        bytes += read as u64;
    }
}

/// The files under `root.join(folder)`, by their paths from `root`. Folders may go meanwhile.
fn files_under(root: &Path, folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
    let paths = entries.map(|entry| folder.join(entry.file_name()));
    paths
        .flat_map(|path| if root.join(&path).is_dir() { files_under(root, &path) } else { vec![path] })
        .collect()
}

/// A folder that is being filled. What was put in goes again unless it is finished.
struct Draft<'a> {
    root: &'a Path,
    files: BTreeMap<PathBuf, Digest>,
    is_finished: bool,
}

impl<'a> Draft<'a> {
    fn begin(root: &'a Path) -> Result<Self> {
        folder::check_is_local(root)?;
        fs::create_dir_all(root).during("create the folder", root)?;
        if let Some(name) = folder::first_entry(root, &[])? {
            refuse!("{} is not empty, as it holds {name}; name a new folder", root.display());
        }
        Ok(Self { root, files: BTreeMap::new(), is_finished: false })
    }

    fn add(&mut self, name: &Path, content: impl Read) -> Result<Digest> {
        let path = self.root.join(name);
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(self.root))?;
            let mut file = File::create(&path)?;
            digest(content, &mut file).and_then(|digest| file.sync_all().map(|()| digest))
        };
        let digest = write().during("copy to", &path)?;
        self.files.insert(name.to_owned(), digest);
        Ok(digest)
    }

    /// Adds the index files of `state` that are new or have grown since the last call. Returns all that it found.
    fn add_index_files(&mut self, state: &Path) -> Result<HashSet<PathBuf>> {
        let mut found = HashSet::new();
        for name in files_under(state, Path::new(INDEXES_FOLDER)) {
            let path = state.join(&name);
            let file = match File::open(&path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
                opened => opened.during("open", &path)?,
            };
            let bytes = file.metadata().during("read", &path)?.len();
            if self.files.get(&name).is_none_or(|copied| copied.bytes != bytes) {
                self.add(&name, file)?;
            }
            found.insert(name);
        }
        Ok(found)
    }

    /// Keeps just the index files that the copied catalog needs. One that was not `found` last may have been copied half written.
    fn settle_index_files(
        &mut self,
        catalog: &Catalog,
        store: &Store,
        found: &HashSet<PathBuf>,
    ) -> Result<()> {
        let needed = needed_files(catalog, store, Path::new(INDEXES_FOLDER))?;
        let is_whole = |name: &PathBuf, mark: &Mark| {
            let copied = self.files.get(name).filter(|_| found.contains(name));
            copied.is_some_and(|copied| [Mark::Bytes(copied.bytes), Mark::Xxh3(copied.xxh3)].contains(mark))
        };
        if let Some((name, _)) = needed.iter().find(|(name, mark)| !is_whole(name, mark)) {
            let why = format!(
                "the index file {} went during the backup, or is lost or damaged; try again, or DROP and VACUUM its index",
                name.display()
            );
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        for (name, _) in self
            .files
            .extract_if(.., |name, _| name.starts_with(INDEXES_FOLDER) && !needed.contains_key(name))
        {
            fs::remove_file(self.root.join(&name)).during("remove", &self.root.join(&name))?;
        }
        Ok(())
    }

    fn add_sink_files(
        &mut self,
        catalog: &Catalog,
        store: &Arc<Store>,
        state: &Path,
        base_dir: &Path,
    ) -> Result<()> {
        for flow in catalog.flows.all()? {
            let sink = catalog.tables.get(flow.sink)?;
            let kind = (sink.kind == TableKind::Connector).then(|| Connector::of(&sink)).transpose()?;
            let Some(Kind::Filesystem(options)) = kind.map(|connector| connector.kind) else { continue };
            let intents = StateTableId { owner: flow.id, number: SINK_STATE };
            let folder = FileSinkFolder::new(
                base_dir,
                &options,
                &flow.token,
                store,
                intents,
                state.join(SAVED_FOLDER),
            );
            for path in folder.save(&self.root.join(SAVED_FOLDER))? {
                let read = File::open(&path)
                    .and_then(|file| file.sync_all().and_then(|()| digest(file, io::sink())));
                let name = path.strip_prefix(self.root).map_err(Error::internal)?;
                self.files.insert(name.to_owned(), read.during("sync", &path)?);
            }
        }
        Ok(())
    }

    /// Makes all durable, and then marks the folder as whole.
    fn finish(mut self) -> Result<()> {
        let mut folders = Vec::from_iter(self.files.keys().flat_map(|name| name.ancestors().skip(1)));
        folders.sort();
        folders.dedup();
        for path in folders.into_iter().map(|folder| self.root.join(folder)) {
            sync_folder(&path)?;
        }
        folder::mark_whole(self.root)?;
        self.is_finished = true;
        Ok(())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            drop(fs::remove_file(self.root.join(BACKUP_FILE)));
            drop(
                [STORE_FOLDER, INDEXES_FOLDER, SAVED_FOLDER]
                    .map(|name| fs::remove_dir_all(self.root.join(name))),
            );
        }
    }
}

/// Makes a backup in a temporary folder, where it can be checked, and then copies that to a store.
fn upload<T>(target: &Path, make: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    if let Some((name, _)) = objects::list(target).during("list", target)?.first() {
        refuse!("{} is not empty, as it holds {name}; name a new folder", target.display());
    }
    let draft = StateFolder::temporary()?;
    let made = make(draft.path())?;
    let mut names = files_under(draft.path(), Path::new(""));
    names.sort_by_key(|name| name == Path::new(FORMAT_FILE));
    for name in names {
        objects::upload(&draft.path().join(&name), &target.join(&name))
            .during("copy to", &target.join(&name))?;
    }
    Ok(made)
}

/// A file of a backup. A store lists no empty one, and some keep none.
fn open(path: &Path, listed: Option<Digest>) -> io::Result<Box<dyn Read>> {
    Ok(match is_remote(path) {
        true if listed.is_some_and(|listed| listed.bytes == 0) => Box::new(io::empty()),
        true => Box::new(objects::reader(path)?),
        false => Box::new(File::open(path)?),
    })
}

/// Returns how far the backup holds the Kafka log of each table that has one.
fn copy_state(state: &Path, store_path: &Path, base_dir: &Path, target: &Path) -> Result<BTreeMap<u32, i64>> {
    if is_remote(target) {
        return upload(target, |draft| copy_state(state, store_path, base_dir, draft));
    }
    let mut copy = Draft::begin(target)?;
    // Index files come both before the moment and right after it, so that none that it needs has time to go.
    copy.add_index_files(state)?;
    let image = take_image(store_path)?;
    let found = copy.add_index_files(state)?;
    for (name, content) in image {
        copy.add(&Path::new(STORE_FOLDER).join(name), content)?;
    }
    let store = Arc::new(Store::open_read_only(&target.join(STORE_FOLDER))?);
    store.verify().map_err(|cause| {
        let why = format!("the copy of {} cannot be read, so keep the last backup: {cause}", state.display());
        Error::new(ErrorKind::Unreadable, why)
    })?;
    membership::refuse_if_of_node(&store)?;
    let catalog = Catalog::open(Arc::new(RocksDbKeyValue::new(Arc::clone(&store))))?;
    copy.settle_index_files(&catalog, &store, &found)?;
    copy.add_sink_files(&catalog, &store, state, base_dir)?;
    let mut held = BTreeMap::new();
    for (_, table) in catalog.topics.all()? {
        let last =
            catalog.tables.get(table)?.shared(&store).map(|rows| wal::applied_entry_id(&rows)).transpose()?;
        held.extend(last.flatten().map(|last| (table, last)));
    }
    let listing = Listing { format: FORMAT, files: copy.files.clone() };
    copy.add(Path::new(BACKUP_FILE), &serde_json::to_vec_pretty(&listing).map_err(Error::internal)?[..])?;
    copy.finish().map(|()| held)
}

/// Makes a backup of the folder `state`, which another process may own. If none does, it then prunes the logs in Kafka.
pub(crate) fn backup(state: &Path, target: &Path) -> Result<()> {
    let Some(store_path) = StateFolder::existing_store(state)? else {
        refuse!("{} holds no state; name a state folder", state.display())
    };
    let base_dir = folder::last_base_dir(state)?;
    let held = copy_state(state, &store_path, &base_dir, target)?;
    if !held.is_empty() {
        match Engine::open(Config { state_dir: Some(state.to_owned()), ..Config::new(base_dir) }) {
            Ok(engine) => engine.prune_logs(&held),
            Err(error) => {
                tracing::warn!("the backup is whole, but no log in Kafka was pruned, since {error}")
            }
        }
    }
    Ok(())
}

/// Makes `state`, a new or empty folder, from `backup`, and checks every byte on the way.
pub(crate) fn restore(backup: &Path, state: &Path) -> Result<()> {
    let (path, marker) = (backup.join(BACKUP_FILE), backup.join(FORMAT_FILE));
    let read = |path: &Path| {
        let mut bytes = Vec::new();
        match open(path, None).and_then(|mut file| file.read_to_end(&mut bytes)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => refuse!(
                "{} is not a backup, or not a finished one; name a folder that `tidegate backup` made",
                backup.display()
            ),
            read => Ok(read.during("read", path).map(|_| bytes)?),
        }
    };
    folder::check_format(backup, &read(&marker)?)?;
    let damaged = |path: &Path| {
        Error::new(ErrorKind::Unreadable, format!("{} is damaged; restore another backup", path.display()))
    };
    let listing: Listing = serde_json::from_slice(&read(&path)?).map_err(|_| damaged(&path))?;
    if listing.format != FORMAT {
        let why = format!(
            "{} has format {}, and this build reads format {FORMAT}; use the Tidegate that wrote it",
            path.display(),
            listing.format
        );
        return Err(Error::new(ErrorKind::Unreadable, why));
    }
    let stays_inside = |name: &PathBuf| name.components().all(|part| matches!(part, Component::Normal(_)));
    if !listing.files.keys().all(stays_inside)
        || !listing.files.contains_key(&Path::new(STORE_FOLDER).join("CURRENT"))
    {
        return Err(damaged(&path));
    }
    let mut copy = Draft::begin(state)?;
    for (name, listed) in listing.files {
        let path = backup.join(&name);
        if copy.add(&name, open(&path, Some(listed)).during("open", &path)?)? != listed {
            return Err(damaged(&path));
        }
    }
    copy.finish()
}

impl Engine {
    /// Makes a backup in a new or empty folder, and then prunes the logs in Kafka up to what it holds. It blocks.
    pub(crate) fn backup(&self, target: &Path) -> Result<()> {
        let held = copy_state(self.folder.path(), &self.folder.store_path(), &self.config.base_dir, target)?;
        self.prune_logs(&held);
        Ok(())
    }

    fn prune_logs(&self, held: &BTreeMap<u32, i64>) {
        for (id, last) in held {
            let table = self.tables.logged.lock().get(id).cloned();
            if let Some(Err(error)) = table.map(|table| self.prune_log(&table, *last)) {
                tracing::warn!("the backup is whole, but {error}");
            }
        }
    }
}
