//! The statements that define flows: `INSERT`, `CREATE FLOW`, `CREATE TABLE ... AS` and `CREATE MATERIALIZED VIEW`.
//!
//! A statement is first made into drafts, which `EXPLAIN` prints. Each is then matched with the stored
//! flow of its name, and the new ones are stored in one transaction.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use tidegate_actors::state::shared::Keeping;

use super::create::{query_difference, redefinition, table_difference};
use super::{Access, Engine, Session, settings};
use crate::catalog::{
    DEFAULT_SCHEMA, FlowInfo, Insert, LOCAL_NODE, Options, TableInfo, TableKind, WatermarkSpec,
};
use crate::connector::{Connector, Kind};
use crate::error::{Error, ErrorKind, Result, did_you_mean, refuse};
use crate::plan::{StreamPlan, Timing};
use crate::sql::{Action, Bound, Conflict, InsertStatement, Lowering, SinkNeeds, Target};

/// A flow as a statement wants it.
pub(super) struct Draft {
    /// It has no id or token yet.
    pub(super) flow: FlowInfo,
    pub(super) sink: TableInfo,
    /// Whether the statement defines the sink too, which then has no id yet either.
    defines_sink: bool,
    pub(super) plan: StreamPlan,
}

/// A query, and the sink's columns that it fills; none stands for all.
type Part = (Vec<String>, Bound);

/// The name of a flow that is named after its sink.
pub(super) fn name_after(sink: &TableInfo) -> String {
    if sink.name.schema == DEFAULT_SCHEMA {
        sink.spelling.clone()
    } else {
        format!("{}.{}", sink.name.schema, sink.spelling)
    }
}

pub(super) fn target<'a>(sink: &TableInfo, (listed, bound): &'a Part) -> Result<Target<'a>> {
    let columns = sink.physical_columns();
    let all: Vec<_> =
        columns.iter().filter(|column| column.is_written()).map(|column| column.folded_name()).collect();
    let filled =
        if listed.is_empty() { all.clone() } else { listed.iter().map(|name| name.to_lowercase()).collect() };
    if filled.len() != bound.names.len() {
        refuse!(
            "the query gives {} columns ({}), and `{}` takes {} ({})",
            bound.names.len(),
            bound.names.join(", "),
            sink.label(),
            filled.len(),
            filled.join(", ")
        );
    }
    for (place, name) in filled.iter().enumerate() {
        if !all.contains(name) {
            refuse!(
                "`{}` has no column `{name}` that can be written{}",
                sink.label(),
                did_you_mean(name, &all)
            );
        } else if filled[..place].contains(name) {
            refuse!("the column `{name}` is listed twice");
        }
    }
    if let Some(column) =
        columns.iter().find(|column| !column.nullable && !filled.contains(&column.folded_name()))
    {
        refuse!("the column `{}` is NOT NULL, so it must be listed and given a value", column.name);
    }
    Ok(Target {
        plan: &bound.plan,
        sources: columns
            .iter()
            .map(|column| filled.iter().position(|name| *name == column.folded_name()))
            .collect(),
    })
}

fn flow_difference(stored: &FlowInfo, wanted: &FlowInfo) -> Option<String> {
    if stored.inserts.len() != wanted.inserts.len() {
        return Some(format!("it has {} queries, not {}", stored.inserts.len(), wanted.inserts.len()));
    }
    let folded = |insert: &Insert| insert.columns.iter().map(|name| name.to_lowercase()).collect::<Vec<_>>();
    let query = stored.inserts.iter().zip(&wanted.inserts).find_map(|(was, is)| {
        query_difference(&was.query, &is.query)
            .or_else(|| (folded(was) != folded(is)).then(|| "it fills other columns".to_owned()))
    });
    query.or_else(|| settings::difference(&stored.options, &wanted.options))
}

