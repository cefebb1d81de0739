//! Tells a store that has lost commits from one that merely crashed.
//!
//! RocksDB takes the end of a log that is cut short or garbled for a write that never finished, and opens at an earlier commit.
//! So after each sync, the file `WITNESS` notes how far the logs must reach. It is not synced itself: a stale one only proves less.
//!
//! It holds the format in one byte and then four little-endian `u64`s: RocksDB's sequence number, the number of its manifest,
//! the length of that, and the XXH3 hash of all before.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, IoContext, Result};

pub(super) const FILE: &str = "WITNESS";
const FORMAT: u8 = 1;

/// What was durable at some time.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Testimony {
    sequence: u64,
    manifest: u64,
    manifest_bytes: u64,
}

/// The manifest that the store at `path` uses now.
pub(super) struct Manifest {
    pub(super) name: String,
    pub(super) file: File,
}

impl Manifest {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let name = String::from_utf8_lossy(&fs::read(path.join("CURRENT"))?).trim_end().to_owned();
        Ok(Self { file: File::open(path.join(&name))?, name })
    }

    fn number(&self) -> u64 {
        self.name.strip_prefix("MANIFEST-").and_then(|number| number.parse().ok()).unwrap_or_default()
    }
}

pub(super) fn lost(path: &Path, reason: &str) -> Error {
    Error::Corrupt(format!(
        "{} has lost commits, as {reason}; restore a backup, or remove the state folder to start afresh",
        path.display()
    ))
}

impl Testimony {
    /// Nothing if the store at `path` has none, or a power cut has garbled it.
    pub(super) fn read(path: &Path) -> Result<Option<Self>> {
        let path = path.join(FILE);
        let bytes = match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.during("read", &path)?,
        };
        let whole =
            bytes.split_last_chunk().filter(|(body, hash)| xxh3_64(body) == u64::from_le_bytes(**hash));
        let Some((format, numbers)) = whole.and_then(|(body, _)| body.split_first()) else { return Ok(None) };
        match (*format, numbers.as_chunks()) {
            (FORMAT, (&[sequence, manifest, manifest_bytes], [])) => {
                let [sequence, manifest, manifest_bytes] =
                    [sequence, manifest, manifest_bytes].map(u64::from_le_bytes);
                Ok(Some(Self { sequence, manifest, manifest_bytes }))
            }
            _ => Err(Error::Corrupt(format!(
                "{} has format {format}, and this build reads format {FORMAT}; use the Tidegate that wrote it",
                path.display()
            ))),
        }
    }

    fn encode(self) -> Vec<u8> {
        let numbers = [self.sequence, self.manifest, self.manifest_bytes].map(u64::to_le_bytes);
        let body = [&[FORMAT], numbers.as_flattened()].concat();
        [&body[..], &xxh3_64(&body).to_le_bytes()].concat()
    }

    /// Fails unless the store at `path`, which opened at `sequence`, holds all of it.
    pub(super) fn check(self, path: &Path, sequence: u64) -> Result<()> {
        let manifest = Manifest::of(path).during("read the manifest of", path)?;
        let bytes = manifest.file.metadata().during("read the manifest of", path)?.len();
        if manifest.number() == self.manifest && bytes < self.manifest_bytes {
            Err(lost(path, &format!("{} is cut short or damaged", manifest.name)))
        } else if sequence < self.sequence {
            Err(lost(path, "its newest .log file is cut short or damaged"))
        } else {
            Ok(())
        }
    }
}

/// Keeps the file up to date.
pub(super) struct Witness {
    path: PathBuf,
    file: File,
    manifest: Manifest,
    testimony: Testimony,
}

impl Witness {
    /// For the store at `path`, which has just opened and so made all up to `sequence` durable.
    pub(super) fn open(path: &Path, sequence: u64) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let file = File::options().create(true).write(true).truncate(false).open(path.join(FILE))?;
            let mut witness = Self {
                path: path.to_owned(),
                file,
                manifest: Manifest::of(path)?,
                testimony: Testimony::default(),
            };
            witness.note(sequence).map(|()| witness)
        };
        open().during("write", &path.join(FILE))
    }

    /// Notes that all up to `sequence` is durable.
    pub(super) fn note(&mut self, sequence: u64) -> io::Result<()> {
        if self.manifest.file.metadata()?.nlink() == 0 {
            self.manifest = Manifest::of(&self.path)?;
        }
        let (Testimony { manifest, manifest_bytes, .. }, file) = (&mut self.testimony, &self.manifest.file);
        let now = (self.manifest.number(), file.metadata()?.len());
        if now != (*manifest, *manifest_bytes) {
            // A compaction may have added to it, and not yet have synced that.
            file.sync_data()?;
            (*manifest, *manifest_bytes) = now;
        }
        self.testimony.sequence = self.testimony.sequence.max(sequence);
        self.file.write_all_at(&self.testimony.encode(), 0)
    }
}
