//! Finds the files of a table's `'path'`: one file, everything under a folder, or the matches of a glob.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use glob::{MatchOptions, Pattern};
use tidegate_actors::{Error, IoContext, Result};

use super::stdin::{self, Spool};
use crate::connector::folders::{BaseDir, resolved};
use crate::storage::{self, Version, objects};

/// A file as a listing found it.
#[derive(Clone)]
pub(super) struct Listed {
    /// Its path below the table's folder, which stays the same when the job's folder moves.
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) version: Version,
}

/// Tells by its name whether a file need not be read, since an index or another partition of the flow answers for it.
pub(crate) type Skips = Arc<dyn Fn(&str) -> Result<bool> + Send + Sync>;

/// Where a table's files are.
#[derive(Clone)]
pub(crate) struct Location {
    skips: Option<Skips>,
    base_dir: BaseDir,
    written: String,
}

/// What a walk takes.
struct Walk<'a> {
    base_dir: &'a BaseDir,
    /// By depth below the root; absent for everything.
    patterns: Option<(Pattern, Option<usize>)>,
    /// Links can lead to one file or folder twice.
    seen: HashSet<(u64, u64)>,
    found: Vec<Listed>,
}

const GLOB: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// Whether `name` is `original` with a number or a date after it.
pub(super) fn is_rotation_of(name: &str, original: &str) -> bool {
    name.strip_prefix(original)
        .is_some_and(|suffix| matches!(suffix.as_bytes(), [b'.' | b'-' | b'_', b'0'..=b'9', ..]))
}

pub(super) fn is_stdin(path: &str) -> bool {
    matches!(path, "-" | "/dev/stdin")
}

fn is_hidden(name: &OsStr) -> bool {
    matches!(name.as_encoded_bytes(), [b'.' | b'_', ..])
}

/// Whether a table takes the file at this path `below` its folder.
fn is_taken(below: &Path, pattern: Option<&Pattern>) -> bool {
    !below.iter().any(is_hidden)
        && pattern.is_none_or(|pattern| below.ancestors().any(|name| pattern.matches_path_with(name, GLOB)))
}

/// `None` for what was removed a moment ago.
fn unless_gone<T>(result: std::io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).during("read", path),
    }
}

impl Location {
    pub(crate) fn new(base_dir: &BaseDir, written: &str) -> Self {
        Self { base_dir: base_dir.clone(), written: written.to_owned(), skips: None }
    }

    pub(crate) fn skipping(self, skips: Option<Skips>) -> Self {
        Self { skips, ..self }
    }

    pub(super) fn is_stdin(&self) -> bool {
        is_stdin(&self.written)
    }

    pub(super) fn is_remote(&self) -> bool {
        storage::is_remote(&self.written)
    }

    /// Whether it is standard input, and that has not ended.
    pub(super) fn is_open(&self) -> Result<bool> {
        Ok(self.is_stdin() && !Spool::get()?.has_ended()?)
    }

    /// If it is standard input, waits until that has ended or has `bytes`.
    pub(super) fn wait_for(&self, bytes: u64) -> Result<()> {
        if self.is_stdin() { Spool::get()?.wait_for(bytes) } else { Ok(()) }
    }

    /// A file's path as messages show it.
    pub(super) fn show(&self, path: &Path) -> String {
        if self.is_stdin() {
            return stdin::NAME.to_owned();
        }
        path.strip_prefix(&*self.base_dir).unwrap_or(path).display().to_string()
    }

    /// The file or folder that the path starts with, and the glob that follows it.
    fn root(&self) -> Result<(PathBuf, Option<Pattern>)> {
        let whole = storage::join(&self.base_dir, &self.written);
        let Some(wildcard) = self.written.find(['*', '?', '[']).filter(|_| !whole.exists()) else {
            return Ok((whole, None));
        };
        let (folder, glob) =
            self.written.split_at(self.written[..wildcard].rfind('/').map_or(0, |slash| slash + 1));
        let pattern = Pattern::new(glob.trim_end_matches('/')).map_err(|cause| {
            Error::Input(format!("'path' = '{}' is not a valid glob: {}", self.written, cause.msg))
        })?;
        Ok((storage::join(&self.base_dir, folder), Some(pattern)))
    }

    /// The files, by name. `None` if the path names nothing that exists.
    pub(super) fn list(&self) -> Result<Option<Vec<Listed>>> {
        let Some(skips) = &self.skips else { return self.list_all() };
        let kept = |file: Listed| skips(&file.name).map(|skips| (!skips).then_some(file)).transpose();
        self.list_all()?.map(|files| files.into_iter().filter_map(kept).collect()).transpose()
    }

    /// Fails if it starts where tables may not go. A listing checks each file below that too.
    pub(super) fn check(&self) -> Result<()> {
        if self.is_stdin() && self.base_dir.is_limited() {
            return Err(Error::Input(
                "a server does not read standard input; name a file in 'path'".to_owned(),
            ));
        }
        self.base_dir.check(&self.root()?.0)
    }

