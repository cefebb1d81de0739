//! Which flows read which others' output.

use super::Engine;
use super::draft::Draft;
use crate::catalog::{FlowInfo, TableInfo, TableKind};
use crate::connector::Connector;
use crate::error::{Result, refuse};

impl Engine {
    /// The stored flows whose output a flow with these `sources` reads.
    pub(crate) fn upstream_of(&self, sources: &[u32]) -> Result<Vec<FlowInfo>> {
        let mut upstream = Vec::new();
        for (sink, flow) in &*self.catalog.writers()? {
            upstream.extend(self.reads_output(sources, sink)?.then(|| flow.clone()));
        }
        Ok(upstream)
    }

    /// Those, the flows whose output they read, and so on.
    pub(crate) fn all_upstream_of(&self, sources: &[u32]) -> Result<Vec<FlowInfo>> {
        let (mut all, mut next) = (self.upstream_of(sources)?, 0);
        while let Some(flow) = all.get(next) {
            let mut more = self.upstream_of(&flow.sources)?;
            more.retain(|flow| all.iter().all(|known| known.id != flow.id));
            all.extend(more);
            next += 1;
        }
        Ok(all)
    }

    fn reads_output(&self, sources: &[u32], sink: &TableInfo) -> Result<bool> {
        if sources.contains(&sink.id) || sink.kind != TableKind::Connector {
            return Ok(sources.contains(&sink.id));
        }
        let sink = Connector::of(sink)?;
        for &source in sources {
            let source = self.catalog.tables.get(source)?;
            if source.kind == TableKind::Connector
                && Connector::of(&source)?.reads_output_of(&sink, &self.config.base_dir)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Refuses a flow that would feed itself, also through the `others` of its statement. It takes the place of the flow `replaced`.
    pub(super) fn check_for_cycle(
        &self,
        Draft { flow, sink, .. }: &Draft,
        others: &[Draft],
        replaced: Option<u32>,
    ) -> Result<()> {
        let stored = self.catalog.writers()?;
        let stored =
            stored.iter().filter(|(_, flow)| Some(flow.id) != replaced).map(|(sink, flow)| (sink, flow));
        let mut unseen = Vec::from_iter(stored.chain(others.iter().map(|other| (&other.sink, &other.flow))));
        let mut pending = vec![flow];
        while let Some(reader) = pending.pop() {
            if self.reads_output(&reader.sources, sink)? {
                refuse!(
                    "flow `{}` would read its own output, since `{}` reads what it writes to `{}`; write to a {} outside its input",
                    flow.label(),
                    reader.label(),
                    sink.label(),
                    if sink.kind == TableKind::Connector { "folder or topic" } else { "table" }
                );
            }
            for (written, writer) in std::mem::take(&mut unseen) {
                if self.reads_output(&reader.sources, written)? {
                    pending.push(writer)
                } else {
                    unseen.push((written, writer))
                }
            }
        }
        Ok(())
    }

    /// Stops the flows that a new or changed one changes, so that they start again: those that read its sink, which go
    /// after it, and those whose views' watermarks it needs.
    pub(super) async fn stop_neighbours(&self, Draft { sink, plan, .. }: &Draft) -> Result<()> {
        let timed = plan
            .scans()
            .filter(|(scan, _)| scan.signals_end && scan.table.kind == TableKind::MaterializedView);
        let mut flows = self.all_upstream_of(&timed.map(|(scan, _)| scan.table.id).collect::<Vec<_>>())?;
        for (_, flow) in &*self.catalog.writers()? {
            flows.extend(self.reads_output(&flow.sources, sink)?.then(|| flow.clone()));
        }
        for flow in flows {
            self.stop_flow(flow.id).await;
        }
        Ok(())
    }
}

impl Engine {
    /// Puts each of `flows` after those whose output it reads.
    pub(super) fn in_order(&self, flows: Vec<FlowInfo>) -> Result<Vec<FlowInfo>> {
        let depth = |flow: FlowInfo| Ok((self.all_upstream_of(&flow.sources)?.len(), flow));
        let mut flows = flows.into_iter().map(depth).collect::<Result<Vec<_>>>()?;
        flows.sort_by_key(|(depth, _)| *depth);
        Ok(flows.into_iter().map(|(_, flow)| flow).collect())
    }
}
