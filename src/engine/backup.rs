//! A backup: a copy of the state folder as of one moment, which is itself a state folder.

use std::fs::{self, File};
use std::path::Path;

use tidegate_actors::IoContext;

use super::Engine;
use super::folder::StateFolder;
use crate::error::{Error, ErrorKind, Result, refuse};

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir(to).during("create", to)?;
    for entry in fs::read_dir(from).during("read", from)? {
        let name = entry.during("read", from)?.file_name();
        let (from, to) = (from.join(&name), to.join(&name));
        if from.is_dir() {
            copy_folder(&from, &to)?;
        } else {
            fs::copy(&from, &to).and_then(|_| File::open(&to)?.sync_all()).during("copy", &from)?;
        }
    }
    Ok(File::open(to).and_then(|folder| folder.sync_all()).during("sync", to)?)
}

impl Engine {
    /// Refuses a folder in which opening would make new state.
    pub(crate) fn check_has_state(folder: &Path) -> Result<()> {
        let Some(_) = StateFolder::existing_store(folder)? else {
            refuse!("{} holds no state; name a state folder", folder.display())
        };
        Ok(())
    }

    /// Makes a backup in a new or empty folder, and then prunes the write-ahead logs up to what it holds. It blocks.
    pub(crate) fn backup(&self, target: &Path) -> Result<()> {
        if fs::read_dir(target).is_ok_and(|mut entries| entries.next().is_some()) {
            refuse!("{} is not empty; name a new folder for the backup", target.display());
        }
        let mut held = Vec::new();
        for table in self.logged_tables() {
            held.extend(table.applied_entry_id()?.map(|last| (table, last)));
        }
        let (version, folder, indexes) =
            (self.catalog.version(), StateFolder::claim(target)?, &self.indexes.setup.root);
        self.store.copy_to(&folder.store_path())?;
        if indexes.exists() {
            copy_folder(indexes, &folder.indexes_path(None))?;
            if self.catalog.version() != version {
                let why = format!(
                    "an index may have changed during the backup; remove {}, and try again",
                    target.display()
                );
                return Err(Error::new(ErrorKind::Unavailable, why));
            }
        }
        folder.mark_created()?;
        for (table, last) in held {
            self.prune_log(&table, last)
                .unwrap_or_else(|error| tracing::warn!("the backup is whole, but {error}"));
        }
        Ok(())
    }
}