    fn list_all(&self) -> Result<Option<Vec<Listed>>> {
        self.check()?;
        if self.is_stdin() {
            return Ok(Some(vec![Spool::get()?.listed()?]));
        }
        let (root, pattern) = self.root()?;
        if self.is_remote() {
            return self.list_objects(root, pattern.as_ref());
        }
        let patterns = pattern.map(|pattern| {
            let depth = (!pattern.as_str().contains("**")).then(|| pattern.as_str().split('/').count());
            (pattern, depth)
        });
        let Some(metadata) = unless_gone(fs::metadata(&root), &root)? else { return Ok(None) };
        if metadata.is_file() {
            let name = root.file_name().unwrap_or_default().to_string_lossy().into_owned();
            return Ok(Some(vec![Listed { name, path: root, version: Version::of(&metadata) }]));
        } else if !metadata.is_dir() {
            return Err(Error::Input(format!(
                "{} is a pipe or a device, which cannot be read again after a crash; save its content to a file, or pipe it to standard input with 'path' = '-'",
                self.show(&root)
            )));
        }
        let mut walk = Walk {
            base_dir: &self.base_dir,
            seen: [(metadata.dev(), metadata.ino())].into(),
            patterns,
            found: Vec::new(),
        };
        walk.folder(&root, "", walk.patterns.is_none())?;
        Ok(Some(walk.found))
    }

    /// A store has no folders, so one with no object in it does not exist.
    fn list_objects(&self, root: PathBuf, pattern: Option<&Pattern>) -> Result<Option<Vec<Listed>>> {
        if pattern.is_none()
            && !self.written.ends_with('/')
            && let Some(version) =
                storage::version_at(&root).during("read", &root)?.filter(|own| own.bytes > 0)
        {
            let name = root.file_name().unwrap_or_default().to_string_lossy().into_owned();
            return Ok(Some(vec![Listed { name, path: root, version }]));
        }
        let all = objects::list(&root).during("list", &root)?;
        let (exists, mut found) = (!all.is_empty(), Vec::new());
        for (name, version) in all.into_iter().filter(|(name, _)| is_taken(Path::new(name), pattern)) {
            let path = root.join(&name);
            self.base_dir.check(&path)?;
            found.push(Listed { name, path, version });
        }
        Ok(exists.then_some(found))
    }

    /// Whether a listing would find a file at `path`, if there were one.
    pub(crate) fn would_list(&self, path: &Path) -> bool {
        let Ok((root, pattern)) = self.root() else { return false };
        resolved(path).strip_prefix(resolved(&root)).is_ok_and(|below| is_taken(below, pattern.as_ref()))
    }

    /// What log rotation may have made of the file `name`, such as `app.log.1`, whether or not the path covers it.
    pub(super) fn rotations_of(&self, name: &str) -> Result<Vec<Listed>> {
        let (root, pattern) = self.root()?;
        let original = if pattern.is_none() { root } else { root.join(name) };
        let Some((folder, stem)) = original.parent().zip(original.file_name()) else { return Ok(Vec::new()) };
        let Some(entries) = unless_gone(fs::read_dir(folder), folder)? else { return Ok(Vec::new()) };
        let rotated = entries
            .flatten()
            .filter(|entry| is_rotation_of(&entry.file_name().to_string_lossy(), &stem.to_string_lossy()))
            .filter(|entry| self.base_dir.check(&entry.path()).is_ok());
        Ok(rotated
            .filter_map(|entry| {
                Some(Listed {
                    name: name.to_owned(),
                    version: Version::of(&entry.metadata().ok()?),
                    path: entry.path(),
                })
            })
            .collect())
    }

    /// Whether the path is a whole folder, so that a file which is renamed within it stays in it.
    pub(super) fn covers_rotations(&self) -> bool {
        self.is_stdin() || self.is_remote() || matches!(self.root(), Ok((root, None)) if root.is_dir())
    }

    /// The path, if it is a glob and a listing has all its matches.
    pub(super) fn glob(&self) -> Option<&str> {
        (self.skips.is_none() && matches!(self.root(), Ok((_, Some(_))))).then_some(&self.written)
    }

    pub(super) fn missing(&self) -> Error {
        if self.is_remote() {
            return Error::Input(format!(
                "there is no object at or under {}; check the table's 'path'",
                self.written
            ));
        }
        Error::Input(format!(
            "{} does not exist; check the table's 'path'. A relative one starts at the script's folder or, with no script, at the working folder",
            storage::join(&self.base_dir, &self.written).display()
        ))
    }
}

impl Walk<'_> {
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

            let glob = self.patterns.as_ref().filter(|_| !takes_all);
            let is_taken = glob.is_none_or(|(pattern, _)| pattern.matches_with(&name, GLOB));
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
            self.base_dir.check(&path)?;
            if metadata.is_dir() {
                self.folder(&path, &format!("{name}/"), is_taken)?;
            } else {
                self.found.push(Listed { name, path, version: Version::of(&metadata) });
            }
        }
        Ok(())
    }
}
