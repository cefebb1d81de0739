//! Words that the closing summary and `EXPLAIN WHY` share.

use tidegate_actors::rejects::{Reason, RejectCount};

/// A number with its thousands set apart.
pub(super) fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

pub(crate) fn count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// An interval of at least `millis`, in a unit that makes it a short number.
fn interval(millis: i64) -> String {
    let units = [("DAY", 86_400_000), ("HOUR", 3_600_000), ("MINUTE", 60_000), ("SECOND", 1000)];
    let (unit, size) = units.into_iter().find(|(_, size)| millis >= 4 * size).unwrap_or(units[3]);
    format!("INTERVAL '{}' {unit}", millis.unsigned_abs().div_ceil(size.unsigned_abs()))
}

/// What became of some rows of a source that has `read` rows in all and, for late ones, what would have kept them.
/// Only a source of files `is_unsorted` or not.
pub(crate) fn describe_rejects(
    RejectCount { source, reason, rows, shortfall_ms }: &RejectCount,
    read: u64,
    delay_ms: i64,
    is_unsorted: Option<bool>,
) -> (String, Option<String>) {
    let what = match reason {
        Reason::Malformed => "malformed",
        Reason::NullTime => "no event time",
        Reason::Error => "an expression failed",
        Reason::Late => {
            let read = read.max(*rows);
            let share = 100.0 * *rows as f64 / read as f64;
            let share = if share < 0.1 { "under 0.1".to_owned() } else { format!("{share:.1}") };
            let cause = match is_unsorted {
                Some(true) => "They arrived after files with later times were read. ",
                Some(false) => {
                    "If its files are not in time order, set 'scan.order' = 'unsorted' on the table. "
                }
                None => "",
            };
            return (
                format!(
                    "{} of {} ({share}%) of `{source}` came late, and missed a window that had closed.",
                    grouped(*rows),
                    count(read, "row"),
                ),
                Some(format!(
                    "{cause}A WATERMARK delay of {} would have kept them.",
                    interval(delay_ms.saturating_add(*shortfall_ms))
                )),
            );
        }
    };
    (format!("{} of `{source}` set aside: {what}.", count(*rows, "row")), None)
}
