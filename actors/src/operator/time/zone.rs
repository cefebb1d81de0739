//! Time zones. Windows over instants are laid out on the zone's wall clock, so a stream's watermark is
//! moved to that clock before them, and back after them.

use arrow::array::Int64Array;
use arrow::array::timezone::Tz;
use chrono::{DateTime, Offset, TimeZone};

use crate::Result;
use crate::message::{Chunk, EventTime};
use crate::operator::{Operator, Output};
use crate::rejects::Rejects;

/// No offset reaches this, and no two changes of one are nearer than it.
const DAY_MS: i64 = 86_400_000;

/// A time zone. Times are in milliseconds since 1970, as instants or on its wall clock.
#[derive(Debug, Clone, Copy)]
pub struct Zone(Tz);

impl Zone {
    /// The zone with a name such as `Europe/Berlin`, `+02:00` or `GMT+02:00`.
    pub fn named(name: &str) -> Option<Self> {
        let offset = ["GMT", "UTC"]
            .iter()
            .find_map(|base| name.strip_prefix(base))
            .filter(|rest| rest.starts_with(['+', '-']));
        // Java also takes an hour of one digit, as in `GMT+8`.
        let padded = offset
            .filter(|offset| offset.len() == 2)
            .map(|offset| format!("{}0{}", &offset[..1], &offset[1..]));
        let offset = padded.as_deref().or(offset);
        if name == "Z" { "UTC" } else { offset.unwrap_or(name) }.parse().ok().map(Self)
    }

    /// How far the wall clock is ahead at an instant; 0 outside the calendar.
    pub fn offset_ms(&self, instant: i64) -> i64 {
        DateTime::from_timestamp_millis(instant).map_or(0, |time| {
            i64::from(self.0.offset_from_utc_datetime(&time.naive_utc()).fix().local_minus_utc()) * 1000
        })
    }

    /// The first instant after `from`, up to `to`, that has the offset of `to`, if `from` has another.
    fn change(&self, mut from: i64, mut to: i64) -> Option<i64> {
        let offset = self.offset_ms(to);
        if self.offset_ms(from) == offset {
            return None;
        }
        while to - from > 1 {
            let middle = from.midpoint(to);
            *if self.offset_ms(middle) == offset { &mut to } else { &mut from } = middle;
        }
        Some(to)
    }

    /// The least wall-clock time of any instant from this one on. Unlike the wall clock, it never goes back.
    fn least_local(&self, instant: i64) -> i64 {
        let local = |instant: i64| instant.saturating_add(self.offset_ms(instant));
        self.change(instant, instant.saturating_add(DAY_MS)).map_or(i64::MAX, local).min(local(instant))
    }

    /// The first and the last instant at which the wall clock shows `local`. If it skips that time, both are the last instant before.
    pub fn instants(&self, local: i64) -> (i64, i64) {
        let (before, after) = (local.saturating_sub(DAY_MS), local.saturating_add(DAY_MS));
        let [first, last] = [before, after].map(|near| {
            let offset = self.offset_ms(near);
            Some(local - offset).filter(|&instant| self.offset_ms(instant) == offset)
        });
        first.or(last).zip(last.or(first)).unwrap_or_else(|| {
            let skipped = self.change(before, after).map_or(local, |change| change - 1);
            (skipped, skipped)
        })
    }

    /// The instant that a wall-clock time means: the earlier of two, and for a skipped time the one that it would have been.
    pub fn instant(&self, local: i64) -> i64 {
        local - self.offset_ms(self.instants(local).0)
    }
}

/// Moves watermarks and stamps between instants and a zone's wall clock.
pub struct ShiftWatermark {
    zone: Zone,
    to_local: bool,
    forwarded: EventTime,
    output: Option<Output>,
}

impl ShiftWatermark {
    /// Moves them to the wall clock of `zone`, or back from it.
    pub fn new(zone: Zone, to_local: bool) -> Self {
        Self { zone, to_local, forwarded: EventTime::START, output: None }
    }

    fn shift(&self, time: i64) -> i64 {
        match time {
            i64::MIN | i64::MAX => time,
            _ if self.to_local => self.zone.least_local(time),
            _ => self.zone.instants(time).0,
        }
    }
}

impl Operator for ShiftWatermark {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let stamps = chunk
            .stamps()
            .map(|stamps| stamps.iter().map(|&stamp| self.shift(stamp)).collect::<Int64Array>());
        self.output = Some(Output::Chunk(chunk.with_stamps(stamps)));
        Ok(())
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        let shifted = EventTime(self.shift(watermark.0));
        if shifted > self.forwarded {
            self.forwarded = shifted;
            self.output = Some(Output::Watermark(shifted));
        }
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        Ok(self.output.take())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shifted_watermark_never_goes_back_and_is_behind_every_later_time() {
        let (zone, step) = (Zone::named("Europe/Berlin").unwrap(), 600_000);
        // The clocks went forward at the first of these, and back at the second.
        for change in [1_743_296_400_000, 1_761_440_400_000] {
            let instants: Vec<i64> = (-20..20).map(|steps| change + steps * step).collect();
            for (place, &instant) in instants.iter().enumerate() {
                let least =
                    instants[place..].iter().map(|&later| later + zone.offset_ms(later)).min().unwrap();
                assert_eq!(zone.least_local(instant), least);
                let (first, last) = zone.instants(instant + zone.offset_ms(instant));
                assert!(first == instant || last == instant);
            }
        }
        let skipped = 1_743_296_400_000 + 5_400_000;
        assert_eq!(zone.instants(skipped).0, 1_743_296_399_999);
        assert_eq!(zone.instant(skipped), 1_743_296_400_000 + 1_800_000);
    }
}
