//! `MATCH_RECOGNIZE`, with Flink's rules: a pattern is a sequence of variables over consecutive rows, every row
//! starts a run, and a greedy variable never gives a row back.
//!
//! The input is (key, sort key, values...), sorted by time, and the output (keys..., lookups..., time). A key's state is its
//! runs, and then the rows from the start of the earliest. Conditions are evaluated for one row of every key at once.

mod runs;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, TimestampMillisecondArray, UInt32Array,
};
use arrow::compute::take;
use arrow::datatypes::DataType;

use self::runs::{Matched, Run, Runs};
use super::aggregate::{Accumulators, Call, Groups};
use super::over::aggregate_frames;
use super::time::Frontier;
use super::{Expression, Operator, Output};
use crate::Result;
use crate::barrier::Barrier;
use crate::message::{Chunk, EventTime, event_times};
use crate::rejects::Rejects;
use crate::state::{Arrivals, Checkpoint, Entry, Expiry, KeyedRows, RowCodec, StateSpace, TimeQueue};

/// What a condition or a measure reads from the rows of a run.
#[derive(Debug, Clone)]
pub struct Lookup {
    /// Whose rows; all of the run's if absent.
    pub variable: Option<usize>,
    /// What of them.
    pub read: Read,
}

/// See [`Lookup`].
#[derive(Debug, Clone)]
pub enum Read {
    /// A column of the row that is this many after the first.
    First(usize, usize),
    /// A column of the row that is this many before the last.
    Last(usize, usize),
    /// An aggregate.
    Aggregate(Box<Call>),
}

/// Which rows a variable takes.
#[derive(Debug, Clone)]
pub enum Condition {
    /// Those for which this column is true.
    Column(usize),
    /// Those for which an expression over some lookups is true, with the row counted as taken.
    Expression(Vec<Lookup>, Arc<dyn Expression>),
}

/// A variable of a pattern.
#[derive(Debug, Clone)]
pub struct Variable {
    /// Its name, for messages.
    pub name: String,
    /// The fewest rows that it takes.
    pub least: u32,
    /// The most; above zero.
    pub most: u32,
    /// Whether it takes every row that it can.
    pub is_greedy: bool,
    /// Which rows it takes.
    pub condition: Condition,
}

/// Where the next match may start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Skip {
    /// After the match.
    PastLastRow,
    /// After its first row.
    ToNextRow,
    /// At a variable's first row.
    ToFirst(usize),
    /// At a variable's last row.
    ToLast(usize),
}

/// What is looked for.
#[derive(Debug, Clone)]
pub struct Pattern {
    /// The types of the keys.
    pub key_types: Vec<DataType>,
    /// The types of the values.
    pub types: Vec<DataType>,
    /// The value that is the event time.
    pub time: usize,
    /// At least one must take a row.
    pub variables: Vec<Variable>,
    /// A match's last row is less than this after its first.
    pub within_ms: Option<i64>,
    /// Where the next match may start.
    pub skip: Skip,
    /// What a match gives.
    pub measures: Vec<Lookup>,
}

/// One key in a slice. Its rows are `rows` of the slice's, and runs count from their start.
struct Partition<'a> {
    key: &'a [u8],
    stored: Vec<Entry>,
    rows: Range<usize>,
    /// The first that is new.
    first_new: usize,
    runs: Runs,
}

/// Finds the matches of a [`Pattern`].
pub struct MatchRecognize {
    pattern: Pattern,
    keys: RowCodec,
    values: RowCodec,
    rows: KeyedRows,
    timers: TimeQueue,
    arrivals: Arrivals,
    expiry: Expiry,
    frontier: Frontier,
    batch_rows: usize,
    /// Matches that wait to be emitted.
    output: Option<Chunk>,
}

/// The value of each lookup for each run, whose rows start at the given row of `columns`.
fn look_up(lookups: &[Lookup], columns: &[ArrayRef], runs: &[(usize, &Run)]) -> Result<Vec<ArrayRef>> {
    let value = |Lookup { variable, read }: &Lookup| {
        let spans = runs
            .iter()
            .map(|(base, run)| (base, run.rows(*variable)))
            .map(|(base, rows)| base + rows.start..base + rows.end);
        let pick = |column: usize, rows: Vec<Option<usize>>| {
            Ok(take(
                &columns[column],
                &rows.into_iter().map(|row| row.map(|row| row as u32)).collect::<UInt32Array>(),
                None,
            )?)
        };
        match read {
            &Read::First(column, offset) => pick(column, spans.map(|mut rows| rows.nth(offset)).collect()),
            &Read::Last(column, offset) => {
                pick(column, spans.map(|mut rows| rows.nth_back(offset)).collect())
            }
            Read::Aggregate(call) => {
                let mut results = Accumulators::new([(**call).clone()], runs.len())?;
                aggregate_frames(call, columns, &spans.collect::<Vec<_>>(), &mut results)?;
                Ok(results.finish(&(0..runs.len() as u32).collect::<Vec<_>>())?.swap_remove(0))
            }
        }
    };
    lookups.iter().map(value).collect()
}

