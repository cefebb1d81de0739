//! Random queries over random changelogs, with random workers, batches, barriers and faults, against SQLite's batch answer.
//!
//! In a simulation the seed also decides the order of every step of the runtime, so it replays a failure exactly.

mod lookups;
pub mod query;

use std::collections::BTreeMap;

use fastrand::Rng;
use rusqlite::Connection;
use tidegate::testing::{CommitStep, TestJob};

use self::query::Query;
use crate::process::{for_seeds, net, sorted, written};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// No row is further out of order than this, so none is late.
const DELAY_SECONDS: i64 = 5;

/// `e0` and `e1` gain rows. `bag` is a changelog, `keyed` one with a key and `versions` one with a time too. `stored` is a stored table.
fn tables() -> String {
    let (columns, file) =
        ("k BIGINT, a BIGINT, b BIGINT", "'connector' = 'filesystem', 'path' = 'in', 'format'");
    let time = format!("ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '{DELAY_SECONDS}' SECOND");
    format!(
        "CREATE TABLE e0 ({columns}, {time}) WITH ({file} = 'csv');
         CREATE TABLE e1 ({columns}, {time}) WITH ({file} = 'csv');
         CREATE TABLE bag ({columns}) WITH ({file} = 'debezium-json');
         CREATE TABLE keyed ({columns}, PRIMARY KEY (k) NOT ENFORCED) WITH ({file} = 'debezium-json');
         CREATE TABLE versions ({columns}, {time}, PRIMARY KEY (k) NOT ENFORCED) WITH ({file} = 'debezium-json');
         CREATE TABLE stored ({columns}, PRIMARY KEY (k) NOT ENFORCED)"
    )
}

fn same(what: &str, found: Vec<String>, expected: &[String]) -> Outcome {
    if found == expected {
        Ok(())
    } else {
        Err(format!("{what}:\n   found {found:?}\nexpected {expected:?}").into())
    }
}

/// What may befall a job at any time, and changes no answer.
struct Faults {
    rng: Rng,
    /// A flow that is meant to end gives up at the fifth since its start, and each may fail it twice.
    failed_commits: u8,
}

impl Faults {
    fn new(rng: Rng) -> Self {
        Self { rng, failed_commits: 0 }
    }

    /// The job must have a flow.
    fn strike(&mut self, job: &mut TestJob) -> Outcome {
        let step = CommitStep::ALL[self.rng.usize(..CommitStep::ALL.len())];
        match self.rng.u8(..7) {
            0 => {}
            1 | 2 => job.crash_at(step)?,
            3 | 4 if self.failed_commits < 2 => {
                self.failed_commits += 1;
                return Ok(job.fail_at(step)?);
            }
            _ => return Ok(job.inject_barrier()?),
        }
        self.failed_commits = 0;
        Ok(job.restart_with_workers(self.rng.usize(1..4))?)
    }
}

/// The job and SQLite, which get the same changes.
struct Twins {
    rng: Rng,
    job: TestJob,
    batch: Connection,
    seconds: i64,
    /// Whether a flow copies the answer to files, and whether another keeps it in the view `extra`.
    has_files: bool,
    has_extra: bool,
}

impl Twins {
    fn rows(&self, sql: &str) -> Outcome<Vec<String>> {
        let mut statement = self.batch.prepare(sql)?;
        let width = statement.column_count();
        let rows = statement.query_map([], |row| {
            let cell = |column| {
                Ok(row.get::<_, Option<i64>>(column)?.map_or_else(String::new, |value| value.to_string()))
            };
            Ok((0..width).map(cell).collect::<rusqlite::Result<Vec<_>>>()?.join(","))
        })?;
        Ok(sorted(rows.collect::<Result<_, _>>()?))
    }

