//! Reads files as partitions: a block of whole records at a time, from a stored byte offset.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use arrow::buffer::Buffer;
use parking_lot::Mutex;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, IoContext, Result};

use super::cursor::{FileCursor, Matching, changed};
use super::identity::{CHECKED_BYTES, Fingerprint, Version, read_at};
use super::listing::Location;
use super::sink::is_sink_file;
use crate::connector::scan::{Decoded, Input, Read};
use crate::format::{Decoder, Sample, TextBlock, count_lines};

/// A block is this many bytes for each row of a batch. At the default it fits a core's cache.
const BLOCK_BYTES_PER_ROW: usize = 96;
const MAX_BLOCK_BYTES: usize = 8 << 20;
const MAX_RECORD_BYTES: usize = 64 << 20;
/// How much of a file's start is searched for its header.
const SAMPLE_BYTES: usize = 64 << 10;
/// How many different warnings one run gives. Each is remembered, so that no listing repeats it.
const MAX_WARNINGS: usize = 1000;

/// What came of reading on until something was found.
enum Attempt<T> {
    Found(Vec<u8>, T),
    /// The file ends first.
    Unfinished(Vec<u8>),
    Stale,
}

pub(crate) struct FileInput {
    location: Location,
    decoder: Decoder,
    monitor_interval: Option<Duration>,
    /// Whether a last line with no line break is a whole record.
    is_final: bool,
    block_bytes: usize,
    warned: Mutex<HashSet<String>>,
}

impl FileInput {
    pub(crate) fn new(
        location: Location,
        decoder: Decoder,
        monitor_interval: Option<Duration>,
        is_final: bool,
        batch_rows: usize,
    ) -> Self {
        Self {
            location,
            decoder,
            monitor_interval,
            is_final,
            warned: Mutex::default(),
            block_bytes: batch_rows.saturating_mul(BLOCK_BYTES_PER_ROW).min(MAX_BLOCK_BYTES),
        }
    }

    fn warn_once(&self, warning: String) {
        let mut warned = self.warned.lock();
        if warned.len() < MAX_WARNINGS && !warned.contains(&warning) {
            tracing::warn!("{warning}");
            warned.insert(warning);
        }
    }

    /// Says why the `rest` of a file, which starts at `line` and holds no whole record, is not read now.
    fn explain_rest(&self, name: &str, line: u64, rest: &[u8]) {
        if rest.contains(&b'"') && rest.trim_ascii_start().contains(&b'\n') {
            self.warn_once(format!(
                "{name}, line {line}: a quote is not closed. The file is read no further until it is"
            ));
        } else if self.monitor_interval.is_none() && !rest.is_empty() && !rest.ends_with(b"\n") {
            tracing::info!(
                "{name} does not end in a line break. Its last line may be half written, so it is left for later"
            );
        }
    }

    /// Reads from `offset`, twice as much each time, until `accept` finds what it needs in the text.
    /// That is told whether the text is all that there will be.
    fn read_until<T>(
        &self,
        file: &File,
        cursor: &FileCursor,
        offset: u64,
        mut bytes: usize,
        mut accept: impl FnMut(&[u8], bool) -> Result<Option<T>>,
    ) -> Result<Attempt<T>> {
        loop {
            let wanted = (cursor.limit - offset).min(bytes as u64) as usize;
            let text = read_at(file, offset, wanted).during("read", &cursor.path)?;
            let at_limit = offset + wanted as u64 == cursor.limit;
            if text.len() < wanted {
                return Ok(Attempt::Stale);
            } else if let Some(found) = accept(&text, at_limit && self.is_final)? {
                return Ok(Attempt::Found(text, found));
            } else if at_limit {
                return Ok(Attempt::Unfinished(text));
            } else if bytes >= MAX_RECORD_BYTES {
                let name = self.location.show(&cursor.path);
                return Err(Error::Input(format!(
                    "{name}, line {}: the record is longer than {} MiB; look for a quote that is never closed",
                    cursor.lines + 1,
                    MAX_RECORD_BYTES >> 20
                )));
            }
            bytes = (2 * bytes).min(MAX_RECORD_BYTES);
        }
    }

