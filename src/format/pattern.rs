//! Java's date patterns, such as `dd/MM/yyyy HH:mm`, which Flink uses. They are translated to chrono's.

use std::fmt::Write;

use chrono::format::{Item, Numeric, Parsed, StrftimeItems};
use chrono::{DateTime, NaiveTime};

use super::time::Instant;

/// A compiled pattern.
#[derive(Debug, Clone)]
pub(crate) struct Pattern {
    items: Vec<Item<'static>>,
    /// The same, where an offset may have any spelling.
    to_read: Vec<Item<'static>>,
    /// The seconds in its finest field, or 0 if it shows fractions. Times within one such step look alike.
    pub(crate) step_seconds: i64,
}

/// The chrono field for a run of `count` of one letter, and the seconds in its unit.
fn field(letter: char, count: usize) -> Option<(&'static str, i64)> {
    const DAY: i64 = 86_400;
    let padded = |short, long| if count == 1 { short } else { long };
    Some(match (letter, count) {
        ('y' | 'u', 2) => ("%y", DAY),
        ('y' | 'u', _) => ("%Y", DAY),
        ('M', 1 | 2) => (padded("%-m", "%m"), DAY),
        ('M', 3) => ("%b", DAY),
        ('M', 4) => ("%B", DAY),
        ('d', 1 | 2) => (padded("%-d", "%d"), DAY),
        ('D', 1 | 3) => (padded("%-j", "%j"), DAY),
        ('E', 1..=3) => ("%a", DAY),
        ('E', 4) => ("%A", DAY),
        ('a', 1) => ("%p", 3600),
        ('H', 1 | 2) => (padded("%-H", "%H"), 3600),
        ('h', 1 | 2) => (padded("%-I", "%I"), 3600),
        ('m', 1 | 2) => (padded("%-M", "%M"), 60),
        ('s', 1 | 2) => (padded("%-S", "%S"), 1),
        ('S', 3) => ("%3f", 0),
        ('S', 6) => ("%6f", 0),
        ('S', 9) => ("%9f", 0),
        ('X' | 'x', 1) => ("%:::z", DAY),
        ('X' | 'x', 3) => ("%:z", DAY),
        ('Z', 1..=3) | ('X' | 'x', 2) => ("%z", DAY),
        _ => return None,
    })
}

impl Pattern {
    pub(crate) fn parse(pattern: &str) -> Result<Self, String> {
        let (mut translated, mut step_seconds, mut quoted) = (String::new(), i64::MAX, false);
        let mut chars = pattern.chars().peekable();
        while let Some(next) = chars.next() {
            match next {
                '\'' if chars.next_if_eq(&'\'').is_some() => translated.push('\''),
                '\'' => quoted = !quoted,
                '[' | ']' if !quoted => {
                    return Err(format!(
                        "the pattern '{pattern}' has an optional part, which is not supported"
                    ));
                }
                '%' => translated.push_str("%%"),
                letter if letter.is_ascii_alphabetic() && !quoted => {
                    let count = 1 + std::iter::from_fn(|| chars.next_if_eq(&letter)).count();
                    let unknown = || {
                        format!(
                            "the pattern '{pattern}' has `{}`, which is not a supported field; a time is written as in 'yyyy-MM-dd HH:mm:ss.SSS'",
                            letter.to_string().repeat(count)
                        )
                    };
                    let (field, seconds) = field(letter, count).ok_or_else(unknown)?;
                    translated.push_str(field);
                    step_seconds = step_seconds.min(seconds);
                }
                literal => translated.push(literal),
            }
        }
        let compile = |text: &str| {
            StrftimeItems::new(text)
                .parse_to_owned()
                .map_err(|cause| format!("the pattern '{pattern}' is not valid: {cause}"))
        };
        let lenient = translated.split("%%").map(|part| {
            ["%:::z", "%:z", "%z"].iter().fold(part.to_owned(), |part, offset| part.replace(offset, "%#z"))
        });
        Ok(Self {
            items: compile(&translated)?,
            to_read: compile(&lenient.collect::<Vec<_>>().join("%%"))?,
            step_seconds,
        })
    }

    /// Appends a time in UTC. `None` if it is outside the calendar.
    pub(crate) fn write(&self, (seconds, nanos): Instant, out: &mut String) -> Option<()> {
        write!(
            out,
            "{}",
            DateTime::from_timestamp(seconds, nanos as u32)?.format_with_items(self.items.iter())
        )
        .ok()
    }

    /// Parses a time. Days, hours and minutes that the pattern lacks are the first.
    pub(crate) fn read(&self, text: &str) -> Option<Instant> {
        self.read_start(text).filter(|(_, rest)| rest.is_empty()).map(|(time, _)| time)
    }

    /// Parses a date that has only the fields before the pattern's time of day.
    pub(super) fn read_date(&self, text: &str) -> Option<Instant> {
        let mut parsed = Parsed::new();
        let is_hour = |item: &Item<'_>| matches!(item, Item::Numeric(Numeric::Hour | Numeric::Hour12, _));
        let items = &self.to_read[..self.to_read.iter().position(is_hour)?];
        let last_field = items.iter().rposition(|item| matches!(item, Item::Numeric(..) | Item::Fixed(_)))?;
        chrono::format::parse(&mut parsed, text, items[..=last_field].iter()).ok()?;
        Some((parsed.to_naive_date().ok()?.and_time(NaiveTime::MIN).and_utc().timestamp(), 0))
    }

    /// As [`Self::read`], with the text that is left.
    pub(crate) fn read_start<'a>(&self, text: &'a str) -> Option<(Instant, &'a str)> {
        let mut parsed = Parsed::new();
        let rest = chrono::format::parse_and_remainder(&mut parsed, text, self.to_read.iter()).ok()?;
        if parsed.day().is_none() && parsed.month().is_some() {
            parsed.set_day(1).ok()?;
        }
        if parsed.hour_mod_12().is_none() {
            parsed.set_hour(0).ok()?;
        }
        if parsed.minute().is_none() {
            parsed.set_minute(0).ok()?;
        }
        let time = parsed.to_naive_date().ok()?.and_time(parsed.to_naive_time().ok()?).and_utc();
        Some((
            (
                time.timestamp() - i64::from(parsed.offset().unwrap_or(0)),
                time.timestamp_subsec_nanos().into(),
            ),
            rest,
        ))
    }
}
