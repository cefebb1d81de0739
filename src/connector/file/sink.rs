//! The exactly-once file sink.
//!
//! Each actor writes to a hidden file at the top of the folder, one for each partition. At a barrier the file is synced and its length is stored as an
//! intent. After the commit that closes it, it is renamed into view and the intent is removed.
//! Recovery cuts every file that has an intent to its stored length, shows it, and deletes the
//! flow's other hidden files. Each of those steps can be repeated. A Parquet file is [staged](super::staged) in another form.
//!
//! For object storage the hidden files are in the state folder, and to show one is to upload it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};
use tidegate_actors::state::{Family, StateTableId, Store, record};
use tidegate_actors::{Error, IoContext, Result};

use super::{FileOptions, staged};
use crate::format::Format;
use crate::storage::{self, is_remote, objects, sync_folder};

const PART: &str = "part-";
/// In the state folder, beside the saved files.
const STAGED_FOLDER: &str = "staged";

/// Stored under the file's visible path in the folder.
#[derive(Serialize, Deserialize)]
pub(super) struct Intent {
    pub(super) bytes: u64,
    pub(super) rows: u64,
    /// Whether it may have been shown already.
    pub(super) closed: bool,
}

/// One flow's part of a sink's folder.
pub(crate) struct FileSinkFolder {
    pub(super) path: PathBuf,
    /// Where its hidden files are.
    pub(super) staging: PathBuf,
    pub(super) options: FileOptions,
    /// What the names of this flow's files start with.
    pub(super) prefix: String,
    pub(super) store: Arc<Store>,
    pub(super) intents: StateTableId,
    /// Where a restore has put the committed part of each hidden file.
    pub(super) saved_files: PathBuf,
}

/// A name such as the files of a sink with these `options` have.
pub(super) fn typical_name(options: &FileOptions) -> String {
    format!("{PART}{:016}-{:010}-000-{:08}.{}", 0, 0, 0, extension(options))
}

/// Whether a sink gave a file its name.
pub(super) fn is_sink_file(name: &str) -> bool {
    let fields = name.strip_prefix(PART).and_then(|rest| rest.split('.').next()).map(|stem| stem.split('-'));
    fields.is_some_and(|fields| matches!(Vec::from_iter(fields.map(str::len))[..], [16, (10..), 3, (8..)]))
}

pub(super) fn extension(options: &FileOptions) -> &'static str {
    match options.format.format {
        Format::Csv => "csv",
        Format::Json | Format::DebeziumJson => "json",
        Format::Parquet => "parquet",
        Format::Raw => "txt",
    }
}

pub(super) fn is_parquet(name: &str) -> bool {
    name.ends_with(".parquet")
}

fn names_in(path: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.during("read the folder", path)?,
    };
    entries
        .map(|entry| Ok(entry.during("read the folder", path)?.file_name().to_string_lossy().into_owned()))
        .collect()
}

