//! Reads files as partitions: a block of whole records at a time, from a stored byte offset.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use arrow::buffer::Buffer;
use encoding_rs::Encoding;
use parking_lot::Mutex;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, IoContext, Result};

use super::columns::{PathColumns, Provider};
use super::cursor::{FileCursor, Matching, Packed, changed};
use super::identity::{CHECKED_BYTES, Fingerprint};
use super::listing::Location;
use super::sink::is_sink_file;
use super::text::{Parked, Text};
use super::{FileOptions, stdin};
use crate::connector::scan::{Decoded, Input, Read};
use crate::format::{Decoder, Layout, Sample, TextBlock, count_lines};
use crate::storage::{Blob, objects, version_at};

/// A block is this many bytes for each row of a batch. At the default it fits a core's cache.
const BLOCK_BYTES_PER_ROW: usize = 96;
const MAX_BLOCK_BYTES: usize = 8 << 20;
/// Each block of an object costs a request.
const OBJECT_BLOCK_BYTES: usize = 4 << 20;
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
    columns: PathColumns,
    encoding: Option<&'static Encoding>,
    monitor_interval: Option<Duration>,
    /// Whether its files will not grow, so that a last line with no line break is a whole record.
    is_final: AtomicBool,
    parked: Parked,
    block_bytes: usize,
    warned: Mutex<HashSet<String>>,
}

