//! A file table as a side input. With an index, its version is the index's. Without, it is loaded whenever its files change.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::side_input::{Rows, SideInput, Snapshot};
use tidegate_actors::{Error, Result};
use xxhash_rust::xxh3::Xxh3;

use super::held::Held;
use super::indexed::Indexed;
use super::{Shape, SideInputs, finished};
use crate::connector::manual::Feed;
use crate::connector::{FileTable, Found};
use crate::index::{Difference, IndexVersion};

/// How often the files are looked at, unless `'source.monitor-interval'` says otherwise.
pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_REJECTED: usize = 1000;

/// A version that is yet to be loaded.
struct Target {
    name: String,
    /// With the ids of its source files that are gone.
    index: Option<(Arc<IndexVersion>, Vec<u32>)>,
    files: Vec<Found>,
    /// How many pushes of a test stand in for the files.
    pushes: usize,
}

fn hash_of(files: &[Found]) -> String {
    let mut hasher = Xxh3::new();
    files.iter().for_each(|found| found.file.hash(&mut hasher));
    format!("{:016x}", hasher.finish())
}

struct Version {
    name: String,
    shape: Arc<Shape>,
    index: Option<Indexed>,
    /// The rows of the files that the index lacks.
    held: Held,
    rejects: Rejects,
}

impl Snapshot for Version {
    fn version(&self) -> &[u8] {
        self.name.as_bytes()
    }

    fn is_in_memory(&self) -> bool {
        self.index.is_none() && self.held.is_in_memory()
    }

    fn read(&self, keys: &[&[u8]]) -> Result<Vec<Rows>> {
        let mut rows = match &self.index {
            Some(index) => index.read(&self.shape, keys)?,
            None => vec![Vec::new(); keys.len()],
        };
        self.held.read(keys, &mut rows)?;
        Ok(finished(rows))
    }

    fn rejects(&self) -> Option<Rejects> {
        Some(self.rejects.clone())
    }
}

/// What the one who loads knows of earlier loads.
#[derive(Default)]
struct Loads {
    last_look: Option<Instant>,
    /// The last failure, which is told once.
    failure: Option<String>,
    /// A version whose records are bad.
    bad: Option<String>,
    has_spilled: bool,
}

pub(crate) struct FileSideInput {
    shared: Arc<SideInputs>,
    shape: Arc<Shape>,
    table: FileTable,
    flow: String,
    /// In a test.
    feed: Option<Arc<Feed>>,
    loads: Mutex<Loads>,
    newest: Mutex<Option<Arc<Version>>>,
    changes: AtomicU64,
}

impl FileSideInput {
    /// One that `shared` keeps fresh, for as long as `flow` holds it.
    pub(crate) fn new(
        shared: &Arc<SideInputs>,
        shape: &Arc<Shape>,
        table: FileTable,
        flow: &str,
        feed: Option<Arc<Feed>>,
    ) -> Arc<Self> {
        let input = Arc::new(Self {
            shared: Arc::clone(shared),
            shape: Arc::clone(shape),
            table,
            flow: flow.to_owned(),
            feed,
            loads: Mutex::default(),
            newest: Mutex::default(),
            changes: AtomicU64::new(0),
        });
        shared.files.lock().push(Arc::downgrade(&input));
        input
    }

    pub(super) fn table_id(&self) -> u32 {
        self.shape.table.id
    }

    /// A quick refresh has only named the appended files. If they are no longer there, today's files take their place.
    fn target_of(&self, index: Arc<IndexVersion>) -> Result<Target> {
        let (content, mut name) = (&index.content, index.name());
        let listing = if content.appended.is_empty() { Vec::new() } else { self.table.list(true)? };
        let mut files: Vec<_> =
            listing.iter().filter(|found| content.appended.contains(&found.file)).cloned().collect();
        let mut deleted = content.deleted.clone();
        if files.len() < content.appended.len() {
            let now = Difference::new(content, &listing);
            (deleted, files) = (now.deleted_ids(), now.appended.into_iter().cloned().collect());
            name = format!("{name}/{}", hash_of(&listing));
        }
        Ok(Target { name, index: Some((index, deleted)), files, pushes: 0 })
    }

    /// The version that should follow `last`, if that is not the newest.
    fn target(&self, last: Option<&Version>) -> Result<Option<Target>> {
        let pushes = self.feed.as_ref().map_or(0, |feed| feed.pushes());
        let indexes = self.shared.indexes.readable(&self.shape.table).map_err(crate::Error::into_runtime)?;
        let last_index = last.and_then(|last| last.index.as_ref()).map(|index| index.version.ids);
        let target = match self.shape.best_index(indexes) {
            _ if pushes > 0 => {
                Target { name: format!("pushes/{pushes}"), index: None, files: Vec::new(), pushes }
            }
            Some(index) if last_index == Some(index.ids) => return Ok(None),
            Some(index) => self.target_of(index)?,
            None => {
                let files = self.table.list(self.feed.is_some())?;
                Target { name: format!("files/{}", hash_of(&files)), index: None, files, pushes }
            }
        };
        Ok(Some(target).filter(|target| last.is_none_or(|last| last.name != target.name)))
    }

