//! The life cycle: every action validates, begins with a transient entry, works, and commits a stable one.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tidegate_actors::catch_panic;
use tidegate_actors::metrics::INDEX_ACTIONS;

use super::work::Work;
use super::{ActionProgress, Indexes};
use crate::catalog::IndexState::{self, *};
use crate::catalog::{IndexContent, IndexDefinition, IndexEntry, IndexHead, Options, TableName};
use crate::error::{Error, ErrorKind, Result, did_you_mean, refuse};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Refresh {
    Full,
    Incremental,
    Quick,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Action {
    /// With the last part of its name as it was written.
    Create {
        spelling: String,
        definition: IndexDefinition,
        options: Options,
    },
    Delete,
    Restore,
    Vacuum,
    Refresh(Refresh),
    Optimize {
        is_full: bool,
    },
    Cancel,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Create { .. } => "create",
            Self::Delete => "delete",
            Self::Restore => "restore",
            Self::Vacuum => "vacuum",
            Self::Refresh(Refresh::Full) => "refresh full",
            Self::Refresh(Refresh::Incremental) => "refresh incremental",
            Self::Refresh(Refresh::Quick) => "refresh quick",
            Self::Optimize { is_full: true } => "optimize full",
            Self::Optimize { is_full: false } => "optimize quick",
            Self::Cancel => "cancel",
        })
    }
}

impl Action {
    /// The states that it takes an index through and to, if it may start from the stable state `from`.
    fn path(&self, from: IndexState) -> Option<(IndexState, IndexState)> {
        Some(match (self, from) {
            (Self::Create { .. }, DoesNotExist) => (Creating, Active),
            (Self::Delete, Active) => (Deleting, Deleted),
            (Self::Restore, Deleted) => (Restoring, Active),
            (Self::Vacuum, Deleted) => (Vacuuming, DoesNotExist),
            (Self::Vacuum, Active) => (VacuumingOutdated, Active),
            (Self::Refresh(_), Active) => (Refreshing, Active),
            (Self::Optimize { .. }, Active) => (Optimizing, Active),
            _ => return None,
        })
    }
}

/// Lets others watch an action, and stop it.
#[derive(Default)]
pub(crate) struct Control {
    is_scheduled: bool,
    is_stopped: AtomicBool,
    billionths_done: AtomicU64,
}

impl Control {
    /// For an action that no statement asked for.
    pub(crate) fn scheduled() -> Self {
        Self { is_scheduled: true, ..Self::default() }
    }

    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// Records that a further part of the work is done. It fails if the work is to stop.
    pub(super) fn advance(&self, part: f64) -> tidegate_actors::Result<()> {
        self.billionths_done.fetch_add((part * 1e9) as u64, Relaxed);
        if self.is_stopped.load(Relaxed) { Err(tidegate_actors::Error::Stopped) } else { Ok(()) }
    }
}

pub(super) struct Running {
    action: String,
    control: Arc<Control>,
}

/// An action's place among those that run.
struct Turn<'a>(&'a Indexes, &'a TableName);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.running.lock().remove(self.1);
        self.0.ended.notify_all();
    }
}

fn conflict(name: &TableName, other: &str) -> Error {
    let message = format!(
        "conflict: {other} is running on index `{name}`; wait for it, or stop it with CANCEL INDEX {name}"
    );
    Error::new(ErrorKind::Unavailable, message)
}

