//! A session: the current catalog, schema and settings, and the dispatch of statements.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use tidegate_actors::message::Epoch;

use super::{Access, Answer, Engine, settings};
use crate::catalog::{DEFAULT_CATALOG, DEFAULT_SCHEMA, FlowInfo, LOCAL_NODE, Options};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::sql::{Action, Bound, Conflict, Names, Parameter, Query, Statement};

/// How often a statement is tried that other nodes of a cluster get in the way of.
pub(super) const MAX_ATTEMPTS: usize = 16;

/// Runs one caller's statements, in order.
#[derive(Clone)]
pub(crate) struct Session {
    pub(super) engine: Arc<Engine>,
    pub(crate) catalog: String,
    pub(crate) schema: String,
    pub(super) settings: Options,
    /// The flows that its statements have defined.
    pub(super) defined: BTreeSet<u32>,
    /// Whether a query gives each change of an updating result, rather than its final rows.
    pub(crate) changelog: bool,
    /// Whether a query may go on for good, as its input does.
    pub(crate) streams: bool,
    /// Whether a query first waits for the flows to catch up.
    pub(crate) waits_for_flows: bool,
    pub(crate) replaces_all: bool,
    /// The values of the next statement's `$1`, `$2` and so on.
    pub(crate) parameters: Vec<Parameter>,
    /// The write whose results a query waits for.
    pub(crate) after: Option<Epoch>,
    /// The epoch of its last change to a stored table.
    pub(crate) last_write: Epoch,
    /// How many rows that added, changed or removed.
    pub(crate) changed_rows: usize,
    /// What its statements did to the catalog, in words.
    pub(crate) changes: Vec<String>,
}

/// What `USE` and `SET` have chosen in a session.
pub(crate) struct Choices(String, String, Options);

