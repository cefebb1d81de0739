//! Random queries over random changelogs, with random workers, batches, barriers and crashes, against SQLite's batch answer.

mod query;

use std::collections::BTreeMap;

use fastrand::Rng;
use rusqlite::Connection;
use tidegate::testing::{CommitStep, TestJob};

use self::query::Query;
use crate::process::{for_seeds, sorted};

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

/// The job and SQLite, which get the same changes.
struct Twins {
    rng: Rng,
    job: TestJob,
    batch: Connection,
    seconds: i64,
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

    /// The view holds the batch answer, and so do its changes, none of which takes back a row that is not there.
    fn compare(&mut self) -> Outcome<usize> {
        self.job.barrier()?;
        let expected = self.rows("SELECT * FROM answer")?;
        same("the view", sorted(self.job.query("SELECT * FROM answer")?), &expected)?;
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

/// Returns the size of the answer, and how many state tables a watermark bounded.
fn check(query: &Query, mut rng: Rng) -> Outcome<(usize, usize)> {
    let batch = Connection::open_in_memory()?;
    for (table, key) in
        [("e0", ""), ("e1", ""), ("bag", ""), ("versions", ""), ("keyed", "UNIQUE"), ("stored", "UNIQUE")]
    {
        batch.execute(&format!("CREATE TABLE {table} (k INT {key}, a INT, b INT, ts INT)"), [])?;
    }
    batch.execute_batch(&query.batch)?;
    let job = TestJob::builder().workers(rng.usize(1..4)).batch_rows(rng.usize(1..8)).start(&tables())?;
    let (mut twins, mut definitions) =
        (Twins { rng: rng.fork(), job, batch, seconds: 100 }, query.flow.iter());
    for _ in 0..rng.usize(10..40) {
        match rng.u8(..20) {
            // A view that is made late has to backfill.
            _ if definitions.len() > 0 && rng.u8(..3) > 0 => {
                definitions.next().map_or(Ok(()), |sql| twins.job.execute(sql))?
            }
            0..3 if definitions.len() == 0 && !query.waits_for_time => drop(twins.compare()?),
            0..5 => twins.job.barrier()?,
            5 => twins.job.restart_with_workers(rng.usize(1..4))?,
            6 if definitions.len() == 0 => {
                twins.job.crash_at(CommitStep::ALL[rng.usize(..CommitStep::ALL.len())])?;
                twins.job.restart_with_workers(rng.usize(1..4))?;
            }
            _ => twins.change(query.sources[rng.usize(..query.sources.len())])?,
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
    Ok((rows, bounded.len()))
}

#[test]
fn a_random_query_gives_the_batch_answer_whatever_befalls_it() {
    let outcomes = for_seeds(300, |mut rng| {
        let query = Query::random(&mut rng);
        check(&query, rng).unwrap_or_else(|error| panic!("{error}\n{}", query.flow.join("\n")))
    });
    let share =
        |holds: fn(&&(usize, usize)) -> bool| outcomes.iter().filter(holds).count() * 100 / outcomes.len();
    assert!(share(|(rows, _)| *rows > 0) > 60, "too many answers are empty");
    assert!(share(|(_, bounded)| *bounded > 0) > 20, "too few queries have state that a watermark bounds");
}