impl Indexes {
    /// Runs an action to its end, on this thread. False if it had nothing to do.
    pub(crate) fn run(&self, name: &TableName, action: &Action, control: &Arc<Control>) -> Result<bool> {
        let (_turn, has_stopped_one) = self.take_turn(name, action, control)?;
        let mut head = self.head(name, action)?;
        if !head.newest.1.is_stable() {
            if let Some(node) = self.running_elsewhere(&head)?.filter(|_| *action != Action::Cancel) {
                return Err(conflict(name, &format!("an action of node {node}")));
            }
            // A job that was killed in either must start again with no help.
            let is_own = control.is_scheduled && self.entry(&head, head.newest.0)?.is_scheduled
                || matches!(action, Action::Create { .. }) && head.newest.1 == IndexState::Creating;
            if *action != Action::Cancel && !is_own {
                let (label, state) = (head.label(), head.newest.1);
                refuse!(
                    "index `{label}` is {state}, since an action on it was cut off; run CANCEL INDEX {label}"
                );
            }
            self.cancel(&mut head, control)?;
            if !is_own {
                return Ok(true);
            }
        } else if has_stopped_one {
            return Ok(true);
        }
        let Some((through, to)) = action.path(head.newest.1) else { return Err(refusal(&head, action)) };
        let before = match action {
            Action::Create { spelling, definition, options } => {
                (head.spelling, head.options) = (spelling.clone(), options.clone());
                head.table_id = definition.table_id;
                (definition.clone(), IndexContent::default())
            }
            _ => self.entry(&head, head.newest.0).map(|entry| (entry.definition, entry.content))?,
        };
        let about = |error: Error| error.about(format_args!("{action} of index `{name}`"));
        let Some(work) = Work::plan(self, &head, action, &before.0, before.1).map_err(about)? else {
            return Ok(false);
        };

        let entry = |state, content| self.new_entry(state, action, control, before.0.clone(), content);
        self.append(&mut head, &entry(through, IndexContent::default()))?;
        let started = Instant::now();
        self.tell(&head, action, "started", started);
        let outcome =
            catch_panic(|| Ok(work.run(self, &head, control))).unwrap_or_else(|panic| Err(panic.into()));
        let Err(error) = outcome.and_then(|content| self.append(&mut head, &entry(to, content))) else {
            self.tell(&head, action, "succeeded", started);
            return Ok(true);
        };
        self.tell(&head, action, "failed", started);
        if let Err(error) = self.cancel(&mut head, control) {
            tracing::warn!("index `{name}`: what failed was not undone ({error}); run CANCEL INDEX {name}");
        }
        let is_stopped = control.is_stopped.load(Relaxed);
        Err(about(if is_stopped { Error::new(ErrorKind::Unavailable, "it was cancelled") } else { error }))
    }