/// Turns a panic in `work`, such as one inside DataFusion, into an error.
pub(crate) async fn guarded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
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
            streams: true,
            waits_for_flows: true,
            replaces_all: engine.config.replaces_all,
            parameters: Vec::new(),
            after: None,
            last_write: Epoch::default(),
            changed_rows: 0,
            changes: Vec::new(),
        }
    }

    /// Runs a statement, and returns its rows if it is one that has any.
    pub(crate) async fn execute(&mut self, statement: &Statement) -> Result<Option<Answer>> {
        guarded(self.dispatch(&statement.action, statement.conflict))
            .await
            .map_err(|error| error.at_statement(statement.place))
    }

    /// Runs a script, and discards its rows.
    pub(crate) async fn execute_all(&mut self, statements: &[Statement]) -> Result<()> {
        for statement in statements {
            if let Some(mut answer) = self.execute(statement).await? {
                while answer.next().await?.is_some() {}
            }
        }
        if self.replaces_all { self.refit_stale().await } else { Ok(()) }
    }

    /// Runs a script that must be one statement with rows.
    pub(crate) async fn query_one(&mut self, statements: &[Statement]) -> Result<Answer> {
        let answer = match statements {
            [statement] if statement.action.has_rows() => self.execute(statement).await?,
            _ => None,
        };
        answer.ok_or_else(|| {
            Error::invalid("query() takes one statement that has rows; use execute() for others")
        })
    }

    /// The same session on another engine.
    pub(crate) fn moved_to(self, engine: &Arc<Engine>) -> Self {
        Self { engine: Arc::clone(engine), ..self }
    }

    pub(crate) fn into_choices(self) -> Choices {
        Choices(self.catalog, self.schema, self.settings)
    }

    pub(crate) fn choose(&mut self, Choices(catalog, schema, settings): Choices) {
        (self.catalog, self.schema, self.settings) = (catalog, schema, settings);
    }

    async fn dispatch(&mut self, action: &Action, conflict: Conflict) -> Result<Option<Answer>> {
        let replacing =
            if self.replaces_all && conflict == Conflict::Refuse { Conflict::Replace } else { conflict };
        self.engine.catalog.refresh_if_up();
        match action {
            Action::Query(query) => return self.query(query).await.map(Some),
            Action::Explain(action) => return self.explain(action).map(Some),
            Action::ExplainWhy(name) => return self.explain_why(name).await.map(Some),
            Action::Subscribe(name, start) => return self.subscribe(name, *start).await.map(Some),
            Action::Show(kind) => return self.show(*kind).map(Some),
            Action::ShowCreate(kind, name) => return self.show_create(*kind, name).map(Some),
            Action::Describe(name) => return self.describe(name).map(Some),
            Action::UseCatalog(name) => {
                (self.catalog, self.schema) = (self.existing_catalog(name)?, DEFAULT_SCHEMA.to_owned())
            }
            Action::UseSchema(name) => (self.catalog, self.schema) = self.existing_schema(name)?,
            Action::Set(name, value) => settings::set(&mut self.settings, name, value.as_deref())?,
            _ if self.engine.config.access == Access::ReadOnly => {
                refuse!("the state is open read-only; leave out --read-only to change it")
            }
            Action::Change { table, columns, query } => self.change(table, columns, query).await?,
            _ if let Some(insert) = self.direct_insert(action)? => self.insert(insert).await?,
            _ if !self.parameters.is_empty() => refuse!(
                "a definition takes no parameters, since its text is what is stored; write the values in it"
            ),
            Action::CreateIndex(index) => self.create_index(index, replacing).await?,
            Action::Index(name, action) => {
                self.index_action(name, action, conflict == Conflict::Ignore).await?
            }
            _ => {
                let engine = Arc::clone(&self.engine);
                let _alone = engine.definitions.write().await;
                match engine.cluster() {
                    Some(_) => self.define_in_cluster(action, replacing).await?,
                    None => self.define(action, replacing).await?,
                }
            }
        }
        Ok(None)
    }

    /// A statement that fails while the catalog changes may have lost a race with another node, and runs again.
    async fn define_in_cluster(&mut self, action: &Action, conflict: Conflict) -> Result<()> {
        let (catalog, mut attempts) = (Arc::clone(&self.engine.catalog), 1..MAX_ATTEMPTS);
        loop {
            let (_isolation, before) = (catalog.isolate()?, catalog.version());
            match self.define(action, conflict).await {
                Err(error)
                    if error.kind() != ErrorKind::Unavailable
                        && catalog.version() != before
                        && attempts.next().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    async fn define(&mut self, action: &Action, conflict: Conflict) -> Result<()> {
        match action {
            Action::CreateCatalog(name) => self.create_catalog(name),
            Action::CreateSchema(name) => self.create_schema(name),
            Action::CreateTable { name, definition, options } => {
                self.create_table(name, definition, options, conflict).await
            }
            Action::CreateView { name, columns, query, materialized: false, .. } => {
                self.create_view(name, columns, query, conflict).await
            }
            Action::Drop { kind, name, cascade } => {
                self.drop_object(*kind, name, *cascade, conflict == Conflict::Ignore).await
            }
            Action::RestartFlow(name) => {
                let flow = self.existing_flow(name)?;
                self.engine.stop_flow(flow.id).await;
                if let Some(cluster) = self.engine.cluster() {
                    // The nodes start it again for its new version.
                    cluster.catalog.change(|transaction| {
                        cluster.catalog.flows.update(transaction, &flow, flow.clone())
                    })?;
                }
                self.changes.push(format!("restarts flow `{}`", flow.label()));
                Ok(())
            }
            Action::Rename { name, to } => self.rename(name, to, conflict == Conflict::Ignore).await,
            _ => self.define_flows(action, conflict).await,
        }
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

    /// Binds a query that is to be stored.
    pub(super) fn bind(&self, query: &Query) -> Result<Bound> {
        self.bind_to(query, &[])
    }

    pub(super) fn bind_with_parameters(&self, query: &Query) -> Result<Bound> {
        self.bind_to(query, &self.parameters)
    }

    fn bind_to(&self, query: &Query, parameters: &[Parameter]) -> Result<Bound> {
        let names = Names::Current { catalog: &self.catalog, schema: &self.schema };
        self.engine.planner.bind(
            &self.engine.catalog,
            names,
            &query.with_parameters(parameters)?,
            &settings::semantics(&self.settings)?,
        )
    }
}