impl MatchRecognize {
    /// Looks for `pattern`.
    pub fn new(space: &StateSpace<'_>, pattern: Pattern) -> Result<Self> {
        let timers = TimeQueue::open(space, 1)?;
        Ok(Self {
            keys: RowCodec::for_keys(&pattern.key_types)?,
            values: RowCodec::for_values(&pattern.types)?,
            pattern,
            rows: KeyedRows::open(space, 0)?,
            frontier: Frontier::new(timers.watermark()),
            timers,
            arrivals: space.arrivals(),
            expiry: Expiry::open(space)?,
            batch_rows: space.environment.batch_rows,
            output: None,
        })
    }

    /// Offers row number `round` of each partition's new rows to its runs.
    fn step(&self, partitions: &mut [Partition<'_>], round: usize, columns: &[ArrayRef]) -> Result<()> {
        // Each run that may take the row, with its partition. A run moves on until a variable takes the row for good.
        let mut offers: Vec<(usize, Run)> = Vec::new();
        for (index, partition) in partitions.iter_mut().enumerate() {
            let fresh = Run::at(partition.first_new + round - partition.rows.start);
            offers.extend(
                std::mem::take(&mut partition.runs.open).into_iter().chain([fresh]).map(|run| (index, run)),
            );
        }
        for (place, variable) in self.pattern.variables.iter().enumerate() {
            let can_take = |run: &Run| run.variable() == place && run.count() < variable.most;
            let taken: Vec<_> = offers
                .iter()
                .filter(|(_, run)| can_take(run))
                .map(|(index, run)| (*index, run.with_one_more()))
                .collect();
            let passed: BooleanArray = match &variable.condition {
                _ if taken.is_empty() => BooleanArray::new_null(0),
                &Condition::Column(column) => {
                    let (passes, rows) = (
                        columns[column].as_boolean(),
                        taken.iter().map(|&(index, _)| partitions[index].first_new + round),
                    );
                    rows.map(|row| Some(passes.is_valid(row) && passes.value(row))).collect()
                }
                Condition::Expression(lookups, expression) => {
                    let runs: Vec<_> =
                        taken.iter().map(|(index, run)| (partitions[*index].rows.start, run)).collect();
                    expression
                        .evaluate(Chunk::new(look_up(lookups, columns, &runs)?, runs.len())?.batch())?
                        .as_boolean()
                        .clone()
                }
            };
            let mut outcomes = taken.into_iter().zip(&passed);
            offers.retain_mut(|(index, run)| {
                if run.variable() != place {
                    return true;
                }
                let outcome = can_take(run)
                    .then(|| outcomes.next())
                    .flatten()
                    .filter(|(_, passed)| *passed == Some(true));
                let moves_on = run.count() >= variable.least && !(outcome.is_some() && variable.is_greedy);
                if let Some(((_, taken), _)) = outcome {
                    partitions[*index].runs.add(taken, &self.pattern);
                }
                run.move_on();
                moves_on
            });
        }
        Ok(())
    }

    /// Gives each key its new rows, ends the runs that time out below `watermark`, and keeps the matches to emit.
    fn advance(&mut self, mut input: Vec<(&[u8], Vec<&[u8]>)>, watermark: i64) -> Result<()> {
        input.sort_by_key(|(_, rows)| std::cmp::Reverse(rows.len()));
        let stored =
            input.iter().map(|(key, _)| self.rows.page(key, &[], usize::MAX)).collect::<Result<Vec<_>>>()?;
        let (mut rows, mut partitions) = (Vec::new(), Vec::new());
        for ((key, new), stored) in input.iter().zip(&stored) {
            let (start, runs) =
                (rows.len(), stored.first().map_or(Ok(Runs::default()), |head| Runs::read(head.value()))?);
            rows.extend(stored.iter().skip(1).map(Entry::value).chain(new.iter().copied()));
            partitions.push(Partition {
                key,
                stored: stored.clone(),
                rows: start..rows.len(),
                first_new: rows.len() - new.len(),
                runs,
            });
        }
        let columns = self.values.decode(rows.iter().copied())?;
        let times: Int64Array = event_times(&columns[self.pattern.time])?;
        let times_of = |partition: &Partition<'_>| &times.values()[partition.rows.clone()];
        for round in 0..input.first().map_or(0, |(_, rows)| rows.len()) {
            let active = input.partition_point(|(_, rows)| round < rows.len());
            for partition in &mut partitions[..active] {
                let own = times_of(partition);
                partition.runs.time_out(times.value(partition.first_new + round), own, &self.pattern)?;
            }
            self.step(&mut partitions[..active], round, &columns)?;
            for partition in &mut partitions[..active] {
                partition.runs.release(times.value(partition.first_new + round), &self.pattern)?;
            }
        }
        for partition in &mut partitions {
            let own = times_of(partition);
            partition.runs.time_out(watermark, own, &self.pattern)?;
        }

        let matches = || {
            partitions
                .iter()
                .flat_map(|partition| partition.runs.matched.iter().map(move |matched| (partition, matched)))
        };
        let runs: Vec<_> =
            matches().map(|(partition, Matched { run, .. })| (partition.rows.start, run)).collect();
        let mut output = self.keys.decode(matches().map(|(partition, _)| partition.key))?;
        output.extend(look_up(&self.pattern.measures, &columns, &runs)?);
        output.push(Arc::new(TimestampMillisecondArray::from_iter_values(
            matches().map(|(_, matched)| matched.time),
        )));
        self.output = Some(Chunk::new(output, runs.len())?);
        partitions.into_iter().try_for_each(|partition| self.store(partition, &rows, times.values()))
    }

    fn store(
        &mut self,
        Partition { key, stored, rows: own, first_new, mut runs }: Partition<'_>,
        rows: &[&[u8]],
        times: &[i64],
    ) -> Result<()> {
        let Some(first) = runs.rebase() else {
            return stored.iter().try_for_each(|entry| self.rows.remove(key, entry.sort()));
        };
        stored.iter().skip(1).take(first).try_for_each(|entry| self.rows.remove(key, entry.sort()))?;
        for row in &rows[first_new.max(own.start + first)..own.end] {
            self.rows.put(key, &self.arrivals.next(), row)?;
        }
        if let Some(within_ms) = self.pattern.within_ms {
            self.timers.set_timer(times[own.start + first] + within_ms - 1, key)?;
        }
        self.expiry.touch(key, &[])?;
        self.rows.put(key, &[], &runs.write())
    }
}

impl Operator for MatchRecognize {
    fn on_chunk(&mut self, chunk: Chunk, _: &mut Rejects) -> Result<()> {
        let (keys, values) =
            (chunk.columns()[0].as_binary::<i32>(), self.values.encode(&chunk.columns()[2..], chunk.len())?);
        let order = Groups::rows_by_key(keys)?;
        let runs = order.chunk_by(|&a, &b| keys.value(a) == keys.value(b));
        self.advance(
            runs.map(|run| (keys.value(run[0]), run.iter().map(|&row| values.value(row)).collect()))
                .collect(),
            i64::MIN,
        )
    }

    fn on_watermark(&mut self, watermark: EventTime) -> Result<()> {
        self.frontier.advance(watermark);
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        if let Some(matches) = self.output.take() {
            let first;
            (first, self.output) = matches.split(self.batch_rows);
            return Ok(Some(Output::Chunk(first)));
        }
        self.rows.account();
        self.timers.account();
        let due = self.timers.pop_many(self.frontier.watermark.0, self.batch_rows)?;
        let mut keys: Vec<_> = due.iter().map(|timer| (timer.name(), Vec::new())).collect();
        keys.sort_unstable();
        keys.dedup();
        if keys.is_empty() {
            Ok(self.frontier.forward(0))
        } else {
            self.advance(keys, self.frontier.watermark.0).map(|()| Some(Output::nothing()))
        }
    }

    fn next_due(&self) -> Option<EventTime> {
        self.timers.next_due()
    }

    fn commit(&mut self, _: Barrier, checkpoint: &mut Checkpoint) -> Result<()> {
        self.expiry.commit_with(&mut self.rows, checkpoint)?;
        self.timers.commit(self.frontier.watermark, checkpoint)
    }
}
