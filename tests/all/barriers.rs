//! Barriers and crashes, driven through `tidegate::testing`.

use std::time::Duration;

use tidegate::testing::{CommitStep, TestJob};
use tidegate::{ErrorKind, Result};

use crate::process::{sorted, wait_for, written};

const TWO_INPUTS: &str = "
    CREATE TABLE a (v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'datagen');
    CREATE TABLE b (v INT, ts TIMESTAMP(3), WATERMARK FOR ts AS ts) WITH ('connector' = 'datagen');
    CREATE VIEW both_inputs AS SELECT * FROM a UNION ALL SELECT * FROM b;";

const COPY: &str = "
    CREATE TABLE t (v INT) WITH ('connector' = 'datagen');
    CREATE TABLE copied WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'csv') AS SELECT v FROM t;";

fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    sorted(range.map(|number| number.to_string()).collect())
}

#[test]
fn a_row_behind_the_barrier_of_one_input_stays_out_of_the_checkpoint() -> Result<()> {
    for workers in [1, 3] {
        let mut job = TestJob::builder().workers(workers).start(TWO_INPUTS)?;
        job.execute("CREATE MATERIALIZED VIEW total AS SELECT SUM(v) AS v FROM both_inputs")?;
        job.push("a", "1,2026-01-01")?;
        job.hold_barriers("b")?;
        job.inject_barrier()?;
        job.push("a", "10,2026-01-01")?;
        job.push("b", "100,2026-01-01")?;
        assert!(job.output("total")?.is_empty(), "nothing commits while a barrier is held");
        job.release_barriers("b")?;
        job.wait_for_commit()?;
        assert_eq!(job.query("SELECT v FROM total")?, ["101"]);

        job.restart()?;
        job.barrier()?;
        assert_eq!(job.output("total")?, ["+I,101", "-U,101", "+U,111"]);
    }
    Ok(())
}

#[test]
fn a_window_over_two_inputs_waits_for_the_slower() -> Result<()> {
    let mut job = TestJob::builder().workers(2).start(TWO_INPUTS)?;
    job.execute("CREATE MATERIALIZED VIEW w AS SELECT SUM(v) AS v FROM TABLE(TUMBLE(TABLE both_inputs, DESCRIPTOR(ts), INTERVAL '1' DAY)) GROUP BY window_start, window_end")?;
    job.push("a", "1,2026-01-01\n2,2026-01-05")?;
    job.push("b", "10,2026-01-01")?;
    job.barrier()?;
    assert!(job.output("w")?.is_empty());
    job.push("b", "20,2026-01-01 23:59:59.999")?;
    job.watermark("b", "2026-01-02")?;
    job.barrier()?;
    assert_eq!(job.output("w")?, ["+I,31"]);
    Ok(())
}

#[test]
fn a_barrier_under_backpressure_commits_a_prefix_once_the_sink_moves() -> Result<()> {
    const ROWS: u32 = 20_000;
    let mut job = TestJob::builder().workers(2).batch_rows(10).start(
        "CREATE TABLE t (v INT) WITH ('connector' = 'datagen');
         CREATE TABLE u (v INT) WITH ('connector' = 'datagen');
         CREATE TABLE copied WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'csv') AS SELECT v FROM t UNION ALL SELECT v FROM u;",
    )?;
    job.pause_output("copied")?;
    (0..ROWS).step_by(100).try_for_each(|first| job.push("t", &numbers(first..first + 100).join("\n")))?;
    // The sink's actors have stopped, and then a source has found its edge full.
    wait_for("a full edge", || {
        (job.metric("tidegate_backpressure_waits_total").unwrap() > 2.0
            && job.metric("tidegate_rows_in_total").unwrap() > 0.0)
            .then_some(())
    });
    job.inject_barrier()?;
    wait_for("the barrier", || (job.metric("tidegate_barriers_total").unwrap() == 1.0).then_some(()));
    assert!(job.metric("tidegate_rows_in_total")? < f64::from(ROWS), "the source is held back");
    assert_eq!(job.metric("tidegate_commit_latency_seconds")?, 0.0);

    job.resume_output("copied")?;
    job.wait_for_commit()?;
    let committed = written(&job.folder().join("out"));
    assert_eq!(committed, numbers(0..committed.len() as u32));

    job.restart()?;
    job.barrier()?;
    assert_eq!(written(&job.folder().join("out")), numbers(0..ROWS));
    Ok(())
}

#[test]
fn a_crash_at_any_step_of_a_commit_loses_and_doubles_nothing() -> Result<()> {
    for &step in CommitStep::ALL {
        let mut job = TestJob::builder().workers(3).start(COPY)?;
        let out = job.folder().join("out");
        job.push("t", &numbers(0..10).join("\n"))?;
        job.barrier()?;
        (10..40).try_for_each(|number| job.push("t", &number.to_string()))?;
        job.crash_at(step)?;
        match step {
            CommitStep::Publishing => assert!((11..=40).contains(&written(&out).len())),
            CommitStep::Published => assert_eq!(written(&out), numbers(0..40)),
            _ => assert_eq!(written(&out), numbers(0..10), "{step:?} shows nothing"),
        }

        job.restart_with_workers(2)?;
        let committed = if matches!(step, CommitStep::Collected | CommitStep::Prepared) { 10 } else { 40 };
        assert_eq!(written(&out), numbers(0..committed), "recovery from {step:?} shows what was committed");
        assert_eq!(job.output("copied")?.len(), committed as usize);
        job.barrier()?;
        assert_eq!(written(&out), numbers(0..40), "{step:?}");
        assert_eq!(
            std::fs::read_dir(&out)
                .unwrap()
                .flatten()
                .filter(|file| file.file_name().to_string_lossy().ends_with(".inprogress"))
                .count(),
            0
        );
    }
    Ok(())
}

