//! A session's settings, which `SET` changes.

use crate::catalog::Options;
use crate::connector::options::{Reader, parse_duration};
use crate::error::{Result, did_you_mean, refuse};

const MAX_REJECTED_ROWS: &str = "rejected-rows.max";
const TIME_ZONE: &str = "table.local-time-zone";

/// Flink's settings that change results, by how they start.
const FLINK_SEMANTICS: [&str; 4] = [
    "table.exec.emit.",
    "table.exec.legacy-cast-behaviour",
    "table.exec.sink.not-null-enforcer",
    "table.exec.sink.type-length-enforcer",
];
/// The others only tune Flink.
const FLINK_TUNING: [&str; 11] = [
    "execution.",
    "jobmanager.",
    "parallelism.",
    "pipeline.",
    "restart-strategy",
    "sql-client.",
    "state.",
    "table.dml-sync",
    "table.exec.",
    "table.optimizer.",
    "taskmanager.",
];

/// Sets `name` in `settings`, or resets it if there is no `value`.
pub(super) fn set(settings: &mut Options, name: &str, value: Option<&str>) -> Result<()> {
    let starts_with_any = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let Some(value) = value else {
        settings.remove(name);
        return Ok(());
    };
    match name {
        MAX_REJECTED_ROWS => {
            let setting = Options::from([(name.to_owned(), value.to_owned())]);
            max_rejected_rows(&setting)?;
            settings.extend(setting);
        }
        TIME_ZONE if ["UTC", "Etc/UTC", "GMT", "GMT+00:00", "+00:00", "Z"].contains(&value) => {}
        TIME_ZONE => refuse!(
            "'{name}' can only be 'UTC' so far; a window takes an offset as its last argument, which serves a zone with no daylight saving"
        ),
        "table.exec.state.ttl" | "table.exec.source.idle-timeout"
            if parse_duration(value).is_ok_and(|duration| duration.is_zero()) => {}
        "table.exec.state.ttl" => refuse!("'{name}' is not supported yet; bound the state with a window"),
        "table.exec.source.idle-timeout" => refuse!(
            "'{name}' is not supported yet; remove it: a file that is read to its end holds no other file back"
        ),
        "execution.runtime-mode" if !value.eq_ignore_ascii_case("streaming") => {
            refuse!(
                "every job runs as a stream; for a batch job's answer, in which no row is late, set 'scan.order' = 'unsorted' on its tables"
            )
        }
        _ if starts_with_any(&FLINK_SEMANTICS) => {
            refuse!("'{name}' changes results in Flink, and is not supported; remove it")
        }
        _ if starts_with_any(&FLINK_TUNING) => {
            tracing::warn!("the setting '{name}' only tunes Flink, and is ignored")
        }
        _ => refuse!("there is no setting '{name}'{}", did_you_mean(name, [MAX_REJECTED_ROWS, TIME_ZONE])),
    }
    Ok(())
}

/// How many rejected rows a flow keeps.
pub(super) fn max_rejected_rows(settings: &Options) -> Result<usize> {
    Ok(Reader(settings).number::<u32>(MAX_REJECTED_ROWS)?.unwrap_or(10_000) as usize)
}
