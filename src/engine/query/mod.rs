//! `SELECT`.
//!
//! The largest parts of a query that read a connector, and that a flow can run, become temporary flows on the
//! same operators as any other. What is left, such as a sort, is a batch query in DataFusion over their
//! output, over stored tables and materialized views, and over system tables.

mod point;
mod scope;
mod split;
mod turns;

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::physical_plan::execute_stream;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
pub(super) use scope::Queries;
use tidegate_actors::message::Chunk;
pub(super) use turns::Turns;

use self::scope::Scope;
use self::split::{Split, as_flow};
use super::session::guarded;
use super::{Session, settings};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::plan::{IndexView, Until};
use crate::sql::{Bound, Query, from_datafusion, has_stream};

/// The name of every temporary flow, in metrics and in `system.rejected_rows`.
pub(super) const QUERY_FLOW: &str = "(query)";

type Chunks = BoxStream<'static, Result<Chunk>>;

/// The rows of a statement.
pub(crate) struct Answer {
    pub(crate) names: Vec<String>,
    pub(crate) types: Vec<DataType>,
    /// Whether it waits for more input, so that rows should be shown as they come.
    pub(crate) follows: bool,
    chunks: Chunks,
    scope: Option<Arc<Scope>>,
}

impl Answer {
    pub(crate) fn ready(names: Vec<String>, chunk: Chunk) -> Self {
        let types = chunk.columns().iter().map(|column| column.data_type().clone()).collect();
        Self::of(names, types, false, stream::iter([Ok(chunk)]).boxed())
    }

    pub(crate) fn of(names: Vec<String>, types: Vec<DataType>, follows: bool, chunks: Chunks) -> Self {
        Self { names, types, follows, chunks, scope: None }
    }

    /// The next rows. At their end, or with an error, the query's flows stop and their state goes.
    pub(crate) async fn next(&mut self) -> Result<Option<Chunk>> {
        let next = guarded(self.chunks.try_next()).await;
        if matches!(next, Ok(Some(_))) {
            return next;
        }
        self.chunks = stream::empty().boxed();
        let closed = match self.scope.take() {
            Some(scope) => scope.close().await,
            None => Ok(()),
        };
        next.and_then(|end| closed.map(|()| end))
    }
}

impl Session {
    fn scope(&self) -> Result<Arc<Scope>> {
        Ok(Scope::new(
            &self.engine,
            settings::semantics(&self.settings)?,
            settings::max_rejected_rows(&self.settings)?,
        ))
    }

    pub(super) async fn query(&self, query: &Query) -> Result<Answer> {
        let bound = self.bind_with_parameters(query)?;
        if let Some(epoch) = self.after {
            self.engine.catch_up_with(epoch, &bound.sources).await?;
        }
        self.run_query(bound, true).await
    }

    /// Unless it `is_shown`, its rows are for a statement, which has waited for flows itself and needs them all.
    pub(super) async fn run_query(&self, bound: Bound, is_shown: bool) -> Result<Answer> {
        let (engine, scope, changelog) = (&self.engine, self.scope()?, self.changelog && is_shown);
        let whole = has_stream(&bound.plan)
            .then(|| as_flow(&scope, &bound.plan).ok())
            .flatten()
            .filter(|plan| plan.updating());
        let types = bound.plan.schema().fields().iter().map(|field| field.data_type().clone()).collect();
        let split = Split::of(&scope, bound.plan)?;
        let follows = split.flows.iter().any(|plan| engine.follows(plan));
        let may_follow =
            is_shown && self.streams && (self.waits_for_flows || whole.is_none() && split.streams());
        if follows && !may_follow {
            refuse!(
                "the input has no end, so this query would never be done; make a materialized view of it, and read that or subscribe to it"
            );
        } else if follows && whole.is_some() && !changelog {
            refuse!(
                "the input has no end, so this result keeps changing; add --changelog to see each change, or --until caught-up for the result so far"
            );
        } else if follows && whole.is_none() && !split.streams() {
            refuse!(
                "the input has no end, and this query would wait for it to sort, join or aggregate; add --until caught-up to read what is there now"
            );
        }
        split.flows.iter().flat_map(|plan| &plan.warnings).for_each(|warning| tracing::warn!("{warning}"));
        if self.waits_for_flows && is_shown {
            engine.settle().await?;
        }
        let sources = Vec::from_iter(bound.sources);
        engine.check_upstream(&sources)?;
        let chunks = match whole.filter(|_| changelog) {
            Some(plan) => scope.changes(Arc::new(plan)),
            None => {
                let state = &engine.planner.state;
                let plan = state.create_physical_plan(&split.batch).await.map_err(from_datafusion)?;
                let batches =
                    execute_stream(plan, state.task_ctx()).map_err(from_datafusion)?.map_err(from_datafusion);
                batches
                    .and_then(
                        |batch| async move { Ok(Chunk::new(batch.columns().to_vec(), batch.num_rows())?) },
                    )
                    .boxed()
            }
        };
        // A table's rows go after it has left the catalog, so one that is still there was read whole.
        let engine = Arc::clone(engine);
        let check = async move {
            let is_gone = |&table: &u32| engine.catalog.tables.get(table).is_err();
            let why = "a table or a view was dropped or reset while the query read it; run the query again";
            sources.iter().any(is_gone).then(|| Err(Error::new(ErrorKind::Gone, why)))
        };
        let chunks = chunks.chain(stream::once(check).filter_map(std::future::ready)).boxed();
        Ok(Answer { names: bound.names, types, follows, chunks, scope: Some(scope) })
    }

    pub(super) fn explain_query(&self, query: &Query) -> Result<Vec<String>> {
        let (plan, scope) = (self.bind_with_parameters(query)?.plan, self.scope()?);
        let view = IndexView {
            indexes: &self.engine.indexes,
            query_follows: Some(self.engine.config.until != Until::CaughtUp),
        };
        if let Some(flow) = has_stream(&plan).then(|| as_flow(&scope, &plan).ok()).flatten() {
            return flow.explain("Temporary flow", &view);
        }
        let Split { batch, flows } = Split::of(&scope, plan)?;
        let mut lines = vec!["Batch query".to_owned()];
        lines.extend(batch.display_indent().to_string().lines().map(|line| format!("  {line}")));
        for (number, flow) in (1..).zip(&flows) {
            lines.extend(flow.explain(&format!("Temporary flow_{number}"), &view)?);
        }
        Ok(lines)
    }
}
