//! One session: its messages in turn, simple queries, and what each command does.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::StringArray;
use pgwire::messages::response::{EmptyQueryResponse, ReadyForQuery, TransactionStatus};
use pgwire::messages::{PgWireBackendMessage as Backend, PgWireFrontendMessage as Frontend};
use tidegate_actors::message::Chunk;

use super::Postgres;
use super::catalog::Asker;
use super::command::{self, Command, Parsed};
use super::extended::{Portal, Prepared};
use super::portal::{Cursor, Progress};
use super::settings::{Opening, Settings};
use super::wire::{Fault, PROTOCOL_VIOLATION, Reply, TOO_LARGE, Wire, report};
use crate::engine::{Answer, count, guarded};
use crate::error::Error;
use crate::server::client::{Client, Outcome, is_cancellable, is_write};
use crate::server::listen::Refusal;
use crate::sql::{Action, Parameter, Statement};

pub(super) struct Connection<'a> {
    pub(super) postgres: &'a Postgres,
    pub(super) wire: Wire,
    pub(super) client: Client,
    opening: Opening,
    pub(super) settings: Settings,
    pub(super) prepared: HashMap<String, Arc<Prepared>>,
    pub(super) portals: HashMap<String, Portal>,
    /// Between `BEGIN` and its end, how many writes were made. Each has committed.
    transaction: Option<u64>,
}

impl<'a> Connection<'a> {
    pub(super) fn new(postgres: &'a Postgres, wire: Wire, opening: Opening) -> Self {
        let (client, settings, (prepared, portals)) =
            (opening.client(postgres), opening.settings.clone(), Default::default());
        Self { postgres, wire, client, opening, settings, prepared, portals, transaction: None }
    }

    pub(super) async fn run(mut self) {
        if let Err(Fault::Fatal(report) | Fault::Error(report)) = self.converse().await {
            if report.code == TOO_LARGE {
                Refusal::Size.counter(&self.postgres.metrics).increment(1);
            }
            drop(self.wire.send(Backend::ErrorResponse((*report).into())).await);
        }
        drop(self.wire.flush().await);
    }

    async fn converse(&mut self) -> Reply {
        // After an error in the extended protocol, all up to the next `Sync` is skipped.
        let mut skips = false;
        loop {
            let message = self.wire.receive().await?;
            let ends_round =
                matches!(message, Frontend::Sync(_)) || (!skips && matches!(message, Frontend::Query(_)));
            let outcome = match message {
                Frontend::Terminate(_) => return Ok(()),
                Frontend::Sync(_) => Ok(()),
                _ if skips => Ok(()),
                message => self
                    .postgres
                    .server
                    .in_turns(guarded(async { Ok(self.handle(message).await) }))
                    .await
                    .unwrap_or_else(|panic| Err(panic.into())),
            };
            match outcome {
                Err(Fault::Error(report)) => {
                    self.wire.send(Backend::ErrorResponse((*report).into())).await?;
                    self.wire.flush().await?;
                    skips = true;
                }
                other => other?,
            }
            if ends_round {
                skips = false;
                self.portals.retain(|_, _| self.transaction.is_some());
                let status =
                    self.transaction.map_or(TransactionStatus::Idle, |_| TransactionStatus::Transaction);
                self.wire.send(Backend::ReadyForQuery(ReadyForQuery::new(status))).await?;
                self.wire.flush().await?;
            }
        }
    }

    async fn handle(&mut self, message: Frontend) -> Reply {
        match message {
            Frontend::Query(query) => self.simple_query(&query.query).await,
            Frontend::Parse(parse) => self.parse(parse).await,
            Frontend::Bind(bind) => self.bind(bind).await,
            Frontend::Describe(describe) => self.describe(describe).await,
            Frontend::Execute(execute) => self.execute(execute).await,
            Frontend::Close(close) => self.close(close).await,
            Frontend::Flush(_) => self.wire.flush().await,
            _ => Err(Fault::fatal(PROTOCOL_VIOLATION, "the message is out of place")),
        }
    }

