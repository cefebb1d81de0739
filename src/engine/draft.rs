//! Plans a statement, or a stored flow, as drafts. `EXPLAIN` prints those, and nothing is stored here.

use std::collections::BTreeSet;

use tidegate_actors::state::shared::Keeping;

use super::{Access, Engine, Session, settings};
use crate::catalog::{
    DEFAULT_SCHEMA, FlowInfo, Insert, LOCAL_NODE, Options, TableInfo, TableKind, WatermarkSpec,
};
use crate::connector::{Connector, Kind};
use crate::error::{Error, ErrorKind, Result, did_you_mean, refuse};
use crate::plan::{StreamPlan, Timing};
use crate::sql::{Action, Bound, InsertStatement, Lowering, SinkNeeds, Target};

/// A flow as a statement wants it.
pub(super) struct Draft {
    /// It has no id or token yet.
    pub(super) flow: FlowInfo,
    pub(super) sink: TableInfo,
    /// Whether the statement defines the sink too, which then has no id yet either.
    pub(super) defines_sink: bool,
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
}
