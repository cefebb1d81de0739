//! Parses dates and times. An offset converts to UTC; digits beyond a column's precision are cut off.

use chrono::{NaiveDate, NaiveTime, Timelike};
use tidegate_actors::message::EventTime;

use super::Pattern;
use super::number::{parse_decimal, parse_digits};

const NANOS_PER_SECOND: i64 = 1_000_000_000;
const SECONDS_PER_DAY: i64 = 86_400;

/// Seconds since 1970, and nanoseconds after that.
pub(super) type Instant = (i64, i64);

/// The value of `'timestamp-format'`.
#[derive(Debug, Clone)]
pub(crate) enum TimeFormat {
    /// Any spelling that starts with a four-digit year.
    YearFirst,
    /// A number, with how many more digits it would have in nanoseconds.
    Epoch(i8),
    Pattern(Pattern),
}

impl TimeFormat {
    pub(crate) fn parse(option: &str) -> Result<Self, String> {
        Ok(match option {
            "SQL" | "ISO-8601" => Self::YearFirst,
            "epoch-seconds" => Self::Epoch(9),
            "epoch-millis" => Self::Epoch(6),
            "epoch-micros" => Self::Epoch(3),
            pattern => Self::Pattern(Pattern::parse(pattern).map_err(|why| format!("{why}; use 'epoch-seconds', 'epoch-millis', 'epoch-micros' or a pattern such as 'dd/MM/yyyy HH:mm'"))?),
        })
    }

    /// What to tell someone whose value did not parse.
    pub(super) fn hint(&self) -> &'static str {
        match self {
            Self::YearFirst => {
                " (for a spelling other than 2026-01-31 10:00:00, set 'timestamp-format' to a pattern such as 'dd/MM/yyyy HH:mm', or to 'epoch-seconds' or 'epoch-millis')"
            }
            _ => " in the table's 'timestamp-format'",
        }
    }
}

/// A year-first time, to the millisecond.
pub(crate) fn parse_event_time(text: &str) -> Option<EventTime> {
    TimeParser::new(&TimeFormat::YearFirst).ticks::<1000>(text.trim().as_bytes()).map(EventTime)
}

/// Nanoseconds since midnight.
pub(super) fn parse_time_of_day(cell: &[u8]) -> Option<i64> {
    let time: NaiveTime = str::from_utf8(cell).ok()?.parse().ok()?;
    Some(
        i64::from(time.num_seconds_from_midnight()) * NANOS_PER_SECOND
            + i64::from(time.nanosecond()).min(NANOS_PER_SECOND - 1),
    )
}

/// Parses the times of one column.
pub(super) struct TimeParser<'a> {
    format: &'a TimeFormat,
    /// The last `yyyy-MM-dd HH:mm` and its seconds. Neighbouring rows mostly share it.
    minute: Option<([u8; 16], i64)>,
}

impl<'a> TimeParser<'a> {
    pub(super) fn new(format: &'a TimeFormat) -> Self {
        Self { format, minute: None }
    }

    #[inline]
    pub(super) fn ticks<const PER_SECOND: i64>(&mut self, cell: &[u8]) -> Option<i64> {
        let (seconds, nanos) = self.instant(cell)?;
        seconds.checked_mul(PER_SECOND)?.checked_add(nanos / (NANOS_PER_SECOND / PER_SECOND))
    }

    /// Days since 1970. A time of day other than midnight would be lost, so it does not parse.
    pub(super) fn days(&mut self, cell: &[u8]) -> Option<i32> {
        let (seconds, nanos) = self.year_first(cell).or_else(|| self.instant(cell))?;
        (seconds % SECONDS_PER_DAY == 0 && nanos == 0).then(|| (seconds / SECONDS_PER_DAY).try_into().ok())?
    }

    #[inline]
    fn instant(&mut self, cell: &[u8]) -> Option<Instant> {
        match self.format {
            TimeFormat::YearFirst => self.year_first(cell),
            // 21 digits of nanoseconds are some 30,000 years: more is a number in another unit.
            &TimeFormat::Epoch(digits) => {
                let nanos = parse_decimal(cell, 21, digits, false)?;
                Some((
                    nanos.div_euclid(NANOS_PER_SECOND.into()) as i64,
                    nanos.rem_euclid(NANOS_PER_SECOND.into()) as i64,
                ))
            }
            TimeFormat::Pattern(pattern) => {
                let text = str::from_utf8(cell).ok()?;
                pattern.read(text).or_else(|| pattern.read_date(text))
            }
        }
    }

