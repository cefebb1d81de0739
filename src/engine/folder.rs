//! The state folder: its format version, its owner's lock, and the store.
//!
//! `FORMAT` is written once the store exists. So a folder that has it and no store is damaged, and one
//! that lacks it is new or was cut off while it was being made.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tempfile::TempDir;
use tidegate_actors::IoContext;

use crate::error::{Error, ErrorKind, Result, refuse};

pub(super) const FORMAT_FILE: &str = "FORMAT";
const FORMAT: &str = "tidegate state 1";
const OWNER_FILE: &str = "OWNER";
const BASE_FILE: &str = "BASE";
pub(super) const BACKUP_FILE: &str = "BACKUP";
pub(super) const SAVED_FOLDER: &str = "saved";
pub(super) const STORE_FOLDER: &str = "db";
pub(super) const INDEXES_FOLDER: &str = "indexes";
const SPILL_FOLDER: &str = "spill";

/// It lasts no longer than its file is open, so it ends with the process however that ends.
pub(super) struct OwnerLock {
    file: File,
    process: u32,
    /// Its file's path, if that goes with it.
    removes: Option<PathBuf>,
}

/// To close the file is not enough: a child that any thread of the host is starting has it open too, until its `exec`.
impl Drop for OwnerLock {
    fn drop(&mut self) {
        // A forked copy of the host must leave the lock to the original.
        if self.process == std::process::id() {
            self.removes.iter().for_each(|path| drop(fs::remove_file(path)));
            drop(self.file.unlock());
        }
    }
}

pub(super) enum StateFolder {
    Temporary(TempDir),
    Claimed { path: PathBuf, sinks: Mutex<HashMap<PathBuf, OwnerLock>>, _lock: OwnerLock },
}

impl StateFolder {
    pub(super) fn temporary() -> Result<Self> {
        Ok(Self::Temporary(
            TempDir::with_prefix("tidegate-")
                .during("create a temporary folder in", &std::env::temp_dir())?,
        ))
    }

    /// Makes this process the one owner of the folder at `path`, which is created if need be.
    pub(super) fn claim(path: &Path) -> Result<Self> {
        check_is_local(path)?;
        fs::create_dir_all(path).during("create the state folder", path)?;
        let owner = path.join(OWNER_FILE);
        if Self::existing_store(path)?.is_none()
            && !owner.exists()
            && let Some(name) = first_entry(path, &[OWNER_FILE])?
        {
            refuse!(
                "{} is not a state folder, and holds other files, such as {name}; name a new or empty folder",
                path.display()
            );
        } else if path.join(BACKUP_FILE).exists() {
            refuse!(
                "{0} is a backup; make a state folder of it with `tidegate restore {0} --state DIR`",
                path.display()
            );
        }
        let file = File::options().create(true).append(true).open(&owner).during("open", &owner)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(cause)) => return Ok(Err(cause).during("lock", &owner)?),
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(&owner).ok().and_then(|pid| pid.trim().parse::<u32>().ok());
                let first = pid.map_or_else(|| "another process".to_owned(), |pid| format!("process {pid}"));
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!(
                        "the state folder {} is in use by {first}; stop that one, name another folder, or read this one with `tidegate sql --read-only`",
                        path.display()
                    ),
                ));
            }
        }
        let mut lock = OwnerLock { file, process: std::process::id(), removes: None };
        lock.file
            .set_len(0)
            .and_then(|()| writeln!(lock.file, "{}", lock.process))
            .during("write", &owner)?;
        Ok(Self::Claimed { path: path.to_owned(), sinks: Mutex::default(), _lock: lock })
    }

    /// Locks the file at `path` in a sink's folder, to keep out a copy of this state, whose flow would name its files alike.
    /// A folder that cannot be written is left for the flow to report.
    pub(super) fn claim_sink(&self, path: &Path) -> Result<()> {
        let Self::Claimed { sinks, .. } = self else { return Ok(()) };
        let mut sinks = sinks.lock();
        if sinks.contains_key(path) {
            return Ok(());
        }
        let Ok(file) = File::options().create(true).append(true).open(path) else { return Ok(()) };
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let why = format!(
                "a job on a copy of this state writes to {}; stop that one, or read this state with `tidegate sql --read-only`",
                path.parent().unwrap_or(path).display()
            );
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        let lock = OwnerLock { file, process: std::process::id(), removes: Some(path.to_owned()) };
        sinks.insert(path.to_owned(), lock);
        Ok(())
    }

    pub(super) fn release_sink(&self, path: &Path) {
        if let Self::Claimed { sinks, .. } = self {
            sinks.lock().remove(path);
        }
    }

    /// The store of the state folder at `path`, or `None` if that is yet to be made.
    pub(super) fn existing_store(path: &Path) -> Result<Option<PathBuf>> {
        let (marker, store) = (path.join(FORMAT_FILE), path.join(STORE_FOLDER));
        let format = match fs::read(&marker) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.during("read", &marker)?,
        };
        check_format(path, &format)?;
        if store.join("CURRENT").exists() {
            return Ok(Some(store));
        }
        Err(unreadable(
            path,
            format!(
                "has lost its store, {STORE_FOLDER}/; restore a backup, or remove the folder to start afresh"
            ),
        ))
    }

    pub(super) fn path(&self) -> &Path {
        match self {
            Self::Temporary(folder) => folder.path(),
            Self::Claimed { path, .. } => path,
        }
    }

    pub(super) fn store_path(&self) -> PathBuf {
        self.path().join(STORE_FOLDER)
    }

    /// Where indexes are: in this folder, unless the catalog is that of an `original`.
    pub(super) fn indexes_path(&self, original: Option<&Path>) -> PathBuf {
        original.unwrap_or(self.path()).join(INDEXES_FOLDER)
    }

    /// The place for files that no later run needs. It removes those of an earlier one.
    pub(super) fn clear_spill(&self) -> Result<PathBuf> {
        let path = self.path().join(SPILL_FOLDER);
        if path.exists() {
            fs::remove_dir_all(&path).during("remove", &path)?;
        }
        Ok(path)
    }

    /// Where a restore has put the committed rows that file sinks had yet to show.
    pub(super) fn saved_path(&self) -> PathBuf {
        self.path().join(SAVED_FOLDER)
    }

    /// Records, durably, that the store exists.
    pub(super) fn mark_created(&self) -> Result<()> {
        if let Self::Claimed { path, .. } = self { mark_whole(path) } else { Ok(()) }
    }

    /// Notes where its job's relative paths start.
    pub(super) fn note_base_dir(&self, base_dir: &Path) -> Result<()> {
        let Self::Claimed { path, .. } = self else { return Ok(()) };
        // Where it can be, that is kept as a way up from here, which holds when the job's folder moves.
        let (real, file) = (fs::canonicalize(path).during("find", path)?, path.join(BASE_FILE));
        let way = real
            .strip_prefix(base_dir)
            .map_or(base_dir.to_owned(), |below| below.iter().map(|_| "..").collect());
        if fs::read(&file).is_ok_and(|noted| noted == way.as_os_str().as_bytes()) {
            return Ok(());
        }
        Ok(fs::write(&file, way.as_os_str().as_bytes()).during("write", &file)?)
    }
}

