//! The files of a store as a crash at one moment would leave them, taken while any process writes it.
//!
//! RocksDB only appends to a file, and notes in its manifest that it needs another, or one less. So the files that are there
//! while the manifest stands still, each up to the length that it had, are a store. An open file stays readable once it is removed.

use std::fs::{self, File};
use std::io::{self, Cursor, ErrorKind, Read};
use std::path::Path;

use super::witness::{self, Manifest};
use crate::{Error, IoContext, Result};

const MAX_ATTEMPTS: usize = 100;

/// A file's name, and its content.
pub type ImageFile = (String, Box<dyn Read>);

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Nothing if the manifest moved meanwhile.
fn attempt(path: &Path) -> io::Result<Option<Vec<ImageFile>>> {
    let whole = |name: &str, bytes: Vec<u8>| -> ImageFile { (name.to_owned(), Box::new(Cursor::new(bytes))) };
    // It comes first, so that it claims no more than the others hold.
    let mut files = Vec::from_iter(
        unless_gone(fs::read(path.join(witness::FILE)))?.map(|bytes| whole(witness::FILE, bytes)),
    );
    let Some(manifest) = unless_gone(Manifest::of(path))? else { return Ok(None) };
    let manifest_bytes = manifest.file.metadata()?.len();
    let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| name.ends_with(".sst") || name.ends_with(".log") || name == "IDENTITY");
    // The newest come first. A log is complete before a later one is written, so their lengths then leave no gap.
    names.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
    for name in names {
        if let Some(file) = unless_gone(File::open(path.join(&name)))? {
            let bytes = file.metadata()?.len();
            files.push((name, Box::new(file.take(bytes))));
        }
    }
    let Some(now) = unless_gone(Manifest::of(path))? else { return Ok(None) };
    if (&now.name, now.file.metadata()?.len()) != (&manifest.name, manifest_bytes) {
        return Ok(None);
    }
    files.push(whole("CURRENT", format!("{}\n", manifest.name).into_bytes()));
    files.push((manifest.name, Box::new(manifest.file.take(manifest_bytes))));
    Ok(Some(files))
}

/// Opens every file of the store at `path`.
pub fn take_image(path: &Path) -> Result<Vec<ImageFile>> {
    match (0..MAX_ATTEMPTS).find_map(|_| attempt(path).transpose()) {
        Some(files) => files.during("read", path),
        None => Err(Error::Unavailable(format!(
            "the manifest of {} is missing, or never stood still; try again",
            path.display()
        ))),
    }
}
