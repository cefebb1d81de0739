//! `CREATE OR REPLACE`: what a changed definition keeps of the state that was built under the old one.
//!
//! A flow whose table or view was replaced is **stale** until its state has been matched with its new plan. That happens at once,
//! except under `--replace`, where a later statement of the script may replace the flow too.

use std::collections::BTreeSet;

use tidegate_actors::state::{Family, StateTableId, Write};

use super::draft::Draft;
use super::{Engine, Session, settings};
use crate::catalog::{FlowInfo, StateSlot, TableInfo, TableKind, ViewInfo};
use crate::error::{Error, Result, refuse};
use crate::plan::{Fit, SINK_STATE};

fn operators<'a>(slots: impl IntoIterator<Item = &'a StateSlot>) -> String {
    slots.into_iter().map(|slot| format!("`{}`", slot.operator)).collect::<Vec<_>>().join(", ")
}

/// A flow as it will be, checked and not stored yet.
pub(super) struct Refit {
    stored: FlowInfo,
    stored_sink: TableInfo,
    draft: Draft,
    fit: Fit,
}

impl Engine {
    /// Matches a stored flow's state with its `draft`, or says why that cannot be.
    pub(super) fn plan_refit(&self, stored: FlowInfo, draft: Draft) -> Result<Refit> {
        self.refuse_replacement_in_cluster(&stored)?;
        let (stored_sink, mut fit) =
            (self.catalog.tables.get(stored.sink)?, draft.plan.fit(&stored.state, stored.last_state));
        // Rows that a connector or a stored table was given once are not this flow's to keep or reset.
        if stored_sink.kind != TableKind::MaterializedView && !draft.plan.updating() {
            [&mut fit.fresh, &mut fit.dropped, &mut fit.kept]
                .into_iter()
                .for_each(|slots| slots.retain(|slot| slot.number != SINK_STATE));
        }
        if !(fit.fresh.is_empty() && fit.dropped.is_empty() || settings::resets_state(&draft.flow.options)?) {
            let misfit = match (&fit.dropped[..], &fit.fresh[..]) {
                ([], fresh) => format!("{} would start with no state", operators(fresh)),
                (dropped, _) => format!("the state of {} would not fit", operators(dropped)),
            };
            refuse!(
                "flow `{0}` cannot keep all its state: {misfit}. Its state is untouched. SET 'flow.on-mismatch' = 'reset-state' resets only that, and DROP FLOW {0} starts it afresh",
                stored.label()
            );
        }
        let is_read_again = |slot: &&StateSlot| {
            slot.table.is_some() && stored.state.iter().any(|old| old.table == slot.table)
        };
        if let Some(scan) = fit
            .fresh
            .iter()
            .find(is_read_again)
            .filter(|_| stored_sink.kind != TableKind::MaterializedView || !fit.resets_sink())
        {
            refuse!(
                "in flow `{0}`, `{1}` would start again, and `{2}` would get rows that it has already. Its state is untouched; DROP FLOW {0} to start afresh",
                stored.label(),
                scan.operator,
                stored_sink.label()
            );
        }
        let is_read = !self.catalog.flows.reading(stored.sink)?.is_empty()
            || !self.catalog.tables.views_reading(stored.sink)?.is_empty();
        if stored_sink.kind == TableKind::MaterializedView && fit.resets_sink() && is_read {
            refuse!(
                "the rows of `{0}` would be reset, and other views or flows hold them too. Nothing was changed; DROP MATERIALIZED VIEW {0} CASCADE, and make them all again",
                stored_sink.label()
            );
        }
        self.check_for_cycle(&draft, &[], Some(stored.id))?;
        Ok(Refit { stored, stored_sink, draft, fit })
    }

    pub(super) fn plan_stale(&self, stored: FlowInfo) -> Result<Refit> {
        let draft = self.redraft(&stored).map_err(|error| {
            error.about(format_args!("flow `{}` no longer fits what it reads or writes", stored.label()))
        })?;
        self.plan_refit(stored, draft)
    }

    /// Stores it. The flow is stopped. Returns what that changed, in words.
    pub(super) fn refit(&self, Refit { stored, stored_sink, draft, fit }: Refit) -> Result<Vec<String>> {
        let (catalog, Draft { flow, mut sink, .. }) = (&self.catalog, draft);
        let renews_rows = sink.kind == TableKind::MaterializedView && fit.resets_sink();
        (sink.id, sink.version) =
            if renews_rows { (catalog.next_id()?, 0) } else { (stored_sink.id, stored_sink.version) };
        let flow = FlowInfo {
            sink: sink.id,
            last_state: fit.slots.iter().map(|slot| slot.number).fold(stored.last_state, u32::max),
            state: fit.slots,
            is_stale: false,
            token: stored.token.clone(),
            ..flow
        };
        catalog.change(|transaction| {
            if renews_rows {
                catalog.tables.supplant(transaction, stored_sink.id, &sink)?;
            } else if sink != stored_sink {
                catalog.tables.update(transaction, &stored_sink, sink.clone())?;
                for reader in catalog.flows.reading(sink.id)? {
                    catalog.flows.update(
                        transaction,
                        &reader,
                        FlowInfo { is_stale: true, ..reader.clone() },
                    )?;
                }
            }
            catalog.flows.update(transaction, &stored, flow.clone())
        })?;
        if renews_rows {
            self.tables.remove(stored_sink.id)?;
        }
        let mut changes = vec![format!("replaces flow `{}`", flow.label())];
        let lists = [
            ("keeps the state of", &fit.kept),
            ("starts with no state in", &fit.fresh),
            ("discards the state of", &fit.dropped),
        ];
        changes.extend(
            lists
                .into_iter()
                .filter(|(_, slots)| !slots.is_empty())
                .map(|(what, slots)| format!("  {what} {}", operators(slots))),
        );
        if !fit.dropped.is_empty() && self.config.access == super::Access::Owner {
            tracing::warn!(
                "flow `{}` was replaced, and lost the state of {}",
                flow.label(),
                operators(&fit.dropped)
            );
        }
        Ok(changes)
    }

