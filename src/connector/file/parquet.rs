//! Reads Parquet files as partitions. A file is whole or not there, so its position is a number of rows.
//!
//! A file is known by its content: one that is renamed or touched is not read again, and new content under an old name is a new file.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::BooleanArray;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_actors::message::Chunk;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, IoContext, Result};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::FileOptions;
use super::columns::{PathColumns, Provider};
use super::cursor::REMEMBER_GONE_SECONDS;
use super::listing::{Listed, Location};
use crate::connector::rows::decoded_rows;
use crate::connector::scan::{Cursor, Decoded, Input, Read};
use crate::format::{Decoder, Footer};
use crate::storage::{Blob, Version, is_remote};

/// How much of each end of a file tells it from most others. The footer is in the last.
const CHECKED_BYTES: usize = 64 << 10;
const BATCHES_PER_BLOCK: u64 = 32;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ParquetCursor {
    name: String,
    version: Version,
    /// The hash of its two ends.
    content: u64,
    /// The hash of all of it, once a lasting flow has begun to read it.
    whole: Option<u64>,
    rows: u64,
    read: u64,
    /// Since when, in seconds, no listing has found it.
    gone_since: Option<i64>,
    #[serde(skip)]
    path: PathBuf,
}

impl Cursor for ParquetCursor {
    fn name(&self) -> &str {
        &self.name
    }

    fn remaining(&self) -> u64 {
        if self.gone_since.is_some() { 0 } else { self.rows - self.read }
    }
}

pub(crate) struct Block {
    file: Blob,
    footer: Arc<Footer>,
    rows: Range<u64>,
    provider: Provider,
}

pub(crate) struct ParquetInput {
    location: Location,
    decoder: Decoder,
    columns: PathColumns,
    monitor_interval: Option<Duration>,
    /// Whether a file that is not whole is an error, rather than one that is still being written.
    is_final: bool,
    /// Whether its positions are kept, and so must tell its files from later ones.
    is_lasting: bool,
    batch_rows: usize,
    footers: Mutex<Footers>,
}

/// The footers of the files that are being read, and the files that were not whole when they were last listed.
#[derive(Default)]
struct Footers {
    open: HashMap<u64, Weak<Footer>>,
    last: Option<Arc<Footer>>,
    partial: HashSet<String>,
}

fn not_whole(name: &str, why: &str) -> Error {
    Error::Input(format!(
        "{name} is not a whole Parquet file ({why}). Wait until it is written, or remove it; a name that starts with . or _ is not read"
    ))
}

/// The footer of the file `name`, or why it has none.
fn footer_of(file: &Blob, name: &str) -> Result<Result<Footer, String>> {
    let footer = Footer::read(file);
    file.check().during("read", Path::new(name)).map(|()| footer)
}

pub(super) fn whole_footer(file: &Blob, name: &str) -> Result<Footer> {
    footer_of(file, name)?.map_err(|why| not_whole(name, &why))
}

fn hash_of(file: &Blob, path: &Path) -> Result<u64> {
    let (mut hasher, mut offset) = (Xxh3::new(), 0);
    loop {
        let bytes = file
            .read_at(offset, if is_remote(path) { 4 << 20 } else { 4 * CHECKED_BYTES })
            .during("read", path)?;
        if bytes.is_empty() {
            return Ok(hasher.digest());
        }
        hasher.update(&bytes);
        offset += bytes.len() as u64;
    }
}

impl ParquetCursor {
    /// Whether `found` is its file. Ends that agree are not proof, so that file is then hashed whole.
    fn is_of(&self, found: &mut Self) -> Result<bool> {
        if self.content == found.content && self.whole.is_some() && found.whole.is_none() {
            found.whole = Some(hash_of(
                &Blob::open(&found.path, found.version).during("open", &found.path)?,
                &found.path,
            )?);
        }
        Ok(self.content == found.content && self.whole.is_none_or(|whole| found.whole == Some(whole)))
    }
}

impl ParquetInput {
    pub(super) fn new(
        options: &FileOptions,
        location: Location,
        mut decoder: Decoder,
        (is_final, is_lasting): (bool, bool),
        batch_rows: usize,
    ) -> Self {
        let (columns, monitor_interval) =
            (PathColumns::take_from(&mut decoder, options), options.monitor_interval);
        Self {
            location,
            decoder,
            columns,
            monitor_interval,
            is_final,
            is_lasting,
            batch_rows,
            footers: Mutex::default(),
        }
    }

    /// A cursor at the start of a file, or `None` if that is gone or is left for later.
    pub(super) fn start_of(&self, listed: &Listed) -> Result<Option<ParquetCursor>> {
        let (version, path) = (listed.version, &listed.path);
        let file = match Blob::open(path, version) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.during("open", path)?,
        };
        let rows = match footer_of(&file, &self.location.show(path))? {
            Ok(footer) => footer.rows(),
            Err(why) if self.is_final => return Err(not_whole(&self.location.show(path), &why)),
            Err(why) => {
                if self.footers.lock().partial.insert(listed.name.clone()) {
                    let name = self.location.show(path);
                    tracing::warn!("{name} is not a whole Parquet file ({why}), so it is left for later");
                }
                return Ok(None);
            }
        };
        self.footers.lock().partial.remove(&listed.name);
        let ends =
            [0, version.bytes.saturating_sub(CHECKED_BYTES as u64)].map(|at| file.read_at(at, CHECKED_BYTES));
        let ends = ends.into_iter().collect::<std::io::Result<Vec<_>>>().during("read", path)?;
        let (name, content) = (listed.name.clone(), xxh3_64(&ends.concat()) ^ version.bytes);
        Ok(Some(ParquetCursor {
            name,
            version,
            content,
            whole: None,
            rows,
            read: 0,
            gone_since: None,
            path: path.clone(),
        }))
    }

    fn footer(&self, file: &Blob, cursor: &ParquetCursor) -> Result<Arc<Footer>> {
        let id = cursor.content ^ cursor.version.modified_ns;
        let known = self.footers.lock().open.get(&id).and_then(Weak::upgrade);
        let footer = match known {
            Some(footer) => footer,
            None => Arc::new(whole_footer(file, &self.location.show(&cursor.path))?),
        };
        let mut footers = self.footers.lock();
        footers.open.retain(|_, footer| footer.strong_count() > 0);
        footers.open.insert(id, Arc::downgrade(&footer));
        Ok(Arc::clone(footers.last.insert(footer)))
    }
}

