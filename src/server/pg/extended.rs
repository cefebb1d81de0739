//! The extended protocol: statements that are prepared, bound to parameters, described and run in parts.

use std::sync::{Arc, OnceLock};

use pgwire::api::Type;
use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, Close, CloseComplete, Describe, Execute, Parse, ParseComplete,
    TARGET_TYPE_BYTE_STATEMENT,
};
use pgwire::messages::response::EmptyQueryResponse;

use super::catalog::Asker;
use super::command::{self, Command, Parsed};
use super::connection::Connection;
use super::portal::{Progress, is_binary};
use super::wire::{Fault, PROTOCOL_VIOLATION, Reply};
use super::{decode, encode};
use crate::sql::Parameter;

const MAX_PREPARED: usize = 4096;
const MAX_PREPARED_BYTES: usize = 4 << 20;
/// Each may hold a scan open.
const MAX_PORTALS: usize = 8;

pub(super) struct Prepared {
    /// Absent if the text is empty.
    parsed: Option<Parsed>,
    parameters: Vec<Type>,
    /// The types of its columns, once the client has been told them. It decodes by those from then on.
    described: OnceLock<Vec<Type>>,
}

pub(super) struct Portal {
    statement: Arc<Prepared>,
    parameters: Vec<Parameter>,
    formats: Vec<i16>,
    progress: Option<Progress>,
}

fn has_rows(parsed: &Parsed) -> bool {
    match &parsed.command {
        Command::Own(statement) => statement.action.has_rows(),
        other => matches!(other, Command::Catalog(_) | Command::Show(_)),
    }
}

