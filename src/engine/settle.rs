//! Waits until flows have committed what their inputs hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::future::join_all;
use tidegate_actors::message::Epoch;

use super::Engine;
use crate::catalog::{FlowInfo, TableKind};
use crate::error::{Error, Result};

impl Engine {
    /// Runs every flow of this node until it has committed and shown what its input holds now.
    /// Returns the errors of those that failed, by id.
    pub(crate) async fn settle(&self) -> Result<BTreeMap<u32, Error>> {
        self.watch()?;
        let failures = self.settle_flows(self.runnable()?, true).await?;
        self.upkeep().map(|()| failures)
    }

    /// Settles the flows that `tables` depend on, and fails if one does.
    pub(super) async fn settle_upstream(&self, tables: &BTreeSet<u32>) -> Result<()> {
        let flows = self.all_upstream_of(&tables.iter().copied().collect::<Vec<_>>())?;
        self.settle_flows(flows, false).await?.into_values().next().map_or(Ok(()), Err)
    }

    /// Waits until `tables` hold the results of the writes up to `epoch`.
    pub(super) async fn catch_up_with(&self, epoch: Epoch, tables: &BTreeSet<u32>) -> Result<()> {
        let channels: Vec<_> = tables.iter().map(|&table| self.tables.channel(table)).collect();
        if channels.iter().any(|channel| channel.fresh_through.load(SeqCst) < epoch.0) {
            let written = self.tables.written();
            self.settle_upstream(tables).await?;
            channels.iter().for_each(|channel| _ = channel.fresh_through.fetch_max(written.0, SeqCst));
        }
        Ok(())
    }

    /// A flow that reads another's output goes after it. With `flush`, sinks show all they have.
    async fn settle_flows(&self, flows: Vec<FlowInfo>, flush: bool) -> Result<BTreeMap<u32, Error>> {
        // The partitions of a cluster share no moment at which all have caught up.
        let flows = flows.into_iter().filter(|_| self.cluster().is_none());
        let flows = flows.map(|flow| Ok((self.upstream_of(&flow.sources)?, flow)));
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
            self.refresh_side_inputs(ready.iter().flat_map(|(_, flow)| flow.sources.clone()).collect())
                .await?;
            let mut waits = Vec::new();
            for (upstream, flow) in &ready {
                let writes_files =
                    self.catalog.tables.get(flow.sink).is_ok_and(|sink| sink.kind == TableKind::Connector);
                waits.push(self.settle_flow(
                    flow.id,
                    upstream.iter().find(|flow| failures.contains_key(&flow.id)),
                    flush || writes_files,
                ));
            }
            let outcomes = join_all(waits).await;
            failures.extend(
                ready.iter().zip(outcomes).filter_map(|((_, flow), outcome)| Some((flow.id, outcome.err()?))),
            );
        }
        Ok(failures)
    }

    async fn settle_flow(&self, id: u32, failed: Option<&FlowInfo>, flush: bool) -> Result<()> {
        while let Some(running) = self.ensure_started(id, failed).await.transpose()? {
            match running.handle.catch_up(flush).await {
                // A statement has stopped it meanwhile, to change it.
                Err(tidegate_actors::Error::Stopped)
                    if !self.flows.lock().get(&id).is_some_and(|slot| {
                        slot.as_ref().is_ok_and(|now| Arc::ptr_eq(&now.plan, &running.plan))
                    }) => {}
                outcome => return outcome.map(drop).map_err(|error| running.explain_failure(error)),
            }
        }
        Ok(())
    }
}
