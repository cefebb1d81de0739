//! `CREATE` for catalogs, schemas, tables and views.
//!
//! Creating what exists with the same definition succeeds, so that a script can run again.

use tidegate_actors::state::shared::Keeping;

use super::difference::{query_difference, redefinition, table_difference};
use super::{Access, Session};
use crate::catalog::{Column, Options, TableInfo, TableKind, ViewInfo};
use crate::connector::{Connector, Kind};
use crate::error::{Result, refuse};
use crate::sql::{Conflict, Name, Query, SYSTEM_SCHEMA, TableDefinition};

impl Session {
    pub(super) fn create_catalog(&mut self, name: &Name) -> Result<()> {
        let (catalog, name) = (&self.engine.catalog, Self::catalog_name(name)?);
        if !catalog.tables.has_catalog(&name)? {
            catalog.change(|transaction| catalog.tables.create_catalog(transaction, &name))?;
            self.changes.push(format!("creates catalog `{name}`"));
        }
        Ok(())
    }

    pub(super) fn create_schema(&mut self, name: &Name) -> Result<()> {
        let (catalog, (parent, name)) = (&self.engine.catalog, self.schema_name(name)?);
        if name == SYSTEM_SCHEMA {
            refuse!("the schema `{SYSTEM_SCHEMA}` holds the system tables; choose another name");
        } else if !catalog.tables.has_schema(&parent, &name)? {
            catalog.change(|transaction| catalog.tables.create_schema(transaction, &parent, &name))?;
            self.changes.push(format!("creates schema `{name}`"));
        }
        Ok(())
    }

    /// A table as a statement wants it. It has no id yet.
    pub(super) fn draft_table(
        &self,
        name: &Name,
        kind: TableKind,
        columns: Vec<Column>,
        options: &Options,
    ) -> Result<TableInfo> {
        let kind = if kind == TableKind::Connector && !options.contains_key("connector") {
            TableKind::Stored
        } else {
            kind
        };
        Ok(TableInfo {
            keeping: (kind == TableKind::Stored).then_some(Keeping::Direct),
            id: 0,
            version: 0,
            name: self.new_table_name(name)?,
            spelling: name.last().to_owned(),
            kind,
            columns,
            primary_key: Vec::new(),
            partitioned_by: Vec::new(),
            watermark: None,
            options: options.clone(),
        })
    }

    pub(super) async fn create_table(
        &mut self,
        name: &Name,
        definition: &TableDefinition,
        options: &Options,
        conflict: Conflict,
    ) -> Result<()> {
        let (draft, stored) =
            (self.draft_table(name, TableKind::Connector, Vec::new(), options)?, self.new_table_name(name)?);
        let stored = self.engine.catalog.tables.find(&stored)?;
        let mut wanted = match &stored {
            _ if !definition.columns.is_empty() => TableInfo {
                columns: self.engine.planner.table_columns(definition)?,
                primary_key: definition.primary_key.clone(),
                partitioned_by: definition.partitioned_by.clone(),
                watermark: definition.watermark,
                ..draft
            },
            // Its files may have changed since, and its flows' state has not.
            Some(stored) if conflict != Conflict::Replace => {
                TableInfo { options: draft.options, kind: draft.kind, ..stored.clone() }
            }
            _ => self.inferred(draft)?,
        };
        for &key in wanted.primary_key.iter().filter(|_| wanted.kind == TableKind::Stored) {
            let column = &mut wanted.columns[key];
            if column.computed.is_some() {
                refuse!(
                    "`{}` is computed, so it cannot be in a stored table's PRIMARY KEY; store it",
                    column.name
                );
            }
            column.nullable = false;
        }
        self.check_new_table(&wanted)?;
        let (name, is_same) =
            (wanted.name.clone(), stored.as_ref().is_some_and(|stored| stored.options == *options));
        match stored {
            None => self.store_table(wanted, None)?,
            Some(_) if conflict == Conflict::Ignore => return Ok(()),
            Some(stored) => match table_difference(&stored, &wanted) {
                Some(_) if conflict == Conflict::Replace => self.replace_table(&stored, wanted, None).await?,
                Some(difference) => return Err(redefinition(&stored, &difference)),
                None => self.change_options(&stored, options).await?,
            },
        }
        match self.engine.catalog.tables.find(&name)? {
            Some(table) if is_same => self.engine.check_replayed(table.id),
            table => table.map_or(Ok(()), |table| self.engine.attach_log(&table)),
        }
    }

