//! Reads files as partitions: a block of whole records at a time, from a stored byte offset.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arrow::buffer::Buffer;
use rustix::buffer::spare_capacity;
use serde::{Deserialize, Serialize};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, IoContext, Result};

use super::identity::{CHECKED_BYTES, Content, Fingerprint, Version};
use super::listing::{Listed, Location};
use crate::connector::scan::{Cursor, Decoded, Input, Read};
use crate::format::{Decoder, Layout, TextBlock, count_lines};

/// A block is this many bytes for each row of a batch. At the default it fits a core's cache.
const BLOCK_BYTES_PER_ROW: usize = 96;
const MAX_BLOCK_BYTES: usize = 8 << 20;
const MAX_RECORD_BYTES: usize = 64 << 20;
/// How much of a file's start is searched for its header.
const SAMPLE_BYTES: usize = 64 << 10;
/// How long the position of a file that is gone is kept, in case it comes back.
const REMEMBER_GONE_SECONDS: i64 = 7 * 86_400;

/// A position in a file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileCursor {
    name: String,
    /// As it was last listed.
    version: Version,
    offset: u64,
    /// The line breaks before `offset`.
    lines: u64,
    /// Absent until a record is read.
    read: Option<(Layout, Fingerprint)>,
    /// Its size, if all past `offset` was taken as final and held no record: a header, say.
    exhausted_bytes: Option<u64>,
    /// Since when, in seconds, no listing has found it.
    gone_since: Option<i64>,
    #[serde(skip)]
    path: PathBuf,
    /// How far this listing lets it read.
    #[serde(skip)]
    limit: u64,
}

impl Cursor for FileCursor {
    fn name(&self) -> &str {
        &self.name
    }

    fn remaining(&self) -> u64 {
        self.limit.saturating_sub(self.offset)
    }
}

pub(crate) struct FileInput {
    location: Location,
    decoder: Decoder,
    monitor_interval: Option<Duration>,
    /// Whether a last line with no line break is a whole record.
    is_final: bool,
    block_bytes: usize,
}

/// Up to `bytes` from `offset`, without zeroing the buffer first.
fn read_at(file: &File, offset: u64, bytes: usize) -> std::io::Result<Vec<u8>> {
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
            block_bytes: batch_rows.saturating_mul(BLOCK_BYTES_PER_ROW).min(MAX_BLOCK_BYTES),
        }
    }

    fn changed(&self, path: &std::path::Path, lines: u64) -> Error {
        Error::Input(format!(
            "{} has changed within its first {} lines, which this flow has read already. Undo the change, or DROP the flow to start afresh",
            self.location.show(path),
            lines.max(1)
        ))
    }

    /// Whether `file` is the one that `cursor` is in.
    fn continues(&self, cursor: &FileCursor, file: &Listed) -> Result<bool> {
        let Some((_, fingerprint)) =
            cursor.read.as_ref().filter(|_| cursor.version != Version::of(&file.metadata))
        else {
            return Ok(true);
        };
        let content = match File::open(&file.path) {
            // It moved a moment ago. Reading it will find that out, and list again.
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(true),
            opened => opened.and_then(|opened| fingerprint.compare(&opened)).during("read", &file.path)?,
        };
        if content == Content::Changed {
            Err(self.changed(&file.path, cursor.lines))
        } else {
            Ok(content == Content::Same)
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
    ) -> Result<Read<(Vec<u8>, T)>> {
        loop {
            let wanted = (cursor.limit - offset).min(bytes as u64) as usize;
            let text = read_at(file, offset, wanted).during("read", &cursor.path)?;
            let at_limit = offset + wanted as u64 == cursor.limit;
            if text.len() < wanted {
                return Ok(Read::Stale);
            } else if let Some(found) = accept(&text, at_limit && self.is_final)? {
                return Ok(Read::Block((text, found)));
            } else if at_limit {
                if !self.is_final && self.monitor_interval.is_none() && !text.ends_with(b"\n") {
                    tracing::info!(
                        "{} does not end in a line break. Its last line may be half written, so it is left for later",
                        self.location.show(&cursor.path)
                    );
                }
                return Ok(Read::End);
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
                self.decoder.inspect(&name, sample, is_whole)
            })? {
                Read::Block((sample, (layout, start))) => {
                    (layout, start as u64, count_lines(&sample[..start]))
                }
                Read::End => return Ok(Read::End),
                Read::Stale => return Ok(Read::Stale),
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
            Read::Block(found) => found,
            Read::End => return Ok(Read::End),
            Read::Stale => return Ok(Read::Stale),
        };
        let earlier = cursor.read.as_ref().map(|(_, fingerprint)| fingerprint);
        if earlier.is_some_and(|earlier| !earlier.ends_in(&text[..lookback])) {
            return Ok(Read::Stale);
        } else if earlier.is_some() && text[lookback - 1] != b'\n' && !matches!(text[lookback], b'\r' | b'\n')
        {
            // A last line was taken as whole, and has grown since.
            return Err(self.changed(&cursor.path, lines + 1));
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
        let present: HashSet<_> = files.iter().map(|file| Version::of(&file.metadata).id).collect();
        // Of two cursors that share an inode or a name, the later one stands.
        let mut by_id: HashMap<_, _> =
            known.iter().map(|(&number, cursor)| (cursor.version.id, number)).collect();
        let replaced = known
            .iter()
            .filter(|(_, cursor)| cursor.gone_since.is_none() && !present.contains(&cursor.version.id));
        let mut by_name: HashMap<_, _> =
            replaced.map(|(&number, cursor)| (cursor.name.clone(), number)).collect();
        let (mut found, mut new) = (HashSet::new(), Vec::new());
        for file in files {
            let version = Version::of(&file.metadata);
            let mut cursor = FileCursor {
                name: file.name.clone(),
                version,
                offset: 0,
                lines: 0,
                read: None,
                exhausted_bytes: None,
                gone_since: None,
                path: file.path.clone(),
                limit: version.bytes,
            };
            let number = by_id.remove(&version.id).or_else(|| by_name.remove(&file.name));
            match number.and_then(|number| Some((number, known.get_mut(&number)?))) {
                Some((number, earlier)) if self.continues(earlier, &file)? => {
                    // What is left of an unchanged file that was read to its limit is a half-written line.
                    let is_unchanged = earlier.version == version
                        && earlier.path == file.path
                        && earlier.gone_since.is_none();
                    cursor.exhausted_bytes = earlier.exhausted_bytes.filter(|&bytes| bytes == version.bytes);
                    if (is_unchanged && earlier.remaining() == 0) || cursor.exhausted_bytes.is_some() {
                        cursor.limit = earlier.offset;
                    }
                    *earlier = FileCursor {
                        offset: earlier.offset,
                        lines: earlier.lines,
                        read: earlier.read.take(),
                        ..cursor
                    };
                    found.insert(number);
                }
                _ => new.push(cursor),
            }
        }
        let now = chrono::Utc::now().timestamp();
        known.retain(|number, cursor| {
            if !found.contains(number) {
                cursor.limit = 0;
                cursor.gone_since.get_or_insert(now);
            }
            cursor.gone_since.is_none_or(|since| now - since < REMEMBER_GONE_SECONDS)
        });
        Ok(new)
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
                return Err(self.changed(&cursor.path, cursor.lines));
            }
            Read::Stale | Read::Block(_) => {}
        }
        Ok(read)
    }

    fn decode(&self, block: TextBlock, rejects: &mut Rejects) -> Result<Decoded> {
        Ok(Decoded { chunk: self.decoder.decode(block, rejects)?, watermark: None })
    }
}
