//! The statements that define flows: `INSERT`, `CREATE FLOW`, `CREATE TABLE ... AS` and `CREATE MATERIALIZED VIEW`.
//!
//! A statement is first made into [drafts](super::draft). Each is then matched with the stored
//! flow of its name, and the new ones are stored in one transaction.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::difference::check_against_stored;
use super::draft::Draft;
use super::{Access, Session};
use crate::catalog::{FlowInfo, TableKind};
use crate::error::Result;
use crate::sql::{Action, Conflict};

impl Session {
    pub(super) async fn define_flows(&mut self, action: &Action, conflict: Conflict) -> Result<()> {
        let engine = Arc::clone(&self.engine);
        let (mut new, mut resumed, mut replaced) = (Vec::new(), Vec::new(), Vec::new());
        for mut draft in self.drafts(action)? {
            let stored_sink = engine.catalog.tables.find(&draft.sink.name)?;
            let stored_flow = engine.catalog.flows.find(&draft.flow.catalog, &draft.flow.name)?;
            if conflict == Conflict::Ignore
                && if draft.defines_sink { stored_sink.is_some() } else { stored_flow.is_some() }
            {
                self.defined.extend(stored_flow.map(|flow| flow.id));
                continue;
            }
            if draft.defines_sink && draft.sink.kind == TableKind::Connector {
                self.check_new_table(&draft.sink)?;
            }
            draft.sink.id = stored_sink.as_ref().map_or(0, |sink| sink.id);
            let checked = check_against_stored(&draft, stored_sink.as_ref(), stored_flow.as_ref());
            match (stored_flow, stored_sink) {
                (Some(flow), Some(sink)) if checked.is_ok() && !flow.is_stale => {
                    resumed.push((draft, flow, sink))
                }
                (Some(flow), Some(sink))
                    if flow.sink == sink.id
                        && sink.kind == draft.sink.kind
                        && (checked.is_ok() || conflict == Conflict::Replace) =>
                {
                    if sink.kind == TableKind::Stored
                        && sink.physical_columns() != draft.sink.physical_columns()
                    {
                        checked?;
                    }
                    engine.stop_neighbours(&draft).await?;
                    replaced.push((flow.id, sink, draft.sink.clone(), engine.plan_refit(flow, draft)?));
                }
                (_, stored_sink) => {
                    checked?;
                    draft.defines_sink = stored_sink.is_none();
                    if let Some(sink) = stored_sink {
                        self.change_options(&sink, &draft.sink.options).await?;
                    }
                    engine.check_for_cycle(&draft, &new, None)?;
                    engine
                        .sink_folder(&draft.flow, &draft.sink)?
                        .map_or(Ok(()), |folder| folder.check_is_free(&[]))?;
                    engine.stop_neighbours(&draft).await?;
                    new.push(draft);
                }
            }
        }
        self.store_flows(new)?;
        for (id, stored_sink, sink, refit) in replaced {
            self.move_sink(&stored_sink, &sink).await?;
            self.changes.extend(engine.refit(refit)?);
            self.defined.insert(id);
        }
        for (draft, flow, sink) in resumed {
            self.change_options(&sink, &draft.sink.options).await?;
            if flow.options != draft.flow.options {
                engine.stop_flow(flow.id).await;
                engine.catalog.change(|transaction| {
                    engine.catalog.flows.update(
                        transaction,
                        &flow,
                        FlowInfo { options: draft.flow.options, ..flow.clone() },
                    )
                })?;
            }
            self.defined.insert(flow.id);
            self.changes.push(format!("resumes flow `{}` with its state", flow.label()));
        }
        if self.replaces_all || conflict != Conflict::Replace { Ok(()) } else { self.refit_all().await }
    }

    fn store_flows(&mut self, mut drafts: Vec<Draft>) -> Result<()> {
        let (catalog, cluster) = (&self.engine.catalog, self.engine.cluster());
        for Draft { flow, sink, defines_sink, .. } in &mut drafts {
            if *defines_sink {
                sink.id = catalog.next_id()?;
            }
            (flow.id, flow.sink) =
                (catalog.next_ids(1 + cluster.map_or(0, |cluster| cluster.info.partitions))?, sink.id);
            flow.token = format!("{:016x}", RandomState::new().hash_one(flow.id));
        }
        catalog.change(|transaction| {
            drafts.iter().try_for_each(|Draft { flow, sink, defines_sink, plan }| {
                if *defines_sink {
                    catalog.tables.create(transaction, sink, None)?;
                }
                cluster.map_or(Ok(()), |cluster| cluster.add_flow(transaction, flow, sink, plan))?;
                catalog.flows.create(transaction, flow)
            })
        })?;
        for Draft { flow, sink, defines_sink, plan } in drafts {
            self.defined.insert(flow.id);
            self.changes
                .extend(defines_sink.then(|| format!("creates {} `{}`", sink.kind.name(), sink.label())));
            self.changes.push(format!("creates flow `{}`", flow.label()));
            plan.warnings.iter().for_each(|warning| tracing::warn!("flow `{}`: {warning}", flow.label()));
            let mut unbounded = plan.unbounded_state();
            unbounded.dedup();
            if !unbounded.is_empty() && self.engine.config.access == Access::Owner {
                tracing::warn!(
                    "flow `{}` keeps {} for good, so its state can grow without bound; a window or 'table.exec.state.ttl' would bound it",
                    flow.label(),
                    unbounded.join(", and ")
                );
            }
        }
        Ok(())
    }
}