#[test]
fn a_flow_whose_commit_fails_restarts_by_itself_from_the_last_one() -> Result<()> {
    let mut job = TestJob::start(COPY)?;
    job.execute("CREATE MATERIALIZED VIEW other AS SELECT COUNT(*) AS n FROM t")?;
    job.push("t", "1\n2")?;
    let out = job.folder().join("out");
    std::fs::remove_dir_all(&out).unwrap();
    job.barrier()?;
    assert_eq!(written(&out), ["1", "2"]);
    assert_eq!(
        job.query("SELECT name, state, restarts, rows_in FROM system.flows ORDER BY name")?,
        ["copied,running,1,2", "other,running,0,2"]
    );
    assert_eq!(job.metric("tidegate_flow_restarts_total")?, 1.0);
    Ok(())
}

#[test]
fn a_bad_row_fails_its_flow_and_no_other() -> Result<()> {
    let mut job = TestJob::start(COPY)?;
    job.execute("CREATE MATERIALIZED VIEW inverse AS SELECT 10 / v AS v FROM t")?;
    let error = job.push("t", "5\n0").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Data);
    assert!(error.to_string().contains("line 2"), "{error}");
    assert_eq!(
        job.query("SELECT name, state FROM system.flows ORDER BY name")?,
        ["copied,running", "inverse,failed"]
    );

    job.execute("CREATE TABLE t (v INT) WITH ('connector' = 'datagen', 'on-error' = 'reject')")?;
    job.barrier()?;
    assert_eq!(job.output("inverse")?, ["+I,2"]);
    assert_eq!(sorted(job.output("copied")?), ["+I,0", "+I,5"]);
    assert_eq!(job.query("SELECT flow, reason, raw FROM system.rejected_rows")?, ["inverse,error,0"]);
    Ok(())
}

#[test]
fn misuse_of_the_harness_is_an_error_that_says_what_to_do() -> Result<()> {
    let mut job = TestJob::builder().timeout(Duration::from_secs(3)).start(COPY)?;
    let says = |outcome: Result<()>, part: &str| {
        assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(part)), "{outcome:?}")
    };
    says(job.push("copie", "1"), "did you mean `copied`");
    says(job.watermark("t", "2026-01-01"), "no WATERMARK");
    says(job.metric("tidegate_rows_in").map(drop), "tidegate_rows_in_total");
    says(job.query("DROP FLOW copied").map(drop), "execute()");
    says(job.restart_with_workers(0), "from 1 to 256");
    job.hold_barriers("t")?;
    says(job.barrier(), "is a barrier held");
    job.crash();
    says(job.barrier(), "restart()");
    Ok(())
}

#[tokio::test]
async fn the_harness_works_inside_a_tokio_runtime() -> Result<()> {
    let mut job = TestJob::start(COPY)?;
    job.push("t", "7")?;
    job.barrier()?;
    assert_eq!(job.query("SELECT v FROM copied")?, ["7"]);
    Ok(())
}

#[test]
fn a_barrier_passes_a_join_that_explodes_and_the_rows_that_it_put_off_outlive_a_crash() {
    let outcomes = crate::process::for_seeds(16, |mut rng| {
        let mut job = TestJob::builder().seed(rng.u64(..)).workers(2).batch_rows(16).start(
            "CREATE TABLE a (k INT, v BIGINT) WITH ('connector' = 'datagen');
             CREATE TABLE b (k INT, v BIGINT) WITH ('connector' = 'datagen');
             CREATE MATERIALIZED VIEW pairs AS SELECT COUNT(*) AS n, SUM(a.v * b.v) AS total FROM a FULL JOIN b ON a.k = b.k",
        )?;
        // Each of the two keys has the values 1 to 20, and one row has no key.
        let rows = String::from_iter((1..=20).map(|v| format!("0,{v}\n1,{v}\n"))) + ",1\n";
        let answer = |copies: usize| [format!("{},{}", copies * 801 + 1, copies * 2 * 210 * 210)];
        job.push("a", &rows)?;
        job.push("b", &rows)?;
        job.barrier()?;
        assert_eq!(job.query("SELECT * FROM pairs")?, answer(1));
        let deferred = job.metric("tidegate_join_deferred_rows_total")?;

        job.push("a", &rows)?;
        job.crash_at(CommitStep::Written)?;
        job.restart_with_workers(rng.usize(1..4))?;
        let was_behind = job.query("SELECT * FROM pairs")? != answer(2);
        job.barrier()?;
        assert_eq!(job.query("SELECT * FROM pairs")?, answer(2));
        assert_eq!(job.metric("tidegate_rows_in_total")?, 0.0);
        Ok([deferred > 0.0, was_behind])
    });
    let outcomes = outcomes.into_iter().collect::<Result<Vec<_>>>().unwrap();
    assert!((0..2).all(|which| outcomes.iter().any(|outcome| outcome[which])), "{outcomes:?}");
}