fn unreadable(path: &Path, why: String) -> Error {
    Error::new(ErrorKind::Unreadable, format!("the state folder {} {why}", path.display()))
}

/// Fails unless `marker` is the content of a `FORMAT` that this build reads.
pub(super) fn check_format(path: &Path, marker: &[u8]) -> Result<()> {
    let why = match String::from_utf8_lossy(marker).trim() {
        FORMAT => return Ok(()),
        other if !other.starts_with("tidegate state ") => {
            format!("has a damaged {FORMAT_FILE} file; restore a backup")
        }
        other => format!(
            "has the format {other:.40?}, and this build reads {FORMAT:?}; use the Tidegate that wrote it"
        ),
    };
    Err(unreadable(path, why))
}

pub(super) fn check_is_local(path: &Path) -> Result<()> {
    if crate::storage::is_remote(path) {
        refuse!("{} cannot be a state folder, which is on a disk; a backup can go there", path.display());
    }
    Ok(())
}

/// Where relative paths started for the last owner of the state folder at `path`.
pub(super) fn last_base_dir(path: &Path) -> Result<PathBuf> {
    let way = OsString::from_vec(fs::read(path.join(BASE_FILE)).unwrap_or_default());
    Ok(fs::canonicalize(path).during("find", path)?.join(way))
}

/// Something in a folder that keeps it from counting as empty.
pub(super) fn first_entry(path: &Path, ignored: &[&str]) -> Result<Option<String>> {
    let mut names = fs::read_dir(path)
        .during("read", path)?
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned());
    Ok(names.find(|name| !name.starts_with('.') && name != "lost+found" && !ignored.contains(&name.as_str())))
}

/// Writes `FORMAT`, durably, in a folder whose store is complete.
pub(super) fn mark_whole(path: &Path) -> Result<()> {
    let (marker, draft) = (path.join(FORMAT_FILE), path.join(".format"));
    if marker.exists() {
        return Ok(());
    }
    let write = || {
        let mut file = File::create(&draft)?;
        writeln!(file, "{FORMAT}")?;
        file.sync_all()?;
        fs::rename(&draft, &marker)?;
        [path, &path.join("..")].into_iter().try_for_each(|folder| File::open(folder)?.sync_all())
    };
    Ok(write().during("write", &marker)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_free_once_let_go_though_a_child_process_still_has_its_lock_file() {
        let folder = TempDir::new().unwrap();
        let claimed = StateFolder::claim(folder.path()).unwrap();
        let StateFolder::Claimed { _lock: lock, .. } = &claimed else { unreachable!() };
        // A fork copies descriptors in just this way.
        let _in_child = lock.file.try_clone().unwrap();
        assert_eq!(StateFolder::claim(folder.path()).err().unwrap().kind(), ErrorKind::Unavailable);
        drop(claimed);
        StateFolder::claim(folder.path()).unwrap();
    }
}