    fn read_block(&self, file: &File, cursor: &mut FileCursor) -> Result<Read<TextBlock>> {
        let name = self.location.show(&cursor.path);
        let (layout, offset, lines) = match &cursor.read {
            Some((layout, _)) => (layout.clone(), cursor.offset, cursor.lines),
            None => match self.read_until(file, cursor, 0, SAMPLE_BYTES, |sample, is_whole| {
                let is_sink_file =
                    cursor.path.file_name().is_some_and(|name| is_sink_file(&name.to_string_lossy()));
                self.decoder.inspect(&name, Sample { text: sample, is_whole, is_sink_file })
            })? {
                Attempt::Found(sample, (layout, start)) => {
                    (layout, start as u64, count_lines(&sample[..start]))
                }
                Attempt::Unfinished(rest) => {
                    self.explain_rest(&name, 1, &rest);
                    return Ok(Read::End);
                }
                Attempt::Stale => return Ok(Read::Stale),
            },
        };
        // The bytes just before are read again, to see that the file goes on from what was read.
        let lookback = offset.min(CHECKED_BYTES as u64) as usize;
        let start = offset - lookback as u64;
        let frame = |text: &[u8], is_whole| {
            Ok(Some(if is_whole {
                text.len() - lookback
            } else {
                self.decoder.frame(&layout, &text[lookback..])
            })
            .filter(|&length| length > 0))
        };
        let (text, length) = match self.read_until(file, cursor, start, lookback + self.block_bytes, frame)? {
            Attempt::Found(text, length) => (text, length),
            Attempt::Unfinished(text) => {
                self.explain_rest(&name, lines + 1, &text[lookback..]);
                return Ok(Read::End);
            }
            Attempt::Stale => return Ok(Read::Stale),
        };
        let earlier = cursor.read.as_ref().map(|(_, fingerprint)| fingerprint);
        if earlier.is_some_and(|earlier| !earlier.ends_in(&text[..lookback])) {
            return Ok(Read::Stale);
        } else if earlier.is_some() && text[lookback - 1] != b'\n' && !matches!(text[lookback], b'\r' | b'\n')
        {
            // A last line was taken as whole, and has grown since.
            return Err(changed(&name, lines + 1));
        }
        let fingerprint = Fingerprint::extended(earlier, start, &text[..lookback + length], lookback);
        let text = Buffer::from_vec(text).slice_with_length(lookback, length);
        (cursor.offset, cursor.lines, cursor.read) =
            (offset + length as u64, lines + count_lines(&text), Some((layout.clone(), fingerprint)));
        Ok(Read::Block(TextBlock { text, layout: Arc::new(layout), name, first_line: lines + 1 }))
    }
}

impl Input for FileInput {
    type Cursor = FileCursor;
    type Block = TextBlock;

    fn list(&self, known: &mut BTreeMap<u64, FileCursor>) -> Result<Vec<FileCursor>> {
        let files = match self.location.list()? {
            None if self.monitor_interval.is_none() => return Err(self.location.missing()),
            files => files.unwrap_or_default(),
        };
        if files.is_empty()
            && known.is_empty()
            && let Some(glob) = self.location.glob()
        {
            self.warn_once(format!("no file matches '{glob}'"));
        }
        Matching { location: &self.location, known, warn: &|warning| self.warn_once(warning) }.update(files)
    }

    fn listing_interval(&self) -> Option<Duration> {
        self.monitor_interval
    }

    fn read(&self, cursor: &mut FileCursor) -> Result<Read<TextBlock>> {
        // Opened for each block, so that a folder of any size needs one descriptor for each worker.
        let file = match File::open(&cursor.path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Read::Stale),
            opened => opened.during("open", &cursor.path)?,
        };
        let version = || file.metadata().map(|metadata| Version::of(&metadata));
        if version().during("read", &cursor.path)?.id != cursor.version.id {
            return Ok(Read::Stale);
        }
        let read = self.read_block(&file, cursor)?;
        match read {
            Read::End => {
                (cursor.exhausted_bytes, cursor.limit) =
                    (self.is_final.then_some(cursor.limit), cursor.offset)
            }
            // Listing again would find nothing new, and lead back here.
            Read::Stale if version().during("read", &cursor.path)? == cursor.version => {
                return Err(changed(&self.location.show(&cursor.path), cursor.lines));
            }
            Read::Stale | Read::Block(_) => {}
        }
        Ok(read)
    }

    fn decode(&self, block: TextBlock, rejects: &mut Rejects) -> Result<Decoded> {
        self.decoder.decode(block, rejects).map(Decoded::of)
    }
}