    fn load(&self, target: Target, is_cancelled: &dyn Fn() -> bool) -> Result<Arc<Version>> {
        let (Target { name, index, files, pushes }, shape) = (target, &self.shape);
        index.iter().try_for_each(|(version, _)| version.buckets.fetch_all(is_cancelled))?;
        let (mut rejects, mut failed) = (Rejects::new(MAX_REJECTED), Rejects::new(MAX_REJECTED));
        let held = Held::load(&self.shared, shape, is_cancelled, |take| {
            if let Some(feed) = &self.feed {
                feed.read(pushes, &self.table, &shape.wanted, &mut rejects, |chunk| {
                    take(chunk, &mut failed)
                })?;
            }
            files.iter().try_for_each(|found| {
                self.table.read(found, &shape.wanted, &mut rejects, |chunk, _| take(chunk, &mut failed))
            })
        })?;
        rejects.absorb(&mut failed);
        let index = index.map(|(version, deleted)| Indexed::new(shape, version, deleted));
        Ok(Arc::new(Version { name, shape: Arc::clone(shape), index, held, rejects }))
    }

    fn publish(&self, version: Arc<Version>, loads: &mut Loads) {
        let (flow, table) = (&self.flow, self.shape.table.label());
        if !version.held.is_in_memory() && !std::mem::replace(&mut loads.has_spilled, true) {
            let remedy = match &version.index {
                Some(index) => format!("run REFRESH INDEX {} INCREMENTAL", index.version.label),
                None => "CREATE INDEX on its key, with the columns that the join reads in INCLUDE".to_owned(),
            };
            tracing::warn!(
                "flow `{flow}`: `{table}` is too large to load, so each start and each change sorts it on disk; {remedy}"
            );
        }
        let last = self.newest.lock().replace(Arc::clone(&version));
        self.changes.fetch_add(1, SeqCst);
        if let (Some(index), None) = (last.as_ref().and_then(|last| last.index.as_ref()), &version.index) {
            tracing::warn!(
                "flow `{flow}`: index `{}` is gone, so the files of `{table}` are loaded in its place",
                index.version.label
            );
        }
    }

    /// Loads the newest version. Once there is one, a failure leaves the last in use.
    fn update(&self, loads: &mut Loads, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
        let last = self.newest.lock().clone();
        loads.last_look = Some(Instant::now());
        let outcome = self.target(last.as_deref()).and_then(|target| match target {
            Some(target) if last.is_none() || loads.bad.as_ref() != Some(&target.name) => {
                let name = target.name.clone();
                let version = self
                    .load(target, is_cancelled)
                    .inspect_err(|error| loads.bad = matches!(error, Error::Input(_)).then_some(name))?;
                self.publish(version, loads);
                Ok(())
            }
            _ => Ok(()),
        });
        let failure = match outcome {
            Err(error) if last.is_none() || matches!(error, Error::Stopped) => return Err(error),
            outcome => outcome.err().map(|error| error.to_string()),
        };
        if let Some(failure) = failure.as_ref().filter(|_| failure != loads.failure) {
            tracing::warn!(
                "flow `{}` keeps the last good version of `{}`: {failure}",
                self.flow,
                self.shape.table.label()
            );
        }
        loads.failure = failure;
        Ok(())
    }

    /// Loads what has changed, unless its flow has yet to open it.
    pub(super) fn refresh(&self) {
        let mut loads = self.loads.lock();
        if self.newest.lock().is_some() {
            // It fails only as the engine closes.
            _ = self.update(&mut loads, &|| false);
        }
    }

    /// Refreshes it if its time has come. Returns the time until the next.
    pub(super) fn poll(&self) -> Duration {
        let interval = self.table.monitor_interval().unwrap_or(POLL_INTERVAL);
        let waited = self
            .loads
            .try_lock()
            .and_then(|loads| loads.last_look)
            .map_or(Duration::ZERO, |look| look.elapsed());
        interval.checked_sub(waited).unwrap_or_else(|| {
            self.refresh();
            interval
        })
    }
}

impl SideInput for FileSideInput {
    fn open(
        &self,
        checkpointed: Option<&[u8]>,
        is_cancelled: &dyn Fn() -> bool,
    ) -> Result<Arc<dyn Snapshot>> {
        let mut loads = self.loads.lock();
        let index = checkpointed.map(|name| self.shared.indexes.checkpointed(&self.shape.table, name));
        let index = index.transpose().map_err(crate::Error::into_runtime)?.flatten();
        // A flow that was replaced may need another index.
        let target =
            self.shape.best_index(Vec::from_iter(index)).map(|index| self.target_of(index)).transpose()?;
        let pushes =
            checkpointed.and_then(|name| str::from_utf8(name).ok()?.strip_prefix("pushes/")?.parse().ok());
        let pushed = pushes.map(|pushes| Target {
            name: format!("pushes/{pushes}"),
            index: None,
            files: Vec::new(),
            pushes,
        });
        let target = target.or(pushed).filter(|target| Some(target.name.as_bytes()) == checkpointed);
        let resumed = target.map(|target| self.load(target, is_cancelled)).transpose()?;
        resumed.iter().for_each(|version| self.publish(Arc::clone(version), &mut loads));
        self.update(&mut loads, is_cancelled)?;
        resumed.map_or_else(|| self.newest(), |version| Ok(version))
    }

    fn newest(&self) -> Result<Arc<dyn Snapshot>> {
        Ok(self
            .newest
            .lock()
            .clone()
            .ok_or_else(|| Error::Internal("a side input is not open".to_owned()))?)
    }

    fn changes(&self) -> u64 {
        self.changes.load(SeqCst)
    }
}
