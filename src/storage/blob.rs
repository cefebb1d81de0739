//! A file or an object that is open for reading, at any offset.

use std::collections::VecDeque;
use std::fs::{File, Metadata};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::file::reader::{ChunkReader, Length};
use rustix::buffer::spare_capacity;
use serde::{Deserialize, Serialize};

use super::{is_remote, objects};

/// A request costs about as much as this many bytes do, so a smaller read of an object fetches the segment around it.
const SEGMENT_BYTES: u64 = 1 << 20;
const MAX_SEGMENTS: usize = 32;
/// A read of no more is a look at a magic number, which no read nearby follows.
const PEEK_BYTES: u64 = 16;

/// Up to `bytes` from `offset`, without zeroing the buffer first.
pub(crate) fn read_at(file: &File, offset: u64, bytes: usize) -> io::Result<Vec<u8>> {
    let mut text = Vec::with_capacity(bytes);
    while text.len() < bytes {
        let from = offset + text.len() as u64;
        if rustix::io::retry_on_intr(|| rustix::io::pread(file, spare_capacity(&mut text), from))? == 0 {
            break;
        }
    }
    text.truncate(bytes);
    Ok(text)
}

fn nanos(time: io::Result<SystemTime>) -> u64 {
    time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).map_or(0, |since| since.as_nanos() as u64)
}

/// A file, whatever its name. The birth time tells it from a later one with the same inode.
/// An object has the hashes of its key and of its entity tag for those.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FileId {
    pub(super) inode: u64,
    pub(super) born_ns: u64,
}

/// A file at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub(crate) id: FileId,
    pub(crate) bytes: u64,
    pub(crate) modified_ns: u64,
}

impl Version {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        Self {
            id: FileId { inode: metadata.ino(), born_ns: nanos(metadata.created()) },
            bytes: metadata.len(),
            modified_ns: nanos(metadata.modified()),
        }
    }

    /// The hash of an object's entity tag.
    pub(crate) fn tag(self) -> u64 {
        self.id.born_ns
    }
}

pub(crate) struct Object {
    path: PathBuf,
    version: Version,
    /// By their numbers, the oldest first.
    segments: Mutex<VecDeque<(u64, Bytes)>>,
    failure: OnceLock<String>,
}

impl Object {
    fn fetch(&self, start: u64, end: u64) -> io::Result<Bytes> {
        objects::read(&self.path, self.version, start..end.min(self.version.bytes))
            .inspect_err(|cause| _ = self.failure.set(cause.to_string()))
    }

    fn segment(&self, number: u64) -> io::Result<Bytes> {
        let mut segments = self.segments.lock();
        if let Some((_, bytes)) = segments.iter().find(|(own, _)| *own == number) {
            return Ok(bytes.clone());
        }
        let bytes = self.fetch(number * SEGMENT_BYTES, (number + 1) * SEGMENT_BYTES)?;
        if segments.len() == MAX_SEGMENTS {
            segments.pop_front();
        }
        segments.push_back((number, bytes.clone()));
        Ok(bytes)
    }

    fn read_at(&self, offset: u64, bytes: usize) -> io::Result<Vec<u8>> {
        let end = offset.saturating_add(bytes as u64).min(self.version.bytes);
        if end <= offset {
            return Ok(Vec::new());
        } else if bytes as u64 <= PEEK_BYTES || end - offset >= SEGMENT_BYTES {
            return self.fetch(offset, end).map(Vec::from);
        }
        let mut read = Vec::new();
        for number in offset / SEGMENT_BYTES..end.div_ceil(SEGMENT_BYTES) {
            let (segment, start) = (self.segment(number)?, number * SEGMENT_BYTES);
            let wanted = offset.saturating_sub(start) as usize..segment.len().min((end - start) as usize);
            read.extend_from_slice(&segment[wanted]);
        }
        Ok(read)
    }
}

#[derive(Clone)]
pub(crate) enum Blob {
    File(Arc<File>),
    Object(Arc<Object>),
}

impl Blob {
    /// Opens the file that is at `path` now. An object is taken to be as it was `listed`, and a read fails if it is not.
    pub(crate) fn open(path: &Path, listed: Version) -> io::Result<Self> {
        if !is_remote(path) {
            return File::open(path).map(|file| Self::File(Arc::new(file)));
        }
        let (segments, failure) = Default::default();
        Ok(Self::Object(Arc::new(Object { path: path.to_owned(), version: listed, segments, failure })))
    }

    pub(crate) fn version(&self) -> io::Result<Version> {
        match self {
            Self::File(file) => file.metadata().map(|metadata| Version::of(&metadata)),
            Self::Object(object) => Ok(object.version),
        }
    }

    /// Up to `bytes` from `offset`.
    pub(crate) fn read_at(&self, offset: u64, bytes: usize) -> io::Result<Vec<u8>> {
        match self {
            Self::File(file) => read_at(file, offset, bytes),
            Self::Object(object) => object.read_at(offset, bytes),
        }
    }

    /// Fails if a request has. A decoder takes that for damage, and the next attempt may succeed.
    pub(crate) fn check(&self) -> io::Result<()> {
        match self {
            Self::Object(object) if let Some(why) = object.failure.get() => Err(objects::outage(why)),
            _ => Ok(()),
        }
    }

    /// Its bytes from `offset` on.
    pub(crate) fn reader(&self, offset: u64) -> Reader {
        Reader { blob: self.clone(), offset }
    }
}

pub(crate) struct Reader {
    blob: Blob,
    offset: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.blob.read_at(self.offset, buffer.len())?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }
}

impl Length for Blob {
    fn len(&self) -> u64 {
        self.version().map_or(0, |version| version.bytes)
    }
}

impl ChunkReader for Blob {
    type T = BufReader<Reader>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::new(self.reader(start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        match self.read_at(start, length)? {
            bytes if bytes.len() == length => Ok(bytes.into()),
            _ => Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
        }
    }
}