    fn insert(&mut self, table: &str) -> Outcome {
        let is_keyed = ["keyed", "versions", "stored"].contains(&table);
        let mut lines = String::new();
        for _ in 0..self.rng.usize(1..5) {
            let cells = [(!is_keyed, 0..4), (true, -2..4), (true, 0..9)].map(|(nullable, range)| {
                Some(self.rng.i64(range)).filter(|_| !nullable || self.rng.u8(..8) > 0)
            });
            let spell = |null: &str| {
                cells.map(|cell| cell.map_or(null.to_owned(), |cell| cell.to_string())).join(",")
            };
            // Two versions at one time would tie.
            self.seconds += self.rng.i64(i64::from(table == "versions")..3);
            let time = self.seconds - if table == "versions" { 0 } else { self.rng.i64(0..=DELAY_SECONDS) };
            self.batch.execute(&format!("REPLACE INTO {table} VALUES ({}, {time}000)", spell("NULL")), [])?;
            lines += &spell("");
            if ["e0", "e1", "versions"].contains(&table) {
                lines += &format!(",1970-01-01 00:{:02}:{:02}", time / 60, time % 60);
            }
            lines += "\n";
        }
        Ok(self.job.push(table, &lines)?)
    }

    fn retract(&mut self, table: &str) -> Outcome {
        let rows = self.rows(&format!("SELECT rowid, k, a, b FROM {table}"))?;
        if let Some((id, row)) = self.rng.choice(&rows).and_then(|row| row.split_once(',')) {
            self.batch.execute(&format!("DELETE FROM {table} WHERE rowid = {id}"), [])?;
            self.job.retract(table, row)?;
        }
        Ok(())
    }

    fn change(&mut self, table: &str) -> Outcome {
        match (table, self.rng.u8(..5)) {
            ("bag" | "keyed", 0..3) => (0..self.rng.u8(1..4)).try_for_each(|_| self.retract(table)),
            ("stored", kind @ 0..3) => {
                let verb =
                    if kind == 0 { "DELETE FROM stored" } else { "UPDATE stored SET a = b % 4, b = k" };
                let sql = format!("{verb} WHERE k % 3 = {}", self.rng.u8(..3));
                self.batch.execute(&sql, [])?;
                Ok(self.job.execute(&sql)?)
            }
            _ => self.insert(table),
        }
    }

    /// Changes `table` while barriers are under way, and the sink is stalled or that table's barriers are held.
    fn change_under_pressure(&mut self, table: &str) -> Outcome {
        let holds = table != "stored" && self.rng.bool();
        if holds {
            // Another table's unread rows would wait behind the barrier, and a push waits for them.
            self.job.barrier()?;
            self.job.hold_barriers(table)?;
        } else {
            self.job.pause_output("answer")?;
        }
        for _ in 0..self.rng.u8(1..5) {
            if self.rng.bool() {
                self.job.inject_barrier()?;
            }
            self.change(table)?;
        }
        Ok(if holds { self.job.release_barriers(table) } else { self.job.resume_output("answer") }?)
    }

    /// Adds or drops a reader of the answer, perhaps during a commit.
    fn redefine(&mut self) -> Outcome {
        if self.rng.bool() {
            self.job.inject_barrier()?;
        }
        let sql = if !std::mem::replace(&mut self.has_files, true) {
            "CREATE TABLE files WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'debezium-json') AS SELECT * FROM answer"
        } else {
            self.has_extra ^= true;
            if self.has_extra {
                "CREATE MATERIALIZED VIEW extra AS SELECT * FROM answer"
            } else {
                "DROP MATERIALIZED VIEW extra"
            }
        };
        Ok(self.job.execute(sql)?)
    }

    /// The view holds the batch answer, and so do its changes, none of which takes back a row that is not there.
    fn compare(&mut self) -> Outcome<usize> {
        self.job.barrier()?;
        let expected = self.rows("SELECT * FROM answer")?;
        same("the view", sorted(self.job.query("SELECT * FROM answer")?), &expected)?;
        if self.has_extra {
            same("the view of it", sorted(self.job.query("SELECT * FROM extra")?), &expected)?;
        }
        if self.has_files {
            let mut lines = Vec::new();
            for (row, count) in net(&written(&self.job.folder().join("out"))) {
                let row: BTreeMap<String, Option<i64>> = serde_json::from_str(&row)?;
                let line = ["k", "a", "b"]
                    .map(|column| row[column].map(|value| value.to_string()).unwrap_or_default());
                lines.extend(vec![line.join(","); count.try_into()?]);
            }
            same("its files", sorted(lines), &expected)?;
        }
        let mut copies = BTreeMap::<String, usize>::new();
        for change in self.job.output("answer")? {
            let count = copies.entry(change[3..].to_owned()).or_default();
            *count = if change.starts_with('+') { *count + 1 } else { count.checked_sub(1).ok_or(change)? };
        }
        same(
            "its changes",
            copies.into_iter().flat_map(|(row, count)| vec![row; count]).collect(),
            &expected,
        )?;
        Ok(expected.len())
    }
}

