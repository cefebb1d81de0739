//! Where relative paths start, and which folders tables may touch.

use std::fs;
use std::ops::Deref;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tidegate_actors::{Error, Result};

use crate::storage::{self, is_remote, objects};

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

/// The most links in one path, as for the system.
const MAX_LINKS: usize = 40;

/// Where a path leads, without its links and `..`. Its end need not exist.
#[derive(Default)]
struct Route {
    end: PathBuf,
    links: usize,
    /// Whether it has a `..` after a missing folder, which a sink would make on its way.
    has_detour: bool,
}

impl Route {
    /// It gives up at too many links.
    fn of(path: &Path) -> Option<Self> {
        let mut route = Self::default();
        match fs::canonicalize(path) {
            _ if is_remote(path) => route.end = path.to_owned(),
            Ok(end) => route.end = end,
            Err(_) => route.follow(path)?,
        }
        Some(route)
    }

    fn follow(&mut self, path: &Path) -> Option<()> {
        for part in path.components() {
            if part == Component::ParentDir {
                self.has_detour |= !self.end.exists();
                self.end.pop();
                continue;
            }
            self.end.push(part);
            if let Ok(target) = fs::read_link(&self.end) {
                self.links = Some(self.links + 1).filter(|links| *links <= MAX_LINKS)?;
                self.end.pop();
                self.follow(&target)?;
            }
        }
        Some(())
    }
}

/// An absolute `path` with no link or `..` in it, if that can be told.
pub(super) fn resolved(path: &Path) -> PathBuf {
    Route::of(path).map_or_else(|| path.to_owned(), |route| route.end)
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

    /// Refuses a path that leads, by any link, out of the allowed folders, or to a store that no request could reach.
    pub(crate) fn check(&self, path: &Path) -> Result<()> {
        if is_remote(path) {
            objects::check(path).map_err(|why| Error::Input(format!("{}: {why}", path.display())))?;
        }
        let Some(limits) = &self.limits else { return Ok(()) };
        let route = Route::of(&storage::join(&self.path, path)).filter(|route| !route.has_detour);
        let why = match route.map(|route| route.end) {
            None => "has a loop of links, or a `..` after a missing folder; write it without those",
            Some(real) if limits.private.iter().any(|private| real.starts_with(private)) => {
                "is the server's own state, script or secret; choose a 'path' that leaves it out"
            }
            Some(real) if limits.allowed.iter().any(|allowed| real.starts_with(allowed)) => return Ok(()),
            Some(_) => {
                "is outside the folders that this server lets tables use; add its folder with --allow-folder"
            }
        };
        Err(Error::Input(format!("{} {why}", path.strip_prefix(&self.path).unwrap_or(path).display())))
    }
}
