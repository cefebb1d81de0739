//! A position in a file, and the matching of the files that a listing finds to the positions that are known.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};
use tidegate_actors::{Error, IoContext, Result};

use super::identity::{Content, Fingerprint};
use super::listing::{Listed, Location, is_rotation_of};
use super::text::Text;
use crate::connector::scan::{Cursor, Unit};
use crate::format::Layout;
use crate::storage::{Blob, Version};

/// How long the position of a file that is gone is kept, in case it comes back.
pub(super) const REMEMBER_GONE_SECONDS: i64 = 7 * 86_400;

/// The size of a packed file, and the length of its text.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Packed {
    pub(super) bytes: u64,
    pub(super) text_bytes: u64,
}

/// A position in a file's text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileCursor {
    name: String,
    /// As it was last listed.
    pub(super) version: Version,
    pub(super) offset: u64,
    /// The line breaks before `offset`.
    pub(super) lines: u64,
    /// Absent until a record is read.
    pub(super) read: Option<(Layout, Fingerprint)>,
    /// Its size, if all past `offset` was taken as final and held no record: a header, say.
    pub(super) exhausted_bytes: Option<u64>,
    #[serde(default)]
    pub(super) packed: Option<Packed>,
    /// Since when, in seconds, no listing has found it.
    gone_since: Option<i64>,
    #[serde(skip)]
    pub(super) path: PathBuf,
    /// How far this listing lets it read.
    #[serde(skip)]
    pub(super) limit: u64,
}

impl Cursor for FileCursor {
    const UNIT: Option<Unit> = Some(Unit::Bytes);

    fn name(&self) -> &str {
        &self.name
    }

    fn remaining(&self) -> u64 {
        self.limit.saturating_sub(self.offset)
    }

    fn ends_midway(&self) -> bool {
        let is_lines = self.read.as_ref().is_none_or(|(layout, _)| layout.is_lines());
        let is_plain = self.packed.is_none() && self.gone_since.is_none() && self.exhausted_bytes.is_none();
        is_lines && is_plain && self.remaining() == 0 && self.offset < self.version.bytes
    }
}

pub(super) fn changed(name: &str, lines: u64) -> Error {
    Error::Input(format!(
        "{name} has changed within its first {} lines, which this flow has read already. Undo the change, or DROP the flow to start afresh",
        lines.max(1)
    ))
}

/// `name` without the extension that compression gave it, if it has one.
pub(super) fn before_compression(name: &str) -> Option<&str> {
    [".gz", ".zst", ".zstd"].into_iter().find_map(|extension| name.strip_suffix(extension))
}

/// The names of which `name` may be a rotation, the shortest first.
fn stems(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices(['.', '-', '_']).map(|(at, _)| &name[..at]).filter(|stem| is_rotation_of(name, stem))
}

/// The result of `look` at a file, or `None` if that moved a moment ago.
fn look_at<T>(
    file: &Listed,
    encoding: Option<&'static Encoding>,
    look: impl FnOnce(&mut Text) -> io::Result<T>,
) -> Result<Option<T>> {
    match Blob::open(&file.path, file.version) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened
            .and_then(|opened| look(&mut Text::open(opened, file.version.bytes, encoding)?))
            .map(Some)
            .during("read", &file.path),
    }
}

impl FileCursor {
    pub(super) fn at_start(file: Listed) -> Self {
        let version = file.version;
        Self {
            name: file.name,
            version,
            offset: 0,
            lines: 0,
            read: None,
            exhausted_bytes: None,
            packed: None,
            gone_since: None,
            path: file.path,
            limit: version.bytes,
        }
    }

    fn compare(&self, file: &Listed, encoding: Option<&'static Encoding>) -> Result<Content> {
        match &self.read {
            // Should it have moved, reading will find that out, and list again.
            Some((_, fingerprint)) if self.version != file.version => {
                Ok(look_at(file, encoding, |file| fingerprint.compare(file))?.unwrap_or(Content::Same))
            }
            _ => Ok(Content::Same),
        }
    }

