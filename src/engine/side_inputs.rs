//! Gives flows their side inputs, and keeps those fresh.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use tidegate_actors::catch_panic;
use tidegate_actors::runtime::{FlowHandle, FlowState};
use tidegate_actors::side_input::{SideInput, SideInputSpec, Snapshot};

use super::flows::Slot;
use super::wal::Wal;
use super::{Access, Channel, Engine, UPKEEP_INTERVAL};
use crate::catalog::TableKind;
use crate::connector::FileTable;
use crate::error::{Error, Result};
use crate::plan::StreamPlan;
use crate::side_input::{FileSideInput, Shape, StoredSideInput};
use crate::ticker::Ticker;

/// The threads that start once there is work for them.
#[derive(Default)]
pub(super) struct Watchers {
    files: Option<Ticker>,
    indexes: Option<Ticker>,
    pub(super) logs: Option<Ticker>,
}

/// A side input that flows write. Its first version is complete once they have caught up.
struct Written {
    input: Arc<dyn SideInput>,
    /// Each after those whose output it reads, with its name and whether it writes files.
    writers: Vec<(FlowHandle, String, bool)>,
    /// Whether they are its mirror, which nothing else waits for or watches.
    is_mirrored: bool,
    /// Those of the tables that its rows come from, whose logs may be yet to replay.
    channels: Vec<Arc<Channel>>,
}

impl SideInput for Written {
    fn open(
        &self,
        checkpointed: Option<&[u8]>,
        is_cancelled: &dyn Fn() -> bool,
    ) -> tidegate_actors::Result<Arc<dyn Snapshot>> {
        use tidegate_actors::Error::{Stopped, Unavailable};
        self.channels.iter().filter_map(|channel| channel.wal.get()).try_for_each(Wal::check_replayed)?;
        for (writer, name, flush) in
            self.writers.iter().filter(|_| checkpointed.is_none() || self.is_mirrored)
        {
            let mut caught_up = writer.catch_up(*flush).boxed();
            loop {
                match (&mut caught_up).now_or_never() {
                    Some(Ok(_)) => break,
                    // A statement has stopped it, to change it. One whose load was ended has failed instead.
                    Some(Err(Stopped)) if !matches!(writer.status().state, FlowState::Failed(_)) => break,
                    Some(Err(error)) => {
                        return Err(Unavailable(format!(
                            "flow `{name}`, which writes its side input, failed: {error}"
                        )));
                    }
                    None if is_cancelled() => return Err(Stopped),
                    None => std::thread::sleep(Duration::from_millis(2)),
                }
            }
        }
        self.input.open(checkpointed, is_cancelled)
    }

    fn newest(&self) -> tidegate_actors::Result<Arc<dyn Snapshot>> {
        for (writer, name, _) in self.writers.iter().filter(|_| self.is_mirrored) {
            if let FlowState::Failed(error) = writer.status().state {
                return Err(tidegate_actors::Error::Input(format!("flow `{name}` failed: {error}")));
            }
        }
        self.input.newest()
    }

    fn changes(&self) -> u64 {
        self.input.changes()
    }
}

impl Engine {
    fn side_input(&self, shape: &Arc<Shape>, flow: &str) -> Result<Arc<dyn SideInput>> {
        let table = &shape.table;
        if let Some(rows) = table.shared(&self.store) {
            let commits = Arc::clone(&self.tables.channel(table.id).changes);
            return Ok(Arc::new(StoredSideInput::new(&self.side_inputs, shape, rows, commits)?));
        }
        if shape.connector.is_mirrored(table) {
            let ((rows, mirror), commits) =
                (self.mirror(table)?, Arc::clone(&self.tables.channel(table.id).changes));
            let input = Arc::new(StoredSideInput::new(&self.side_inputs, shape, rows, commits)?);
            return Ok(Arc::new(Written {
                input,
                writers: vec![(mirror.handle, mirror.name, false)],
                is_mirrored: true,
                channels: Vec::new(),
            }));
        }
        let files = FileTable::of(table, &shape.connector, &self.config.base_dir);
        let files = files.ok_or_else(|| Error::internal("a side input has neither rows nor files"))?;
        let feed = self.config.instruments.as_ref().map(|instruments| instruments.feed(table.id));
        Ok(FileSideInput::new(&self.side_inputs, shape, files, flow, feed))
    }