impl Connection<'_> {
    fn statement(&self, name: Option<String>) -> Reply<Arc<Prepared>> {
        let name = name.unwrap_or_default();
        self.prepared
            .get(&name)
            .cloned()
            .ok_or_else(|| Fault::error("26000", format!("there is no prepared statement `{name}`")))
    }

    /// It is out of the session until it is put back, so an error ends it.
    fn take_portal(&mut self, name: Option<String>) -> Reply<(String, Portal)> {
        let name = name.unwrap_or_default();
        self.portals
            .remove_entry(&name)
            .ok_or_else(|| Fault::error("34000", format!("there is no portal `{name}`")))
    }

    pub(super) async fn parse(&mut self, Parse { name, query, type_oids, .. }: Parse) -> Reply {
        let name = name.unwrap_or_default();
        self.prepared.remove(&name);
        let held: usize =
            self.prepared.values().flat_map(|statement| &statement.parsed).map(Parsed::size_bytes).sum();
        if self.prepared.len() >= MAX_PREPARED || held > MAX_PREPARED_BYTES {
            return Err(Fault::error(
                "53400",
                "the session has too many prepared statements; DEALLOCATE some",
            ));
        }
        let mut statements = command::parse(&query, &self.client.session)?;
        if statements.len() > 1 {
            return Err(Fault::error("42601", "a prepared statement is one statement; send each apart"));
        }
        let (parsed, session) = (statements.pop(), &self.client.session);
        let inferred = match parsed.as_ref().map(|parsed| &parsed.command) {
            Some(Command::Own(statement) | Command::Copy(statement)) => {
                session.parameter_types(&statement.action)
            }
            Some(Command::Catalog(query)) => {
                let asker = Asker { engine: &self.postgres.server.engine, session, settings: &self.settings };
                self.postgres.catalogs.parameter_types(&asker, query).await
            }
            _ => Vec::new(),
        };
        let parameter = |place: usize| {
            let given = type_oids
                .get(place)
                .copied()
                .and_then(Type::from_oid)
                .filter(|given| *given != Type::UNKNOWN);
            given
                .or_else(|| Some(encode::type_of(&inferred.get(place)?.as_ref()?.arrow())))
                .unwrap_or(Type::TEXT)
        };
        let parameters = (0..inferred.len().max(type_oids.len())).map(parameter).collect();
        self.prepared.insert(name, Arc::new(Prepared { parsed, parameters, described: OnceLock::new() }));
        self.wire.send(Backend::ParseComplete(ParseComplete::new())).await
    }

    pub(super) async fn bind(&mut self, bind: Bind) -> Reply {
        let (name, statement) = (bind.portal_name.unwrap_or_default(), self.statement(bind.statement_name)?);
        let (given, wanted) = (bind.parameters.len(), statement.parameters.len());
        self.portals.remove(&name);
        if given != wanted {
            return Err(Fault::error(
                PROTOCOL_VIOLATION,
                format!("{given} values are bound, and the statement has {wanted} parameters"),
            ));
        } else if self.portals.len() >= MAX_PORTALS {
            return Err(Fault::error(
                "53400",
                format!("the session has {MAX_PORTALS} open portals; close one"),
            ));
        }
        let mut parameters = Vec::new();
        for (place, (value, own)) in bind.parameters.iter().zip(&statement.parameters).enumerate() {
            let value = decode::parameter(
                value.as_deref(),
                own,
                is_binary(&bind.parameter_format_codes, place, given)?,
            );
            parameters.push(value.map_err(|why| {
                Fault::error("22P02", format!("the parameter ${}, of the type {own}, {why}", place + 1))
            })?);
        }
        self.portals.insert(
            name,
            Portal { statement, parameters, formats: bind.result_column_format_codes, progress: None },
        );
        self.wire.send(Backend::BindComplete(BindComplete::new())).await
    }

    /// Starts a portal's command, unless that was done.
    async fn open<'p>(&mut self, portal: &'p mut Portal, parsed: &Parsed) -> Reply<&'p mut Progress> {
        let progress = match portal.progress.take() {
            Some(progress) => progress,
            None => self.start(parsed, std::mem::take(&mut portal.parameters), &portal.formats).await?,
        };
        if portal
            .statement
            .described
            .get()
            .is_some_and(|described| progress.types().is_some_and(|types| types != described))
        {
            return Err(Fault::error(
                "0A000",
                "the columns of the prepared statement have changed; prepare it again",
            ));
        }
        Ok(portal.progress.insert(progress))
    }

    pub(super) async fn describe(&mut self, Describe { target_type, name, .. }: Describe) -> Reply {
        let mut description = None;
        if target_type == TARGET_TYPE_BYTE_STATEMENT {
            let statement = self.statement(name)?;
            if let Some(parsed) = statement.parsed.as_ref().filter(|parsed| has_rows(parsed)) {
                // No row is read until one is asked for, and this asks for none.
                let (samples, after) = (
                    statement.parameters.iter().map(decode::null).collect(),
                    self.client.session.after.take(),
                );
                let progress = self.start(parsed, samples, &[]).await;
                self.client.session.after = after;
                let progress = progress?;
                statement.described.get_or_init(|| progress.types().unwrap_or_default().to_vec());
                description = progress.description();
            }
            let types = statement.parameters.iter().map(Type::oid).collect();
            self.wire.send(Backend::ParameterDescription(ParameterDescription::new(types))).await?;
        } else {
            let (name, mut portal) = self.take_portal(name)?;
            if let Some(parsed) =
                Arc::clone(&portal.statement).parsed.as_ref().filter(|parsed| has_rows(parsed))
            {
                description = self.open(&mut portal, parsed).await?.description();
            }
            self.portals.insert(name, portal);
        }
        self.wire.send(description.unwrap_or(Backend::NoData(NoData::new()))).await
    }

    pub(super) async fn execute(&mut self, Execute { name, max_rows, .. }: Execute) -> Reply {
        let (name, mut portal) = self.take_portal(name)?;
        match &Arc::clone(&portal.statement).parsed {
            Some(parsed) => {
                let most = usize::try_from(max_rows).ok().filter(|&most| most > 0).unwrap_or(usize::MAX);
                self.wire.begin_statement(self.settings.timeout);
                self.open(&mut portal, parsed).await?.send(&mut self.wire, parsed, most).await?
            }
            None => self.wire.send(Backend::EmptyQueryResponse(EmptyQueryResponse::new())).await?,
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    pub(super) async fn close(&mut self, Close { target_type, name, .. }: Close) -> Reply {
        match target_type {
            TARGET_TYPE_BYTE_STATEMENT => drop(self.prepared.remove(&name.unwrap_or_default())),
            _ => drop(self.portals.remove(&name.unwrap_or_default())),
        }
        self.wire.send(Backend::CloseComplete(CloseComplete::new())).await
    }
}