impl FileInput {
    pub(super) fn new(
        options: &FileOptions,
        location: Location,
        mut decoder: Decoder,
        is_final: bool,
        batch_rows: usize,
    ) -> Self {
        let least_bytes = if location.is_remote() { OBJECT_BLOCK_BYTES } else { 0 };
        Self {
            location,
            columns: PathColumns::take_from(&mut decoder, options),
            decoder,
            encoding: options.encoding,
            monitor_interval: options.monitor_interval,
            is_final: is_final.into(),
            parked: Parked::default(),
            warned: Mutex::default(),
            block_bytes: batch_rows.saturating_mul(BLOCK_BYTES_PER_ROW).clamp(least_bytes, MAX_BLOCK_BYTES),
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
    fn explain_rest(&self, name: &str, line: u64, rest: &[u8], layout: Option<&Layout>) {
        if self.location.is_stdin() {
            // The rest is on its way.
        } else if let Some(layout) = layout.filter(|layout| !layout.is_lines()) {
            if self.monitor_interval.is_none() && !self.decoder.ends_document(layout, rest) {
                tracing::info!("{name} ends in the middle of a JSON document. Its rest is left for later");
            }
        } else if rest.contains(&b'"') && rest.trim_ascii_start().contains(&b'\n') {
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
        file: &mut Text,
        cursor: &FileCursor,
        offset: u64,
        mut bytes: usize,
        mut accept: impl FnMut(&[u8], bool) -> Result<Option<T>>,
    ) -> Result<Attempt<T>> {
        loop {
            let wanted = (cursor.limit - offset).min(bytes as u64) as usize;
            let text = file.read_at(offset, wanted).during("read", &cursor.path)?;
            let at_limit = offset + wanted as u64 == cursor.limit;
            if text.len() < wanted {
                return Ok(Attempt::Stale);
            } else if let Some(found) = accept(&text, at_limit && self.is_whole(file))? {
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

    /// A compressed file says itself where it ends, and an object is never half written.
    fn is_whole(&self, file: &Text) -> bool {
        self.is_final.load(SeqCst) || file.is_compressed() || self.location.is_remote()
    }

    /// Finds out how long the text of a packed file is, unless that is known. False if the file is left for later.
    fn measure(&self, name: &str, file: &mut Text, cursor: &mut FileCursor) -> Result<bool> {
        let bytes = cursor.version.bytes;
        if let Text::Plain(_) = file {
            cursor.limit = cursor.packed.take().map_or(cursor.limit, |_| bytes);
        } else if cursor.packed.is_none_or(|packed| packed.bytes != bytes) {
            cursor.limit = match file.measure() {
                Err(cause) if cause.kind() == ErrorKind::UnexpectedEof && !self.is_final.load(SeqCst) => {
                    self.warn_once(format!("{name} is not a whole compressed file, so it is left for later"));
                    return Ok(false);
                }
                Err(cause) if cause.raw_os_error().is_none() && !objects::is_outage(&cause) => {
                    return Err(Error::Input(format!(
                        "{name} is cut off or damaged ({cause}). Wait until it is written, or remove it; a name that starts with . or _ is not read"
                    )));
                }
                measured => measured.during("read", &cursor.path)?,
            };
            cursor.packed = Some(Packed { bytes, text_bytes: cursor.limit });
        }
        Ok(true)
    }

    fn read_block(&self, name: String, file: &mut Text, cursor: &mut FileCursor) -> Result<Read<TextBlock>> {
        if cursor.limit <= cursor.offset {
            return Ok(Read::End);
        }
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
                    self.explain_rest(&name, 1, &rest, None);
                    return Ok(Read::End);
                }
                Attempt::Stale => return Ok(Read::Stale),
            },
        };
        // The bytes just before are read again, to see that the file goes on from what was read.
        let lookback = offset.min(CHECKED_BYTES as u64) as usize;
        let start = offset - lookback as u64;
        let frame = |text: &[u8], is_whole| {
            let length = self.decoder.frame(&layout, &text[lookback..], is_whole);
            Ok(Some(length.map_err(|why| Error::Input(format!("{name}, from line {}: {why}", lines + 1)))?)
                .filter(|&length| length > 0))
        };
        let (text, length) = match self.read_until(file, cursor, start, lookback + self.block_bytes, frame)? {
            Attempt::Found(text, length) => (text, length),
            Attempt::Unfinished(text) => {
                self.explain_rest(&name, lines + 1, &text[lookback..], Some(&layout));
                return Ok(Read::End);
            }
            Attempt::Stale => return Ok(Read::Stale),
        };
        let earlier = cursor.read.as_ref().map(|(_, fingerprint)| fingerprint);
        if earlier.is_some_and(|earlier| !earlier.ends_in(&text[..lookback])) {
            return Ok(Read::Stale);
        } else if earlier.is_some()
            && layout.is_lines()
            && text[lookback - 1] != b'\n'
            && !matches!(text[lookback], b'\r' | b'\n')
        {
            // A last line was taken as whole, and has grown since.
            return Err(changed(&name, lines + 1));
        }
        let fingerprint = Fingerprint::extended(earlier, start, &text[..lookback + length], lookback);
        let text = Buffer::from_vec(text).slice_with_length(lookback, length);
        (cursor.offset, cursor.lines, cursor.read) =
            (offset + length as u64, lines + count_lines(&text), Some((layout.clone(), fingerprint)));
        Ok(Read::Block(TextBlock { text, layout: Arc::new(layout), name, first_line: lines + 1, offset }))
    }
}

impl Input for FileInput {
    type Cursor = FileCursor;
    type Block = (TextBlock, Provider);

    const IS_DIVIDED: bool = true;

    fn list(&self, known: &mut BTreeMap<u64, FileCursor>) -> Result<Vec<FileCursor>> {
        let is_open = self.location.is_open()?;
        let mut files = match self.location.list()? {
            None if self.monitor_interval.is_none() => return Err(self.location.missing()),
            files => files.unwrap_or_default(),
        };
        if self.location.is_stdin() {
            // What is packed is measured whole, and so is read only once it has ended.
            files.retain(|file| {
                let text = Blob::open(&file.path, file.version)
                    .and_then(|opened| Text::open(opened, file.version.bytes, self.encoding));
                !(is_open && matches!(text, Ok(Text::Packed(_))))
            });
            if !self.is_final.swap(!is_open, SeqCst) && !is_open {
                // Its last line has become whole.
                known.values_mut().for_each(|cursor| cursor.limit = cursor.offset + 1);
            }
        }
        if files.is_empty()
            && known.is_empty()
            && let Some(glob) = self.location.glob()
        {
            self.warn_once(format!("no file matches '{glob}'"));
        }
        let (location, warn) = (&self.location, &|warning| self.warn_once(warning));
        Matching { location, known, encoding: self.encoding, warn }.update(files)
    }

    fn is_awaited(&self) -> bool {
        self.location.is_stdin() && self.monitor_interval.is_none() && !self.is_final.load(SeqCst)
    }

    fn listing_interval(&self) -> Option<Duration> {
        self.monitor_interval.or(self.location.is_stdin().then_some(stdin::POLL_INTERVAL))
    }

    fn read(&self, cursor: &mut FileCursor) -> Result<Read<Self::Block>> {
        // Opened for each block, so that a folder of any size needs one descriptor for each worker.
        let file = match Blob::open(&cursor.path, cursor.version) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Read::Stale),
            opened => opened.during("open", &cursor.path)?,
        };
        if file.version().during("read", &cursor.path)?.id != cursor.version.id {
            return Ok(Read::Stale);
        }
        let mut text = self.parked.open(file, cursor.version, self.encoding).during("read", &cursor.path)?;
        let name = self.location.show(&cursor.path);
        if !self.measure(&name, &mut text, cursor)? {
            cursor.limit = cursor.offset;
            return Ok(Read::End);
        }
        let is_unchanged =
            |cursor: &FileCursor| version_at(&cursor.path).is_ok_and(|now| now == Some(cursor.version));
        Ok(match self.read_block(name.clone(), &mut text, cursor)? {
            Read::End => {
                (cursor.exhausted_bytes, cursor.limit) =
                    (self.is_whole(&text).then_some(cursor.version.bytes), cursor.offset);
                Read::End
            }
            // Listing again would find nothing new, and lead back here.
            Read::Stale if is_unchanged(cursor) => return Err(changed(&name, cursor.lines)),
            Read::Stale => Read::Stale,
            Read::Block(block) => {
                if cursor.limit > cursor.offset {
                    self.parked.keep(
                        text,
                        cursor.version,
                        cursor.offset.saturating_sub(CHECKED_BYTES as u64),
                    );
                }
                Read::Block((
                    block,
                    Provider { shown: name, path: cursor.path.clone(), version: cursor.version },
                ))
            }
        })
    }

    fn decode(&self, (block, file): Self::Block, rejects: &mut Rejects) -> Result<Decoded> {
        self.columns.complete(self.decoder.decode(block, rejects)?, &file).map(Decoded::of)
    }
}