/// The first of a sink's files under `path`, or under its partitions, whose name is `wanted`.
pub(super) fn find_file(path: &Path, wanted: &dyn Fn(&String) -> bool) -> Result<Option<String>> {
    if is_remote(path) {
        let all = objects::list(path).during("list", path)?;
        let own = all.iter().filter(|(name, _)| name.rsplit('/').skip(1).all(|folder| folder.contains('=')));
        return Ok(own.filter_map(|(name, _)| name.rsplit('/').next().map(str::to_owned)).find(wanted));
    }
    for name in names_in(path)? {
        let is_partition =
            name.contains('=') && fs::symlink_metadata(path.join(&name)).is_ok_and(|entry| entry.is_dir());
        if let Some(found) =
            if is_partition { find_file(&path.join(name), wanted)? } else { Some(name).filter(wanted) }
        {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// Makes a folder, and each missing one above it, durably.
fn create_folder(path: &Path) -> Result<()> {
    let missing: Vec<_> =
        path.ancestors().take_while(|folder| !folder.exists()).filter_map(Path::parent).collect();
    fs::create_dir_all(path).during("create the folder", path)?;
    missing.into_iter().try_for_each(sync_folder)
}

impl FileSinkFolder {
    pub(crate) fn new(
        base_dir: &Path,
        options: &FileOptions,
        token: &str,
        store: &Arc<Store>,
        intents: StateTableId,
        saved_files: PathBuf,
    ) -> Self {
        let path = storage::join(base_dir, &options.path);
        Self {
            staging: if is_remote(&path) { saved_files.with_file_name(STAGED_FOLDER) } else { path.clone() },
            path,
            options: options.clone(),
            prefix: format!("{PART}{token}-"),
            store: Arc::clone(store),
            intents,
            saved_files,
        }
    }

    /// Refuses a folder to which a flow would add a second copy of the output: one with files that have none of these `tokens`.
    pub(crate) fn check_is_free(&self, tokens: &[&str]) -> Result<()> {
        if self.path.is_file() {
            return Err(Error::Input(format!(
                "{} is a file, and a sink writes to a folder; change the table's 'path'",
                self.path.display()
            )));
        }
        let is_foreign = |name: &String| {
            name.strip_prefix(PART).is_some_and(|rest| !tokens.iter().any(|token| rest.starts_with(token)))
        };
        match if self.options.appends { None } else { find_file(&self.path, &is_foreign)? } {
            Some(name) => Err(Error::Input(format!(
                "{} holds the files of another flow or run, such as {name}. Empty it, resume that run with its --state, or set 'sink.existing' = 'append'",
                self.path.display()
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn exists(&self) -> bool {
        self.staging.is_dir()
    }

    pub(super) fn is_shown(&self, name: &str) -> Result<bool> {
        let path = self.path.join(name);
        Ok(storage::version_at(&path).during("read", &path)?.is_some())
    }

    /// The file whose lock stands for this part of the folder.
    pub(crate) fn lock_path(&self) -> PathBuf {
        self.staging.join(format!(".{}.lock", self.prefix.trim_end_matches('-')))
    }

    pub(super) fn hidden(&self, name: &str) -> PathBuf {
        self.staging.join(format!(".{}.inprogress", name.rsplit('/').next().unwrap_or(name)))
    }

    /// Makes the folder, unless it has vanished with committed rows in it, as that of a disk does that is not mounted.
    pub(crate) fn create(&self) -> Result<()> {
        if !self.exists()
            && !is_remote(&self.path)
            && self.list_intents()?.iter().any(|(name, _)| !self.saved(name).exists())
        {
            return Err(Error::Unavailable(format!(
                "the folder {} held committed rows, and is gone. Put it back, or DROP the flow to start afresh",
                self.path.display()
            )));
        }
        create_folder(&self.staging)
    }

    pub(super) fn list_intents(&self) -> Result<Vec<(String, Intent)>> {
        let intents = record::list(&self.store, self.intents, &[])?.into_iter();
        Ok(intents.map(|(name, intent)| (String::from_utf8_lossy(&name).into_owned(), intent)).collect())
    }

    /// Shows what was committed, and removes what was not.
    pub(crate) fn recover(&self) -> Result<()> {
        for (name, intent) in self.list_intents()? {
            self.put_back(&name)?;
            let (hidden, shown) = (self.hidden(&name), self.path.join(&name));
            let lost = |what| {
                Error::Input(format!(
                    "{} held committed rows, and {what}. Put it back, or DROP the flow to start afresh",
                    hidden.display()
                ))
            };
            match File::options().write(true).open(&hidden) {
                _ if self.is_shown(&name)? => {}
                Err(cause) if cause.kind() == ErrorKind::NotFound && intent.closed => tracing::warn!(
                    "{} is gone. It was committed, and is taken to have been shown and then moved",
                    shown.display()
                ),
                Err(cause) if cause.kind() == ErrorKind::NotFound => return Err(lost("is gone")),
                Ok(_) if is_parquet(&name) && staged::is_converted(&hidden)? => {
                    self.rename(&name, intent.rows)?
                }
                opened => {
                    let file = opened.during("open", &hidden)?;
                    if file.metadata().during("read", &hidden)?.len() < intent.bytes {
                        return Err(lost("has been cut short"));
                    }
                    file.set_len(intent.bytes).and_then(|()| file.sync_all()).during("truncate", &hidden)?;
                    self.rename(&name, intent.rows)?;
                }
            }
            drop(fs::remove_file(self.saved(&name)));
            self.forget(&name)?;
        }
        let uncommitted = names_in(&self.staging)?
            .into_iter()
            .filter(|name| name.strip_prefix('.').is_some_and(|name| name.starts_with(&self.prefix)));
        uncommitted
            .map(|name| self.staging.join(name))
            .try_for_each(|path| fs::remove_file(&path).during("remove", &path))
    }

    pub(super) fn rename(&self, name: &str, rows: u64) -> Result<()> {
        let (hidden, shown) = (self.hidden(name), self.path.join(name));
        if is_parquet(name) && !staged::is_converted(&hidden)? {
            staged::convert(&hidden, rows, self.options.compression)?;
        }
        if is_remote(&shown) {
            objects::upload(&hidden, &shown).during("publish", &shown)?;
            return fs::remove_file(&hidden).during("remove", &hidden);
        }
        let folder = shown.parent().unwrap_or(&self.path);
        if folder != self.path {
            create_folder(folder)?;
        }
        let renamed = match renameat_with(CWD, &hidden, CWD, &shown, RenameFlags::NOREPLACE) {
            // Some file systems lack the flag. No other flow makes this name, so a check will do.
            Err(rustix::io::Errno::INVAL) if !shown.exists() => fs::rename(&hidden, &shown),
            renamed => renamed.map_err(Into::into),
        };
        renamed.during("publish", &shown)?;
        if folder != self.path {
            sync_folder(folder)?;
        }
        sync_folder(&self.path)
    }

    pub(super) fn forget(&self, name: &str) -> Result<()> {
        self.store.write(Family::State, &[record::delete(self.intents, name.as_bytes())])
    }
}
