//! Catalogs, schemas, tables and views.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::keys::{CatalogNameKey, DatanodeTableKey, Key, SchemaNameKey, TableInfoKey, ViewInfoKey};
use super::manager::KeyManager;
use super::values::{DatanodeTable, Marker, TableId};
use super::{DEFAULT_SCHEMA, KeyValue, LOCAL_NODE, TableInfo, TableName, Transaction, ViewInfo};
use crate::error::{Error, ErrorKind, Result, refuse};

/// The key families of tables. Methods that take a [`Transaction`] change nothing until it is applied.
pub(crate) struct TableMetadataManager {
    catalogs: KeyManager<CatalogNameKey>,
    schemas: KeyManager<SchemaNameKey>,
    names: KeyManager<TableName>,
    infos: KeyManager<TableInfoKey>,
    views: KeyManager<ViewInfoKey>,
    datanodes: KeyManager<DatanodeTableKey>,
}

fn catalog_key(catalog: &str) -> CatalogNameKey {
    CatalogNameKey { catalog: catalog.to_owned() }
}

fn schema_key(catalog: &str, schema: &str) -> SchemaNameKey {
    SchemaNameKey { catalog: catalog.to_owned(), schema: schema.to_owned() }
}

fn missing(what: &str, id: u32) -> Error {
    Error::new(ErrorKind::Unreadable, format!("the catalog names {what} {id}, and does not hold it"))
}

impl TableMetadataManager {
    pub(super) fn new(kv: &Arc<dyn KeyValue>) -> Self {
        Self {
            catalogs: KeyManager::new(kv),
            schemas: KeyManager::new(kv),
            names: KeyManager::new(kv),
            infos: KeyManager::new(kv),
            views: KeyManager::new(kv),
            datanodes: KeyManager::new(kv),
        }
    }

    pub(crate) fn catalogs(&self) -> Result<Vec<String>> {
        Ok(self.catalogs.list(&[])?.into_iter().map(|(key, _)| key.catalog).collect())
    }

    pub(crate) fn has_catalog(&self, catalog: &str) -> Result<bool> {
        Ok(self.catalogs.get(&catalog_key(catalog))?.is_some())
    }

    /// Adds a catalog with its default schema.
    pub(crate) fn create_catalog(&self, transaction: &mut Transaction, catalog: &str) -> Result<()> {
        self.catalogs.create(transaction, &catalog_key(catalog), &Marker {})?;
        self.schemas.create(transaction, &schema_key(catalog, DEFAULT_SCHEMA), &Marker {})
    }

    /// Removes a catalog and its schemas. The caller removes their tables.
    pub(crate) fn drop_catalog(&self, transaction: &mut Transaction, catalog: &str) -> Result<()> {
        self.catalogs.delete(transaction, &catalog_key(catalog));
        self.schemas(catalog)?.iter().for_each(|schema| self.drop_schema(transaction, catalog, schema));
        Ok(())
    }

    pub(crate) fn schemas(&self, catalog: &str) -> Result<Vec<String>> {
        Ok(self.schemas.list(&[&catalog.to_owned()])?.into_iter().map(|(key, _)| key.schema).collect())
    }

    pub(crate) fn has_schema(&self, catalog: &str, schema: &str) -> Result<bool> {
        Ok(self.schemas.get(&schema_key(catalog, schema))?.is_some())
    }

    pub(crate) fn create_schema(
        &self,
        transaction: &mut Transaction,
        catalog: &str,
        schema: &str,
    ) -> Result<()> {
        if self.catalogs.get_for_update(transaction, &catalog_key(catalog))?.is_none() {
            refuse!("there is no catalog `{catalog}`; make it with CREATE CATALOG");
        }
        self.schemas.create(transaction, &schema_key(catalog, schema), &Marker {})
    }

    /// Removes a schema. The caller removes its tables.
    pub(crate) fn drop_schema(&self, transaction: &mut Transaction, catalog: &str, schema: &str) {
        self.schemas.delete(transaction, &schema_key(catalog, schema));
    }

    /// The tables and views of a schema, by name.
    pub(crate) fn list(&self, catalog: &str, schema: &str) -> Result<Vec<TableInfo>> {
        self.names
            .list(&[&catalog.to_owned(), &schema.to_owned()])?
            .iter()
            .map(|(_, id)| self.get(id.table_id))
            .collect()
    }

    pub(crate) fn find(&self, name: &TableName) -> Result<Option<TableInfo>> {
        self.names.get(name)?.map(|id| self.get(id.table_id)).transpose()
    }

    pub(crate) fn get(&self, table_id: u32) -> Result<TableInfo> {
        self.infos.get(&TableInfoKey { table_id })?.ok_or_else(|| missing("table", table_id))
    }

    pub(crate) fn view(&self, view_id: u32) -> Result<ViewInfo> {
        self.views.get(&ViewInfoKey { view_id })?.ok_or_else(|| missing("view", view_id))
    }