    #[inline]
    fn year_first(&mut self, cell: &[u8]) -> Option<Instant> {
        let mut rest = cell;
        let mut seconds = match (cell.split_first_chunk(), &self.minute) {
            (Some((start, after)), Some((minute, seconds))) if start == minute => {
                rest = after;
                *seconds
            }
            _ => {
                let midnight = date(&mut rest)?;
                if rest.is_empty() {
                    return Some((midnight, 0));
                }
                skip(&mut rest, b"Tt _")?;
                let hour = number(&mut rest, 1, 2).filter(|&hour| hour < 24)?;
                skip(&mut rest, b":")?;
                let seconds =
                    midnight + hour * 3600 + number(&mut rest, 2, 2).filter(|&minute| minute < 60)? * 60;
                self.minute = cell[..cell.len() - rest.len()].try_into().ok().map(|minute| (minute, seconds));
                seconds
            }
        };
        if let [
            b':',
            a @ b'0'..=b'5',
            b @ b'0'..=b'9',
            b'.',
            c @ b'0'..=b'9',
            d @ b'0'..=b'9',
            e @ b'0'..=b'9',
        ] = *rest
        {
            let [a, b, c, d, e] = [a, b, c, d, e].map(|digit| i64::from(digit - b'0'));
            return Some((seconds + 10 * a + b, (100 * c + 10 * d + e) * 1_000_000));
        }
        let mut nanos = 0;
        if skip(&mut rest, b":").is_some() {
            seconds += number(&mut rest, 2, 2).filter(|&second| second < 60)?;
            if skip(&mut rest, b".,").is_some() {
                let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
                nanos = parse_digits(&rest[..digits.min(9)])? * 10i64.pow(9 - digits.min(9) as u32);
                rest = &rest[digits..];
            }
        }
        Some((if rest.is_empty() { seconds } else { seconds - offset(rest)? }, nanos))
    }
}

/// Consumes one of `bytes`.
#[inline]
fn skip(rest: &mut &[u8], bytes: &[u8]) -> Option<u8> {
    let (&first, after) = rest.split_first().filter(|(first, _)| bytes.iter().any(|byte| byte == *first))?;
    *rest = after;
    Some(first)
}

/// Consumes from `least` to `most` digits.
#[inline]
fn number(rest: &mut &[u8], least: usize, most: usize) -> Option<i64> {
    let digits = rest.iter().take(most).take_while(|byte| byte.is_ascii_digit()).count();
    parse_digits(rest.split_off(..digits).filter(|_| digits >= least)?)
}

/// Consumes a date, and gives the seconds of its midnight.
fn date(rest: &mut &[u8]) -> Option<i64> {
    let year = number(rest, 4, 4)?;
    let separator = skip(rest, b"-/.")?;
    let month = number(rest, 1, 2)?;
    skip(rest, &[separator])?;
    let date = NaiveDate::from_ymd_opt(year as i32, month as u32, number(rest, 1, 2)? as u32)?;
    Some(date.and_time(NaiveTime::MIN).and_utc().timestamp())
}

/// The seconds by which `Z`, `UTC`, `+02`, `+0200` or `+02:00` is ahead of UTC.
fn offset(text: &[u8]) -> Option<i64> {
    let mut rest = text.strip_prefix(b" ").unwrap_or(text);
    if matches!(rest, b"Z" | b"z" | b"UTC" | b"GMT") {
        return Some(0);
    }
    let sign = if skip(&mut rest, b"+-")? == b'-' { -1 } else { 1 };
    let hours = number(&mut rest, 2, 2).filter(|&hours| hours < 24)?;
    let minutes = if skip(&mut rest, b":").is_none() && rest.is_empty() {
        0
    } else {
        number(&mut rest, 2, 2).filter(|&minutes| minutes < 60)?
    };
    rest.is_empty().then_some(sign * (hours * 3600 + minutes * 60))
}
