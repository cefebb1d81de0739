//! One key's runs of a pattern. A complete run is a match once no run that started before it is open.

use std::ops::Range;

use super::{Pattern, Skip};
use crate::state::{number_bytes, take_number};
use crate::{Error, Result};

/// The most open runs of one key.
const MAX_RUNS: usize = 100_000;

/// Consecutive rows, and how many of them each variable has taken, up to the current one.
#[derive(Debug, Clone)]
pub(super) struct Run {
    start: usize,
    counts: Vec<u32>,
}

impl Run {
    pub(super) fn at(start: usize) -> Self {
        Self { start, counts: vec![0] }
    }

    pub(super) fn variable(&self) -> usize {
        self.counts.len() - 1
    }

    pub(super) fn count(&self) -> u32 {
        self.counts[self.variable()]
    }

    pub(super) fn with_one_more(&self) -> Self {
        let mut run = self.clone();
        run.counts[self.variable()] += 1;
        run
    }

    pub(super) fn move_on(&mut self) {
        self.counts.push(0);
    }

    /// The rows of a variable, or all.
    pub(super) fn rows(&self, variable: Option<usize>) -> Range<usize> {
        let after = |variables: usize| self.start + self.counts.iter().take(variables).sum::<u32>() as usize;
        variable.map_or(self.start..after(usize::MAX), |variable| after(variable)..after(variable + 1))
    }
}

pub(super) struct Matched {
    pub(super) run: Run,
    /// When it became certain.
    pub(super) time: i64,
}

#[derive(Default)]
pub(super) struct Runs {
    pub(super) open: Vec<Run>,
    /// By start, and then as they completed.
    complete: Vec<Run>,
    pub(super) matched: Vec<Matched>,
}

impl Runs {
    /// Adds a run that has just taken a row.
    pub(super) fn add(&mut self, run: Run, pattern: &Pattern) {
        let counts = run.counts.iter().copied().chain(std::iter::repeat(0));
        if pattern.variables.iter().zip(counts).all(|(variable, count)| count >= variable.least) {
            self.complete.insert(self.complete.partition_point(|other| other.start <= run.start), run);
        } else {
            self.open.push(run);
        }
    }

    fn earliest_open(&self) -> Option<usize> {
        self.open.iter().map(|run| run.start).min()
    }

    /// Makes matches of the complete runs that no open one can beat, at the time `now`.
    pub(super) fn release(&mut self, now: i64, pattern: &Pattern) -> Result<()> {
        if self.open.len() > MAX_RUNS {
            return Err(Error::Input(format!(
                "one partition has over {MAX_RUNS} partial matches of the pattern; add WITHIN, bound its quantifiers, or make its first variable stricter"
            )));
        }
        while let Some(run) = self
            .complete
            .first()
            .filter(|run| self.earliest_open().is_none_or(|open| run.start <= open))
            .cloned()
        {
            let next = match pattern.skip {
                Skip::PastLastRow => run.rows(None).end,
                Skip::ToNextRow => run.start + 1,
                Skip::ToFirst(variable) | Skip::ToLast(variable) => {
                    let mut rows = run.rows(Some(variable));
                    let row =
                        if pattern.skip == Skip::ToFirst(variable) { rows.next() } else { rows.next_back() };
                    row.filter(|&row| row > run.start).ok_or_else(|| {
                        Error::Input(format!(
                            "AFTER MATCH SKIP TO `{}` has no row to go on from: in a match, that variable took no row or only the first; use SKIP TO NEXT ROW",
                            pattern.variables[variable].name
                        ))
                    })?
                }
            };
            self.open.retain(|run| run.start >= next);
            self.complete.retain(|run| run.start >= next);
            self.matched.push(Matched { run, time: now });
        }
        Ok(())
    }

    /// Ends the open runs that a row at the time `now` would come too late for. `times` are those of the key's rows.
    pub(super) fn time_out(&mut self, now: i64, times: &[i64], pattern: &Pattern) -> Result<()> {
        let Some(within_ms) = pattern.within_ms else { return Ok(()) };
        while let Some(start) = self.earliest_open().filter(|&start| times[start] + within_ms <= now) {
            self.open.retain(|run| run.start != start);
            self.release(times[start] + within_ms - 1, pattern)?;
        }
        Ok(())
    }

    /// Counts rows from the first that a run has, and returns that row. A complete run waits only behind an open one.
    pub(super) fn rebase(&mut self) -> Option<usize> {
        let first = self.earliest_open()?;
        self.open.iter_mut().chain(&mut self.complete).for_each(|run| run.start -= first);
        Some(first)
    }

    /// The number of open runs, and then each open and each complete run: its start, its length and its counts.
    pub(super) fn write(&self) -> Vec<u8> {
        let runs = self.open.iter().chain(&self.complete);
        let numbers = runs.flat_map(|run| {
            [run.start, run.counts.len()].into_iter().chain(run.counts.iter().map(|&count| count as usize))
        });
        [self.open.len()].into_iter().chain(numbers).flat_map(|number| number_bytes(number as i64)).collect()
    }

    pub(super) fn read(mut bytes: &[u8]) -> Result<Self> {
        let (open, mut runs) = (take_number(&mut bytes)? as usize, Vec::new());
        while !bytes.is_empty() {
            let (start, length) = (take_number(&mut bytes)? as usize, take_number(&mut bytes)?);
            runs.push(Run {
                start,
                counts: (0..length).map(|_| Ok(take_number(&mut bytes)? as u32)).collect::<Result<_>>()?,
            });
        }
        Ok(Self { complete: runs.split_off(open.min(runs.len())), open: runs, matched: Vec::new() })
    }
}
