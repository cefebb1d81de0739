//! Cleaning and the memory budget, seen from a real job.

use tidegate::Result;
use tidegate::testing::TestJob;

use crate::embedding::{builder, metric};
use crate::process::Folder;

const MINUTES: &str = "
    CREATE TABLE e (k INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'datagen');
    CREATE MATERIALIZED VIEW w AS SELECT k, COUNT(*) AS n
      FROM TABLE(TUMBLE(TABLE e, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY window_start, window_end, k;";

fn keys(count: u32, time: &str) -> String {
    (0..count).map(|key| format!("{key},2026-01-01 {time}\n")).collect()
}

/// Cleanings, cleanings that were skipped, and refreshes of the cache.
fn counters(job: &TestJob) -> Result<[f64; 3]> {
    Ok([
        job.metric("tidegate_state_range_deletes_total")?,
        job.metric("tidegate_state_range_deletes_skipped_total")?,
        job.metric("tidegate_state_cache_refreshes_total")?,
    ])
}

#[test]
fn the_watermark_cache_skips_cleaning_until_a_window_closes() -> Result<()> {
    let mut job = TestJob::start(MINUTES)?;
    job.push("e", &keys(1000, "00:00:01"))?;
    job.barrier()?;
    job.watermark("e", "2026-01-01 00:00:59.999")?;
    job.barrier()?;
    assert_eq!(counters(&job)?, [0.0, 2.0, 0.0]);
    assert_eq!(job.state("w")?.len(), 1000);

    job.push("e", "5,2026-01-01 00:01:00")?;
    job.barrier()?;
    assert_eq!(counters(&job)?, [1.0, 2.0, 1.0]);
    assert!(job.metric("tidegate_state_range_tombstones_total")? > 0.0);
    assert_eq!(job.state("w")?, ["2026-01-01T00:02:00,5"]);
    assert_eq!(job.output("w")?.len(), 1000);

    job.barrier()?;
    assert_eq!(counters(&job)?, [1.0, 2.0, 1.0], "a watermark that has not moved needs no decision");
    Ok(())
}

#[test]
fn a_restart_refreshes_the_cache_and_emits_no_closed_window_again() -> Result<()> {
    let mut job = TestJob::start(MINUTES)?;
    job.push("e", "1,2026-01-01 00:00:01\n2,2026-01-01 00:01:01")?;
    job.barrier()?;
    job.restart()?;
    job.barrier()?;
    assert_eq!(counters(&job)?, [0.0, 0.0, 1.0]);
    job.watermark("e", "2026-01-01 00:01:30")?;
    job.barrier()?;
    assert_eq!(counters(&job)?, [0.0, 1.0, 1.0]);
    job.end_input("e")?;
    job.barrier()?;
    assert_eq!(job.output("w")?, ["+I,1,1", "+I,2,1"]);
    assert!(job.state("w")?.is_empty());
    Ok(())
}

#[test]
fn state_beyond_the_budget_is_evicted_and_read_back() -> Result<()> {
    const KEYS: u32 = 120_000;
    let mut job = TestJob::builder().workers(2).memory_bytes(16 << 20).start(MINUTES)?;
    job.execute("CREATE MATERIALIZED VIEW ever AS SELECT k, COUNT(*) AS n FROM e GROUP BY k")?;
    for time in ["00:00:01", "00:00:02"] {
        job.push("e", &keys(KEYS, time))?;
        job.barrier()?;
    }
    job.end_input("e")?;
    job.barrier()?;
    assert!(job.metric("tidegate_state_evictions_total")? > 0.0);
    assert!(job.metric("tidegate_state_reads_total")? > 0.0);
    assert!(job.metric("tidegate_barriers_total")? > 6.0, "memory pressure injects barriers");
    for view in ["w", "ever"] {
        assert_eq!(
            job.query(&format!("SELECT n, COUNT(*), SUM(k) FROM {view} GROUP BY n"))?,
            [format!("2,{KEYS},{}", (0..u64::from(KEYS)).sum::<u64>())]
        );
    }
    Ok(())
}

/// With this many keys in memory, a join readies them in groups.
#[test]
fn a_join_of_many_keys_makes_each_pair_once() -> Result<()> {
    const KEYS: u32 = 40_000;
    let mut job = TestJob::builder().workers(1).start(
        "CREATE TABLE e (k INT, ts TIMESTAMP(3)) WITH ('connector' = 'datagen');
         CREATE MATERIALIZED VIEW pairs AS SELECT COUNT(*) AS n, SUM(a.k) AS total FROM e a JOIN e b ON a.k = b.k",
    )?;
    for rounds in 1..=2u64 {
        job.push("e", &keys(KEYS, "00:00:01"))?;
        job.barrier()?;
        let (count, total) =
            (rounds.pow(2) * u64::from(KEYS), rounds.pow(2) * (0..u64::from(KEYS)).sum::<u64>());
        assert_eq!(job.query("SELECT * FROM pairs")?, [format!("{count},{total}")]);
    }
    Ok(())
}

#[test]
fn rows_that_a_view_stores_ahead_of_their_commit_are_unseen_and_gone_after_a_crash() -> Result<()> {
    const KEYS: u32 = 20_000;
    let mut job = TestJob::builder().workers(3).memory_bytes(64 << 20).start(
        "CREATE TABLE e (k INT, ts TIMESTAMP(3)) WITH ('connector' = 'datagen');
         CREATE MATERIALIZED VIEW wide AS SELECT k, REPEAT('x', 1000 + k % 2) AS filler FROM e",
    )?;
    job.push("e", &keys(1, "00:00:00"))?;
    job.barrier()?;
    job.push("e", &keys(KEYS, "00:00:01"))?;
    assert!(job.metric("tidegate_state_memory_bytes")? < f64::from(KEYS) * 1000.0 / 4.0);
    assert_eq!(job.metric("tidegate_barriers_total")?, 1.0);
    assert_eq!(job.query("SELECT COUNT(*) FROM wide")?, ["1"]);

    for workers in [1, 2] {
        job.restart_with_workers(workers)?;
        assert_eq!(job.query("SELECT COUNT(*) FROM wide")?, ["1"]);
    }
    job.barrier()?;
    assert_eq!(job.query("SELECT COUNT(*), COUNT(DISTINCT k) FROM wide")?, [format!("{},{KEYS}", KEYS + 1)]);
    Ok(())
}

/// Each query's state is about 20 MiB, and its rows come in two rounds, so that the second needs what the first left on disk.
#[test]
fn every_operator_gives_the_same_answer_past_its_memory() -> Result<()> {
    const KEYS: usize = 10_000;
    let (first, pair) = (
        "ROW_NUMBER() OVER (PARTITION BY k ORDER BY wide DESC)",
        "SELECT a.wide, b.wide AS other FROM e a JOIN e b ON a.k = b.k AND a.ts < b.ts",
    );
    let queries = [
        pair.to_owned(),
        format!("{pair} AND b.ts < a.ts + INTERVAL '1' HOUR"),
        format!("SELECT wide FROM (SELECT *, {first} AS place FROM e) WHERE place = 1"),
        "SELECT MAX(wide) AS wide FROM e GROUP BY k, SESSION(ts, INTERVAL '1' HOUR)".to_owned(),
        "SELECT MAX(wide) AS wide FROM (SELECT k, ts, MIN(wide) AS wide FROM e GROUP BY k, ts) GROUP BY k".to_owned(),
        "SELECT MAX(ts) AS wide FROM e GROUP BY k HAVING COUNT(DISTINCT wide) = 2".to_owned(),
        "SELECT wide FROM (SELECT LAG(wide) OVER (PARTITION BY k ORDER BY ts) AS wide FROM e) WHERE wide IS NOT NULL".to_owned(),
        "SELECT wide FROM (SELECT LEAD(wide) OVER (PARTITION BY k ORDER BY ts) AS wide FROM e) WHERE wide IS NOT NULL".to_owned(),
        "SELECT wide FROM e MATCH_RECOGNIZE (PARTITION BY k ORDER BY ts MEASURES a.wide AS wide PATTERN (a b) DEFINE b AS b.wide > a.wide)".to_owned(),
    ];
    for query in queries {
        let mut job = TestJob::builder().workers(2).memory_bytes(16 << 20).start(&format!(
            "CREATE TABLE e (k INT, ts TIMESTAMP(3), wide AS RPAD(CAST(ts AS STRING), 1000, CAST(k AS STRING) || ' '), WATERMARK FOR ts AS ts) WITH ('connector' = 'datagen');
             CREATE MATERIALIZED VIEW m AS {query}"
        ))?;
        for time in ["00:00:01", "00:00:02"] {
            job.push("e", &keys(KEYS as u32, time))?;
            job.barrier()?;
        }
        job.end_input("e").and_then(|()| job.barrier())?;
        assert_eq!(
            job.query("SELECT COUNT(*), COUNT(DISTINCT LEFT(CAST(wide AS STRING), 23)) FROM m")?,
            [format!("{KEYS},1")],
            "{query}"
        );
        assert!(job.metric("tidegate_state_evictions_total")? > 0.0, "{query}");
    }
    Ok(())
}

/// Both files have each key, at the same time.
#[test]
fn files_with_an_event_time_are_read_level_so_that_their_keys_are_still_in_memory() -> Result<()> {
    let (folder, pad) = (Folder::new(), "x".repeat(400));
    let line = |k| format!("{k},2026-01-01 00:00:{:02}.{:03},{pad}\n", k / 1000, k % 1000);
    for file in ["in/0.csv", "in/1.csv"] {
        folder.write(file, (0..60_000).map(line).collect::<String>());
    }
    let reads = |watermark: &str| -> Result<f64> {
        let state = Folder::new();
        let engine = builder(&state).base_dir(folder.path("")).memory_bytes(32 << 20).open_blocking()?;
        let script = format!(
            "CREATE TABLE e (k BIGINT, ts TIMESTAMP(3), pad STRING {watermark})
               WITH ('connector' = 'filesystem', 'path' = 'in', 'format' = 'csv');
             CREATE TABLE nowhere WITH ('connector' = 'blackhole') AS SELECT k, pad FROM
               (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY ts DESC) AS n FROM e) WHERE n = 1"
        );
        engine.execute(&script).run()?;
        engine.flush()?;
        assert!(metric(&engine, "tidegate_state_evictions_total") > 0.0);
        let reads = metric(&engine, "tidegate_state_reads_total");
        engine.close().map(|()| reads)
    };
    let (level, apart) = (reads(", WATERMARK FOR ts AS ts")?, reads("")?);
    assert!(level * 4.0 < apart, "{level} reads against {apart}");
    Ok(())
}
