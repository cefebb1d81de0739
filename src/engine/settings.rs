//! A session's settings, which `SET` changes.

use tidegate_actors::operator::time::Zone;

use crate::catalog::Options;
use crate::connector::options::Reader;
use crate::error::{Result, did_you_mean, refuse};
use crate::sql::Semantics;

const MAX_REJECTED_ROWS: &str = "rejected-rows.max";
const ON_MISMATCH: &str = "flow.on-mismatch";
const TIME_ZONE: &str = "table.local-time-zone";
const TTL: &str = "table.exec.state.ttl";
const IDLE_TIMEOUT: &str = "table.exec.source.idle-timeout";
/// The last three are part of a flow's definition.
const OWN: [&str; 5] = [MAX_REJECTED_ROWS, ON_MISMATCH, TIME_ZONE, TTL, IDLE_TIMEOUT];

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
        TTL | IDLE_TIMEOUT if value == "0" => drop(settings.remove(name)),
        _ if OWN.contains(&name) => {
            let setting = Options::from([(name.to_owned(), value.to_owned())]);
            max_rejected_rows(&setting).and(resets_state(&setting)).and(semantics(&setting))?;
            settings.extend(setting);
        }
        "execution.runtime-mode" if !value.eq_ignore_ascii_case("streaming") => {
            refuse!(
                "every job runs as a stream; for a batch job's answer, in which no row is late, set 'scan.order' = 'unsorted' on its tables"
            )
        }
        _ if starts_with_any(&FLINK_SEMANTICS) => {
            refuse!("'{name}' changes results in Flink, and is not supported; remove it")
        }
        _ if OWN.iter().any(|own| strsim::damerau_levenshtein(own, name) <= 2) => {
            refuse!("there is no setting '{name}'{}", did_you_mean(name, OWN))
        }
        _ if starts_with_any(&FLINK_TUNING) => {
            tracing::warn!("the setting '{name}' only tunes Flink, and is ignored")
        }
        _ => refuse!("there is no setting '{name}'{}", did_you_mean(name, OWN)),
    }
    Ok(())
}

/// How many rejected rows a flow keeps.
pub(super) fn max_rejected_rows(settings: &Options) -> Result<usize> {
    Ok(Reader(settings).number::<u32>(MAX_REJECTED_ROWS)?.unwrap_or(10_000) as usize)
}

/// Whether a replaced flow may lose the state that does not fit.
pub(super) fn resets_state(settings: &Options) -> Result<bool> {
    Reader(settings).is(ON_MISMATCH, "reset-state", "fail")
}

/// `settings`, with what `other` says of state that does not fit.
pub(super) fn with_mismatch_of(settings: &Options, other: &Options) -> Options {
    let own = settings.iter().filter(|(name, _)| *name != ON_MISMATCH);
    own.chain(other.get_key_value(ON_MISMATCH)).map(|(name, value)| (name.clone(), value.clone())).collect()
}

pub(super) fn semantics(settings: &Options) -> Result<Semantics> {
    let duration =
        |name| Ok::<_, crate::Error>(Reader(settings).duration(name)?.filter(|duration| !duration.is_zero()));
    let zone = match settings
        .get(TIME_ZONE)
        .filter(|name| !["UTC", "Etc/UTC", "GMT", "GMT+00:00", "+00:00", "Z"].contains(&name.as_str()))
    {
        Some(name) if let Some(zone) = Zone::named(name) => Some((name.clone(), zone)),
        Some(name) => refuse!(
            "'{TIME_ZONE}' = '{name}': there is no such zone; name one such as 'Europe/Berlin', or an offset such as '+02:00'"
        ),
        None => None,
    };
    Ok(Semantics {
        zone,
        ttl_ms: duration(TTL)?.map(|ttl| ttl.as_millis() as i64),
        idle_timeout: duration(IDLE_TIMEOUT)?,
    })
}

/// How the settings that alter results differ, if they do.
pub(super) fn difference(stored: &Options, wanted: &Options) -> Option<String> {
    let (was, is) = (semantics(stored).ok()?, semantics(wanted).ok()?);
    let differs = [
        was.zone.map(|zone| zone.0) != is.zone.map(|zone| zone.0),
        was.ttl_ms != is.ttl_ms,
        was.idle_timeout != is.idle_timeout,
    ];
    let (name, _) = [TIME_ZONE, TTL, IDLE_TIMEOUT].into_iter().zip(differs).find(|&(_, differs)| differs)?;
    let value = |settings: &Options| {
        settings.get(name).map_or_else(|| "not set".to_owned(), |value| format!("'{value}'"))
    };
    Some(format!("its setting '{name}' is {}, and here it is {}", value(stored), value(wanted)))
}
