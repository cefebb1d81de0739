//! Whole jobs under seeded crashes and rescaling, against a naive model.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tidegate::testing::{CommitStep, TestJob};

use crate::process::sorted;

#[derive(Debug, Clone)]
enum Step {
    /// For each row its key, its value and how far its time is from the clock, which then moves a second.
    Push(usize, Vec<(u8, Option<i8>, i64)>),
    Barrier,
    Restart(usize),
    CrashAt(CommitStep, usize),
}

fn step() -> impl Strategy<Value = Step> {
    let rows = prop::collection::vec((0..4u8, prop::option::weighted(0.8, any::<i8>()), -12..4i64), 1..12);
    prop_oneof![
        6 => (0..2usize, rows).prop_map(|(table, rows)| Step::Push(table, rows)),
        2 => Just(Step::Barrier),
        1 => (1..5usize).prop_map(Step::Restart),
        1 => (prop::sample::select(CommitStep::ALL), 1..5usize).prop_map(|(step, workers)| Step::CrashAt(step, workers)),
    ]
}

/// `COUNT(*), SUM(v), MIN(v), MAX(v) FILTER (WHERE v < 0)`.
fn aggregates(values: &[Option<i8>]) -> String {
    let known = || values.iter().flatten().map(|&value| i64::from(value));
    let results = [known().reduce(|a, b| a + b), known().min(), known().filter(|&value| value < 0).max()];
    format!(
        "{},{}",
        values.len(),
        results.map(|result| result.map_or_else(String::new, |value| value.to_string())).join(",")
    )
}

fn check(slide: i64, size: i64, delay: i64, batch_rows: usize, steps: &[Step]) -> tidegate::Result<()> {
    let table = |name| {
        format!(
            "CREATE TABLE {name} (k INT, v TINYINT, s BIGINT, ts AS TO_TIMESTAMP_LTZ(s, 0), WATERMARK FOR ts AS ts - INTERVAL '{delay}' SECOND) WITH ('connector' = 'datagen');"
        )
    };
    let calls = "COUNT(*) AS n, SUM(v) AS total, MIN(v) AS lo, MAX(v) FILTER (WHERE v < 0) AS hi";
    let mut job = TestJob::builder().workers(2).batch_rows(batch_rows).start(&format!(
        "{}{} CREATE VIEW e AS SELECT * FROM t0 UNION ALL SELECT * FROM t1;
         CREATE MATERIALIZED VIEW ever AS SELECT k, {calls} FROM e GROUP BY k;
         CREATE MATERIALIZED VIEW w AS SELECT CAST(EXTRACT(EPOCH FROM window_end) AS BIGINT) AS closed, k, {calls}
           FROM TABLE(HOP(TABLE e, DESCRIPTOR(ts), INTERVAL '{slide}' SECOND, INTERVAL '{size}' SECOND)) GROUP BY window_start, window_end, k",
        table("t0"),
        table("t1")
    ))?;
    let (mut windows, mut ever) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    let (mut watermarks, mut clock, mut late) = ([i64::MIN; 2], 0, 0);
    let closed = |windows: &BTreeMap<(i64, u8), Vec<_>>, watermark| {
        sorted(
            windows
                .iter()
                .filter(|((end, _), _)| *end <= watermark)
                .map(|((end, key), values)| format!("+I,{end},{key},{}", aggregates(values)))
                .collect::<Vec<_>>(),
        )
    };
    for step in steps {
        match step {
            Step::Push(table, rows) => {
                let mut text = String::new();
                for &(key, value, skew) in rows {
                    clock += 1;
                    let time = clock + skew;
                    text += &format!(
                        "{key},{},{time}\n",
                        value.map_or_else(String::new, |value| value.to_string())
                    );
                    let ends = (time + 1..=time + size).filter(|end| (end - size) % slide == 0);
                    let (missed, open): (Vec<_>, Vec<_>) = ends.partition(|&end| end <= watermarks[*table]);
                    open.into_iter().for_each(|end| windows.entry((end, key)).or_default().push(value));
                    ever.entry(key).or_default().push(value);
                    late += usize::from(!missed.is_empty());
                    watermarks[*table] = watermarks[*table].max(time - delay);
                }
                job.push(&format!("t{table}"), &text)?;
            }
            Step::Barrier => {
                job.barrier()?;
                assert_eq!(sorted(job.output("w")?), closed(&windows, watermarks[0].min(watermarks[1])));
            }
            Step::Restart(workers) => job.restart_with_workers(*workers)?,
            Step::CrashAt(step, workers) => {
                job.crash_at(*step).and_then(|()| job.restart_with_workers(*workers))?
            }
        }
    }
    job.end_input("t0").and_then(|()| job.end_input("t1")).and_then(|()| job.barrier())?;
    assert_eq!(sorted(job.output("w")?), closed(&windows, i64::MAX));
    assert_eq!(job.state("w")?, Vec::<String>::new());
    assert_eq!(
        job.query("SELECT * FROM ever ORDER BY k")?,
        ever.iter().map(|(key, values)| format!("{key},{}", aggregates(values))).collect::<Vec<_>>()
    );
    assert_eq!(job.query("SELECT COUNT(*) FROM system.rejected_rows")?, [late.to_string()]);
    Ok(())
}

fn seeded() -> Config {
    let default = Config::default();
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { default.cases } else { 48 };
    Config {
        cases,
        rng_seed: if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed },
        failure_persistence: None,
        ..default
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_job_gives_the_models_answer_whatever_befalls_it(
        slide in 1..7i64, size in 1..13i64, delay in 0..6i64, batch_rows in 1..6usize, steps in prop::collection::vec(step(), 1..30),
    ) {
        check(slide, size, delay, batch_rows, &steps).unwrap();
    }
}
