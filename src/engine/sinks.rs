//! A flow's sink: opening it, claiming its folder, moving it and letting it go.

use std::path::Path;
use std::sync::Arc;

use tidegate_actors::catch_panic;
use tidegate_actors::message::Epoch;
use tidegate_actors::operator::Audience;
use tidegate_actors::state::StateTableId;

use super::drain::Drain;
use super::{Access, Engine, Session};
use crate::catalog::{Catalog, Column, FlowInfo, TableInfo, TableKind};
use crate::connector::{Connector, FileSinkFolder, Kind};
use crate::error::{Result, refuse};
use crate::plan::{SINK_STATE, Sink};
use crate::storage;

/// Refuses to start relative paths at `base_dir` if a sink would leave its folder under `last` for a new one.
pub(super) fn check_sinks_stay(catalog: &Catalog, last: &Path, base_dir: &Path) -> Result<()> {
    for flow in catalog.flows.all()? {
        let sink = catalog.tables.get(flow.sink)?;
        let is_files = sink.options.get("connector").is_some_and(|name| name == "filesystem");
        let Some(path) = sink.options.get("path").filter(|_| is_files) else { continue };
        let [old, new] = [last, base_dir].map(|base| storage::join(base, path));
        if let (Ok(last), true) = (last.canonicalize(), old.is_dir() && !new.exists()) {
            refuse!(
                "flow `{}` writes to '{path}' under {}, and from here its next rows would go to {}. \
                 Start relative paths there, by running its script, from that folder or with base_dir; or use --read-only. \
                 To move the output, first make the new folder",
                flow.label(),
                last.display(),
                new.display()
            );
        }
    }
    Ok(())
}

impl Engine {
    pub(super) fn connector_sink(&self, flow: &FlowInfo, table: &TableInfo) -> Result<Sink> {
        let (connector, is_test) = (Connector::of(table)?, self.config.instruments.is_some());
        if !is_test || connector.remote().is_none() {
            connector.check_variables().and(connector.check_paths(&self.config.base_dir))?;
        }
        if let Some(folder) = self.sink_folder(flow, table)? {
            // Should this fail, the flow tries again and says why.
            drop(folder.create());
            self.folder.claim_sink(&folder.lock_path())?;
            folder.check_is_not_ahead()?;
        }
        Ok(match connector.remote().filter(|_| !is_test) {
            Some(remote) => {
                let outbox = self.outbox(flow, table, remote)?;
                Sink::Remote(Arc::clone(remote), outbox.log.clone(), Arc::new(outbox))
            }
            None => Sink::Connector { connector: Box::new(connector), token: flow.token.clone() },
        })
    }

    /// A flow's part of its sink's folder, if it has one that this engine may touch.
    pub(super) fn sink_folder(&self, flow: &FlowInfo, sink: &TableInfo) -> Result<Option<FileSinkFolder>> {
        if sink.kind != TableKind::Connector || self.config.access != Access::Owner {
            return Ok(None);
        }
        let connector = Connector::of(sink)?;
        let is_allowed = connector.check_paths(&self.config.base_dir).is_ok();
        let (Kind::Filesystem(options), true) = (connector.kind, is_allowed) else { return Ok(None) };
        Ok(Some(FileSinkFolder::new(
            &self.config.base_dir,
            &options,
            &flow.token,
            &self.store,
            StateTableId { owner: flow.id, number: SINK_STATE },
            self.folder.saved_path(),
        )))
    }

    /// Shows what a stopped flow has committed to its sink, before it leaves that for good.
    pub(super) fn release_sink(&self, flow: &FlowInfo) -> Result<()> {
        let sink = self.catalog.tables.get(flow.sink)?;
        let drain = |drain: Drain| catch_panic(|| drain.on_commit(Epoch(u64::MAX), true));
        if let Err(error) = self
            .drain(flow, &sink)
            .and_then(|own| Ok(own.map_or(Ok(()), drain)?))
            .and_then(|()| self.release_outbox(flow, &sink))
        {
            tracing::warn!(
                "flow `{}` may have committed rows that `{}` did not get: {error}",
                flow.label(),
                sink.label()
            );
        }
        let Some(folder) = self.sink_folder(flow, &sink)? else { return Ok(()) };
        self.folder.claim_sink(&folder.lock_path())?;
        let recovered = if folder.exists() { folder.recover() } else { Ok(()) };
        self.folder.release_sink(&folder.lock_path());
        match recovered {
            // Files that are lost must not stand in the way of starting afresh.
            Err(tidegate_actors::Error::Input(lost)) => {
                tracing::warn!("{lost}");
                Ok(())
            }
            recovered => Ok(recovered?),
        }
    }
}

impl Session {
    /// Stops the flows of a table that is about to be `changed`. If its path changes, they leave their folder.
    pub(super) async fn move_sink(&self, stored: &TableInfo, changed: &TableInfo) -> Result<()> {
        let (engine, catalog) = (&self.engine, &self.engine.catalog);
        let writers = catalog.flows.writing(stored.id)?;
        if let (Some(cluster), Some(flow)) = (engine.cluster(), writers.first()) {
            cluster.check_flow(changed, &engine.replan(flow)?)?;
        }
        for flow in catalog.flows.reading(stored.id)?.iter().chain(&writers) {
            engine.stop_flow(flow.id).await;
        }
        engine.stop_mirror(stored.id).await;
        let [from, to] = [Connector::of(stored)?, Connector::of(changed)?]
            .map(|own| own.remote().map(|remote| remote.record_types()));
        if from.is_some() || to.is_some() {
            // Records that wait go wherever the table now points, if they are of its kind.
            if from != to && !writers.is_empty() {
                refuse!(
                    "flow `{}` may hold records for `{}` as it is, so its connector, or a 'jdbc' table's number of columns, cannot change. Nothing was changed; make a new table",
                    writers[0].label(),
                    stored.label()
                );
            }
            // Those for PostgreSQL go by position, so a column may only get a new name.
            let place = |table: &TableInfo, name: &str| {
                table.columns.iter().position(|column| column.folded_name() == name)
            };
            let is_moved =
                |name: String| place(stored, &name).is_some_and(|was| Some(was) != place(changed, &name));
            if stored.primary_key != changed.primary_key
                || changed.columns.iter().map(Column::folded_name).any(is_moved)
            {
                for flow in &writers {
                    engine.release_outbox(flow, stored).map_err(|error| {
                        error.about(format_args!(
                            "nothing was changed, since flow `{}` must first deliver its rows",
                            flow.label()
                        ))
                    })?;
                }
            }
        } else if ["path", "connector", "format"]
            .iter()
            .any(|name| stored.options.get(*name) != changed.options.get(*name))
            || stored.columns != changed.columns
        {
            let tokens: Vec<_> = writers.iter().map(|flow| flow.token.as_str()).collect();
            for flow in &writers {
                engine.sink_folder(flow, changed)?.map_or(Ok(()), |folder| folder.check_is_free(&tokens))?;
                engine.release_sink(flow)?;
            }
        }
        Ok(())
    }
}
