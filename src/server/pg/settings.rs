//! PostgreSQL's own settings, as far as drivers set and ask for them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::wire::{Fault, Reply};
use crate::connector::options::parse_duration;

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

/// One session's. Names are in lower case.
#[derive(Default)]
pub(super) struct Settings {
    values: BTreeMap<String, String>,
    pub(super) timeout: Option<Duration>,
}

impl Settings {
    pub(super) fn get(&self, name: &str) -> &str {
        self.values.get(name).map(String::as_str).or(default(name)).unwrap_or_default()
    }

    pub(super) fn set(&mut self, name: &str, value: Option<&str>) -> Reply {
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
