//! The statements that define flows: `INSERT`, `CREATE FLOW`, `CREATE TABLE ... AS` and `CREATE MATERIALIZED VIEW`.
//!
//! A statement is first made into drafts, which `EXPLAIN` prints. Each is then matched with the stored
//! flow of its name, and the new ones are stored in one transaction.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use super::create::{query_difference, redefinition, table_difference};
use super::{Engine, Session};
use crate::catalog::{DEFAULT_SCHEMA, FlowInfo, Insert, LOCAL_NODE, Options, TableInfo, TableKind};
use crate::connector::Connector;
use crate::error::{Error, ErrorKind, Result, did_you_mean, refuse};
use crate::plan::StreamPlan;
use crate::sql::{Action, Bound, InsertStatement, Lowering, Target};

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

fn target<'a>(sink: &TableInfo, (listed, bound): &'a Part) -> Result<Target<'a>> {
    let columns = sink.physical_columns();
    let all: Vec<_> = columns.iter().map(|column| column.folded_name()).collect();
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
        sources: all.iter().map(|name| filled.iter().position(|filled| filled == name)).collect(),
    })
}

fn flow_difference(stored: &FlowInfo, wanted: &FlowInfo) -> Option<String> {
    if stored.inserts.len() != wanted.inserts.len() {
        return Some(format!("it has {} queries, not {}", stored.inserts.len(), wanted.inserts.len()));
    }
    let folded = |insert: &Insert| insert.columns.iter().map(|name| name.to_lowercase()).collect::<Vec<_>>();
    stored.inserts.iter().zip(&wanted.inserts).find_map(|(was, is)| {
        query_difference(&was.query, &is.query)
            .or_else(|| (folded(was) != folded(is)).then(|| "it fills other columns".to_owned()))
    })
}

impl Engine {
    fn plan_flow(&self, sink: &TableInfo, parts: &[Part]) -> Result<StreamPlan> {
        let targets = parts.iter().map(|part| target(sink, part)).collect::<Result<Vec<_>>>()?;
        let plan = Lowering::flow(&self.planner, &targets, sink.physical_columns())?;
        if sink.kind == TableKind::Connector
            && let Some(why) = Connector::of(sink)?.unwritable(plan.updating)
        {
            refuse!("table `{}` cannot be written: {why}", sink.label());
        }
        Ok(plan)
    }

    /// The plan of a stored flow, from its SQL.
    pub(super) fn replan(&self, flow: &FlowInfo) -> Result<StreamPlan> {
        let parts = flow.inserts.iter().map(|insert| {
            Ok((insert.columns.clone(), self.planner.bind_stored(&self.catalog, &insert.query)?))
        });
        let plan = self
            .plan_flow(&self.catalog.tables.get(flow.sink)?, &parts.collect::<Result<Vec<_>>>()?)
            .map_err(Error::unplaced)?;
        if plan.state_layouts()? != flow.state {
            return Err(Error::new(
                ErrorKind::Unreadable,
                "its stored state does not fit the plan that this build makes of its SQL; use the Tidegate that wrote it, or DROP the flow",
            ));
        }
        Ok(plan)
    }

    /// The stored flows whose output a flow with these `sources` reads.
    pub(super) fn upstream_of(&self, sources: &[u32]) -> Result<Vec<FlowInfo>> {
        let mut upstream = Vec::new();
        for flow in self.catalog.flows.all()? {
            if self.reads_output(sources, &self.catalog.tables.get(flow.sink)?)? {
                upstream.push(flow);
            }
        }
        Ok(upstream)
    }

