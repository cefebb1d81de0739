//! Starts, waits for and stops the stored flows.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::{join_all, select_all};
use tidegate_actors::runtime::{FlowHandle, FlowSpec, FlowState};
use tidegate_actors::state::StateTableId;

use super::{Engine, settings};
use crate::catalog::{FlowInfo, LOCAL_NODE, TableInfo, TableKind};
use crate::connector::scan::Progress;
use crate::connector::{Connector, FileSinkFolder, Kind};
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{SINK_STATE, Sink, StreamPlan, Surroundings, Until};

/// The restarts after which a flow that is meant to end gives up. One that follows its input never does.
const MAX_BOUNDED_RESTARTS: u32 = 4;

/// A flow that was started.
#[derive(Clone)]
pub(super) struct Running {
    pub(super) id: u32,
    pub(super) name: String,
    pub(super) handle: FlowHandle,
    pub(super) plan: Arc<StreamPlan>,
    pub(super) progress: Arc<Progress>,
    /// Whether it waits for more input once it has caught up.
    pub(super) follows: bool,
}

impl Running {
    pub(super) fn explain_failure(&self, error: impl Into<Error>) -> Error {
        error.into().about(format_args!("flow `{}`", self.name))
    }
}

/// A stored flow in this engine, or why it could not start.
pub(super) type Slot = Result<Running>;

/// Where a materialized view keeps its rows.
pub(super) fn rows_of(view: u32) -> StateTableId {
    StateTableId { owner: view, number: 0 }
}

impl Engine {
    pub(super) fn follows(&self, plan: &StreamPlan) -> bool {
        plan.is_unbounded() && self.config.until != Until::CaughtUp
    }

    /// Starts the actors of a plan, from the last commit of the state that `id` owns.
    pub(super) fn launch(
        &self,
        id: u32,
        name: String,
        plan: Arc<StreamPlan>,
        sink: Sink,
        max_rejected_rows: usize,
    ) -> Running {
        let (follows, is_temporary, progress) =
            (self.follows(&plan), id >= crate::catalog::FIRST_TEMPORARY_ID, Arc::<Progress>::default());
        let surroundings = Surroundings {
            flow: id,
            sink,
            until: self.config.until,
            is_temporary,
            base_dir: self.config.base_dir.clone(),
            progress: Arc::clone(&progress),
            instruments: self.config.instruments.clone(),
        };
        // A query has handed out rows that a restart would repeat.
        let max_restarts = if is_temporary { Some(0) } else { (!follows).then_some(MAX_BOUNDED_RESTARTS) };
        let to_build = Arc::clone(&plan);
        let build = Box::new(move |graph: &mut _| to_build.build(graph, &surroundings));
        let handle = self.runtime.start_flow(FlowSpec {
            id,
            name: name.clone(),
            max_restarts,
            max_rejected_rows,
            build,
        });
        Running { id, name, handle, plan, progress, follows }
    }

    fn start(&self, flow: &FlowInfo) -> Slot {
        let table = self.catalog.tables.get(flow.sink)?;
        let sink = match table.kind {
            TableKind::Connector => {
                Sink::Connector { connector: Box::new(Connector::of(&table)?), token: flow.token.clone() }
            }
            _ => Sink::Materialized(rows_of(table.id)),
        };
        Ok(self.launch(
            flow.id,
            flow.label(),
            Arc::new(self.replan(flow)?),
            sink,
            settings::max_rejected_rows(&flow.options)?,
        ))
    }

    /// Starts a flow unless it was started already, or reads the output of the flow `failed`.
    fn ensure_started(&self, flow: &FlowInfo, failed: Option<&FlowInfo>) -> Slot {
        let mut flows = self.flows.lock();
        if let Some(Ok(running)) = flows.get(&flow.id) {
            return Ok(running.clone());
        }
        let slot = match failed {
            Some(failed) => Err(Error::new(
                ErrorKind::Unavailable,
                format!("not started, since it reads the output of flow `{}`, which failed", failed.label()),
            )),
            None => self.start(flow),
        };
        let slot = slot.map_err(|error| error.about(format_args!("flow `{}`", flow.label())));
        flows.insert(flow.id, slot.clone());
        slot
    }

    /// Starts every flow of this node at once, and returns their handles.
    pub(crate) fn start_flows(&self) -> Result<Vec<FlowHandle>> {
        self.catalog
            .flows
            .on_node(LOCAL_NODE)?
            .iter()
            .map(|flow| Ok(self.ensure_started(flow, None)?.handle))
            .collect()
    }

