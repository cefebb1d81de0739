//! `kill -9` on the real process.

use std::fs;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::Signal;

use crate::process::{Folder, net, sorted, wait_for, written};

const KILLS: usize = 30;
const ROWS_PER_KILL: usize = 4000;

fn job(source_options: &str) -> String {
    let sink = |name: &str, format: &str| {
        format!(
            "CREATE TABLE {name} WITH ('connector' = 'filesystem', 'path' = '{name}', 'format' = '{format}', 'sink.rolling-policy.file-size' = '16KiB') AS"
        )
    };
    format!(
        "CREATE TABLE e (id BIGINT, k INT, v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts - INTERVAL '1' SECOND) WITH (
           'connector' = 'filesystem', 'path' = 'e.csv', 'format' = 'csv', 'timestamp-format' = 'epoch-millis', 'on-error' = 'reject' {source_options});
         {} SELECT id, v FROM e;
         {} SELECT window_end, k, COUNT(*) AS n, SUM(v) AS total, MAX(v) AS hi
            FROM TABLE(HOP(TABLE e, DESCRIPTOR(ts), INTERVAL '2' SECOND, INTERVAL '6' SECOND)) GROUP BY window_start, window_end, k;
         {} SELECT k, SUM(v) AS total FROM e GROUP BY k;
         {} SELECT k, window_end, COUNT(DISTINCT v) AS n FROM SESSION(TABLE e PARTITION BY k, DESCRIPTOR(ts), INTERVAL '1' SECOND) GROUP BY k, window_start, window_end;
         {} SELECT a.id, b.id AS next FROM e a LEFT JOIN e b ON a.v = b.v AND b.ts BETWEEN a.ts + INTERVAL '0.001' SECOND AND a.ts + INTERVAL '2' SECOND WHERE a.k < 30;
         {} SELECT k, id FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY v, id) AS place FROM e) WHERE place <= 3;",
        sink("copied", "csv"),
        sink("windows", "json"),
        sink("totals", "debezium-json"), sink("sessions", "csv"), sink("pairs", "csv"), sink("lowest", "debezium-json"),
    )
}

/// Rows up to 3 s out of order, so that some are late, and a few that are malformed.
fn input(random: &mut TestRng) -> String {
    let row = |id: usize| {
        let value = if id % 997 == 5 { "many".to_owned() } else { random.random_range(0..1000).to_string() };
        format!(
            "{id},{},{value},{}\n",
            random.random_range(0..100),
            10_000 + id * 2 - random.random_range(0..3000)
        )
    };
    (0..KILLS * ROWS_PER_KILL).map(row).collect()
}

#[test]
fn thirty_kills_change_nothing_in_the_sinks() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let input = input(&mut random);
    let last_run = format!("{} SELECT name, rows_in, rejected_rows FROM system.flows ORDER BY name", job(""));
    let calm = Folder::new();
    calm.write("e.csv", &input);
    let undisturbed = calm.run(&last_run, "");
    undisturbed.assert_says(0, &["came late", "malformed"]);

    // The file grows before each start, also by half a line, so that no process finds its work done.
    let folder = Folder::new();
    folder.write("e.csv", "");
    let mut shown = Vec::new();
    for slice in input.as_bytes().chunks(input.len().div_ceil(KILLS)) {
        folder.append("e.csv", slice);
        let flags = format!(
            "--state state --workers {} --checkpoint-interval {}ms --batch-rows 64",
            random.random_range(1..=4),
            random.random_range(1..20)
        );
        let process = folder.spawn(&job(", 'source.monitor-interval' = '10ms'"), &flags);
        match random.random_range(0..6) {
            // While it opens the store.
            0 => wait_for("the lock", || {
                fs::read_to_string(folder.path("state/OWNER"))
                    .ok()
                    .filter(|pid| pid.trim() == process.pid().to_string())
                    .map(drop)
            }),
            // While its flows recover.
            1 => drop(process.address()),
            2 | 3 => process.wait_for_metric(
                "tidegate_rows_in_total",
                random.random_range(1.0..2.5 * ROWS_PER_KILL as f64),
            ),
            _ => process
                .wait_for_metric("tidegate_commit_latency_seconds_count", random.random_range(1.0..12.0)),
        }
        assert_eq!(process.stop_with(Signal::KILL).code, None);
        let before = std::mem::replace(&mut shown, written(&folder.path("copied")));
        assert!(before.iter().all(|row| shown.binary_search(row).is_ok()), "a row that was shown is gone");
    }
    assert!(!shown.is_empty(), "the killed processes committed nothing");

    assert_eq!(folder.run(&last_run, "--state state --until end").lines(), undisturbed.lines());
    for sink in ["copied", "windows", "sessions", "pairs"] {
        assert!(written(&folder.path(sink)) == written(&calm.path(sink)), "{sink} differs");
    }
    for sink in ["totals", "lowest"] {
        assert_eq!(net(&written(&folder.path(sink))), net(&written(&calm.path(sink))));
    }
    let well_formed =
        input.lines().map(|line| line.split(',').collect::<Vec<_>>()).filter(|row| row[2] != "many");
    assert!(
        written(&folder.path("copied"))
            == sorted(well_formed.map(|row| format!("{},{}", row[0], row[2])).collect())
    );
}
