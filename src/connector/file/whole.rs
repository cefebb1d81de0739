//! Reads a table's files whole and outside any flow, as indexes and side inputs do.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tidegate_actors::message::{Chunk, SourcePolicy};
use tidegate_actors::rejects::Rejects;
use tidegate_actors::{Error, IoContext, Result};

use super::FileOptions;
use super::cursor::FileCursor;
use super::listing::{Listed, Location};
use super::parquet::{ParquetInput, whole_footer};
use super::source::FileInput;
use crate::catalog::{Column, SourceFile, TableInfo};
use crate::connector::scan::{Cursor, Input, Read};
use crate::connector::{Connector, Kind};
use crate::format::{Decoder, Format, FormatOptions};
use crate::storage::{Blob, Version, version_at};

const BATCH_ROWS: usize = 4096;
/// File times move in steps of up to this, so a file that was written more recently could change and keep its time.
const TIME_STEP: Duration = Duration::from_millis(12);

/// A file of a table, as a listing found it.
#[derive(Clone)]
pub(crate) struct Found {
    pub(crate) file: SourceFile,
    listed: Listed,
}

/// A `filesystem` table whose records are rows, and not changes.
pub(crate) struct FileTable {
    location: Location,
    options: FileOptions,
    columns: Vec<Column>,
    policy: Arc<SourcePolicy>,
}

impl FileTable {
    pub(crate) fn of(
        table: &TableInfo,
        connector: &Connector,
        base_dir: &crate::connector::BaseDir,
    ) -> Option<Self> {
        let Kind::Filesystem(options) = &connector.kind else { return None };
        connector.is_file_table().then(|| Self {
            location: options.location(base_dir),
            options: options.clone(),
            columns: table.physical_columns(),
            policy: Arc::clone(&connector.source.policy),
        })
    }

    pub(crate) fn monitor_interval(&self) -> Option<Duration> {
        self.options.monitor_interval
    }

    pub(crate) fn policy(&self) -> &Arc<SourcePolicy> {
        &self.policy
    }

    /// Decodes the `wanted` columns of records in some format.
    pub(in crate::connector) fn decoder(&self, options: FormatOptions, wanted: &[usize]) -> Decoder {
        let (columns, source) = (self.columns.clone(), Arc::clone(&self.policy));
        Decoder { options, columns, wanted: wanted.to_vec(), key: Vec::new(), is_timed: false, source }
    }

    /// Its files, by name. A path that names nothing is an error, unless it `may_be_missing`.
    pub(crate) fn list(&self, may_be_missing: bool) -> Result<Vec<Found>> {
        self.location.wait_for(u64::MAX)?;
        let files = match self.location.list()? {
            None if !may_be_missing => return Err(self.location.missing()),
            files => files.unwrap_or_default(),
        };
        let found = |listed: Listed| {
            let Version { bytes, modified_ns, .. } = listed.version;
            // An object's time is in whole seconds, and an index must tell it from one that replaced it within the same.
            let modified_ns = modified_ns
                + if self.location.is_remote() { listed.version.tag() % 1_000_000_000 } else { 0 };
            Found { file: SourceFile { name: listed.name.clone(), bytes, modified_ns }, listed }
        };
        Ok(files.into_iter().map(found).collect())
    }

    /// Fails if a file cannot be opened, or is a Parquet file that is not whole. It reads no row.
    pub(crate) fn check(&self, Found { listed, .. }: &Found) -> Result<()> {
        let file = Blob::open(&listed.path, listed.version).during("open", &listed.path)?;
        if self.options.format.format != Format::Parquet {
            return Ok(());
        }
        whole_footer(&file, &self.location.show(&listed.path)).map(drop)
    }

    /// Hands the `wanted` columns of a file to `take`, each chunk with about how many of the file's bytes it is.
    pub(crate) fn read(
        &self,
        Found { listed, .. }: &Found,
        wanted: &[usize],
        rejects: &mut Rejects,
        mut take: impl FnMut(Chunk, u64) -> Result<()>,
    ) -> Result<()> {
        let (age, is_remote) = (
            (UNIX_EPOCH + Duration::from_nanos(listed.version.modified_ns)).elapsed(),
            self.location.is_remote(),
        );
        std::thread::sleep(
            age.ok().filter(|_| !is_remote).map_or(Duration::ZERO, |age| TIME_STEP.saturating_sub(age)),
        );
        let decoder = self.decoder(self.options.format.clone(), wanted);
        let (location, bytes) = (self.location.clone(), listed.version.bytes);
        let read = if decoder.options.format == Format::Parquet {
            let input = ParquetInput::new(&self.options, location, decoder, (true, false), BATCH_ROWS);
            input.start_of(listed).and_then(|start| {
                start.map_or(Ok(false), |start| read_all(&input, start, bytes, rejects, &mut take))
            })
        } else {
            let input = FileInput::new(&self.options, location, decoder, true, BATCH_ROWS);
            read_all(&input, FileCursor::at_start(listed.clone()), bytes, rejects, &mut take)
        };
        // Each read of an object has checked that.
        let is_same = is_remote || version_at(&listed.path).is_ok_and(|now| now == Some(listed.version));
        match read {
            Err(Error::Stopped) => Err(Error::Stopped),
            Err(error) if is_same => Err(error),
            Ok(true) if is_same => Ok(()),
            _ => Err(Error::Unavailable(format!(
                "{} changed while it was read; try again once it is written",
                self.location.show(&listed.path)
            ))),
        }
    }
}

/// False if the file is not as it was listed.
fn read_all<I: Input>(
    input: &I,
    mut cursor: I::Cursor,
    bytes: u64,
    rejects: &mut Rejects,
    take: &mut impl FnMut(Chunk, u64) -> Result<()>,
) -> Result<bool> {
    // A packed file's text turns out to be longer than it was listed.
    let whole = cursor.remaining().max(1);
    let bytes_left = |cursor: &I::Cursor| {
        (u128::from(cursor.remaining().min(whole)) * u128::from(bytes) / u128::from(whole)) as u64
    };
    while cursor.remaining() > 0 {
        let before = bytes_left(&cursor);
        match input.read(&mut cursor)? {
            Read::Block(block) => take(input.decode(block, rejects)?.chunk, before - bytes_left(&cursor))?,
            Read::End => {}
            Read::Stale => return Ok(false),
        }
    }
    Ok(true)
}