    fn reads_output(&self, sources: &[u32], sink: &TableInfo) -> Result<bool> {
        if sources.contains(&sink.id) || sink.kind != TableKind::Connector {
            return Ok(sources.contains(&sink.id));
        }
        let sink = Connector::of(sink)?;
        for &source in sources {
            let source = self.catalog.tables.get(source)?;
            if source.kind == TableKind::Connector
                && Connector::of(&source)?.reads_files_of(&sink, &self.config.base_dir)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Refuses a new flow that would feed itself, also through the `others` of its statement, or add a
    /// second copy of its output to a folder.
    fn admit(&self, Draft { flow, sink, .. }: &Draft, others: &[Draft]) -> Result<()> {
        let stored =
            self.catalog.flows.all()?.into_iter().map(|flow| Ok((self.catalog.tables.get(flow.sink)?, flow)));
        let mut unseen = stored
            .chain(others.iter().map(|other| Ok((other.sink.clone(), other.flow.clone()))))
            .collect::<Result<Vec<_>>>()?;
        let mut pending = vec![flow.clone()];
        while let Some(reader) = pending.pop() {
            if self.reads_output(&reader.sources, sink)? {
                refuse!(
                    "flow `{}` would read its own output, since `{}` reads what it writes to `{}`; write to a folder outside its input",
                    flow.label(),
                    reader.label(),
                    sink.label()
                );
            }
            for (written, writer) in std::mem::take(&mut unseen) {
                if self.reads_output(&reader.sources, &written)? {
                    pending.push(writer)
                } else {
                    unseen.push((written, writer))
                }
            }
        }
        Ok(self.sink_folder(flow, sink)?.map_or(Ok(()), |folder| folder.check_is_free(&[]))?)
    }

    /// Stops the flows that read what a new flow writes, so that they start again after it.
    async fn stop_readers_of(&self, sink: &TableInfo) -> Result<()> {
        for flow in self.catalog.flows.all()? {
            if self.reads_output(&flow.sources, sink)? {
                self.stop_flow(flow.id).await;
            }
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
        let plan = self.engine.plan_flow(&sink, &parts)?;
        let (catalog, name) = name.unwrap_or_else(|| (sink.name.catalog.clone(), name_after(&sink)));
        let flow = FlowInfo {
            id: 0,
            version: 0,
            catalog,
            name,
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
            options: self.settings.clone(),
            partitions: vec![LOCAL_NODE],
            state: plan.state_layouts()?,
            token: String::new(),
        };
        Ok(Draft { flow, sink, defines_sink, plan })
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
            if sink.kind != TableKind::Connector {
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
            Action::Insert(inserts) => self.draft_inserts(None, inserts),
            Action::CreateFlow { name, insert } => {
                self.draft_inserts(Some(self.flow_name(name)?), std::slice::from_ref(insert))
            }
            Action::CreateTableAs { name, options, query } => {
                with_sink(name, TableKind::Connector, &[], options, query)
            }
            Action::CreateView { name, columns, query, materialized: true } => {
                with_sink(name, TableKind::MaterializedView, columns, &Options::new(), query)
            }
            _ => Ok(Vec::new()),
        }
    }

    pub(super) async fn define_flows(&mut self, action: &Action, conditional: bool) -> Result<()> {
        let engine = std::sync::Arc::clone(&self.engine);
        let (mut new, mut resumed) = (Vec::new(), Vec::new());
        for mut draft in self.drafts(action)? {
            let stored_sink = engine.catalog.tables.find(&draft.sink.name)?;
            let stored_flow = engine.catalog.flows.find(&draft.flow.catalog, &draft.flow.name)?;
            if conditional && if draft.defines_sink { stored_sink.is_some() } else { stored_flow.is_some() } {
                self.defined.extend(stored_flow.map(|flow| flow.id));
                continue;
            }
            check_against_stored(&draft, stored_sink.as_ref(), stored_flow.as_ref())?;
            if draft.defines_sink && draft.sink.kind == TableKind::Connector {
                Connector::of(&draft.sink)?.warn_of_ignored_options();
            }
            match (stored_flow, stored_sink) {
                (Some(flow), Some(sink)) => resumed.push((draft, flow, sink)),
                (_, stored_sink) => {
                    draft.defines_sink = stored_sink.is_none();
                    if let Some(sink) = stored_sink {
                        draft.sink.id = sink.id;
                        self.change_options(&sink, &draft.sink.options).await?;
                    }
                    engine.admit(&draft, &new)?;
                    engine.stop_readers_of(&draft.sink).await?;
                    new.push(draft);
                }
            }
        }
        self.store_flows(new)?;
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
        Ok(())
    }

    fn store_flows(&mut self, mut drafts: Vec<Draft>) -> Result<()> {
        let catalog = &self.engine.catalog;
        for Draft { flow, sink, defines_sink, .. } in &mut drafts {
            if *defines_sink {
                sink.id = catalog.next_id()?;
            }
            (flow.id, flow.sink) = (catalog.next_id()?, sink.id);
            flow.token = format!("{:016x}", RandomState::new().hash_one(flow.id));
        }
        catalog.change(|transaction| {
            drafts.iter().try_for_each(|Draft { flow, sink, defines_sink, .. }| {
                if *defines_sink {
                    catalog.tables.create(transaction, sink, None)?;
                }
                catalog.flows.create(transaction, flow)
            })
        })?;
        for Draft { flow, sink, defines_sink, plan } in drafts {
            self.defined.insert(flow.id);
            self.changes
                .extend(defines_sink.then(|| format!("creates {} `{}`", sink.kind.name(), sink.label())));
            self.changes.push(format!("creates flow `{}`", flow.label()));
            plan.gaps().for_each(|gap| tracing::warn!("flow `{}`: {gap}", flow.label()));
            if let Some(aggregate) =
                plan.aggregates().find(|aggregate| aggregate.is_unbounded() && !self.engine.config.dry_run)
            {
                tracing::warn!(
                    "flow `{}` keeps a row for each {} for good, so its state grows with the number of keys; a window would bound it",
                    flow.label(),
                    aggregate.key_names.join(", ")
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
            "flow `{0}` exists with another definition: {difference}. Nothing was changed. Restore the definition, start it afresh with DROP FLOW {0}, \
             or add a second flow with CREATE FLOW name SINK TO {1} AS ...",
            flow.label(),
            draft.sink.label()
        ),
        _ => Ok(()),
    }
}
