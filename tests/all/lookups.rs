//! The versions of side inputs, and their cache.

use std::collections::BTreeMap;

use rustix::process::Signal;
use tidegate::extend::{BoxError, Context, KeyedOperator};
use tidegate::testing::{CommitStep, TestJob};
use tidegate::{Engine, Result};

use crate::process::{Folder, sorted, wait_for};

const KEYS: usize = 40;
const DIM: &str = "CREATE TABLE dim (k INT, version INT) WITH ('connector' = 'filesystem', 'path' = 'dim.csv', 'format' = 'csv');";
/// The aggregate's shuffle and the union put the lookups in actors that a barrier reaches at different times.
const FLOW: &str = "
    CREATE TABLE a (round INT, k INT, seen AS PROCTIME()) WITH ('connector' = 'datagen');
    CREATE TABLE b (round INT, k INT, seen AS PROCTIME()) WITH ('connector' = 'datagen');
    CREATE MATERIALIZED VIEW found AS
      SELECT round, version FROM a LEFT JOIN dim FOR SYSTEM_TIME AS OF a.seen AS d ON a.k = d.k UNION ALL
      SELECT round, version FROM b LEFT JOIN dim FOR SYSTEM_TIME AS OF b.seen AS d ON b.k = d.k;";

fn rows(row: impl Fn(usize) -> String) -> String {
    (0..KEYS).map(|k| row(k) + "\n").collect()
}

fn ask(job: &mut TestJob, table: &str, round: u32) -> Result<()> {
    (0..KEYS).try_for_each(|k| job.push(table, &format!("{round},{k}")))
}

fn publish(job: &mut TestJob, version: u32, refresh: &str) -> Result<()> {
    std::fs::write(job.folder().join("dim.csv"), rows(|k| format!("{k},{version}"))).unwrap();
    job.execute(refresh)
}

/// How often each round met each version.
fn met(job: &TestJob) -> Result<Vec<(String, usize)>> {
    let mut counts = BTreeMap::new();
    job.output("found")?.into_iter().for_each(|row| *counts.entry(row[3..].to_owned()).or_default() += 1);
    Ok(counts.into_iter().collect())
}

fn started(index: &str) -> Result<TestJob> {
    let mut job = TestJob::builder().workers(4).batch_rows(3).start(DIM)?;
    publish(&mut job, 1, index)?;
    job.execute(FLOW)?;
    Ok(job)
}

const INDEX: &str = "CREATE INDEX i ON dim (k) INCLUDE (version)";

#[test]
fn no_epoch_mixes_two_versions() -> Result<()> {
    for (index, refresh) in [("", ""), (INDEX, "REFRESH INDEX i FULL"), (INDEX, "REFRESH INDEX i QUICK")] {
        let mut job = started(index)?;
        ask(&mut job, "a", 1)?;
        publish(&mut job, 22, refresh)?;
        ask(&mut job, "b", 1)?;
        // The actors of `a` pass the barrier and read the new version, while those of `b` still read the old.
        job.hold_barriers("b")?;
        job.inject_barrier()?;
        ask(&mut job, "a", 2)?;
        publish(&mut job, 333, refresh)?;
        ask(&mut job, "b", 1)?;
        job.release_barriers("b")?;
        job.wait_for_commit()?;
        assert_eq!(met(&job)?, [("1,1".into(), 3 * KEYS)], "{refresh}");

        ask(&mut job, "b", 2)?;
        job.barrier()?;
        ask(&mut job, "a", 3)?;
        job.barrier()?;
        assert_eq!(met(&job)?[1..], [("2,22".into(), 2 * KEYS), ("3,333".into(), KEYS)], "{refresh}");
    }
    Ok(())
}

#[test]
fn after_a_crash_a_flow_reads_the_version_of_its_checkpoint() -> Result<()> {
    use CommitStep::*;
    for (step, is_committed) in [(Collected, false), (Prepared, false), (Written, true), (Published, true)] {
        let mut job = started(INDEX)?;
        job.barrier()?;
        ask(&mut job, "a", 1)?;
        publish(&mut job, 22, "REFRESH INDEX i FULL; VACUUM INDEX i")?;
        ask(&mut job, "b", 1)?;
        job.crash_at(step)?;
        job.restart_with_workers(3)?;
        publish(&mut job, 333, "REFRESH INDEX i FULL; VACUUM INDEX i")?;
        ask(&mut job, "a", 2)?;
        job.barrier()?;
        ask(&mut job, "b", 3)?;
        job.barrier()?;
        let second = if is_committed { "2,22" } else { "2,1" };
        assert_eq!(
            met(&job)?,
            [("1,1".into(), 2 * KEYS), (second.into(), KEYS), ("3,333".into(), KEYS)],
            "{step:?}"
        );
    }
    Ok(())
}

#[test]
fn hits_and_misses_are_cached_until_the_version_moves() -> Result<()> {
    let mut job = started(INDEX)?;
    let reads_after = |job: &mut TestJob, keys: &str| {
        job.push("a", keys)?;
        job.barrier()?;
        job.metric("tidegate_side_input_reads_total")
    };
    assert_eq!(reads_after(&mut job, "1,5\n1,5000")?, 2.0);
    assert_eq!(reads_after(&mut job, "2,5\n2,5000")?, 2.0);
    assert_eq!(job.metric("tidegate_side_input_cache_hits_total")?, 2.0);
    publish(&mut job, 22, "REFRESH INDEX i FULL")?;
    job.barrier()?;
    assert_eq!(reads_after(&mut job, "3,5\n3,5000")?, 4.0);
    assert_eq!(job.query("SELECT version FROM found WHERE round = 3 ORDER BY 1 NULLS LAST")?[0], "22");
    Ok(())
}

