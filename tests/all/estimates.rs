//! The approximate aggregates, against exact answers and the errors that the manual states.

use std::collections::BTreeSet;

use tidegate::testing::TestJob;

use crate::process::{for_seeds, sorted};

#[test]
fn estimates_are_within_their_stated_errors_and_merge_across_workers_and_restarts() {
    for_seeds(8, |mut rng| -> tidegate::Result<()> {
        let (range, share) = (10i64.pow(rng.u32(2..8)), rng.u8(1..100));
        let calls = format!("APPROX_COUNT_DISTINCT(v), APPROX_PERCENTILE(v, 0.{share:02})");
        let mut job = TestJob::builder().workers(3).batch_rows(500).start(&format!(
            "CREATE TABLE t (v BIGINT) WITH ('connector' = 'datagen'); CREATE MATERIALIZED VIEW copy AS SELECT v FROM t;
             CREATE MATERIALIZED VIEW m (n, p) AS SELECT {calls} FROM t"
        ))?;
        let values: Vec<_> = (0..20_000).map(|_| rng.i64(-range / 4..range)).collect();
        for part in values.chunks(7000) {
            job.push("t", &part.iter().map(|value| format!("{value}\n")).collect::<String>())?;
            job.barrier().and_then(|()| job.restart_with_workers(rng.usize(1..4)))?;
        }
        let answer = job.query("SELECT * FROM m")?;
        assert_eq!(answer, job.query(&format!("SELECT {calls} FROM copy"))?);
        let (count, percentile) = answer[0].split_once(',').map(|(a, b)| (a.parse::<f64>().unwrap(), b.parse::<f64>().unwrap())).unwrap();
        let distinct = BTreeSet::from_iter(&values).len() as f64;
        assert!((count - distinct).abs() <= if distinct <= 1024.0 { 0.0 } else { 4.0 * 0.008 * distinct }, "{count} for {distinct}");
        let rank = usize::from(share) * values.len() / 100;
        let near = &sorted(values)[rank - 1..=rank];
        assert!(near.iter().any(|&value| (percentile - value as f64).abs() <= 0.004 * value.abs() as f64), "{percentile} for {near:?}");
        Ok(())
    })
    .into_iter()
    .for_each(Result::unwrap);
}