    /// Only `CANCEL INDEX` stops another action, which it then tells. A statement waits for a scheduled one.
    fn take_turn<'a>(
        &'a self,
        name: &'a TableName,
        action: &Action,
        control: &Arc<Control>,
    ) -> Result<(Turn<'a>, bool)> {
        let (mut running, mut has_stopped_one) = (self.running.lock(), false);
        while let Some(other) = running.get(name) {
            if *action == Action::Cancel {
                other.control.stop();
                has_stopped_one = true;
            } else if control.is_scheduled || !other.control.is_scheduled {
                return Err(conflict(name, &other.action));
            }
            control.advance(0.0)?;
            self.ended.wait_for(&mut running, Duration::from_millis(100));
        }
        if self.is_closed() {
            return Err(tidegate_actors::Error::Stopped.into());
        }
        running.insert(name.clone(), Running { action: action.to_string(), control: Arc::clone(control) });
        Ok((Turn(self, name), has_stopped_one))
    }

    /// The head of the log. That of a new index stands before its first entry.
    fn head(&self, name: &TableName, action: &Action) -> Result<IndexHead> {
        let catalog = &self.setup.catalog;
        match (catalog.indexes.find(name)?, action) {
            (Some(head), _) => Ok(head),
            (None, Action::Create { .. }) => Ok(IndexHead {
                id: catalog.next_id()?,
                name: name.clone(),
                spelling: String::new(),
                table_id: 0,
                newest: (u32::MAX, DoesNotExist),
                stable: None,
                options: Options::new(),
            }),
            (None, _) => {
                let known =
                    catalog.indexes.all()?.into_iter().filter(IndexHead::exists).map(|head| head.label());
                refuse!("there is no index `{name}`{}", did_you_mean(&name.to_string(), known))
            }
        }
    }

    pub(super) fn entry(&self, head: &IndexHead, entry_id: u32) -> Result<IndexEntry> {
        self.setup.catalog.indexes.entry(head.id, entry_id)
    }

    fn new_entry(
        &self,
        state: IndexState,
        action: &Action,
        control: &Control,
        definition: IndexDefinition,
        content: IndexContent,
    ) -> IndexEntry {
        let time_ms = self.setup.clock.now().0;
        IndexEntry {
            state,
            action: action.to_string(),
            is_scheduled: control.is_scheduled,
            time_ms,
            node: self.setup.shared.as_ref().map(|(node, _)| *node),
            definition,
            content,
        }
    }

    /// Writes an entry at the next id, unless another has.
    fn append(&self, head: &mut IndexHead, entry: &IndexEntry) -> Result<()> {
        let newest = (head.newest.0.wrapping_add(1), entry.state);
        let stable = if entry.state.is_stable() { Some(newest) } else { head.stable };
        let next = IndexHead { newest, stable, ..head.clone() };
        if !self.setup.catalog.indexes.append(&next, entry)? {
            return Err(conflict(&head.name, "another statement"));
        }
        *head = next;
        Ok(())
    }

    fn tell(&self, head: &IndexHead, action: &Action, event: &str, started: Instant) {
        tracing::debug!("index `{}`: {action} {event} after {:.3?}", head.label(), started.elapsed());
        let metrics = self.metrics(head).labelled("action", &action.to_string()).labelled("event", event);
        metrics.counter(INDEX_ACTIONS).increment(1);
    }

    /// Takes an index from a transient state to its last stable one, and removes what was begun since.
    fn cancel(&self, head: &mut IndexHead, control: &Control) -> Result<()> {
        let begun = self.entry(head, head.stable.map_or(0, |(id, _)| id + 1))?;
        let (state, definition, content) = match head.stable {
            Some((id, state)) if !matches!(begun.state, Creating | Vacuuming) => {
                self.entry(head, id).map(|entry| (state, entry.definition, entry.content))?
            }
            _ => (DoesNotExist, begun.definition, IndexContent::default()),
        };
        let entry =
            |state, content| self.new_entry(state, &Action::Cancel, control, definition.clone(), content);
        self.append(head, &entry(Cancelling, IndexContent::default()))?;
        let started = Instant::now();
        self.tell(head, &Action::Cancel, "started", started);
        let last_kept = head.stable.filter(|_| state != DoesNotExist).map(|(id, _)| id);
        let outcome =
            self.remove_after(head, last_kept).and_then(|()| self.append(head, &entry(state, content)));
        self.tell(head, &Action::Cancel, if outcome.is_ok() { "succeeded" } else { "failed" }, started);
        outcome
    }

    /// Stops the actions on the indexes that are `chosen`, and waits until they have undone their work.
    pub(crate) fn stop(&self, chosen: impl Fn(&TableName) -> bool) {
        let mut running = self.running.lock();
        while let Some((_, action)) = running.iter().find(|(name, _)| chosen(name)) {
            action.control.stop();
            self.ended.wait(&mut running);
        }
    }

    /// Stops every action, and lets no other start.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.stop(|_| true);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    pub(super) fn is_running(&self, name: &TableName) -> bool {
        self.running.lock().contains_key(name)
    }

    /// The node that wrote an index's newest entry, if that is another of the cluster.
    pub(crate) fn other_writer(&self, head: &IndexHead) -> Result<Option<u32>> {
        let Some((own, _)) = self.setup.shared else { return Ok(None) };
        Ok(self.entry(head, head.newest.0)?.node.filter(|&node| node != own))
    }

    /// That node, if it lives and its action has not ended.
    pub(crate) fn running_elsewhere(&self, head: &IndexHead) -> Result<Option<u32>> {
        let Some(node) = self.other_writer(head)?.filter(|_| !head.newest.1.is_stable()) else {
            return Ok(None);
        };
        Ok(self.setup.catalog.nodes.get(node)?.map(|_| node))
    }

    /// The actions that run now.
    pub(crate) fn progress(&self) -> Vec<ActionProgress> {
        let progress = |(name, running): (&TableName, &Running)| ActionProgress {
            index: name.clone(),
            action: running.action.clone(),
            done: (running.control.billionths_done.load(Relaxed) as f64 / 1e9).min(1.0),
        };
        self.running.lock().iter().map(progress).collect()
    }
}

/// Why `action` cannot start from a stable state.
fn refusal(head: &IndexHead, action: &Action) -> Error {
    let label = head.label();
    Error::invalid(match (head.newest.1, action) {
        (DoesNotExist, _) => {
            format!("there is no index `{label}`: it is DOESNOTEXIST; make it with CREATE INDEX")
        }
        (state, Action::Cancel) => format!("index `{label}` is {state}, with no action to cancel"),
        (Deleted, _) => format!(
            "index `{label}` is DELETED; bring it back with RESTORE INDEX {label}, or remove it with VACUUM INDEX {label}"
        ),
        (state, Action::Restore) => {
            format!("index `{label}` is {state}; only one that was dropped can be restored")
        }
        (state, _) => format!(
            "index `{label}` is {state} already, with another definition; use CREATE OR REPLACE INDEX"
        ),
    })
}
