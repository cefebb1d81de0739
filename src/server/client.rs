//! One client's statements, whatever its protocol.

use std::sync::Arc;
use std::task::Context;

use tidegate_actors::message::Epoch;
use tidegate_actors::metrics::{Metrics, SERVER_STATEMENTS};
use tokio::task::JoinSet;

use super::{Phase, Server, notices};
use crate::engine::{Answer, Session, guarded};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::sql::{Action, Parameter, Statement};

/// A query that fails while definitions change may have seen half of a change, and is planned again.
const PLANNING_ATTEMPTS: usize = 4;

/// Parsing takes hundreds of times a script's size in memory.
const MAX_SQL_BYTES: usize = 1 << 20;

pub(super) fn check_size(sql: &str) -> Result<()> {
    if sql.len() > MAX_SQL_BYTES {
        refuse!("the SQL has over 1 MiB; split it, bind long values as parameters, or append rows over HTTP");
    }
    Ok(())
}

pub(super) enum Outcome {
    Rows(Answer),
    /// With how many rows it changed, if it is one that changes rows.
    Done(Option<usize>),
}

pub(super) struct Client {
    server: Arc<Server>,
    pub(super) session: Session,
    metrics: Metrics,
    /// The warnings of its statements that it has not been sent.
    pub(super) notices: Vec<String>,
}

pub(super) fn stopping() -> Error {
    Error::new(ErrorKind::Unavailable, "the server is stopping; connect again once it is back")
}

/// Whether a statement leaves something that outlasts its session.
pub(super) fn is_write(action: &Action) -> bool {
    !action.has_rows() && !matches!(action, Action::Set(..) | Action::UseCatalog(_) | Action::UseSchema(_))
}

/// Whether a statement is undone by giving it up. Any other write runs to its end.
pub(super) fn is_cancellable(action: &Action) -> bool {
    !is_write(action) || matches!(action, Action::CreateIndex(_) | Action::Index(..))
}

impl Server {
    /// Polls `work` in the queries' turns. It leaves the runtime's thread for that, so that sockets and timers never wait for it.
    pub(super) fn in_turns<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = T> {
        // A statement's future is large, and each that awaits it would hold a copy.
        let mut work = Box::pin(work);
        let poll = move |context: &mut Context<'_>| {
            tokio::task::block_in_place(|| {
                let _turn = self.engine.turns.take();
                // Only within the runtime does DataFusion know when to yield.
                self.readers.block_on(async { work.as_mut().poll(context) })
            })
        };
        std::future::poll_fn(poll)
    }

    /// Waits until the script has run, which may yet define or replace anything.
    async fn started(&self) {
        drop(self.phase.subscribe().wait_for(|phase| *phase != Phase::Starting).await);
    }

    /// Runs `work` on the readers, for as long as it is awaited.
    pub(super) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.started().await;
        let (mut task, server) = (JoinSet::new(), Arc::clone(self));
        task.spawn_on(async move { server.in_turns(guarded(work)).await }, &self.readers);
        task.join_next().await.and_then(Result::ok).unwrap_or_else(|| Err(stopping()))
    }

    /// Runs `work` on the writers, to its end unless it `is_cancellable`.
    pub(super) async fn write<T: Send + 'static>(
        &self,
        is_cancellable: bool,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.started().await;
        let is_open = |_: &_| *self.phase.borrow() != Phase::Stopping;
        let writing = Arc::clone(&self.writing).try_read_owned().ok().filter(is_open).ok_or_else(stopping)?;
        let joined = if is_cancellable {
            drop(writing);
            let mut task = JoinSet::new();
            task.spawn_on(guarded(work), &self.writers);
            task.join_next().await.and_then(Result::ok)
        } else {
            self.writers.spawn(async move { (guarded(work).await, writing).0 }).await.ok()
        };
        joined.unwrap_or_else(|| {
            Err(Error::new(
                ErrorKind::Unavailable,
                "the server stopped during the statement, which may or may not have taken effect",
            ))
        })
    }
}

/// Runs a statement that changes something, and starts the flows that it defines or has stopped.
async fn write(session: &mut Session, server: &Server, statement: &Statement) -> Result<Outcome> {
    if matches!(statement.action, Action::Change { .. }) || session.is_direct_insert(&statement.action) {
        session.execute(statement).await?;
        session.after = session.after.max(Some(session.last_write));
        return Ok(Outcome::Done(Some(session.changed_rows)));
    }
    let outcome = session.execute(statement).await;
    session.changes.drain(..).for_each(|change| tracing::info!("a client {}", change.trim_start()));
    session.after = Some(server.engine.tables.fresh_epoch());
    outcome.and(server.engine.resume().await).map(|()| Outcome::Done(None))
}

impl Client {
    /// Its queries see its own writes, and wait for nothing else. Those without end are refused unless it `streams`.
    pub(super) fn new(server: &Arc<Server>, metrics: &Metrics, streams: bool) -> Self {
        let mut session = Session::new(&server.engine);
        (session.waits_for_flows, session.replaces_all, session.streams) = (false, false, streams);
        Self { server: Arc::clone(server), session, metrics: metrics.clone(), notices: Vec::new() }
    }

    /// The epoch that its queries wait for.
    pub(super) fn epoch(&self) -> Option<Epoch> {
        self.session.after
    }

    /// It must be called on the readers.
    pub(super) async fn run(&mut self, statement: &Statement, parameters: Vec<Parameter>) -> Result<Outcome> {
        self.session.parameters = parameters;
        let outcome = if is_write(&statement.action) {
            self.write(statement).await
        } else {
            self.read(statement).await
        };
        let label = if outcome.is_ok() { "ok" } else { "error" };
        self.metrics.labelled("outcome", label).counter(SERVER_STATEMENTS).increment(1);
        outcome
    }

    async fn read(&mut self, statement: &Statement) -> Result<Outcome> {
        self.server.started().await;
        let mut attempts = 1..PLANNING_ATTEMPTS;
        loop {
            let before = self.server.engine.catalog_version();
            let (outcome, notices) = notices::collect(self.session.execute(statement)).await;
            if outcome.is_ok() || self.server.engine.catalog_version() == before || attempts.next().is_none()
            {
                self.notices.extend(notices);
                return outcome.map(|answer| answer.map_or(Outcome::Done(None), Outcome::Rows));
            }
        }
    }

    async fn write(&mut self, statement: &Statement) -> Result<Outcome> {
        let (mut session, server, own) = (self.session.clone(), Arc::clone(&self.server), statement.clone());
        let work = async move {
            let done = notices::collect(write(&mut session, &server, &own)).await;
            Ok((done, session.after))
        };
        let ((outcome, notices), after) = self.server.write(is_cancellable(&statement.action), work).await?;
        self.session.after = after;
        self.notices.extend(notices);
        outcome
    }
}
