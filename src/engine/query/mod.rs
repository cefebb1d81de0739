//! `SELECT`.
//!
//! The largest parts of a query that a flow can run become temporary flows, on the same operators as
//! any other. What is left, such as a sort or a join, is a batch query in DataFusion over their
//! output, over materialized views and over system tables.

mod scope;
mod split;

use std::sync::Arc;

use datafusion::physical_plan::execute_stream;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
pub(super) use scope::Queries;
use tidegate_actors::message::Chunk;

use self::scope::Scope;
use self::split::{Split, as_flow};
use super::session::guarded;
use super::{Session, settings};
use crate::error::{Result, refuse};
use crate::sql::{Query, from_datafusion};

/// The name of every temporary flow, in metrics and in `system.rejected_rows`.
pub(super) const QUERY_FLOW: &str = "(query)";

type Chunks = BoxStream<'static, Result<Chunk>>;

/// The rows of a statement.
pub(crate) struct Answer {
    /// A chunk may have more columns than these, which are to be ignored.
    pub(crate) names: Vec<String>,
    /// Whether it waits for more input, so that rows should be shown as they come.
    pub(crate) follows: bool,
    chunks: Chunks,
    scope: Option<Arc<Scope>>,
}

impl Answer {
    pub(super) fn ready(names: Vec<String>, chunk: Chunk) -> Self {
        Self { names, follows: false, chunks: stream::iter([Ok(chunk)]).boxed(), scope: None }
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
        Ok(Scope::new(&self.engine, settings::max_rejected_rows(&self.settings)?))
    }

    pub(super) async fn query(&self, query: &Query) -> Result<Answer> {
        let (engine, bound, scope) = (&self.engine, self.bind(query)?, self.scope()?);
        let whole = as_flow(&engine.planner, &bound.plan).ok().filter(|plan| plan.updating);
        let split = Split::of(&scope, bound.plan)?;
        let follows = split.flows.iter().any(|plan| engine.follows(plan));
        if follows && whole.is_some() && !self.changelog {
            refuse!(
                "the input has no end, so this result keeps changing; add --changelog to see each change, or --until caught-up for the result so far"
            );
        } else if follows && whole.is_none() && !split.streams() {
            refuse!(
                "the input has no end, and this query would wait for it to sort, join or aggregate; add --until caught-up to read what is there now"
            );
        }
        split.flows.iter().flat_map(|plan| plan.gaps()).for_each(|gap| tracing::warn!("{gap}"));
        if self.waits_for_flows {
            let mut failures = engine.settle().await?;
            let upstream = engine.upstream_of(&bound.sources.into_iter().collect::<Vec<_>>())?;
            upstream.iter().find_map(|flow| failures.remove(&flow.id)).map_or(Ok(()), Err)?;
        }
        let chunks = match whole.filter(|_| self.changelog) {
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
        Ok(Answer { names: bound.names, follows, chunks, scope: Some(scope) })
    }

    pub(super) fn explain_query(&self, query: &Query) -> Result<Vec<String>> {
        let plan = self.bind(query)?.plan;
        if let Ok(flow) = as_flow(&self.engine.planner, &plan) {
            return Ok(flow.explain("Temporary flow"));
        }
        let Split { batch, flows } = Split::of(&self.scope()?, plan)?;
        let mut lines = vec!["Batch query".to_owned()];
        lines.extend(batch.display_indent().to_string().lines().map(|line| format!("  {line}")));
        lines.extend(
            (1..).zip(&flows).flat_map(|(number, flow)| flow.explain(&format!("Temporary flow_{number}"))),
        );
        Ok(lines)
    }
}
