//! Reading `WITH` options and settings.

use std::str::FromStr;
use std::time::Duration;

use super::secrets;
use crate::catalog::Options;
use crate::error::{Error, Result, did_you_mean, refuse};

/// The options of every source.
pub(super) const SOURCE: [&str; 5] =
    ["on-error", "on-late", "scan.order", "scan.watermark.idle-timeout", "watermark.max-future"];

/// An option of every table.
pub(super) const LOOKUP_CACHE: &str = "lookup.cache";

/// Options that only tune Flink, by how they start.
const FLINK_TUNING: [&str; 14] = [
    "lookup.",
    "sink.buffer-flush.",
    "sink.max-retries",
    "sink.partitioner",
    "sink.parallelism",
    "sink.partition-commit.",
    "partition.time-extractor.",
    "scan.parallelism",
    "sink.shuffle-by-partition",
    "sink.rolling-policy.check-interval",
    "auto-compaction",
    "compaction.",
    "scan.watermark.emit",
    "scan.watermark.alignment",
];

/// How the names end of Flink's options that would change a result unless they are 'false', and what to do in their place.
const UNSUPPORTED: [(&str, &str); 2] = [
    (".ignore-parse-errors", "use 'on-error' = 'reject', which keeps a record of what it sets aside"),
    ("json.fail-on-missing-field", "declare the columns NOT NULL"),
];

/// The longest duration that an option takes, so that adding one to a time cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(1000 * 365 * 86_400);

/// Whether an option may change while flows hold state that was built under it: it says where the
/// data is, what to do about errors, or how to tune. All others are part of a table's definition.
pub(crate) fn may_change(name: &str) -> bool {
    [
        "path",
        "on-error",
        "encoding",
        "parquet.compression",
        "url",
        "username",
        "password",
        "driver",
        "table-name",
        "connection.max-retry-timeout",
        "scan.topic-partition-discovery.interval",
        "on-lost-offsets",
        "on-late",
        "source.monitor-interval",
        "rows-per-second",
        "print-identifier",
        "log.retention",
        "log.max-size",
    ]
    .contains(&name)
        || ["sink.", "properties.", "wal.properties."].iter().any(|start| name.starts_with(start))
        || is_flink_tuning(name)
}

fn is_flink_tuning(name: &str) -> bool {
    FLINK_TUNING.iter().any(|start| name.starts_with(start))
}

/// A duration such as `1s`, `5 min` or `100ms`.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = humantime::parse_duration(text).ok().filter(|&duration| duration <= MAX_DURATION);
    parsed.ok_or_else(|| "expected a duration with a unit, such as '100ms', '5s' or '1 min'".to_owned())
}

/// A size such as `256MiB`. As in Flink, `MB` also counts in powers of 1024.
pub(crate) fn parse_size(text: &str) -> Result<u64, String> {
    parse_size::Config::new()
        .with_binary()
        .parse_size(text)
        .map_err(|_| "expected a size, such as '256MiB'".to_owned())
}

/// Typed access to options, with errors that name the option.
pub(crate) struct Reader<'a>(pub(crate) &'a Options);

impl Reader<'_> {
    /// Refuses an option that is not `known`, and returns those that are ignored. A known name that ends in `*` is a prefix.
    pub(super) fn check_names(&self, known: &[&str]) -> Result<Vec<String>> {
        let mut ignored = Vec::new();
        let is_known = |name: &str| {
            let covers = |known: &&str| {
                known.strip_suffix('*').map_or(*known == name, |start| name.starts_with(start))
            };
            ["connector", LOOKUP_CACHE].iter().chain(known).any(covers)
        };
        for (name, value) in self.0.iter().filter(|(name, _)| !is_known(name)) {
            if let Some((_, instead)) = UNSUPPORTED.iter().find(|(end, _)| name.ends_with(end)) {
                if value == "false" {
                    continue;
                }
                refuse!("the option '{name}' is not supported; {instead}");
            } else if !is_flink_tuning(name) {
                let near = Some(did_you_mean(name, known)).filter(|near| !near.is_empty());
                refuse!(
                    "there is no option '{name}'{}",
                    near.unwrap_or_else(|| format!(
                        "; this connector has: {}",
                        [&["connector"], known].concat().join(", ")
                    ))
                );
            }
            ignored.push(name.clone());
        }
        Ok(ignored)
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(crate) fn parsed<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let invalid = |value: &str, why| match secrets::shown(name, value) == value {
            true => Error::invalid(format!("'{name}' = '{value}': {why}")),
            // In a value that does not parse, it is not known where the secret ends.
            false => Error::invalid(format!("'{name}': {why}")),
        };
        match self.text(name).map(|value| (value, parse(value))) {
            // Its variable is not set, which is reported when the table is used.
            Some((value, Err(_))) if secrets::has_variable(value) && self.0.contains_key("connector") => {
                Ok(None)
            }
            parsed => parsed.map(|(value, parsed)| parsed.map_err(|why| invalid(value, why))).transpose(),
        }
    }

    pub(crate) fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.parsed(name, |value| value.trim().parse().map_err(|_| "expected a number in range".to_owned()))
    }

    pub(crate) fn duration(&self, name: &str) -> Result<Option<Duration>> {
        self.parsed(name, parse_duration)
    }

    /// Whether an option with two values has the value `yes`. `no` is its default.
    pub(crate) fn is(&self, name: &str, yes: &str, no: &str) -> Result<bool> {
        let parse = |value: &str| {
            if value == yes || value == no {
                Ok(value == yes)
            } else {
                Err(format!("expected '{no}' or '{yes}'"))
            }
        };
        Ok(self.parsed(name, parse)?.unwrap_or(false))
    }
}