    /// The ids of the views that name a table.
    pub(crate) fn views_reading(&self, table_id: u32) -> Result<Vec<u32>> {
        let reads = |view: &ViewInfo| view.query.tables.values().any(|&id| id == table_id);
        Ok(self
            .views
            .list(&[])?
            .into_iter()
            .filter_map(|(key, view)| reads(&view).then_some(key.view_id))
            .collect())
    }

    /// The tables of a node, by id.
    pub(crate) fn on_node(&self, datanode_id: u32) -> Result<Vec<DatanodeTable>> {
        Ok(self.datanodes.list(&[&datanode_id])?.into_iter().map(|(_, table)| table).collect())
    }

    /// The nodes that have a table, each with its regions.
    pub(crate) fn holders(&self, table_id: u32) -> Result<Vec<(u32, Vec<u32>)>> {
        let own = self.datanodes.list(&[])?.into_iter().filter(|(key, _)| key.table_id == table_id);
        Ok(own.map(|(key, table)| (key.datanode_id, table.regions)).collect())
    }

    /// Moves a view's regions, which are its flow's partitions. `before` and `after` have the node of each.
    pub(crate) fn place(
        &self,
        transaction: &mut Transaction,
        table_id: u32,
        before: &[u32],
        after: &[u32],
    ) -> Result<()> {
        for datanode_id in BTreeSet::from_iter([before, after].concat()) {
            let regions = Vec::from_iter(
                (0..).zip(after).filter_map(|(region, &node)| (node == datanode_id).then_some(region)),
            );
            let key = DatanodeTableKey { datanode_id, table_id };
            if regions.is_empty() {
                self.datanodes.delete(transaction, &key);
            } else {
                self.datanodes.put(transaction, &key, &DatanodeTable { table_id, regions })?;
            }
        }
        Ok(())
    }

    fn claim_name(&self, transaction: &mut Transaction, table: &TableInfo) -> Result<()> {
        let TableName { catalog, schema, .. } = &table.name;
        if self.schemas.get_for_update(transaction, &schema_key(catalog, schema))?.is_none() {
            refuse!("there is no schema `{catalog}.{schema}`; make it with CREATE SCHEMA");
        }
        self.names.create(transaction, &table.name, &TableId { table_id: table.id })
    }

    /// Adds a table, or a view if `view` is given.
    pub(crate) fn create(
        &self,
        transaction: &mut Transaction,
        table: &TableInfo,
        view: Option<&ViewInfo>,
    ) -> Result<()> {
        let table_id = table.id;
        self.claim_name(transaction, table)?;
        self.infos.create(transaction, &TableInfoKey { table_id }, table)?;
        if let Some(view) = view {
            return self.views.create(transaction, &ViewInfoKey { view_id: table_id }, view);
        }
        let regions = if table.keeping.is_some() { vec![0] } else { Vec::new() };
        self.datanodes.create(
            transaction,
            &DatanodeTableKey { datanode_id: LOCAL_NODE, table_id },
            &DatanodeTable { table_id, regions },
        )
    }

    /// Replaces `current` with `next`, which may have another name. Of two updates from one version, one wins.
    pub(crate) fn update(
        &self,
        transaction: &mut Transaction,
        current: &TableInfo,
        next: TableInfo,
    ) -> Result<()> {
        let key = TableInfoKey { table_id: current.id };
        let next = TableInfo { id: current.id, version: current.version + 1, ..next };
        let stored = self.infos.get_for_update(transaction, &key)?;
        if stored.as_ref() != Some(current) && stored.as_ref() != Some(&next) {
            refuse!("`{}` changed meanwhile; look at it and try again", current.label());
        }
        if next.name != current.name {
            self.names.delete(transaction, &current.name);
            self.claim_name(transaction, &next)?;
        }
        self.infos.put(transaction, &key, &next)
    }

    /// Gives a view another query.
    pub(crate) fn update_view(
        &self,
        transaction: &mut Transaction,
        view_id: u32,
        view: &ViewInfo,
    ) -> Result<()> {
        self.views.put(transaction, &ViewInfoKey { view_id }, view)
    }

    /// Puts a table with another id in the place of the one that has its name.
    pub(crate) fn supplant(
        &self,
        transaction: &mut Transaction,
        old_id: u32,
        table: &TableInfo,
    ) -> Result<()> {
        self.drop(transaction, old_id)?;
        self.create(transaction, table, None)?;
        transaction.expected.remove(&table.name.encode());
        Ok(())
    }

    pub(crate) fn drop(&self, transaction: &mut Transaction, table_id: u32) -> Result<()> {
        let key = TableInfoKey { table_id };
        if let Some(table) = self.infos.get_for_update(transaction, &key)? {
            self.names.delete(transaction, &table.name);
            self.infos.delete(transaction, &key);
            self.views.delete(transaction, &ViewInfoKey { view_id: table_id });
            let nodes = if table.keeping.is_some() { self.holders(table_id)? } else { Vec::new() };
            for datanode_id in nodes.into_iter().map(|(node, _)| node).chain([LOCAL_NODE]) {
                self.datanodes.delete(transaction, &DatanodeTableKey { datanode_id, table_id });
            }
        }
        Ok(())
    }
}
