//! A file sink's part in a backup: the committed rows that it has yet to show, and the check that its folder is not ahead of the state.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use tidegate_actors::message::Epoch;
use tidegate_actors::runtime::Ledger;
use tidegate_actors::{Error, IoContext, Result};

use super::sink::{FileSinkFolder, Intent, find_file, is_parquet};
use super::staged;
use crate::storage::version_at;

impl FileSinkFolder {
    /// Where a restored state has the committed part of the file `name`.
    pub(super) fn saved(&self, name: &str) -> PathBuf {
        self.saved_files.join(name.rsplit('/').next().unwrap_or(name))
    }

    /// Copies the committed part of each file that has an intent to `folder`, and returns the copies.
    /// The flow may run meanwhile, so a file may have grown or have been shown.
    pub(crate) fn save(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut copies = Vec::new();
        for (name, intent) in self.list_intents()? {
            let (hidden, saved) = (self.hidden(&name), self.saved(&name));
            let copy = folder.join(saved.file_name().unwrap_or_default());
            // It moves through these places in this order.
            let is_missing = |cause: &io::Error| cause.kind() == ErrorKind::NotFound;
            let opened =
                [&hidden, &self.path.join(&name)].into_iter().fold(File::open(saved), |opened, next| {
                    if opened.as_ref().is_err_and(is_missing) { File::open(next) } else { opened }
                });
            let file = match opened {
                Err(cause) if is_missing(&cause) && intent.closed && self.exists() => {
                    continue;
                }
                Err(cause) if is_missing(&cause) => {
                    return Err(Error::Unavailable(format!(
                        "{} held committed rows, and is gone. If it was shown and moved during the backup, try again; if the job has moved, run it once first",
                        hidden.display()
                    )));
                }
                opened => opened.during("open", &hidden)?,
            };
            fs::create_dir_all(folder).during("create the folder", folder)?;
            if is_parquet(&name) {
                staged::copy_first_rows(file, intent.rows, &copy, self.options.compression)?;
            } else {
                let copied = File::create(&copy)
                    .and_then(|mut copy| io::copy(&mut file.take(intent.bytes), &mut copy));
                if copied.during("copy", &hidden)? < intent.bytes {
                    return Err(ErrorKind::UnexpectedEof).during("copy", &hidden);
                }
            }
            copies.push(copy);
        }
        Ok(copies)
    }

    /// Makes the saved copy of the file `name`, if there is one, its hidden file.
    pub(super) fn put_back(&self, name: &str) -> Result<()> {
        let (saved, hidden) = (self.saved(name), self.hidden(name));
        if !saved.exists() || self.is_shown(name)? {
            return Ok(());
        }
        fs::copy(&saved, &hidden).and_then(|_| File::open(&hidden)?.sync_all()).during("write", &hidden)
    }

    fn has_other_rows(&self, name: &str, intent: &Intent) -> Result<bool> {
        let (shown, hidden) = (self.path.join(name), self.hidden(name));
        let version = |path: &Path| version_at(path).during("read", path);
        let differs = |path: &Path, version| Ok(staged::count_rows(path, version)? != intent.rows);
        match (version(&shown)?, version(&hidden)?) {
            (Some(version), _) if is_parquet(name) => differs(&shown, version),
            (Some(version), _) => Ok(version.bytes != intent.bytes),
            // Once it is converted, it cannot be cut back.
            (None, Some(version))
                if is_parquet(name) && !self.saved(name).exists() && staged::is_converted(&hidden)? =>
            {
                differs(&hidden, version)
            }
            _ => Ok(false),
        }
    }

    /// Refuses a folder that shows rows which the flow would write again, as after the restore of an older state.
    ///
    /// A file is named after the last barrier before it, and shown only after a later one is committed.
    pub(crate) fn check_is_not_ahead(&self) -> Result<()> {
        let Epoch(committed) = Ledger::read(&self.store, self.intents.owner)?.epoch;
        let is_later = |name: &String| {
            let epoch =
                name.strip_prefix(&self.prefix).and_then(|rest| rest.split('-').next()?.parse::<u64>().ok());
            epoch.is_some_and(|epoch| epoch >= committed)
        };
        let mut ahead = Vec::new();
        for (name, intent) in self.list_intents()? {
            ahead.extend(self.has_other_rows(&name, &intent)?.then_some(name));
        }
        if let Some(name) = find_file(&self.path, &is_later)? {
            ahead.push(format!(
                "each file like {name} whose first number after {} is {committed} or more",
                self.prefix
            ));
        }
        if ahead.is_empty() {
            return Ok(());
        }
        Err(Error::Input(format!(
            "{} is ahead of this state, so its later rows would be written twice. Restore a newer backup, or remove {}",
            self.path.display(),
            ahead.join(", and ")
        )))
    }
}