impl Engine {
    fn plan_flow(
        &self,
        sink: &TableInfo,
        parts: &[Part],
        options: &Options,
        timing: Timing,
    ) -> Result<StreamPlan> {
        let targets = parts.iter().map(|part| target(sink, part)).collect::<Result<Vec<_>>>()?;
        let (connector, key) = (Connector::of(sink)?, sink.physical_key());
        let upserts_remotely = connector.remote().is_some_and(|remote| remote.upserts());
        let upserts = upserts_remotely || (sink.kind == TableKind::Stored && !key.is_empty());
        let takes_updates =
            connector.unwritable(true).is_none() && (upserts || sink.kind != TableKind::Stored);
        let needs = SinkNeeds {
            columns: sink.physical_columns(),
            takes_updates,
            discards: matches!(connector.kind, Kind::Blackhole),
            upserts,
            key: upserts_remotely.then(|| key.clone()),
            keeps_order: connector.remote().is_some_and(|remote| remote.topic().is_some()),
            timing,
            is_spread: self.cluster().is_some(),
        };
        let plan = Lowering::flow(&self.planner, &settings::semantics(options)?, &targets, needs)?;
        if let Some(why) = connector.unwritable(plan.updating()) {
            refuse!("table `{}` cannot be written: {why}", sink.label());
        } else if sink.kind == TableKind::Stored
            && plan.updating()
            && !(upserts
                && plan.key.as_ref().is_some_and(|own| own.iter().all(|column| key.contains(column))))
        {
            refuse!(
                "the query updates its rows, so table `{}` needs a PRIMARY KEY that is known to tell them apart, such as the query's GROUP BY keys; or use a materialized view",
                sink.label()
            );
        }
        self.cluster().map_or(Ok(()), |cluster| cluster.check_flow(sink, &plan))?;
        let invalid = |cause: tidegate_actors::Error| Error::invalid(cause.to_string());
        if let (Kind::Custom(custom), Access::Owner) = (&connector.kind, self.config.access) {
            custom.find(&self.config.connectors.sinks, "sink").map_err(invalid)?;
        }
        Ok(plan)
    }

    /// A flow like `flow` that runs `parts` into `sink`. A materialized view is made to hold their rows.
    fn draft(
        &self,
        flow: FlowInfo,
        mut sink: TableInfo,
        defines_sink: bool,
        parts: Vec<Part>,
    ) -> Result<Draft> {
        let plan = self.plan_flow(&sink, &parts, &flow.options, Timing::Drops)?;
        if sink.kind == TableKind::MaterializedView {
            sink.keeping = Some(plan.keeping());
            sink.primary_key = plan.key.clone().unwrap_or_default();
            sink.watermark = plan.time.map(|column| WatermarkSpec { column, delay_ms: 0 });
        }
        let state = plan.slots();
        let flow = FlowInfo {
            sources: parts
                .iter()
                .flat_map(|(_, bound)| &bound.sources)
                .copied()
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect(),
            sink: sink.id,
            inserts: parts
                .into_iter()
                .map(|(columns, bound)| Insert { columns, query: bound.stored })
                .collect(),
            last_state: state.iter().map(|slot| slot.number).max().unwrap_or_default(),
            state,
            ..flow
        };
        Ok(Draft { flow, sink, defines_sink, plan })
    }

    fn rebind(&self, flow: &FlowInfo) -> Result<Vec<Part>> {
        let semantics = settings::semantics(&flow.options)?;
        flow.inserts
            .iter()
            .map(|insert| {
                Ok((
                    insert.columns.clone(),
                    self.planner.bind_stored(&self.catalog, &insert.query, &semantics)?,
                ))
            })
            .collect()
    }

    /// What a stored flow's SQL means now.
    pub(super) fn redraft(&self, flow: &FlowInfo) -> Result<Draft> {
        let (mut sink, parts) = (self.catalog.tables.get(flow.sink)?, self.rebind(flow)?);
        if let (TableKind::MaterializedView, [(_, bound)]) = (sink.kind, &parts[..]) {
            sink.columns =
                bound.columns(&sink.columns.iter().map(|column| column.name.clone()).collect::<Vec<_>>())?;
        }
        self.draft(flow.clone(), sink, false, parts).map_err(Error::unplaced)
    }

