//! An index in object storage. The state folder then has copies of its files, which are fetched whole when they are first needed.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use tidegate_actors::{IoContext, Result};

use super::Indexes;
use crate::catalog::{BucketFile, IndexHead};
use crate::storage::objects;

/// Where the files of one index are.
pub(crate) struct Home {
    pub(super) local: PathBuf,
    pub(super) remote: Option<PathBuf>,
}

impl From<PathBuf> for Home {
    fn from(local: PathBuf) -> Self {
        Self { local, remote: None }
    }
}

impl Indexes {
    pub(super) fn home(&self, head: &IndexHead) -> Home {
        let shared = self.setup.shared.as_ref().map(|(_, root)| root.as_path());
        let root = head.options.get("path").map(Path::new).or(shared);
        Home { local: self.folder(head.id), remote: root.map(|root| root.join(head.id.to_string())) }
    }

    /// Removes what the store has of an index that has left the catalog.
    pub(crate) fn remove_objects(&self, head: &IndexHead) -> Result<()> {
        let home = self.home(head);
        if self.setup.touches_files { home.remove(&home.objects()?) } else { Ok(()) }
    }
}

impl Home {
    fn name(&self, path: &Path) -> String {
        path.strip_prefix(&self.local).unwrap_or(path).to_string_lossy().into_owned()
    }

    /// The local paths of what the store has. Nothing is among them that an index would not have written.
    pub(super) fn objects(&self) -> Result<Vec<PathBuf>> {
        let Some(remote) = &self.remote else { return Ok(Vec::new()) };
        let is_own = |name: &str| {
            let parts = name.split_once('/').and_then(|(folder, file)| Some((folder, file.split_once('.')?)));
            parts.is_some_and(|(folder, (bucket, extension))| {
                folder.parse::<u32>().is_ok()
                    && bucket.parse::<u16>().is_ok()
                    && ["parquet", "pages"].contains(&extension)
            })
        };
        let all = objects::list(remote).during("list", remote)?;
        Ok(all.iter().filter(|(name, _)| is_own(name)).map(|(name, _)| self.local.join(name)).collect())
    }

    /// Removes the objects for some local paths.
    pub(super) fn remove(&self, paths: &[PathBuf]) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        objects::remove(remote, paths.iter().map(|path| self.name(path))).during("remove from", remote)
    }

    pub(super) fn upload(&self, file: &BucketFile) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let mut pairs = file.paths(&self.local).into_iter().zip(file.paths(remote));
        pairs.try_for_each(|(from, to)| objects::upload(&from, &to).during("copy to", &to))
    }

    /// What `open` makes of the file at a local `path`, which is fetched if it is not there.
    pub(super) fn open<T>(&self, path: &Path, open: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        match (open(path), &self.remote, path.parent()) {
            (Err(cause), Some(remote), Some(folder)) if cause.kind() == ErrorKind::NotFound => {
                let mut object = objects::reader(&remote.join(self.name(path)))?;
                fs::create_dir_all(folder)?;
                let mut draft = NamedTempFile::new_in(folder)?;
                io::copy(&mut object, &mut draft)?;
                draft.as_file().sync_data()?;
                draft.persist(path)?;
                open(path)
            }
            (opened, ..) => opened,
        }
    }
}
