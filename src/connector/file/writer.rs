//! One actor's writer of a [file sink](super::sink).

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Instant;

use tidegate_actors::barrier::Barrier;
use tidegate_actors::message::{Chunk, Epoch};
use tidegate_actors::operator::Operator;
use tidegate_actors::rejects::Rejects;
use tidegate_actors::state::Checkpoint;
use tidegate_actors::{IoContext, Result};

use super::sink::{FileSinkFolder, Intent, extension};
use super::{partition, staged};
use crate::format::{Format, RowWriter};
use crate::storage::{is_remote, sync_folder};

impl FileSinkFolder {
    /// One actor's sink, in a run that resumes from the epoch `start`.
    pub(crate) fn writer(
        self: &Arc<Self>,
        columns: Vec<String>,
        start: Epoch,
        worker: usize,
    ) -> Box<dyn Operator> {
        let names = partition::without(&columns, &self.options.partitions);
        Box::new(FileSink {
            folder: Arc::clone(self),
            rows: (self.options.format.format != Format::Parquet)
                .then(|| RowWriter::of(&self.options.format, names.clone())),
            names,
            worker,
            passed: start,
            files_made: 0,
            open: BTreeMap::new(),
            closed: Vec::new(),
            text: Vec::new(),
        })
    }
}

struct Part {
    name: String,
    /// A partition's file is not kept open, since there may be more of them than a process can have.
    file: Option<Arc<File>>,
    bytes: u64,
    rows: u64,
    /// Whether it has grown since the last barrier.
    grown: bool,
    opened: Instant,
}

struct FileSink {
    folder: Arc<FileSinkFolder>,
    names: Vec<String>,
    /// Absent for Parquet.
    rows: Option<RowWriter>,
    worker: usize,
    /// The last barrier. With the worker, it makes the files' names unique and ordered.
    passed: Epoch,
    files_made: u64,
    /// By partition.
    open: BTreeMap<String, Part>,
    /// The files that filled up in this epoch.
    closed: Vec<(String, Intent)>,
    text: Vec<u8>,
}

impl FileSink {
    fn create(&mut self, partition: &str) -> Result<Part> {
        let extension = extension(&self.folder.options);
        let (prefix, Epoch(passed), worker) = (&self.folder.prefix, self.passed, self.worker);
        let name = format!("{partition}{prefix}{passed:010}-{worker:03}-{:08}.{extension}", self.files_made);
        self.files_made += 1;
        let path = self.folder.hidden(&name);
        Ok(Part {
            file: Some(Arc::new(File::create_new(&path).during("create", &path)?))
                .filter(|_| partition.is_empty()),
            name,
            bytes: 0,
            rows: 0,
            grown: false,
            opened: Instant::now(),
        })
    }

    /// Stores an intent, after syncing the file. A closed file is opened again for that, since an
    /// epoch may close more files than a process can keep open.
    fn stage(
        &self,
        name: String,
        intent: Intent,
        file: Option<Arc<File>>,
        checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        checkpoint.put_record(self.folder.intents, name.as_bytes(), &intent)?;
        let (folder, path) = (Arc::clone(&self.folder), self.folder.hidden(&name));
        checkpoint.before_commit(move || {
            let file = file.map_or_else(|| File::open(&path).map(Arc::new), Ok).during("sync", &path)?;
            if file.sync_data().and_then(|()| file.metadata()).during("sync", &path)?.nlink() == 0 {
                return Err(ErrorKind::NotFound).during("write", &path);
            }
            sync_folder(&folder.staging)
        });
        if intent.closed {
            let folder = Arc::clone(&self.folder);
            checkpoint
                .after_commit(move || folder.rename(&name, intent.rows).and_then(|()| folder.forget(&name)));
        }
        Ok(())
    }
}

impl Operator for FileSink {
    fn on_chunk(&mut self, chunk: Chunk, rejects: &mut Rejects) -> Result<()> {
        for (partition, rows) in partition::split(chunk, &self.folder.options.partitions, rejects)? {
            self.text.clear();
            match &self.rows {
                Some(writer) => writer.write(&rows, &mut self.text)?,
                None => staged::append(&rows, &self.names, &mut self.text)?,
            }
            let mut part = self.open.remove(&partition).map_or_else(|| self.create(&partition), Ok)?;
            let path = self.folder.hidden(&part.name);
            let file =
                part.file.clone().map_or_else(|| File::options().append(true).open(&path).map(Arc::new), Ok);
            file.and_then(|file| (&*file).write_all(&self.text)).during("write", &path)?;
            part.bytes += self.text.len() as u64;
            part.rows += rows.len() as u64;
            part.grown = true;
            if part.bytes >= self.folder.options.roll_bytes {
                self.closed.push((part.name, Intent { bytes: part.bytes, rows: part.rows, closed: true }));
            } else {
                self.open.insert(partition, part);
            }
        }
        Ok(())
    }

    fn commit(&mut self, barrier: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        if self.rows.is_none() || is_remote(&self.folder.path) {
            checkpoint.publish_slowly();
        }
        self.passed = barrier.epoch;
        for (name, intent) in std::mem::take(&mut self.closed) {
            self.stage(name, intent, None, checkpoint)?;
        }
        for (partition, part) in std::mem::take(&mut self.open) {
            let closed = barrier.flush || part.opened.elapsed() >= self.folder.options.roll_interval;
            if closed || part.grown {
                self.stage(
                    part.name.clone(),
                    Intent { bytes: part.bytes, rows: part.rows, closed },
                    part.file.clone(),
                    checkpoint,
                )?;
            }
            self.open.extend((!closed).then_some((partition, Part { grown: false, ..part })));
        }
        Ok(())
    }
}
