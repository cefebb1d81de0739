//! PostgreSQL's own settings, as far as drivers set and ask for them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Postgres;
use super::wire::{Fault, Reply};
use crate::connector::options::parse_duration;
use crate::engine::Session;
use crate::server::client::Client;
use crate::sql::Name;

/// The release of PostgreSQL whose catalog clients find here.
pub(super) const VERSION: &str = concat!("16.0 (Tidegate ", env!("CARGO_PKG_VERSION"), ")");

/// These have one value, which clients are told when they connect.
const ANNOUNCED: [(&str, &str); 8] = [
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("integer_datetimes", "on"),
    ("IntervalStyle", "postgres"),
    ("server_encoding", "UTF8"),
    ("server_version", VERSION),
    ("standard_conforming_strings", "on"),
    ("TimeZone", "UTC"),
];
/// These have one value too.
const FIXED: [(&str, &str); 5] = [
    ("default_transaction_isolation", "read committed"),
    ("max_identifier_length", "63"),
    ("server_version_num", "160000"),
    ("transaction_isolation", "read committed"),
    ("transaction_read_only", "off"),
];
/// These take any value. Only the last two have an effect.
const FREE: [(&str, &str); 8] = [
    ("application_name", ""),
    ("client_min_messages", "notice"),
    ("extra_float_digits", "1"),
    ("idle_in_transaction_session_timeout", "0"),
    ("jit", "off"),
    ("lock_timeout", "0"),
    ("search_path", "public"),
    ("statement_timeout", "0"),
];

pub(super) fn announced() -> impl Iterator<Item = (&'static str, &'static str)> {
    ANNOUNCED.into_iter()
}

/// The value that a setting starts with, if there is such a setting.
pub(super) fn default(name: &str) -> Option<&'static str> {
    announced()
        .chain(FIXED)
        .chain(FREE)
        .find(|(known, _)| known.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

/// How a session starts, and what a reset brings it back to.
pub(super) struct Opening {
    catalog: String,
    schema: String,
    pub(super) settings: Settings,
}

impl Opening {
    /// It takes the settings among a client's `parameters`, and the `-c name=value` in their `options`.
    pub(super) fn new(
        postgres: &Postgres,
        catalog: String,
        parameters: &BTreeMap<String, String>,
    ) -> Reply<Self> {
        let (mut session, mut settings) = (Session::new(&postgres.server.engine), Settings::default());
        session.catalog = catalog;
        for (name, value) in parameters.iter().filter(|(name, _)| FREE.iter().any(|(free, _)| free == name)) {
            settings.set(&mut session, name, Some(value))?;
        }
        for option in parameters
            .get("options")
            .into_iter()
            .flat_map(|options| options.split_whitespace())
            .filter(|word| *word != "-c")
        {
            let Some((name, value)) =
                option.trim_start_matches("-c").trim_start_matches("--").split_once('=')
            else {
                return Err(Fault::fatal(
                    "42601",
                    format!("expected -c name=value among the options, found `{option}`"),
                ));
            };
            settings.set(&mut session, &name.to_lowercase().replace('-', "_"), Some(value))?;
        }
        Ok(Self { catalog: session.catalog, schema: session.schema, settings })
    }

    pub(super) fn client(&self, postgres: &Postgres) -> Client {
        let mut client = Client::new(&postgres.server, &postgres.metrics, true);
        (client.session.catalog, client.session.schema) = (self.catalog.clone(), self.schema.clone());
        client
    }
}

/// One session's. Names are in lower case.
#[derive(Clone, Default)]
pub(super) struct Settings {
    values: BTreeMap<String, String>,
    pub(super) timeout: Option<Duration>,
}

impl Settings {
    /// `schema` is the session's.
    pub(super) fn get<'a>(&'a self, name: &str, schema: &'a str) -> Option<&'a str> {
        if name == "search_path" {
            Some(schema)
        } else {
            self.values.get(name).map(String::as_str).or(default(name))
        }
    }

    pub(super) fn set(&mut self, session: &mut Session, name: &str, value: Option<&str>) -> Reply {
        let Some(start) = default(name) else {
            let message = format!(
                "there is no setting {name}; Tidegate's own are quoted, as in SET 'table.exec.state.ttl' = '1 h'"
            );
            return Err(Fault::error("42704", message));
        };
        let value = value.unwrap_or(start);
        if !FREE.iter().any(|(free, _)| *free == name) {
            let plain = |text: &str| text.to_lowercase().replace(['-', ' '], "");
            let is_same =
                plain(start) == plain(value) || (name == "datestyle" && plain(value).starts_with("iso"));
            let other_way =
                if name == "timezone" { ". For windows and casts, SET 'table.local-time-zone'" } else { "" };
            return is_same
                .then_some(())
                .ok_or_else(|| Fault::error("55P02", format!("{name} is always {start}{other_way}")));
        } else if name == "search_path" {
            let mut schemas = value.split(',').map(|schema| schema.trim().trim_matches('"'));
            let schema =
                schemas.find(|schema| !["$user", "pg_catalog", ""].contains(schema)).unwrap_or(start);
            session.schema = session.existing_schema(&Name(vec![schema.to_owned()]))?.1;
        } else if name == "statement_timeout" {
            let timeout = value.parse().map(Duration::from_millis).or_else(|_| parse_duration(value));
            let timeout = timeout.map_err(|_| {
                Fault::error("22023", "statement_timeout takes milliseconds, or a time such as '5s'")
            })?;
            self.timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        }
        self.values.insert(name.to_owned(), value.to_owned());
        Ok(())
    }
}