    /// The side inputs of a flow, which wait for those of the `started` flows that write them.
    pub(super) fn side_inputs_of(
        &self,
        plan: &StreamPlan,
        flow: &str,
        started: &BTreeMap<u32, Slot>,
    ) -> Result<Vec<SideInputSpec>> {
        let spec = |(place, shape): (usize, &Arc<Shape>)| {
            let mut writers = Vec::new();
            // In a test, a flow commits when it is told to.
            for writer in self
                .in_order(self.all_upstream_of(&[shape.table.id])?)?
                .iter()
                .filter(|_| self.config.instruments.is_none())
            {
                let writes_files = self.catalog.tables.get(writer.sink)?.kind == TableKind::Connector;
                let running = started.get(&writer.id).cloned().transpose()?;
                writers.extend(running.map(|running| (running.handle, running.name, writes_files)));
            }
            let sources = self.all_upstream_of(&[shape.table.id])?.into_iter().flat_map(|flow| flow.sources);
            let channels = sources.chain([shape.table.id]).map(|table| self.tables.channel(table)).collect();
            Ok(SideInputSpec {
                id: format!("{}/{place}", shape.table.id),
                table: shape.table.label(),
                is_cached: shape.connector.caches_lookups,
                input: Arc::new(Written {
                    input: self.side_input(shape, flow)?,
                    writers,
                    is_mirrored: false,
                    channels,
                }),
            })
        };
        let specs: Vec<_> = plan.side_inputs().enumerate().map(spec).collect::<Result<_>>()?;
        if specs.is_empty() { Ok(specs) } else { self.watch().map(|()| specs) }
    }

    /// The tables that running flows look rows up in, and those that their rows come from.
    pub(crate) fn tables_behind_side_inputs(&self) -> Result<Vec<u32>> {
        let running = self.running();
        let tables = Vec::from_iter(
            running.iter().flat_map(|flow| flow.plan.side_inputs()).map(|shape| shape.table.id),
        );
        Ok(self.all_upstream_of(&tables)?.into_iter().flat_map(|flow| flow.sources).chain(tables).collect())
    }

    /// Makes sure that changes to the files of side inputs are found, and that indexes are refreshed on time.
    pub(crate) fn watch(&self) -> Result<()> {
        if self.config.instruments.is_some() {
            return Ok(());
        }
        let Watchers { files, indexes, .. } = &mut *self.watchers.lock();
        [&*files, &*indexes].into_iter().flatten().for_each(Ticker::wake);
        if files.is_none() && self.side_inputs.has_files() {
            let side_inputs = Arc::clone(&self.side_inputs);
            *files = Some(Ticker::start("tidegate-side-inputs", move || Ok(side_inputs.poll()))?);
        }
        if indexes.is_none() && self.config.access == Access::Owner && !self.schedule.scheduled()?.is_empty()
        {
            let (schedule, side_inputs) = (Arc::clone(&self.schedule), Arc::clone(&self.side_inputs));
            let is_leader = self.cluster().map(|cluster| Arc::clone(&cluster.is_leader));
            let tick = move || {
                if is_leader.as_ref().is_some_and(|is_leader| !is_leader.load(SeqCst)) {
                    return Ok(UPKEEP_INTERVAL);
                }
                schedule
                    .run_due(&|table_id| side_inputs.refresh(|table| table == table_id))
                    .map_err(Error::into_runtime)
            };
            *indexes = Some(Ticker::start("tidegate-indexes", tick)?);
        }
        Ok(())
    }

    /// Runs the refreshes that are due, and loads what has changed of the file tables that are `chosen`. It blocks.
    pub(crate) fn refresher<F>(&self, chosen: F) -> impl FnOnce() -> Result<()> + use<F>
    where
        F: Fn(u32) -> bool,
    {
        let (schedule, side_inputs) = (Arc::clone(&self.schedule), Arc::clone(&self.side_inputs));
        let is_owner = self.config.access == Access::Owner;
        move || {
            if is_owner && schedule.scheduled()?.iter().any(|(head, _)| chosen(head.table_id)) {
                schedule.run_due(&|table_id| side_inputs.refresh(|table| table == table_id))?;
            }
            side_inputs.refresh(chosen);
            Ok(())
        }
    }

    /// Brings the side inputs among some tables up to date.
    pub(super) async fn refresh_side_inputs(&self, tables: Vec<u32>) -> Result<()> {
        for mirror in self.running_mirrors().iter().filter(|mirror| tables.contains(&mirror.id)) {
            // Its failure shows in the flows that read it.
            drop(mirror.handle.catch_up(false).await);
        }
        if !self.side_inputs.has_files() && self.schedule.scheduled()?.is_empty() {
            return Ok(());
        }
        let refresh = self.refresher(move |table| tables.contains(&table));
        tokio::task::spawn_blocking(|| catch_panic(|| Ok(refresh()))).await.map_err(Error::internal)??
    }

    /// Has the flows that look rows up in a table commit, after which they need only its newest version.
    pub(super) async fn release_old_versions(&self, table_id: Option<u32>) {
        let mut flows = self.running();
        flows.retain(|flow| {
            let reads_it = flow.plan.side_inputs().any(|shape| Some(shape.table.id) == table_id);
            reads_it
                && self.config.instruments.is_none()
                && matches!(flow.handle.status().state, FlowState::Running)
        });
        join_all(flows.iter().map(|flow| flow.handle.commit(false))).await;
    }
}
