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

/// The most links in one path, as for the system.
const MAX_LINKS: usize = 40;

/// Appends `path` to `real`, without its links and `..`. Its end need not exist. It gives up at too many links, and at a `..`
/// after a missing folder, which a sink would make on its way.
fn follow(real: &mut PathBuf, path: &Path, links: &mut usize) -> Option<()> {
    for part in path.components() {
        if part == Component::ParentDir {
            real.exists().then(|| real.pop())?;
            continue;
        }
        real.push(part);
        if let Ok(target) = fs::read_link(&real) {
            *links = links.checked_sub(1)?;
            real.pop();
            follow(real, &target, links)?;
        }
    }
    Some(())
}

fn real_path(path: &Path) -> Option<PathBuf> {
    let mut real = PathBuf::new();
    fs::canonicalize(path).ok().or_else(|| follow(&mut real, path, &mut { MAX_LINKS }).map(|()| real))
}

/// An absolute `path` with no link or `..` in it, if that can be told.
pub(super) fn resolved(path: &Path) -> PathBuf {
    real_path(path).unwrap_or_else(|| path.to_owned())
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
        let why = match real_path(&self.path.join(path)) {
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
