//! Where the versions of side inputs come from: stored tables and materialized views, files, and their indexes.
//!
//! Each finds candidates for some keys in its own way. All go through the same [`Shape`], and are then matched by their encoded keys.

mod files;
mod held;
mod indexed;
mod stored;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
pub(crate) use files::FileSideInput;
use hashbrown::HashMap;
use parking_lot::Mutex;
pub(crate) use stored::StoredSideInput;
use tidegate_actors::Result;
use tidegate_actors::memory::MemoryBudget;
use tidegate_actors::message::Chunk;
use tidegate_actors::operator::Calc;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::side_input::Rows;
use tidegate_actors::state::RowCodec;

use crate::catalog::TableInfo;
use crate::connector::Connector;
use crate::index::Indexes;

/// How a flow sees a table that it looks rows up in.
pub(crate) struct Shape {
    pub(crate) table: Arc<TableInfo>,
    pub(crate) connector: Connector,
    /// The physical columns to decode.
    pub(crate) wanted: Vec<usize>,
    /// From those, they make the encoded key, whether a row can match, and its values.
    pub(crate) steps: Vec<Calc>,
    pub(crate) keys: RowCodec,
    pub(crate) values: RowCodec,
    /// For each part of the key, the physical column that it is or is a wider form of.
    pub(crate) key_columns: Vec<Option<usize>>,
}

impl Shape {
    /// Hands the key and the encoded values of each decoded row to `take`.
    fn each(&self, chunk: Chunk, rejects: &mut Rejects, mut take: impl FnMut(&[u8], &[u8])) -> Result<()> {
        let chunk = self.steps.iter().try_fold(chunk, |chunk, step| step.apply(chunk, rejects))?;
        let columns = chunk.columns();
        let (keys, can_match) = (columns[0].as_binary::<i32>(), columns[1].as_boolean());
        let values = self.values.encode(&columns[2..], chunk.len())?;
        can_match.values().set_indices().for_each(|row| take(keys.value(row), values.value(row)));
        Ok(())
    }

    /// How many of the first of some physical `columns` its key has.
    pub(crate) fn key_width(&self, columns: &[usize]) -> usize {
        columns.iter().take_while(|&&column| self.key_columns.contains(&Some(column))).count()
    }

    /// What `keys` say of some physical columns of its key. A value that does not fit its column is NULL.
    fn key_values(&self, keys: &[&[u8]], columns: &[usize], types: &[DataType]) -> Result<Vec<ArrayRef>> {
        let parts = self.keys.decode(keys.iter().copied())?;
        let part =
            |&column: &usize| Some((self.key_columns.iter().position(|&own| own == Some(column))?, column));
        columns
            .iter()
            .filter_map(part)
            .map(|(part, column)| Ok(cast(&parts[part], &types[column])?))
            .collect()
    }
}

/// Gathers the rows of some keys from among candidates.
struct Gathering<'a> {
    shape: &'a Shape,
    places: HashMap<&'a [u8], usize>,
    rows: Vec<Vec<u8>>,
}

impl<'a> Gathering<'a> {
    /// No two `keys` are alike.
    fn new(shape: &'a Shape, keys: &[&'a [u8]]) -> Self {
        Self { shape, places: keys.iter().copied().zip(0..).collect(), rows: vec![Vec::new(); keys.len()] }
    }

    fn add(&mut self, candidates: Chunk) -> Result<()> {
        let mut rejects = Rejects::new(1);
        self.shape.each(candidates, &mut rejects, |key, values| {
            if let Some(&place) = self.places.get(key) {
                Rows::push(&mut self.rows[place], values);
            }
        })?;
        warn_of(&rejects);
        Ok(())
    }
}

/// A row that a lookup sets aside is in no epoch's count, as the cache may or may not read it again.
fn warn_of(rejects: &Rejects) {
    if let Some(row) = rejects.rows().first() {
        tracing::warn!("a lookup in `{}` set a row aside: {}: {}", row.source, row.detail, row.raw);
    }
}

fn finished(rows: Vec<Vec<u8>>) -> Vec<Rows> {
    rows.iter().map(|bytes| Rows::from_bytes(bytes)).collect()
}

/// What the side inputs of an engine share.
pub(crate) struct SideInputs {
    pub(crate) indexes: Arc<Indexes>,
    memory: Arc<MemoryBudget>,
    /// For side inputs that do not fit in memory.
    spill: PathBuf,
    files: Mutex<Vec<Weak<FileSideInput>>>,
    is_closed: AtomicBool,
}

impl SideInputs {
    pub(crate) fn new(indexes: Arc<Indexes>, memory: Arc<MemoryBudget>, spill: PathBuf) -> Self {
        Self { indexes, memory, spill, files: Mutex::default(), is_closed: AtomicBool::new(false) }
    }

    fn files(&self) -> Vec<Arc<FileSideInput>> {
        let mut files = self.files.lock();
        files.retain(|file| file.strong_count() > 0);
        files.iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn has_files(&self) -> bool {
        !self.files().is_empty()
    }

    /// Loads what has changed of the file tables that are `chosen` by id.
    pub(crate) fn refresh(&self, chosen: impl Fn(u32) -> bool) {
        self.files().iter().filter(|file| chosen(file.table_id())).for_each(|file| file.refresh());
    }

    /// Refreshes those whose time has come. Returns the time until the next.
    pub(crate) fn poll(&self) -> Duration {
        self.files().iter().map(|file| file.poll()).min().unwrap_or(files::POLL_INTERVAL)
    }

    /// Ends the loads that are under way, and all later ones.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }
}
