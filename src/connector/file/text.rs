//! A file's text as UTF-8, at any offset. A **packed** file is compressed or in another encoding, and offsets count in its text.
//!
//! A packed file can only be read forward, so its decoder is parked between blocks, and an earlier offset starts it again.

use std::collections::VecDeque;
use std::io::{self, BufReader, ErrorKind, Read};
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use parking_lot::Mutex;

use crate::storage::{Blob, Version};

const BUFFER_BYTES: usize = 64 << 10;
/// About how much memory parked decoders may have, and what one has. That of zstd holds a window of some MiB.
const PARKED_BYTES: usize = 256 << 20;
const DECODER_BYTES: usize = 128 << 10;
const ZSTD_DECODER_BYTES: usize = 3 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Compression {
    Gzip,
    Zstd,
}

/// A parked decoder has no file open, since there may be more of them than a process can have.
type Slot = Arc<Mutex<Option<Blob>>>;

struct Bytes {
    file: Slot,
    unread: std::ops::Range<u64>,
}

impl Read for Bytes {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.unread.end - self.unread.start).min(buffer.len() as u64) as usize;
        let read = self
            .file
            .lock()
            .as_ref()
            .ok_or(ErrorKind::NotConnected)?
            .reader(self.unread.start)
            .read(&mut buffer[..wanted])?;
        self.unread.start += read as u64;
        Ok(read)
    }
}

pub(super) struct Unpacker {
    file: Slot,
    bytes: u64,
    compression: Option<Compression>,
    encoding: Option<&'static Encoding>,
    /// Absent before the first read.
    reader: Option<Box<dyn Read + Send>>,
    /// The last text that came from it, and where that starts.
    window: Vec<u8>,
    start: u64,
}

impl Unpacker {
    fn restart(&mut self) -> io::Result<Box<dyn Read + Send>> {
        (self.reader, self.window, self.start) = (None, Vec::new(), 0);
        let bytes = BufReader::with_capacity(
            BUFFER_BYTES,
            Bytes { file: Arc::clone(&self.file), unread: 0..self.bytes },
        );
        let reader: Box<dyn Read + Send> = match self.compression {
            Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(bytes)),
            Some(Compression::Zstd) => {
                let mut decoder = zstd::Decoder::with_buffer(bytes)?;
                // As `zstd --long` needs.
                decoder.window_log_max(30)?;
                Box::new(decoder)
            }
            None => Box::new(bytes),
        };
        Ok(match self.encoding {
            None => reader,
            encoding => Box::new(
                DecodeReaderBytesBuilder::new()
                    .encoding(encoding)
                    .bom_override(true)
                    .strip_bom(true)
                    .build(reader),
            ),
        })
    }

    fn forget_before(&mut self, offset: u64) {
        let passed = offset.saturating_sub(self.start).min(self.window.len() as u64);
        self.window.drain(..passed as usize);
        self.start += passed;
    }

    fn read_at(&mut self, offset: u64, bytes: usize) -> io::Result<Vec<u8>> {
        let mut reader =
            self.reader.take().filter(|_| offset >= self.start).map_or_else(|| self.restart(), Ok)?;
        self.forget_before(offset);
        let mut read = || {
            self.start += io::copy(&mut reader.by_ref().take(offset - self.start), &mut io::sink())?;
            reader.by_ref().take(bytes.saturating_sub(self.window.len()) as u64).read_to_end(&mut self.window)
        };
        match read() {
            Ok(_) => self.reader = Some(reader),
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => {}
            Err(cause) => return Err(cause),
        }
        Ok(self.window[..bytes.min(self.window.len())].to_vec())
    }
}

fn utf_16(start: &[u8]) -> Option<&'static Encoding> {
    match start {
        [0xff, 0xfe, 0, 0, ..] => None,
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    }
}

pub(super) enum Text {
    Plain(Blob),
    Packed(Box<Unpacker>),
}

impl Text {
    /// The text of the first `bytes` of `file`. Its start tells how it is packed, and else it has the `encoding`.
    pub(super) fn open(file: Blob, bytes: u64, encoding: Option<&'static Encoding>) -> io::Result<Self> {
        let start = file.read_at(0, 4)?;
        let compression = match start[..] {
            [0x1f, 0x8b, ..] => Some(Compression::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Some(Compression::Zstd),
            _ if utf_16(&start).or(encoding).is_none() => return Ok(Self::Plain(file)),
            _ => None,
        };
        let (blob, file) = (file.clone(), Arc::new(Mutex::new(Some(file))));
        let mut text =
            Unpacker { file, bytes, compression, encoding: None, reader: None, window: Vec::new(), start: 0 };
        text.encoding = utf_16(&text.read_at(0, 4).unwrap_or_default()).or(encoding);
        text.reader = None;
        blob.check().map(|()| Self::Packed(Box::new(text)))
    }

    pub(super) fn is_compressed(&self) -> bool {
        matches!(self, Self::Packed(text) if text.compression.is_some())
    }

    /// Up to `bytes` from `offset`.
    pub(super) fn read_at(&mut self, offset: u64, bytes: usize) -> io::Result<Vec<u8>> {
        match self {
            Self::Plain(file) => file.read_at(offset, bytes),
            Self::Packed(text) => text.read_at(offset, bytes),
        }
    }

    /// Its length. A packed file is read and checked whole for that, and fails with [`ErrorKind::UnexpectedEof`] if it is cut off.
    pub(super) fn measure(&mut self) -> io::Result<u64> {
        match self {
            Self::Plain(file) => Ok(file.version()?.bytes),
            Self::Packed(text) => io::copy(&mut text.restart()?, &mut io::sink()),
        }
    }
}

/// The decoders of the files that are being read, the least recently used first.
#[derive(Default)]
pub(super) struct Parked(Mutex<VecDeque<(Version, Box<Unpacker>)>>);

impl Parked {
    /// The text of `file`, through its decoder if that is here.
    pub(super) fn open(
        &self,
        file: Blob,
        version: Version,
        encoding: Option<&'static Encoding>,
    ) -> io::Result<Text> {
        let mut parked = self.0.lock();
        let found =
            parked.iter().rposition(|(own, _)| *own == version).and_then(|place| parked.remove(place));
        drop(parked);
        let Some((_, text)) = found else { return Text::open(file, version.bytes, encoding) };
        *text.file.lock() = Some(file);
        Ok(Text::Packed(text))
    }

    /// Keeps a decoder for a read from `next`.
    pub(super) fn keep(&self, text: Text, version: Version, next: u64) {
        let Text::Packed(mut text) = text else { return };
        *text.file.lock() = None;
        text.forget_before(next);
        text.window.shrink_to_fit();
        let mut parked = self.0.lock();
        parked.push_back((version, text));
        let size = |text: &Unpacker| {
            text.window.len()
                + if text.compression == Some(Compression::Zstd) { ZSTD_DECODER_BYTES } else { DECODER_BYTES }
        };
        if parked.iter().map(|(_, text)| size(text)).sum::<usize>() > PARKED_BYTES {
            parked.pop_front();
        }
    }
}
