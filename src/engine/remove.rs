//! `DROP` and `RENAME`.
//!
//! A drop stops the flows, changes the catalog in one transaction, and then removes state. If a crash
//! comes between the last two, the next start removes it.

use std::collections::BTreeMap;

use super::draft::name_after;
use super::{Engine, Session};
use crate::catalog::{
    DEFAULT_CATALOG, DEFAULT_SCHEMA, FlowInfo, IndexHead, IndexState, TableInfo, TableKind, Transaction,
};
use crate::error::{ErrorKind, Result, refuse};
use crate::sql::{Name, ObjectKind};

/// What a drop takes, by id.
#[derive(Default)]
struct Doomed {
    tables: BTreeMap<u32, TableInfo>,
    flows: BTreeMap<u32, FlowInfo>,
    indexes: BTreeMap<u32, IndexHead>,
}

impl Doomed {
    /// Adds a table, and all that cannot stand without it.
    fn add_table(&mut self, engine: &Engine, table: TableInfo) -> Result<()> {
        let (catalog, id) = (&engine.catalog, table.id);
        if self.tables.insert(id, table).is_none() {
            self.indexes.extend(engine.indexes.of_table(id)?.into_iter().map(|head| (head.id, head)));
            catalog
                .tables
                .views_reading(id)?
                .into_iter()
                .try_for_each(|view| self.add_table(engine, catalog.tables.get(view)?))?;
            catalog
                .flows
                .reading(id)?
                .into_iter()
                .chain(catalog.flows.writing(id)?)
                .try_for_each(|flow| self.add_flow(engine, flow))?;
        }
        Ok(())
    }

    fn add_flow(&mut self, engine: &Engine, flow: FlowInfo) -> Result<()> {
        let sink = engine.catalog.tables.get(flow.sink)?;
        self.flows.insert(flow.id, flow);
        if sink.kind == TableKind::MaterializedView { self.add_table(engine, sink) } else { Ok(()) }
    }

    /// Each object in words, but for the one with the id `except`. A materialized view stands for its flow.
    fn names(&self, except: Option<u32>) -> Vec<String> {
        let is_of_view = |flow: &FlowInfo| {
            self.tables.get(&flow.sink).is_some_and(|sink| sink.kind == TableKind::MaterializedView)
        };
        let tables = self
            .tables
            .values()
            .filter(|table| Some(table.id) != except)
            .map(|table| format!("{} `{}`", table.kind.name(), table.label()));
        let flows = self
            .flows
            .values()
            .filter(|flow| Some(flow.id) != except && !is_of_view(flow))
            .map(|flow| format!("flow `{}`", flow.label()));
        let is_live =
            |head: &&IndexHead| !matches!(head.newest.1, IndexState::Deleted | IndexState::DoesNotExist);
        let indexes = self.indexes.values().filter(is_live).map(|head| format!("index `{}`", head.label()));
        tables.chain(flows).chain(indexes).collect()
    }
}

/// What a `DROP` names.
enum Object {
    Catalog(String),
    Schema(String, String),
    /// A table, a view or a flow, by id.
    Single(u32),
}

/// `None` if the statement has `IF EXISTS` and its name stands for nothing.
fn unless_missing<T>(found: Result<T>, conditional: bool) -> Result<Option<T>> {
    match found {
        Err(error) if conditional && error.kind() == ErrorKind::Invalid => Ok(None),
        found => found.map(Some),
    }
}

impl Session {
    fn doom(
        &self,
        kind: ObjectKind,
        name: &Name,
        conditional: bool,
        doomed: &mut Doomed,
    ) -> Result<Option<Object>> {
        let (engine, catalog) = (&*self.engine, &self.engine.catalog);
        let mut add_schema = |parent: &str, schema: &str| {
            let is_here = |head: &IndexHead| head.name.catalog == parent && head.name.schema == schema;
            doomed
                .indexes
                .extend(catalog.indexes.all()?.into_iter().filter(is_here).map(|head| (head.id, head)));
            catalog
                .tables
                .list(parent, schema)?
                .into_iter()
                .try_for_each(|table| doomed.add_table(engine, table))
        };
        Ok(Some(match kind {
            ObjectKind::Catalog => {
                let Some(name) = unless_missing(self.existing_catalog(name), conditional)? else {
                    return Ok(None);
                };
                if name == DEFAULT_CATALOG || name == self.catalog {
                    refuse!(
                        "the default catalog and the one in use cannot be dropped; drop what `{name}` holds, or USE CATALOG another"
                    );
                }
                catalog.tables.schemas(&name)?.iter().try_for_each(|schema| add_schema(&name, schema))?;
                catalog
                    .flows
                    .all()?
                    .into_iter()
                    .filter(|flow| flow.catalog == name)
                    .try_for_each(|flow| doomed.add_flow(engine, flow))?;
                Object::Catalog(name)
            }
            ObjectKind::Schema => {
                let Some((parent, name)) = unless_missing(self.existing_schema(name), conditional)? else {
                    return Ok(None);
                };
                if name == DEFAULT_SCHEMA || (&parent, &name) == (&self.catalog, &self.schema) {
                    refuse!(
                        "the default schema and the one in use cannot be dropped; drop what `{name}` holds, or USE another"
                    );
                }
                add_schema(&parent, &name)?;
                Object::Schema(parent, name)
            }
            ObjectKind::Index => return Err(crate::Error::internal("an index is dropped by an action")),
            ObjectKind::Flow => {
                let Some(flow) = unless_missing(self.existing_flow(name), conditional)? else {
                    return Ok(None);
                };
                let sink = catalog.tables.get(flow.sink)?;
                let id = if sink.kind == TableKind::MaterializedView { sink.id } else { flow.id };
                doomed.add_flow(engine, flow)?;
                Object::Single(id)
            }
            ObjectKind::Table | ObjectKind::View | ObjectKind::MaterializedView => {
                let Some(table) = unless_missing(self.existing_table(name), conditional)? else {
                    return Ok(None);
                };
                if kind != ObjectKind::of_table(table.kind) {
                    refuse!(
                        "`{0}` is a {1}; use DROP {2} {0}",
                        table.label(),
                        table.kind.name(),
                        table.kind.name().to_uppercase()
                    );
                }
                let id = table.id;
                doomed.add_table(engine, table)?;
                Object::Single(id)
            }
        }))
    }