    async fn simple_query(&mut self, sql: &str) -> Reply {
        let statements = command::parse(sql, &self.client.session)?;
        if statements.is_empty() {
            self.wire.send(Backend::EmptyQueryResponse(EmptyQueryResponse::new())).await?;
        }
        for parsed in &statements {
            let mut progress = self.start(parsed, Vec::new(), &[]).await?;
            if let Some(description) = progress.description() {
                self.wire.send(description).await?;
            }
            progress.send(&mut self.wire, parsed, usize::MAX).await?;
        }
        Ok(())
    }

    async fn run_own(
        &mut self,
        statement: &Statement,
        parameters: Vec<Parameter>,
    ) -> Reply<crate::Result<Outcome>> {
        let run = self.client.run(statement, parameters);
        let outcome = if is_cancellable(&statement.action) { self.wire.wait(run).await? } else { run.await };
        if let (Some(writes), Ok(_)) = (&mut self.transaction, &outcome) {
            *writes += u64::from(is_write(&statement.action));
        }
        for notice in std::mem::take(&mut self.client.notices) {
            self.wire.send(Backend::NoticeResponse(report("WARNING", "01000", notice).into())).await?;
        }
        Ok(outcome)
    }

    /// Runs a command up to its rows, if it has any. Each of their columns is binary if `formats` says so.
    pub(super) async fn start(
        &mut self,
        parsed: &Parsed,
        parameters: Vec<Parameter>,
        formats: &[i16],
    ) -> Reply<Progress> {
        self.wire.begin_statement(self.settings.timeout);
        let answer = match &parsed.command {
            Command::Own(statement) | Command::Copy(statement) => {
                match self.run_own(statement, parameters).await?.map_err(|error| parsed.blame(error))? {
                    Outcome::Rows(answer) => answer,
                    Outcome::Done(None) => return Ok(Progress::Done(parsed.tag.clone())),
                    Outcome::Done(Some(rows)) if matches!(statement.action, Action::Insert(_)) => {
                        return Ok(Progress::Done(format!("INSERT 0 {rows}")));
                    }
                    Outcome::Done(Some(rows)) => return Ok(Progress::Done(format!("{} {rows}", parsed.tag))),
                }
            }
            Command::Catalog(query) => {
                let asker = Asker {
                    engine: &self.postgres.server.engine,
                    session: &self.client.session,
                    settings: &self.settings,
                };
                self.wire.wait(self.postgres.catalogs.query(&asker, query, &parameters)).await??
            }
            Command::Show(name) => {
                let value = self.settings.get(name, &self.client.session.schema);
                let row =
                    Chunk::new(vec![Arc::new(StringArray::from(vec![value]))], 1).map_err(Error::from)?;
                Answer::ready(vec![name.clone()], row)
            }
            other => return self.keep_house(other).map(|()| Progress::Done(parsed.tag.clone())),
        };
        Cursor::new(answer, formats, matches!(parsed.command, Command::Copy(_)))
            .map(|cursor| Progress::Rows(Box::new(cursor)))
    }

    fn keep_house(&mut self, command: &Command) -> Reply {
        match command {
            Command::Begin => self.transaction = self.transaction.or(Some(0)),
            Command::Commit => self.transaction = None,
            Command::Rollback if let Some(writes @ 1..) = self.transaction.take() => {
                let message = format!(
                    "each statement commits on its own, so ROLLBACK cannot undo the {} since BEGIN",
                    count(writes, "change")
                );
                return Err(Fault::error("0A000", message));
            }
            Command::Set(name, value) => {
                self.settings.set(&mut self.client.session, name, value.as_deref())?
            }
            Command::Deallocate(name) => {
                self.prepared.retain(|own, _| name.as_ref().is_some_and(|name| name != own))
            }
            &Command::Reset(discards) => {
                let after = self.client.epoch();
                (self.client, self.settings) =
                    (self.opening.client(self.postgres), self.opening.settings.clone());
                self.client.session.after = after;
                self.prepared.retain(|_, _| !discards);
            }
            _ => {}
        }
        Ok(())
    }
}