#[test]
fn a_running_flow_follows_its_files_and_says_when_it_cannot() {
    let folder = Folder::new();
    folder.write("dim.csv", "1,10\n");
    folder.write("asked.csv", "1\n");
    let job = folder.spawn(
        &format!(
            "{} CREATE TABLE asked (k INT, seen AS PROCTIME()) WITH (
               'connector' = 'filesystem', 'path' = 'asked.csv', 'format' = 'csv', 'source.monitor-interval' = '10ms');
             SELECT version FROM asked a JOIN dim FOR SYSTEM_TIME AS OF a.seen AS d ON a.k = d.k",
            DIM.replace("'csv'", "'csv', 'source.monitor-interval' = '10ms'")
        ),
        "--checkpoint-interval 20ms",
    );
    let printed = |rows: &str| wait_for(rows, || job.stdout.so_far().ends_with(rows).then_some(()));
    printed("10\n");
    folder.replace("dim.csv", "1,twenty\n");
    wait_for("a warning", || {
        job.stderr.so_far().contains("keeps the last good version of `dim`").then_some(())
    });
    folder.append("asked.csv", "1\n");
    printed("10\n10\n");
    folder.replace("dim.csv", "1,20\n");
    job.wait_for_metric("tidegate_side_input_versions_total", 2.0);
    folder.append("asked.csv", "1\n");
    printed("10\n10\n20\n");
    job.stop_with(Signal::TERM).assert_says(0, &["dim.csv, line 1", "twenty"]);
}

#[test]
fn a_side_input_larger_than_memory_is_read_from_disk() {
    const ROWS: u64 = 150_000;
    let folder = Folder::new();
    folder.write("dim.csv", String::from_iter((0..ROWS).map(|k| format!("{k},{k:0>100}\n"))));
    let script = |index| {
        format!(
            "CREATE TABLE dim (k BIGINT, v STRING) WITH ('connector' = 'filesystem', 'path' = 'dim.csv', 'format' = 'csv'); {index}
             CREATE TABLE asked (k BIGINT, seen AS PROCTIME()) WITH ('connector' = 'datagen', 'fields.k.kind' = 'sequence', 'fields.k.end' = '{ROWS}');
             SELECT COUNT(*), SUM(CAST(v AS BIGINT)) FROM asked a LEFT JOIN dim FOR SYSTEM_TIME AS OF a.seen AS d ON a.k = d.k"
        )
    };
    for index in ["", "CREATE INDEX i ON dim (k) INCLUDE (v);"] {
        let run = folder.run(&script(index), "--memory 16MiB");
        assert_eq!(run.lines()[1], format!("{},{}", ROWS + 1, ROWS * (ROWS - 1) / 2));
        assert_eq!(run.stderr.contains("too large to load"), index.is_empty(), "{}", run.stderr);
    }
}

/// Gives each ping the limit of its device in its minute.
struct Limited;

impl KeyedOperator for Limited {
    type Input = (String, i64);
    type State = ();
    type Output = (i64, Vec<i32>);

    fn on_row(&self, (device, minute): Self::Input, context: &mut Context<Self>) -> Result<(), BoxError> {
        #[derive(serde::Deserialize)]
        struct Limit {
            most: i32,
        }
        let limits: Vec<Limit> =
            context.side_input_in(0, minute * 60_000..(minute + 1) * 60_000, (device,))?;
        context.emit((minute, limits.iter().map(|limit| limit.most).collect()));
        Ok(())
    }
}

#[test]
fn an_operator_reads_a_side_input_by_window_and_key() -> Result<()> {
    let engine = Engine::builder().operator("limited RETURNS ROW<m BIGINT, most ARRAY<INT>>", Limited);
    let mut job = TestJob::builder().workers(2).extensions_of(engine).start(
        "CREATE TABLE settings (device STRING, most INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'datagen');
         CREATE MATERIALIZED VIEW limits AS SELECT window_start, window_end, device, MAX(most) AS most
           FROM TUMBLE(TABLE settings, DESCRIPTOR(ts), INTERVAL '1' MINUTE) GROUP BY window_start, window_end, device;
         CREATE TABLE pings (device STRING, m BIGINT) WITH ('connector' = 'datagen');
         CREATE MATERIALIZED VIEW answers AS
           SELECT * FROM limited(TABLE pings PARTITION BY device, TABLE limits PARTITION BY (window_start, window_end, device))",
    )?;
    job.push("settings", "a,5,1970-01-01 00:00:10\nb,6,1970-01-01 00:00:20\na,7,1970-01-01 00:01:10")?;
    for (watermark, expected) in
        [("00:01:30", ["a,0,5", "a,1,", "c,0,"]), ("00:02:00", ["a,0,5", "a,1,7", "c,0,"])]
    {
        job.watermark("settings", &format!("1970-01-01 {watermark}"))?;
        job.barrier()?;
        job.barrier()?;
        let before = job.output("answers")?.len();
        job.push("pings", "a,0\na,1\nc,0")?;
        job.barrier()?;
        let rows =
            job.output("answers")?[before..].iter().map(|row| row[3..].replace(['[', ']'], "")).collect();
        assert_eq!(sorted::<String>(rows), expected);
    }
    Ok(())
}
