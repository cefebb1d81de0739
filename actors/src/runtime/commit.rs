//! The commit thread and the publisher.
//!
//! The commit thread makes sinks' files durable, then writes all waiting epochs, each atomically, and
//! syncs them. The publisher then shows their output, so that a slow sink holds up no commit.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use crossbeam_channel::{Receiver, Sender};

use super::RuntimeConfig;
use super::coordinator::{Event, Link};
use crate::message::Epoch;
use crate::state::{Checkpoint, Store, Task};
use crate::{Result, catch_panic};

/// A point in the commit of an epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd)]
pub enum CommitStep {
    /// Every actor has passed the barrier, and nothing is durable.
    Collected,
    /// Sinks' files are synced, and the state is not written.
    Prepared,
    /// The state is written, and no output is shown.
    Written,
    /// One actor's output is shown, and others' may not be.
    Publishing,
    /// All output is shown, and the coordinator has not heard.
    Published,
}

/// Called at each [`CommitStep`]. An error fails the commit there, which is how tests inject faults.
pub type CommitHook = Arc<dyn Fn(CommitStep) -> Result<()> + Send + Sync>;

/// One epoch of one flow, on its way to the disk.
pub(super) struct Commit {
    pub(super) epoch: Epoch,
    pub(super) checkpoint: Checkpoint,
    pub(super) collected: Instant,
    pub(super) link: Arc<Link>,
}

pub(super) struct Committer {
    store: Arc<Store>,
    hook: Option<CommitHook>,
}

impl Committer {
    pub(super) fn new(config: &RuntimeConfig) -> Self {
        Self { store: Arc::clone(&config.store), hook: config.commit_hook.clone() }
    }

    fn reach(&self, step: CommitStep) -> Result<()> {
        self.hook.as_ref().map_or(Ok(()), |hook| hook(step))
    }

    /// The commit thread. It ends when `commits` is closed.
    pub(super) fn commit_all(&self, commits: &Receiver<Commit>, publisher: &Sender<Commit>) {
        while let Ok(first) = commits.recv() {
            let written = self.commit_batch([first].into_iter().chain(commits.try_iter()).collect());
            // The publisher outlives this thread.
            written.into_iter().for_each(|commit| drop(publisher.send(commit)));
        }
    }

    /// Returns the epochs that were written.
    pub(super) fn commit_batch(&self, mut batch: Vec<Commit>) -> Vec<Commit> {
        for commit in batch.iter_mut().filter(|commit| !commit.link.is_cancelled()) {
            let prepares = std::mem::take(&mut commit.checkpoint.prepares);
            catch_panic(|| self.prepare(prepares)).unwrap_or_else(|error| commit.link.fail(error));
        }
        // An epoch that follows one that failed must not be written.
        batch.retain(|commit| !commit.link.is_cancelled());
        if let Err(error) = catch_panic(|| self.write(&batch)) {
            batch.iter().for_each(|commit| commit.link.fail(error.clone()));
            // The batch still holds its links, so no flow restarts before this.
            if let Err(error) = self.store.reopen() {
                tracing::warn!("after a failed commit, {error}");
            }
            return Vec::new();
        }
        for commit in &mut batch {
            commit.checkpoint.sealed.clear();
            commit.checkpoint.pins.clear();
        }
        batch
    }

    fn prepare(&self, tasks: Vec<Task>) -> Result<()> {
        self.reach(CommitStep::Collected)?;
        tasks.into_iter().try_for_each(|task| task())
    }

    fn write(&self, batch: &[Commit]) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        self.reach(CommitStep::Prepared)?;
        self.store.commit(batch.iter().map(|commit| &commit.checkpoint))
    }

    /// The publisher. It ends when `committed` is closed. A flow whose sink may be slow gets a thread of its own.
    pub(super) fn publish_all(&self, committed: &Receiver<Commit>) {
        thread::scope(|scope| {
            let mut own = HashMap::<u32, Sender<Commit>>::new();
            for commit in committed {
                let flow = commit.link.flow;
                if commit.checkpoint.publishes_slowly && !own.contains_key(&flow) {
                    let (sender, receiver) = crossbeam_channel::unbounded();
                    let work = move || receiver.into_iter().for_each(|commit| self.publish_one(commit));
                    // With no thread to be had, this one does the work.
                    own.extend(
                        thread::Builder::new()
                            .name("tidegate-sink".to_owned())
                            .spawn_scoped(scope, work)
                            .ok()
                            .map(|_| (flow, sender)),
                    );
                }
                match own.get(&flow) {
                    Some(sender) => drop(sender.send(commit)),
                    None => self.publish_one(commit),
                }
            }
        })
    }

    pub(super) fn publish_one(&self, Commit { epoch, mut checkpoint, collected, link }: Commit) {
        // Its next run catches up, and this one's end must not wait for a server that is down.
        if checkpoint.publishes_slowly && link.is_cancelled() {
            return;
        }
        let tasks = std::mem::take(&mut checkpoint.publishes);
        match catch_panic(|| self.publish(tasks)) {
            Ok(()) => link.send(Event::Published {
                epoch,
                totals: checkpoint.totals(),
                rejected: checkpoint.rejects.rows,
                collected,
            }),
            Err(error) => link.fail(error),
        }
    }

    fn publish(&self, tasks: Vec<Task>) -> Result<()> {
        self.reach(CommitStep::Written)?;
        for task in tasks {
            task()?;
            self.reach(CommitStep::Publishing)?;
        }
        self.reach(CommitStep::Published)
    }
}
