//! Tells which file is which, from one listing to the next and across restarts.
//!
//! A file is followed by its inode, so a renamed one is not read again, and failing that by its
//! name, so a job's folder can be copied. Hashes of a few of its committed bytes then tell whether
//! it is the same content, new content under an old name, or the same content changed.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::text::Text;

/// How many bytes at each end of the committed part of a file are checked.
pub(super) const CHECKED_BYTES: usize = 4096;

/// The least and the most bytes of the mark that is looked for in a file whose content may have shifted.
const ENDING_BYTES: (usize, usize) = (16, 1024);

/// The hash of some bytes of a file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Mark {
    offset: u64,
    bytes: usize,
    xxh3: u64,
}

impl Mark {
    fn of(offset: u64, text: &[u8]) -> Self {
        Self { offset, bytes: text.len(), xxh3: xxh3_64(text) }
    }

    /// Whether it is within [`CHECKED_BYTES`] of its place, as after an edit further up.
    fn is_near(&self, file: &mut Text) -> std::io::Result<bool> {
        let text = file
            .read_at(self.offset.saturating_sub(CHECKED_BYTES as u64), 2 * CHECKED_BYTES + ENDING_BYTES.1)?;
        Ok(self.bytes >= ENDING_BYTES.0
            && text.windows(self.bytes).any(|window| xxh3_64(window) == self.xxh3))
    }

    fn is_in(&self, file: &mut Text) -> std::io::Result<bool> {
        Ok(Self::of(self.offset, &file.read_at(self.offset, self.bytes.min(CHECKED_BYTES))?) == *self)
    }
}

/// How a file's content relates to what was read of it.
#[derive(Debug, PartialEq)]
pub(super) enum Content {
    Same,
    /// The start or the end of what was read is still there, and something else is not.
    Changed,
    New,
}

/// Marks of the part of a file that was read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    head: Mark,
    tail: Mark,
    first_line: Mark,
    last_line: Mark,
    /// The last bytes, and at most half of all.
    ending: Mark,
}

impl Fingerprint {
    /// The fingerprint once `text` is read. It starts at `offset`, with `lookback` bytes that came before the new records.
    pub(super) fn extended(earlier: Option<&Self>, offset: u64, text: &[u8], lookback: usize) -> Self {
        let mark = |from: usize, to: usize| Mark::of(offset + from as u64, &text[from..to]);
        let tail_start = text.len().saturating_sub(CHECKED_BYTES);
        let last_line = memchr::memrchr(b'\n', text.trim_ascii_end()).map_or(0, |before| before + 1);
        let first_line = || {
            let start = text.len() - text[lookback..].trim_ascii_start().len();
            let end = memchr::memchr(b'\n', &text[start..]).map_or(text.len(), |length| start + length + 1);
            mark(start, end.min(start + CHECKED_BYTES))
        };
        Self {
            head: earlier
                .map(|earlier| earlier.head)
                .filter(|head| head.offset != offset)
                .unwrap_or_else(|| mark(0, text.len().min(CHECKED_BYTES))),
            tail: mark(tail_start, text.len()),
            first_line: earlier
                .map(|earlier| earlier.first_line)
                .filter(|line| line.bytes > 0)
                .unwrap_or_else(first_line),
            last_line: mark(last_line.max(tail_start), text.len()),
            ending: mark(text.len() - (text.len() / 2).min(ENDING_BYTES.1), text.len()),
        }
    }

    /// Whether the bytes that were read last are `lookback`.
    pub(super) fn ends_in(&self, lookback: &[u8]) -> bool {
        Mark::of(self.tail.offset, lookback) == self.tail
    }

    /// Whether `file` starts with the same records.
    pub(super) fn starts(&self, file: &mut Text) -> std::io::Result<bool> {
        Ok(self.first_line.bytes > 0 && self.head.is_in(file)?)
    }

    pub(super) fn compare(&self, file: &mut Text) -> std::io::Result<Content> {
        let has_records = self.first_line.bytes > 0;
        Ok(if self.head.is_in(file)? && self.tail.is_in(file)? {
            Content::Same
        } else if has_records
            && (self.first_line.is_in(file)? || self.last_line.is_in(file)? || self.ending.is_near(file)?)
        {
            Content::Changed
        } else {
            Content::New
        })
    }
}
