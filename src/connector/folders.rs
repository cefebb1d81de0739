//! Where relative paths start, and which folders tables may touch.

use std::fs;
use std::ops::Deref;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tidegate_actors::{Error, Result};

/// Paths with no link in them.
#[derive(Debug)]
struct Limits {
    allowed: Vec<PathBuf>,
    /// Off limits even within those.
    private: Vec<PathBuf>,
}

/// The folder where relative paths start.
#[derive(Debug, Clone)]
pub(crate) struct BaseDir {
    path: PathBuf,
    limits: Option<Arc<Limits>>,
}

/// An absolute `path` with no link or `..` in it. Its end need not exist.
pub(super) fn resolved(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| {
        path.components().fold(PathBuf::new(), |mut so_far, part| {
            if part == Component::ParentDir {
                _ = so_far.pop()
            } else {
                so_far.push(part)
            }
            // A link whose target is missing would still be followed by whatever makes that.
            let dangling = || Some(so_far.parent()?.join(fs::read_link(&so_far).ok()?));
            match fs::canonicalize(&so_far) {
                Ok(real) => real,
                Err(cause)
                    if cause.kind() == std::io::ErrorKind::NotFound
                        && let Some(target) = dangling() =>
                {
                    resolved(&target)
                }
                Err(_) => so_far,
            }
        })
    })
}

impl From<PathBuf> for BaseDir {
    fn from(path: PathBuf) -> Self {
        Self { path, limits: None }
    }
}

impl Deref for BaseDir {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl BaseDir {
    /// Tables may touch only what is under the `allowed` paths, and not under the `private` ones. All are absolute.
    pub(crate) fn limited_to(self, allowed: &[PathBuf], private: &[PathBuf]) -> Self {
        let [allowed, private] =
            [allowed, private].map(|paths| paths.iter().map(|path| resolved(path)).collect());
        Self { limits: Some(Arc::new(Limits { allowed, private })), ..self }
    }

    pub(super) fn is_limited(&self) -> bool {
        self.limits.is_some()
    }

    /// Refuses a path that leads, by any link, out of the allowed folders.
    pub(super) fn check(&self, path: &Path) -> Result<()> {
        let Some(limits) = &self.limits else { return Ok(()) };
        let real = resolved(&self.path.join(path));
        let why = if limits.private.iter().any(|private| real.starts_with(private)) {
            "is the server's own state or secret; choose a 'path' that leaves it out"
        } else if !limits.allowed.iter().any(|allowed| real.starts_with(allowed)) {
            "is outside the folders that this server lets tables use; add its folder with --allow-folder"
        } else {
            return Ok(());
        };
        Err(Error::Input(format!("{} {why}", path.strip_prefix(&self.path).unwrap_or(path).display())))
    }
}
