//! Finds the files of a table's `'path'`: one file, everything under a folder, or the matches of a glob.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use tidegate_actors::{Error, IoContext, Result};

/// A file as a listing found it.
pub(super) struct Listed {
    /// Its path below the table's folder, which stays the same when the job's folder moves.
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) metadata: Metadata,
}

/// Where a table's files are.
pub(crate) struct Location {
    base_dir: PathBuf,
    written: String,
}

/// What a walk takes.
struct Walk {
    /// By depth below the root; absent for everything.
    patterns: Option<(Pattern, Option<usize>)>,
    /// Links can lead to one file or folder twice.
    seen: HashSet<(u64, u64)>,
    found: Vec<Listed>,
}

fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

fn is_hidden(name: &OsStr) -> bool {
    matches!(name.as_encoded_bytes(), [b'.' | b'_', ..])
}

/// `None` for what was removed a moment ago.
fn unless_gone<T>(result: std::io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).during("read", path),
    }
}

impl Location {
    pub(crate) fn new(base_dir: &Path, written: &str) -> Self {
        Self { base_dir: base_dir.to_owned(), written: written.to_owned() }
    }

    /// A file's path as messages show it.
    pub(super) fn show(&self, path: &Path) -> String {
        path.strip_prefix(&self.base_dir).unwrap_or(path).display().to_string()
    }

    /// The files, by name. `None` if the path names nothing that exists.
    pub(super) fn list(&self) -> Result<Option<Vec<Listed>>> {
        let mut root = self.base_dir.join(&self.written);
        let mut patterns = None;
        if !root.exists() && has_wildcard(&self.written) {
            let wildcard = self.written.find(['*', '?', '[']).unwrap_or_default();
            let (folder, glob) =
                self.written.split_at(self.written[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
            let glob = glob.trim_end_matches('/');
            let pattern = Pattern::new(glob).map_err(|cause| {
                Error::Input(format!("'path' = '{}' is not a valid glob: {}", self.written, cause.msg))
            })?;
            root = self.base_dir.join(folder);
            patterns = Some((pattern, (!glob.contains("**")).then(|| glob.split('/').count())));
        }
        let Some(metadata) = unless_gone(fs::metadata(&root), &root)? else { return Ok(None) };
        if metadata.is_file() {
            let name = root.file_name().unwrap_or_default().to_string_lossy().into_owned();
            return Ok(Some(vec![Listed { name, path: root, metadata }]));
        } else if !metadata.is_dir() {
            return Err(Error::Input(format!(
                "{} is a pipe or a device, which cannot be read again after a crash; save its content to a file",
                self.show(&root)
            )));
        }
        let mut walk = Walk { seen: [(metadata.dev(), metadata.ino())].into(), patterns, found: Vec::new() };
        walk.folder(&root, "", walk.patterns.is_none())?;
        Ok(Some(walk.found))
    }

    /// Whether the path names `folder`, something in it, or a folder that it is listed under.
    pub(crate) fn reaches(&self, folder: &Path) -> bool {
        let root = self.base_dir.join(&self.written);
        root.starts_with(folder) || folder.strip_prefix(&root).is_ok_and(|below| !below.iter().any(is_hidden))
    }

    pub(super) fn missing(&self) -> Error {
        Error::Input(format!(
            "{} does not exist; check the table's 'path'. A relative one starts at the script's folder",
            self.base_dir.join(&self.written).display()
        ))
    }
}

impl Walk {
    /// Adds what is under `folder`, whose name starts with `prefix`. With `takes_all`, no pattern applies.
    fn folder(&mut self, folder: &Path, prefix: &str, takes_all: bool) -> Result<()> {
        let Some(entries) = unless_gone(fs::read_dir(folder), folder)? else { return Ok(()) };
        let mut names = entries
            .map(|entry| entry.map(|entry| entry.file_name()))
            .collect::<std::io::Result<Vec<_>>>()
            .during("read", folder)?;
        names.retain(|name| !is_hidden(name));
        names.sort();
        for name in names {
            let (path, name) = (folder.join(&name), format!("{prefix}{}", name.to_string_lossy()));
            let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
            let glob = self.patterns.as_ref().filter(|_| !takes_all);
            let is_taken = glob.is_none_or(|(pattern, _)| pattern.matches_with(&name, options));
            let may_hold_matches =
                glob.is_some_and(|(_, depth)| depth.is_none_or(|depth| name.split('/').count() < depth));
            if !is_taken && !may_hold_matches {
                continue;
            }
            let Some(metadata) = unless_gone(fs::metadata(&path), &path)? else { continue };
            if !(metadata.is_dir() || (is_taken && metadata.is_file()))
                || !self.seen.insert((metadata.dev(), metadata.ino()))
            {
                continue;
            }
            if metadata.is_dir() {
                self.folder(&path, &format!("{name}/"), is_taken)?;
            } else {
                self.found.push(Listed { name, path, metadata });
            }
        }
        Ok(())
    }
}
