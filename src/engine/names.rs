//! Finds what a name means in a session.

use super::Session;
use crate::catalog::{FlowInfo, TableInfo, TableName};
use crate::error::{Error, Result, did_you_mean, refuse};
use crate::sql::{Name, SYSTEM_SCHEMA};

impl Session {
    pub(super) fn catalog_name(name: &Name) -> Result<String> {
        let Ok([catalog]) = <[String; 1]>::try_from(name.folded()) else {
            refuse!("a catalog's name has one part")
        };
        Ok(catalog)
    }

    pub(super) fn schema_name(&self, name: &Name) -> Result<(String, String)> {
        match &name.folded()[..] {
            [schema] => Ok((self.catalog.clone(), schema.clone())),
            [catalog, schema] => Ok((catalog.clone(), schema.clone())),
            _ => refuse!("a schema's name has at most two parts: catalog.schema"),
        }
    }

    pub(super) fn table_name(&self, name: &Name) -> TableName {
        let mut parts = name.folded();
        let (table, schema, catalog) = (parts.pop(), parts.pop(), parts.pop());
        TableName {
            catalog: catalog.unwrap_or_else(|| self.catalog.clone()),
            schema: schema.unwrap_or_else(|| self.schema.clone()),
            table: table.unwrap_or_default(),
        }
    }

    /// A flow's catalog, and its name there, which may hold a dot.
    pub(super) fn flow_name(&self, name: &Name) -> Result<(String, String)> {
        Ok(match &name.0[..] {
            [first, rest @ ..]
                if !rest.is_empty() && self.engine.catalog.tables.has_catalog(&first.to_lowercase())? =>
            {
                (first.to_lowercase(), rest.join("."))
            }
            parts => (self.catalog.clone(), parts.join(".")),
        })
    }

    pub(super) fn existing_catalog(&self, name: &Name) -> Result<String> {
        let (catalog, known) = (Self::catalog_name(name)?, self.engine.catalog.tables.catalogs()?);
        if known.contains(&catalog) { Ok(catalog) } else { Err(missing("catalog", &catalog, &known)) }
    }

    pub(crate) fn existing_schema(&self, name: &Name) -> Result<(String, String)> {
        let (catalog, schema) = self.schema_name(name)?;
        let known = self.engine.catalog.tables.schemas(&catalog)?;
        if known.contains(&schema) {
            Ok((catalog, schema))
        } else {
            Err(missing("schema", &name.0.join("."), &known))
        }
    }

    pub(crate) fn existing_table(&self, name: &Name) -> Result<TableInfo> {
        let (tables, name) = (&self.engine.catalog.tables, self.table_name(name));
        match tables.find(&name)? {
            Some(table) => Ok(table),
            None => Err(missing(
                "table",
                &name.to_string(),
                &tables.list(&name.catalog, &name.schema)?.iter().map(TableInfo::label).collect::<Vec<_>>(),
            )),
        }
    }

    pub(crate) fn existing_flow(&self, name: &Name) -> Result<FlowInfo> {
        let (flows, (catalog, name)) = (&self.engine.catalog.flows, self.flow_name(name)?);
        match flows.find(&catalog, &name)? {
            Some(flow) => Ok(flow),
            None => {
                Err(missing("flow", &name, &flows.all()?.iter().map(FlowInfo::label).collect::<Vec<_>>()))
            }
        }
    }
}

fn missing(kind: &str, name: &str, known: &[String]) -> Error {
    Error::invalid(format!("there is no {kind} `{name}`{}", did_you_mean(name, known)))
}

impl Session {
    /// The name of a table or view that is to be stored.
    pub(super) fn new_table_name(&self, name: &Name) -> Result<TableName> {
        let name = self.table_name(name);
        if name.schema == SYSTEM_SCHEMA {
            refuse!("the schema `{SYSTEM_SCHEMA}` holds only the system tables; choose another");
        }
        Ok(name)
    }
}