    /// The plan of a stored flow, from its SQL.
    pub(super) fn replan(&self, flow: &FlowInfo) -> Result<StreamPlan> {
        let sink = self.catalog.tables.get(flow.sink)?;
        // A view passes its watermark on only if that is used, since the end of its input is then final.
        let mut timing = Timing::Drops;
        for reader in if sink.keeping == Some(Keeping::Appended) {
            self.catalog.flows.reading(sink.id)?
        } else {
            Vec::new()
        } {
            for (scan, _) in self
                .replan(&reader)
                .iter()
                .flat_map(StreamPlan::scans)
                .filter(|(scan, _)| scan.table.id == sink.id && scan.signals_end)
            {
                timing = if scan.time.is_some() || timing == Timing::Needs {
                    Timing::Needs
                } else {
                    Timing::NeedsEnd
                };
            }
        }
        let mut plan =
            self.plan_flow(&sink, &self.rebind(flow)?, &flow.options, timing).map_err(Error::unplaced)?;
        if !plan.slots().iter().map(|slot| &slot.layout).eq(flow.state.iter().map(|slot| &slot.layout)) {
            return Err(Error::new(
                ErrorKind::Unreadable,
                "its stored state does not fit the plan that this build makes of its SQL; use the Tidegate that wrote it, or DROP the flow",
            ));
        }
        plan.number_states(Some(flow.state.iter().map(|slot| slot.number).collect()));
        Ok(plan)
    }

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
    async fn stop_neighbours(&self, Draft { sink, plan, .. }: &Draft) -> Result<()> {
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

impl Session {
    fn draft(
        &self,
        name: Option<(String, String)>,
        sink: TableInfo,
        defines_sink: bool,
        parts: Vec<Part>,
    ) -> Result<Draft> {
        let (catalog, name) = name.unwrap_or_else(|| (sink.name.catalog.clone(), name_after(&sink)));
        let flow = FlowInfo {
            catalog,
            name,
            options: self.settings.clone(),
            partitions: vec![
                LOCAL_NODE;
                self.engine.cluster().map_or(1, |cluster| cluster.info.partitions as usize)
            ],
            ..FlowInfo::default()
        };
        self.engine.draft(flow, sink, defines_sink, parts)
    }

    /// One draft for each table that `inserts` write.
    fn draft_inserts(
        &self,
        name: Option<(String, String)>,
        inserts: &[InsertStatement],
    ) -> Result<Vec<Draft>> {
        let mut by_sink: Vec<(TableInfo, Vec<Part>)> = Vec::new();
        for insert in inserts {
            let (sink, part) =
                (self.existing_table(&insert.table)?, (insert.columns.clone(), self.bind(&insert.query)?));
            if !matches!(sink.kind, TableKind::Connector | TableKind::Stored) {
                refuse!(
                    "`{}` is a {}, which only its own query fills; write to a table",
                    sink.label(),
                    sink.kind.name()
                );
            }
            match by_sink.iter_mut().find(|(known, _)| known.id == sink.id) {
                Some((_, parts)) => parts.push(part),
                None => by_sink.push((sink, vec![part])),
            }
        }
        by_sink.into_iter().map(|(sink, parts)| self.draft(name.clone(), sink, false, parts)).collect()
    }

    /// The flows that a statement wants. Other kinds of statement want none.
    pub(super) fn drafts(&self, action: &Action) -> Result<Vec<Draft>> {
        let with_sink = |name, kind, columns: &[String], options: &Options, query| {
            let bound = self.bind(query)?;
            let sink = self.draft_table(name, kind, bound.columns(columns)?, options)?;
            Ok(vec![self.draft(None, sink, true, vec![(Vec::new(), bound)])?])
        };
        match action {
            Action::Insert(_) if self.direct_insert(action)?.is_some() => Ok(Vec::new()),
            Action::Insert(inserts) => self.draft_inserts(None, inserts),
            Action::CreateFlow { name, insert } => {
                self.draft_inserts(Some(self.flow_name(name)?), std::slice::from_ref(insert))
            }
            Action::CreateTableAs { name, options, query } => {
                with_sink(name, TableKind::Connector, &[], options, query)
            }
            Action::CreateView { name, columns, options, query, materialized: true } => {
                with_sink(name, TableKind::MaterializedView, columns, options, query)
            }
            _ => Ok(Vec::new()),
        }
    }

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

/// Refuses a draft whose sink or flow is stored with another definition.
fn check_against_stored(draft: &Draft, sink: Option<&TableInfo>, flow: Option<&FlowInfo>) -> Result<()> {
    let query = flow.and_then(|flow| match sink {
        Some(sink) if sink.id == flow.sink => flow_difference(flow, &draft.flow),
        _ => Some("it writes to another table".to_owned()),
    });
    match (sink.filter(|_| draft.defines_sink), flow.zip(query)) {
        (Some(sink), Some((flow, difference))) if flow.sink == sink.id && sink.kind == draft.sink.kind => {
            Err(redefinition(sink, &difference))
        }
        (Some(sink), _) if let Some(difference) = table_difference(sink, &draft.sink) => {
            Err(redefinition(sink, &difference))
        }
        (_, Some((flow, difference))) => refuse!(
            "flow `{0}` exists with another definition: {difference}. Nothing was changed. Restore the definition, change its query with CREATE OR REPLACE FLOW or --replace, \
             start it afresh with DROP FLOW {0}, or add a second flow with CREATE FLOW name SINK TO {1} AS ...",
            flow.label(),
            draft.sink.label()
        ),
        _ => Ok(()),
    }
}