    pub(super) async fn drop_object(
        &mut self,
        kind: ObjectKind,
        name: &Name,
        cascade: bool,
        conditional: bool,
    ) -> Result<()> {
        let (engine, catalog, mut doomed) = (&self.engine, &self.engine.catalog, Doomed::default());
        let Some(object) = self.doom(kind, name, conditional, &mut doomed)? else { return Ok(()) };
        let others = doomed.names(if let Object::Single(id) = object { Some(id) } else { None });
        if !cascade && !others.is_empty() {
            refuse!(
                "`{}` is needed by {}; drop those first, or add CASCADE",
                name.0.join("."),
                others.join(", ")
            );
        }
        for flow in doomed.flows.values() {
            engine.stop_flow(flow.id).await;
            engine.release_sink(flow)?;
        }
        for &table in doomed.tables.keys() {
            engine.stop_mirror(table).await;
        }
        let topics = Vec::from_iter(
            doomed.tables.values().filter_map(|table| Some((table.options.get("wal.topic")?, table.id))),
        );
        engine.indexes.stop(|name| doomed.indexes.values().any(|head| head.name == *name));
        catalog.change(|transaction: &mut Transaction| {
            doomed.indexes.values().try_for_each(|head| catalog.indexes.drop(transaction, &head.name))?;
            doomed.flows.keys().try_for_each(|&id| catalog.flows.drop(transaction, id))?;
            doomed.flows.keys().try_for_each(|&id| catalog.topics.drop_for_flow(transaction, id))?;
            doomed.tables.keys().try_for_each(|&id| catalog.tables.drop(transaction, id))?;
            topics.iter().for_each(|&(topic, table)| catalog.topics.drop(transaction, topic, table));
            match &object {
                Object::Catalog(name) => catalog.tables.drop_catalog(transaction, name)?,
                Object::Schema(parent, name) => catalog.tables.drop_schema(transaction, parent, name),
                Object::Single(_) => {}
            }
            Ok(())
        })?;
        doomed.flows.keys().try_for_each(|&flow| engine.tables.remove_state(flow))?;
        doomed.tables.keys().try_for_each(|&table| engine.tables.remove(table))?;
        doomed.flows.values().for_each(|flow| engine.registry.remove("flow", &flow.label()));
        doomed.indexes.values().for_each(|head| engine.registry.remove("index", &head.label()));
        engine.indexes.remove_orphans()?;
        for head in doomed.indexes.values() {
            if let Err(error) = engine.indexes.remove_objects(head) {
                tracing::warn!("index `{}` is dropped, and its files are left: {error}", head.label());
            }
        }
        for (topic, _) in topics.iter().filter(|_| engine.config.access == super::Access::Owner) {
            tracing::warn!(
                "the topic `{topic}` stays, and a new table with it as its 'wal.topic' gets these rows back; delete it to start empty"
            );
        }
        self.changes.extend(doomed.names(None).iter().map(|name| format!("drops {name}")));
        self.changes.extend(match object {
            Object::Catalog(name) => Some(format!("drops catalog `{name}`")),
            Object::Schema(_, name) => Some(format!("drops schema `{name}`")),
            Object::Single(_) => None,
        });
        Ok(())
    }

    /// Renames a table or view, and the flow that is named after it. Stored queries name it by id, and so follow.
    pub(super) async fn rename(&mut self, name: &Name, to: &Name, conditional: bool) -> Result<()> {
        let Some(table) = unless_missing(self.existing_table(name), conditional)? else { return Ok(()) };
        let (engine, catalog) = (&self.engine, &self.engine.catalog);
        let mut renamed =
            TableInfo { name: self.new_table_name(to)?, spelling: to.last().to_owned(), ..table.clone() };
        if to.0.len() == 1 {
            (renamed.name.catalog, renamed.name.schema) =
                (table.name.catalog.clone(), table.name.schema.clone());
        }
        let flow = catalog
            .flows
            .find(&table.name.catalog, &name_after(&table))?
            .filter(|flow| flow.sink == table.id);
        let flow_in_the_way = catalog
            .flows
            .find(&renamed.name.catalog, &name_after(&renamed))?
            .filter(|other| flow.as_ref().is_some_and(|flow| flow.id != other.id));
        if catalog.tables.find(&renamed.name)?.is_some_and(|other| other.id != table.id)
            || flow_in_the_way.is_some()
        {
            refuse!("the name `{}` is taken; choose another, or drop what has it", renamed.label());
        }
        // Running flows carry the old name in their messages and metrics.
        for flow in catalog.flows.reading(table.id)?.iter().chain(&flow) {
            engine.stop_flow(flow.id).await;
        }
        catalog.change(|transaction| {
            if let Some(flow) = &flow {
                catalog.flows.update(
                    transaction,
                    flow,
                    FlowInfo {
                        catalog: renamed.name.catalog.clone(),
                        name: name_after(&renamed),
                        ..flow.clone()
                    },
                )?;
            }
            catalog.tables.update(transaction, &table, renamed.clone())
        })?;
        self.changes.push(format!("renames `{}` to `{}`", table.label(), renamed.label()));
        Ok(())
    }
}