    /// Checks the options of a table that a statement defines. Its variables are needed only where it could be used.
    pub(super) fn check_new_table(&self, table: &TableInfo) -> Result<()> {
        let (connector, config) = (Connector::of(table)?, &self.engine.config);
        self.engine.cluster().map_or(Ok(()), |cluster| cluster.check_table(table))?;
        connector.warn_of_ignored_options();
        connector.check_paths(&config.base_dir)?;
        if config.access == Access::Owner && config.instruments.is_none() {
            connector.check_variables()
        } else {
            Ok(())
        }
    }

    /// A table with the columns of its files.
    fn inferred(&self, draft: TableInfo) -> Result<TableInfo> {
        let is_of_files = draft.options.get("connector").is_some_and(|name| name == "filesystem");
        let Some(Connector { kind: Kind::Filesystem(files), .. }) =
            is_of_files.then(|| Connector::of(&draft)).transpose()?
        else {
            refuse!(
                "the table has no columns, and only those of files are inferred; list them in parentheses after its name"
            )
        };
        self.check_new_table(&draft)?;
        let (columns, partitioned_by) = files.infer(&self.engine.config.base_dir)?;
        let listed = Vec::from_iter(columns.iter().map(Column::to_string));
        tracing::info!("table `{}` has the inferred columns {}", draft.label(), listed.join(", "));
        Ok(TableInfo { columns, partitioned_by, ..draft })
    }

    fn store_table(&mut self, draft: TableInfo, view: Option<&ViewInfo>) -> Result<()> {
        let catalog = &self.engine.catalog;
        let table = TableInfo { id: catalog.next_id()?, ..draft };
        catalog.change(|transaction| {
            table
                .options
                .get("wal.topic")
                .map_or(Ok(()), |topic| catalog.topics.create(transaction, topic, table.id))?;
            catalog.tables.create(transaction, &table, view)
        })?;
        self.changes.push(format!("creates {} `{}`", table.kind.name(), table.label()));
        Ok(())
    }

    /// Gives a table `options` that differ only where they may. Its flows take them up when they next start.
    pub(super) async fn change_options(&mut self, stored: &TableInfo, options: &Options) -> Result<()> {
        if stored.options == *options {
            return Ok(());
        }
        let (catalog, changed) =
            (&self.engine.catalog, TableInfo { options: options.clone(), ..stored.clone() });
        self.move_sink(stored, &changed).await?;
        catalog.change(|transaction| catalog.tables.update(transaction, stored, changed))?;
        self.changes
            .push(format!("changes the options of table `{}`, and keeps its flows' state", stored.label()));
        Ok(())
    }

    pub(super) async fn create_view(
        &mut self,
        name: &Name,
        columns: &[String],
        query: &Query,
        conflict: Conflict,
    ) -> Result<()> {
        let (tables, bound) = (&self.engine.catalog.tables, self.bind(query)?);
        let wanted = self.draft_table(name, TableKind::View, bound.columns(columns)?, &Options::new())?;
        let columns = bound.names.iter().map(|name| name.to_lowercase()).collect();
        let view = ViewInfo { query: bound.stored, columns, plan: bound.plan.display_indent().to_string() };
        let Some(stored) = tables.find(&wanted.name)? else { return self.store_table(wanted, Some(&view)) };
        let query = (stored.kind == TableKind::View).then(|| tables.view(stored.id)).transpose()?;
        match (
            query
                .and_then(|old| query_difference(&old.query, &view.query))
                .or_else(|| table_difference(&stored, &wanted)),
            conflict,
        ) {
            (None, _) | (_, Conflict::Ignore) => Ok(()),
            (Some(difference), Conflict::Refuse) => Err(redefinition(&stored, &difference)),
            _ if bound.sources.contains(&stored.id) => {
                refuse!("view `{}` would read itself; give the new one another name", stored.label())
            }
            _ => self.replace_table(&stored, wanted, Some(&view)).await,
        }
    }
}