#[derive(Debug, PartialEq)]
struct Ending {
    rows: usize,
    /// How many state tables a watermark bounded.
    bounded: usize,
    /// In their order, which hangs on every race.
    changes: Vec<String>,
}

fn check(query: &Query, mut rng: Rng, is_simulated: bool) -> Outcome<Ending> {
    let batch = Connection::open_in_memory()?;
    for (table, key) in
        [("e0", ""), ("e1", ""), ("bag", ""), ("versions", ""), ("keyed", "UNIQUE"), ("stored", "UNIQUE")]
    {
        batch.execute(&format!("CREATE TABLE {table} (k INT {key}, a INT, b INT, ts INT)"), [])?;
    }
    batch.execute_batch(&query.batch)?;
    let builder = TestJob::builder().workers(rng.usize(1..4)).batch_rows(rng.usize(1..8));
    let job = if is_simulated { builder.seed(rng.u64(..)) } else { builder }.start(&tables())?;
    let mut twins = Twins { rng: rng.fork(), job, batch, seconds: 100, has_files: false, has_extra: false };
    let (mut faults, mut definitions) = (Faults::new(rng.fork()), query.flow.iter());
    for _ in 0..rng.usize(10..40) {
        let (is_defined, source) = (definitions.len() == 0, query.sources[rng.usize(..query.sources.len())]);
        match rng.u8(..24) {
            // A view that is made late has to backfill.
            _ if !is_defined && rng.u8(..3) > 0 => {
                definitions.next().map_or(Ok(()), |sql| twins.job.execute(sql))?
            }
            0..3 if is_defined && !query.waits_for_time => drop(twins.compare()?),
            0..5 => twins.job.barrier()?,
            5..9 if is_defined => faults.strike(&mut twins.job)?,
            5 => twins.job.restart_with_workers(rng.usize(1..4))?,
            9 | 10 if is_defined => twins.change_under_pressure(source)?,
            11 if is_defined => twins.redefine()?,
            _ => twins.change(source)?,
        }
    }
    definitions.try_for_each(|sql| twins.job.execute(sql))?;
    ["e0", "e1", "versions"].iter().try_for_each(|table| twins.job.end_input(table))?;
    let rows = twins.compare()?;
    let bounded = twins
        .job
        .query("SELECT entries, operator FROM system.state_tables WHERE bound LIKE '%watermark:%'")?;
    same(
        "state that is left",
        bounded.iter().filter(|table| !table.starts_with("0,")).cloned().collect(),
        &[],
    )?;
    same("rejected rows", twins.job.query("SELECT * FROM system.rejected_rows")?, &[])?;
    Ok(Ending { rows, bounded: bounded.len(), changes: twins.job.output("answer")? })
}

fn run(mut rng: Rng, is_simulated: bool) -> Ending {
    let query = Query::random(&mut rng);
    check(&query, rng, is_simulated).unwrap_or_else(|error| panic!("{error}\n{}", query.flow.join("\n")))
}

fn run_many(count: u64, is_simulated: bool) {
    let sizes = for_seeds(count, |rng| {
        let Ending { rows, bounded, .. } = run(rng, is_simulated);
        [rows, bounded]
    });
    let share = |which: usize| sizes.iter().filter(|sizes| sizes[which] > 0).count() * 100 / sizes.len();
    // A replay of one seed proves nothing about the others.
    if sizes.len() >= 50 {
        assert!(share(0) > 60, "too many answers are empty");
        assert!(share(1) > 20, "too few queries have state that a watermark bounds");
    }
}

#[test]
fn in_simulation_a_random_query_gives_the_batch_answer_whatever_befalls_it() {
    run_many(200, true);
}

#[test]
fn on_threads_a_random_query_gives_the_batch_answer_whatever_befalls_it() {
    run_many(80, false);
}

#[test]
fn a_seed_replays_its_simulation_exactly() {
    for_seeds(20, |rng| assert_eq!(run(rng.clone(), true), run(rng, true)));
}
