//! A session: the current catalog, schema and settings, and the dispatch of statements.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;

use super::{Answer, Engine, settings};
use crate::catalog::{DEFAULT_CATALOG, DEFAULT_SCHEMA, FlowInfo, LOCAL_NODE, Options, TableInfo, TableName};
use crate::error::{Error, Result, did_you_mean, refuse};
use crate::sql::{Action, Bound, Name, Names, Query, Statement};

/// Runs one caller's statements, in order.
pub(crate) struct Session {
    pub(super) engine: Arc<Engine>,
    pub(super) catalog: String,
    pub(super) schema: String,
    pub(super) settings: Options,
    /// The flows that its statements have defined.
    pub(super) defined: BTreeSet<u32>,
    /// Whether a query gives each change of an updating result, rather than its final rows.
    pub(crate) changelog: bool,
    /// Whether a query first waits for the flows to catch up.
    pub(crate) waits_for_flows: bool,
    /// What its statements did to the catalog, in words.
    pub(crate) changes: Vec<String>,
}

/// Turns a panic in `work`, such as one inside DataFusion, into an error.
pub(super) async fn guarded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|panic| Err(tidegate_actors::Error::from_panic(&*panic).into()))
}

impl Session {
    pub(crate) fn new(engine: &Arc<Engine>) -> Self {
        Self {
            engine: Arc::clone(engine),
            catalog: DEFAULT_CATALOG.to_owned(),
            schema: DEFAULT_SCHEMA.to_owned(),
            settings: Options::new(),
            defined: BTreeSet::new(),
            changelog: false,
            waits_for_flows: true,
            changes: Vec::new(),
        }
    }

    /// Runs a statement, and returns its rows if it is one that has any.
    pub(crate) async fn execute(&mut self, statement: &Statement) -> Result<Option<Answer>> {
        guarded(self.dispatch(&statement.action, statement.conditional))
            .await
            .map_err(|error| error.at_statement(statement.place))
    }

    async fn dispatch(&mut self, action: &Action, conditional: bool) -> Result<Option<Answer>> {
        match action {
            Action::Query(query) => return self.query(query).await.map(Some),
            Action::Explain(action) => return self.explain(action).map(Some),
            Action::Show(kind) => return self.show(*kind).map(Some),
            Action::ShowCreate(kind, name) => return self.show_create(*kind, name).map(Some),
            Action::Describe(name) => return self.describe(name).map(Some),
            Action::CreateCatalog(name) => self.create_catalog(name)?,
            Action::CreateSchema(name) => self.create_schema(name)?,
            Action::CreateTable { name, definition, options } => {
                self.create_table(name, definition, options, conditional).await?
            }
            Action::CreateView { name, columns, query, materialized: false } => {
                self.create_view(name, columns, query, conditional)?
            }
            Action::CreateView { .. }
            | Action::CreateTableAs { .. }
            | Action::CreateFlow { .. }
            | Action::Insert(_) => self.define_flows(action, conditional).await?,
            Action::Drop { kind, name, cascade } => {
                self.drop_object(*kind, name, *cascade, conditional).await?
            }
            Action::Rename { name, to } => self.rename(name, to, conditional).await?,
            Action::UseCatalog(name) => {
                (self.catalog, self.schema) = (self.existing_catalog(name)?, DEFAULT_SCHEMA.to_owned())
            }
            Action::UseSchema(name) => (self.catalog, self.schema) = self.existing_schema(name)?,
            Action::Set(name, value) => settings::set(&mut self.settings, name, value.as_deref())?,
        }
        Ok(None)
    }

    /// The names of the stored flows that no statement of this session has defined.
    pub(crate) fn unmentioned_flows(&self) -> Result<Vec<String>> {
        Ok(self
            .engine
            .catalog
            .flows
            .on_node(LOCAL_NODE)?
            .iter()
            .filter(|flow| !self.defined.contains(&flow.id))
            .map(FlowInfo::label)
            .collect())
    }

    pub(super) fn bind(&self, query: &Query) -> Result<Bound> {
        self.engine.planner.bind(
            &self.engine.catalog,
            Names::Current { catalog: &self.catalog, schema: &self.schema },
            query,
        )
    }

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

    pub(super) fn existing_schema(&self, name: &Name) -> Result<(String, String)> {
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