    /// Removes the state of the operators that a flow no longer has.
    pub(super) fn remove_unused_state(&self, flow: &FlowInfo) -> Result<()> {
        let mut writes = Vec::new();
        for number in (SINK_STATE..=flow.last_state)
            .filter(|&number| flow.state.iter().all(|slot| slot.number != number))
        {
            for keys in (0..StateTableId::PARTS)
                .map(|part| StateTableId { owner: flow.id, number }.part(part).all_keys())
            {
                self.store.scan(Family::State, keys.clone(), |_, _| {
                    writes.push(Write::DeleteRange(keys.clone()));
                    Ok(false)
                })?;
            }
        }
        Ok(self.store.write_unsynced(&writes)?)
    }
}

impl Session {
    /// Stores the new definition of a table or a view, and makes its flows stale.
    fn store_replacement(&self, table: &TableInfo, view: Option<&ViewInfo>) -> Result<Vec<FlowInfo>> {
        let catalog = &self.engine.catalog;
        let (current, flows) = (
            catalog.tables.get(table.id)?,
            [catalog.flows.reading(table.id)?, catalog.flows.writing(table.id)?].concat(),
        );
        catalog.change(|transaction| {
            for flow in &flows {
                let options = settings::with_mismatch_of(&flow.options, &self.settings);
                catalog.flows.update(
                    transaction,
                    flow,
                    FlowInfo { is_stale: true, options, ..flow.clone() },
                )?;
            }
            view.map_or(Ok(()), |view| catalog.tables.update_view(transaction, table.id, view))?;
            catalog.tables.update(transaction, &current, table.clone())
        })?;
        flows.iter().map(|flow| catalog.flows.get(flow.id)).collect()
    }

    /// Replaces a table that no flow of its own fills, or a view.
    pub(super) async fn replace_table(
        &mut self,
        stored: &TableInfo,
        wanted: TableInfo,
        view: Option<&ViewInfo>,
    ) -> Result<()> {
        let (engine, wanted) = (std::sync::Arc::clone(&self.engine), TableInfo { id: stored.id, ..wanted });
        let rows = |table: &TableInfo| {
            (
                table.physical_columns(),
                table.physical_key(),
                table.options.contains_key("retention"),
                table.options.get("wal.topic").cloned(),
            )
        };
        if stored.kind != wanted.kind || (stored.kind == TableKind::Stored && rows(stored) != rows(&wanted)) {
            refuse!(
                "`{0}` is a {1}, and OR REPLACE cannot change its kind, or a stored table's columns, key, 'wal.topic' or having a 'retention'. Nothing was changed; make a new table, or DROP {2} {0}",
                stored.label(),
                if stored.kind == TableKind::Stored { "stored table" } else { stored.kind.name() },
                stored.kind.name().to_uppercase()
            );
        }
        let concerned =
            [engine.catalog.flows.reading(stored.id)?, engine.catalog.flows.writing(stored.id)?].concat();
        concerned.iter().try_for_each(|flow| engine.refuse_replacement_in_cluster(flow))?;
        let old_view = view.map(|_| engine.catalog.tables.view(stored.id)).transpose()?;
        self.move_sink(stored, &wanted).await?;
        let flows = self.store_replacement(&wanted, view)?;
        if !self.replaces_all {
            let check = || {
                let mut views = BTreeSet::from_iter(engine.catalog.tables.views_reading(stored.id)?);
                while let Some(view) = views.pop_first() {
                    let name = engine.catalog.tables.get(view)?.sql_name();
                    self.bind(&crate::sql::Query::parse(&format!("SELECT * FROM {name}"))?)
                        .map_err(Error::unplaced)?;
                    views.extend(engine.catalog.tables.views_reading(view)?);
                }
                flows.into_iter().map(|flow| engine.plan_stale(flow)).collect::<Result<Vec<_>>>()
            };
            check().or_else(|error| self.store_replacement(stored, old_view.as_ref()).and(Err(error)))?;
        }
        self.changes.push(format!("replaces {} `{}`", stored.kind.name(), stored.label()));
        if self.replaces_all { Ok(()) } else { self.refit_all().await }
    }

    /// Matches the state of every stale flow with its plan, as the end of a script must.
    pub(crate) async fn refit_stale(&mut self) -> Result<()> {
        let engine = std::sync::Arc::clone(&self.engine);
        let _alone = engine.definitions.write().await;
        if engine.config.access == super::Access::ReadOnly { Ok(()) } else { self.refit_all().await }
    }

    pub(super) async fn refit_all(&mut self) -> Result<()> {
        while let Some(flow) = self.engine.catalog.flows.all()?.into_iter().find(|flow| flow.is_stale) {
            self.engine.stop_flow(flow.id).await;
            self.changes.extend(self.engine.refit(self.engine.plan_stale(flow)?)?);
        }
        Ok(())
    }
}