    /// Runs every flow of this node until it has committed and shown what its input holds now.
    /// One that reads another's output goes after it. Returns the errors of those that failed, by id.
    pub(crate) async fn settle(&self) -> Result<BTreeMap<u32, Error>> {
        let flows = self
            .catalog
            .flows
            .on_node(LOCAL_NODE)?
            .into_iter()
            .map(|flow| Ok((self.upstream_of(&flow.sources)?, flow)));
        let (mut waiting, mut failures) = (flows.collect::<Result<Vec<_>>>()?, BTreeMap::new());
        while !waiting.is_empty() {
            let unsettled: Vec<_> = waiting.iter().map(|(_, flow)| flow.id).collect();
            let ready: Vec<_> = waiting
                .extract_if(.., |(upstream, _)| upstream.iter().all(|flow| !unsettled.contains(&flow.id)))
                .collect();
            if ready.is_empty() {
                let names: Vec<_> = waiting.iter().map(|(_, flow)| format!("`{}`", flow.label())).collect();
                return Err(Error::invalid(format!(
                    "among the flows {}, some would read their own output; change a table's 'path'",
                    names.join(", ")
                )));
            }
            let waits = ready.iter().map(|(upstream, flow)| {
                let slot =
                    self.ensure_started(flow, upstream.iter().find(|flow| failures.contains_key(&flow.id)));
                async move {
                    let running = slot?;
                    running.handle.catch_up(true).await.map_err(|error| running.explain_failure(error))
                }
            });
            let outcomes = join_all(waits).await;
            failures.extend(
                ready.iter().zip(outcomes).filter_map(|((_, flow), outcome)| Some((flow.id, outcome.err()?))),
            );
        }
        Ok(failures)
    }

    pub(super) fn running(&self) -> Vec<Running> {
        self.flows.lock().values().flatten().cloned().collect()
    }

    /// Waits until a flow fails for good. Returns at once, with nothing, if no flow follows its input.
    pub(crate) async fn follow(&self) -> Result<()> {
        let running = self.running();
        if !running.iter().any(|flow| flow.follows) {
            return Ok(());
        }
        let (error, index, _) = select_all(running.iter().map(|flow| Box::pin(flow.handle.failure()))).await;
        Err(running[index].explain_failure(error))
    }

    /// Commits and shows what the flows have read so far. Returns the error of each that could not.
    pub(crate) async fn checkpoint(&self) -> Vec<Error> {
        let commits = self.running().into_iter().map(|flow| async move {
            let committed = match flow.handle.status().state {
                // Its next attempt may be far off, and it has nothing new to commit.
                FlowState::Restarting(error) => Err(error),
                _ => flow.handle.commit(true).await,
            };
            committed.err().map(|error| flow.explain_failure(error))
        });
        let refusals: Vec<_> =
            self.flows.lock().values().filter_map(|slot| slot.as_ref().err().cloned()).collect();
        join_all(commits).await.into_iter().flatten().chain(refusals).collect()
    }

    /// Stops a flow at its last commit. The next [`Self::settle`] starts it again, as it is then defined.
    pub(super) async fn stop_flow(&self, id: u32) {
        let slot = self.flows.lock().remove(&id);
        if let Some(Ok(running)) = slot {
            running.handle.stop().await;
            self.past.lock().remember(&running);
        }
    }

    /// A flow's part of its sink's folder, if it has one that this engine may touch.
    pub(super) fn sink_folder(&self, flow: &FlowInfo, sink: &TableInfo) -> Result<Option<FileSinkFolder>> {
        if sink.kind != TableKind::Connector || self.config.dry_run {
            return Ok(None);
        }
        let Kind::Filesystem(options) = Connector::of(sink)?.kind else { return Ok(None) };
        Ok(Some(FileSinkFolder::new(
            &self.config.base_dir,
            &options,
            &flow.token,
            &self.store,
            StateTableId { owner: flow.id, number: SINK_STATE },
        )))
    }

    /// Shows what a stopped flow has committed to its sink's folder, before it leaves that folder for good.
    pub(super) fn release_sink(&self, flow: &FlowInfo) -> Result<()> {
        let folder =
            self.sink_folder(flow, &self.catalog.tables.get(flow.sink)?)?.filter(FileSinkFolder::exists);
        match folder.map_or(Ok(()), |folder| folder.recover()) {
            // Files that are lost must not stand in the way of starting afresh.
            Err(tidegate_actors::Error::Input(lost)) => {
                tracing::warn!("{lost}");
                Ok(())
            }
            recovered => Ok(recovered?),
        }
    }
}