impl Input for ParquetInput {
    type Cursor = ParquetCursor;
    type Block = Block;

    const IS_DIVIDED: bool = true;

    fn list(&self, known: &mut BTreeMap<u64, ParquetCursor>) -> Result<Vec<ParquetCursor>> {
        let files = match self.location.list()? {
            None if self.monitor_interval.is_none() => return Err(self.location.missing()),
            files => files.unwrap_or_default(),
        };
        let mut unmatched = std::mem::take(known);
        let by_name: HashMap<_, _> =
            unmatched.iter().map(|(&id, cursor)| (cursor.name.clone(), id)).collect();
        let mut others = Vec::new();
        for file in files {
            let namesake = by_name.get(&file.name).and_then(|&id| Some((id, unmatched.get(&id)?)));
            let mut found = match namesake {
                Some((_, old)) if old.version == file.version => {
                    ParquetCursor { gone_since: None, path: file.path, ..old.clone() }
                }
                _ if let Some(start) = self.start_of(&file)? => start,
                _ => continue,
            };
            match namesake {
                Some((id, old)) if old.is_of(&mut found)? => {
                    known.insert(id, ParquetCursor { read: old.read, ..found });
                    unmatched.remove(&id);
                }
                _ => others.push(found),
            }
        }
        let mut by_content = HashMap::<_, Vec<_>>::new();
        unmatched.iter().for_each(|(&id, old)| by_content.entry(old.content).or_default().push(id));
        let mut new = Vec::new();
        'found: for mut found in others {
            for id in by_content.get(&found.content).into_iter().flatten() {
                if let Some(old) = unmatched.get(id)
                    && old.is_of(&mut found)?
                {
                    known.insert(*id, ParquetCursor { read: old.read, ..found });
                    unmatched.remove(id);
                    continue 'found;
                }
            }
            new.push(found);
        }
        let now = chrono::Utc::now().timestamp();
        known.extend(unmatched.into_iter().filter_map(|(id, mut gone)| {
            (gone.read > 0 && now - *gone.gone_since.get_or_insert(now) < REMEMBER_GONE_SECONDS)
                .then_some((id, gone))
        }));
        Ok(new)
    }

    fn listing_interval(&self) -> Option<Duration> {
        self.monitor_interval
    }

    fn read(&self, cursor: &mut ParquetCursor) -> Result<Read<Block>> {
        let file = match Blob::open(&cursor.path, cursor.version) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Read::Stale),
            opened => opened.during("open", &cursor.path)?,
        };
        if file.version().during("read", &cursor.path)? != cursor.version {
            return Ok(Read::Stale);
        }
        let (footer, name) = (self.footer(&file, cursor)?, self.location.show(&cursor.path));
        let rows = footer.block(cursor.read, self.batch_rows as u64 * BATCHES_PER_BLOCK);
        if rows.is_empty() || rows.end > cursor.rows {
            return Err(Error::Unavailable(format!("{name} changed while it was read")));
        }
        if self.is_lasting && cursor.whole.is_none() {
            cursor.whole = Some(hash_of(&file, &cursor.path)?);
        }
        cursor.read = rows.end;
        let provider = Provider { shown: name, path: cursor.path.clone(), version: cursor.version };
        Ok(Read::Block(Block { file, footer, rows, provider }))
    }

    fn decode(
        &self,
        Block { file, footer, rows, provider }: Block,
        rejects: &mut Rejects,
    ) -> Result<Decoded> {
        let (Decoder { columns, wanted, source, .. }, name) = (&self.decoder, provider.shown.clone());
        let decoded = footer.decode(file.clone(), rows.clone(), columns, wanted);
        file.check().during("read", &provider.path)?;
        let (arrays, faults) = decoded.map_err(|why| Error::Input(format!("{name}: {why}")))?;
        let chunk = Chunk::new(arrays, (rows.end - rows.start) as usize)?;
        let position = move |row| format!("{name}, row {}", rows.start + row as u64 + 1);
        let chunk = decoded_rows(chunk, &Vec::from_iter(0..wanted.len()), source, position)?;
        let chunk = self.columns.complete(chunk, &provider)?;
        let Some(origin) = chunk.origin().filter(|_| !faults.is_empty()) else {
            return Ok(Decoded::of(chunk));
        };
        let mut keep = vec![true; chunk.len()];
        for (row, fault) in faults {
            rejects.malformed(&*origin.block, row, &fault)?;
            keep[row] = false;
        }
        chunk.filter(&BooleanArray::from(keep)).map(Decoded::of)
    }
}
