//! The temporary flows and the scans of one running query. Each starts when its rows are first asked for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use arrow::datatypes::DataType;
use futures::{FutureExt, StreamExt, TryFutureExt, stream};
use parking_lot::Mutex;
use tidegate_actors::catch_panic;
use tidegate_actors::runtime::{FlowHandle, Ledger};
use tidegate_actors::state::shared::SharedTable;
use tidegate_actors::state::{RowCodec, StateTableId};
use tokio::sync::mpsc;

use super::{Chunks, QUERY_FLOW};
use crate::catalog::FIRST_TEMPORARY_ID;
use crate::connector::ResultChannel;
use crate::engine::Engine;
use crate::engine::flows::{Launch, Running};
use crate::error::{Error, Result};
use crate::plan::{SINK_STATE, Sink, StreamPlan};
use crate::sql::Semantics;

/// The temporary flows of all running queries.
#[derive(Default)]
pub(in crate::engine) struct Queries {
    started: AtomicU32,
    running: Mutex<BTreeMap<u32, Running>>,
}

impl Queries {
    pub(in crate::engine) fn running(&self) -> Vec<Running> {
        self.running.lock().values().cloned().collect()
    }
}

pub(super) struct Scope {
    pub(super) engine: Arc<Engine>,
    pub(super) semantics: Semantics,
    max_rejected_rows: usize,
    flows: Mutex<Vec<Running>>,
}

/// Stops a flow whose rows are not wanted any more, as when a `LIMIT` is reached.
struct StopOnDrop(FlowHandle);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        drop(self.0.stop());
    }
}

impl Scope {
    pub(super) fn new(engine: &Arc<Engine>, semantics: Semantics, max_rejected_rows: usize) -> Arc<Self> {
        Arc::new(Self { engine: Arc::clone(engine), semantics, max_rejected_rows, flows: Mutex::default() })
    }

    fn launch(&self, plan: Arc<StreamPlan>, sink: impl FnOnce(u32) -> Sink) -> Result<Running> {
        let queries = &self.engine.queries;
        let id = FIRST_TEMPORARY_ID | queries.started.fetch_add(1, Relaxed);
        let side_inputs = self.engine.side_inputs_of(&plan, QUERY_FLOW, &self.engine.flows.lock())?;
        let flow = self.engine.launch(Launch {
            id,
            name: QUERY_FLOW.to_owned(),
            observed: self.engine.observe(QUERY_FLOW, &plan, None),
            plan,
            side_inputs,
            sink: sink(id),
            max_rejected_rows: self.max_rejected_rows,
            partition: None,
        });
        queries.running.lock().insert(id, flow.clone());
        self.flows.lock().push(flow.clone());
        Ok(flow)
    }

    /// Each change that a flow makes, as it makes it.
    pub(super) fn changes(self: &Arc<Self>, plan: Arc<StreamPlan>) -> Chunks {
        let scope = Arc::clone(self);
        let start = async move {
            let (channel, receiver) = ResultChannel::new();
            let Running { handle, follows, .. } = scope.launch(plan, |_| Sink::Channel(channel.clone()))?;
            let stopper = StopOnDrop(handle);
            let end = async move {
                let StopOnDrop(handle) = &stopper;
                if follows { Err(handle.failure().await) } else { handle.catch_up(true).await }
            }
            .boxed();
            Ok(stream::try_unfold(
                (channel, receiver, Some(end)),
                |(channel, mut receiver, mut end)| async move {
                    // The flow's last barrier follows its rows, so after the end they are all in the channel.
                    while let Some(ending) = &mut end {
                        tokio::select! {
                            biased;
                            Some(chunk) = receiver.recv() => {
                                channel.wake_writers();
                                return Ok(Some((chunk, (channel, receiver, end))));
                            }
                            ended = ending => end = ended.map(|_| None)?,
                        }
                    }
                    Ok::<_, Error>(receiver.try_recv().ok().map(|chunk| (chunk, (channel, receiver, None))))
                },
            ))
        };
        start.try_flatten_stream().boxed()
    }

    /// The rows that a flow's changes add up to.
    pub(super) fn final_rows(self: &Arc<Self>, plan: Arc<StreamPlan>) -> Chunks {
        if !plan.updating() {
            return self.changes(plan);
        }
        let scope = Arc::clone(self);
        let rows = async move {
            let (store, keeping) = (&scope.engine.scratch, plan.keeping());
            let table = |owner| SharedTable {
                store: Arc::clone(store),
                id: StateTableId { owner, number: SINK_STATE },
                keeping,
            };
            let flow = scope.launch(plan, |id| Sink::Table(table(id), None))?;
            flow.handle.catch_up(true).await?;
            Ok(scope.stored_rows(
                table(flow.id),
                flow.plan.columns.iter().map(|column| column.sql_type.arrow()).collect(),
            ))
        };
        rows.try_flatten_stream().boxed()
    }

    /// One snapshot of the committed rows of a materialized table.
    pub(super) fn stored_rows(&self, table: SharedTable, types: Vec<DataType>) -> Chunks {
        let (batch_rows, turns) = (self.engine.config.batch_rows, Arc::clone(&self.engine.turns));
        let start = async move {
            let (sender, mut receiver) = mpsc::channel(2);
            tokio::task::spawn_blocking(move || {
                let scan = || {
                    let codec = RowCodec::for_values(&types)?;
                    let mut turn = Some(turns.take());
                    table.scan(batch_rows, |piece| {
                        let rows = piece.decode(&codec)?;
                        drop(turn.take());
                        let is_wanted = sender.blocking_send(Ok(rows)).is_ok();
                        turn = Some(turns.take());
                        Ok(is_wanted)
                    })
                };
                if let Err(error) = catch_panic(scan) {
                    drop(sender.blocking_send(Err(error.into())));
                }
            });
            stream::poll_fn(move |context| receiver.poll_recv(context))
        };
        start.flatten_stream().boxed()
    }

    /// Stops the query's flows, keeps what they rejected, and removes their state.
    pub(super) async fn close(&self) -> Result<()> {
        let Engine { scratch: store, past, queries, .. } = &*self.engine;
        let flows = std::mem::take(&mut *self.flows.lock());
        let stopped: Vec<_> = flows.iter().map(|flow| flow.handle.stop()).collect();
        futures::future::join_all(stopped).await;
        for flow in flows {
            queries.running.lock().remove(&flow.id);
            let mut past = past.lock();
            past.remember(&flow);
            past.rejected.extend(Ledger::rejected_rows(store, flow.id)?);
            let excess = past.rejected.len().saturating_sub(self.max_rejected_rows);
            past.rejected.drain(..excess);
            store.remove_owner(flow.id)?;
        }
        Ok(())
    }
}

/// A query that is abandoned has its state removed once its flows have stopped, or else at the next start.
impl Drop for Scope {
    fn drop(&mut self) {
        for flow in self.flows.get_mut().drain(..) {
            let (stopped, store) = (flow.handle.stop(), Arc::downgrade(&self.engine.scratch));
            self.engine.queries.running.lock().remove(&flow.id);
            self.engine.past.lock().remember(&flow);
            if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                runtime
                    .spawn(stopped.map(move |()| store.upgrade().map(|store| store.remove_owner(flow.id))));
            }
        }
    }
}