    /// Goes on in `file`.
    fn resume(&mut self, file: Listed) {
        let mut listed = Self::at_start(file);
        // What is left of an unchanged file that was read to its limit is a half-written line.
        let is_unchanged =
            self.version == listed.version && self.path == listed.path && self.gone_since.is_none();
        listed.exhausted_bytes = self.exhausted_bytes.filter(|&bytes| bytes == listed.version.bytes);
        listed.packed = self.packed.filter(|_| self.read.is_some());
        if let Some(Packed { bytes, text_bytes }) = listed.packed {
            // The next read measures one that has grown.
            listed.limit = if bytes == listed.version.bytes { text_bytes } else { self.offset + 1 };
        }
        if (is_unchanged && self.remaining() == 0) || listed.exhausted_bytes.is_some() {
            listed.limit = self.offset;
        }
        *self = Self { offset: self.offset, lines: self.lines, read: self.read.take(), ..listed };
    }
}

/// One listing's matching of files to cursors.
pub(super) struct Matching<'a> {
    pub(super) location: &'a Location,
    pub(super) known: &'a mut BTreeMap<u64, FileCursor>,
    pub(super) encoding: Option<&'static Encoding>,
    pub(super) warn: &'a dyn Fn(String),
}

impl Matching<'_> {
    /// Updates or forgets the known cursors, and returns new ones for the rest of `files`.
    pub(super) fn update(mut self, mut files: Vec<Listed>) -> Result<Vec<FileCursor>> {
        files.extend(self.rotated_away(&files)?);
        let present: HashSet<_> = files.iter().map(|file| file.version.id).collect();
        let mut found = BTreeSet::new();

        // Of two cursors that share an inode or a name, the later one stands.
        let begun = || self.known.iter().filter(|(_, cursor)| cursor.read.is_some());
        let by_id: HashMap<_, _> = begun().map(|(&number, cursor)| (cursor.version.id, number)).collect();
        let by_name: HashMap<_, _> = begun()
            .filter(|(_, cursor)| !present.contains(&cursor.version.id))
            .map(|(&number, cursor)| (cursor.name.clone(), number))
            .collect();
        let files = self.resume(files, &mut found, |file| by_id.get(&file.version.id).copied())?;
        let files = self.resume(files, &mut found, |file| by_name.get(&file.name).copied())?;
        let files = self.without_compressed(files, &mut found)?;
        let files = self.without_copies(files, &mut found)?;
        let unread: HashMap<_, _> = self
            .known
            .iter()
            .filter(|(_, cursor)| cursor.read.is_none())
            .map(|(&number, cursor)| (cursor.version.id, number))
            .collect();
        let files = self.resume(files, &mut found, |file| unread.get(&file.version.id).copied())?;

        let now = chrono::Utc::now().timestamp();
        self.known.retain(|number, cursor| {
            if !found.contains(number) {
                cursor.limit = 0;
                cursor.gone_since.get_or_insert(now);
            }
            cursor.gone_since.is_none_or(|since| cursor.read.is_some() && now - since < REMEMBER_GONE_SECONDS)
        });
        Ok(files.into_iter().map(FileCursor::at_start).collect())
    }

    /// The known files that log rotation renamed out of the path. Their last lines may be unread.
    fn rotated_away(&self, files: &[Listed]) -> Result<Vec<Listed>> {
        let mut rotated = Vec::new();
        if self.location.covers_rotations() {
            return Ok(rotated);
        }
        let present: HashSet<_> = files.iter().map(|file| file.version.id).collect();
        for cursor in self
            .known
            .values()
            .filter(|cursor| cursor.gone_since.is_none() && !present.contains(&cursor.version.id))
        {
            rotated.extend(
                self.location
                    .rotations_of(&cursor.name)?
                    .into_iter()
                    .find(|file| file.version.id == cursor.version.id),
            );
        }
        Ok(rotated)
    }

    /// Resumes each file whose `candidate` cursor it continues, and returns the others.
    fn resume(
        &mut self,
        files: Vec<Listed>,
        found: &mut BTreeSet<u64>,
        candidate: impl Fn(&Listed) -> Option<u64>,
    ) -> Result<Vec<Listed>> {
        let mut others = Vec::new();
        for file in files {
            let number = candidate(&file).filter(|number| !found.contains(number));
            let Some((number, cursor)) =
                number.and_then(|number| Some((number, self.known.get_mut(&number)?)))
            else {
                others.push(file);
                continue;
            };
            match cursor.compare(&file, self.encoding)? {
                Content::Same => {
                    cursor.resume(file);
                    found.insert(number);
                }
                Content::Changed if cursor.gone_since.is_none() => {
                    return Err(changed(&self.location.show(&file.path), cursor.lines));
                }
                Content::Changed | Content::New => others.push(file),
            }
        }
        Ok(others)
    }

    /// Compression makes a new file of one that was read, as `app.log.2.gz` of `app.log.1`. That waits while the old one is
    /// there, and then takes over its cursor.
    fn without_compressed(&mut self, files: Vec<Listed>, found: &mut BTreeSet<u64>) -> Result<Vec<Listed>> {
        let family = |name: &str| stems(name).next().unwrap_or(name).to_owned();
        let mut others = Vec::new();
        for file in files {
            let Some(plain) = before_compression(&file.name) else {
                others.push(file);
                continue;
            };
            let original = look_at(&file, self.encoding, |text| {
                for (&number, cursor) in self.known.iter().rev() {
                    if let Some((_, fingerprint)) = &cursor.read
                        && before_compression(&cursor.name).is_none()
                        && (cursor.name == plain
                            || (!found.contains(&number) && family(&cursor.name) == family(plain)))
                        && fingerprint.starts(text)?
                        && fingerprint.compare(text)? == Content::Same
                    {
                        return Ok(Some((number, if found.contains(&number) { 0 } else { text.measure()? })));
                    }
                }
                Ok(None)
            });
            // If it is cut off or damaged, its own read says so.
            let original = match original {
                Err(tidegate_actors::Error::Io { ref cause, .. })
                    if crate::storage::objects::is_outage(cause) =>
                {
                    original?
                }
                _ => original.ok().flatten(),
            }
            .flatten();
            match original
                .and_then(|(number, text_bytes)| Some((number, text_bytes, self.known.get_mut(&number)?)))
            {
                Some((number, text_bytes, cursor)) if found.insert(number) => {
                    cursor.packed = Some(Packed { bytes: file.version.bytes, text_bytes });
                    cursor.resume(file);
                }
                Some((.., cursor)) => (self.warn)(format!(
                    "{} is a copy of {}, and is not read",
                    self.location.show(&file.path),
                    cursor.name
                )),
                None => others.push(file),
            }
        }
        Ok(others)
    }

    /// Rotation by `copytruncate` copies a log and then empties it. The copy waits while the log is
    /// whole, and then takes over its cursor.
    fn without_copies(&mut self, files: Vec<Listed>, found: &mut BTreeSet<u64>) -> Result<Vec<Listed>> {
        let live = self.known.iter().filter(|(_, cursor)| cursor.gone_since.is_none());
        let by_name: HashMap<_, _> = live.map(|(&number, cursor)| (cursor.name.clone(), number)).collect();
        let mut others = Vec::new();
        for file in files {
            let number = stems(&file.name)
                .find_map(|stem| by_name.get(stem).copied())
                .filter(|_| before_compression(&file.name).is_none());
            if let Some(number) = number
                && let Some(log) = self.known.get_mut(&number)
                && let Some((_, fingerprint)) = &log.read
                && look_at(&file, self.encoding, |file| fingerprint.starts(file))? == Some(true)
            {
                if found.contains(&number) {
                    (self.warn)(format!(
                        "{} is a copy of {}, and is not read",
                        self.location.show(&file.path),
                        log.name
                    ));
                } else {
                    // Lines that were read after the copy was made are not in it, so it may end before the cursor.
                    log.resume(file);
                    found.insert(number);
                }
            } else {
                others.push(file);
            }
        }
        Ok(others)
    }
}
