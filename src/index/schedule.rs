//! The refreshes that `'refresh-interval'` asks for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::work::to_merge;
use super::{Action, Control, IndexOptions, Indexes, Refresh};
use crate::catalog::{IndexHead, IndexState, SourceFile};
use crate::connector::{Connector, FileTable};
use crate::error::{ErrorKind, Result};

/// Each refresh adds a file to every bucket. They are merged when one has this many small ones.
const MAX_SMALL_FILES: usize = 8;
/// The longest wait between two looks at the catalog.
const MAX_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Attempt {
    time_ms: Option<i64>,
    /// The last failure, which is told once.
    failure: Option<String>,
    /// The files on which it would fail again, and the table's version.
    bad_input: Option<(Vec<SourceFile>, u64)>,
}

pub(crate) struct Schedule {
    indexes: Arc<Indexes>,
    /// By index id.
    attempts: Mutex<HashMap<u32, Attempt>>,
}

impl Schedule {
    pub(crate) fn new(indexes: &Arc<Indexes>) -> Self {
        Self { indexes: Arc::clone(indexes), attempts: Mutex::default() }
    }

    /// The indexes that have an interval, each with its options.
    pub(crate) fn scheduled(&self) -> Result<Vec<(IndexHead, IndexOptions)>> {
        let heads =
            self.indexes.setup.catalog.indexes.all()?.into_iter().filter(|head| head.readable().is_some());
        let mut all = heads
            .map(|head| IndexOptions::read(&head.options).map(|options| (head, options)))
            .collect::<Result<Vec<_>>>()?;
        all.retain(|(_, options)| options.refresh_interval.is_some());
        Ok(all)
    }

    /// Runs the refreshes that are due, and calls `changed` with the table's id after each that did something. Returns the time until the next.
    pub(crate) fn run_due(&self, changed: &dyn Fn(u32)) -> Result<Duration> {
        let (mut attempts, mut wait) = (self.attempts.lock(), MAX_WAIT);
        for (head, options) in self.scheduled()? {
            let (attempt, now_ms) = (attempts.entry(head.id).or_default(), self.indexes.setup.clock.now().0);
            let interval = options.refresh_interval.unwrap_or(MAX_WAIT);
            // A clock that has stepped back makes it due.
            let waited = attempt.time_ms.and_then(|time_ms| u64::try_from(now_ms - time_ms).ok());
            if let Some(left) =
                waited.and_then(|waited| interval.checked_sub(Duration::from_millis(waited + 1)))
            {
                wait = wait.min(left + Duration::from_millis(1));
                continue;
            }
            (attempt.time_ms, wait) = (Some(now_ms), wait.min(interval));
            let failure =
                self.refresh(&head, &options, attempt, changed).err().map(|error| error.to_string());
            if let Some(failure) =
                failure.as_ref().filter(|_| failure != attempt.failure && !self.indexes.is_closed())
            {
                tracing::warn!(
                    "index `{}` was not refreshed, and its last version stays in use: {failure}",
                    head.label()
                );
            }
            attempt.failure = failure;
        }
        Ok(wait)
    }

    fn refresh(
        &self,
        head: &IndexHead,
        options: &IndexOptions,
        attempt: &mut Attempt,
        changed: &dyn Fn(u32),
    ) -> Result<()> {
        let Indexes { setup, .. } = &*self.indexes;
        let table = setup.catalog.tables.get(head.table_id)?;
        let files =
            FileTable::of(&table, &Connector::of(&table)?, &setup.base_dir).map(|files| files.list(false));
        let input =
            (files.transpose()?.into_iter().flatten().map(|found| found.file).collect(), table.version);
        if attempt.bad_input.as_ref() == Some(&input) || self.indexes.is_running(&head.name) {
            return Ok(());
        }
        let run = |action| self.indexes.run(&head.name, &action, &Arc::new(Control::scheduled()));
        match run(Action::Refresh(Refresh::Incremental)) {
            Ok(true) => changed(table.id),
            Ok(false) => {}
            Err(error) => {
                attempt.bad_input = (error.kind() == ErrorKind::Data).then_some(input);
                return Err(error);
            }
        }
        let head = setup.catalog.indexes.find(&head.name)?.filter(|head| head.newest.1 == IndexState::Active);
        let Some(head) = head else { return Ok(()) };
        let files = self.indexes.entry(&head, head.newest.0)?.content.files;
        if to_merge(&files, options.small_file_bytes)
            .chunk_by(|a, b| a.bucket == b.bucket)
            .any(|small| small.len() >= MAX_SMALL_FILES)
        {
            run(Action::Optimize { is_full: false })?;
            changed(table.id);
        }
        run(Action::Vacuum).map(drop)
    }
}
